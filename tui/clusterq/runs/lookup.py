"""Finding one job, with all its tasks or components, in Slurm and in the run directories. Nothing here writes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from clusterq.base.errors import BadInput, ClusterqError, SlurmUnreachable
from clusterq.base.units import number_ranges
from clusterq.runs.group import attempts_of, find_group, runs_of
from clusterq.runs.listing import join, with_forgotten_tasks
from clusterq.runs.names import NAME_PREFIX, has_job_named, resolved
from clusterq.runs.record import Run
from clusterq.runs.store import iter_runs
from clusterq.runs.tracking import TrackedJob, cluster_name, from_files
from clusterq.slurm.arrays import task_numbers, task_ranges
from clusterq.slurm.jobs import JOB_ID, current_user, list_history, list_jobs, parent_id_of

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
        self._last: Run | None = None

    def with_id(self, job_id: str, until: Callable[[Run], bool] = lambda _: False) -> list[Run]:
        """Return those with that id or without one, at least as far back as the first that `until` accepts."""
        if not any(map(until, self._by_id[job_id])):
            for run in self._unread:
                if self._add(run) == job_id and until(run):
                    break
        # The runs of a sweep's array share its id, and their folders follow one another.
        last = self._last
        if last and last.task and last in self._by_id[job_id][-1:]:
            for run in self._unread:
                self._add(run)
                if run.submission != last.submission:
                    break
        return self._by_id[job_id] + self._by_id[None]

    def _add(self, run: Run) -> str | None:
        self._last, job_id = run, run.job_id and parent_id_of(run.job_id)
        self._by_id[job_id].append(run)
        return job_id


def find_parts(reference: str, index: RunIndex | None = None) -> list[TrackedJob]:
    """Find a job by its id, run directory, name or `last`. While Slurm is down, a run that has ended is found.

    Of an array or a sweep, the part that speaks for it comes first: one that runs, else waits, else has failed.
    """
    index = index or RunIndex()
    reference = resolved(reference)
    if group := find_group(reference):
        return sorted(track_group(group.id), key=_who_speaks)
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
        return found.whole_id
    if parent_id_of(reference) == found.job.parent_id:
        return reference
    return found.job.id


def refresh(tracked: TrackedJob, job_id: str) -> list[TrackedJob]:
    """Look a job up anew, as `find_parts` does, but without searching the run directories again."""
    run = tracked.run
    if run and job_id == run.group:
        return sorted(track_group(run.group), key=_who_speaks)
    if run and run.task and job_id != run.job_id:
        of_array = [other for other in attempts_of(run.group) if other.submission == run.submission]
        found = _ask_slurm(job_id, of_array, in_full=True)
    else:
        found = _ask_slurm(job_id, [run] if run else [], in_full=False, of_run=run)
    if found:
        return _in_order(found)
    forgotten = tracked.job._replace(state="UNKNOWN")
    return [tracked._replace(job=forgotten)]


def track_group(group_id: str, *, every_attempt: bool = False) -> list[TrackedJob]:
    """Return a sweep's runs with their jobs, in the sweep's order. Of each it is the latest attempt, or all."""
    runs = attempts_of(group_id) if every_attempt else runs_of(group_id)
    if not runs:
        raise BadInput(f"The run directories of the sweep {group_id} are gone.", "Submit it anew.")
    try:
        here = list(filter(_is_here, runs))
        user = current_user()
        queued = list_jobs(user=user)
        found = join(queued, [], here)
        if any(item.source == "run" for item in found):
            days = math.ceil((time.time() - min(run.created for run in here)) / 86400) + 1
            if accounted := list_history(user=user, days=days):
                found = join(queued, accounted, here)
        for run in runs:
            if not _is_here(run):
                found += [item._replace(other_cluster=run.cluster) for item in from_files(run)]
    except SlurmUnreachable:
        found = [from_files(run)[0] for run in runs]
        if not _have_ended(found):
            raise
    by_folder = {item.run.folder: item for item in found if item.run}
    return [by_folder[run.folder] for run in runs if run.folder in by_folder]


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
            asked = run.job_id if run.task and run.job_id else job_id
            return _in_order(_ask_slurm(asked, [*newer, run], in_full=True, of_run=run) or on_file)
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
    if is_one_task:
        runs = [run for run in runs if not run.task or run.task == job_id.partition("_")[2]]
    is_array = not is_one_task and any(job.task for job in queued)
    wants_forgotten = not is_one_task and (in_full or all(job.has_ended for job in queued))
    is_anothers = of_run is not None and not any(map(of_run.is_submit_of, queued))
    needs_history = (is_array and wants_forgotten) or not queued or is_anothers
    history = list_history(job_id=job_id) if needs_history else []
    found = join(queued, history, runs)
    if of_run:
        found = [item for item in found if item.run and item.run.folder == of_run.folder]
    in_slurm = [item for item in found if item.source != "run"]
    if not in_slurm:
        return _named(job_id, found)
    is_its_own = in_slurm[0].job.parent_id == job_id.partition("_")[0]
    owner = next((item.run for item in in_slurm if item.run), None)
    if owner and owner.task and is_its_own:
        return _named(
            job_id, [item for item in found if item.run and item.run.submission == owner.submission]
        )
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
    newest = _submission(found[0])
    return sorted((item for item in found if _submission(item) == newest), key=_who_speaks)


def _submission(item: TrackedJob) -> str | None:
    return item.run.submission if item.run else None


def _who_speaks(item: TrackedJob) -> tuple[int, int, int]:
    job = item.job
    unlisted_rank = 2 if job.has_ended else 0
    return _ORDER.get(job.state, unlisted_rank), job.ended or 0, item.run.position if item.run else 0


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
