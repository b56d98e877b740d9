"""What each column of the job list shows of a job."""

import math
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from clusterq.app import wording
from clusterq.app.jobs.rows import JobRow
from clusterq.app.jobs.vitals_book import VitalsBook
from clusterq.app.widgets.spans import Cell, Span
from clusterq.slurm.arrays import task_count
from clusterq.views.meters import meter, sparkline

if TYPE_CHECKING:
    from clusterq.telemetry.alerts import Alert

# The share of its time limit from which a running job's bar is yellow.
_LATE = 0.9
_LEAST_BAR_CELLS = 3


def _bar_and(fraction: float, style: str, text: list[Span], room: int) -> list[Span]:
    """Put a bar before the text, if there is room for one."""
    if room <= _LEAST_BAR_CELLS:
        return text
    return [*meter(fraction, room - 1, style), (" ", ""), *text]


def _style_of(alert: "Alert") -> str:
    return "bold red" if alert.is_severe else "bold yellow"


@dataclass
class JobCells:
    """Each method takes a row and its column's width. The sets and the vitals are read at each repaint."""

    now: float
    vitals: VitalsBook = field(default_factory=VitalsBook)
    selected: Set[str] = frozenset()
    unfolded: Set[str] = frozenset()

    def label(self, row: JobRow, width: int) -> Cell:
        job = row.tracked.job
        mark = ("  ", "")
        if row.key in self.selected:
            mark = ("✓ ", "bold magenta")
        elif alerts := self.alerts(row):
            mark = ("▲ ", alerts[0][1])
        if row.is_task and row.tracked.run and row.group:
            return [mark, (f" └ {row.tracked.run.position}", "")]
        if row.tasks:
            # Of a sweep's several jobs, the first run's stands for it.
            job = row.tasks[0].tracked.job
            return [mark, (f"{job.parent_id} {'▾' if row.key in self.unfolded else '▸'}", "")]
        return [mark, (f" └ {job.task or 'rest'}" if row.is_task else job.id or "?", "")]

    def name(self, row: JobRow, width: int) -> Cell:
        if row.is_task and row.group:
            return row.params
        tasks = sum(task_count(task.tracked.job.id) for task in row.tasks)
        name = row.group.rpartition("-")[0] or row.tracked.job.name
        return [(name, "dim" if row.is_task else ""), (f" [{tasks}]" if tasks else "", "dim")]

    def state(self, row: JobRow, width: int) -> Cell:
        return [wording.state_span(row.tracked.job)]

    def gpus(self, row: JobRow, width: int) -> Cell:
        in_use = sum(task.tracked.job.gpus for task in row.tasks if task.tracked.job.state == "RUNNING")
        return str(in_use or row.tracked.job.gpus or "")

    def progress(self, row: JobRow, width: int) -> Cell:
        job, vitals, left = row.tracked.job, self.vitals.of(row.tracked), ""
        if row.tasks:
            fraction = self._share_done(row)
        elif not (progress := vitals.progress):
            return ""
        elif vitals.is_phase:
            # A share of one phase would pass for that of the job.
            count = f" {progress.step}/{progress.total}" if progress.total else ""
            return [(progress.unit, "green"), (count if len(progress.unit + count) <= width else "", "")]
        elif progress.fraction is None:
            return [(f"{progress.unit} " if width > 12 else "", "dim"), (str(progress.step), "")]
        else:
            fraction = progress.fraction
            if progress.eta_seconds and job.state == "RUNNING" and not vitals.is_stuck:
                left = wording.brief_duration(progress.eta_seconds)
        text = [(f"{math.floor(100 * fraction):>3}%", "dim" if job.has_ended else "")]
        if width >= 17:
            text.append((f" {left:>6}", "dim"))
        room = width - sum(len(words) for words, _ in text)
        return _bar_and(fraction, "dim" if job.has_ended else "green", text, room)

    def _share_done(self, row: JobRow) -> float:
        """Count a folded row's tasks that have completed, and of those that run the part that they have done."""
        states = row.task_states()
        done: float = states["COMPLETED"]
        for task in row.tasks:
            if task.tracked.job.state == "RUNNING":
                vitals = self.vitals.of(task.tracked)
                if vitals.progress and not vitals.is_phase:
                    done += vitals.progress.fraction or 0
        return done / states.total()

    def loss(self, row: JobRow, width: int) -> Cell:
        points = self.vitals.of(self.vitals.shown_for(row)).loss
        if not points:
            return ""
        last = points[-1][1]
        style = "dim" if row.tracked.job.has_ended else "cyan"
        if not math.isfinite(last):
            style = "red"
        if width < 12:
            return [(sparkline(points, width), style)]
        # Three digits, in at most six characters.
        value = f"{last:.0e}" if abs(last) >= 1000 or 0 < abs(last) < 0.01 else f"{last:#.3g}".rstrip(".")
        return [(sparkline(points, width - 7).ljust(width - 6), style), (f"{value:>6}", "")]

    def gpu_use(self, row: JobRow, width: int) -> Cell:
        percent = self.vitals.of(row.tracked).gpu_percent
        if percent is None:
            return ""
        style = "dim" if row.tracked.job.has_ended else "magenta"
        return _bar_and(percent / 100, style, [(f"{percent:>3.0f}%", "")], width - 4)

    def time(self, row: JobRow, width: int) -> Cell:
        job = row.tracked.job
        elapsed = wording.brief_duration(job.elapsed) if job.elapsed else ""
        if not job.time_limit:
            return f"{elapsed:>6}" if width < 17 else f"{elapsed:>{width - 6}}"
        fraction, style = job.elapsed / job.time_limit, "blue"
        if job.has_ended:
            style = "dim"
        elif fraction >= _LATE:
            style = "yellow"
        if width < 17:
            return [(f"{elapsed:>6}", "yellow" if style == "yellow" else "")]
        text = [
            (f"{elapsed or '-':>6}", "" if elapsed else "dim"),
            (f"/{wording.brief_duration(job.time_limit)}"[:6].ljust(6), "dim"),
        ]
        if not job.elapsed:
            return [(" " * (width - 12), ""), *text]
        return _bar_and(fraction, style, text, width - 12)

    def limit(self, row: JobRow, width: int) -> Cell:
        seconds = row.tracked.job.time_limit
        return [(wording.brief_duration(seconds) if seconds else "", "dim")]

    def submitted(self, row: JobRow, width: int) -> Cell:
        return [(wording.moment(row.tracked.job.submitted, self.now), "dim")]

    def where(self, row: JobRow, width: int) -> Cell:
        job, alerts = row.tracked.job, self.alerts(row)
        place = wording.where_or_why(job, self.now)
        if row.tasks:
            # The most active task speaks for the rest, so if that waits, none runs.
            place = wording.dotted(wording.task_summary(row), place if job.state == "PENDING" else "")
        if not alerts:
            return place
        # A task that failed matters as much as an alert, so a folded row's counts are cut off rather than left out.
        has_room = row.tasks or len(alerts[0][0]) + 8 < width
        return [*alerts, (f" · {place}" if has_room else "", "dim")]

    def alerts(self, row: JobRow) -> list[Span]:
        """Return a job's worst alert, or how many of a folded row's tasks have each kind as their worst."""
        if not row.tasks:
            alerts = self.vitals.of(row.tracked).alerts
            more = f" +{len(alerts) - 1}" if len(alerts) > 1 else ""
            return [(alerts[0].label + more, _style_of(alerts[0]))] if alerts else []
        counts = Counter((alert.kind_label, _style_of(alert)) for _, alert in self.vitals.troubled_in(row))
        spans: list[Span] = []
        for (label, style), count in counts.items():
            spans.append((f"{', ' if spans else ''}{count} {label}", style))
        return spans
