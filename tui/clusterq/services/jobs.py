"""Listing and finding jobs, and reading their results."""

import shlex
from collections import Counter
from collections.abc import Callable
from typing import Any

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.runs.group import find_group
from clusterq.runs.listing import list_tracked
from clusterq.runs.lookup import RunIndex, find_parts, require_known_state
from clusterq.runs.names import resolved
from clusterq.runs.recording import record_outcomes
from clusterq.runs.report import StoredReport
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.arrays import task_count
from clusterq.slurm.jobs import current_user, list_history, list_jobs

_JSON_FIELDS = """
name user partition state reason nodes nodelist gpus elapsed time_limit submitted started ended exit_status
""".split()


def as_json(tracked: TrackedJob) -> dict[str, Any]:
    return {
        "job_id": tracked.job.id or None,
        **{key: getattr(tracked.job, key) for key in _JSON_FIELDS},
        "run_dir": str(tracked.run.folder) if tracked.run else None,
        "log": str(tracked.log_path()),
        "group": (tracked.run and tracked.run.group) or None,
        "params": tracked.run.params if tracked.run else {},
    }


def list_and_record(
    *, days: int | None, everyone: bool = False, on_damaged: Callable[[ClusterqError], None] = lambda _: None
) -> list[TrackedJob]:
    """Return what `read_listing` does, and record the outcome of every job that Slurm showed."""
    found = _ask_for_jobs(days, everyone, on_damaged)
    record_outcomes(found)
    return _as_listed(found, days)


def read_listing(*, days: int | None) -> list[TrackedJob]:
    """List the user's jobs that wait or run, then those that ended within `days`; with None, none of those."""
    return _as_listed(_ask_for_jobs(days), days)


def _ask_for_jobs(
    days: int | None, everyone: bool = False, on_damaged: Callable[[ClusterqError], None] = lambda _: None
) -> list[TrackedJob]:
    user = current_user()
    queued = list_jobs(user=None if everyone else user)
    accounted = list_history(user=user, days=days) if days else []
    return list_tracked(queued, accounted, days=days or 0, on_damaged=on_damaged)


def _as_listed(found: list[TrackedJob], days: int | None) -> list[TrackedJob]:
    if days is None:
        found = [item for item in found if not item.job.has_ended]
    return sorted(found, key=lambda item: (item.job.has_ended, -(item.job.submitted or 0), item.job.id))


def find_and_record(reference: str, index: RunIndex | None = None) -> list[TrackedJob]:
    """Find a job or its tasks, as `find_parts` does, and record the outcome of those that have ended."""
    parts = find_parts(reference, index)
    record_outcomes(parts)
    return parts


def tasks_in_words(parts: list[TrackedJob]) -> str:
    """Return a sentence on an array's tasks or a sweep's runs, or nothing for any other job."""
    states = Counter[str]()
    is_sweep = bool(parts[0].run and parts[0].run.group)
    for part in parts:
        if part.job.task or is_sweep:
            states[part.job.state] += task_count(part.job.id)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    return (
        f"Of its {states.total()} {'runs' if is_sweep else 'tasks'}: {counts}." if states.total() > 1 else ""
    )


def group_of_all(parts: list[TrackedJob]) -> str:
    """Return the sweep's id if these are several jobs of one sweep, for which no id of Slurm's stands."""
    runs = [part.run for part in parts if part.run and part.run.group]
    return runs[0].group if len({run.submission for run in runs}) > 1 else ""


def group_meant(reference: str, parts: list[TrackedJob]) -> str:
    """Return the sweep's id if the reference means a whole sweep, and not one of its jobs."""
    run = parts[0].run
    return run.group if run and run.group and find_group(resolved(reference)) else ""


def lost_runs(reference: str, found: TrackedJob) -> str:
    """Return a sentence if the reference means a whole sweep, of which some runs cannot be read."""
    group = find_group(group_meant(reference, [found]))
    return group.lost_in_words() if group else ""


def read_report(tracked: TrackedJob) -> StoredReport:
    job, run, named = tracked.job, tracked.run, shlex.quote(tracked.reference)
    if not run or run.workload != "quantize":
        raise BadInput(
            f"Job {job.id} is no quantization, so it has no report.", f"See `clusterq logs {named}`."
        )
    report = run.report()
    if report is None and job.has_ended:
        require_known_state([tracked])
        raise ClusterqError(
            f"Job {job.id} ended as {job.state} without a report.", f"See `clusterq why {named}`."
        )
    if report is None:
        raise ClusterqError(
            f"Job {job.id} is {job.state}; its report comes at the end.",
            f"Watch it with `clusterq logs -f {job.id}`.",
        )
    return report


def with_estimate(report: StoredReport, tracked: TrackedJob) -> StoredReport:
    """Return the report, with what preflight had expected."""
    if tracked.run and tracked.run.estimated_memory_bytes:
        return report.with_estimate(tracked.run.estimated_memory_bytes)
    return report
