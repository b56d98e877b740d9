"""A job at a glance, for lists: its progress, loss, GPU use and alerts, from a few small reads of its files."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.jobs import Job, current_user

if TYPE_CHECKING:
    from clusterq.telemetry.alerts import Alert
    from clusterq.telemetry.metrics import Point, Progress

_MOST_POINTS = 200
_CPU_SECONDS_OF_A_LISTING = 2


class Vitals(NamedTuple):
    progress: "Progress | None" = None
    loss: "Sequence[Point]" = ()
    gpu_percent: float | None = None
    alerts: "Sequence[Alert]" = ()
    # The progress is that of one phase, which its unit names.
    is_phase: bool = False

    @property
    def is_stuck(self) -> bool:
        return any(alert.kind == "rank-stuck" for alert in self.alerts)


def has_vitals(tracked: TrackedJob, user: str) -> bool:
    """Tell whether it is this user's, and has run."""
    job = tracked.job
    # Of a job that Slurm forgot before clusterq looked, there is only the record that its script wrote.
    left_a_record = tracked.source == "run" and job.exit_status is not None
    return job.user == user and job.state != "PENDING" and bool(job.elapsed or job.nodelist or left_a_record)


def read_vitals(tracked: TrackedJob) -> Vitals:
    """Read both ends of the log and a few nodes' samples, however large the job is. Slurm is not asked."""
    from clusterq.telemetry.alerts import alerts_of
    from clusterq.telemetry.metrics_reader import glance
    from clusterq.telemetry.resources_reader import glance_resources

    metrics, use = glance(tracked), glance_resources(tracked)
    is_quantization = tracked.run and tracked.run.workload == "quantize"
    return Vitals(
        _phase_progress(tracked) if is_quantization else metrics.progress,
        _thinned(metrics.loss.points) if metrics.loss else (),
        use.gpu_util_percent if use else None,
        alerts_of(tracked, metrics, brief=True),
        is_phase=bool(is_quantization),
    )


def _phase_progress(tracked: TrackedJob) -> "Progress | None":
    """Return how far a running quantization is in its present phase, which stands in for the unit."""
    from clusterq.runs.events import EventReader
    from clusterq.telemetry.metrics import Progress

    if not tracked.run or tracked.job.has_ended:
        return None
    for status in EventReader(tracked.run.folder, only_rank=0).poll():
        if status.phase:
            return Progress(status.done, status.total or None, unit=status.phase)
    return None


def read_running(jobs: Sequence[TrackedJob], user: str) -> dict[Job, Vitals]:
    """Read the user's running jobs, from the first on, for as long as a command can wait."""
    found = {}
    deadline = time.process_time() + _CPU_SECONDS_OF_A_LISTING
    for tracked in jobs:
        if not tracked.job.has_ended and has_vitals(tracked, user) and time.process_time() < deadline:
            found[tracked.job] = read_vitals(tracked)
    return found


def with_worst_alert(jobs: Sequence[TrackedJob]) -> TrackedJob | None:
    """Return the one with the worst alert, of as many as a command can wait for. Those that run are read first."""
    found, worst = None, None
    deadline = time.process_time() + _CPU_SECONDS_OF_A_LISTING
    for tracked in sorted(jobs, key=lambda each: each.job.has_ended):
        if has_vitals(tracked, current_user()) and time.process_time() < deadline:
            with suppress(ClusterqError):
                alerts = read_vitals(tracked).alerts
                if alerts and (worst is None or alerts[0].order < worst):
                    found, worst = tracked, alerts[0].order
    return found


def as_json(vitals: Vitals | None) -> dict[str, Any]:
    """Of a job that was not read, all is null."""
    if vitals is None:
        return {"progress": None, "alerts": None}
    progress = None
    if vitals.progress:
        progress = {key: getattr(vitals.progress, key) for key in ("step", "total", "unit", "eta_seconds")}
    return {"progress": progress, "alerts": [alert.as_json() for alert in vitals.alerts]}


def _thinned(points: "Sequence[Point]") -> "list[Point]":
    """Replace runs of points by their means, and keep the last point as it is."""
    earlier = points[:-1]
    run = len(earlier) // _MOST_POINTS + 1
    thinned = []
    for start in range(0, len(earlier), run):
        values = [value for _, value in earlier[start : start + run]]
        thinned.append((earlier[start][0], sum(values) / len(values)))
    return [*thinned, points[-1]]
