"""A run's plan as it stands, with what `edit` or scontrol changed after the submit. Only files are read."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from clusterq.plan.merge import merge, nest
from clusterq.plan.storage import Values, read_values
from clusterq.runs.amendments import Amendment, Changes
from clusterq.runs.chain_links import own_terms, read_links
from clusterq.runs.changes_in_slurm import KnownRequests, differences
from clusterq.runs.record import Run
from clusterq.slurm.arrays import task_numbers, tasks_of
from clusterq.slurm.dependencies import parse_dependency
from clusterq.slurm.requests import parse_records
from clusterq_ptq.spec import run_files

_MAX_RECORD_BYTES = 256 * 1024


class Amended(NamedTuple):
    changes: Changes
    # The run's keys that clusterq filled in, less those that the user has set since.
    defaulted: list[str]
    # The keys that were changed for too few of the tasks in question to count.
    left_out: list[str]


class _Change(NamedTuple):
    key: str
    value: object
    is_default: bool


def amended(run: Run, job_id: str = "") -> Amended:
    """Return what was changed of the job, or of the tasks that an id such as 12_3 names.

    One plan serves all of those tasks, so it takes the changes that most of them had.
    """
    known = KnownRequests(run)
    tasks: list[int | None] = [None]
    if run.array:
        tasks = [*task_numbers(tasks_of(job_id) or run.array)]
    counts = Counter[_Change]()
    for task in tasks:
        counts.update(_changes_of(run, known, task))
    kept = [change for change, count in counts.items() if 2 * count > len(tasks)]
    changes = _with_after_apart(run, known, {change.key: change.value for change in kept})
    defaulted = [key for key in run.defaulted if key not in changes]
    defaulted += [change.key for change in kept if change.is_default]
    left_out = {change.key for change in counts if not change.is_default} - changes.keys()
    return Amended(changes, defaulted, sorted(left_out))


def _with_after_apart(run: Run, known: KnownRequests, changes: Changes) -> Changes:
    """Take out of a changed dependency the terms that `after` puts there. If none is left, `after` was dropped."""
    text = changes.get("resources.dependency")
    if not isinstance(text, str) or not read_links(run.folder).after:
        return changes
    whole = parse_dependency(text)
    own = own_terms(run, whole)
    if own == whole:
        return {"after": ""} | changes
    submitted = known.after(item for item in known.concerning(None) if item.by == "submit")
    if "dependency" in submitted and own == own_terms(run, parse_dependency(submitted["dependency"])):
        # Only `after` has moved, to a resubmit of the job that it names.
        return {key: value for key, value in changes.items() if key != "resources.dependency"}
    return changes | {"resources.dependency": str(own)}


def amended_values(run: Run, job_id: str = "") -> Values:
    """Return the whole plan, defaults included. The run has to have one."""
    return merge(read_values(run.plan_path), nest(amended(run, job_id).changes))


def _changes_of(run: Run, known: KnownRequests, task: int | None) -> list[_Change]:
    amendments = known.concerning(task)
    name = run_files.SLURM_RECORD if task is None else run_files.task_slurm_record(str(task))
    if own := _as_the_job_saw_it(run.folder / name, known, amendments):
        amendments = sorted([*amendments, own], key=lambda amendment: amendment.time)
    latest = {}
    for amendment in amendments:
        for key, value in amendment.changes.items():
            latest[key] = _Change(key, value, key in amendment.defaulted)
    return list(latest.values())


def _as_the_job_saw_it(path: Path, known: KnownRequests, amendments: list[Amendment]) -> Amendment | None:
    """Return the changes in the record that the script kept, which is all there is if clusterq never looked."""
    try:
        with path.open(errors="replace") as file:
            records, written = parse_records(file.read(_MAX_RECORD_BYTES)), path.stat().st_mtime
    except OSError:
        return None
    # Without its last line, it was cut short.
    if len(records) != 1 or "End" not in records[0].fields:
        return None
    # A job may start before clusterq has noted its submit.
    earlier = [item for item in amendments if item.by == "submit" or item.time <= written]
    return Amendment("slurm", differences(known.after(earlier), records[0]), time=written)
