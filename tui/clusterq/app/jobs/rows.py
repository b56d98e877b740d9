"""Jobs as rows of a list: arrays and sweeps folded, filtered and sorted, quickly enough for every key press."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.base.text import params_in_words
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.arrays import task_count
from clusterq.slurm.jobs import ENDED_STATES, Job

_STATE_ORDER = {"PENDING": 1} | dict.fromkeys(ENDED_STATES, 2)
# As squeue abbreviates them.
_STATE_CODES = {
    "r": "running", "pd": "pending", "cg": "completing", "cd": "completed", "f": "failed", "ca": "cancelled",
    "to": "timeout", "oom": "out_of_memory", "nf": "node_fail", "pr": "preempted",
}  # fmt: skip

_PARAMETER = re.compile(r"[\w.-]+=.+")

SORT_KEYS: dict[str, Callable[[Job], Any]] = {
    "state": lambda job: _STATE_ORDER.get(job.state, 0),
    "newest": lambda job: 0,
    "name": lambda job: job.name.lower(),
    "user": lambda job: job.user,
    "partition": lambda job: job.partition,
    "GPUs": lambda job: -job.gpus,
    "time": lambda job: -job.elapsed,
}
FILTER_FIELDS = {
    "id": "id",
    "name": "name",
    "user": "user",
    "state": "state",
    "partition": "partition",
    "account": "account",
    "qos": "qos",
    "node": "nodelist",
    "reason": "reason",
}


class JobRow(NamedTuple):
    """A job, or an array or a sweep, for which its most active task speaks."""

    key: str  # The same from one refresh to the next.
    tracked: TrackedJob
    words: str = ""  # What a filter's plain word is looked for in, in lower case.
    tasks: tuple["JobRow", ...] = ()
    is_task: bool = False

    @property
    def jobs(self) -> list[TrackedJob]:
        return [task.tracked for task in self.tasks] or [self.tracked]

    @property
    def group(self) -> str:
        """The id of the sweep that it is, or is a run of."""
        return self.tracked.run.group if self.tracked.run else ""

    @property
    def params(self) -> str:
        return params_in_words(self.tracked.run.params) if self.tracked.run else ""

    def task_states(self) -> Counter[str]:
        states: Counter[str] = Counter()
        for task in self.tasks:
            states[task.tracked.job.state] += task_count(task.tracked.job.id)
        return states


def rows_of(jobs: Iterable[TrackedJob]) -> list[JobRow]:
    """Return a row for each job and each array, newest first. Every other order falls back to that one."""
    rows: dict[str, JobRow] = {}
    arrays, sweeps = defaultdict(list), defaultdict(list)
    for tracked in jobs:
        job = tracked.job
        words = f"{job.id} {job.name} {job.user} {job.state} {job.partition} {job.nodelist} {job.reason}"
        prefix = _key_prefix(tracked)
        if tracked.run and tracked.run.group:
            words += f" {tracked.run.group} {params_in_words(tracked.run.params)}"
            sweeps[tracked.run.group].append((tracked.run, JobRow("", tracked, words.lower(), is_task=True)))
        elif "_" in job.id:
            key = prefix + job.id.partition("[")[0]
            arrays[prefix + job.parent_id].append(JobRow(key, tracked, words.lower(), is_task=True))
        else:
            rows[prefix + job.id] = JobRow(prefix + job.id, tracked, words.lower())
    for parent_id, tasks in arrays.items():
        # Slurm lists the tasks that were cancelled while they waited under the array's own id.
        if parent_id in rows and rows[parent_id].tracked.run == tasks[0].tracked.run:
            tasks.append(rows.pop(parent_id)._replace(key=f"{parent_id}_rest", is_task=True))
        tasks.sort(key=_task_order)
        rows[f"{parent_id}_*"] = _array(f"{parent_id}_*", tasks)
    for group, attempts in sweeps.items():
        rows[f"{group}_*"] = _array(f"{group}_*", _runs_of_sweep(attempts))
    return sorted(rows.values(), key=_age, reverse=True)


def _runs_of_sweep(attempts: list[tuple[Run, JobRow]]) -> list[JobRow]:
    """Return a row for the latest attempt of each run, and for any earlier one that is still in the queue."""
    rows: dict[str, JobRow] = {}
    for run, row in sorted(attempts, key=lambda attempt: (attempt[0].position, -attempt[0].created)):
        key = f"{run.group}_{run.position}"
        if key in rows and row.tracked.job.has_ended:
            continue
        if key in rows:
            key += f":{row.tracked.job.id}"
        rows[key] = row._replace(key=key)
    return list(rows.values())


def foremost(jobs: Sequence[Job], count: int) -> list[Job]:
    """Return the jobs of the first rows in the order by state, far sooner than all rows could be made."""
    first = heapq.nlargest(
        count,
        reversed(jobs),
        key=lambda job: (-_STATE_ORDER.get(job.state, 0), job.submitted or 0, len(job.id), job.id),
    )
    arrays = tuple({f"{job.parent_id}_" for job in first if job.task})
    tasks = [job for job in jobs if job.id.startswith(arrays)] if arrays else []
    return [job for job in first if not job.task] + tasks


def row_key(tracked: TrackedJob) -> str:
    """Return the key of this job's row. For a task, that is its array's or its sweep's without the `_*`."""
    if tracked.run and tracked.run.group:
        return tracked.run.group
    return _key_prefix(tracked) + tracked.job.id.partition("_")[0]


