"""Editing a field that holds several lines of shell."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import TextArea

from clusterq.app.widgets.screens import Dialog


class TextEditor(Dialog[str]):
    """Leaving it keeps the text; Ctrl+Z undoes."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,ctrl+s", "close", "done", priority=True)]

    def __init__(self, heading: str, text: str, *, line: int = 0) -> None:
        super().__init__(heading)
        self._area = TextArea(text, compact=True, show_line_numbers=True)
        self._line = line

    def compose_body(self) -> ComposeResult:
        yield self._area

    def on_mount(self) -> None:
        self._area.move_cursor((self._line, 0))

    def action_close(self) -> None:
        self.answer(self._area.text)
