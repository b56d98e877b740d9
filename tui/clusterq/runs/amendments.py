"""What was changed of a job after its submit. `plan.toml` stays as it was; the changes are lines beside it."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from clusterq.base.stored import append_record, appended_records
from clusterq.runs.record import Run
from clusterq.slurm.requests import Request
from clusterq_ptq.spec import run_files

# By a plan's dotted keys, such as resources.time. An empty string removes a value.
Changes = dict[str, Any]

_COUNTS = ("nodes", "gpus_per_node", "ntasks_per_node", "cpus_per_task")


@dataclass(frozen=True)
class Amendment:
    # `submit` is no change: it is what Slurm made of the request, with the site's own defaults and choices.
    by: Literal["submit", "edit", "slurm"]
    changes: Changes
    # The keys among the changes that only followed another, as CPUs follow GPUs.
    defaulted: list[str] = field(default_factory=list)
    # The tasks of an array that it concerns, as in 3-5,9. Empty means the whole job.
    tasks: str = ""
    # The request as Slurm then had it, from which a later change by scontrol is told.
    request: Request = field(default_factory=dict)
    time: float = field(default_factory=time.time)


def record_amendment(run: Run, amendment: Amendment) -> None:
    append_record(run.folder / run_files.AMENDMENTS, asdict(amendment))


def read_amendments(run: Run) -> list[Amendment]:
    """Return them in the order in which they were written, less any that is damaged."""
    records = appended_records(run.folder / run_files.AMENDMENTS, Amendment.__annotations__)
    amendments = [Amendment(**stored) for stored in records]
    return [amendment for amendment in amendments if _has_sound_values(amendment)]


def _has_sound_values(amendment: Amendment) -> bool:
    for key, value in [*amendment.changes.items(), *amendment.request.items()]:
        expected = int if key.removeprefix("resources.") in _COUNTS else str
        if type(value) is not expected:
            return False
    return True
