"""The one job listing: Slurm's jobs, joined with their run directories. Nothing here writes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.runs.array_tasks import SweepArrays
from clusterq.runs.outcome import jobs_from_files
from clusterq.runs.record import Run
from clusterq.runs.store import iter_runs
from clusterq.runs.tracking import HISTORY_DAYS, JobSource, TrackedJob, cluster_name, from_files
from clusterq.slurm.arrays import array_size, task_count, task_ranges
from clusterq.slurm.jobs import Job, current_user, parent_id_of

# A run directory is made before its job, and by another machine's clock.
_RUN_BEFORE_JOB_SECONDS = 3600


def list_tracked(
    queued: Sequence[Job],
    accounted: Iterable[Job] = (),
    *,
    days: int = HISTORY_DAYS,
    vanished: Iterable[Job] = (),
    on_damaged: Callable[[ClusterqError], None] = lambda _: None,
) -> list[TrackedJob]:
    """List the jobs that squeue and sacct gave, and the user's runs of the last `days` that they did not.

    The `vanished` jobs left the queue with their end unseen. One is listed only if no run speaks for it.
    """
    user, since = current_user(), time.time() - days * 86400
    for job in queued:
        # A job that has waited or run for longer still has its run directory.
        if job.submitted and job.user == user:
            since = min(since, job.submitted - _RUN_BEFORE_JOB_SECONDS)
    runs = [run for run in iter_runs(max(since, 0), on_damaged) if run.cluster == cluster_name()]
    ids_of_runs = {run.parent_id for run in runs}
    without_run = [job for job in vanished if job.parent_id not in ids_of_runs]
    return with_forgotten_tasks(join(queued, [*accounted, *without_run], runs))


def join(queued: Sequence[Job], accounted: Iterable[Job], runs: Iterable[Run]) -> list[TrackedJob]:
    """Return each job once, from the best source that has it, and then the runs that Slurm has forgotten.

    The sources are read from new to old: squeue, sacct, the run directories. Slurm reuses ids, so an id
    belongs to the first job that shows it, and any later job with that id is marked `id_is_taken`.
    """
    owners = _Owners(runs)
    arrays = SweepArrays(owners.runs)
    tracked: list[TrackedJob] = []
    first_submission: dict[str, str | None] = {}
    listed = defaultdict[str, set[Path | None]](set)
    sources: dict[JobSource, Iterable[Job]] = {"squeue": queued, "sacct": _not_waiting(accounted, queued)}
    for source, jobs in sources.items():
        for job in arrays.one_by_one(jobs):
            owner = owners.of(job)
            # A task gets a raw id of its own only when it starts.
            listed_owners = listed[job.id if owner and owner.task else job.raw_id]
            is_listed = owner.folder in listed_owners if owner else bool(listed_owners)
            if source == "sacct" and is_listed:
                continue
            listed_owners.add(owner.folder if owner else None)
            submission = owner.submission if owner else arrays.script_of(job)
            is_taken = first_submission.setdefault(job.parent_id, submission) != submission
            tracked.append(TrackedJob(job, owner, source, is_taken))
    known_to_slurm = {item.run.folder for item in tracked if item.run}
    for run in owners.runs:
        if run.folder in known_to_slurm:
            continue
        is_taken = False
        if run.job_id:
            is_taken = first_submission.setdefault(parent_id_of(run.job_id), run.submission) != run.submission
        tracked += map(arrays.with_known_end, from_files(run, id_is_taken=is_taken))
    return tracked


class _Owners:
    """An index that finds the run that made a job. Of several that could have, it is the newest."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs = sorted(runs, key=lambda run: run.created, reverse=True)
        self._by_id = defaultdict[str | None, list[Run]](list)
        for run in self.runs:
            self._by_id[run.job_id].append(run)

    def of(self, job: Job) -> Run | None:
        for job_id in (job.id, job.parent_id):
            for run in self._by_id.get(job_id, ()):
                if run.is_job(job):
                    return run
        for run in self._by_id.get(None, ()):
            if run.is_job(job):
                return self._give_id(run, job)
        return None

    def _give_id(self, run: Run, job: Job) -> Run:
        """Give a run for which sbatch never answered the id of its job."""
        self._by_id[None].remove(run)
        job_id = job.id if run.task else job.parent_id
        run = replace(run, job_id=job_id, submitted=job.submitted, id_is_unsaved=True)
        self._by_id[run.job_id].insert(0, run)
        return run


def with_forgotten_tasks(tracked: list[TrackedJob]) -> list[TrackedJob]:
    """Add, from the run directory, an array's early tasks, which Slurm forgets while later ones run."""
    arrays = defaultdict[Path, list[TrackedJob]](list)
    listed: list[TrackedJob] = []
    for item in tracked:
        if item.run and not item.run.task and item.source != "run" and (item.run.array or item.job.task):
            arrays[item.run.folder].append(item)
        else:
            listed.append(item)
    for tasks in arrays.values():
        listed += _whole_array(tasks)
    return listed


def _whole_array(tasks: list[TrackedJob]) -> list[TrackedJob]:
    run = tasks[0].run
    assert run
    known = {item.job: item for item in tasks}
    known_count = sum(task_count(job.id) for job in known if job.task)
    if 0 < array_size(run.array) <= known_count:
        return list(known.values())
    whole = []
    for job in jobs_from_files(run, known):
        whole.append(known.get(job) or TrackedJob(job, run, "run", tasks[0].id_is_taken))
    return whole


def _not_waiting(accounted: Iterable[Job], queued: Sequence[Job]) -> Iterator[Job]:
    """Leave out the tasks that were requeued: squeue folds them into the waiting ones, without a raw id."""
    waiting = {}
    for job in queued:
        if "[" in job.id and not job.has_ended:
            waiting[job.parent_id] = task_ranges(job.task)
    for job in accounted:
        spans = waiting.get(job.parent_id, ())
        waits_again = job.task.isdecimal() and any(int(job.task) in span for span in spans)
        if not waits_again:
            yield job
