"""The table of runs. Its columns scroll sideways, all but the first two."""

from collections.abc import Mapping, Sequence
from functools import partial

from rich.cells import cell_len
from textual import events
from textual.message import Message

from clusterq.app import wording
from clusterq.app.widgets import table
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.spans import Cell
from clusterq.services.compare.columns import Column, columns_of, winners
from clusterq.services.compare.comparison import ComparedRun, Comparison
from clusterq.views.compare.cells import cell, heading, shortened
from clusterq.views.compare.plots import colour_of

_LONGEST_CELL = 28
_NUMBER_CELLS = {"last": 8, "best": 8, "step": 7, "time": 9, "gpu_hours": 6}
# The mark of a pinned run, and its letter in the plot.
_LETTER_CELLS = 2
# The borders, with the scrollbar or the headings.
_FRAME_CELLS = _FRAME_LINES = 3
_FIXED_COLUMNS = 2


class RunTable(RowList[ComparedRun]):
    class HeadingClicked(Message):
        """The column under the mouse is now the chosen one."""

    def __init__(self) -> None:
        super().__init__([], lambda run: run.key, id="compared")
        self.when_empty = "Reading the runs…"
        self.letters: Mapping[str, str] = {}
        self.pinned: Sequence[str] = ()
        self.columns: list[Column] = []
        self.chosen_key = ""
        self.sorted_by, self.is_descending = "", False
        self._comparison = Comparison([])
        self._widths: dict[str, int] = {}
        self._winners: dict[str, set[str]] = {}
        self._first_scrolled = _FIXED_COLUMNS
        self._in_sight: list[Column] = []

    @property
    def chosen(self) -> Column | None:
        return next((column for column in self.columns if column.key == self.chosen_key), None)

    @property
    def out_of_sight(self) -> tuple[int, int]:
        """How many columns lie to the left, and how many to the right."""
        left = self._first_scrolled - _FIXED_COLUMNS
        return left, len(self.columns) - len(self._in_sight) - left

    @property
    def _room(self) -> int:
        return self.app.size.width - _FRAME_CELLS - _LETTER_CELLS - table.GAP

    def take(self, comparison: Comparison, metric: str) -> None:
        """Make the columns. The headline's metrics and the plotted one come before the cost, and the rest after."""
        self._comparison, self._widths, self._winners = comparison, {}, {}
        leading = list(dict.fromkeys(filter(comparison.metrics.__contains__, [*comparison.headline, metric])))
        columns = columns_of(comparison, leading, only_telling=True)
        columns.sort(key=lambda column: column.kind not in ("job", "state"))
        # Many parameters must not push the plotted metric out of sight.
        its_own = [index for index, column in enumerate(columns) if column.metric == metric and metric]
        if its_own and self._span(columns[: its_own[-1] + 1]) > self._room:
            columns.sort(key=lambda column: column.kind not in ("job", "state") and column.metric != metric)
        rest = [name for name in comparison.metrics if name not in leading]
        self.columns = columns + [column for column in columns_of(comparison, rest) if column.metric]

    def move_sideways(self, step: int) -> None:
        if self.chosen:
            index = min(max(self.columns.index(self.chosen) + step, 0), len(self.columns) - 1)
            self.chosen_key = self.columns[index].key

    def show_runs(self, runs: Sequence[ComparedRun]) -> None:
        """Show these runs, and as many columns as fit around the chosen one."""
        fixed = self.columns[:_FIXED_COLUMNS]
        chosen = self.columns.index(self.chosen) if self.chosen else 0
        first = max(min(self._first_scrolled, chosen), _FIXED_COLUMNS)
        while first < chosen and self._span(fixed + self.columns[first : chosen + 1]) > self._room:
            first += 1
        # A column of best values is named only by the one before it.
        if first < len(self.columns) and self.columns[first].kind == "best":
            first += -1 if first == chosen else 1
        last = max(first, chosen) + 1
        while last < len(self.columns) and self._span(fixed + self.columns[first : last + 1]) <= self._room:
            last += 1
        self._first_scrolled, self._in_sight = first, fixed + self.columns[first:last]
        shown = [table.Column[ComparedRun]("", self._letter, _LETTER_CELLS)]
        for column in self._in_sight:
            cells, is_number = partial(self._cell, column), column.kind in _NUMBER_CELLS
            style = "reverse" if column.key == self.chosen_key else ""
            width = self._width(column)
            shown.append(table.Column(self._title(column), cells, width, right=is_number, title_style=style))
        self.show(runs, shown)
        # A filter leaves the height alone, so that the plot stands still while it is typed.
        self.styles.height = len(self._comparison.runs) + _FRAME_LINES

    def on_click(self, event: events.Click) -> None:
        at = event.get_content_offset(self)
        if not at or at.y != 0:
            return
        for count, column in enumerate(self._in_sight, 1):
            if at.x < _LETTER_CELLS + table.GAP + self._span(self._in_sight[:count]):
                event.prevent_default()
                self.chosen_key = column.key
                self.post_message(self.HeadingClicked())
                return

    def _span(self, columns: Sequence[Column]) -> int:
        return sum(self._width(column) + table.GAP for column in columns)

    def _width(self, column: Column) -> int:
        if column.key not in self._widths:
            content = _NUMBER_CELLS.get(column.kind, 0)
            if column.kind in ("state", "time") or not content:
                texts = {self._cell(column, run)[0][0] for run in self._comparison.runs}
                content = max(map(cell_len, texts), default=0)
            # A heading has room for the mark of the order.
            self._widths[column.key] = max(content, cell_len(self._heading(column)) + 1)
        return self._widths[column.key]

    def _heading(self, column: Column) -> str:
        if column.kind == "state" and self.app.size.width < table.WIDE:
            return ""
        return "best" if column.kind == "best" else shortened(heading(column), _LONGEST_CELL)

    def _title(self, column: Column) -> str:
        mark = ("▼" if self.is_descending else "▲") if column.key == self.sorted_by else ""
        return self._heading(column) + mark or " "

    def _letter(self, run: ComparedRun) -> Cell:
        letter = self.letters.get(run.key, "")
        pin = ("•" if run.key in self.pinned else " ", "")
        return [pin, (letter, f"bold {colour_of(letter)}" if letter else "")]

    def _cell(self, column: Column, run: ComparedRun) -> list[tuple[str, str]]:
        if column.kind == "state":
            text, style = (
                ("✗ rejected", "red") if run.results.is_rejected else wording.state_span(run.tracked.job)
            )
            return [(text if self.app.size.width >= table.WIDE else text[0], style)]
        if column.key not in self._winners:
            self._winners[column.key] = winners(self._comparison, column)
        text, style = cell(column, run, is_winner=run.key in self._winners[column.key])
        return [(shortened(text, _LONGEST_CELL), style)]
