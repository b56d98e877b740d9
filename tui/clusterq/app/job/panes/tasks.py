"""An array's tasks, a mark for each."""

from collections import Counter
from collections.abc import Sequence, Set

from clusterq.app.job.panes.cells import flowed
from clusterq.app.widgets.boxes import FRAME_COLUMNS, Box, lines
from clusterq.app.widgets.spans import Span
from clusterq.app.wording import state_span
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.arrays import task_count

_MAX_LINES = 3
_LONGEST_LABEL = 12


def tasks_box(
    tasks: Sequence[TrackedJob], shown: TrackedJob, alerted_ids: Set[str], keys: str, width: int
) -> Box:
    """Return the tasks around the one that the screen shows, with a count of each state in the border."""
    inside = width - FRAME_COLUMNS
    counts: Counter[Span] = Counter()
    items, position = [], 0
    for index, task in enumerate(tasks):
        words, style = state_span(task.job)
        counts[words, style] += task_count(task.job.id)
        if task.job.id in alerted_ids:
            words, style = "▲", "red"
        if task.job.id == shown.job.id:
            position, style = index, f"{style} bold reverse"
        label = task.job.task if len(task.job.task) <= _LONGEST_LABEL else f"{task.job.task[:8]}…"
        if task.run and task.run.group:
            label = str(task.run.position)
        items.append([(f"{words[0]} {label}", style)])
    rows = flowed(items, inside, 2)
    per_row = (len(rows[0]) + 1) // 2
    first = max(min(position // per_row - 1, len(rows) - _MAX_LINES), 0)
    figure = [(f" {count}{words[1:]} ", style) for (words, style), count in counts.items()]
    return Box("Tasks", lines(rows[first : first + _MAX_LINES], inside), figure, [(keys, "dim")])
