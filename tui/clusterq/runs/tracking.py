"""Slurm's jobs joined with their run directories."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from clusterq.base.errors import BadInput, ClusterqError, SlurmUnreachable
from clusterq.runs.outcome import jobs_from_files, remember
from clusterq.runs.record import Run
from clusterq.runs.store import iter_runs
from clusterq.slurm import commands, scontrol
from clusterq.slurm.jobs import JOB_ID, Job, current_user, list_history, list_jobs
from clusterq.slurm.log_pattern import expand_log_pattern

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
        return expand_log_pattern((stream == "stderr" and origin.stderr) or origin.stdout, self.job)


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


def join(queued: Iterable[Job], accounted: Iterable[Job], runs: Iterable[Run]) -> list[TrackedJob]:
    """Each job once, from the best source that has it, and then the runs that Slurm has forgotten."""
    runs = list(runs)
    by_id = defaultdict(list)
    for run in runs:
        by_id[run.job_id].append(run)
    tracked, seen_ids, seen_folders = [], set(), set()
    sources: tuple[tuple[Source, Iterable[Job]], ...] = (("squeue", queued), ("sacct", accounted))
    for source, jobs in sources:
        for job in jobs:
            if source == "sacct" and job.raw_id in seen_ids:
                continue
            seen_ids.add(job.raw_id)
            candidates = by_id.get(job.parent_id) or by_id.get(None, [])
            own = next((_updated(run, job) for run in candidates if run.is_job(job)), None)
            tracked.append(TrackedJob(job, own, source))
            if own:
                seen_folders.add(own.folder)
    return tracked + [item for run in runs if run.folder not in seen_folders for item in from_files(run)]


def from_files(run: Run) -> list[TrackedJob]:
    return [TrackedJob(job, run, "run") for job in jobs_from_files(run)]


def _updated(run: Run, job: Job) -> Run:
    if run.job_id is None:
        with suppress(ClusterqError):
            run = run.confirmed_as(job.parent_id)
    remember(run, job)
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
    return join(queued, list_history(user=user, days=days) if days else [], runs)


def find_job(reference: str) -> TrackedJob:
    """By job id or run directory. While Slurm is down, a run that has ended is still found."""
    if not JOB_ID.fullmatch(reference):
        if not os.path.lexists(Path(reference, "run.json")):
            raise BadInput(
                f"{reference} is neither a job id nor a run directory.", "`clusterq jobs` lists your jobs."
            )
        return _with_slurm_or_without(None, [Run.load(Path(reference).absolute())], [])
    damaged: list[ClusterqError] = []
    parent_id = reference.partition("_")[0].partition("+")[0]
    runs = [run for run in iter_runs(on_damaged=damaged.append) if run.job_id in (parent_id, None)]
    return _with_slurm_or_without(reference, runs, damaged)


def _with_slurm_or_without(job_id: str | None, runs: list[Run], damaged: list[ClusterqError]) -> TrackedJob:
    wanted = job_id or from_files(runs[0])[0].job.parent_id
    try:
        here = [run for run in runs if run.cluster == cluster_name()]
        if job_id is None and not (here and wanted):
            return _representative(from_files(runs[0]), wanted)
        queued = list_jobs(job_id=wanted)
        found = join(queued, [] if queued else list_history(job_id=wanted), here)
    except SlurmUnreachable:
        found = [item for run in runs for item in from_files(run) if _answers_to(item.job, wanted)]
        if len({item.run.cluster for item in found if item.run}) != 1 or found[0].job.state == "UNKNOWN":
            raise
    found = [
        item
        for item in found
        if (job_id or item.run) and (item.source != "run" or _answers_to(item.job, wanted))
    ]
    if not found:
        hint = f" One run directory cannot be read: {damaged[0]}" if damaged else ""
        elsewhere = [run.cluster for run in runs if run.job_id and run.cluster != cluster_name()]
        fix = (
            f"You have one on {elsewhere[0]}: log in there, or set SLURM_CLUSTERS={elsewhere[0]}."
            if elsewhere
            else "`clusterq jobs` lists your jobs."
        )
        raise BadInput(f"There is no job {wanted} on {cluster_name()}.{hint}", fix)
    return _representative(found, wanted)


def _answers_to(job: Job, job_id: str) -> bool:
    return job_id in (job.id, job.parent_id)


def _representative(found: list[TrackedJob], job_id: str) -> TrackedJob:
    """Of the newest job with that id. Of an array's tasks: one that runs, else one that waits, else one that failed."""
    same_job = [item for item in found if (item.source, item.run) == (found[0].source, found[0].run)]
    return min(
        same_job,
        key=lambda item: (
            item.job.id != job_id,
            item.job.has_ended,
            item.job.state in ("PENDING", "COMPLETED"),
        ),
    )


def just_submitted(run: Run) -> TrackedJob:
    job = jobs_from_files(run)[0]
    return TrackedJob(job._replace(id=job.parent_id, state="PENDING"), run, "run")


def refresh(tracked: TrackedJob, reference: str | None = None) -> TrackedJob:
    """The same job now, without searching the run directories again."""
    job_id = reference or tracked.job.id
    queued = list_jobs(job_id=job_id)
    found = join(queued, [] if queued else list_history(job_id=job_id), [tracked.run] if tracked.run else [])
    found = [item for item in found if item.run or not tracked.run]
    return (
        _representative(found, job_id)
        if found
        else tracked._replace(job=tracked.job._replace(state="UNKNOWN"))
    )
