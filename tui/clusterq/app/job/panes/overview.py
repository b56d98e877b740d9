"""Which boxes the dashboard shows for a job, and how it shares the room among them.

Words come first and take the lines that they need. The cells may take a part of what is left. The curves and the
log share the rest, and a short log leaves its share to the curves.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace

from rich.console import Group
from rich.text import Text

from clusterq.app.job.fix_words import in_app_words
from clusterq.app.job.live import Reading
from clusterq.app.job.panes import timeline
from clusterq.app.job.panes.curves import main_curves
from clusterq.app.job.panes.phases import phases_view
from clusterq.app.job.panes.tasks import tasks_box
from clusterq.app.job.panes.use_cells import cells_row
from clusterq.app.job.panes.use_curves import count_use_curves, use_rows
from clusterq.app.job.tabs import has_plan
from clusterq.app.widgets.boxes import FRAME_COLUMNS, FRAME_LINES, Box, Row, fitted_row, height_of, lines
from clusterq.app.widgets.table import WIDE
from clusterq.app.wording import brief_duration, dotted, facts
from clusterq.runs.tracking import TrackedJob
from clusterq.views.alerts import alerts_view

SHORTEST_LOG = 3
_LOG_SHARE = 0.3
_CELLS_SHARE = 0.55
_SHORTEST_CURVES, _TWO_ROWS_OF_CURVES = 6, 18
# Below this height the words are kept brief.
_ROOMY = 28


@dataclass(frozen=True)
class Overview:
    tracked: TrackedJob
    tasks: Sequence[TrackedJob]
    # The ids of the tasks that have an alert.
    alerted_ids: Set[str]
    reading: Reading
    now: float
    # The time used, in seconds.
    used: float
    can_sample: bool
    key_for: Callable[[str], str]
    width: int
    height: int

    def rows(self) -> list[Row]:
        job = self.tracked.job
        rows = []
        if len(self.tasks) > 1:
            keys = (
                f"{self.key_for('dashboard.previous_task')} and {self.key_for('dashboard.next_task')} choose"
            )
            rows.append(self._fitted(tasks_box(self.tasks, self.tracked, self.alerted_ids, keys, self.width)))
        cells: list[Row] = []
        if job.state == "PENDING":
            rows += self._waiting()
            rows += self._standing(self._room(rows))
            if not self.reading.log_lines:
                return rows + self._request(self.height - height_of(rows))
        else:
            rows.append(self._fitted(self._progress()))
            rows += self._verdicts(self._room(rows))
            cells = self._cells(self._room(rows))
        metrics, use = self._curves(self.height - height_of(rows + cells))
        if not metrics and any(alert.kind.startswith("loss-") for alert in self.reading.alerts):
            # Where there is room for only one, the curve tells more of a bad loss than the cells do.
            metrics, use = self._curves(self.height - height_of(rows))
            cells = [] if metrics else cells
        return rows + metrics + cells + use

    def _room(self, rows: list[Row]) -> int:
        return self.height - height_of(rows) - SHORTEST_LOG

    def _fitted(self, box: Box) -> Row:
        return fitted_row([box], self.width, self.height // 2)

    def _waiting(self) -> list[Row]:
        job, found = self.tracked.job, self.reading.diagnosis
        rows = [self._fitted(timeline.waiting_box(job, self.now, found.start if found else None, self.width))]
        if found:
            from clusterq.views.diagnosis import diagnosis_view

            # The bar above has the start, and the headline has Slurm's own word.
            view = diagnosis_view(replace(found, evidence=(), start=None))
            offer = "looks for a way to start sooner"
            if found.will_start and job.reason == "Dependency":
                view, offer = Text(found.summary), "names that job"
            elif found.will_start:
                view = Group(Text(found.summary), *map(Text, found.notes), Text(found.fix, "dim"))
            note = [(f"{self.key_for('job.why')} {offer}", "dim")]
            rows.append(self._fitted(Box("Why it waits", view, note=note, colour="yellow")))
        return rows

    def _standing(self, room: int) -> list[Row]:
        """Return the job's priority, beside or above the share and the limits."""
        report, job = self.reading.queue, self.tracked.job
        if not report or not report.places or room <= FRAME_LINES:
            return []
        # These decide nothing while the job is not in line, and a short screen has better use for the room.
        if self.height < _ROOMY and (job.is_held or job.reason.startswith("Dependency")):
            return []
        from clusterq.views.usage import limits_view, priority_view, shares_view

        priority = Box(
            "Priority",
            priority_view(report),
            note=[(f"{self.key_for('job.change')} edits it in place", "dim")],
        )
        note = [(f"{self.key_for('app.usage')} shows all usage", "dim")]
        limits = Box("Fair share and limits", Group(shares_view(report), limits_view(report)), note=note)
        if self.width >= WIDE:
            return [fitted_row([priority._replace(width=self.width * 2 // 5), limits], self.width, room)]
        rows = [fitted_row([priority], self.width, room)]
        if (left := room - height_of(rows)) > FRAME_LINES + 1:
            rows.append(fitted_row([limits], self.width, left))
        return rows

    def _request(self, room: int) -> list[Row]:
        from clusterq.app.job.panes import request

        plan = request.plan_of(self.tracked)
        if room <= FRAME_LINES:
            return []
        boxes = [Box("Request", facts(request.request_facts(self.tracked, plan), one_line_each=True))]
        runs = request.command_facts(self.tracked, plan) + request.environment_facts(plan)
        if any(value for _, value in runs):
            boxes.append(Box("Command and environment", facts(runs, one_line_each=True)))
        rows = [fitted_row(boxes, self.width, room)]
        script = request.script_start(self.tracked, room)
        left = room - height_of(rows)
        rows += self._others(left // 2 if script else left, fills=not script)
        left = room - height_of(rows)
        if left > FRAME_LINES and script:
            rows.append(fitted_row([Box("Script", script)], self.width, left))
        return rows

    def _others(self, room: int, *, fills: bool) -> list[Row]:
        """Return the jobs in line in the partition, beside the running ones that have to end first."""
        report, row_count = self.reading.queue, room - FRAME_LINES - 1
        if not report or not report.places or row_count < 2:
            return []
        from clusterq.views.usage import ending_view, line_view

        place = report.places[0]
        note = [("others' jobs are hidden" if place.is_partial else "", "dim")]
        boxes = [Box(f"In line in {place.partition}", line_view(place, row_count), note=note)]
        if self.width >= WIDE:
            boxes.append(Box("Running, by time left", ending_view(report, self.now, row_count), note=note))
        return [Row(boxes, room) if fills else fitted_row(boxes, self.width, room)]

    def _progress(self) -> Box:
        job, reading = self.tracked.job, self.reading
        if not reading.ranks:
            is_stuck = any(alert.kind == "rank-stuck" for alert in reading.alerts)
            return timeline.timeline_box(
                job, reading.metrics, self.used, self.now, self.width, is_stuck=is_stuck
            )
        inside = self.width - FRAME_COLUMNS
        rank_lines = 8 if self.height >= _ROOMY else 3
        phases = phases_view(reading.ranks, self.now, inside, rank_lines, running=not job.has_ended)
        return Box(
            "Phases and ranks", Group(phases, lines([timeline.time_line(job, self.used, inside)], inside))
        )

    def _verdicts(self, room: int) -> list[Row]:
        """Return the cause of a failure, the alerts and the efficiency, as far as there are any."""
        boxes = [box for box in (self._cause() or self._alerts(), self._efficiency()) if box]
        if self.width >= WIDE and boxes:
            return [fitted_row(boxes, self.width, room // 2)]
        rows: list[Row] = []
        for box in boxes:
            row = fitted_row([box], self.width, room)
            if not rows or height_of([*rows, row]) <= room:
                rows.append(row)
        return rows

    def _cause(self) -> Box | None:
        found = self.reading.diagnosis
        if not found or not found.kind:
            return None
        from clusterq.views.diagnosis import diagnosis_view

        # The log is right below, and the Why tab has every line of evidence.
        deciding = [replace(line, path=None) for line in found.evidence[:1]]
        fix = in_app_words(found.fix, self.key_for("tab.stacks"))
        view = diagnosis_view(replace(found, evidence=tuple(deciding), notes=(), fix=fix))
        note = [(f"{self.key_for('job.why')} has the evidence and the remedy", "dim")]
        return Box("Why it ended", view, note=note, colour="red")

    def _alerts(self) -> Box | None:
        alerts = self.reading.alerts
        if not alerts:
            return None
        stacks_key, with_fix = self.key_for("tab.stacks"), self.height >= _ROOMY
        reworded = [replace(alert, fix=in_app_words(alert.fix, stacks_key)) for alert in alerts]
        view = alerts_view(reworded, with_fix=with_fix)
        hint = ""
        if any(alert.kind in ("rank-stuck", "straggler") for alert in alerts):
            hint = f"{stacks_key} shows the stacks"
        elif alerts[0].remedy_name:
            hint = f"{self.key_for('job.why')} has the remedy"
        colour = "red" if any(alert.is_severe for alert in alerts) else "yellow"
        return Box("Alerts", view, note=[(hint, "dim")], colour=colour)

    def _efficiency(self) -> Box | None:
        efficiency = self.reading.efficiency
        if not efficiency:
            return None
        from clusterq.views.resources import efficiency_view

        view = efficiency_view(efficiency, self.reading.advice)
        note = []
        if self.reading.advice and has_plan(self.tracked):
            note = [(self.key_for("dashboard.adopt"), "bold blue"), (" asks for that next time", "")]
        return Box("Efficiency", view, note=note)

    def _cells(self, room: int) -> list[Row]:
        job, reading = self.tracked.job, self.reading
        if job.has_ended or room < SHORTEST_LOG or reading.log_lines is None:
            return []
        resources, note = reading.resources or reading.sampled, ""
        if not resources:
            return [self._fitted(Box("Resources", Text(self._why_no_samples(), "dim", no_wrap=True)))]
        if not reading.resources:
            age = brief_duration(self.now - (resources.time or self.now))
            again = (
                "sampling…" if reading.is_sampling else f"{self.key_for('dashboard.sample')} samples again"
            )
            note = dotted(f"sampled {age} ago", again)
        elif len(resources.nodes) < job.nodes:
            note = f"no sample from {job.nodes - len(resources.nodes)} of {job.nodes} nodes"
        return [cells_row(resources, reading.alerts, note, self.width, int(room * _CELLS_SHARE))]

    def _why_no_samples(self) -> str:
        if self.reading.is_sampling:
            return "Sampling through a step beside the job's own…"
        if self.tracked.job.state != "RUNNING":
            return "There is no sample while the job does not run."
        if not self.can_sample:
            return "Only the job's owner can sample it."
        run = self.tracked.run
        is_starting = run and run.workload != "script" and self.used < 30
        state = "The first samples are on their way" if is_starting else "No agent samples this job"
        return f"{state}; {self.key_for('dashboard.sample')} samples it now."

    def _curves(self, room: int) -> tuple[list[Row], list[Row]]:
        """Return the rows of metrics and those of use, for the room that they share with the log."""
        reading = self.reading
        log_height = min(
            max(int(room * _LOG_SHARE), SHORTEST_LOG + 1), (reading.log_lines or 1) + FRAME_LINES
        )
        room -= min(log_height, max(room - _SHORTEST_CURVES, SHORTEST_LOG))
        if room < _SHORTEST_CURVES:
            return [], []
        has_two_rows = room >= _TWO_ROWS_OF_CURVES and count_use_curves(reading.history)
        use_height = room * 2 // 5 if has_two_rows else 0
        metrics = main_curves(reading.metrics, 2, room - use_height)
        if not metrics:
            return [], use_rows(reading.history, reading.resources, self.width, room, most_rows=2)
        use = (
            use_rows(reading.history, reading.resources, self.width, use_height, most_rows=1)
            if use_height
            else []
        )
        return [Row(metrics, room - use_height)], use
