"""Cancelling, holding, releasing and requeueing jobs, for the app and the command line.

`eligible` picks the jobs that a verb makes sense for, and `apply` tells Slurm. The app asks the user between
the two. The command line calls `act_on`, which first looks up what the user typed.
"""

import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Literal, NamedTuple

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.units import counted
from clusterq.runs.chain_links import is_parked
from clusterq.runs.changes_in_slurm import record_changes
from clusterq.runs.lookup import RunIndex, id_meant, refresh, require_known_state, track_group
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob
from clusterq.services.jobs import find_and_record, group_meant
from clusterq.slurm.arrays import id_of_tasks, task_numbers, tasks_of
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.jobs import Job, control
from clusterq.slurm.requests import read_records

Verb = Literal["cancel", "hold", "release", "requeue"]


class VerbRule(NamedTuple):
    done: str
    applies: Callable[[Job], bool]
    applies_to: str
    # What the user may lose by it. If there is anything, the app asks first.
    loss: str = ""


RULES: dict[Verb, VerbRule] = {
    "cancel": VerbRule(
        "Cancelled",
        lambda job: not job.has_ended,
        "a job that waits or runs",
        "Unsaved work, or the place in the queue, is lost.",
    ),
    "hold": VerbRule("Held", lambda job: job.state == "PENDING", "a job that waits"),
    "release": VerbRule("Released", lambda job: job.is_held, "a job that is held"),
    "requeue": VerbRule(
        "Requeued",
        lambda job: job.state != "PENDING",
        "a job that runs, or that ended within the last minutes",
        "The script starts again from its top; unsaved work is lost.",
    ),
}


class ControlResult(NamedTuple):
    job_id: str
    # This is false for a job that already was as the user wanted it.
    changed: bool
    message: str
    # The jobs or tasks that the reference stood for, if they were changed. One run stands for a sweep.
    parts: Sequence[TrackedJob] = ()


def eligible(verb: Verb, targets: Iterable[TrackedJob]) -> list[Job]:
    """Return those of the jobs that the verb makes sense for, each once. Raise BadInput if there is none."""
    targets = list(targets)
    jobs = _eligible(verb, targets)
    if not jobs:
        _require_not_parked(verb, targets)
        raise BadInput(f"There is nothing to {verb}.", f"Choose {RULES[verb].applies_to}.")
    return jobs


def _eligible(verb: Verb, targets: Iterable[TrackedJob]) -> list[Job]:
    by_id = {}
    for tracked in targets:
        job = tracked.job
        # The id of a job that the controller has forgotten is nobody's, or another job's.
        is_in_controller = tracked.source == "squeue" or (tracked.has_its_id and not job.has_ended)
        if job.id and is_in_controller and RULES[verb].applies(job) and not _stays_held(verb, tracked):
            by_id[job.id] = job
    return list(by_id.values())


def _stays_held(verb: Verb, tracked: TrackedJob) -> bool:
    """Tell whether a release would start the job on what a failed one has left."""
    return verb == "release" and tracked.job.is_held and is_parked(tracked.run)


def _require_not_parked(verb: Verb, targets: list[TrackedJob]) -> None:
    for tracked in targets:
        if _stays_held(verb, tracked):
            job_id = tracked.job.parent_id
            raise BadInput(
                f"Job {job_id} is held until the job that it comes after has been run again.",
                f"`clusterq why {job_id}` names that job, for `clusterq resubmit`. "
                f"To start without it, run `clusterq edit {job_id} --after ''`.",
            )


def apply(verb: Verb, jobs: list[Job]) -> None:
    # Those that wait go first, or they would start in the room that the others leave.
    in_order = sorted(jobs, key=lambda job: job.state != "PENDING")
    control(verb, _ids_to_send(verb, in_order))


def _ids_to_send(verb: Verb, jobs: list[Job]) -> list[str]:
    """Return the jobs' ids, with one id for a heterogeneous job where Slurm takes it only as a whole."""
    ids = {job.id for job in jobs}
    to_send = []
    for job in jobs:
        is_all_or_nothing = verb == "requeue" or (verb == "cancel" and job.state == "PENDING")
        # One component alone is left for Slurm to refuse, so that it never takes the others with it.
        means_whole = {f"{job.parent_id}+0", f"{job.parent_id}+1"} <= ids
        to_send.append(job.parent_id if is_all_or_nothing and means_whole else job.id)
    to_send = list(dict.fromkeys(to_send))
    return to_send if verb == "requeue" else _with_tasks_together(to_send)


def _with_tasks_together(ids: list[str]) -> list[str]:
    """Return one id for the tasks of an array that follow one another. Slurm takes each id as a request."""
    together = []
    for array_id, neighbours in groupby(ids, _array_of_one_task):
        alike = list(neighbours)
        if array_id and len(alike) > 1:
            together.append(id_of_tasks(array_id, [int(tasks_of(job_id)) for job_id in alike]))
        else:
            together += alike
    return together


