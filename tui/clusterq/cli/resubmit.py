"""`resubmit`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterq.base.errors import BadInput
from clusterq.cli.launch import launch_plan
from clusterq.cli.options import (
    DryRunFlag,
    FollowFlag,
    ForceFlag,
    JobArgument,
    JsonFlag,
    SiteOption,
    SubmitOptions,
)
from clusterq.cli.output import print_findings, print_problem
from clusterq.cli.plan_flags import with_plan_flags
from clusterq.cli.resubmit_sweep import resubmit_sweep
from clusterq.cli.submit_steps import warn_of_second_copy
from clusterq.cli.sweep import MaxRunningOption, SweepOption, WhichRunsFlag, sweep_values

if TYPE_CHECKING:
    from clusterq.plan.arguments import ArgumentChanges
    from clusterq.runs.tracking import TrackedJob

ArgOption = Annotated[
    list[str] | None,
    typer.Option(
        "--arg",
        metavar="NAME=VALUE",
        help="Change or add one argument of your program. So does -- --lr 1e-4. Repeatable.",
    ),
]
DropArgOption = Annotated[
    list[str] | None,
    typer.Option("--drop-arg", metavar="NAME", help="Remove one argument of your program. Repeatable."),
]
ReplaceFlag = Annotated[
    bool,
    typer.Option(
        "--replace", help="Once the new job is accepted, hand it the jobs that wait for JOB, and cancel JOB."
    ),
]
SameCodeFlag = Annotated[bool, typer.Option("--same-code", help="Run JOB's frozen code, not today's.")]


@with_plan_flags
def resubmit(
    flags: dict[str, Any],
    job: JobArgument,
    arg: ArgOption = None,
    drop_arg: DropArgOption = None,
    replace: ReplaceFlag = False,
    same_code: SameCodeFlag = False,
    only_failed: WhichRunsFlag = None,
    sweep: SweepOption = None,
    max_running: MaxRunningOption = None,
    site: SiteOption = None,
    dry_run: DryRunFlag = False,
    force: ForceFlag = False,
    follow: FollowFlag = False,
    json_output: JsonFlag = False,
) -> None:
    """Run a job again, with changes. A quantization goes on from its last save; 12_3 reruns one task.

    Of a sweep, the runs that did not complete run again.

    Example: clusterq resubmit last -t 8h --exclude node17 -- --lr 1e-4
    """
    from clusterq.plan.merge import stack
    from clusterq.runs.lookup import id_meant
    from clusterq.runs.names import job_to_change
    from clusterq.services.arguments import take_changes
    from clusterq.services.jobs import find_and_record, group_meant
    from clusterq.services.sweeps.rerun import failed_tasks

    changes = take_changes(flags, arg, drop_arg)
    if replace:
        meant = job_to_change(job)
        if meant.namesakes:
            print_problem("warning", *meant.left_alone(job))
        job = meant.reference
    parts = find_and_record(job)
    tracked = parts[0]
    run = tracked.run
    options = SubmitOptions(dry_run, force, follow, json_output)
    flags = stack(flags, sweep_values(sweep, max_running))
    if run is None or run.workload == "script":
        from clusterq.cli.resubmit_script import resubmit_script

        job_id = failed_tasks(parts) if only_failed else id_meant(job, tracked)
        resubmit_script(tracked, job_id, flags, changes, site, options, replaces=replace, same_code=same_code)
        return
    if sweep and replace:
        raise BadInput(
            "A new sweep replaces no job.", "Leave out --replace, and cancel the old job yourself."
        )
    is_whole_sweep = bool(group_meant(job, parts))
    if is_whole_sweep or (run.group and (parts[1:] or only_failed or sweep or max_running)):
        only_failed = is_whole_sweep if only_failed is None else only_failed
        resubmit_sweep(
            parts,
            flags,
            changes,
            site,
            options,
            only_failed=only_failed,
            replaces=replace,
            same_code=same_code,
        )
        return
    job_id = failed_tasks(parts) if only_failed else id_meant(job, tracked)
    _resubmit_plan(parts, job_id, flags, changes, site, options, replaces=replace, same_code=same_code)


def _resubmit_plan(
    parts: list["TrackedJob"],
    job_id: str,
    flags: dict[str, Any],
    changes: "ArgumentChanges",
    site: str | None,
    options: SubmitOptions,
    *,
    replaces: bool,
    same_code: bool,
) -> None:
    from clusterq.plan.merge import stack
    from clusterq.plan.sweep.expansion import SWEEP
    from clusterq.runs.code.snapshot import Snapshot
    from clusterq.services.arguments import with_changes
    from clusterq.services.job_replace import Replacement, second_copy
    from clusterq.services.plan_of_run import only_tasks_of, rerun
    from clusterq.services.sweeps.rerun import filled_for, labels_in

    run = parts[0].run
    assert run
    if run.group:
        label = labels_in(run.group).get(run.position, str(run.position))
        flags, changes = filled_for(run, label, flags, changes)
    replacement = Replacement.of(run, job_id) if replaces else None
    inherited = replacement.inherited_values() if replacement else {}
    planner, values, notes = rerun(run, stack(only_tasks_of(job_id, run), inherited, flags), site)
    if same_code:
        planner.snapshot = Snapshot.of_run(run.folder, job_id)
    values, changed = with_changes(values, changes)
    print_findings(notes + changed)
    if not replaces and SWEEP not in flags:
        warn_of_second_copy(second_copy(parts, values.get("resources", {}).get("array") or ""))
    launch_plan(planner, values, options, replacement)
