"""Keeping a rerun to its sweep's limit, while other runs of the sweep are still in the queue.

A new job waits for all the earlier ones, but for as many as leave it its places. So whichever job was submitted last
among those that run, it and those before it are within the limit, also after any of them is cancelled.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.runs.group import find_group
from clusterq.runs.lookup import track_group
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob


class Turn(NamedTuple):
    # How many of the new runs may run at once, and the jobs that have to end before any does.
    places: int
    behind: tuple[str, ...] = ()


def limit_of(group_id: str) -> int | None:
    """Return the sweep's limit. If its own folder is gone or damaged, its runs can still be run again."""
    with suppress(ClusterqError):
        if group := find_group(group_id):
            return group.max_running
    return None


def turn_for(size: int, limit: int, attempts: list[TrackedJob], replaced: Collection[Path] = ()) -> Turn:
    """Return when that many new runs may start. `replaced` has the run directories of those that give way."""
    runs_by_job = Counter[str]()
    for item in attempts:
        if item.run and not item.job.has_ended and item.run.folder not in replaced:
            runs_by_job[item.job.parent_id] += 1
    free = limit - runs_by_job.total()
    # An array keeps its limit to its end, so a few free places would hold many runs back for long.
    if free >= min(size, limit / 2):
        return Turn(free)
    spare, behind = max(limit - size, 0), []
    # The newest are likely to end last, so it is those that it runs beside.
    for job_id in sorted(runs_by_job, key=int, reverse=True):
        if runs_by_job[job_id] <= spare:
            spare -= runs_by_job[job_id]
        else:
            behind.append(job_id)
    return Turn(limit, tuple(reversed(behind)))


def jobs_ahead_of_rerun(earlier: Run, *, replaces: bool) -> tuple[str, ...]:
    """Return the jobs that have to end before one run of a sweep starts again."""
    limit = limit_of(earlier.group)
    if not limit:
        return ()
    attempts = track_group(earlier.group, every_attempt=True)
    return turn_for(1, limit, attempts, [earlier.folder] if replaces else []).behind
