"""Saying what a job waits for, down to the root of the wait, and why it stopped at its start."""

import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json
from clusterq.explain.diagnosis import Diagnosis, Evidence
from clusterq.explain.pending import explain_reason
from clusterq.plan.links import Awaited
from clusterq.plan.script.gate import REFUSED_STATUS
from clusterq.runs.chain_links import awaited_ids, is_parked, read_links, why_checks_are_needed
from clusterq.runs.tracking import TrackedJob
from clusterq.services.chains.standing import Queue, Standing
from clusterq.slurm.arrays import without_throttle
from clusterq.slurm.dependencies import Term
from clusterq.slurm.jobs import current_user
from clusterq_ptq.spec import run_files

_DEEPEST = 200
_MOST_NAMED = 8
_CONDITIONS = {"after": "start", "afterany": "end", "afternotok": "fail", "afterburstbuffer": "end"}


class Wait(NamedTuple):
    """One job that another waits for."""

    standing: Standing
    # Slurm's term, if it comes from --dependency. Such a term does not follow a resubmit.
    term: Term | None = None
    # Slurm has given the dependency up, though the job may yet succeed: it was requeued behind clusterq's back.
    is_given_up: bool = False

    @property
    def is_hopeless(self) -> bool:
        return self.term.has_failed if self.term else self.standing.is_stuck or self.is_given_up

    def __str__(self) -> str:
        condition = _CONDITIONS.get(self.term.kind, "") if self.term else ""
        wanted = f" to {condition}" if condition else ""
        return f"{self.standing.label}{wanted}, {self.standing.which}"


def waits_of(tracked: TrackedJob, queue: Queue) -> list[Wait]:
    """Return what a job still waits for. What will never come is first."""
    run, job = tracked.run, tracked.job
    if job.state != "PENDING":
        return []
    links = read_links(run.folder) if run else None
    terms = [term for term in queue.dependency_of(job).terms if term.job_id]
    ours = awaited_ids(run) if run else set()
    own = [term for term in terms if term.kind == "afterok" and term.job_id in ours]
    waits = []
    if links and (own or links.is_parked):
        standings = [queue.standing(awaited) for awaited in links.after]
        waits = [Wait(standing) for standing in standings if not standing.is_done]
        is_given_up = links.is_parked or any(term.has_failed for term in own)
        if standings and is_given_up and not any(wait.is_hopeless for wait in waits):
            waits = [wait._replace(is_given_up=True) for wait in waits or [Wait(standings[0])]]
    others = [term for term in terms if term not in own]
    for term in sorted(others, key=lambda term: not term.has_failed)[:_MOST_NAMED]:
        waits.append(Wait(queue.standing(Awaited(term.awaited_id, tasks=term.task)), term))
    # Of alternatives, one that can still come true is enough.
    is_any = queue.dependency_of(job).is_any
    return sorted(waits, key=lambda wait: wait.is_hopeless == is_any)


def _path_to_root(waits: list[Wait], queue: Queue, seen: set[str]) -> list[Wait]:
    """Return the way from a job to the root of its wait. A root that needs the user goes before any other."""
    first: list[Wait] = []
    for wait in waits:
        path, speaker = [wait], wait.standing.speaker
        if speaker and not wait.is_hopeless and speaker.job.id not in seen and len(seen) < _DEEPEST:
            seen.add(speaker.job.id)
            path += _path_to_root(waits_of(speaker, queue), queue, seen)
        if _needs_the_user(path[-1]):
            return path
        first = first or path
    return first


def _needs_the_user(wait: Wait) -> bool:
    return wait.is_hopeless or bool(wait.standing.speaker and wait.standing.speaker.job.is_held)


