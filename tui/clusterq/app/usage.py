"""The user's priority, fair share, limits and GPU hours, over any screen."""

from typing import ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual.binding import Binding, BindingType

from clusterq.app.background import in_thread
from clusterq.app.widgets.dialogs import Notice
from clusterq.app.wording import error_view
from clusterq.base.errors import ClusterqError


class UsageDialog(Notice):
    DEFAULT_CSS = "UsageDialog #dialog { min-width: 75%; }"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("r", "reload", "refresh")]

    def __init__(self) -> None:
        super().__init__("Usage", Text("Asking Slurm…", "dim"))
        self._is_reading = False

    def on_mount(self) -> None:
        self.action_reload()

    def action_reload(self) -> None:
        if not self._is_reading:
            self._is_reading = True
            self.run_worker(self._load)  # type: ignore[arg-type]

    async def _load(self) -> None:
        try:
            self.pane.show(await in_thread(_read))
        except ClusterqError as error:
            self.pane.show(error_view(error))
        finally:
            self._is_reading = False


def _read() -> RenderableType:
    from clusterq.services.usage import read_usage_report
    from clusterq.views.usage import usage_view

    return usage_view(read_usage_report())
