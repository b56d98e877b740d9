"""From a checked request to a job, for plans and scripts alike."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from clusterq.base.findings import Finding, errors_in
from clusterq.cli.options import SubmitOptions
from clusterq.cli.output import err, print_findings, print_findings_in, print_json, say
from clusterq.cli.submit_steps import (
    console_for_ids,
    follow_submitted,
    go_where_it_runs,
    script_and_plan,
    stop_unless_forced,
)
from clusterq.cli.sweep import launch_sweep

if TYPE_CHECKING:
    from clusterq.plan.profile import Profile
    from clusterq.runs.record import Run
    from clusterq.services.job_replace import Replacement
    from clusterq.services.planning import Planner


def launch_plan(
    planner: "Planner",
    values: dict[str, Any],
    options: SubmitOptions,
    replacement: "Replacement | None" = None,
) -> None:
    from clusterq.runs.all_or_none import with_handover
    from clusterq.services.chains.handover import hand_over

    checked = planner.check(
        values, thorough=options.force or options.dry_run, needs_slurm=not options.dry_run
    )
    if sweep := checked.sweep:
        from clusterq.services.sweeps.submitting import submit_sweep

        launch_sweep(checked, lambda: (submit_sweep(sweep, planner.snapshot), []), options)
        return
    print_findings(checked.findings)

    def submit() -> "Run":
        if replacement:
            run, told = replacement.submit(planner, checked, force=options.force)
        elif planner.earlier:
            with with_handover():
                run = planner.submit(checked, force=options.force)
                told = hand_over(planner.earlier, run)
        else:
            run, told = planner.submit(checked, force=options.force), []
        print_findings(told)
        if planner.earlier and planner.earlier.group and not run.group:
            say(f"A parameter has changed, so this job is no run of the sweep {planner.earlier.group}.")
        say(checked.summary)
        return run

    shown = script_and_plan(checked, options)
    submit_or_show(checked.findings, checked.exit_status, shown, submit, options)


def launch_script(path: Path, flags: dict[str, Any], profile: "Profile", options: SubmitOptions) -> None:
    from clusterq.services.scripts import check_for_submit, submit_checked

    arguments = flags.pop("command", [])
    agent = flags.get("launch", {}).pop("agent", None)
    freeze = flags.get("launch", {}).pop("freeze", None)
    checked = check_for_submit(path, flags)
    print_findings(finding for finding in checked.findings if finding.rule == "after")
    problems = [
        finding for finding in checked.findings if finding.severity != "note" and finding.rule != "after"
    ]
    print_findings_in(path, problems, err)
    if checked.options and (options.dry_run or "gpus" in flags.get("resources", {})):
        words = shlex.join(option.word for option in checked.options)
        say(f"On sbatch's command line, over the directives: {words}")
    submit_or_show(
        checked.findings,
        1 if errors_in(checked.findings) else 0,
        {"script": checked.shown},
        lambda: submit_checked(checked, profile, arguments, force=options.force, agent=agent, freeze=freeze),
        options,
    )


def submit_or_show(
    findings: list[Finding],
    status: int,
    shown: dict[str, Any],
    submit: Callable[[], "Run"],
    options: SubmitOptions,
) -> None:
    """Submit, unless this is a dry run or the checks failed.

    `status` is the exit status of the checks, and `shown` is what a dry run prints.
    """
    from clusterq.services.code import code_findings

    result = {"job_id": None, "run_dir": None, "findings": [asdict(finding) for finding in findings]}
    if options.dry_run:
        if options.json_output:
            print_json(result | shown)
        else:
            sys.stdout.buffer.write(shown["script"].encode())
        raise typer.Exit(0 if options.force else status)
    stop_unless_forced(status, result, options)
    run = submit()
    about_code = code_findings(run)
    print_findings(about_code)
    result["findings"] = [asdict(finding) for finding in [*findings, *about_code]]
    _announce(run, result | {"job_id": run.job_id, "run_dir": str(run.folder)}, options)


def _announce(run: "Run", result: dict[str, Any], options: SubmitOptions) -> None:
    """Tell of a submitted run and, if asked, stay with it. Under --json, stdout holds one document alone."""
    from clusterq.services.export_folders import export_dir_of
    from clusterq.services.sweeps.limit import limit_of

    assert run.job_id
    console_for_ids(options).print(f"Submitted job {run.job_id}", soft_wrap=True)
    say(f"Run directory: {run.folder}")
    if run.group:
        limit = limit_of(run.group)
        within = f", and keeps to its limit of {limit} at once" if limit else ""
        say(f"It takes the old run's place in the sweep {run.group}{within}.")
        result = result | {"group": run.group, "params": run.params}
    if export_dir := export_dir_of(run):
        say(f"Export folder: {export_dir}")
        result = result | {"export_dir": str(export_dir)}
    go_where_it_runs(run)
    if not options.follow:
        say(f"Watch it with: clusterq logs -f {run.job_id}")
        if options.json_output:
            print_json(result)
        return
    from clusterq.cli.follow import exit_with_outcome

    ended = follow_submitted([run], run.job_id, options)
    state = ended[0].job.state if ended else None
    if options.json_output:
        print_json(result | {"state": state})
    elif state == "COMPLETED" and export_dir:
        say(f"See the result with: clusterq report {run.job_id}")
    exit_with_outcome(ended)
