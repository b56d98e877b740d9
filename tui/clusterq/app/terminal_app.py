"""Textual's App with our themes, keys and notices, and tuned for a slow connection. It knows nothing of Slurm."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from textual import events
from textual.app import App
from textual.binding import Binding
from textual.notifications import SeverityLevel

from clusterq.app import themes
from clusterq.app.key_clashes import clashes, given_up
from clusterq.app.keys import KEYS
from clusterq.app.settings import Settings, save_setting
from clusterq.app.typeahead import TypeAhead
from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding
from clusterq.base.text import printable
from clusterq.base.threads import start_thread

# The end of a line, with the backslash before it and the indentation after it.
_LINE_BREAK = re.compile(r"[ \t]*\\?[\r\n]\s*")


class TerminalApp(App[None]):
    def __init__(self, settings: Settings) -> None:
        # With ANSI colours, NO_COLOR leaves the terminal's own two; otherwise it would paint greys.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self._settings = settings
        self.job_columns = settings.columns
        self._ids_without_key = given_up(settings.keys)
        self._typeahead = TypeAhead(self)
        self.animation_level = "none"
        self.register_theme(themes.DARK)
        self.register_theme(themes.LIGHT)
        self.set_reactive(App.ansi_theme_dark, themes.DARK_PALETTE)
        self.set_reactive(App.ansi_theme_light, themes.LIGHT_PALETTE)
        self.theme = "ansi-dark" if self.no_color else settings.theme
        self.stylesheet.set_variables(self.get_css_variables())
        self._first_theme: str | None = self.theme

    def apply_settings(self) -> None:
        """Take the user's keys, and keep any theme that is chosen from now on. The app has to be running."""
        if self._settings.keys:
            self.set_keymap(self._settings.keys)
            for clash in clashes(self._settings.keys):
                self.notify(clash, severity="warning", timeout=10)
        self.theme_changed_signal.subscribe(self, self._remember_theme)

    def _remember_theme(self, _: object) -> None:
        if not self.no_color and self.theme != self._settings.theme:
            self._settings = replace(self._settings, theme=self.theme)
            start_thread(partial(save_setting, "theme", self.theme))

    def key_for(self, key_id: str) -> str:
        """Return the key as the user has mapped it, for hints. It is empty for an id that is left without one."""
        if key_id in self._ids_without_key:
            return ""
        keys = self._settings.keys.get(key_id, KEYS[key_id].keys)
        return self.get_key_display(Binding(keys.partition(",")[0], ""))

    async def on_event(self, event: events.Event) -> None:
        is_typed = isinstance(event, events.Key | events.Paste) and not event.is_forwarded
        if is_typed and not self._typeahead.lets_through(event):
            return
        if is_typed and isinstance(event, events.Paste):
            from textual.widgets import Input

            if isinstance(self.focused, Input):
                # An Input would keep only the first line, and a copied command often has several.
                event.text = _LINE_BREAK.sub(" ", event.text.strip("\r\n"))
        await super().on_event(event)

    def delay_update(self, delay: float = 0.005) -> None:
        """Textual holds back the repaint for 50 ms at each change of screen, which is long enough to feel."""
        super().delay_update(delay)

    def refresh_css(self, animate: bool = True) -> None:
        """Textual would parse every style sheet again for each new screen. Only a change of theme needs that."""
        if self.theme != self._first_theme:
            self._first_theme = None
            super().refresh_css(animate)

    def notify(
        self,
        message: str,
        *,
        title: str = "",
        severity: SeverityLevel = "information",
        timeout: float | None = None,
        markup: bool = False,
    ) -> None:
        """Show a notice. It is never read as markup, since messages quote job names and paths."""
        super().notify(printable(message), title=title, severity=severity, timeout=timeout, markup=False)

    def tell(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            severity: SeverityLevel = "information" if finding.severity == "note" else "warning"
            self.notify(f"{finding.message} {finding.fix}".strip(), severity=severity, timeout=10)

    def complain(self, error: ClusterqError) -> None:
        self.notify(str(error), severity="error", timeout=10)
