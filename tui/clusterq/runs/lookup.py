"""Finding one job, with all its tasks or components, in Slurm and in the run directories."""

import os
from pathlib import Path

from clusterq.base.errors import BadInput, ClusterqError, SlurmUnreachable
from clusterq.base.units import number_ranges
from clusterq.runs.record import Run
from clusterq.runs.store import iter_runs
from clusterq.runs.tracking import TrackedJob, cluster_name, from_files, join, with_forgotten_tasks
from clusterq.slurm.arrays import task_numbers, task_ranges
from clusterq.slurm.jobs import JOB_ID, list_history, list_jobs, parent_id_of

# How well a task speaks for its array. One that runs comes first, and any other state is a failure.
_ORDER = {"PENDING": 1, "CANCELLED": 3, "UNKNOWN": 4, "COMPLETED": 5}


def find_job(reference: str) -> TrackedJob:
    """By job id or run directory. Of an array: a task that runs, else one that waits, else one that failed."""
    return find_parts(reference)[0]


def find_parts(reference: str) -> list[TrackedJob]:
    """The job, or its tasks, in that order. While Slurm is down, a run that has ended is still found."""
    if not JOB_ID.fullmatch(reference):
        if not os.path.lexists(Path(reference, "run.json")):
            raise BadInput(
                f"{reference} is neither a job id nor a run directory.", "`clusterq jobs` lists your jobs."
            )
        return _of_run(Run.load(Path(reference).absolute()))
    damaged: list[ClusterqError] = []
    parent_id = parent_id_of(reference)
    runs = [run for run in iter_runs(on_damaged=damaged.append) if run.job_id in (parent_id, None)]
    try:
        found = _ask_slurm(reference, [run for run in runs if run.cluster == cluster_name()], in_full=True)
    except SlurmUnreachable:
        found = _named(reference, [item for run in runs for item in from_files(run)])
        if len({item.run.cluster for item in found if item.run}) != 1 or not _have_ended(found):
            raise
    if not found:
        raise _no_such_job(reference, runs, damaged)
    if found[0].job.parent_id != parent_id:
        # It was a task's own id, as in $SLURM_JOB_ID.
        return find_parts(found[0].job.id)
    return _in_order(found)


def id_meant(reference: str, found: TrackedJob) -> str:
    """What a reference stands for, as Slurm's commands take it: the whole job, or some of an array's tasks."""
    if not JOB_ID.fullmatch(reference):
        return found.job.parent_id
    return reference if parent_id_of(reference) == found.job.parent_id else found.job.id


def refresh(tracked: TrackedJob, job_id: str) -> list[TrackedJob]:
    """As `find_parts`, without searching the run directories again."""
    found = _ask_slurm(job_id, [tracked.run] if tracked.run else [], in_full=False)
    found = [item for item in found if item.run or not tracked.run]
    return _in_order(found) or [tracked._replace(job=tracked.job._replace(state="UNKNOWN"))]


def _of_run(run: Run) -> list[TrackedJob]:
    on_file = from_files(run)
    job_id = on_file[0].job.parent_id
    try:
        if job_id and run.cluster == cluster_name():
            # Slurm may have given the id to another job since.
            return _in_order(
                [item for item in _ask_slurm(job_id, [run], in_full=True) if item.run] or on_file
            )
    except SlurmUnreachable:
        if not _have_ended(on_file):
            raise
    return _in_order(on_file)


def _ask_slurm(job_id: str, runs: list[Run], *, in_full: bool) -> list[TrackedJob]:
    """The tasks that the controller has forgotten are sought `in_full`, or once the others have ended."""
    queued = list_jobs(job_id=job_id)
    is_one_task = job_id.partition("_")[2].isdecimal()
    is_array = not is_one_task and any(job.task for job in queued)
    wants_forgotten = not is_one_task and (in_full or all(job.has_ended for job in queued))
    accounted = list_history(job_id=job_id) if (is_array and wants_forgotten) or not queued else []
    found = join(queued, accounted, runs)
    if not (in_slurm := [item for item in found if item.source != "run"]):
        return _named(job_id, found)
    is_its_own = in_slurm[0].job.parent_id == job_id.partition("_")[0]
    found = with_forgotten_tasks(in_slurm) if wants_forgotten and is_its_own else in_slurm
    return _named(job_id, found) if "[" in job_id else found


def _named(job_id: str, found: list[TrackedJob]) -> list[TrackedJob]:
    """Those of the jobs, and of each the tasks, that an id names."""
    parent_id, _, tasks = job_id.partition("_")
    if not tasks:
        return [item for item in found if job_id in (item.job.id, item.job.parent_id)]
    wanted, named = task_ranges(tasks), []
    for item in found:
        has = task_numbers(item.job.task or (item.run.array if item.run else ""))
        both = [number for number in has if any(number in span for span in wanted)]
        if both and item.job.parent_id == parent_id:
            task = f"[{number_ranges(both)}]" if both[1:] else both[0]
            named.append(item._replace(job=item.job._replace(id=f"{parent_id}_{task}")))
    return named


def _have_ended(on_file: list[TrackedJob]) -> bool:
    """A task without a record may still run."""
    return all(item.job.state != "UNKNOWN" for item in on_file)


def _in_order(found: list[TrackedJob]) -> list[TrackedJob]:
    """Of the newest job with that id."""

    def order(item: TrackedJob) -> tuple[int, int]:
        job = item.job
        return _ORDER.get(job.state, 2 if job.has_ended else 0), job.ended or 0

    return sorted((item for item in found if item.run == found[0].run), key=order)


def _no_such_job(job_id: str, runs: list[Run], damaged: list[ClusterqError]) -> BadInput:
    hint = f" One run directory cannot be read: {damaged[0]}" if damaged else ""
    fix = "`clusterq jobs` lists your jobs."
    if elsewhere := [run.cluster for run in runs if run.job_id and run.cluster != cluster_name()]:
        fix = f"You have one on {elsewhere[0]}: log in there, or set SLURM_CLUSTERS={elsewhere[0]}."
    return BadInput(f"There is no job {job_id} on {cluster_name()}.{hint}", fix)