def _array_of_one_task(job_id: str) -> str:
    """Return the 12 of 12_3, and nothing for any other kind of id."""
    array_id, _, task = job_id.partition("_")
    return array_id if task.isdecimal() else ""


def act_on(verb: Verb, reference: str, index: RunIndex | None = None) -> ControlResult:
    """Apply a verb to a job id or a run directory. Of an array, it takes the tasks that it makes sense for."""
    parts = find_and_record(reference, index)
    require_known_state(parts)
    if group_id := group_meant(reference, parts):
        return _act_on_sweep(verb, group_id)
    first, job_id = parts[0], id_meant(reference, parts[0])
    jobs = _eligible(verb, parts)
    if not jobs:
        _require_not_parked(verb, parts)
        return ControlResult(job_id, False, _why_left_alone(verb, first, job_id))
    done_to = job_id
    if verb == "cancel":
        # One id for the whole takes all of its tasks or components at the same moment.
        jobs = [first.job._replace(id=job_id)]
    elif len(jobs) < len(parts):
        done_to = _named_together(jobs)
    try:
        apply(verb, jobs)
    except SlurmRefused as refusal:
        fix = _how_to_run_again(first) if verb == "requeue" else refusal.fix
        raise SlurmRefused(f"Cannot {verb} job {job_id}. {refusal.cause}", fix) from refusal
    if verb in ("cancel", "requeue"):
        record_change(first, job_id)
    return ControlResult(job_id, True, f"{RULES[verb].done} job {done_to}", parts)


def _act_on_sweep(verb: Verb, group_id: str) -> ControlResult:
    """Apply a verb to the runs that it makes sense for. An earlier attempt that still runs counts too."""
    parts = track_group(group_id, every_attempt=verb != "requeue")
    jobs = _eligible(verb, parts)
    if not jobs and verb in ("cancel", "release"):
        _require_not_parked(verb, parts)
        return ControlResult(group_id, False, f"Sweep {group_id} has no run to {verb}.")
    if not jobs:
        raise BadInput(f"Sweep {group_id} has no run to {verb}.", f"That takes {RULES[verb].applies_to}.")
    if verb == "cancel":
        # One id for an array takes all of its tasks at the same moment. The later ones may wait for the earlier.
        arrays = sorted({job.parent_id for job in jobs}, key=int, reverse=True)
        apply(verb, [jobs[0]._replace(id=array) for array in arrays])
    else:
        apply(verb, jobs)
    if verb in ("cancel", "requeue"):
        record_change(parts[0], group_id)
    message = f"{RULES[verb].done} {counted(len(jobs), 'run')} of sweep {group_id}"
    return ControlResult(group_id, True, message, parts[:1])


def _named_together(parts: list[Job]) -> str:
    tasks = set[int]()
    for part in parts:
        tasks |= task_numbers(part.task)
    if len(tasks) > 1:
        return id_of_tasks(parts[0].parent_id, tasks)
    return ", ".join(part.id for part in parts)


def record_change(tracked: TrackedJob, job_id: str) -> None:
    """Record at once what Slurm says after a cancel or requeue: a job that never starts writes nothing."""
    with suppress(ClusterqError):
        parts = refresh(tracked, job_id)
        record_outcomes(parts)
        if tracked.run and tracked.job.state == "PENDING" and parts[0].source == "squeue":
            record_changes(tracked.run, read_records(tracked.job.parent_id))


def _why_left_alone(verb: Verb, tracked: TrackedJob, job_id: str) -> str:
    """Return a sentence if the job already is as the user wants it. Otherwise raise BadInput."""
    job = tracked.job
    if job.state == "UNKNOWN":
        as_it_is = f"Job {job_id} had already ended, or never started: it is not in the queue."
    elif job.has_ended:
        as_it_is = f"Job {job_id} had already ended as {job.state}."
    else:
        as_it_is = f"Job {job_id} is {job.state}."
    if verb == "hold" and not job.has_ended:
        fix = f"To put it back in the queue, run `clusterq requeue {job_id}` first. Its unsaved work is lost."
        raise BadInput(f"{as_it_is} Only a job that waits can be held.", fix)
    if verb == "hold":
        raise BadInput(f"{as_it_is} Only a job that waits can be held.", _how_to_run_again(tracked))
    if verb == "requeue" and job.state != "PENDING":
        raise BadInput(
            f"{as_it_is} Slurm has forgotten it, and cannot requeue it.", _how_to_run_again(tracked)
        )
    if verb == "requeue":
        return f"Job {job_id} already waits in the queue."
    if verb == "release" and not job.has_ended:
        return f"Job {job_id} is not held."
    return as_it_is


def _how_to_run_again(tracked: TrackedJob) -> str:
    if tracked.run and tracked.run.plan_path.exists():
        return f"To run it again as a new job, use `clusterq resubmit {shlex.quote(tracked.reference)}`."
    return "To run it again, submit its script anew."
