"""A whole chain: its jobs in order, what each waits for, and acting on all of them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.findings import Finding
from clusterq.base.text import some_of
from clusterq.plan.links import Awaited
from clusterq.runs.chain_links import (
    attempts_at,
    followers_of,
    is_in_chain,
    origin_of,
    read_links,
    related,
)
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.services.chains.handover import move_followers
from clusterq.services.chains.inputs import RULE
from clusterq.services.chains.makers import maker_at
from clusterq.services.chains.standing import Queue, Standing, as_awaited
from clusterq.services.chains.waiting import waits_of

_MOST_NAMED = 8


class ChainJob(NamedTuple):
    standing: Standing
    # The names of all that it comes after, and a clause for each job that it still waits for.
    after: list[str]
    waits_for: list[str]
    output: str
    earlier_attempts: list[str]

    @property
    def state(self) -> str:
        return self.standing.speaker.job.state if self.standing.speaker else "UNKNOWN"

    def as_json(self) -> dict[str, Any]:
        run = self.standing.speaker.run if self.standing.speaker else None
        return {
            "stage": self.standing.name,
            "job_id": self.standing.job_id,
            "run_dir": str(run.folder) if run else None,
            "state": self.state,
            "after": self.after,
            "waits_for": self.waits_for,
            "output": self.output or None,
            "earlier_attempts": self.earlier_attempts,
        }


def _whole(origin: Path) -> Awaited | None:
    attempts = attempts_at(origin)
    return as_awaited(attempts[-1]) if attempts else None


def _own_and_later(run: Run) -> list[Awaited]:
    """Return the job, the other stages of its plan, and all that comes after any of them."""
    origins = [origin_of(run)]
    for chain in related(origins[0], "chain"):
        origins += [stage.folder for stage in related(chain.folder, "stage")]
    return _with_later(origins)


def _with_later(start: Iterable[Path]) -> list[Awaited]:
    origins = list(dict.fromkeys(start))
    for origin in origins:
        later = {follower.group or follower.folder: follower for follower in followers_of(origin)}
        origins += [found for found in dict.fromkeys(map(origin_of, later.values())) if found not in origins]
    return [awaited for origin in origins if (awaited := _whole(origin))]


def _before(awaited: Awaited) -> list[Awaited]:
    attempts = attempts_at(Path(awaited.origin)) if awaited.origin else []
    return read_links(attempts[-1].folder).after if attempts else []


def _run_in_chain(tracked: TrackedJob) -> Run:
    if not tracked.run or not is_in_chain(tracked.run):
        raise BadInput(
            f"Job {tracked.job.parent_id} is in no chain.",
            "`clusterq submit --after JOB`, or a plan with stages, makes one.",
        )
    return tracked.run


def chain_of(tracked: TrackedJob) -> list[ChainJob]:
    """Return the job with all before and after it. Each follows those that it waits for."""
    queue = Queue()
    ordered: dict[str, Awaited] = {}
    seen = set()

    def place(awaited: Awaited) -> None:
        key = awaited.origin or awaited.name
        if key not in seen:
            seen.add(key)
            for earlier in _before(awaited):
                place(earlier)
            ordered[key] = awaited

    own = _own_and_later(_run_in_chain(tracked))
    # A folder's name has only the second of its submit, so the runs' own times give the order.
    for awaited in sorted(own, key=lambda awaited: attempts_at(Path(awaited.origin))[0].created):
        place(awaited)
    return [_describe(awaited, queue) for awaited in ordered.values()]


def _describe(awaited: Awaited, queue: Queue) -> ChainJob:
    standing, maker = queue.standing(awaited), maker_at(awaited.origin)
    waits = waits_of(standing.speaker, queue) if standing.speaker else []
    counted = {part.run.folder for part in standing.parts if part.run}
    attempts = attempts_at(Path(awaited.origin)) if awaited.origin and not awaited.tasks else []
    return ChainJob(
        standing,
        [queue.standing(earlier).name or earlier.name for earlier in _before(awaited)],
        [str(wait) for wait in waits],
        maker.output if maker else "",
        [run.job_id for run in attempts if run.job_id and run.folder not in counted],
    )


def jobs_of_chain(tracked: TrackedJob) -> list[TrackedJob]:
    """Return what a verb given with --chain takes. Jobs before the chain stay out: others may need them too."""
    if not tracked.run:
        return [tracked]
    queue, parts = Queue(), []
    for awaited in _own_and_later(tracked.run):
        parts += queue.standing(awaited).parts
    return parts


def after_control(verb: str, jobs: list[TrackedJob]) -> list[Finding]:
    """See to the rest of a chain once some of its jobs were cancelled or requeued. Return what to tell the user."""
    try:
        if verb == "requeue":
            return renew_waits(jobs)
        waiting = left_waiting(jobs) if verb == "cancel" else None
    except ClusterqError as error:
        return [Finding(RULE, "warning", error.cause, "`clusterq chain JOB` shows the jobs that wait.")]
    return [waiting] if waiting else []


def _one_run_of_each(jobs: Iterable[TrackedJob]) -> list[Run]:
    """Return the jobs' runs, with one for a whole sweep."""
    return list(
        {tracked.run.group or tracked.run.folder: tracked.run for tracked in jobs if tracked.run}.values()
    )


def renew_waits(jobs: Iterable[TrackedJob]) -> list[Finding]:
    """Tell Slurm anew what these jobs, and those right after them, wait for."""
    origins: dict[Path, None] = {}
    for run in _one_run_of_each(jobs):
        origins[origin_of(run)] = None
        for awaited in read_links(run.folder).after:
            if awaited.origin:
                origins[Path(awaited.origin)] = None
    findings = []
    for origin in origins:
        findings += move_followers(origin, tell_of_started=False)
    return list(dict.fromkeys(findings))


def left_waiting(ended: Iterable[TrackedJob]) -> Finding | None:
    """Return a warning that names the jobs which cannot start until one of these is run again."""
    followed = [run for run in _one_run_of_each(ended) if followers_of(origin_of(run))]
    queue, waiting, first = Queue(), {}, None
    for run in followed:
        own, *later = _with_later([origin_of(run)]) or [as_awaited(run)]
        speaker = queue.standing(own).speaker
        # A job that was just cancelled may still be leaving its nodes.
        if not speaker or not (queue.standing(own).is_stuck or speaker.job.state == "COMPLETING"):
            continue
        for standing in map(queue.standing, later):
            if standing.speaker and standing.speaker.job.state == "PENDING":
                waiting[standing.job_id] = standing.label
                first = first or queue.standing(own)
    if not first:
        return None
    return Finding(
        RULE,
        "warning",
        f"Still waiting for {first.label}: {some_of(list(waiting.values()), _MOST_NAMED)}.",
        f"The chain goes on after `clusterq resubmit {first.job_id}`. "
        f"To give it up, run `clusterq cancel --chain {first.job_id}`.",
    )
