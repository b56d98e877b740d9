"""How a job that is waited for stands, going by its latest attempt, and what Slurm has to be told to wait for."""

import shlex
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import BadInput
from clusterq.base.units import number_ranges
from clusterq.plan.links import Awaited
from clusterq.runs.chain_links import attempts_at, is_sweep, origin_of, stage_name
from clusterq.runs.group import find_group
from clusterq.runs.lookup import RunIndex, id_meant, require_known_state, track_group
from clusterq.runs.names import is_name
from clusterq.runs.record import Run
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob
from clusterq.services.jobs import find_and_record
from clusterq.slurm.arrays import task_numbers, tasks_of, without_throttle
from clusterq.slurm.dependencies import Dependency, Term, list_waiting
from clusterq.slurm.jobs import Job, current_user, list_jobs

_ENDS = {
    "COMPLETED": "has succeeded",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "ran out of time",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "lost a node",
    "PREEMPTED": "was preempted",
    "UNKNOWN": "has left the queue with no record of a success",
}


class Standing(NamedTuple):
    awaited: Awaited
    # The jobs or tasks that count. There are none where Slurm has forgotten a job that has no run directory.
    parts: list[TrackedJob]
    # The ids, of whole jobs or single tasks, whose success is still to come.
    unfinished: list[str]

    @property
    def failed(self) -> list[TrackedJob]:
        return [part for part in self.parts if part.job.has_failed]

    @property
    def is_stuck(self) -> bool:
        """Tell whether it cannot succeed unless it is submitted again."""
        return bool(self.failed) or not self.parts

    @property
    def is_done(self) -> bool:
        return not self.is_stuck and not self.unfinished

    @property
    def terms(self) -> list[Term]:
        return [Term("afterok", *job_id.partition("_")[::2]) for job_id in self.unfinished]

    @property
    def speaker(self) -> TrackedJob | None:
        """Return the part that decides: one that failed, else one that runs, else one that waits."""
        active = [part for part in self.parts if not part.job.has_ended]
        active.sort(key=lambda part: part.job.state == "PENDING")
        return next(iter([*self.failed, *active, *self.parts]), None)

    @property
    def is_sweep(self) -> bool:
        return bool(self.awaited.origin) and is_sweep(Path(self.awaited.origin))

    @property
    def job_id(self) -> str:
        """Return what the user would call it today."""
        if not self.parts or (self.is_sweep and len(self.parts) > 1):
            return self.awaited.name
        if self.awaited.tasks and not self.awaited.tasks.isdecimal() and not self.is_sweep:
            return self.awaited.name
        job = self.parts[0].job
        if self.is_sweep:
            return job.id
        return f"{job.parent_id}_{self.awaited.tasks}" if self.awaited.tasks and job.task else job.parent_id

    @property
    def to_resubmit(self) -> str:
        """Return the argument with which `resubmit` runs again what has failed of it."""
        if self.is_sweep or not self.speaker:
            return self.job_id
        return shlex.quote(self.speaker.reference)

    @property
    def name(self) -> str:
        stage = stage_name(Path(self.awaited.origin)) if self.awaited.origin else ""
        return stage or (self.parts[0].job.name if self.parts else "")

    @property
    def label(self) -> str:
        if self.is_sweep and len(self.parts) > 1:
            return f"sweep {self.awaited.name}"
        if not self.parts:
            return f"job {self.job_id}"
        user = self.parts[0].job.user
        owner = f", of {user}" if user != current_user() else ""
        return f"job {self.job_id} ({self.name}{owner})"

    @property
    def which(self) -> str:
        """Return the clause that follows the label, as in "which is running"."""
        if not self.speaker:
            return "which Slurm has forgotten"
        if self.is_sweep and not self.speaker.run:
            return "of which a run directory is gone or damaged"
        job = self.speaker.job
        is_one_of_many = job.task and job.id != self.job_id and self.failed
        return f"{f'of which {job.id}' if is_one_of_many else 'which'} {in_words(job)}"


def in_words(job: Job) -> str:
    if job.has_ended:
        return _ENDS.get(job.state, "failed")
    if job.is_held:
        return "is held"
    return "is pending" if job.state == "PENDING" else f"is {job.state.lower()}"


def awaited_for(reference: str) -> Awaited:
    """Return the job or sweep that the user named, or raise BadInput."""
    if group := find_group(reference):
        return Awaited(group.id, str(group.folder))
    parts = find_and_record(reference)
    require_known_state(parts)
    run, job_id = parts[0].run, id_meant(reference, parts[0])
    if not run:
        return Awaited(job_id, tasks=tasks_of(job_id))
    if run.group:
        # A name stands for the whole sweep, and an id for the runs that have it.
        if len({part.run.submission for part in parts if part.run}) > 1 or (is_name(reference) and parts[1:]):
            return as_awaited(run)
        positions = {part.run.position for part in parts if part.run}
        return Awaited(job_id, str(origin_of(run)), number_ranges(positions))
    return Awaited(job_id, str(origin_of(run)), tasks_of(job_id))


