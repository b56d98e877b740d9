"""Choosing one of a list, by typing a part of it or with the arrows."""

from collections.abc import Sequence
from typing import ClassVar

from rich.cells import cell_len
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input

from clusterq.app.widgets.choice import Choice
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.screens import Dialog
from clusterq.app.widgets.table import GAP, Column
from clusterq.app.widgets.text_pane import TextPane
from clusterq.base.text import printable


class Picker(Dialog[str]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "choose", priority=True),
        Binding("down,tab", "move(1)", show=False),
        Binding("up,shift+tab", "move(-1)", show=False),
        Binding("pagedown", "move(10)", show=False),
        Binding("pageup", "move(-10)", show=False),
    ]

    def __init__(
        self, heading: str, choices: Sequence[Choice], current: str = "", *, open_ended: bool
    ) -> None:
        """When `open_ended`, what was typed can be chosen as it stands."""
        super().__init__(heading)
        self._choices, self._current, self._open_ended = choices, current, open_ended
        longest_label = max((cell_len(choice.label) for choice in choices), default=0)
        self._label_cells = max(min(longest_label, self.app.size.width * 5 // 9, 64), 16)
        columns: list[Column[Choice]] = [
            Column("", lambda choice: choice.label, self._label_cells),
            Column("", lambda choice: [(choice.summary, "dim")], 10, share=1),
        ]
        self.list = RowList(columns, lambda choice: choice.value, id="choices", headed=False)
        self.list.can_focus, self.list.when_empty = False, "Nothing matches."
        self._about = TextPane(id="choice-about")

    def compose_body(self) -> ComposeResult:
        hint = "Type to search, or to give another value" if self._open_ended else "Type to search"
        yield Input(placeholder=hint, compact=True)
        yield self.list
        yield self._about

    def on_mount(self) -> None:
        self.list.styles.height = min(len(self._choices) + 1, max(self.app.size.height - 13, 3))
        self.list.show(self._choices)
        self.list.move_to(self.list.index_of(self._current) or 0)

    def on_input_changed(self, event: Input.Changed) -> None:
        typed = event.value.strip()
        words, found = typed.lower().split(), []
        for choice in self._choices:
            text = f"{choice.label} {choice.summary}".lower()
            if all(word in text for word in words):
                found.append(choice)
        # The very label comes first, and then the labels that hold the text.
        found.sort(key=lambda choice: (choice.label != typed, typed.lower() not in choice.label.lower()))
        if self._open_ended and typed and all(choice.value != typed for choice in found):
            # A number is meant as typed, though it may be part of another.
            found.insert(0 if typed[0].isdigit() else len(found), Choice(typed, typed, "as typed"))
        self.list.show(found)
        self.list.move_to(0)

    def on_row_list_moved(self) -> None:
        choice = self.list.current
        about = choice.about if choice else ""
        if choice and not about and cell_len(choice.summary) > self._summary_cells:
            about = choice.summary
        self._about.show(Text(printable(about)))

    @property
    def _summary_cells(self) -> int:
        return self.list.scrollable_content_region.width - self._label_cells - 2 * GAP

    def on_row_list_opened(self) -> None:
        self.action_choose()

    def action_move(self, rows: int) -> None:
        self.list.move_to(self.list.cursor + rows)

    def action_choose(self) -> None:
        if choice := self.list.current:
            self.answer(choice.value)
