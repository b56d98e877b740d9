"""The task numbers of job arrays."""

import re
from collections.abc import Iterable

from clusterq.base.units import number_ranges

_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?(?::([1-9]\d{0,8}))?", re.ASCII)


def task_ranges(tasks: str) -> list[range]:
    """Parse the value of `--array=4-9:2,20%5`, or what follows the `_` in a job id."""
    spans = _RANGE.findall(tasks.partition("%")[0])
    return [range(int(low), int(high or low) + 1, int(step or 1)) for low, high, step in spans]


def tasks_of(job_id: str) -> str:
    """Return the tasks that an id names, as --array takes them: 4-9 of 12_[4-9]. A whole job's id names none."""
    return job_id.partition("_")[2].strip("[]")


def id_of_tasks(parent_id: str, tasks: Iterable[int]) -> str:
    """Return an id such as 12_[3,5-7] or, for no tasks, the whole job's."""
    ranges = number_ranges(tasks)
    return f"{parent_id}_[{ranges}]" if ranges else parent_id


def with_throttle_of(array: str, tasks: str) -> str:
    """Return the --array for some of an array's tasks, of which no more run at once than before."""
    if not tasks or tasks.isdecimal() or "%" in tasks:
        return tasks
    _, percent, throttle = array.partition("%")
    return tasks + percent + throttle


def without_throttle(job_id: str) -> str:
    """Turn 12_[4-9%2], as squeue prints it, into the 12_[4-9] that Slurm's commands take."""
    return re.sub(r"%\d+", "", job_id)


def task_numbers(tasks: str) -> set[int]:
    numbers: set[int] = set()
    for span in task_ranges(tasks):
        numbers.update(span)
    return numbers


def array_size(tasks: str) -> int:
    return sum(map(len, task_ranges(tasks)))


def task_count(job_id: str) -> int:
    """Count a record's tasks. Slurm lists those that wait as one record, such as 12_[4-9]."""
    _, _, tasks = job_id.partition("_[")
    if not tasks:
        return 1
    return array_size(tasks) or 1
