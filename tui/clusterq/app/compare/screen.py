"""The Compare screen: a table of runs, and their curves below it."""

import io
import os
from functools import partial
from pathlib import Path

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical

from clusterq.app import wording
from clusterq.app.background import in_thread
from clusterq.app.base_app import BaseApp
from clusterq.app.compare.boxes import Scene, lay_out
from clusterq.app.compare.diff import DiffScreen
from clusterq.app.compare.live import LiveComparison
from clusterq.app.compare.table import RunTable
from clusterq.app.keys import bindings
from clusterq.app.widgets.board import Board
from clusterq.app.widgets.choice import Choice
from clusterq.app.widgets.dialogs import Notice
from clusterq.app.widgets.picker import Picker
from clusterq.app.widgets.screens import MainScreen, title
from clusterq.base.errors import BadInput
from clusterq.base.files import write_atomically
from clusterq.base.text import printable
from clusterq.base.units import counted
from clusterq.runs.tracking import TrackedJob
from clusterq.services.compare.code import code_change
from clusterq.services.compare.columns import in_order, matching
from clusterq.services.compare.comparison import ComparedRun, Comparison
from clusterq.services.compare.export import as_csv
from clusterq.services.compare.members import one_by_one
from clusterq.services.compare.results import SIZE
from clusterq.telemetry.goals import Goal
from clusterq.views.compare.cells import cell, heading
from clusterq.views.compare.plots import CURVES_UNASKED, LETTERS, PlotOptions
from clusterq.views.plot import SMOOTHINGS

_READ_SECONDS = 5
_VIEWS = ("-both", "-plot-only", "-table-only")
_MOST_PINNED = 12
_MOST_ZOOM = 6


async def open_comparison(app: BaseApp, jobs: list[TrackedJob]) -> None:
    """Open the screen on these jobs. One run of a sweep or an array stands for all of them."""
    if len(jobs) == 1 and app.queue.value:
        jobs = app.queue.value.tasks_beside(jobs[0]) or jobs
    if len(one_by_one(jobs)) > 1:
        await app.push_screen(CompareScreen(jobs))
    else:
        app.notify(f"Select the jobs to compare with {app.key_for('jobs.select')}, or go to a sweep's row.")


class _Plots(Vertical):
    def on_resize(self) -> None:
        self.query_one(Board).redraw()


