"""The Hugging Face hub and its cache, as the job will see them."""

import os
import re
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.threads import start_thread
from clusterq.plan.model import Runtime
from clusterq.plan.secrets import redact
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.source.files import LocalFolder, Tensor
from clusterq_ptq.spec.source.hub import HubRepository, no_such_revision
from clusterq_ptq.spec.source.parts import NotOnTheHub

ANSWER_SECONDS = 8
# A large model has a hundred headers to read.
HEADER_SECONDS = 45

Result = TypeVar("Result")

# A form checks its plan again and again. A commit never changes, so what was read of it is kept.
_opened: dict[tuple[str, str | None, str | None], HubRepository] = {}


class HubUnreachable(ClusterqError):
    pass


class HubRefused(BadInput):
    pass


def hub_cache(runtime: Runtime) -> Path:
    from huggingface_hub import constants

    if runtime.cache or ("HF_HOME" in runtime.env and "HF_HUB_CACHE" not in os.environ):
        return Path(runtime.env.get("HF_HUB_CACHE") or Path(runtime.cache or runtime.env["HF_HOME"], "hub"))
    return Path(runtime.env.get("HF_HUB_CACHE") or constants.HF_HUB_CACHE)


def cached_snapshot(name: str, revision: str | None, runtime: Runtime) -> LocalFolder | None:
    """Return what the cache holds of a model at a commit, or at the last known commit of a branch or tag."""
    repository, revision = hub_cache(runtime) / f"models--{name.replace('/', '--')}", revision or "main"
    with suppress(OSError):
        revision = (repository / "refs" / revision).read_text().strip()
    folder = repository / "snapshots" / revision
    return LocalFolder(folder, name) if is_commit(revision) and os.path.isdir(folder) else None


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def open_repository(name: str, revision: str | None, token: str | None) -> HubRepository:
    """Raise the payload's NotOnTheHub, HubRefused or HubUnreachable, the last within seconds."""
    from huggingface_hub import HfApi, errors, get_token

    def ask() -> Any:
        try:
            return HfApi(token=token).model_info(name, revision=revision, timeout=ANSWER_SECONDS)
        except errors.RevisionNotFoundError as error:
            raise no_such_revision(name, str(revision)) from error
        except errors.GatedRepoError:
            raise
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            unknown = translate(error, name)
            raise NotOnTheHub(unknown.cause, unknown.fix) from error

    info = _within(ANSWER_SECONDS, name, ask)
    if info.gated and not (token or get_token()):
        raise _gated(name, has_token=False)
    if (name, info.sha, token) not in _opened:
        _opened[name, info.sha, token] = _TimedRepository(name, info, token, ANSWER_SECONDS)
    return _opened[name, info.sha, token]


class _TimedRepository(HubRepository):
    """Every request has a deadline, and its failure is put into the user's words."""

    def size_of(self, name: str) -> int:
        return _within(ANSWER_SECONDS, self.label, partial(super().size_of, name))

    def get(self, name: str, span: range | None = None) -> bytes:
        return _within(HEADER_SECONDS, self.label, partial(super().get, name, span))

    def headers(self, names: list[str]) -> list[dict[str, Tensor]]:
        return _within(HEADER_SECONDS, self.label, partial(super().headers, names))


def dataset_info(repo: str, revision: str | None, token: str | None, *, with_sizes: bool = False) -> Any:
    """Return the answer of `HfApi.dataset_info`, for a data set whose files this user may read."""
    from huggingface_hub import HfApi, errors

    def ask() -> Any:
        api = HfApi(token=token)
        try:
            info = api.dataset_info(
                repo, revision=revision, files_metadata=with_sizes, timeout=ANSWER_SECONDS
            )
            if info.gated:  # Anyone may list its files.
                api.auth_check(repo, repo_type="dataset")
        except errors.RevisionNotFoundError as error:
            raise no_such_revision(repo, str(revision)) from error
        except errors.GatedRepoError as error:
            refusal = translate(error, f"datasets/{repo}")
            raise JobRefused(refusal.cause, refusal.fix) from error
        return info

    return _within(HEADER_SECONDS if with_sizes else ANSWER_SECONDS, repo, ask)


def _within(seconds: float, repo: str, request: Callable[[], Result]) -> Result:
    """A firewall that drops packets, or a name server that is silent, outlasts the client's own timeouts."""
    answer = start_thread(request)
    if not wait([answer], seconds).done:
        raise HubUnreachable(f"The hub did not answer within {seconds} s.")
    if error := answer.exception():
        raise error if isinstance(error, JobRefused) else translate(error, repo)
    return answer.result()


def translate(error: BaseException, repo: str) -> ClusterqError:
    from huggingface_hub import errors

    # Downloads wrap the hub's answer in a complaint about the cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return _gated(repo, has_token=error.response.status_code != 401)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return HubRefused(
            f"{repo} is neither a path here nor on the hub.",
            "Check the name. If it is private, log in with `hf auth login`.",
        )
    if isinstance(error, errors.NotASafetensorsRepoError | errors.RemoteEntryNotFoundError):
        return HubRefused(
            f"{repo} lacks config.json or safetensors weights.", "Choose a transformers checkpoint."
        )
    if isinstance(error, errors.HfHubHTTPError):
        if error.response.status_code == 401:
            return HubRefused(
                "The hub rejected your token.", "Log in again with `hf auth login`, or fix HF_TOKEN."
            )
        return HubUnreachable(f"The hub answered {error.response.status_code} for {repo}.")
    reason = redact(str(error).partition("\n")[0]).rstrip(".")
    return HubUnreachable(f"The hub cannot be reached: {reason}.")


def _gated(repo: str, *, has_token: bool) -> HubRefused:
    ask = f"Ask for access at https://huggingface.co/{repo}"
    if has_token:
        return HubRefused(f"{repo} is gated, and your token has no access to it.", f"{ask}.")
    return HubRefused(f"{repo} is gated, and you have no token.", f"{ask}, then run `hf auth login`.")
