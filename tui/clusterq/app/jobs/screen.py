"""The Jobs screen: the queue and what has ended, with the details and the log's end of the job under the cursor."""

from functools import partial

from textual.app import ComposeResult
from textual.timer import Timer

from clusterq.app import wording
from clusterq.app.background import in_thread
from clusterq.app.job.actions import JobActionsScreen
from clusterq.app.jobs.cells import JobCells
from clusterq.app.jobs.columns import column_widths, job_columns, list_title
from clusterq.app.jobs.feed import QueueSnapshot
from clusterq.app.jobs.panes import JobPanes
from clusterq.app.jobs.rows import SORT_KEYS, JobRow, filtered, in_order, row_key
from clusterq.app.keys import binding, bindings
from clusterq.app.settings import save_setting
from clusterq.app.widgets.bars import FooterKeys
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.screens import title
from clusterq.app.widgets.table import TALL
from clusterq.runs.tracking import TrackedJob

# The list's borders, and its scrollbar.
_FRAME_CELLS = 3
# The panes below wait for the cursor to rest.
_REST_SECONDS = 0.08


class JobsScreen(JobActionsScreen):
    HELP = (
        "Jobs in the queue, and your own of the last week. A filter is words that must all match: "
        "train, lr=1e-4, state:pending, user:a,b or !name:test. "
        "Keys act on the selected jobs, or else on the one under the cursor; on an array or a sweep, that is all of it."
    )
    BINDINGS = [  # noqa: RUF012
        *bindings("jobs", "job"),
        binding("job.why", "open('why')"),
        binding("job.details", "open('details')"),
        binding("job.chain", "open('chain')"),
    ]
    AUTO_FOCUS = "#jobs"

    def __init__(self) -> None:
        super().__init__()
        self.list: RowList[JobRow] = RowList([], lambda row: row.key, id="jobs")
        self.panes = JobPanes()
        self.selected: set[str] = set()
        self._unfolded: set[str] = set()
        self._filter, self._sort, self._reverse = "", next(iter(SORT_KEYS)), False
        self._resting: Timer | None = None
        self._ordered: list[JobRow] = []
        self._title, self._is_flipped = "My jobs", False
        self._widths: dict[str, int] = {}
        self._wanted_key: str | None = None
        self._footer: FooterKeys | None = None

    def compose_body(self) -> ComposeResult:
        yield self.list
        yield self.panes

    def on_mount(self) -> None:
        self.app.queue_changed.subscribe(self, lambda _: self._show_queue())
        self.app.polling.vitals.changed.subscribe(self, lambda _: self._show_vitals())
        self.app.polling.vitals.in_sight = self._rows_in_sight
        self._show_queue()

    def on_resize(self) -> None:
        self._place_panes()
        if self._widths != self._fitting_widths():
            self._arrange()

    def _rows_in_sight(self) -> list[JobRow]:
        # While the cursor moves, reading would slow the keys, for rows that are only passing by.
        if not self.is_current or self._resting:
            return []
        return list(self.list.rows_in_sight)

    @property
    def job(self) -> TrackedJob | None:
        return self.list.current.tracked if self.list.current else None

    @property
    def tasks(self) -> list[TrackedJob]:
        return [task.tracked for task in self.list.current.tasks] if self.list.current else []

    def targets(self) -> list[TrackedJob]:
        rows = [row for row in self.list.rows if row.key in self.selected] if self.selected else []
        if not rows and self.list.current:
            rows = [self.list.current]
        return [tracked for row in rows for tracked in row.jobs]

    def acted(self) -> None:
        self.selected.clear()
        self._arrange()

    def point_at(self, tracked: TrackedJob, *, unfold: bool = False) -> None:
        """Put the cursor on the job, now or when it appears. For a task, it goes to the task's array."""
        self._wanted_key = row_key(tracked)
        if unfold:
            self._unfolded.add(f"{self._wanted_key}_*")
        self._arrange()

    def _show_queue(self) -> None:
        if self.app.queue.value:
            self._title = list_title(self.app.queue.value)
        self._show_title()
        self._place_panes()
        self._reorder()

    def _place_panes(self) -> None:
        """On a short screen, the panes take only room that the list does not need, unless the user asks."""
        height, queue = self.app.size.height, self.app.queue.value
        lines = max(len(queue.rows if queue else ()), len(self.list.rows))
        has_room = height >= TALL or lines <= height // 2
        self.set_class(has_room == self._is_flipped, "-list-only")

    def _show_title(self) -> None:
        heading = title(self._title)
        if count := self.app.polling.vitals.book.running_with_alerts:
            heading = heading.append_text(f" · ▲ {count:,} with alerts", "$error")
        self.list.border_title = heading

    def _show_vitals(self) -> None:
        self._show_title()
        self.list.redraw()
        if not self._resting:
            self._show_job()

    def _fitting_widths(self) -> dict[str, int]:
        queue = self.app.queue.value or QueueSnapshot([])
        params_width = 0
        for row in queue.rows if self._unfolded else ():
            if row.group and row.key in self._unfolded:
                params_width = max(params_width, *(len(run.params) for run in row.tasks))
        return column_widths(queue, self.app.job_columns, self.app.size.width - _FRAME_CELLS, params_width)

    def _reorder(self) -> None:
        queue = self.app.queue.value
        self._ordered = in_order(queue.rows if queue else [], self._sort, reverse=self._reverse)
        self._arrange()

    def _arrange(self, new_filter: str | None = None) -> None:
        queue, error = self.app.queue.value, self.app.queue.error
        query = self._filter if new_filter is None else new_filter
        rows = filtered(self._ordered, query, self._unfolded)
        self._filter = query
        if queue and queue.rows:
            self.list.when_empty = "No job matches the filter."
        elif queue:
            self.list.when_empty = f"No jobs. Press {self.app.key_for('jobs.plan')} to plan one."
        else:
            self.list.when_empty = str(error or "Asking Slurm…")
        if self.selected:
            # What is out of sight must not be cancelled along with the rest.
            self.selected &= {row.key for row in rows}
        cells = JobCells(self.app.sources.now(), self.app.polling.vitals.book, self.selected, self._unfolded)
        self._widths = self._fitting_widths()
        self.list.show(rows, job_columns(queue, self._widths, cells) if queue else None)
        for key in (self._wanted_key, f"{self._wanted_key}_*"):
            if self._wanted_key and (index := self.list.index_of(key)) is not None:
                self._wanted_key = None
                self.list.move_to(index)
        self._show_footnote()

    def _show_footnote(self) -> None:
        notes = []
        if self.selected:
            notes.append(f"{len(self.selected):,} selected")
        if self._filter:
            notes.append(f"{len(self.list.rows):,} match {self._filter}")
        if left_out := [name for name in self.app.job_columns or () if name not in self._widths]:
            notes.append(f"no room for {', '.join(left_out)}")
        notes.append(f"by {self._sort}, reversed" if self._reverse else f"by {self._sort}")
        self.list.border_subtitle = title(wording.dotted(*notes))

    def on_row_list_moved(self) -> None:
        if self._resting:
            self._resting.stop()
        self._resting = self.set_timer(_REST_SECONDS, self._come_to_rest)

    def _come_to_rest(self) -> None:
        self._resting = None
        self._show_job()
        self.app.polling.vitals.wake()

    def _show_job(self) -> None:
        self._suit_footer()
        if row := self.list.current:
            self.panes.show(row, self.app.polling.vitals.book, self.app.sources.now())
        else:
            self.panes.clear()

    def on_row_list_opened(self) -> None:
        self.attempt(self.action_open())

    async def action_open(self, tab: str | None = None) -> None:
        if row := self.list.current:
            shown = self.app.polling.vitals.book.shown_for(row)
            await self.app.open_job(shown, tab, self.tasks if tab == "why" else ())

    async def action_compare(self) -> None:
        from clusterq.app.compare.screen import open_comparison

        await open_comparison(self.app, self.targets())

    async def action_plan(self) -> None:
        await self.app.open_form()

    async def action_filter(self) -> None:
        hint = "Words that must all match, such as: train state:running,pending !user:bot"
        await self.ask("Filter", hint, self._arrange, value=self._filter, live=True)

    def action_select(self) -> None:
        if row := self.list.current:
            self.selected ^= {row.key}
            self.list.move_to(self.list.cursor + 1)
            self._show_footnote()
            self._suit_footer()

    def action_select_all(self) -> None:
        self.selected = {row.key for row in self.list.rows}
        self._arrange()

    def action_clear(self) -> None:
        if self.selected:
            self.acted()
        else:
            self._arrange("")

    def action_everyone(self) -> None:
        self.app.sources.job_feed.everyone = not self.app.sources.job_feed.everyone
        self.app.queue.refresh()

    def action_sort(self) -> None:
        names = list(SORT_KEYS)
        self._sort, self._reverse = names[(names.index(self._sort) + 1) % len(names)], False
        self._reorder()

    def action_reverse(self) -> None:
        self._reverse = not self._reverse
        self._reorder()

    def action_columns(self) -> None:
        from clusterq.app.jobs.column_dialog import ColumnDialog

        before = self.app.job_columns

        def take(columns: tuple[str, ...] | None) -> None:
            self.app.job_columns = columns
            self._arrange()

        def save(_: None) -> None:
            if self.app.job_columns != before:
                self.attempt(in_thread(partial(save_setting, "columns", self.app.job_columns)))

        self.app.push_screen(ColumnDialog(list(self._widths) if before is None else before, take), save)

    def action_fold(self) -> None:
        row = self.list.current
        if row and (row.tasks or row.is_task):
            array = f"{row_key(row.tracked)}_*"
            self.list.move_to(self.list.index_of(array) or 0)
            self._unfolded ^= {array}
            self._arrange()
            self._place_panes()

    def _failed_here(self) -> list[TrackedJob]:
        """Return the runs or tasks that went wrong, of the sweep or array that the cursor is on or in.

        Of a sweep, that includes those which hang or have diverged, whatever Slurm says of them.
        """
        row = self.list.current
        if not row or not row.tracked.run or not (row.tasks or row.is_task):
            return []
        index = self.list.index_of(f"{row_key(row.tracked)}_*")
        whole = row if index is None else self.list.rows[index]
        chosen = [task.tracked for task in whole.tasks if task.key in self.selected] or whole.jobs
        if row.group:
            return [tracked for tracked in chosen if self.app.polling.vitals.book.trouble_of(tracked)]
        return [tracked for tracked in chosen if tracked.job.has_failed]

    def footer_keys(self) -> FooterKeys:
        """Put first what one does next with such a row. A narrow footer has room for little else."""
        row, unsuited = self.list.current, super().footer_keys().unsuited
        if not row:
            return FooterKeys(("jobs.plan",), unsuited)
        first = ["jobs.open"]
        if row.tasks:
            first += ["jobs.fold", "jobs.compare"]
        elif len(self.selected) > 1:
            first.append("jobs.compare")
        if not (row.tasks or row.is_task):
            unsuited |= {"jobs.fold"}
        if self._failed_here():
            first.append("jobs.rerun_failed")
        has_alert = self.app.polling.vitals.book.of(row.tracked).alerts
        if row.tracked.job.state == "PENDING":
            first += ["job.why", "job.change"]
        elif not row.tasks and (has_alert or row.tracked.job.has_ended):
            first += ["job.why", "job.resubmit"]
        elif row.tasks:
            first.append("job.why")
        return FooterKeys(tuple(first), unsuited)

    def _suit_footer(self) -> None:
        if self._footer != (footer := self.footer_keys()):
            self._footer = footer
            self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "rerun_failed":
            return bool(self._failed_here())
        return super().check_action(action, parameters)

    def action_rerun_failed(self) -> None:
        from clusterq.app.jobs.sweep_actions import rerun_failed

        self.attempt(rerun_failed(self.app, self._failed_here()))

    def action_resubmit(self) -> None:
        row = self.list.current
        if row and row.group and row.tasks:
            from clusterq.app.jobs.sweep_actions import open_in_form

            self.attempt(open_in_form(self.app, row.group))
        else:
            super().action_resubmit()

    def action_preview(self) -> None:
        self._is_flipped = not self._is_flipped
        self._place_panes()

    def action_copy(self) -> None:
        if ids := " ".join(tracked.job.id for tracked in self.targets()):
            self.app.copy_to_clipboard(ids)
            self.app.notify(f"Copied {ids[:200]}")
