"""How jobs, times and problems read on screen. Rich is imported late, for the sake of the first paint."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from clusterq.app.jobs.rows import JobRow
from clusterq.app.widgets.spans import Span
from clusterq.base.errors import ClusterqError
from clusterq.base.text import params_in_words, printable
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.cluster import Node
from clusterq.slurm.jobs import Job

if TYPE_CHECKING:
    from rich.console import RenderableType

_STATE_MARKS = {
    "RUNNING": ("●", "green"),
    "PENDING": ("○", "yellow"),
    "COMPLETED": ("✓", "blue"),
    "CANCELLED": ("-", "dim"),
    "UNKNOWN": ("?", "dim"),
}
_SEVERITY_MARKS = {"error": ("✗", "bold red"), "warning": ("!", "bold yellow"), "note": ("·", "bold blue")}
# Slurm puts a start a year ahead when a job in the way has no time limit.
_NO_ESTIMATE_BEYOND = 360 * 86400


def dotted(*parts: str) -> str:
    """Join the parts that are not empty, with dots between."""
    return " · ".join(part for part in parts if part)


def state_span(job: Job) -> Span:
    if job.state in _STATE_MARKS:
        mark, style = _STATE_MARKS[job.state]
    elif job.has_ended:
        mark, style = "✗", "red"
    else:
        mark, style = "◐", "yellow"
    return f"{mark} {job.state.lower().replace('_', ' ')}", style


def brief_duration(seconds: float) -> str:
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h" if hour else f"{days}d"
    if hours:
        return f"{hours}h{minute:02}m" if minute else f"{hours}h"
    return f"{minutes}m" if minutes else f"{second}s"


def moment(seconds: float | None, now: float) -> str:
    if not seconds:
        return ""
    today = time.localtime(seconds)[:3] == time.localtime(now)[:3]
    return time.strftime("%H:%M" if today else "%b %d %H:%M", time.localtime(seconds))


def where_or_why(job: Job, now: float) -> str:
    if job.state == "PENDING":
        wait = (job.started or 0) - now
        has_estimate = 0 < wait < _NO_ESTIMATE_BEYOND and "held" not in job.reason.lower()
        start = f"in ~{brief_duration(wait)}" if has_estimate else ""
        return dotted(start, job.reason)
    status = ""
    if job.state == "FAILED" and job.exit_signal:
        status = f"signal {job.exit_signal}"
    elif job.state == "FAILED" and job.exit_status:
        status = f"exit {job.exit_status}"
    return dotted(status, job.nodelist or job.present_reason)


def task_summary(row: JobRow) -> str:
    """Count an array's tasks by state, from the failures to the completed ones, since a column may cut the end off."""
    counts = row.task_states()
    states = sorted(counts, key=lambda state: (state == "COMPLETED", state in _STATE_MARKS))
    return ", ".join(f"{counts[state]} {state.lower().replace('_', ' ')}" for state in states)


def job_in_words(tracked: TrackedJob) -> str:
    """Return its id and name. A sweep's runs share the name, so theirs comes with the parameters."""
    params = params_in_words(tracked.run.params) if tracked.run else ""
    return f"{tracked.job.id} ({f'{tracked.job.name} {params}'.strip()})"


def ending(row: JobRow) -> str:
    job = row.tracked.job
    if row.group:
        return f"Sweep {row.group} ended: {task_summary(row)}."
    if row.tasks:
        return f"Array {job.parent_id} ({job.name}) ended: {task_summary(row)}."
    how = "left the queue" if job.state == "UNKNOWN" else f"ended as {job.state}"
    return f"Job {job.id} ({job.name}) {how}."


def facts(pairs: Iterable[tuple[str, object]], *, one_line_each: bool = False) -> "RenderableType":
    """Lay out labels beside their values. Those without a value are left out."""
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="ellipsis" if one_line_each else "fold", no_wrap=one_line_each, ratio=1)
    grid.expand = True
    for label, value in pairs:
        if value:
            grid.add_row(Text(label), value if isinstance(value, Text) else Text(printable(str(value))))
    return grid


def node_state(node: Node) -> str:
    return "+".join(node.state).lower()


def node_reason(reason: str) -> str:
    """Return the reason with a readable date. Slurm ends it with who gave it and when, in seconds since the epoch."""

    def as_date(seconds: re.Match[str]) -> str:
        return time.strftime(", %b %d %H:%M]", time.localtime(int(seconds[1])))

    return re.sub(r"@(\d{9,11})]$", as_date, reason)


def problems(items: Iterable[tuple[str, str, str]]) -> "RenderableType":
    """Lay out problems, each of which is a severity, a cause and a fix."""
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for severity, cause, fix in items:
        text = Text.assemble(printable(cause), (f" {printable(fix)}".rstrip(), "dim"))
        grid.add_row(Text(*_SEVERITY_MARKS[severity]), text)
    return grid


def error_view(error: ClusterqError) -> "RenderableType":
    return problems([("error", error.cause, error.fix)])


def missing_log_note(path: Path, *, has_ended: bool) -> str:
    return f"There is no log at {path}" if has_ended else f"Waiting for {path}"
