"""Finding one job, with all its tasks or components, in Slurm and in the run directories. Nothing here writes."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from clusterq.base.errors import BadInput, ClusterqError, SlurmUnreachable
from clusterq.base.units import number_ranges
from clusterq.runs.listing import join, with_forgotten_tasks
from clusterq.runs.names import NAME_PREFIX, has_job_named, is_name, meaning_of
from clusterq.runs.record import Run
from clusterq.runs.store import iter_runs
from clusterq.runs.tracking import TrackedJob, cluster_name, from_files
from clusterq.slurm.arrays import task_numbers, task_ranges
from clusterq.slurm.jobs import JOB_ID, list_history, list_jobs, parent_id_of

# How well a task speaks for its array. One that runs comes first, and any other state is a failure.
_ORDER = {"PENDING": 1, "CANCELLED": 3, "UNKNOWN": 4, "COMPLETED": 5}
# A script that requeues itself exits with the first, and one that Slurm requeues dies of a signal.
_STATUSES_OF_A_REQUEUE = (75, 137, 143)


class RunIndex:
    """The run directories, read from new to old, only as far as a lookup needs and never twice."""

    def __init__(self) -> None:
        self.damaged: list[ClusterqError] = []
        self._unread = iter_runs(on_damaged=self.damaged.append)
        self._by_id = defaultdict[str | None, list[Run]](list)

    def with_id(self, job_id: str, until: Callable[[Run], bool] = lambda _: False) -> list[Run]:
        """Return those with that id or without one, at least as far back as the first that `until` accepts."""
        if not any(map(until, self._by_id[job_id])):
            for run in self._unread:
                self._by_id[run.job_id].append(run)
                if run.job_id == job_id and until(run):
                    break
        return self._by_id[job_id] + self._by_id[None]


def find_parts(reference: str, index: RunIndex | None = None) -> list[TrackedJob]:
    """Find a job by its id, run directory, name or `last`. While Slurm is down, a run that has ended is found.

    Of an array, the task that speaks for it comes first: one that runs, else one that waits, else one that failed.
    """
    index = index or RunIndex()
    if is_name(reference):
        reference = meaning_of(reference).reference
    if not JOB_ID.fullmatch(reference):
        return _of_run(Run.load(Path(reference).absolute()), index)
    parent_id = parent_id_of(reference)
    try:
        runs = index.with_id(parent_id, until=_is_here)
        found = _ask_slurm(reference, list(filter(_is_here, runs)), in_full=True)
    except SlurmUnreachable:
        # The run directories may answer alone if they are of one cluster and show that the job has ended.
        runs = sorted(index.with_id(parent_id), key=lambda run: run.created, reverse=True)
        on_file = []
        for run in runs:
            on_file += from_files(run)
        found = _named(reference, on_file)
        clusters = {item.run.cluster for item in found if item.run}
        if len(clusters) != 1 or not _have_ended(found):
            raise
    if not found:
        raise _no_such_job(reference, runs, index.damaged)
    if found[0].job.parent_id != parent_id:
        # It was a task's own id, as in $SLURM_JOB_ID.
        return find_parts(found[0].job.id, index)
    return _in_order(found)


def require_known_state(parts: list[TrackedJob]) -> None:
    """Refuse a job that may still wait or run on another cluster, of which this one's Slurm knows nothing."""
    for part in parts:
        job = part.job
        may_be_requeued = job.state in ("PREEMPTED", "NODE_FAIL") or (
            job.state == "FAILED" and job.exit_status in _STATUSES_OF_A_REQUEUE
        )
        if part.other_cluster and (job.state == "UNKNOWN" or may_be_requeued):
            raise BadInput(
                f"Job {job.parent_id} is on the cluster {part.other_cluster}, where it may still wait or run. "
                f"This is {cluster_name()}.",
                _how_to_reach(part.other_cluster),
            )


def id_meant(reference: str, found: TrackedJob) -> str:
    """Return what a reference stands for, as Slurm's commands take it: the whole job, or some of an array's tasks."""
    if not JOB_ID.fullmatch(reference):
        return found.job.parent_id
    if parent_id_of(reference) == found.job.parent_id:
        return reference
    return found.job.id


def refresh(tracked: TrackedJob, job_id: str) -> list[TrackedJob]:
    """Look a job up anew, as `find_parts` does, but without searching the run directories again."""
    runs = [tracked.run] if tracked.run else []
    found = _ask_slurm(job_id, runs, in_full=False, of_run=tracked.run)
    if found:
        return _in_order(found)
    forgotten = tracked.job._replace(state="UNKNOWN")
    return [tracked._replace(job=forgotten)]


