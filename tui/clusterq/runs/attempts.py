"""What a job has held, and for how long over all its attempts. Slurm's `elapsed` starts anew at each requeue."""

import json
from contextlib import suppress
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.logs.reader import read_tail
from clusterq.runs.amended_plan import amended
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.jobs import Job
from clusterq_ptq.spec import run_files

# This holds the records of the 10,000 requeues that a plan may ask for.
_MAX_BYTES = 2 * 1024**2
# A record of a longer attempt is damaged.
_MAX_SECONDS = 10 * 365 * 86400


class Attempt(NamedTuple):
    started: int
    ended: int

    @property
    def seconds(self) -> int:
        return self.ended - self.started


class TimeRun(NamedTuple):
    # None if nothing tells how long it ran.
    seconds: int | None
    # False if an attempt left no record, so that the job ran for longer.
    is_whole: bool = True


def size_of(tracked: TrackedJob) -> tuple[int, int]:
    """Return the job's nodes and GPUs. Only the controller is sure to know both; else the run's edits are read."""
    run, job = tracked.run, tracked.job
    if tracked.source == "squeue" or not run:
        return job.nodes, job.gpus
    if tracked.source == "sacct" and job.gpus:
        return job.nodes, job.gpus
    changes = amended(run, job.id).changes
    if not changes.keys() & {"resources.nodes", "resources.gpus_per_node"}:
        return run.nodes or job.nodes, run.gpus
    nodes: int = changes.get("resources.nodes", run.nodes)
    return nodes, nodes * changes.get("resources.gpus_per_node", run.gpus // max(run.nodes, 1))


def read_attempts(run: Run, task: str = "") -> dict[int, Attempt]:
    """Return the attempts that the script recorded, by the count of restarts before each."""
    name = run_files.task_exit(task) if task else run_files.EXIT
    attempts = {}
    for file in (run_files.earlier_exits(name), name):
        with suppress(ClusterqError):
            for line in read_tail(run.folder / file, _MAX_BYTES).splitlines():
                with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
                    record = json.loads(line)
                    attempt = Attempt(int(record["started"]), int(record["time"]))
                    if 0 <= attempt.seconds < _MAX_SECONDS:
                        attempts[int(record["restarts"])] = attempt
    return attempts


def time_run(tracked: TrackedJob, accounted: Job | None = None) -> TimeRun:
    """Add up the job's attempts. `accounted` is sacct's record of a job that squeue still shows."""
    job = tracked.job
    if tracked.source == "sacct" and (job.earlier_elapsed or not job.restarts):
        return TimeRun(job.earlier_elapsed + job.elapsed)
    if tracked.source == "squeue" and not job.restarts:
        return TimeRun(job.elapsed)
    if accounted and accounted.restarts == job.restarts:
        return TimeRun(accounted.earlier_elapsed + job.elapsed)

    run = tracked.run
    attempts = read_attempts(run, job.task if run.array else "") if run else {}
    seconds = {restarts: attempt.seconds for restarts, attempt in attempts.items()}
    # Slurm's own figure is the better one for the attempt that it describes.
    never_started = job.state == "CANCELLED" and job.ended and not job.nodelist and not attempts
    if tracked.source != "run" or job.started or never_started:
        seconds[job.restarts] = job.elapsed
    if not seconds:
        return TimeRun(None, is_whole=False)
    last = max(job.restarts, *seconds)
    return TimeRun(sum(seconds.values()), is_whole=len(seconds) > last)
