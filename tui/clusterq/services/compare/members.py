"""Finding the runs that a comparison names, with one call to the controller however many they are."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import BadInput, ClusterqError, SlurmUnreachable
from clusterq.runs.group import Group, attempts_of, find_group
from clusterq.runs.listing import join, with_forgotten_tasks
from clusterq.runs.lookup import RunIndex, find_parts
from clusterq.runs.names import is_name, meaning_of
from clusterq.runs.record import Run
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob, cluster_name, from_files
from clusterq.slurm.arrays import task_numbers, tasks_of
from clusterq.slurm.jobs import JOB_ID, Job, current_user, list_history, list_jobs, parent_id_of


class Members(NamedTuple):
    jobs: list[TrackedJob]
    # sacct's records of the jobs that were requeued, by id.
    accounted: dict[str, Job]
    # Of each sweep's run that is a rerun, the run that it repeats.
    first_attempts: dict[Path, Run]
    notes: list[str]


def identity(tracked: TrackedJob) -> str:
    """Return what tells a run from every other, also where Slurm has reused its id."""
    return f"{tracked.run.folder.name if tracked.run else ''}:{tracked.job.id}"


def one_by_one(found: Iterable[TrackedJob]) -> list[TrackedJob]:
    """Return each run once: a record for each task of an array, and the first part of a heterogeneous job."""
    jobs: dict[str, TrackedJob] = {}
    for tracked in found:
        job, run = tracked.job, tracked.run
        # An array of which no task has left a record stands under its own id.
        tasks = job.task or (run.array if run else "")
        parts = [tracked]
        if tasks and not job.task.isdecimal():
            ids = [f"{job.parent_id}_{number}" for number in sorted(task_numbers(tasks))]
            parts = [tracked._replace(job=job._replace(id=job_id)) for job_id in ids]
        for part in parts if job.id.partition("+")[2] in ("", "0") else ():
            # A task's own record is better than one of the whole array.
            if job.task or identity(part) not in jobs:
                jobs[identity(part)] = part
    return list(jobs.values())


def first_attempts_of(attempts: Iterable[Run]) -> dict[Path, Run]:
    """Given a sweep's attempts from old to new, return the run that each rerun repeats."""
    firsts: dict[int, Run] = {}
    repeated = {}
    for run in attempts:
        first = firsts.setdefault(run.position, run)
        if first is not run:
            repeated[run.folder] = first
    return repeated


def find_members(references: Sequence[str]) -> Members:
    """Return the runs in the order in which they are named. Those of a sweep or an array are in its order."""
    search = _Search()
    meanings = [search.meaning_of(reference) for reference in references]
    if not any(meanings):
        raise search.damaged[0]
    found = search.ask_slurm(meanings)
    by_folder = defaultdict[Path, list[TrackedJob]](list)
    by_id = defaultdict[str, list[TrackedJob]](list)
    for tracked in one_by_one(found):
        if tracked.run:
            by_folder[tracked.run.folder].append(tracked)
        if tracked.has_its_id:
            by_id[tracked.job.parent_id].append(tracked)
    jobs = []
    for meaning in meanings:
        if isinstance(meaning, str):
            # Another user's job, a task's own id and an unknown id take a look of their own.
            named = _with_id(meaning, by_id[parent_id_of(meaning)])
            jobs += sorted(named or one_by_one(find_parts(meaning, search.index)), key=_task_number)
        else:
            for run in meaning:
                jobs += sorted(by_folder[run.folder], key=_task_number)
    return Members(one_by_one(jobs), search.accounted, search.first_attempts, search.notes)


def _task_number(tracked: TrackedJob) -> int:
    return int(tracked.job.task or 0)


def _with_id(job_id: str, parts: list[TrackedJob]) -> list[TrackedJob]:
    tasks = tasks_of(job_id)
    if not tasks:
        return parts
    wanted = task_numbers(tasks)
    return [part for part in parts if part.job.task and _task_number(part) in wanted]


class _Search:
    def __init__(self) -> None:
        self.index = RunIndex()
        self.accounted: dict[str, Job] = {}
        self.first_attempts: dict[Path, Run] = {}
        self.notes: list[str] = []
        self.damaged: list[ClusterqError] = []

    def meaning_of(self, reference: str) -> list[Run] | str:
        """Return the runs that a reference names, or else its job id."""
        if group := find_group(reference):
            return self._sweep(group)
        if is_name(reference):
            return self.meaning_of(meaning_of(reference).reference)
        if JOB_ID.fullmatch(reference):
            return reference
        try:
            return [Run.load(Path(reference).absolute())]
        except ClusterqError as error:
            self.damaged.append(error)
            self.notes.append(f"{error.cause} That run is left out.")
            return []

    def _sweep(self, group: Group) -> list[Run]:
        attempts = attempts_of(group.id)
        if not attempts:
            raise BadInput(f"The run directories of the sweep {group.id} are gone.", "Submit it anew.")
        self.first_attempts |= first_attempts_of(attempts)
        if lost := group.lost_in_words():
            self.notes.append(lost)
        return list({run.position: run for run in attempts}.values())

    def ask_slurm(self, meanings: list[list[Run] | str]) -> list[TrackedJob]:
        ids = [parent_id_of(meaning) for meaning in meanings if isinstance(meaning, str)]
        runs: dict[Path, Run] = {}
        for meaning in meanings:
            if not isinstance(meaning, str):
                runs.update({run.folder: run for run in meaning})
        try:
            return self._joined(ids, runs)
        except SlurmUnreachable as error:
            if runs:
                self.notes.append(f"{error.cause} The states are those that the run directories hold.")
            on_file = []
            for run in runs.values():
                on_file += from_files(run)
            return on_file

    def _joined(self, ids: list[str], named: dict[Path, Run]) -> list[TrackedJob]:
        cluster, user = cluster_name(), current_user()
        queued = list_jobs(user=user)
        runs = dict(named)
        known = {(run.created, run.job_id) for run in runs.values()}
        for job_id in dict.fromkeys(ids):
            for run in self.index.with_id(job_id, until=lambda run: run.cluster == cluster):
                # A run that is named both ways may have two paths.
                if run.cluster == cluster and (run.created, run.job_id) not in known:
                    runs[run.folder] = run
        here = [run for run in runs.values() if run.cluster == cluster]
        wanted = {*ids, *(parent_id_of(run.job_id) for run in here if run.job_id)}
        if all(run.job_id for run in here):
            queued = [job for job in queued if job.parent_id in wanted]
        history = self._history(wanted, queued)
        self.accounted = {job.id: job for job in history if job.restarts}
        found = with_forgotten_tasks(join(queued, history, here))
        record_outcomes(found)
        for run in runs.values():
            if run.cluster != cluster:
                found += [item._replace(other_cluster=run.cluster) for item in from_files(run)]
        return found

    def _history(self, wanted: set[str], queued: list[Job]) -> list[Job]:
        """Ask accounting, unless the controller has all of every job."""
        # Of an array, the controller may have forgotten the early tasks.
        is_plain = not any(job.task or job.restarts for job in queued)
        if is_plain and wanted <= {job.parent_id for job in queued}:
            return []
        return list_history(job_id=",".join(sorted(wanted)))
