"""The columns of the job list: which there are, and which of them a width has room for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from clusterq.app.jobs.cells import JobCells
from clusterq.app.jobs.feed import QueueSnapshot
from clusterq.app.jobs.rows import JobRow, count_states
from clusterq.app.widgets.spans import Cell
from clusterq.app.widgets.table import GAP, Column
from clusterq.slurm.jobs import ENDED_STATES


class ColumnSpec(NamedTuple):
    title: str
    meaning: str
    cell: Callable[[JobCells, JobRow, int], Cell]
    share: int = 0
    right: bool = False


def _field(name: str) -> Callable[[JobCells, JobRow, int], Cell]:
    return lambda cells, row, width: str(getattr(row.tracked.job, name) or "")


# By the names that app.toml uses, in the usual order. The job's id always comes before them.
COLUMNS = {
    "name": ColumnSpec("NAME", "The name and number of tasks, or a run's parameters", JobCells.name, share=1),
    "user": ColumnSpec("USER", "Whose it is", _field("user")),
    "state": ColumnSpec("STATE", "Slurm's state", JobCells.state),
    "partition": ColumnSpec("PARTITION", "Its partition", _field("partition")),
    "account": ColumnSpec("ACCOUNT", "Its account", _field("account")),
    "qos": ColumnSpec("QOS", "Its QOS", _field("qos")),
    "nodes": ColumnSpec("NODES", "How many nodes", _field("nodes"), right=True),
    "gpus": ColumnSpec("GPUS", "How many GPUs; of a folded row, those in use", JobCells.gpus, right=True),
    "progress": ColumnSpec("PROGRESS", "Steps or tasks done, and the time left", JobCells.progress),
    "loss": ColumnSpec("LOSS", "The loss over the whole run, and its last value", JobCells.loss),
    "gpu_use": ColumnSpec("GPU USE", "The mean use of its GPUs", JobCells.gpu_use),
    "time": ColumnSpec("TIME", "The time that it has run, against its limit", JobCells.time),
    "limit": ColumnSpec("LIMIT", "Its time limit", JobCells.limit, right=True),
    "submitted": ColumnSpec("SUBMITTED", "When it was submitted", JobCells.submitted, right=True),
    "where": ColumnSpec("WHERE OR WHY", "Alerts, and its nodes or why it waits", JobCells.where, share=2),
}
_SHORT_TITLES = {"progress": "DONE", "gpu_use": "USE"}
_SHARE_FOR_PARAMS = 0.4
_ONLY_IF_CHOSEN = ("account", "qos", "limit")
# Room is given out in this order. A column's first step adds it, and a later one widens it.
_STEPS = (
    ("name", 11), ("state", 10), ("where", 14), ("user", 8), ("time", 6), ("progress", 4), ("loss", 5),
    ("gpu_use", 4), ("gpus", 4), ("state", 11), ("progress", 10), ("where", 17), ("loss", 13), ("time", 18),
    ("partition", 9), ("name", 14), ("where", 22), ("progress", 19), ("gpu_use", 10), ("loss", 17),
    ("state", 15), ("nodes", 5), ("submitted", 12), ("account", 10), ("qos", 8), ("limit", 6),
)  # fmt: skip


def usual_columns(*, everyone: bool) -> list[str]:
    return [name for name in COLUMNS if name not in _ONLY_IF_CHOSEN and (everyone or name != "user")]


def column_widths(
    queue: QueueSnapshot, chosen: Sequence[str] | None, width: int, params_width: int = 0
) -> dict[str, int]:
    """Return the columns that fit, in their order. Chosen ones are all added before any is widened.

    The parameters of an unfolded sweep's runs stand in the name's column, which then may take a good part.
    """
    wanted = usual_columns(everyone=queue.everyone) if chosen is None else list(chosen)
    if queue.everyone and "user" not in wanted:
        wanted.insert(1, "user")
    steps = [step for step in _STEPS if step[0] in wanted]
    if chosen is not None:
        narrowest = dict(reversed(steps))
        steps.sort(key=lambda step: step[1] > narrowest[step[0]])
    least_name = min(params_width, int(width * _SHARE_FOR_PARAMS))
    steps = [(name, max(cells, least_name) if name == "name" else cells) for name, cells in steps]
    widths: dict[str, int] = {}
    room = width - _label_width(queue) - GAP
    for name, cells in steps:
        cost = cells - widths.get(name, -GAP)
        if cost <= room:
            widths[name], room = cells, room - cost
    return {name: widths[name] for name in wanted if name in widths}


def _label_width(queue: QueueSnapshot) -> int:
    """Return room for a mark, the newest id, and an array's sign."""
    newest = queue.rows[0].tracked.job.parent_id if queue.rows else ""
    return max(len(newest) + 4, 8)


def job_columns(queue: QueueSnapshot, widths: dict[str, int], cells: JobCells) -> list[Column[JobRow]]:
    label_width = _label_width(queue)
    columns = [Column("  JOB", partial(cells.label, width=label_width), label_width)]
    for name, width in widths.items():
        spec = COLUMNS[name]
        title = spec.title if len(spec.title) <= width else _SHORT_TITLES[name]
        if name == "time":
            title = title.rjust(max(width - 6, 6))
        columns.append(Column(title, partial(_cell, spec, cells, width), width, spec.share, spec.right))
    return columns


def _cell(spec: ColumnSpec, cells: JobCells, width: int, row: JobRow) -> Cell:
    return spec.cell(cells, row, width)


def list_title(queue: QueueSnapshot) -> str:
    states = count_states(queue.rows)
    running, pending = states.pop("RUNNING", 0), states.pop("PENDING", 0)
    whose = "Everyone's jobs" if queue.everyone else "My jobs"
    counts = f"{running:,} running, {pending:,} pending"
    ended = sum(states.pop(state, 0) for state in ENDED_STATES)
    for count, word in ((states.total(), "other"), (ended, "ended")):
        counts += f", {count:,} {word}" if count else ""
    return f"{whose}: {counts}"