def explain_wait(tracked: TrackedJob, found: Diagnosis) -> Diagnosis:
    """Return the diagnosis of a pending job with the jobs that it waits for, if there are any."""
    job, run = tracked.job, tracked.run
    is_linked = bool(run and read_links(run.folder).after)
    if found.kind != "dependency" and not is_linked:
        return found
    try:
        queue = Queue()
        waits = waits_of(tracked, queue)
        is_any = queue.dependency_of(job).is_any
        path = _path_to_root(waits[:1] if is_any else waits, queue, {job.id})
    except ClusterqError:
        return found
    if not path:
        return found
    nearest, root = path[0], path[-1]
    summary = f"It waits for {nearest}."
    if root is not nearest:
        summary += f" The root of the wait is {root}."
    notes = [
        f"It {'or else' if is_any else 'also'} waits for {wait}." for wait in waits if wait is not nearest
    ]
    notes = notes[:_MOST_NAMED]
    if path[2:]:
        notes.append(f"Between them: {', '.join(wait.standing.label for wait in path[1:-1])}.")
    waits_for = tuple(_as_json(wait, is_root=wait is root) for wait in _once([*path, *waits]))
    if job.is_held and not is_parked(run):
        return replace(found, notes=(*found.notes, summary, *notes), waits_for=waits_for)
    if job.reason == "DependencyNeverSatisfied" and root.term:
        summary += " So it will never start."
    waiter = path[-2].standing.speaker if path[1:] else tracked
    return replace(
        found,
        kind="dependency",
        summary=summary,
        fix=_fix(root, waiter or tracked),
        notes=tuple(notes),
        will_start=not _needs_the_user(root),
        start=None,
        remedy=None,
        waits_for=waits_for,
    )


def _once(waits: list[Wait]) -> list[Wait]:
    return list({id(wait): wait for wait in waits}.values())


def _as_json(wait: Wait, *, is_root: bool) -> dict[str, Any]:
    standing = wait.standing
    state = standing.speaker.job.state if standing.speaker else "UNKNOWN"
    return {"job_id": standing.job_id, "name": standing.name, "state": state, "is_root": is_root}


def _fix(root: Wait, waiter: TrackedJob) -> str:
    speaker, waiting_id = root.standing.speaker, without_throttle(waiter.job.id)
    if root.is_given_up:
        return f"Slurm gave it up at an earlier failure. Renew the wait with `clusterq release --chain {waiting_id}`."
    if root.is_hopeless and speaker and speaker.run and not root.term:
        named, again = shlex.quote(speaker.reference), root.standing.to_resubmit
        cause = "" if speaker.job.state == "CANCELLED" else f"`clusterq why {named}` has the cause. "
        return (
            f"{cause}After `clusterq resubmit {again}` the chain goes on. "
            f"To give it up, run `clusterq cancel --chain {again}`."
        )
    if root.is_hopeless:
        return (
            f"Cancel job {waiting_id}, name another job with `clusterq edit {waiting_id} --after JOB`, "
            f"or let it run with `clusterq edit {waiting_id} -d ''`."
        )
    if speaker and speaker.job.is_held and speaker.job.user != current_user():
        return f"Ask {speaker.job.user} to release that job."
    if speaker and speaker.job.is_held:
        return f"Let that job start with `clusterq release {root.standing.job_id}`."
    if speaker and speaker.job.state == "PENDING" and speaker.job.reason:
        reason = explain_reason(speaker.job.reason, speaker.job.id).summary
        return f"Wait. `clusterq why {root.standing.job_id}` says of that job: {reason}"
    return f"Wait. `clusterq logs -f {root.standing.job_id}` follows that job."


def explain_refused_inputs(tracked: TrackedJob) -> Diagnosis | None:
    """Return why a job stopped at its very start, if its checks of what the earlier jobs left did that."""
    run = tracked.run
    # A script that was submitted unchanged has no such checks.
    if not run or tracked.job.state != "FAILED" or not run.plan_path.exists():
        return None
    with suppress(ClusterqError, KeyError):
        refusal = read_json(run.folder / run_files.REFUSED_INPUTS) or {}
        message, fix = str(refusal["message"]), str(refusal["fix"])
        summary = f"What the jobs before it left did not pass its checks. {message}"
        return Diagnosis("bad-earlier-output", summary, fix, evidence=(Evidence(message),))
    reason = why_checks_are_needed(read_links(run.folder))
    if reason and tracked.job.exit_status == REFUSED_STATUS:
        summary = f"The checks at its start could not run on its node. {reason}"
        fix = f"`clusterq resubmit {shlex.quote(tracked.reference)}` runs them on the login node."
        return Diagnosis("bad-earlier-output", summary, fix)
    return None
