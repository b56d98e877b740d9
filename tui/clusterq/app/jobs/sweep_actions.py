"""What the job list does with a whole sweep: rerun its failed runs, or open its plan in the form."""

from functools import partial
from typing import TYPE_CHECKING, cast

from clusterq.app.background import in_thread
from clusterq.app.launch import starts
from clusterq.app.launch.plan_views import submission_view
from clusterq.app.launch.rerun import Rerun
from clusterq.app.widgets.dialogs import Confirm, Override, SameOrMoreTime
from clusterq.base.errors import BadInput
from clusterq.base.findings import errors_in
from clusterq.base.units import counted
from clusterq.plan.storage import Values
from clusterq.runs.tracking import TrackedJob
from clusterq.services.plan_of_run import only_tasks_of
from clusterq.services.sweeps.rerun import SweepRerun, check_rerun, failed_tasks

if TYPE_CHECKING:
    from clusterq.app.base_app import BaseApp
    from clusterq.app.launch.screen import LaunchScreen


async def rerun_failed(app: "BaseApp", parts: list[TrackedJob]) -> None:
    """Rerun, after asking, those of a sweep's runs or an array's tasks that did not complete."""
    run = parts[0].run
    assert run
    if not run.group:
        job_id = failed_tasks(parts)
        await app.open_rerun(Rerun(run, job_id), only_tasks_of(job_id, run), submit=True)
        return
    rerun = await _confirmed_rerun(app, run.group, parts, {})
    if not rerun:
        return
    runs, told = await in_thread(rerun.submit)
    app.sources.job_feed.expect(run.group)
    app.queue.hurry()
    app.notify(f"Submitted {counted(len(runs), 'run')} again.")
    for finding in told:
        severity = "information" if finding.severity == "note" else "warning"
        app.notify(f"{finding.message} {finding.fix}".strip(), severity=severity, timeout=10)  # type: ignore[arg-type]


async def _confirmed_rerun(
    app: "BaseApp", group_id: str, parts: list[TrackedJob], changes: Values
) -> SweepRerun | None:
    """Check the rerun and ask. If the user takes more time, do so again with that."""
    rerun = await in_thread(partial(check_rerun, parts, changes, only_failed=True, thorough=True))
    if not rerun or not rerun.checked.sweep:
        raise BadInput(f"No run of {group_id} is left to rerun.")
    which = counted(rerun.checked.sweep.size, "failed run")
    heading, view = f"Rerun {which} of {group_id}?", submission_view(rerun.checked)
    if errors_in(rerun.checked.findings):
        is_confirmed = await app.push_screen_wait(Override(f"{which} did not pass the checks", view))
    elif rerun.more_time:
        answer = await app.push_screen_wait(SameOrMoreTime(heading, view))
        if answer == "more":
            return await _confirmed_rerun(
                app, group_id, parts, {"resources": {"time": rerun.more_time.limit}}
            )
        is_confirmed = answer == "same"
    else:
        is_confirmed = await app.push_screen_wait(Confirm(heading, view))
    return rerun if is_confirmed else None


async def open_in_form(app: "BaseApp", group_id: str) -> None:
    """Open the sweep's plan, with its placeholders and lists, to be submitted as a new sweep."""
    start = await in_thread(partial(starts.start_from_sweep, group_id))
    launch = cast("LaunchScreen", await app.go_to("launch"))
    await launch.take_start(start)
