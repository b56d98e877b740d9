"""What the app's screens and dialogs have in common."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen, Screen

from clusterq.app.base_app import BaseApp
from clusterq.app.widgets.bars import FooterKeys, KeyBar, TopBar
from clusterq.app.widgets.table import TALL, WIDE
from clusterq.base.errors import ClusterqError
from clusterq.base.text import printable

Answer = TypeVar("Answer")

# Its border, the padding above, and its keys with their margin.
_DIALOG_FRAME_LINES = 5


def title(text: str) -> Content:
    """Return text for a border, where a plain string would be read as markup."""
    return Content(printable(text))


class MainScreen(Screen[None]):
    """A whole screen, between the top bar and the footer."""

    HELP = ""
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (WIDE, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL, "-tall")]  # noqa: RUF012
    app: BaseApp

    def __init__(self) -> None:
        super().__init__()
        # Textual would set these after the first layout, and then lay out again.
        width, height = self.app.size
        self.add_class(
            "-wide" if width >= WIDE else "-narrow", "-tall" if height >= TALL else "-short", update=False
        )

    @property
    def help_text(self) -> str:
        return self.HELP

    def compose(self) -> ComposeResult:
        yield TopBar()
        yield from self.compose_body()
        yield KeyBar(self.footer_keys)

    def compose_body(self) -> ComposeResult:
        raise NotImplementedError

    def footer_keys(self) -> FooterKeys:
        return FooterKeys()

    def on_screen_resume(self) -> None:
        for bar in self.query(TopBar):
            bar.update()

    def refresh_asked(self) -> None:
        """React to the refresh key, on a screen that has more to ask than the queue and the nodes."""

    def attempt(self, work: Coroutine[Any, Any, object]) -> None:
        """Run work in the background, and tell of its failure. It belongs to the app, as it may close this screen."""
        app = self.app

        async def telling_of_failure() -> None:
            try:
                await work
            except ClusterqError as error:
                app.complain(error)

        app.run_worker(telling_of_failure(), group="attempt")

    async def ask(
        self, label: str, hint: str, on_answer: Callable[[str], Awaitable[None] | None], **options: Any
    ) -> None:
        from clusterq.app.widgets.prompt import Prompt

        await self.query(Prompt).remove()
        await self.mount(Prompt(label, hint, on_answer, **options))


class Dialog(ModalScreen[Answer | None]):
    """A box over the screen, with its own keys at its foot. Escape answers None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "close", "close")]
    app: BaseApp

    def __init__(self, heading: str) -> None:
        super().__init__()
        self._heading = heading

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as box:
            box.border_title = title(self._heading)
            yield from self.compose_body()
            yield KeyBar()

    def compose_body(self) -> ComposeResult:
        raise NotImplementedError

    def on_resize(self) -> None:
        for text in self.query("#dialog-text"):
            text.styles.max_height = max(self.size.height - _DIALOG_FRAME_LINES, 3)

    def answer(self, value: Answer | None) -> None:
        # A second key press may arrive before the dialog has gone.
        if self.is_active:
            self.dismiss(value)

    def action_close(self) -> None:
        self.answer(None)
