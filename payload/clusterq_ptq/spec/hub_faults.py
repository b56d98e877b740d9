"""Tells a hub that is busy or down from a mistake of the user's, and waits for it."""

import random
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from clusterq_ptq.spec.errors import JobError

# The hub counts requests over five minutes, and these add up to more.
_WAIT_SECONDS = (5, 15, 45, 120, 180)
_LONGEST_WAIT_SECONDS = 600

Result = TypeVar("Result")


class HubBusy(JobError):
    retry_after = 0


def busy_hub(error: BaseException, subject: str, fetch_command: str) -> HubBusy | None:
    """Return the error to raise in place of this one, if a busy hub is behind it."""
    for cause in _causes(error):
        response: Any = getattr(cause, "response", None)
        status = getattr(response, "status_code", 0)
        if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            busy = HubBusy(
                f"The hub answered {status} for {subject}, so it is busy or down.",
                f"Run the job again, log in for a higher limit, or first run `{fetch_command}`.",
            )
            if (seconds := response.headers.get("Retry-After", "")).isdecimal():
                busy.retry_after = min(int(seconds), _LONGEST_WAIT_SECONDS)
            return busy
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The libraries wrap the hub's answer in complaints of their own, some of them `from None`."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def patiently(request: Callable[[], Result]) -> Result:
    """Repeat a request while the hub is busy. Its client does that for files, but not for a repository's facts."""
    for least in _WAIT_SECONDS:
        try:
            return request()
        except HubBusy as busy:
            # The jobs of a sweep start together, and must not come back together.
            seconds = max(least, busy.retry_after) * random.uniform(1, 1.5)
            print(f"clusterq_ptq: {busy.cause} Asking again in {seconds:.0f} s.", flush=True)
        time.sleep(seconds)
    return request()
