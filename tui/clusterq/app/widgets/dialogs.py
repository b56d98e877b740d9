"""Dialogs that show something, and ask yes or no."""

from typing import ClassVar, Literal

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterq.app.widgets.screens import Answer, Dialog
from clusterq.app.widgets.text_pane import TextPane


class Notice(Dialog[bool]):
    def __init__(self, heading: str, content: RenderableType) -> None:
        super().__init__(heading)
        self.pane = TextPane(content, id="dialog-text", focusable=True)

    def compose_body(self) -> ComposeResult:
        yield self.pane


class Confirm(Notice):
    """Enter is no answer: it is too easily pressed once more than meant."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "yes", "yes"), Binding("escape,n,q", "close", "no")]

    def action_yes(self) -> None:
        self.answer(True)


class Alternatives(Dialog[Answer]):
    """A question with a key for each way of going on. Escape answers None."""

    def __init__(self, heading: str, content: RenderableType) -> None:
        super().__init__(heading)
        self._content = content

    def compose_body(self) -> ComposeResult:
        yield TextPane(self._content, id="dialog-text", focusable=True)

    def action_choose(self, choice: Answer) -> None:
        self.answer(choice)


class CopyOrReplace(Alternatives[Literal["copy", "replace"]]):
    """The question for a plan whose job is still in the queue."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "choose('copy')", "submit a second copy"),
        Binding("R", "choose('replace')", "replace the old job"),
        Binding("escape,n,q", "close", "no"),
    ]


class Override(Notice):
    """Going on takes a key that nobody presses out of habit."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,n,q", "close", "go back"),
        Binding("F", "force", "submit all the same"),
    ]

    def action_force(self) -> None:
        self.answer(True)
