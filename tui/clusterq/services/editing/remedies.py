"""Whether a remedy can be made in place, so that a waiting job keeps its place in the queue."""

import shlex
from contextlib import suppress
from dataclasses import replace

from clusterq.base.errors import ClusterqError
from clusterq.explain.diagnosis import Diagnosis
from clusterq.plan.editable import EDITABLE
from clusterq.plan.flag_words import flag_words
from clusterq.runs.amended_plan import amended_values
from clusterq.runs.amendments import Changes
from clusterq.runs.tracking import TrackedJob
from clusterq.services.editing.prepare import prepare_edit
from clusterq.services.editing.targets import name_of
from clusterq.slurm.requests import moves_jobs
from clusterq.workloads.remedy import Remedy


def in_place_if_possible(found: Diagnosis, tracked: TrackedJob) -> Diagnosis:
    """Mark the remedy if an edit passes every check."""
    if not found.remedy:
        return found
    remedy = found.remedy
    # Not every Slurm changes a type in place. A job that names none takes the free GPUs by itself.
    any_type = {key: value for key, value in remedy.changes.items() if key != "resources.gpu_type"}
    choices = [remedy]
    if remedy.changes.get("resources.gpu_type") and not _names_type(tracked):
        choices.insert(0, replace(remedy, changes=any_type))
    for choice in choices:
        if _can_edit(tracked, changes_in_place(choice)):
            return replace(found, remedy=replace(choice, is_in_place=True))
    return found


def _names_type(tracked: TrackedJob) -> bool:
    return bool(tracked.run and amended_values(tracked.run, tracked.job.id)["resources"].get("gpu_type"))


def _can_edit(tracked: TrackedJob, asked: Changes) -> bool:
    if tracked.job.state == "PENDING" and asked and asked.keys() <= set(EDITABLE):
        with suppress(ClusterqError):
            edit = prepare_edit([tracked], name_of([tracked]), asked)
            is_taken = "partition" not in edit.changed or moves_jobs()
            return bool(edit.updates) and not edit.exit_status and is_taken
    return False


def changes_in_place(remedy: Remedy) -> Changes:
    """Leave out what only a new job needs: which tasks it has, and that its shape replaces a number of GPUs."""
    return {
        key: value
        for key, value in remedy.changes.items()
        if key not in ("resources.array", "resources.gpus")
    }


def edit_line(tracked: TrackedJob, remedy: Remedy) -> str:
    return shlex.join(["clusterq", "edit", name_of([tracked]), *flag_words(changes_in_place(remedy))])
