"""Explaining the jobs that a sweep's or a chain's submit left on hold, when it was killed or lost the controller."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.units import counted
from clusterq.explain.diagnosis import Diagnosis
from clusterq.runs.tracking import TrackedJob
from clusterq.runs.unreleased import Mark, read_mark
from clusterq.services.jobs import read_listing

_MOST_IDS = 8


class LeftHeld(NamedTuple):
    """What to say of the held jobs of one submit."""

    cause: str
    fix: str


def find_left_held(shown: list[TrackedJob]) -> list[LeftHeld]:
    """Return the submits that left any of these jobs held. Slurm is asked only if there is one."""
    submits = _by_submit(shown).keys()
    if not submits:
        return []
    # A chain's other stages belong to the same submit.
    try:
        active = read_listing(days=None)
    except ClusterqError:
        return []
    return [_explained(held, active) for submit, held in _by_submit(active).items() if submit in submits]


def explain_left_held(tracked: TrackedJob, found: Diagnosis) -> Diagnosis:
    """Return the diagnosis of a pending job, with the cause of its hold if that is its own submit."""
    left = find_left_held([tracked])
    if not left:
        return found
    return replace(found, kind="held", summary=left[0].cause, fix=left[0].fix, will_start=False, start=None)


def _by_submit(jobs: list[TrackedJob]) -> dict[str, list[tuple[TrackedJob, Mark]]]:
    # The tasks of an array share one.
    mark_of = cache(read_mark)
    held = defaultdict(list)
    for item in jobs:
        is_held_by_user = item.job.is_held and item.job.reason == "JobHeldUser"
        if item.run and is_held_by_user and (mark := mark_of(item.run.script)):
            held[mark.submit].append((item, mark))
    return held


def _explained(held: list[tuple[TrackedJob, Mark]], active: list[TrackedJob]) -> LeftHeld:
    ids = {item.job.parent_id for item, _ in held}
    named = " ".join(_names(ids, active))
    jobs = counted(len(held), "job")
    newest = max((mark for _, mark in held), key=lambda mark: mark.written)
    if newest.may_go_on:
        cause = f"A submit on {newest.host} holds {jobs} until Slurm has accepted the rest."
        fix = f"Wait. If that submit was killed, run `clusterq cancel {named}` and submit again."
    elif newest.is_whole:
        cause = f"A submit was cut short after Slurm had accepted all of it, and left {jobs} on hold."
        fix = f"Start it with `clusterq release {named}`, or give it up with `clusterq cancel {named}`."
    else:
        cause = f"A submit was cut short half-way, and left {jobs} on hold. Some of its jobs may be missing."
        fix = f"Run `clusterq cancel {named}` and submit again, or start just these with `clusterq release {named}`."
    return LeftHeld(cause, fix)


def _names(ids: set[str], active: list[TrackedJob]) -> list[str]:
    """Return the ids. Where they are many, a sweep's id stands for its jobs, unless it has others in the queue."""
    by_group = defaultdict(set)
    for item in active if len(ids) > _MOST_IDS else ():
        if item.run and item.run.group:
            by_group[item.run.group].add(item.job.parent_id)
    groups = [group for group, own in by_group.items() if own <= ids]
    rest = ids.difference(*(by_group[group] for group in groups))
    return [*groups, *sorted(rest, key=int)]
