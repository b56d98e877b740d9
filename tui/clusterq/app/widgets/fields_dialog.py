"""A dialog with a few one-line fields, which stays open with what was typed until its work succeeds."""

import shlex
from typing import ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.widgets import Input, Label

from clusterq.app.widgets.screens import Answer, Dialog
from clusterq.app.widgets.text_pane import TextPane
from clusterq.app.wording import error_view
from clusterq.base.errors import BadInput, ClusterqError


def field(value: str, hint: str, name: str) -> Input:
    made = Input(value, hint, compact=True, select_on_focus=False, id=name)
    made.cursor_blink = False
    return made


def words_in(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadInput("A quote or a backslash is left open.", "Close it.") from error


class FieldsDialog(Dialog[Answer]):
    DEFAULT_CSS = """
    FieldsDialog Grid { height: auto; grid-size: 2; grid-columns: 15 1fr; grid-rows: 1; margin: 1 0; }
    FieldsDialog Label { color: $text-muted; }
    FieldsDialog Input { width: 1fr; }
    FieldsDialog TextPane { height: auto; max-height: 8; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "go_on", "check and submit", priority=True),
        Binding("escape", "close", "close"),
        Binding("down", "app.focus_next", show=False),
        Binding("up", "app.focus_previous", show=False),
    ]

    def __init__(
        self, heading: str, above: RenderableType, fields: dict[str, Input], below: RenderableType
    ) -> None:
        """The `fields` are keyed by their labels. What is `below` them gives way to the verdict."""
        super().__init__(heading)
        self._above, self._fields, self._is_busy = above, fields, False
        self.verdict = TextPane(below, id="dialog-verdict")

    async def work(self) -> None:
        """Act on the fields, and answer if that succeeds. An error that this raises is shown in the dialog."""
        raise NotImplementedError

    def compose_body(self) -> ComposeResult:
        yield TextPane(self._above, id="dialog-facts")
        with Grid():
            for label, typed in self._fields.items():
                yield Label(label)
                yield typed
        yield self.verdict

    def action_go_on(self) -> None:
        if not self._is_busy:
            self._is_busy = True
            self.run_worker(self._go_on())

    async def _go_on(self) -> None:
        try:
            self.verdict.show(Text("Checking…", "dim"))
            await self.work()
        except ClusterqError as error:
            self.verdict.show(error_view(error))
        finally:
            self._is_busy = False

    def action_close(self) -> None:
        # What is on its way to Slurm is seen through.
        if not self._is_busy:
            self.answer(None)
