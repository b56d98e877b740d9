"""A widget of boxes. They are laid out and drawn on a thread, so no key waits for a plot."""

from collections.abc import Callable, Sequence

from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from clusterq.app.background import in_thread
from clusterq.app.widgets.boxes import Box, Row, draw, fitted_row
from clusterq.app.wording import error_view
from clusterq.base.errors import ClusterqError

Layout = Callable[[int, int], Sequence[Row]]


class Board(Widget, can_focus=True):
    """Its layout is given the size of the parent. The board is then as high as the rows that come back."""

    COMPONENT_CLASSES = {"board--border"}  # noqa: RUF012
    DEFAULT_CSS = """
    Board { height: 1; }
    Board > .board--border { color: $foreground 25%; }
    Board:nocolor > .board--border { color: ansi_default; }
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._lay_out = layout
        self._strips: list[Strip] = []
        self._is_stale = self._is_drawing = False

    @property
    def has_lines(self) -> bool:
        return bool(self._strips)

    def redraw(self) -> None:
        self._is_stale = True
        if not self._is_drawing and self.is_attached:
            self._is_drawing = True
            self.run_worker(self._keep_up)  # type: ignore[arg-type]

    def notify_style_update(self) -> None:
        super().notify_style_update()
        if self._strips:
            self.call_later(self.redraw)

    async def _keep_up(self) -> None:
        try:
            while self._is_stale and isinstance(self.parent, Widget) and self.parent.size.area:
                self._is_stale = False
                self._show(await self._drawn(*self.parent.size))
        finally:
            self._is_drawing = False

    async def _drawn(self, width: int, height: int) -> list[Strip]:
        base, border = self.rich_style, self.get_component_rich_style("board--border")
        filters, (_, background) = self.get_line_filters(), self.background_colors

        def painted(rows: Sequence[Row]) -> list[Strip]:
            strips = [strip.adjust_cell_length(width, base) for strip in draw(rows, width, base, border)]
            # These give the theme's colours to the ANSI names, or take colours away.
            for line_filter in filters:
                strips = [strip.apply_filter(line_filter, background) for strip in strips]
            return strips

        try:
            return await in_thread(lambda: painted(self._lay_out(width, height)))
        except ClusterqError as error:
            row = fitted_row([Box("This cannot be drawn", error_view(error))], width, height)
            return painted([row])

    def _show(self, strips: list[Strip]) -> None:
        before, self._strips = self._strips, strips
        if len(before) != len(strips):
            self.styles.height = len(strips)
            self.refresh()
            return
        # Only the lines that changed go to the terminal, which may be at the end of a slow connection.
        for y, (old, new) in enumerate(zip(before, strips, strict=True)):
            if old != new:
                self.refresh(self.size.region.translate((0, y)).crop_size((self.size.width, 1)))

    def render_lines(self, crop: Region) -> list[Strip]:
        """The lines are ready for the terminal, which spares the app's thread Textual's work on each."""
        strips = self._strips[crop.y : crop.bottom]
        if not strips or len(strips) < crop.height or strips[0].cell_length < crop.right:
            return super().render_lines(crop)
        return [strip.crop(crop.x, crop.right) for strip in strips]

    def render_line(self, y: int) -> Strip:
        """This is only for the moment between a change of size and the lines that fit it."""
        return self._strips[y] if y < len(self._strips) else Strip.blank(self.size.width, self.rich_style)
