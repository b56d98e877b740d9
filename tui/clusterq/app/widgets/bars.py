"""The top and bottom lines of the screen."""

from collections.abc import Callable
from typing import NamedTuple, cast

from textual import events
from textual.binding import Binding
from textual.strip import Strip
from textual.widget import Widget

from clusterq.app.base_app import BaseApp
from clusterq.app.keys import KEYS
from clusterq.app.widgets.spans import Span, fit, strip_of, width_of
from clusterq.app.wording import brief_duration

_PATIENCE_SECONDS = 3


class Bar(Widget):
    """One line, with a left and a right end. The right one gives way last."""

    ALLOW_SELECT = False

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._ends: tuple[list[Span], list[Span]] = ([], [])

    def show(self, left: list[Span], right: list[Span] | None = None) -> None:
        if self._ends != (ends := (left, right or [])):
            self._ends = ends
            self.refresh()

    def render_line(self, y: int) -> Strip:
        left, right = self._ends
        room = min(width_of(right), self.size.width)
        return strip_of([*fit(left, self.size.width - room), *fit(right, room)], self.rich_style)


class TopBar(Bar):
    """The app's modes, the cluster, and how the data was read or how old it is."""

    def on_mount(self) -> None:
        app = cast(BaseApp, self.app)
        for signal in (app.queue_changed, app.cluster_changed):
            signal.subscribe(self, lambda _: self.update())
        self.set_interval(1, self.update)
        self.update()

    def update(self) -> None:
        if not (self.is_attached and self.screen.is_current):
            return
        app = cast(BaseApp, self.app)
        left = [(" clusterq ", "bold blue")]
        for mode in app.MODES:
            style = "bold reverse" if mode == app.current_mode else ""
            left += [(" ", ""), (f" {app.key_for(f'app.{mode}')} {mode.title()} ", style)]
        self.show(left, self._health(app))

    def _health(self, app: BaseApp) -> list[Span]:
        poller = app.queue if app.current_mode == "jobs" else app.cluster
        # The nodes are not read from the Jobs screen, so on leaving it only the queue knows of an outage.
        is_known_down = app.queue.error and app.queue.age < poller.age
        if poller.error or is_known_down or poller.seconds_unanswered > _PATIENCE_SECONDS:
            age = f" · data {brief_duration(poller.age)} old" if poller.value else ""
            return [(f" No answer from Slurm{age} ", "bold reverse yellow")]
        if not app.cluster.value:
            return []
        name, summary = app.cluster.value
        return [(name, "bold"), (f" · read with {summary.cluster.source} ", "dim")]

    def on_click(self, event: events.Click) -> None:
        app, spans = cast(BaseApp, self.app), self._ends[0]
        for position, mode in enumerate(app.MODES):
            # After the app's name, each mode has a gap and then its label.
            label = 2 * position + 2
            if width_of(spans[:label]) <= event.x < width_of(spans[: label + 1]):
                app.call_later(app.go_to, mode)


class FooterKeys(NamedTuple):
    """The ids of the keys that lead the footer, and of those that it leaves out. These still work, and say why not."""

    first: tuple[str, ...] = ()
    unsuited: frozenset[str] = frozenset()


class KeyBar(Bar):
    """A footer that leaves out the keys it has no room for, but never help."""

    def __init__(self, keys: Callable[[], FooterKeys] = FooterKeys) -> None:
        super().__init__()
        self._keys = keys

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.update())

    def on_resize(self) -> None:
        self.update()

    def _hints(self) -> dict[str, list[Span]]:
        """Return the first key and the word of each action, in the order of the table of keys."""
        keys = self._keys()
        first_bindings: dict[str, Binding] = {}
        for _, binding, enabled, _ in self.screen.active_bindings.values():
            if binding.show and enabled and binding.id not in keys.unsuited:
                first_bindings.setdefault(binding.action, binding)
        # A dialog's keys have no id. They come last, and the one that closes it after all others.
        ids = [*keys.first, *KEYS, None]
        ordered = sorted(
            first_bindings.values(), key=lambda each: (ids.index(each.id), each.action == "close")
        )
        hints = {}
        for binding in ordered:
            key = self.app.get_key_display(binding)
            hints[binding.action] = [(f" {key}", "bold blue"), (f" {binding.description} ", "")]
        return hints

    def update(self) -> None:
        left: list[Span] = []
        right: list[Span] = []
        hints = self._hints()
        for action in ("help", "quit"):
            right += hints.pop(action, [])
        if self.size.width >= 120 and right:
            right[:0] = [(" ^p", "bold blue"), (" commands ", "")]
        for hint in hints.values():
            if width_of(left + hint + right) <= self.size.width:
                left += hint
        self.show(left, right)
