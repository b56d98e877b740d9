"""The screen that shows how one run differs from another: its settings, and then its code."""

import textwrap

from textual.app import ComposeResult

from clusterq.app.keys import binding, bindings
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.screens import MainScreen, title
from clusterq.app.widgets.spans import Cell
from clusterq.app.widgets.table import Column
from clusterq.services.compare.code import CodeChange
from clusterq.services.compare.comparison import ComparedRun
from clusterq.views.compare.cells import MISSING
from clusterq.views.compare.diff import patch_lines

_SIDEWAYS_CELLS = 20


class DiffScreen(MainScreen):
    HELP = "What changed from one run to the other: settings, commit, packages and code."
    BINDINGS = [*bindings("diff", "sideways"), binding("compare.back")]  # noqa: RUF012
    AUTO_FOCUS = "#diff"

    def __init__(self, old: ComparedRun, new: ComparedRun, change: CodeChange) -> None:
        super().__init__()
        self._patch, self._shift = change.patch, 0
        self._lines: list[tuple[str, str]] = []
        for name in dict.fromkeys([*old.params, *new.params]):
            before, after = old.params.get(name, MISSING), new.params.get(name, MISSING)
            if before != after:
                self._lines.append((f"{name}: {before} → {after}", "yellow"))
        for sentence in change.summary:
            self._lines += [(line, "") for line in textwrap.wrap(sentence, self.app.size.width - 6)]
        self._lines += [("", ""), *patch_lines(change.patch)]
        self.list = RowList[int]([Column("", self._line, 1, share=1)], int, id="diff", headed=False)
        self.list.border_title = title(f"From job {old.tracked.job.id} to job {new.tracked.job.id}")

    def compose_body(self) -> ComposeResult:
        yield self.list

    def on_mount(self) -> None:
        self.list.show(range(len(self._lines)))

    def _line(self, index: int) -> Cell:
        text, style = self._lines[index]
        return [(text[self._shift :], style)]

    def _go_to_file(self, indices: range) -> None:
        for index in indices:
            if self._lines[index][0].startswith("diff "):
                self.list.scroll_to(y=index, animate=False, force=True, immediate=True)
                self.list.move_to(index)
                return

    def action_next_file(self) -> None:
        self._go_to_file(range(self.list.cursor + 1, len(self._lines)))

    def action_previous_file(self) -> None:
        self._go_to_file(range(self.list.cursor - 1, -1, -1))

    def action_left(self) -> None:
        self._shift = max(self._shift - _SIDEWAYS_CELLS, 0)
        self.list.redraw()

    def action_right(self) -> None:
        if any(
            len(self._lines[index][0]) > self._shift + _SIDEWAYS_CELLS for index in self.list.rows_in_sight
        ):
            self._shift += _SIDEWAYS_CELLS
            self.list.redraw()

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self._patch)
        self.app.notify("Copied the patch")

    def action_back(self) -> None:
        if self.is_active:
            self.app.pop_screen()