def as_awaited(run: Run) -> Awaited:
    """Return the whole of what a run is an attempt at."""
    return Awaited(run.group or run.job_id or "", str(origin_of(run)))


class Queue:
    """One look at the user's jobs, so that a long chain costs the controller no more than a short one."""

    def __init__(self) -> None:
        self._index = RunIndex()
        self._standings: dict[Awaited, Standing] = {}

    @cached_property
    def jobs(self) -> list[Job]:
        return list_jobs(user=current_user())

    @cached_property
    def _dependencies(self) -> dict[str, Dependency]:
        return {job.id: job.dependency for job in list_waiting(current_user())}

    def dependency_of(self, job: Job) -> Dependency:
        known = self._dependencies
        if job.user != current_user():
            known = {other.id: other.dependency for other in list_waiting(job.user)}
        # Slurm lists the tasks that wait as one record, of which `job` may be a part.
        alike = (found for job_id, found in known.items() if job_id.startswith(f"{job.parent_id}_["))
        return known.get(without_throttle(job.id)) or next(alike, Dependency([]))

    def standing(self, awaited: Awaited) -> Standing:
        if awaited not in self._standings:
            if not awaited.origin:
                found = self._of_any_job(awaited)
            elif is_sweep(Path(awaited.origin)):
                found = self._of_sweep(awaited)
            else:
                found = self._of_attempts(awaited)
            self._standings[awaited] = found
        return self._standings[awaited]

    def parts_of(self, run: Run) -> list[TrackedJob]:
        parts = [TrackedJob(job, run, "squeue") for job in self.jobs if run.is_job(job)]
        if run.array or not parts:
            return find_and_record(str(run.folder), self._index)
        record_outcomes(parts)
        return parts

    def _of_any_job(self, awaited: Awaited) -> Standing:
        parts = []
        with suppress(BadInput):
            parts = find_and_record(awaited.name, self._index)
        tasks = task_numbers(awaited.tasks)
        return Standing(awaited, parts, _unfinished(parts, tasks or None))

    def _of_attempts(self, awaited: Awaited) -> Standing:
        """Go through the attempts from new to old. Each task of an array counts in the latest that has it."""
        parts: list[TrackedJob] = []
        unfinished: list[str] = []
        wanted, covered = task_numbers(awaited.tasks), set[int]()
        for run in reversed(attempts_at(Path(awaited.origin))):
            own = task_numbers(run.array)
            if not own:
                parts = parts or self.parts_of(run)
                unfinished = unfinished or _unfinished(parts, None)
                break
            counting = (own & wanted if wanted else own) - covered
            covered |= own
            if counting:
                found = [
                    part for part in self.parts_of(run) if (task_numbers(part.job.task) or own) & counting
                ]
                parts += found
                unfinished += _unfinished(found, None if counting == own else counting)
        return Standing(awaited, parts, unfinished)

    def _of_sweep(self, awaited: Awaited) -> Standing:
        attempts, wanted = attempts_at(Path(awaited.origin)), task_numbers(awaited.tasks)
        found = track_group(attempts[0].group) if attempts else []
        record_outcomes(found)
        parts = [part for part in found if part.run and (not wanted or part.run.position in wanted)]
        folders = {part.run.folder for part in parts if part.run}
        # An array of which every task counts is named once.
        partly = {run.parent_id for run in attempts if run.folder not in folders}
        unfinished = []
        for job in (part.job for part in parts if not part.job.has_ended):
            unfinished.append(job.id if job.parent_id in partly else job.parent_id)
        parts += _lost_runs(awaited) if attempts else []
        return Standing(awaited, parts, list(dict.fromkeys(unfinished)))


def _lost_runs(awaited: Awaited) -> list[TrackedJob]:
    """Return a stand-in if a sweep's run cannot be read. The sweep must not pass for a success without it."""
    group, wanted = find_group(awaited.origin), task_numbers(awaited.tasks)
    if not group or not any(position in wanted or not wanted for position in group.lost_positions()):
        return []
    return [TrackedJob(Job(awaited.name, "", group.name, current_user(), "", "UNKNOWN"), None, "run")]


def _unfinished(parts: list[TrackedJob], only_tasks: set[int] | None) -> list[str]:
    active = [part.job for part in parts if not part.job.has_ended]
    if not active or only_tasks is None:
        return [job.parent_id for job in active[:1]]
    ids = []
    for job in active:
        ids += [f"{job.parent_id}_{task}" for task in sorted(task_numbers(job.task) & only_tasks)]
    return ids
