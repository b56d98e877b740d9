"""`jobs`."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from clusterq.base.text import params_in_words
from clusterq.base.units import format_duration
from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import (
    print_json,
    print_problem,
    print_table,
    say,
    state_text,
)

if TYPE_CHECKING:
    from clusterq.runs.tracking import TrackedJob
    from clusterq.services.vitals import Vitals
    from clusterq.slurm.jobs import Job

_HEADINGS = (*"JOB NAME USER STATE PARTITION NODES GPUS TIME SUBMITTED".split(), "WHERE OR WHY")
_MOST_RUNS_LISTED = 20


def jobs(
    reference: Annotated[
        str | None,
        typer.Argument(
            metavar="[GROUP|JOB]",
            help="Only the runs of this sweep, or the tasks of this array.",
            show_default=False,
            autocompletion=completion.job_ids,
        ),
    ] = None,
    everyone: Annotated[
        bool, typer.Option("--all", help="Everyone's jobs in the queue, not only yours.")
    ] = False,
    days: Annotated[int, typer.Option(min=0, max=36500, help="How far back to list your ended jobs.")] = 7,
    active: Annotated[bool, typer.Option("--active", help="Only the jobs that wait or run.")] = False,
    json_output: JsonFlag = False,
) -> None:
    """List your jobs: those in the queue, then those that have ended.

    The progress and the alerts of those that run follow the table.

    Example: clusterq jobs --days 30
    """
    from clusterq.services import vitals
    from clusterq.services.jobs import as_json, find_and_record, list_and_record, lost_runs
    from clusterq.services.left_held import find_left_held
    from clusterq.slurm.jobs import current_user

    if reference:
        parts = find_and_record(reference)
        if lost := lost_runs(reference, parts[0]):
            print_problem("warning", lost)
        found = [item for item in parts if not (active and item.job.has_ended)]
        found.sort(key=lambda item: (item.run.position if item.run else 0, len(item.job.id), item.job.id))
    else:
        found = list_and_record(
            everyone=everyone,
            days=None if active else days,
            on_damaged=lambda error: print_problem("warning", error.cause, error.fix),
        )
    read = vitals.read_running(found, current_user())
    if json_output:
        print_json([as_json(tracked) | vitals.as_json(read.get(tracked.job)) for tracked in found])
    elif not found:
        say("No jobs. Start one with `clusterq submit`.")
    else:
        folded = {} if reference else _large_sweeps(found)
        print_table(_HEADINGS, _rows(found, folded))
        for group, runs in folded.items():
            say(f"`clusterq jobs {group}` lists its {len(runs):,} runs.")
        _print_vitals(read)
    for left in find_left_held(found):
        print_problem("warning", left.cause, left.fix)


def _large_sweeps(found: "list[TrackedJob]") -> "dict[str, list[TrackedJob]]":
    """Return the latest attempt of each run of the sweeps that would fill the screen, by sweep."""
    attempts = [(item.run, item) for item in found if item.run and item.run.group]
    latest: dict[str, dict[int, TrackedJob]] = {}
    for run, item in sorted(attempts, key=lambda attempt: attempt[0].created):
        latest.setdefault(run.group, {})[run.position] = item
    return {group: list(runs.values()) for group, runs in latest.items() if len(runs) > _MOST_RUNS_LISTED}


def _rows(
    found: "list[TrackedJob]", folded: "dict[str, list[TrackedJob]]"
) -> Iterator[tuple[str | Text, ...]]:
    from clusterq.services.jobs import tasks_in_words

    listed = set()
    for tracked in found:
        run, row = tracked.run, _row(tracked.job)
        if not run or not run.group:
            yield row
        elif run.group not in folded:
            yield *row[:-1], f"{row[-1]} [{run.group} {params_in_words(run.params)}]".lstrip()
        elif run.group not in listed:
            listed.add(run.group)
            runs = folded[run.group]
            foremost = min(
                runs, key=lambda item: (item.job.has_ended, item.job.state in ("PENDING", "COMPLETED"))
            )
            yield run.group, *_row(foremost.job)[1:-1], tasks_in_words(runs)


def _print_vitals(read: "dict[Job, Vitals]") -> None:
    """Print progress and alerts on stderr, so that the table keeps one line for each job, and its columns."""
    for job, vitals in read.items():
        if vitals.progress or vitals.loss:
            say(f"Job {job.id}: {_progress_in_words(vitals)}")
    for job, vitals in read.items():
        for alert in vitals.alerts:
            print_problem("warning", f"Job {job.id}: {alert.summary}")


def _progress_in_words(vitals: "Vitals") -> str:
    parts, progress = [], vitals.progress
    if progress:
        parts.append(f"{progress.unit} {progress.step}" + (f" of {progress.total}" if progress.total else ""))
    if progress and progress.eta_seconds and not vitals.is_stuck:
        parts.append(f"{format_duration(progress.eta_seconds)} left")
    if vitals.loss:
        parts.append(f"loss {vitals.loss[-1][1]:.4g}")
    if vitals.gpu_percent is not None:
        parts.append(f"GPUs at {vitals.gpu_percent:.0f}%")
    return ", ".join(parts)


def _row(job: "Job") -> tuple[str | Text, ...]:
    elapsed = submitted = "-"
    if job.elapsed:
        elapsed = format_duration(job.elapsed)
    if job.submitted:
        submitted = time.strftime("%m-%dT%H:%M", time.localtime(job.submitted))
    return (
        job.id or "?",
        job.name,
        job.user,
        state_text(job.state),
        job.partition or "-",
        str(job.nodes),
        str(job.gpus),
        elapsed,
        submitted,
        job.nodelist or job.present_reason,
    )
