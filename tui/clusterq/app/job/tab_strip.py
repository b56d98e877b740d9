"""The line that names a job's tabs, each with its key."""

from typing import cast

from textual import events
from textual.message import Message

from clusterq.app.base_app import BaseApp
from clusterq.app.job.tabs import TabSpec
from clusterq.app.widgets.bars import Bar
from clusterq.app.widgets.spans import Span, width_of

_MORE = (" …", "dim")


class TabStrip(Bar):
    class Clicked(Message):
        def __init__(self, tab_name: str) -> None:
            super().__init__()
            self.tab_name = tab_name

    def __init__(self) -> None:
        super().__init__()
        self._labels: dict[str, list[Span]] = {}

    def show_tabs(self, tabs: list[TabSpec], current: str) -> None:
        width = self.app.size.width
        labels = {tab.name: self._roomy_label(tab, current) for tab in tabs}
        if sum(map(width_of, labels.values())) > width:
            labels = {tab.name: self._tight_label(tab, current) for tab in tabs}
        self._labels = _scrolled_to(current, labels, width)
        spans = [span for label in self._labels.values() for span in label]
        self.show(spans, [_MORE] if len(self._labels) < len(labels) else [])

    def _key(self, tab: TabSpec) -> str:
        return f" {cast(BaseApp, self.app).key_for(tab.key_id)}".rstrip()

    def _roomy_label(self, tab: TabSpec, current: str) -> list[Span]:
        key, title = self._key(tab), f" {tab.name.title()} "
        if tab.name == current:
            return [(" ", ""), (key + title, "bold reverse blue")]
        return [(" ", ""), (key, "bold blue"), (title, "")]

    def _tight_label(self, tab: TabSpec, current: str) -> list[Span]:
        key, title = self._key(tab), f" {tab.short_title or tab.name.title()}"
        if tab.name == current:
            return [(" ", ""), ((key + title).lstrip(), "bold reverse blue")]
        return [(key, "bold blue"), (title, "")]

    def on_click(self, event: events.Click) -> None:
        right_edge = 0
        for name, label in self._labels.items():
            right_edge += width_of(label)
            if event.x < right_edge:
                self.post_message(self.Clicked(name))
                return


def _scrolled_to(current: str, labels: dict[str, list[Span]], width: int) -> dict[str, list[Span]]:
    """Return whole labels, from the first on or else up to the current one, with room for the mark of the rest."""
    if sum(map(width_of, labels.values())) <= width:
        return labels
    names = list(labels)
    while len(names) > 1 and width_of([_MORE]) + sum(width_of(labels[name]) for name in names) > width:
        names.pop(0 if names[-1] == current else -1)
    return {name: labels[name] for name in names}