def _is_here(run: Run) -> bool:
    return run.cluster == cluster_name()


def _of_run(run: Run, index: RunIndex) -> list[TrackedJob]:
    on_file = from_files(run)
    job_id = on_file[0].job.parent_id
    try:
        if not _is_here(run):
            on_file = [item._replace(other_cluster=run.cluster) for item in on_file]
        elif job_id:
            # A newer run may have been given the same id. The run itself is in the index under any path.
            known = index.with_id(job_id, until=lambda other: other.created == run.created)
            newer = [other for other in known if other.created > run.created and _is_here(other)]
            return _in_order(_ask_slurm(job_id, [*newer, run], in_full=True, of_run=run) or on_file)
    except SlurmUnreachable:
        if not _have_ended(on_file):
            raise
    return _in_order(on_file)


def _ask_slurm(job_id: str, runs: list[Run], *, in_full: bool, of_run: Run | None = None) -> list[TrackedJob]:
    """Find the newest job with that id, or else the one that `of_run` made.

    The tasks that the controller has forgotten are sought `in_full`, or once the others have ended.
    """
    queued = list_jobs(job_id=job_id)
    is_one_task = job_id.partition("_")[2].isdecimal()
    is_array = not is_one_task and any(job.task for job in queued)
    wants_forgotten = not is_one_task and (in_full or all(job.has_ended for job in queued))
    is_anothers = of_run is not None and not any(map(of_run.is_job, queued))
    needs_history = (is_array and wants_forgotten) or not queued or is_anothers
    history = list_history(job_id=job_id) if needs_history else []
    found = join(queued, history, runs)
    if of_run:
        found = [item for item in found if item.run and item.run.folder == of_run.folder]
    in_slurm = [item for item in found if item.source != "run"]
    if not in_slurm:
        return _named(job_id, found)
    is_its_own = in_slurm[0].job.parent_id == job_id.partition("_")[0]
    if wants_forgotten and is_its_own:
        in_slurm = with_forgotten_tasks(in_slurm)
    if "[" in job_id or "+" in job_id:
        return _named(job_id, in_slurm)
    return in_slurm


def _named(job_id: str, found: list[TrackedJob]) -> list[TrackedJob]:
    """Return the jobs that an id names. A record of several tasks is narrowed to those that it names."""
    parent_id, _, tasks = job_id.partition("_")
    if not tasks:
        return [item for item in found if job_id in (item.job.id, item.job.parent_id)]
    wanted, named = task_ranges(tasks), []
    for item in found:
        run_tasks = item.run.array if item.run else ""
        its_tasks = task_numbers(item.job.task or run_tasks)
        both = []
        for number in its_tasks:
            if any(number in span for span in wanted):
                both.append(number)
        if both and item.job.parent_id == parent_id:
            task = f"[{number_ranges(both)}]" if len(both) > 1 else both[0]
            narrowed = item.job._replace(id=f"{parent_id}_{task}")
            named.append(item._replace(job=narrowed, narrowed_from=item.job))
    return named


def _have_ended(on_file: list[TrackedJob]) -> bool:
    """Return whether the files show an end for every task. A task without a record may still run."""
    return all(item.job.state != "UNKNOWN" for item in on_file)


def _in_order(found: list[TrackedJob]) -> list[TrackedJob]:
    """Keep the parts of the newest job with that id, and put first the one that speaks for it."""

    def order(item: TrackedJob) -> tuple[int, int]:
        job = item.job
        unlisted_rank = 2 if job.has_ended else 0
        return _ORDER.get(job.state, unlisted_rank), job.ended or 0

    of_newest = [item for item in found if item.run == found[0].run]
    return sorted(of_newest, key=order)


def _no_such_job(job_id: str, runs: list[Run], damaged: list[ClusterqError]) -> BadInput:
    hint = f" One run directory cannot be read: {damaged[0]}" if damaged else ""
    fix = "`clusterq jobs` lists your jobs."
    elsewhere = [run.cluster for run in runs if run.job_id and run.cluster != cluster_name()]
    if elsewhere:
        fix = f"You have one on {elsewhere[0]}. {_how_to_reach(elsewhere[0])}"
    elif has_job_named(job_id):
        fix = f"For the job of that name, write {NAME_PREFIX}{job_id}."
    return BadInput(f"There is no job {job_id} on {cluster_name()}.{hint}", fix)


def _how_to_reach(cluster: str) -> str:
    return f"Log in there, or set SLURM_CLUSTERS={cluster}."
