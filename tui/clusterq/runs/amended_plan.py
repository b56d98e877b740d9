"""A run's plan as it stands, with what `edit` or scontrol changed after the submit. Only files are read."""

from typing import NamedTuple

from clusterq.plan.merge import merge, nest
from clusterq.plan.storage import Values, read_values
from clusterq.runs.amendments import Changes, read_amendments
from clusterq.runs.record import Run
from clusterq.slurm.arrays import task_numbers


class Amended(NamedTuple):
    changes: Changes
    # The run's keys that clusterq filled in, less those that the user has set since.
    defaulted: list[str]


def amended(run: Run, job_id: str = "") -> Amended:
    """Return what was changed of the job, or of the tasks that an id such as 12_3 names."""
    named = task_numbers(job_id.partition("_")[2] or run.array)
    changes: Changes = {}
    defaulted = dict.fromkeys(run.defaulted, True)
    for amendment in read_amendments(run):
        if amendment.by == "submit" or (amendment.tasks and not named <= task_numbers(amendment.tasks)):
            continue
        changes |= amendment.changes
        for key in amendment.changes:
            defaulted[key] = key in amendment.defaulted
    return Amended(changes, [key for key, is_default in defaulted.items() if is_default])


def amended_values(run: Run, job_id: str = "") -> Values:
    """Return the whole plan, defaults included. The run has to have one."""
    return merge(read_values(run.plan_path), nest(amended(run, job_id).changes))