class CompareScreen(MainScreen):
    HELP = (
        "Runs side by side. * marks a column's best value. Left and right choose a column to sort by. "
        "The plot has the first runs, or else the pinned ones, and the one under the cursor."
    )
    BINDINGS = bindings("compare", "sideways")
    AUTO_FOCUS = "#compared"

    def __init__(self, jobs: list[TrackedJob]) -> None:
        super().__init__()
        self._live = LiveComparison(jobs, self.app.sources.now())
        self.table = RunTable()
        self._comparison = Comparison([])
        self._scene = Scene(self._comparison, [], None, {}, "", PlotOptions())
        self._board = Board(lambda width, height: lay_out(self._scene, self._live, width, height))
        self._board.can_focus = False
        self._metric, self._options = "", PlotOptions()
        # Until the user chooses, the metric and the order follow what the runs print.
        self._has_chosen_metric = self._has_chosen_order = False
        self._is_reversed, self._filter = False, ""
        self._goals: dict[str, Goal] = {}
        self._pinned: list[str] = []
        self._view = _VIEWS[0]
        self._is_reading = self._is_stale = self._wants_afresh = False

    def compose_body(self) -> ComposeResult:
        yield self.table
        yield _Plots(self._board, id="compare-plots")

    def on_mount(self) -> None:
        self.table.border_title = title("Compare")
        self.app.queue_changed.subscribe(self, lambda _: self._read())
        self.set_interval(_READ_SECONDS, self._read_running)
        self._read()

    def on_resize(self) -> None:
        self._show()

    def on_screen_resume(self) -> None:
        self._read_running()

    def refresh_asked(self) -> None:
        self._wants_afresh = True
        self._read()

    def _read_running(self) -> None:
        if self.is_current and any(run.tracked.job.state == "RUNNING" for run in self._comparison.runs):
            self._read()

    def _read(self) -> None:
        self._is_stale = True
        if not self._is_reading:
            self._is_reading = True
            self.attempt(self._keep_up())

    async def _keep_up(self) -> None:
        app = self.app
        try:
            while self._is_stale and self.is_attached:
                afresh, self._is_stale, self._wants_afresh = self._wants_afresh, False, False
                read = partial(self._live.read, app.queue.value, dict(self._goals), afresh=afresh)
                self._comparison = await in_thread(read)
                if self.is_attached:
                    self._show()
        finally:
            self._is_reading = False

    def _show(self) -> None:
        comparison, table = self._comparison, self.table
        if not comparison.runs:
            return
        if not self._has_chosen_metric or self._metric not in comparison.metrics:
            self._metric = comparison.default_metric
        table.take(comparison, self._metric)
        keys = [column.key for column in table.columns]
        if not self._has_chosen_order or table.sorted_by not in keys:
            judged_by = self._metric if self._has_chosen_metric else next(iter(comparison.headline), "")
            of_metric = (
                column.key for column in table.columns if column.metric and column.metric == judged_by
            )
            was_on_order = table.chosen_key == table.sorted_by
            table.sorted_by = next(of_metric, keys[0])
            if was_on_order:
                table.chosen_key = table.sorted_by
        if table.chosen_key not in keys:
            table.chosen_key = table.sorted_by
        self._arrange()

    def _arrange(self, new_filter: str | None = None) -> None:
        table = self.table
        column = next((column for column in table.columns if column.key == table.sorted_by), None)
        if not column:
            return
        self._filter = self._filter if new_filter is None else new_filter
        table.is_descending = self._is_reversed != (column.goal == "max")
        table.when_empty = "No run matches the filter."
        was_at_top = table.cursor == 0
        table.show_runs(matching(in_order(self._comparison, column, reverse=self._is_reversed), self._filter))
        if was_at_top:
            table.move_to(0)
        self._show_borders()

    def _show_borders(self) -> None:
        runs, table = self._comparison.runs, self.table
        groups = {run.tracked.run.group if run.tracked.run else "" for run in runs}
        running = sum(run.tracked.job.state == "RUNNING" for run in runs)
        name = groups.pop() if len(groups) == 1 else ""
        heading = wording.dotted(
            name or "Compare", counted(len(runs), "run"), f"{running} running" if running else ""
        )
        table.border_title = title(heading)
        left, right = table.out_of_sight
        notes = wording.dotted(
            f"▲ notes under {self.app.key_for('compare.details')}" if self._comparison.notes else "",
            f"{len(table.rows):,} match {self._filter}" if self._filter else "",
            f"← {left} more" if left else "",
            f"{right} more →" if right else "",
        )
        table.border_subtitle = title(notes) if notes else None

    def on_row_list_moved(self) -> None:
        table = self.table
        table.pinned, table.letters = self._pinned, self._letters()
        table.redraw()
        self._scene = Scene(
            self._comparison, table.rows, table.current, table.letters, self._metric, self._options
        )
        self._board.redraw()

    def _letters(self) -> dict[str, str]:
        """Choose the runs to plot. A run keeps its letter and its colour for as long as it stays in the plot."""
        table = self.table
        known = {run.key for run in self._comparison.runs}
        keys = [key for key in self._pinned if key in known]
        if not keys:
            having = [run.key for run in table.rows if self._metric in run.scores]
            # An export is a point and not a curve, so there is room for more of them.
            is_points = any(SIZE in run.scores for run in table.rows)
            room = _MOST_PINNED if is_points else CURVES_UNASKED
            keys = having if len(having) <= room else having[: room - 1]
        if table.current and table.current.key not in keys and self._metric in table.current.scores:
            keys.append(table.current.key)
        letters = {key: table.letters[key] for key in keys if key in table.letters}
        free = (letter for letter in LETTERS if letter not in list(letters.values()))
        return {key: letters.get(key) or next(free) for key in keys}

    def action_left(self) -> None:
        self.table.move_sideways(-1)
        self._arrange()

    def action_right(self) -> None:
        self.table.move_sideways(1)
        self._arrange()

    def action_sort(self) -> None:
        table = self.table
        self._is_reversed = table.chosen_key == table.sorted_by and not self._is_reversed
        table.sorted_by, self._has_chosen_order = table.chosen_key, True
        # The runs that now come first get the first letters, and the cursor.
        table.letters = table.letters if len(self._comparison.runs) <= CURVES_UNASKED or self._pinned else {}
        table.move_to(0)
        self._arrange()

    def on_run_table_heading_clicked(self) -> None:
        self.action_sort()

    def _take_metric(self, metric: str | None) -> None:
        if metric:
            self._metric, self._has_chosen_metric = metric, True
            self._show()

    def action_metric(self) -> None:
        choices = []
        for name in self._comparison.metrics:
            having = sum(name in run.scores for run in self._comparison.runs)
            choices.append(Choice(name, name, counted(having, "run")))
        self.app.push_screen(Picker("Metric", choices, self._metric, open_ended=False), self._take_metric)

    def action_next_metric(self, step: int = 1) -> None:
        if names := self._comparison.metrics:
            self._take_metric(names[(names.index(self._metric) + step) % len(names)])

    def action_previous_metric(self) -> None:
        self.action_next_metric(-1)

    def action_goal(self) -> None:
        if self._metric:
            goal = self._goals.get(self._metric) or self._comparison.goal_for(self._metric)
            self._goals[self._metric] = "max" if goal == "min" else "min"
            self._has_chosen_metric = True
            self.refresh_asked()

    def action_pin(self) -> None:
        if not (run := self.table.current):
            return
        if run.key in self._pinned:
            self._pinned.remove(run.key)
        else:
            self._pinned = [*self._pinned, run.key][-_MOST_PINNED:]
        self.table.move_to(self.table.cursor + 1)
        self.on_row_list_moved()

    def _change_plot(self, options: PlotOptions) -> None:
        self._options = options
        self.on_row_list_moved()

    def action_log_scale(self) -> None:
        self._change_plot(self._options._replace(log_scale=not self._options.log_scale))

    def action_smooth(self) -> None:
        smoothing = SMOOTHINGS[(SMOOTHINGS.index(self._options.smoothing) + 1) % len(SMOOTHINGS)]
        self._change_plot(self._options._replace(smoothing=smoothing))

    def action_zoom_in(self) -> None:
        self._change_plot(self._options._replace(zoom=min(self._options.zoom + 1, _MOST_ZOOM)))

    def action_zoom_out(self) -> None:
        self._change_plot(self._options._replace(zoom=max(self._options.zoom - 1, 0)))

    def action_view(self) -> None:
        self.remove_class(self._view)
        self._view = _VIEWS[(_VIEWS.index(self._view) + 1) % len(_VIEWS)]
        self.add_class(self._view)

    async def action_filter(self) -> None:
        hint = "Words that must all match, such as: lr=1e-4,3e-4 !failed"
        await self.ask("Filter", hint, self._arrange, value=self._filter, live=True)

    def on_row_list_opened(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        from clusterq.app.job.screen import JobScreen

        if (run := self.table.current) and self.is_active:
            self.app.push_screen(JobScreen(run.tracked, None, ()))

    def action_diff(self) -> None:
        if run := self.table.current:
            self.attempt(self._open_diff(run))

    async def _open_diff(self, new: ComparedRun) -> None:
        """Compare the run with the first pinned one, or else with the first of the table."""
        by_key = {run.key: run for run in self._comparison.runs}
        candidates = [*self._pinned, *(run.key for run in self.table.rows), *by_key]
        old = next((by_key[key] for key in candidates if key != new.key and key in by_key), None)
        if not old:
            raise BadInput("A diff needs two runs.", "Select both in the job list.")
        # Of two that were not pinned, the later one is the one that changed.
        if not self._pinned and (old.tracked.job.submitted or 0) > (new.tracked.job.submitted or 0):
            old, new = new, old
        change = await in_thread(partial(code_change, old.tracked, new.tracked))
        if self.is_active:
            await self.app.push_screen(DiffScreen(old, new, change))

    def action_details(self) -> None:
        if not (run := self.table.current):
            return
        pairs = [(printable(heading(column)), cell(column, run)[0]) for column in self.table.columns]
        notes = [Text(printable(note), "yellow") for note in self._comparison.notes]
        self.app.push_screen(Notice(f"Job {run.tracked.job.id}", Group(*notes, wording.facts(pairs))))

    async def action_save(self) -> None:
        await self.ask("Save as", "The runs that the filter shows, as CSV", self._save, value="compare.csv")

    async def _save(self, answer: str) -> None:
        path, text = Path(os.path.expanduser(answer.strip())), io.StringIO()
        as_csv(text, self._comparison, self.table.rows, self._comparison.metrics)

        def write() -> None:
            if not path.name or os.path.lexists(path):
                raise BadInput(f"{path} exists already.", "Give the name of a new file.")
            write_atomically(path, text.getvalue())

        await in_thread(write)
        self.app.notify(f"Saved {counted(len(self.table.rows), 'run')} to {path.absolute()}")

    def action_back(self) -> None:
        if self._filter:
            self._arrange("")
        elif self.is_active:
            self.app.pop_screen()
