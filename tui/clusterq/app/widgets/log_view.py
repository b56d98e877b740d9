"""A log on screen. It holds one page; a Pager on another thread does all the reading."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.cells import cell_len, chop_cells
from textual import events
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from clusterq.app.background import in_thread
from clusterq.app.keys import bindings
from clusterq.app.widgets.log_lines import MARK, NO_MARK, match_column, whole_line, wrapped
from clusterq.app.widgets.spans import fit, strip_of
from clusterq.base.errors import ClusterqError
from clusterq.base.units import format_bytes
from clusterq.logs.folding import LogRow
from clusterq.logs.pager import Page, Pager

Request = Callable[[Pager], object]

_POLL_SECONDS = 0.3
# A scan may go on for this long after a newer key press.
_GRACE_SECONDS = 0.2


class LogView(Widget, can_focus=True):
    """A key adds a request, which is a function of the Pager, to a list. One worker hands all that have gathered
    to a thread, and draws the page that comes back. So no key waits for the disk, and a newer key ends a long scan.
    """

    BINDINGS = bindings("move", "sideways")

    class Changed(Message):
        """Another page is on screen, or reading has begun to take long."""

    def __init__(self, *, id: str) -> None:
        super().__init__(id=id)
        self.page: Page | None = None
        self.error: ClusterqError | None = None
        self.when_missing = ""
        self.wrap, self.highlight = False, ""
        self._path: Path | None = None
        self._requests: list[Request] = []
        self._reading_since: float | None = None
        self._pager: Pager | None = None
        self._shift = 0  # How many cells are scrolled out at the left.
        self._strips: list[Strip] | None = None

    @property
    def path(self) -> Path | None:
        return self._path

    @property
    def is_slow(self) -> bool:
        return self._reading_since is not None and time.monotonic() - self._reading_since > _POLL_SECONDS

    @property
    def _is_idle(self) -> bool:
        return self._reading_since is None and not self._requests

    def position_notes(self) -> list[str]:
        """Return the file's size and how far into it the page is, for the border."""
        notes = ["reading…"] if self.is_slow else []
        page = self.page
        if page and page.size:
            notes.append(format_bytes(page.size))
        if page and page.rows:
            notes.append("following" if page.following else f"{page.rows[0].offset / page.size:.0%}")
        return notes

    def open(self, path: Path | None) -> None:
        if path != self._path:
            self._path, self._requests, self._shift = path, [], 0
            # Reading an old file may hang; the new one does not wait for it.
            self.workers.cancel_node(self)
            self._pager = Pager(path, self._may_keep_scanning) if path else None
            self._reading_since = None
            self._show(None, None)
            self._poll()

    def request(self, request: Request) -> None:
        if self._pager:
            self._requests.append(request)
            if self._reading_since is None:
                self._reading_since = time.monotonic()
                # Not called here: a worker that is cancelled before it starts would leave a coroutine unawaited.
                self.run_worker(self._read)  # type: ignore[arg-type]

    def _reread(self) -> None:
        """Any request brings a fresh page, so this one does nothing."""
        self.request(lambda _: None)

    def _may_keep_scanning(self) -> bool:
        """The Pager asks this on its own thread, so the time is read only once."""
        since = self._reading_since
        if since is None:
            return False
        return not self._requests or time.monotonic() - since < _GRACE_SECONDS

    async def _read(self) -> None:
        pager = self._pager
        try:
            while pager and self._requests:
                requests, self._requests = self._requests, []
                self._reading_since = time.monotonic()
                pager.height = max(self.size.height, 1)
                pager.wrap_width = self._text_width if self.wrap else None
                try:
                    self._show(await in_thread(partial(_serve, pager, requests)), None)
                except ClusterqError as error:
                    self._show(None, error)
        finally:
            # Another file may have been opened meanwhile, and be read by a worker of its own.
            if pager is self._pager:
                self._reading_since = None

    def _show(self, page: Page | None, error: ClusterqError | None) -> None:
        is_same = page == self.page and str(error) == str(self.error)
        # After a slow read, the border's note has to go even if the page is the same.
        if is_same and not self.is_slow:
            return
        marked_before = self.page.marked if self.page else None
        if page and page.marked != marked_before:
            self._shift = self._shift_to_match(page)
        self.page, self.error = page, error
        self.redraw()
        self.post_message(self.Changed())

    def _shift_to_match(self, page: Page) -> int:
        """Return the shift that brings the marked row's match into sight."""
        marked = [row for row in page.rows if row.offset == page.marked]
        column = match_column(marked[0], self.highlight) if marked else 0
        if column + cell_len(self.highlight) <= self._text_width:
            return 0
        return max(column - self._text_width // 2, 0)

    def redraw(self) -> None:
        self._strips = None
        self.refresh()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips = None

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        """A log that is out of sight is not read."""
        if self.is_slow:
            self.post_message(self.Changed())
        elif self._is_idle and self.is_attached and self.screen.is_current and self.size.height:
            self._reread()

    def on_resize(self) -> None:
        self.redraw()
        self._reread()

    def action_up(self) -> None:
        self.request(lambda pager: pager.scroll(-1))

    def action_down(self) -> None:
        self.request(lambda pager: pager.scroll(1))

    def action_page_up(self) -> None:
        self.request(lambda pager: pager.turn_page(-1))

    def action_page_down(self) -> None:
        self.request(lambda pager: pager.turn_page(1))

    def action_first(self) -> None:
        self.request(Pager.to_start)

    def action_last(self) -> None:
        self.request(Pager.to_end)

    def action_left(self) -> None:
        self._shift = max(self._shift - self.size.width // 2, 0)
        self.redraw()

    def action_right(self) -> None:
        rows = self.page.rows if self.page else []
        widest = max((cell_len(row.label + row.line.plain) for row in rows), default=0)
        if not self.wrap and self._shift + self._text_width < widest:
            self._shift += self.size.width // 2
            self.redraw()

    def on_mouse_scroll_up(self, _: events.MouseScrollUp) -> None:
        self.request(lambda pager: pager.scroll(-3))

    def on_mouse_scroll_down(self, _: events.MouseScrollDown) -> None:
        self.request(lambda pager: pager.scroll(3))

    @property
    def _text_width(self) -> int:
        """The first cell is for the mark."""
        return max(self.size.width - 1, 2)

    def render_line(self, y: int) -> Strip:
        if self._strips is None:
            (width, height), base = self.size, self.rich_style
            strips = self._draw()[:height]
            strips += [Strip([])] * (height - len(strips))
            self._strips = [strip.adjust_cell_length(width, base) for strip in strips]
        return self._strips[y] if y < len(self._strips) else Strip([])

    def _draw(self) -> list[Strip]:
        page, base = self.page, self.rich_style
        if not page or not page.rows:
            lines = chop_cells(self._why_empty(), self._text_width)
            return [strip_of(fit([(f" {line}", "dim")], self.size.width), base) for line in lines]
        strips: list[Strip] = []
        match_line = 0
        for row in page.rows:
            if row.offset == page.marked and self.wrap:
                match_line = len(strips) + match_column(row, self.highlight) // self._text_width
            strips += (strip.apply_style(base) for strip in self._draw_row(row, page))
        height = self.size.height
        if page.following:
            return strips[-height:]
        # A wrapped line may be taller than the screen.
        return strips[match_line - height // 2 :] if match_line >= height else strips

    def _why_empty(self) -> str:
        if not self.page:
            return str(self.error or "")
        if not self.page.exists:
            return self.when_missing
        return "No line comes from these ranks." if self.page.size else "The log is empty."

    def _draw_row(self, row: LogRow, page: Page) -> list[Strip]:
        line = whole_line(row, self.highlight)
        if self.wrap:
            pieces = wrapped(line, self._text_width)
        else:
            pieces = [line.crop(self._shift, self._shift + self._text_width)]
        mark = MARK if row.offset == page.marked else NO_MARK
        return [Strip([mark, *piece]) for piece in pieces]


def _serve(pager: Pager, requests: list[Request]) -> Page:
    try:
        pager.poll()
        for request in requests:
            request(pager)
        return pager.page()
    finally:
        pager.file.close()
