"""A comparison that follows its runs. It asks Slurm nothing: their states come from the app's queue."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from clusterq.app.jobs.feed import QueueSnapshot
from clusterq.runs.group import attempts_of
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.services.compare.comparison import ComparedRun, Comparer, Comparison
from clusterq.services.compare.members import Members, first_attempts_of, identity, one_by_one
from clusterq.telemetry.goals import Goal
from clusterq.telemetry.metrics import Point

_KEPT_CURVES = 64


class LiveComparison:
    """Its methods read files, so they are called on threads."""

    def __init__(self, jobs: Sequence[TrackedJob], opened: float) -> None:
        self._jobs, self._opened = one_by_one(jobs), opened
        self._comparer = Comparer()
        self._lock = threading.Lock()
        self._queue: QueueSnapshot | None = None
        self._first_attempts: dict[Path, Run] | None = None
        self._curves: dict[str, tuple[ComparedRun, Mapping[str, Sequence[Point]]]] = {}

    def read(self, queue: QueueSnapshot | None, goals: Mapping[str, Goal], *, afresh: bool) -> Comparison:
        """New goals count once the runs are read afresh."""
        with self._lock:
            if afresh:
                self._comparer, self._first_attempts = Comparer(goals), None
            if queue and queue is not self._queue:
                self._queue = queue
                self._follow(queue)
            if self._first_attempts is None:
                self._first_attempts = {}
                for group in {tracked.run.group for tracked in self._jobs if tracked.run} - {""}:
                    self._first_attempts |= first_attempts_of(attempts_of(group))
            return self._comparer.compare(Members(self._jobs, {}, self._first_attempts, []))

    def _follow(self, queue: QueueSnapshot) -> None:
        """Take each job as it is now. A sweep's run that has been rerun meanwhile gives its place to the rerun."""
        listed = one_by_one(tracked for row in queue.rows for tracked in row.jobs)
        latest = {identity(tracked): tracked for tracked in listed}
        reruns = {}
        for tracked in sorted(listed, key=lambda tracked: tracked.run.created if tracked.run else 0):
            if tracked.run and tracked.run.group and tracked.run.created > self._opened:
                reruns[tracked.run.group, tracked.run.position] = tracked
        jobs = []
        for tracked in self._jobs:
            rerun = reruns.get((tracked.run.group, tracked.run.position)) if tracked.run else None
            if rerun and identity(rerun) != identity(tracked):
                self._first_attempts = None
            jobs.append(rerun or latest.get(identity(tracked), tracked))
        self._jobs = one_by_one(jobs)

    def curves_of(self, run: ComparedRun) -> Mapping[str, Sequence[Point]]:
        with self._lock:
            if run.key not in self._curves or self._curves[run.key][0] is not run:
                if len(self._curves) > _KEPT_CURVES:
                    self._curves.clear()
                self._curves[run.key] = (run, self._comparer.series.for_plot(run.tracked).points)
            return self._curves[run.key][1]