def _key_prefix(tracked: TrackedJob) -> str:
    """Return what sets an old run's row apart, since it may have the id of a newer job, or none."""
    return f"{tracked.run.folder}:" if tracked.run and (tracked.id_is_taken or not tracked.job.id) else ""


def _task_order(task: JobRow) -> tuple[bool, int, str]:
    """Put single tasks in the order of their numbers, and after them the range that still waits."""
    is_range = not task.tracked.job.task.isdecimal()
    return is_range, len(task.key), task.key


def _age(row: JobRow) -> tuple[int, int, str]:
    job_id = row.tracked.job.parent_id if row.group else row.key.removesuffix("_*")
    return row.tracked.job.submitted or 0, len(job_id), job_id


def _array(key: str, tasks: Sequence[JobRow]) -> JobRow:
    def urgency(task: JobRow) -> tuple[int, bool]:
        return _STATE_ORDER.get(task.tracked.job.state, 0), task.tracked.job.state == "COMPLETED"

    return JobRow(key, min(tasks, key=urgency).tracked, tasks=tuple(tasks))


def in_order(rows: list[JobRow], sort: str, *, reverse: bool = False) -> list[JobRow]:
    key = SORT_KEYS[sort]
    ordered = sorted(rows, key=lambda row: key(row.tracked.job))
    return ordered[::-1] if reverse else ordered


def filtered(rows: list[JobRow], query: str, unfolded: Set[str] = frozenset()) -> list[JobRow]:
    """Every word of the query must match: `word`, `field:word`, or either after `!` for the opposite."""
    for term in query.lower().split():
        rows = _matching(rows, _test_for(term))
    if not unfolded:
        return rows
    shown = []
    for row in rows:
        shown.append(row)
        if row.key in unfolded:
            shown += row.tasks
    return shown


def count_states(rows: list[JobRow]) -> Counter[str]:
    states = Counter(row.tracked.job.state for row in rows if not row.tasks)
    return sum((row.task_states() for row in rows if row.tasks), states)


def _matching(rows: list[JobRow], test: Callable[[JobRow], bool]) -> list[JobRow]:
    kept = []
    for row in rows:
        if not row.tasks:
            if test(row):
                kept.append(row)
        elif tasks := list(filter(test, row.tasks)):
            kept.append(row if len(tasks) == len(row.tasks) else _array(row.key, tasks))
    return kept


def _test_for(term: str) -> Callable[[JobRow], bool]:
    negated, term = term.startswith("!"), term.removeprefix("!")
    name, colon, value = term.partition(":")
    if _PARAMETER.fullmatch(term):
        # Or seed=1 would match seed=10 too.
        return lambda row: ((f" {term} " in f"{row.words} ") if row.group else term in row.words) != negated
    if not (colon and name.isalpha()):
        return lambda row: not term or (term in row.words) != negated
    if name not in FILTER_FIELDS:
        raise BadInput(
            f"Jobs have no field {name}.",
            f"{did_you_mean(name, FILTER_FIELDS)}There are {', '.join(FILTER_FIELDS)}.",
        )
    if name == "state":
        value = ",".join(_STATE_CODES.get(part, part) for part in value.split(","))
    index = Job._fields.index(FILTER_FIELDS[name])
    alternatives = [re.escape(part) for part in value.split(",") if part]
    search = re.compile("|".join(alternatives), re.IGNORECASE).search

    def test(row: JobRow) -> bool:
        # A field whose value is still being typed hides nothing.
        if not value:
            return True
        is_match = search(str(row.tracked.job[index])) is not None
        return is_match != negated

    return test
