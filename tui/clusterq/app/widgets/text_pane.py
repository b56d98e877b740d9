"""Any Rich renderable, scrollable, in which no string is ever taken for markup."""

from rich.console import Console, RenderableType
from rich.style import Style
from textual.geometry import Size
from textual.strip import Strip

from clusterq.app.keys import bindings
from clusterq.app.widgets.line_view import LineView

CONSOLE = Console(
    markup=False, emoji=False, highlight=False, force_terminal=True, no_color=False, _environ={}
)


def strips_of(content: RenderableType, width: int) -> list[Strip]:
    lines = CONSOLE.render_lines(content, CONSOLE.options.update_width(max(width, 1)))
    return [Strip(line, width) for line in lines]


class TextPane(LineView, can_focus=False):
    """Unlike Static, new content of the same height costs no layout of the screen."""

    BINDINGS = bindings("move")

    def __init__(self, content: RenderableType = "", *, id: str, focusable: bool = False) -> None:
        super().__init__(id=id)
        self.can_focus = focusable
        self._content = content
        self._strips_by_width: dict[int, list[Strip]] = {}

    @property
    def _width(self) -> int:
        return self.scrollable_content_region.width

    def show(self, content: RenderableType) -> None:
        before = self._strips_by_width.get(self._width, [])
        self._content, self._strips_by_width = content, {}
        self._measure()
        after = self._strips_by_width.get(self._width, [])
        if not before or len(before) != len(after):
            self.refresh()
            return
        top = self.scroll_offset.y
        for index in range(top, min(top + self.size.height, len(after))):
            if before[index] != after[index]:
                self.refresh_line(index)

    def lay_out(self, width: int) -> list[Strip]:
        return strips_of(self._content, width)

    def _strips(self, width: int) -> list[Strip]:
        if width not in self._strips_by_width:
            self._strips_by_width[width] = self.lay_out(width)
        return self._strips_by_width[width]

    def _measure(self) -> None:
        if self._width:
            self.set_line_count(len(self._strips(self._width_to_measure())))
        elif self.is_mounted:
            self.refresh(layout=True)

    def _width_to_measure(self) -> int:
        """A scrollbar narrows the text, which may then need the scrollbar for that reason alone."""
        can_go = self.show_vertical_scrollbar and self.styles.overflow_y == "auto"
        if can_go and len(self._strips(self.size.width)) <= self.size.height:
            return self.size.width
        return self._width

    def on_resize(self) -> None:
        self._measure()

    def watch_show_vertical_scrollbar(self) -> None:
        self.call_later(self._measure)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._strips(width))

    def render_line(self, y: int) -> Strip:
        strips, index = self._strips(self.line_width), y + self.scroll_offset.y
        strip = strips[index] if index < len(strips) else Strip.blank(self.line_width, Style())
        return strip.apply_style(self.base_style)

    def action_up(self) -> None:
        self.scroll_to(y=self.scroll_y - 1, animate=False)

    def action_down(self) -> None:
        self.scroll_to(y=self.scroll_y + 1, animate=False)

    def action_first(self) -> None:
        self.scroll_to(y=0, animate=False)

    def action_last(self) -> None:
        self.scroll_to(y=self.max_scroll_y, animate=False)
