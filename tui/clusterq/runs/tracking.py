"""Slurm's jobs joined with their run directories."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.runs.outcome import jobs_from_files, remember
from clusterq.runs.record import Run
from clusterq.runs.store import iter_runs
from clusterq.slurm import commands, scontrol
from clusterq.slurm.arrays import array_size, task_count, task_ranges
from clusterq.slurm.jobs import Job, current_user, list_history, list_jobs
from clusterq.slurm.log_pattern import find_log

HISTORY_DAYS = 7

Source = Literal["squeue", "sacct", "run"]


class TrackedJob(NamedTuple):
    job: Job
    run: Run | None
    source: Source

    def log_path(self, stream: Literal["stdout", "stderr"] = "stdout") -> Path:
        """Without a file of its own, stderr goes where stdout does."""
        origin = (
            self.run if self.run and (self.run.workload != "script" or self.source != "squeue") else self.job
        )
        return find_log((stream == "stderr" and origin.stderr) or origin.stdout, self.job)

    def may_share(self, log: Path) -> bool:
        """Whether other jobs can have written to it: its path does not tell this one from them."""
        if self.run and log.is_relative_to(self.run.folder):
            return False
        job, path = self.job, str(log)
        if not job.task:
            return job.parent_id not in path
        names_task = job.parent_id in path and job.task in path.replace(job.parent_id, "")
        return not (names_task or (job.raw_id != job.parent_id and job.raw_id in path))

    def has_written(self, log: Path) -> bool:
        """False for a missing log, and for one that an earlier job left under the same name."""
        try:
            changed = log.stat().st_mtime
        except OSError:
            # Reading it will name the cause.
            return os.path.lexists(log)
        has_run = self.job.has_ended and self.job.state != "CANCELLED"
        submitted = self.run.created if self.run else self.job.submitted or 0
        return has_run or changed >= submitted or not self.may_share(log)


def cluster_name() -> str:
    return _cluster_name(commands.destination())


@cache
def _cluster_name(_destination: object) -> str:
    return scontrol.read_config().get("ClusterName", "")


def go_to_cluster_of(run: Run) -> bool:
    """Whether sbatch sent it to another cluster. If so, this process talks to that one from now on."""
    if run.cluster == cluster_name():
        return False
    commands.choose_cluster(run.cluster)
    return True


def join(queued: Sequence[Job], accounted: Iterable[Job], runs: Iterable[Run]) -> list[TrackedJob]:
    """Each job once, from the best source that has it, and then the runs that Slurm has forgotten."""
    runs = list(runs)
    by_id = defaultdict(list)
    for run in runs:
        by_id[run.job_id].append(run)
    tracked, seen_ids = [], set()
    found: dict[Path, tuple[Run, list[Job]]] = {}
    sources: tuple[tuple[Source, Iterable[Job]], ...] = (
        ("squeue", queued),
        ("sacct", _not_waiting(accounted, queued)),
    )
    for source, jobs in sources:
        for job in jobs:
            if source == "sacct" and job.raw_id in seen_ids:
                continue
            seen_ids.add(job.raw_id)
            candidates = by_id.get(job.parent_id) or by_id.get(None, [])
            own = next((_confirmed(run, job) for run in candidates if run.is_job(job)), None)
            tracked.append(TrackedJob(job, own, source))
            if own:
                found.setdefault(own.folder, (own, []))[1].append(job)
    for run, its_jobs in found.values():
        remember(run, its_jobs)
    return tracked + [item for run in runs if run.folder not in found for item in from_files(run)]


def with_forgotten_tasks(tracked: list[TrackedJob]) -> list[TrackedJob]:
    """Slurm forgets an array's early tasks while later ones run. The run directory still has them."""
    arrays = defaultdict[Path, list[TrackedJob]](list)
    others: list[TrackedJob] = []
    for item in tracked:
        is_task = item.run and item.source != "run" and (item.run.array or item.job.task)
        (arrays[item.run.folder] if item.run and is_task else others).append(item)
    for tasks in arrays.values():
        run, told = tasks[0].run, {item.job: item for item in tasks}
        assert run
        expected = array_size(run.array)
        is_whole = 0 < expected <= sum(task_count(job.id) for job in told if job.task)
        jobs = told if is_whole else jobs_from_files(run, told)
        others += [told.get(job) or TrackedJob(job, run, "run") for job in jobs]
    return others


def _not_waiting(accounted: Iterable[Job], queued: Sequence[Job]) -> Iterator[Job]:
    """squeue folds a requeued task into its array's waiting ones, so that its raw id no longer shows."""
    waiting = {job.parent_id: task_ranges(job.task) for job in queued if "[" in job.id and not job.has_ended}
    for job in accounted:
        spans = waiting.get(job.parent_id, ()) if job.task.isdecimal() else ()
        if not any(int(job.task) in span for span in spans):
            yield job


def from_files(run: Run) -> list[TrackedJob]:
    return [TrackedJob(job, run, "run") for job in jobs_from_files(run)]


def _confirmed(run: Run, job: Job) -> Run:
    if run.job_id is None:
        with suppress(ClusterqError):
            run = run.confirmed_as(job.parent_id)
    return run


def list_tracked(
    *,
    everyone: bool = False,
    days: int = HISTORY_DAYS,
    on_damaged: Callable[[ClusterqError], None] = lambda _: None,
) -> list[TrackedJob]:
    """Jobs in the queue, and the user's own of the last `days`."""
    user, since = current_user(), time.time() - days * 86400
    queued = list_jobs(user=None if everyone else user)
    # A job that has waited or run for longer still has its run directory.
    oldest = min([since, *(job.submitted - 3600 for job in queued if job.submitted and job.user == user)])
    runs = [run for run in iter_runs(max(oldest, 0), on_damaged) if run.cluster == cluster_name()]
    return with_forgotten_tasks(join(queued, list_history(user=user, days=days) if days else [], runs))


def just_submitted(run: Run) -> TrackedJob:
    job = jobs_from_files(run)[0]
    return TrackedJob(job._replace(id=job.parent_id, state="PENDING"), run, "run")
