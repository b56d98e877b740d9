"""The runs of a sweep that ran out of time, and would do so again."""

from typing import NamedTuple

from clusterq.base.findings import Finding
from clusterq.base.units import counted, parse_duration
from clusterq.explain.alerts import suspect_pause
from clusterq.runs.tracking import TrackedJob
from clusterq.services.why import why_job
from clusterq.telemetry.alerts import alerts_of
from clusterq.telemetry.curve_alerts import time_needed
from clusterq.telemetry.metrics_reader import glance

_MOST_READ = 50


class MoreTime(NamedTuple):
    # How many of the runs reached their limit.
    runs: int
    # One that serves the slowest of them.
    limit: str

    @property
    def finding(self) -> Finding:
        message = f"{counted(self.runs, 'run')} ran out of time, and the time limit stays the same."
        fix = f"Unless they resume from checkpoints, give them {self.limit}."
        return Finding("time-limit", "warning", message, fix)


def more_time_for(failed: list[TrackedJob]) -> MoreTime | None:
    """Return None unless some ran out of time, and one longer limit can be had that shortens no other run's."""
    timed_out = [tracked for tracked in failed if tracked.job.state == "TIMEOUT"]
    needs = []
    for tracked in timed_out[:_MOST_READ]:
        metrics = glance(tracked)
        # More time does not help a run that hung or diverged.
        if not alerts_of(tracked, metrics) and not suspect_pause(tracked, metrics):
            needs.append((time_needed(tracked.job, metrics) or 2 * tracked.job.elapsed, tracked))
    if not needs:
        return None
    _, slowest = max(needs, key=lambda need: need[0])
    remedy = why_job(slowest).remedy
    limit = str(remedy.changes.get("resources.time", "")) if remedy else ""
    longest = max(tracked.job.time_limit or 0 for tracked in failed)
    return MoreTime(len(timed_out), limit) if (parse_duration(limit) or 0) > longest else None
