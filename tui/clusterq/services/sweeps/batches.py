"""Dividing a sweep's runs into calls of sbatch, and keeping to its limit on how many run at once.

Runs with the same directives make one array, and Slurm itself limits an array's running tasks. Several arrays
share the limit. Where there are more arrays than the limit, they queue in as many lanes, and each waits for those
before it in its lane. So the limit holds without a process of ours.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from clusterq.plan.draft import Draft
from clusterq.plan.script.directives import directive_lines
from clusterq.slurm import scontrol

# Waiting for only the last one would let a job start early when that one is cancelled.
_AWAITED_IN_A_LANE = 20


class Batch(NamedTuple):
    # Indexes into the runs.
    runs: list[int]
    # How many of them may run at once, if not all.
    throttle: int | None = None
    # Indexes of the batches that have to end first.
    after: tuple[int, ...] = ()


class ArrayLimits(NamedTuple):
    # A task's number has to be lower than this.
    numbers: int
    tasks: int


def read_array_limits() -> ArrayLimits:
    config = scontrol.read_config()
    size = int(config.get("MaxArraySize", 1001))
    tasks = re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    return ArrayLimits(size, min(size, int(tasks[1])) if tasks else size)


def divide(drafts: Sequence[Draft], most_tasks: int, max_running: int | None) -> list[Batch]:
    alike = defaultdict[str, list[int]](list)
    for index, draft in enumerate(drafts):
        alike[_request(draft)].append(index)
    size = max(most_tasks, 1)
    arrays = []
    for indexes in alike.values():
        arrays += [indexes[start : start + size] for start in range(0, len(indexes), size)]
    return within_limit(arrays, max_running)


def _request(draft: Draft) -> str:
    """Return all that sbatch is told, and that an array's tasks so have in common."""
    plan = draft.plan
    return repr((directive_lines(plan), plan.launch, draft.links.dependency, draft.secrets))


def within_limit(arrays: list[list[int]], max_running: int | None) -> list[Batch]:
    if not max_running or max_running >= sum(map(len, arrays)):
        return [Batch(runs) for runs in arrays]
    if len(arrays) <= max_running:
        return _sharing(arrays, max_running)
    lanes: list[list[int]] = [[] for _ in range(max_running)]
    loads = [0] * max_running
    batches = []
    for index, runs in enumerate(arrays):
        shortest = loads.index(min(loads))
        batches.append(Batch(runs, 1, tuple(lanes[shortest][-_AWAITED_IN_A_LANE:])))
        lanes[shortest].append(index)
        loads[shortest] += len(runs)
    return batches


def _sharing(arrays: list[list[int]], max_running: int) -> list[Batch]:
    """Give each array one place, and each further place to the array that has the most runs for one."""
    shares = [1] * len(arrays)
    for _ in range(max_running - len(arrays)):
        busiest = max(range(len(arrays)), key=lambda index: len(arrays[index]) / shares[index])
        shares[busiest] += 1
    return [Batch(runs, share) for runs, share in zip(arrays, shares, strict=True)]
