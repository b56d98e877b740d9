"""The question before a job is submitted, whether it comes from the form or from a user's script."""

from typing import Literal

from rich.console import RenderableType

from clusterq.app.base_app import BaseApp
from clusterq.app.widgets.dialogs import Confirm, CopyOrReplace, Override


def replacement_note(old_job: str, *, is_queued: bool) -> str:
    fate = "It is cancelled once this one is accepted. " if is_queued else ""
    return f"This replaces {old_job}. {fate}Jobs that wait for it then wait for this one."


async def ask_to_submit(
    app: BaseApp, name: str, view: RenderableType, *, has_errors: bool, has_old_job: bool, replaces: bool
) -> Literal["copy", "replace"] | None:
    """Return None for no. Whether an old job in the queue gives way is asked too, unless `replaces` settles it."""
    if has_errors:
        agreed = await app.push_screen_wait(Override(f"{name} did not pass its checks", view))
    elif has_old_job and not replaces:
        return await app.push_screen_wait(CopyOrReplace(f"Submit {name}?", view))
    else:
        agreed = await app.push_screen_wait(Confirm(f"Submit {name}?", view))
    if not agreed:
        return None
    return "replace" if replaces else "copy"
