"""What was changed of a job after its submit. `plan.toml` stays as it was; the changes are lines beside it."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from clusterq.base.errors import ClusterqError
from clusterq.base.files import FORMAT
from clusterq.runs.record import Run
from clusterq.slurm.requests import Request
from clusterq_ptq.spec import run_files

# By a plan's dotted keys, such as resources.time. An empty string removes a value.
Changes = dict[str, Any]

_KINDS: dict[str, Any] = {
    "by": str,
    "changes": dict,
    "defaulted": list,
    "tasks": str,
    "request": dict,
    "time": int | float,
}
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
    """Append a line. The app and a command may both do so, and neither then loses the other's."""
    path = run.folder / run_files.AMENDMENTS
    # The leading newline keeps it apart from a line that a full disk cut short.
    line = "\n" + json.dumps({"format": FORMAT, **asdict(amendment)})
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "w") as file:
            file.write(line)
    except OSError as error:
        fix = "Check its permissions, free space and quota."
        raise ClusterqError(f"Cannot write {path}: {error.strerror}.", fix) from error


def read_amendments(run: Run) -> list[Amendment]:
    """Return them in the order in which they were written, less any that is damaged."""
    try:
        lines = (run.folder / run_files.AMENDMENTS).read_bytes().splitlines()
    except OSError:
        return []
    return [amendment for line in lines if (amendment := _parse(line))]


def _parse(line: bytes) -> Amendment | None:
    try:
        stored = json.loads(line)
        is_whole = all(isinstance(stored[key], kind) for key, kind in _KINDS.items())
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if not is_whole or stored.get("format") != FORMAT:
        return None
    for key, value in [*stored["changes"].items(), *stored["request"].items()]:
        if type(value) is not (int if key.removeprefix("resources.") in _COUNTS else str):
            return None
    return Amendment(**{key: stored[key] for key in _KINDS})
