"""The form's fields as a list, with one editor that opens over the field under the cursor."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

from rich.cells import cell_len, chop_cells
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import Input

from clusterq.app.launch.choices import WORKLOAD_NAMES
from clusterq.app.launch.fields import WORKLOAD, Field
from clusterq.app.launch.form import PlanForm
from clusterq.app.launch.path_completion import PathCompleter
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.spans import Span, fit
from clusterq.base.text import printable

_SECTION_CELLS, _LABEL_CELLS = 11, 17
VALUE_COLUMN = _SECTION_CELLS + _LABEL_CELLS + 2
# How long Tab waits for a folder's listing before it goes to the next field.
_TAB_SECONDS = 0.5


class FieldList(RowList[Field]):
    """What was given is bright; what a field falls back to is dim.

    A value that is too long for its row goes on in further rows, which repeat the field with a `line` above 0.
    """

    def __init__(self) -> None:
        super().__init__([], lambda field: field.key, id="fields", headed=False)
        self.form = PlanForm()
        self.defaults: dict[str, str] = {}
        self.wrong_key: str | None = None
        self._fields: Sequence[Field] = []
        self._edited: str | None = None

    def show_fields(self, fields: Sequence[Field], edited: str | None = None) -> None:
        """The editor covers the first row of the `edited` field, so a long value stands whole below that."""
        is_typing = edited is not None and edited == self._edited
        self._fields, self._edited = fields, edited
        rows = []
        for field in fields:
            rows.append(field)
            rows += [replace(field, line=line) for line in range(1, len(self._lines(field)))]
        if not is_typing or rows != self.rows:
            self.show(rows)
            return
        for index, row in enumerate(rows):
            if row.key == edited and row.line:
                self.redraw_row(index)

    def take(self, defaults: dict[str, str], wrong_key: str | None) -> None:
        changed = {key for key, _ in defaults.items() ^ self.defaults.items()}
        if wrong_key != self.wrong_key:
            changed |= {wrong_key or "", self.wrong_key or ""}
        self.defaults, self.wrong_key = defaults, wrong_key
        for index, field in enumerate(self.rows):
            if field.key in changed:
                self.redraw_row(index)

    def on_resize(self) -> None:
        self.show_fields(self._fields, self._edited)

    def step(self, direction: int, *, by_rows: bool = False) -> None:
        """Move to the next or the previous field. `by_rows` goes through a very long value, to let it be read."""
        index = self.cursor + direction
        while 0 <= index < len(self.rows) and self.rows[index].line:
            if by_rows and len(self._lines(self.rows[index])) > self._page // 2:
                break
            index += direction
        self.move_to(min(index, len(self.rows) - 1))

    def to_first_row(self) -> None:
        """Put the cursor on its field's first row, with as many of the others in sight as there is room for."""
        if field := self.current:
            first = self.cursor - field.line
            self.move_to(first + len(self._lines(field)) - 1)
            self.move_to(first)

    def action_down(self) -> None:
        self.step(1, by_rows=True)

    def action_up(self) -> None:
        self.step(-1, by_rows=True)

    @property
    def _value_cells(self) -> int:
        return max(self.scrollable_content_region.width - VALUE_COLUMN - 1, 20)

    def _lines(self, field: Field) -> tuple[str, ...]:
        text = self.form.shown(field.key)
        if field.kind == "lines" or not self.size.width:
            return (text,)
        lines = _wrapped(text, self._value_cells)
        return ("", *lines) if field.key == self._edited and lines[1:] else lines

    def spans_of(self, row: Field) -> list[Span]:
        lines = self._lines(row)
        text, style = "".join(lines[row.line : row.line + 1]), "bold"
        if row.line:
            style = "dim" if row.key == self._edited else style
            return [(" " * VALUE_COLUMN, ""), *fit([(text, style)], self._value_cells)]
        is_first = next(field for field in self.rows if field.section == row.section) is row
        if row.key == WORKLOAD:
            text = WORKLOAD_NAMES[text][0]
        elif row.key == self.form.missing:
            text, style = "required", "italic yellow"
        elif not text:
            text, style = self.defaults.get(row.key, ""), "dim"
        first_line, _, rest = text.strip("\n").partition("\n")
        more = f"  and {rest.count(chr(10)) + 1} more lines" if rest else ""
        is_wrong = row.key == self.wrong_key
        return [
            *fit([(f" {row.section}" if is_first else "", "bold blue")], _SECTION_CELLS),
            *fit([(row.label, "red" if is_wrong else "")], _LABEL_CELLS),
            ("✗ " if is_wrong else "  ", "bold red"),
            *fit([(first_line, style), (more, "dim")], self._value_cells),
        ]


@lru_cache(256)
def _wrapped(text: str, width: int) -> tuple[str, ...]:
    """Break the text between its words, and a word only if it is longer than a line."""
    lines: list[str] = []
    for word in printable(text.replace("\n", "⏎").replace("\t", " ")).split(" "):
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width) or [""]
    return tuple(lines)


class FieldEditor(Input):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "finish(0)", "done"),
        Binding("tab", "complete", "complete, or next field"),
        Binding("down", "finish(1)", show=False),
        Binding("up", "finish(-1)", show=False),
        Binding("shift+tab", "finish(-1, True)", show=False),
        Binding("escape", "undo", "undo"),
    ]

    class Finished(Message):
        def __init__(self, step: int, goes_on: bool) -> None:
            """`goes_on` opens the field that the step leads to."""
            super().__init__()
            self.step, self.goes_on = step, goes_on

    def __init__(self) -> None:
        super().__init__(id="editor", compact=True, select_on_focus=False)
        self.cursor_blink = False
        self.key: str | None = None
        self.paths = PathCompleter()
        self._before = ""

    def open_over(self, fields: FieldList, workdir: str) -> None:
        field = fields.current
        assert field
        self.key = field.key
        self._before = fields.form.text(self.key)
        self.paths.folder, self.paths.in_words = workdir, field.kind != "text"
        self.suggester = self.paths if field.holds_paths else None
        with self.prevent(Input.Changed):
            self.value = self._before
        self.placeholder = "" if self.key == fields.form.missing else fields.defaults.get(self.key, "")
        self.cursor_position = len(self.value)
        self.place(fields)
        self.display = True
        self.screen.set_focus(self, scroll_visible=False)

    def place(self, fields: FieldList) -> None:
        self.styles.offset = (VALUE_COLUMN, fields.line_of(fields.cursor))
        self.styles.width = max(fields.scrollable_content_region.width - VALUE_COLUMN, 10)

    async def action_complete(self) -> None:
        if self.suggester and self.cursor_at_end:
            completion = await self.paths.complete(self.value, _TAB_SECONDS)
            if completion.text:
                self.value = completion.text
                self.cursor_position = len(self.value)
                return
            if self.value.endswith("/") and completion.names and self.value != self._before:
                # As in a shell, the names are listed, and the user types on.
                return
        self.action_finish(1, goes_on=True)

    def action_finish(self, step: int, goes_on: bool = False) -> None:
        self.post_message(self.Finished(step, goes_on))

    def action_undo(self) -> None:
        self.value = self._before
        self.action_finish(0)
