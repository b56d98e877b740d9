"""A table that draws only the rows in sight, so that ten thousand cost no more than ten."""

import textwrap
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, TypeVar

from textual import events
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip

from clusterq.app.keys import bindings
from clusterq.app.widgets.line_view import LineView
from clusterq.app.widgets.spans import Span, fit, strip_of
from clusterq.app.widgets.table import Column, joined, lay_out

Item = TypeVar("Item")


class RowList(LineView, Generic[Item], can_focus=True):
    BINDINGS = bindings("move")
    COMPONENT_CLASSES: ClassVar[set[str]] = {"row-list--cursor", "row-list--heading"}

    class Moved(Message):
        """The cursor is on another row, or its row has changed."""

    class Opened(Message):
        """A row was double-clicked."""

    def __init__(
        self, columns: Sequence[Column[Item]], key: Callable[[Item], object], *, id: str, headed: bool = True
    ) -> None:
        super().__init__(id=id)
        self.rows: Sequence[Item] = []
        self.cursor = 0
        self.when_empty = ""
        self._columns, self._key = columns, key
        self._heading_lines = int(headed)
        self._layout_for: tuple[int, list[tuple[Column[Item], int]]] = (0, [])
        self._drawn: dict[int, Strip] = {}

    @property
    def current(self) -> Item | None:
        return self.rows[self.cursor] if self.rows else None

    def show(self, rows: Sequence[Item], columns: Sequence[Column[Item]] | None = None) -> None:
        """The cursor stays on its item. In a scrolled list, the item also stays where it is on screen."""
        # At the top, new rows must come into sight.
        line = self.cursor - self.scroll_offset.y if self.scroll_offset.y else self._page - 1
        wanted = None if self.current is None else self._key(self.current)
        self.rows = rows
        if columns is not None:
            self._columns, self._layout_for = columns, (0, [])
        self.set_line_count(len(rows) + self._heading_lines)
        index = None if wanted is None else self.index_of(wanted)
        self.cursor = max(min(self.cursor if index is None else index, len(rows) - 1), 0)
        self.scroll_to(y=self.cursor - line, animate=False, force=True)
        self.redraw()
        self.post_message(self.Moved())

    @property
    def rows_in_sight(self) -> Sequence[Item]:
        return self.rows[self.scroll_offset.y : self.scroll_offset.y + self._page]

    def index_of(self, key: object) -> int | None:
        return next((index for index, row in enumerate(self.rows) if self._key(row) == key), None)

    def redraw(self) -> None:
        self._drawn.clear()
        self.refresh()

    def redraw_row(self, index: int) -> None:
        self._drawn.pop(index, None)
        self.refresh(Region(0, self.line_of(index), self.size.width, 1))

    def move_to(self, index: int) -> None:
        before, self.cursor = self.cursor, max(min(index, len(self.rows) - 1), 0)
        for changed in (before, self.cursor):
            self.redraw_row(changed)
        self._keep_cursor_in_sight()
        if before != self.cursor:
            self.post_message(self.Moved())

    def line_of(self, index: int) -> int:
        return index - self.scroll_offset.y + self._heading_lines

    def _keep_cursor_in_sight(self) -> None:
        top = min(max(self.scroll_offset.y, self.cursor - self._page + 1), self.cursor)
        if self.size.height and top != self.scroll_offset.y:
            self.scroll_to(y=top, animate=False, force=True)

    @property
    def _page(self) -> int:
        return max(self.size.height - self._heading_lines, 1)

    def action_up(self) -> None:
        self.move_to(self.cursor - 1)

    def action_down(self) -> None:
        self.move_to(self.cursor + 1)

    def action_page_up(self) -> None:
        self.move_to(self.cursor - self._page)

    def action_page_down(self) -> None:
        self.move_to(self.cursor + self._page)

    def action_first(self) -> None:
        self.move_to(0)

    def action_last(self) -> None:
        self.move_to(len(self.rows))

    def on_click(self, event: events.Click) -> None:
        if (at := event.get_content_offset(self)) and 0 <= at.y - self.line_of(0) < len(self.rows):
            self.move_to(at.y - self.line_of(0))
            if event.chain == 2:
                self.post_message(self.Opened())

    def on_resize(self) -> None:
        self._keep_cursor_in_sight()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._drawn.clear()

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.redraw()

    def render_lines(self, crop: Region) -> list[Strip]:
        if (width := self.scrollable_content_region.width) != self._layout_for[0]:
            self._layout_for = (width, lay_out(self._columns, width))
            self._drawn.clear()
        if len(self._drawn) > 4 * self._page:
            self._drawn.clear()
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        (width, layout), index = self._layout_for, y - self.line_of(0)
        if y < self._heading_lines:
            titles = joined([[(column.title, column.title_style)] for column, _ in layout], layout)
            return strip_of(fit(titles, width), self.get_component_rich_style("row-list--heading"))
        if index >= len(self.rows):
            note = [] if self.rows else textwrap.wrap(self.when_empty, max(width - 2, 1))
            words = note[index] if index < len(note) else ""
            return strip_of(fit([(f" {words}", "dim")], width), self.base_style)
        if index not in self._drawn:
            spans, style = self.spans_of(self.rows[index]), self.base_style
            if index == self.cursor:
                style = self.get_component_rich_style("row-list--cursor")
            self._drawn[index] = strip_of(spans, style).adjust_cell_length(width, style)
        return self._drawn[index]

    def spans_of(self, row: Item) -> list[Span]:
        layout = self._layout_for[1]
        return joined([column.cell(row) for column, _ in layout], layout)
