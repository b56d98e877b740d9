"""The base of the widgets that draw their own lines."""

from rich.style import Style
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip


class LineView(ScrollView):
    """Textual works out a widget's style and width anew at each use. Here that is once a repaint."""

    base_style = Style()
    line_width = 0

    def set_line_count(self, count: int) -> None:
        """With `overflow-y: scroll` the scrollbar's column is always there, which spares laying out the screen."""
        if self.styles.overflow_y == "scroll":
            before = self.virtual_size.height
            # Only a short list that is as tall as its lines changes the layout.
            is_fitted = self.styles.height is not None and self.styles.height.is_auto
            if is_fitted and before != count and min(before, count) < self.app.size.height:
                self.refresh(layout=True)
            self.set_reactive(ScrollView.virtual_size, Size(0, count))
            self.vertical_scrollbar.window_virtual_size = count
        else:
            self.virtual_size = Size(0, count)

    def render_lines(self, crop: Region) -> list[Strip]:
        self.base_style, self.line_width = self.rich_style, self.scrollable_content_region.width
        return super().render_lines(crop)
