"""The options and the output of a sweep, for `submit` and `resubmit`."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from clusterq.base.findings import Finding
from clusterq.base.units import counted
from clusterq.cli.output import err, print_findings, print_json, print_table, say
from clusterq.cli.submit_steps import (
    console_for_ids,
    follow_submitted,
    go_where_it_runs,
    script_and_plan,
    stop_unless_forced,
)

if TYPE_CHECKING:
    from clusterq.cli.options import SubmitOptions
    from clusterq.runs.record import Run
    from clusterq.services.checked import Checked, CheckedSweep

_PANEL = "Sweep"
_ROWS_SHOWN = 50

SweepOption = Annotated[
    list[str] | None,
    typer.Option(
        "--sweep",
        metavar="NAME=A,B",
        help="One run for each combination of values. NAME fills {NAME}, or is a key such as recipe or nodes.",
        rich_help_panel=_PANEL,
        show_default=False,
    ),
]
MaxRunningOption = Annotated[
    str | None,
    typer.Option(
        "--max-running", metavar="N", help="The most runs of the sweep at once.", rich_help_panel=_PANEL
    ),
]
WhichRunsFlag = Annotated[
    bool | None,
    typer.Option(
        "--failed/--all",
        help="Only the runs or tasks that did not complete. Default: --failed for a sweep, --all for an array.",
        rich_help_panel=_PANEL,
        show_default=False,
    ),
]


def sweep_values(assignments: list[str] | None, max_running: str | None) -> dict[str, Any]:
    """Return the two options as a partial plan."""
    from clusterq.plan.sweep.expansion import MAX_RUNNING, SWEEP
    from clusterq.plan.sweep.lists import from_flags

    values: dict[str, Any] = {}
    if assignments:
        values[SWEEP] = from_flags(assignments)
    if max_running is not None:
        values[MAX_RUNNING] = max_running
    return values


def launch_sweep(
    checked: "Checked", submit: Callable[[], tuple[list["Run"], list[Finding]]], options: "SubmitOptions"
) -> None:
    """Submit, unless this is a dry run or the checks failed."""
    assert checked.sweep
    print_findings(checked.findings)
    result: dict[str, Any] = {"group": None, "jobs": [], "job_id": None, "run_dir": None}
    result["findings"] = [asdict(finding) for finding in checked.findings]
    if options.dry_run:
        _show_dry_run(checked, result, options)
        raise typer.Exit(0 if options.force else checked.exit_status)
    stop_unless_forced(checked.exit_status, result, options)
    runs, told = submit()
    print_findings(told)
    _announce(checked, runs, result, options)


def _show_dry_run(checked: "Checked", result: dict[str, Any], options: "SubmitOptions") -> None:
    sweep = checked.sweep
    assert sweep
    shown = script_and_plan(checked, options)
    if not options.json_output:
        rows: list[tuple[str, dict[str, str], object]] = []
        for member, own, _ in sweep.runs:
            job = own.draft.plan.quantize
            rows.append((str(member.position), member.params, job and job.export_dir))
        _print_runs("RUN", rows, err)
        say(f"{_size_in_words(sweep)}. This is the script of the first:")
        sys.stdout.buffer.write(shown["script"].encode())
        return
    for run in sweep.runs:
        plan = run.checked.draft.plan.model_dump(exclude_none=True) if shown["plan"] else None
        result["jobs"].append({"job_id": None, "run_dir": None, "params": run.member.params, "plan": plan})
    print_json(result | shown)


def _size_in_words(sweep: "CheckedSweep") -> str:
    size = counted(sweep.size, "run")
    if sweep.max_running and sweep.max_running < sweep.size:
        return f"{size}, at most {sweep.max_running} at once"
    return size


def _print_runs(heading: str, rows: list[tuple[str, dict[str, str], object]], console: Console) -> None:
    """Print each run's name, its parameters and, if it has one, its export folder."""
    has_folders = any(folder for _, _, folder in rows)
    table = []
    for name, params, folder in rows[:_ROWS_SHOWN]:
        values = [value.replace("\n", "\\n") for value in params.values()]
        table.append([name, *values, *([str(folder)] if has_folders else [])])
    print_table([heading, *rows[0][1], *(["EXPORT"] if has_folders else [])], table, console)
    if len(rows) > len(table):
        say(f"... and {len(rows) - len(table):,} more.")


def _announce(
    checked: "Checked", runs: list["Run"], result: dict[str, Any], options: "SubmitOptions"
) -> None:
    from clusterq.services.code import code_findings
    from clusterq.services.export_folders import export_dir_of

    sweep, group = checked.sweep, runs[0].group
    assert sweep
    for run in runs:
        job = {"job_id": run.job_id, "run_dir": str(run.folder), "params": run.params}
        if export_dir := export_dir_of(run):
            job["export_dir"] = str(export_dir)
        result["jobs"].append(job)
    result["group"] = group
    if len({run.submission for run in runs}) == 1:
        result["job_id"] = runs[0].parent_id
    for summary in list(dict.fromkeys(run.checked.summary for run in sweep.runs[:_ROWS_SHOWN]))[:5]:
        say(summary)
    print_findings(code_findings(runs[0]))
    console = console_for_ids(options)
    what = f"sweep {group}" if sweep.values else f"again in sweep {group}"
    console.print(f"Submitted {what}: {_size_in_words(sweep)}", soft_wrap=True)
    _print_runs(
        "JOB", [(job["job_id"], job["params"], job.get("export_dir")) for job in result["jobs"]], console
    )
    go_where_it_runs(runs[0])
    if options.follow:
        _follow(runs, result, options)
        return
    say(f"Watch it with: clusterq jobs {group}")
    say(f"Compare its runs with: clusterq compare {group}")
    if options.json_output:
        print_json(result)


def _follow(runs: list["Run"], result: dict[str, Any], options: "SubmitOptions") -> None:
    from clusterq.cli.follow import exit_with_outcome

    ended = follow_submitted(runs, runs[0].group, options)
    if options.json_output:
        states = {item.job.id: item.job.state for item in ended or ()}
        jobs = [job | {"state": states.get(job["job_id"])} for job in result["jobs"]]
        print_json(result | {"jobs": jobs, "state": ended[0].job.state if ended else None})
    exit_with_outcome(ended)
