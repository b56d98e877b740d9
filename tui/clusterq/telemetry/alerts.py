"""A job's alerts, from its log's metrics, its samples and its ranks' stacks. Nothing here calls Slurm."""

import time
from functools import lru_cache
from pathlib import Path

from clusterq.runs.tracking import TrackedJob
from clusterq.telemetry import curve_alerts, rank_alerts, resource_alerts
from clusterq.telemetry.alert import Alert as Alert
from clusterq.telemetry.metrics import Metrics
from clusterq.telemetry.node_reports import attempt_folder, current_reports, last_standstill
from clusterq.telemetry.resources import Resources
from clusterq.telemetry.resources_reader import ResourcesReader
from clusterq_agent import judge
from clusterq_ptq.spec import run_files

_BRIEF_NODES = 16


def alerts_of(
    tracked: TrackedJob, metrics: Metrics, resources: Resources | None = None, *, brief: bool = False
) -> list[Alert]:
    """Return the alerts, worst first. A job that has ended keeps only a hang, and a loss that diverged.

    `resources` are read here unless the caller has them. With `brief`, only a large job's first nodes are read,
    unless they stand still.
    """
    job = tracked.job
    diverged = curve_alerts.divergence_alert(metrics)
    found = [diverged]
    if job.state == "RUNNING":
        found += _of_running_job(tracked, metrics, resources, _BRIEF_NODES if brief else None)
        if metrics.loss and not diverged:
            found.append(curve_alerts.spike_alert(metrics.loss))
    elif not job.has_ended:
        return []
    elif job.state != "COMPLETED":
        found.append(final_stall(tracked, only_hangs=True))
    return sorted(filter(None, found), key=lambda alert: alert.order)


def _of_running_job(
    tracked: TrackedJob, metrics: Metrics, resources: Resources | None, most_nodes: int | None
) -> list[Alert | None]:
    folder = attempt_folder(tracked)
    reports = current_reports(folder, most=most_nodes) if folder else []
    if any(report.ranks for report in reports):
        stuck = rank_alerts.hang_alert(reports, tracked.reference)
    else:
        stuck = curve_alerts.silence_alert(metrics, time.time())
    found = [stuck]
    if resources is None:
        reader = ResourcesReader.of_job(tracked)
        resources = reader.current(tracked.job.restarts, reader.hosts()[:most_nodes])
    found.append(resource_alerts.memory_alert(resources))
    # The pace of a job that stands still means nothing.
    if not stuck:
        found.append(resource_alerts.idle_alert(resources, metrics.activity))
        found.append(rank_alerts.straggler_alert(reports, tracked.reference))
        if not (tracked.run and _requeues_itself(tracked.run.folder)):
            found.append(curve_alerts.time_alert(tracked.job, metrics))
    return found


def final_stall(tracked: TrackedJob, *, only_hangs: bool, least_seconds: float = 0) -> Alert | None:
    """Return the standstill in which the job's last attempt ended, if it did."""
    folder = attempt_folder(tracked)
    if not folder:
        return None
    reports, has_advanced = last_standstill(folder)
    stall = judge.find_stall(reports)
    if not stall or has_advanced or stall.seconds < least_seconds or (only_hangs and not stall.is_hang):
        return None
    return rank_alerts.describe_stall(stall, tracked.reference, is_over=True)


@lru_cache(maxsize=256)
def _requeues_itself(run_folder: Path) -> bool:
    # The script says so more cheaply than the plan, which takes pydantic and the defaults.
    try:
        return b"\n#SBATCH --signal=B:USR1@" in (run_folder / run_files.SCRIPT).read_bytes()
    except OSError:
        return False
