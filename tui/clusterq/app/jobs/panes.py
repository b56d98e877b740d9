"""The panes under the job list: the job's alerts and details, its loss, and the end of its log."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from clusterq.app import wording
from clusterq.app.job.record_facts import job_facts, sweep_facts
from clusterq.app.jobs.cells import JobCells
from clusterq.app.jobs.rows import JobRow
from clusterq.app.jobs.vitals_book import VitalsBook
from clusterq.app.widgets.log_view import LogView
from clusterq.app.widgets.screens import title
from clusterq.app.widgets.text_pane import TextPane
from clusterq.base.text import printable
from clusterq.runs.tracking import TrackedJob
from clusterq.services.vitals import Vitals
from clusterq.views.plot import Curve, Plot

# The pane is short, so these come last, if there is room.
_LESSER_FACTS = ("User", "Folder", "Stderr")
_PLOT_LINES = 8


def _in_full(row: JobRow, book: VitalsBook, now: float) -> str:
    """Return what the last column may have had to cut short, or to leave at one word."""
    if row.tasks:
        alerts = "".join(words for words, _ in JobCells(now, book).alerts(row))
        return wording.dotted(alerts, wording.task_summary(row))
    alerts_of_job = book.of(row.tracked).alerts
    return alerts_of_job[0].summary if alerts_of_job else ""


class JobPanes(Vertical):
    def __init__(self) -> None:
        super().__init__(id="job-panes")
        self.details, self.curve = TextPane(id="details"), TextPane(id="curve")
        self.preview = LogView(id="preview")
        self.preview.can_focus = False
        self._tracked: TrackedJob | None = None
        self._vitals = Vitals()
        self._of_sweep: list[tuple[str, object]] = []

    def compose(self) -> ComposeResult:
        self.details.border_title, self.preview.border_title = "Job", "Log"
        with Horizontal(id="about-job"):
            yield self.details
            yield self.curve
        yield self.preview

    def clear(self) -> None:
        self._tracked = None
        self.details.border_title, self.preview.border_title = "Job", "Log"
        self.preview.border_subtitle = ""
        self.details.show("")
        self.remove_class("-with-curve", "-without-log")
        self.preview.open(None)

    def show(self, row: JobRow, book: VitalsBook, now: float) -> None:
        tracked = book.shown_for(row)
        vitals = book.of(tracked)
        self.preview.border_subtitle = title(_in_full(row, book, now))
        of_sweep = sweep_facts(row, tracked) if row.group and row.tasks else []
        if (tracked, vitals, of_sweep) == (self._tracked, self._vitals, self._of_sweep):
            return
        if tracked != self._tracked:
            self._show_log(tracked)
        self._tracked, self._vitals, self._of_sweep = tracked, vitals, of_sweep
        facts: list[tuple[str, object]] = []
        for alert in vitals.alerts[:2]:
            facts.append(("Alert", Text(printable(alert.summary), "red" if alert.is_severe else "yellow")))
        facts += [fact for fact in of_sweep or job_facts(tracked, now) if fact[1]]
        facts.sort(key=lambda fact: fact[0] in _LESSER_FACTS)
        self.details.border_title = title(f"Sweep {row.group}" if of_sweep else f"Job {tracked.job.id}")
        self.details.show(wording.facts(facts[: _PLOT_LINES + 1], one_line_each=True))
        self.set_class(tracked.job.state == "PENDING" and not tracked.job.restarts, "-without-log")
        has_curve = len(vitals.loss) > 1
        self.set_class(has_curve, "-with-curve")
        if has_curve:
            self.curve.border_title = f"Loss {vitals.loss[-1][1]:.4g}"
            self.curve.show(Plot([Curve(vitals.loss)], _PLOT_LINES, x_label="{:,.0f}".format))

    def _show_log(self, tracked: TrackedJob) -> None:
        log = tracked.log_path()
        self.preview.when_missing = "There is no log." if tracked.job.has_ended else "There is no log yet."
        is_one_of_many = tracked.job.task or (tracked.run and tracked.run.group)
        heading = f"Log of {wording.job_in_words(tracked)}" if is_one_of_many else "Log"
        if tracked.may_share(log):
            heading += ", which other jobs may write to"
        self.preview.border_title = title(heading)
        self.preview.open(log)
