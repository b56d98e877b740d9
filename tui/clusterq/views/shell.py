"""What a shell says on the terminal before it opens and after it has closed, the same from the app."""

from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from clusterq.base.text import printable


class ConsoleProgress:
    """On a terminal the wait is one changing paragraph. Elsewhere each change is a line."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(
            console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._headline = ""

    def waiting(self, headline: str, detail: str = "") -> None:
        if self._console.is_terminal:
            self._live.start()
            hint = f"{detail} Ctrl-C stops waiting.".strip()
            text = Text.assemble(
                (printable(headline), "yellow"), "\n", (hint, "dim"), overflow="fold", no_wrap=False
            )
            self._live.update(text, refresh=True)
        elif headline != self._headline:
            self.note(headline)
        self._headline = headline

    def done_waiting(self) -> None:
        with suppress(OSError):
            self._live.stop()

    def note(self, message: str) -> None:
        self._print(Text(printable(message)))

    def warn(self, message: str) -> None:
        self._print(Text.assemble(("warning: ", "bold yellow"), printable(message)))

    def _print(self, text: Text) -> None:
        # The terminal may have hung up, and the allocation has to be released all the same.
        with suppress(OSError):
            self._console.print(text, soft_wrap=True)
