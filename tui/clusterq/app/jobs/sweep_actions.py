"""What the job list does with a whole sweep: rerun the runs that went wrong, or open its plan in the form."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from clusterq.app.background import in_thread
from clusterq.app.jobs.rerun_dialogs import RerunChanges, RerunQuestion, TypedChanges
from clusterq.app.launch import starts
from clusterq.app.launch.plan_views import submission_view
from clusterq.app.launch.rerun import Rerun
from clusterq.base.errors import BadInput
from clusterq.base.findings import errors_in
from clusterq.base.units import counted
from clusterq.runs.group import runs_of
from clusterq.runs.tracking import TrackedJob
from clusterq.services.plan_of_run import only_tasks_of
from clusterq.services.sweeps.rerun import SweepRerun, check_rerun, failed_tasks

if TYPE_CHECKING:
    from clusterq.app.base_app import BaseApp
    from clusterq.app.launch.screen import LaunchScreen


async def rerun_failed(app: "BaseApp", parts: list[TrackedJob]) -> None:
    """Rerun these runs of a sweep, or failed tasks of an array, after asking. A run that goes on is replaced."""
    run = parts[0].run
    assert run
    if not run.group:
        job_id = failed_tasks(parts)
        await app.open_rerun(Rerun(run, job_id), only_tasks_of(job_id, run), submit=True)
        return
    if rerun := await _confirmed_rerun(app, run.group, parts):
        runs, told = await in_thread(rerun.submit)
        app.expect(run.group)
        app.notify(f"Submitted {counted(len(runs), 'run')} again.")
        app.tell(told)


def _check(group_id: str, parts: list[TrackedJob], typed: TypedChanges) -> SweepRerun:
    changes, arguments = typed.read()
    # The list may still show an attempt that has been rerun since, and the new one must not be replaced for it.
    latest = {run.folder for run in runs_of(group_id)}
    parts = [part for part in parts if part.run and part.run.folder in latest]
    rerun = None
    if parts:
        rerun = check_rerun(
            parts, changes, arguments=arguments, only_failed=False, replaces=True, thorough=True
        )
    if not rerun or not rerun.checked.sweep:
        raise BadInput(f"No run of {group_id} is left to rerun.")
    return rerun


async def _confirmed_rerun(app: "BaseApp", group_id: str, parts: list[TrackedJob]) -> SweepRerun | None:
    """Check the rerun and ask, again after each change."""
    check = partial(_check, group_id, parts)
    troubles = {part.run.position: app.polling.vitals.book.trouble_of(part) for part in parts if part.run}
    typed = TypedChanges()
    rerun = await in_thread(partial(check, typed))
    while True:
        assert rerun.checked.sweep
        which = f"{counted(rerun.checked.sweep.size, 'run')} of {group_id}"
        answer = await app.push_screen_wait(_question(rerun, which, troubles))
        if answer == "change":
            if changed := await app.push_screen_wait(RerunChanges(f"Change {which}", typed, check)):
                typed, rerun = changed
        elif answer == "only ended":
            going_on = {old.job.id for old in rerun.replaced}
            check = partial(_check, group_id, [part for part in parts if part.job.id not in going_on])
            rerun = await in_thread(partial(check, typed))
        elif answer == "more time" and rerun.more_time:
            typed = replace(typed, time=rerun.more_time.limit)
            rerun = await in_thread(partial(check, typed))
        else:
            return rerun if answer else None


def _question(rerun: SweepRerun, which: str, troubles: dict[int, str]) -> RerunQuestion:
    checked, has_errors = rerun.checked, bool(errors_in(rerun.checked.findings))
    old_jobs = ""
    if rerun.replaced:
        old_jobs = f"This cancels {', '.join(old.job.id for old in rerun.replaced)}, still in the queue."
    view = submission_view(checked, old_jobs, troubles=troubles)
    heading = f"{which} did not pass the checks" if has_errors else f"Rerun {which}?"
    return RerunQuestion(heading, view, rerun)


async def open_in_form(app: "BaseApp", group_id: str) -> None:
    """Open the sweep's plan, with its placeholders and lists, to be submitted as a new sweep."""
    start = await in_thread(partial(starts.start_from_sweep, group_id))
    launch = cast("LaunchScreen", await app.go_to("launch"))
    await launch.take_start(start)
