"""`resubmit` of a sweep, or of several of its runs."""

from typing import TYPE_CHECKING, Any

from clusterq.cli.launch import launch_plan
from clusterq.cli.options import SubmitOptions
from clusterq.cli.output import print_findings, print_json, print_problem, say
from clusterq.cli.sweep import launch_sweep

if TYPE_CHECKING:
    from clusterq.plan.arguments import ArgumentChanges
    from clusterq.runs.tracking import TrackedJob


def resubmit_sweep(
    parts: list["TrackedJob"],
    flags: dict[str, Any],
    arguments: "ArgumentChanges",
    site: str | None,
    options: SubmitOptions,
    *,
    only_failed: bool,
    replaces: bool,
    same_code: bool,
) -> None:
    """Rerun some of a sweep's runs in their group or, given other values, start a new sweep from its plan."""
    from clusterq.plan.merge import stack
    from clusterq.plan.profile import load_profile
    from clusterq.plan.sweep.expansion import SWEEP
    from clusterq.runs.group import find_group
    from clusterq.services.arguments import with_changes
    from clusterq.services.jobs import tasks_in_words
    from clusterq.services.planning import Planner
    from clusterq.services.sweeps.rerun import check_rerun, code_of
    from clusterq.services.sweeps.stored_plan import plan_around

    assert parts[0].run
    group = parts[0].run.group
    if SWEEP in flags:
        runs = [part.run for part in parts if part.run]
        say(f"It starts from the plan of the sweep {group}.")
        values, notes = with_changes(stack(plan_around(runs), flags), arguments)
        print_findings(notes)
        snapshot = code_of(runs) if same_code else None
        launch_plan(Planner(load_profile(site), snapshot=snapshot), values, options)
        return
    if (sweep := find_group(group)) and (lost := sweep.lost_in_words()):
        print_problem("warning", lost)
    thorough = options.force or options.dry_run
    rerun = check_rerun(
        parts,
        flags,
        site,
        arguments,
        only_failed=only_failed,
        replaces=replaces,
        same_code=same_code,
        thorough=thorough,
    )
    if rerun:
        launch_sweep(rerun.checked, rerun.submit, options)
        return
    say(f"No run of {group} has failed, so nothing was submitted. {tasks_in_words(parts)}".rstrip())
    say("With --all, every run is submitted again.")
    if options.json_output:
        print_json({"group": group, "jobs": [], "job_id": None, "run_dir": None, "findings": []})
