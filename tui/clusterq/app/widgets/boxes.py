"""Rows of framed boxes, as lines of text."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

from clusterq.app.widgets.spans import Span, fit
from clusterq.app.widgets.text_pane import CONSOLE

# What a box's border and padding take from it.
FRAME_COLUMNS, FRAME_LINES = 4, 2


class Box(NamedTuple):
    title: str
    content: RenderableType
    # These stand at the right of the top and of the bottom border.
    figure: Sequence[Span] = ()
    note: Sequence[Span] = ()
    colour: str = ""
    # Boxes without a width share what the others leave.
    width: int | None = None


class Row(NamedTuple):
    boxes: Sequence[Box]
    height: int


def lines(rows: Sequence[Sequence[Span]], width: int) -> RenderableType:
    """Return the rows as a box's content, each cut to the width."""
    return Group(*(Text.assemble(*fit(row, width)) for row in rows))


def fitted_row(boxes: Sequence[Box], width: int, max_height: int) -> Row:
    """Return a row that is as high as its content, up to a limit."""
    needed = 0
    for box, box_width in zip(boxes, _widths(boxes, width), strict=True):
        needed = max(needed, len(_content_lines(box, box_width)))
    return Row(boxes, min(needed + FRAME_LINES, max(max_height, FRAME_LINES + 1)))


def height_of(rows: Sequence[Row]) -> int:
    return sum(row.height for row in rows)


def shares(total: int, count: int) -> list[int]:
    """Split a length into parts that are as equal as can be."""
    return [(total + index) // count for index in range(count)]


def _widths(boxes: Sequence[Box], width: int) -> list[int]:
    left = width - sum(box.width or 0 for box in boxes)
    shared = shares(left, sum(box.width is None for box in boxes))
    return [box.width or shared.pop() for box in boxes]


def _content_lines(box: Box, width: int) -> list[list[Segment]]:
    return CONSOLE.render_lines(box.content, CONSOLE.options.update_width(max(width - FRAME_COLUMNS, 1)))


def _edge(corners: str, left: list[Span], right: Sequence[Span], width: int, border: Style) -> list[Segment]:
    """Return a top or bottom border with its labels. The right one is left out where both do not fit."""

    def label(spans: Sequence[Span], room: int) -> list[Segment]:
        length = min(sum(cell_len(text) for text, _ in spans), room - 2)
        if length <= 0:
            return []
        padded = [(" ", ""), *fit(spans, length), (" ", "")]
        return [Segment(text, Style.parse(style or "none")) for text, style in padded]

    room = width - FRAME_COLUMNS
    start, end = label(left, room), label(right, room)
    if Segment.get_line_length(start + end) > room:
        end = []
    rule = "─" * (room - Segment.get_line_length(start + end))
    first, last = Segment(f"{corners[0]}─", border), Segment(f"─{corners[1]}", border)
    return [first, *start, Segment(rule, border), *end, last]


def _framed(box: Box, width: int, height: int, border: Style) -> list[list[Segment]]:
    border = Style.parse(box.colour) if box.colour else border
    inside, room = _content_lines(box, width), height - FRAME_LINES
    cut: list[Span] = [("…", "dim")] if len(inside) > room else []
    inside += [[Segment(" " * (width - FRAME_COLUMNS))]] * (room - len(inside))
    framed = [_edge("╭╮", [(box.title, f"bold {box.colour}")], box.figure, width, border)]
    framed += [[Segment("│ ", border), *line, Segment(" │", border)] for line in inside[:room]]
    return [*framed, _edge("╰╯", cut, box.note, width, border)]


def draw(rows: Sequence[Row], width: int, base: Style, border: Style) -> list[Strip]:
    strips = []
    for row in rows:
        joined: list[list[Segment]] = [[] for _ in range(row.height)]
        for box, box_width in zip(row.boxes, _widths(row.boxes, width), strict=True):
            for line, part in zip(joined, _framed(box, box_width, row.height, border), strict=False):
                line += part
        strips += [Strip(Segment.apply_style(Segment.simplify(line), base)) for line in joined]
    return strips
