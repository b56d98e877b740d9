"""The records of Slurm's that an edit concerns, put together where one update serves them all."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from clusterq.base.units import number_ranges
from clusterq.plan.flag_words import flag_words
from clusterq.runs.amendments import Changes
from clusterq.runs.changes_in_slurm import record_changes
from clusterq.runs.lookup import id_meant
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.arrays import task_numbers, without_throttle
from clusterq.slurm.jobs import JOB_ID
from clusterq.slurm.requests import JobRecord, read_records


@dataclass
class Target:
    """A job, or tasks of one array that ask for the same."""

    record: JobRecord
    parts: list[TrackedJob] = field(default_factory=list)
    tasks: set[int] = field(default_factory=set)
    is_whole_array: bool = False
    is_one_record: bool = True

    @property
    def tracked(self) -> TrackedJob:
        return self.parts[0]

    @property
    def runs(self) -> list[Run]:
        return _runs_of(self.parts)

    @property
    def job_id(self) -> str:
        """Return the id for Slurm's commands. Naming tasks makes the controller keep a record for each."""
        parent_id = self.tracked.job.parent_id
        if not self.tasks:
            return self.tracked.job.id
        if self.is_whole_array:
            return parent_id
        tasks = number_ranges(self.tasks)
        return f"{parent_id}_{tasks}" if tasks.isdecimal() else f"{parent_id}_[{tasks}]"

    def ids_to_update(self, keys: Collection[str]) -> list[str]:
        """scontrol changes the nodes of one record at a time, and anything else of many."""
        resizes = not {"nodes", "nodelist"}.isdisjoint(keys)
        if resizes and self.tasks and not (self.is_whole_array and self.is_one_record):
            return [f"{self.tracked.job.parent_id}_{task}" for task in sorted(self.tasks)]
        return [self.job_id]

    def own(self, records: list[JobRecord]) -> list[JobRecord]:
        if self.tasks:
            return [record for record in records if self.tasks & task_numbers(record.tasks)]
        return [record for record in records if record.raw_id == self.record.raw_id]

    def how_to_replace(self, asked: Changes) -> str:
        """Return the fix for a change that cannot be made in place."""
        line = shlex.join(["clusterq", "resubmit", self.job_id, "--replace", *flag_words(asked)])
        return f"Put a new job in its place, at the end of the queue: {line}"


def _runs_of(parts: Sequence[TrackedJob]) -> list[Run]:
    return list({part.run.folder: part.run for part in parts if part.run}.values())


def named_id(reference: str, parts: Sequence[TrackedJob]) -> str:
    """Return what the user named: a sweep, a job, or tasks of an array."""
    run = parts[0].run
    if run and run.group and len(parts) > 1 and not JOB_ID.fullmatch(reference):
        return run.group
    return id_meant(reference, parts[0])


def name_of(parts: Sequence[TrackedJob]) -> str:
    """Return what to call jobs that were chosen from a list."""
    if len(parts) == 1:
        return without_throttle(parts[0].job.id)
    wholes = [part.run.group if part.run and part.run.group else part.job.parent_id for part in parts]
    return ",".join(dict.fromkeys(wholes))


def with_noun(job_id: str, parts: Sequence[TrackedJob]) -> str:
    """Return the id after the word `job` or `sweep`."""
    is_sweep = any(part.run and part.run.group == job_id for part in parts)
    return f"sweep {job_id}" if is_sweep else f"job {job_id}"


def find_targets(parts: Sequence[TrackedJob]) -> list[Target]:
    """Ask the controller about those of the parts that wait or run, once for each job or array."""
    by_parent = defaultdict[str, list[TrackedJob]](list)
    for part in parts:
        if part.source == "squeue" and not part.job.has_ended:
            by_parent[part.job.parent_id].append(part)
    targets = []
    for parent_id, own_parts in by_parent.items():
        records = read_records(parent_id)
        # What scontrol changed is noted first, or it would pass for a part of this edit.
        for run in _runs_of(own_parts):
            record_changes(run, records)
        targets += _targets_in(records, own_parts)
    return targets


def _targets_in(records: list[JobRecord], parts: list[TrackedJob]) -> list[Target]:
    part_of_task = {task: part for part in parts for task in task_numbers(part.job.task)}
    alike: dict[object, Target] = {}
    all_tasks: set[int] = set()
    for record in records:
        its_tasks = task_numbers(record.tasks)
        all_tasks |= its_tasks
        if tasks := its_tasks & part_of_task.keys():
            target = alike.setdefault((record.state, *record.request.items()), Target(record))
            target.tasks |= tasks
            target.parts += [part_of_task[task] for task in sorted(tasks)]
        elif own := [part for part in parts if not its_tasks and part.job.raw_id == record.raw_id]:
            alike[record.raw_id] = Target(record, own)
    for target in alike.values():
        target.is_whole_array = target.tasks == all_tasks
        target.is_one_record = len(records) == 1
    return list(alike.values())
