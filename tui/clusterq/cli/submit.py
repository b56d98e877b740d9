"""`submit` and `resubmit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding
from clusterq.cli.launch import launch_plan, launch_script
from clusterq.cli.options import (
    ArgOption,
    DropArgOption,
    JobArgument,
    JsonFlag,
    SiteOption,
    SubmitOptions,
    TemplateOption,
)
from clusterq.cli.output import print_findings, print_problem
from clusterq.cli.plan_flags import with_plan_flags
from clusterq.cli.resubmit_sweep import resubmit_sweep
from clusterq.cli.sweep import MaxRunningOption, SweepOption, WhichRunsFlag, sweep_values

if TYPE_CHECKING:
    from clusterq.plan.flag_values import FlagValues

PlanOrScriptArgument = Annotated[
    Path | None, typer.Argument(metavar="FILE", help="A plan, or an sbatch script.", show_default=False)
]
FromOption = Annotated[
    str | None,
    typer.Option("--from", metavar="JOB", help="The quantization whose export is to be served or evaluated."),
]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Check, print the script, and submit nothing.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Submit even if checks fail.")]
FollowFlag = Annotated[
    bool, typer.Option("--follow", "-f", help="Stream the log, and exit with the job's outcome.")
]
ReplaceFlag = Annotated[
    bool,
    typer.Option(
        "--replace", help="Once the new job is accepted, hand it the jobs that wait for JOB, and cancel JOB."
    ),
]
SameCodeFlag = Annotated[bool, typer.Option("--same-code", help="Run JOB's frozen code, not today's.")]


@with_plan_flags
def submit(
    flags: dict[str, Any],
    plan_file: PlanOrScriptArgument = None,
    template: TemplateOption = None,
    from_job: FromOption = None,
    sweep: SweepOption = None,
    max_running: MaxRunningOption = None,
    site: SiteOption = None,
    dry_run: DryRunFlag = False,
    force: ForceFlag = False,
    follow: FollowFlag = False,
    json_output: JsonFlag = False,
) -> None:
    """Check a job, then submit it: a quantization with --model, or your own command after --.

    Example: clusterq submit -N 2 --gpus-per-node 8 --follow -- python train.py --lr 1e-5
    """
    from clusterq.plan.merge import stack
    from clusterq.plan.profile import load_profile
    from clusterq.plan.stages import has_stages
    from clusterq.sbatch.source import is_script
    from clusterq.services.planning import Planner, starting_values

    options = SubmitOptions(dry_run, force, follow, json_output)
    swept = sweep_values(sweep, max_running)
    for_stages = cast("FlagValues", flags).for_every_workload | swept
    flags = stack(flags, swept)
    if not plan_file or not is_script(plan_file):
        values = starting_values(plan_file, template)
        if has_stages(values) and from_job:
            raise BadInput("A plan with stages takes no --from.", "Start it after a job with --after JOB.")
        if has_stages(values):
            from clusterq.cli.chain import launch_chain

            label = plan_file.stem if plan_file else "chain"
            launch_chain(Planner(load_profile(site)), values, for_stages, label, options)
            return
        if from_job:
            from clusterq.services.export_of_job import values_from_job

            handed = values_from_job(from_job, values)
            values = stack(values, handed)
            if "after" in handed:
                flags["after"] = [*flags.get("after", []), *handed["after"]]
        launch_plan(Planner(load_profile(site)), stack(values, flags), options)
    elif swept:
        raise BadInput(
            "A script is submitted unchanged, so it has no placeholders to sweep.",
            f"Make it a plan with `clusterq import {plan_file} > plan.toml`, put {{NAME}} in that, and sweep it.",
        )
    elif template or from_job:
        raise BadInput(
            "A script is submitted unchanged, so it takes no --template or --from.", "Give one or the other."
        )
    else:
        launch_script(plan_file, flags, load_profile(site), options)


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
    from clusterq.runs.code.snapshot import Snapshot
    from clusterq.runs.lookup import id_meant
    from clusterq.runs.names import job_to_change
    from clusterq.services.arguments import take_changes, with_changes
    from clusterq.services.job_replace import Replacement, second_copy
    from clusterq.services.jobs import find_and_record, group_meant
    from clusterq.services.plan_of_run import only_tasks_of, rerun
    from clusterq.services.sweeps.rerun import failed_tasks, filled_for, labels_in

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
    if run.group:
        label = labels_in(run.group).get(run.position, str(run.position))
        flags, changes = filled_for(run, label, flags, changes)
    replacement = Replacement.of(run, job_id) if replace else None
    inherited = replacement.inherited_values() if replacement else {}
    planner, values, notes = rerun(run, stack(only_tasks_of(job_id, run), inherited, flags), site)
    if same_code:
        planner.snapshot = Snapshot.of_run(run.folder, job_id)
    values, changed = with_changes(values, changes)
    notes += changed
    if not replace and not sweep:
        array = values.get("resources", {}).get("array") or ""
        if copy := second_copy(parts, array):
            notes.append(
                Finding("second-copy", "warning", copy, "With --replace, the new job takes its place.")
            )
    print_findings(notes)
    launch_plan(planner, values, options, replacement)
