"""Line plots in braille dots, with labelled axes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style

Point = tuple[float, float]

# The weights through which a key steps.
SMOOTHINGS = (0, 0.6, 0.9, 0.99)

_BLANK = 0x2800
# A character has 4 rows of 2 dots. These are their bits, from the bottom row up.
_DOT_BITS = ((0x40, 0x80), (0x04, 0x20), (0x02, 0x10), (0x01, 0x08))
_DIM = Style(dim=True)
_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def short_number(value: float, digits: int = 3) -> str:
    """Return a number in few characters, such as 0.0312, 3e-5 or 41.9k."""
    if 10**digits - 0.5 <= abs(value) < 1e15:
        for size, prefix in _PREFIXES:
            if abs(value) >= size * 0.9995:
                return f"{value / size:.{digits}g}{prefix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.{digits}g}"


def smoothed(points: Sequence[Point], weight: float) -> list[Point]:
    """Return the exponential moving average, corrected so that it does not start from zero."""
    total = share = 0.0
    averages = []
    for x, y in points:
        if math.isfinite(y):
            total = total * weight + y * (1 - weight)
            share = share * weight + (1 - weight)
            averages.append((x, total / share))
    return averages


@dataclass(frozen=True)
class Curve:
    points: Sequence[Point]
    style: str = "cyan"
    # With this character at each point, and no line between them.
    marker: str = ""
    # With dots all the way down to the axis.
    filled: bool = False


@dataclass(frozen=True)
class Plot:
    """It takes the width that it is given. Later curves are drawn over earlier ones."""

    curves: Sequence[Curve]
    height: int = 10
    max_width: int | None = None
    x_label: Callable[[float], str] = "{:.4g}".format
    # By default, with as many digits as it takes to tell the labels apart.
    y_label: Callable[[float], str] | None = None
    log_y: bool = False
    # Values that the vertical axis reaches even if no point does, such as 0 and 100.
    y_reaches: Sequence[float] = ()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        curves = [(curve, self._drawable(curve)) for curve in self.curves]
        everything = [point for _, points in curves for point in points]
        if not everything or self.height < 1:
            return
        x_axis = _Axis.over([x for x, _ in everything])
        y_axis = _Axis.over([*(y for _, y in everything), *self.y_reaches])
        labels = self._y_labels(y_axis)
        margin = max(map(len, labels))
        width = max(min(options.max_width, self.max_width or options.max_width) - margin - 1, 4)

        canvas = _Canvas(width, self.height)
        for curve, points in curves:
            xs = x_axis.places([x for x, _ in points], 2 * width)
            ys = y_axis.places([y for _, y in points], 4 * self.height)
            canvas.draw(list(zip(xs, ys, strict=True)), curve)
        for label, row in zip(labels, canvas.rows(), strict=True):
            yield Segment(f"{label:>{margin}}{'┤' if label else '│'}", _DIM)
            yield from row
            yield Segment.line()
        yield Segment(" " * (margin + 1) + self._x_labels(x_axis, width)[:width], _DIM)
        yield Segment.line()

    def _drawable(self, curve: Curve) -> list[Point]:
        points = [(x, y) for x, y in curve.points if math.isfinite(x) and math.isfinite(y)]
        if self.log_y:
            return [(x, math.log10(y)) for x, y in points if y > 0]
        return points

    def _y_labels(self, axis: "_Axis") -> list[str]:
        """Return a label for the top row, the middle one and the bottom one, and blanks between."""
        last = max(self.height - 1, 1)
        rows = {0, (self.height - 1) // 2, self.height - 1}
        if axis.low == axis.high:
            rows = {(self.height - 1) // 2}
        values = {}
        for row in rows:
            value = axis.at(1 - row / last)
            values[row] = 10 ** min(value, 308) if self.log_y else value
        labels = [""] * self.height
        for digits in range(3, 8):
            for row, value in values.items():
                labels[row] = self.y_label(value) if self.y_label else short_number(value, digits)
            if len({labels[row] for row in rows}) == len(rows):
                break
        return labels

    def _x_labels(self, axis: "_Axis", width: int) -> str:
        left, middle, right = (self.x_label(axis.at(share)) for share in (0, 0.5, 1))
        if axis.low == axis.high:
            return middle.center(width)
        room = max(width - len(left) - len(right), 1)
        has_middle = room >= len(middle) + 4 and middle not in (left, right)
        return left + (middle if has_middle else "").center(room) + right


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float

    @classmethod
    def over(cls, values: Sequence[float]) -> "_Axis":
        return cls(min(values), max(values))

    def at(self, share: float) -> float:
        return self.low * (1 - share) + self.high * share

    def places(self, values: Sequence[float], dots: int) -> list[int]:
        # Halves, so that the span of two huge values stays finite.
        start, span = self.low / 2, self.high / 2 - self.low / 2
        if not span:
            return [dots // 2] * len(values)
        return [round((value / 2 - start) / span * (dots - 1)) for value in values]


def _columns_of(dots: list[tuple[int, int]]) -> dict[int, tuple[int, int]]:
    """Return the lowest and the highest dot that a line through the dots has in each column."""
    columns: dict[int, tuple[int, int]] = {}

    def reach(x: int, y: int) -> None:
        low, high = columns.get(x, (y, y))
        columns[x] = (y if y < low else low, y if y > high else high)

    for x, y in dots:
        reach(x, y)
    for (x0, y0), (x1, y1) in pairwise(dots):
        if x0 == x1:
            continue
        steps = max(abs(x1 - x0), abs(y1 - y0))
        for step in range(1, steps):
            share = step / steps
            reach(round(x0 + (x1 - x0) * share), round(y0 + (y1 - y0) * share))
    return columns


class _Canvas:
    """Dots are counted from the bottom left."""

    def __init__(self, width: int, height: int) -> None:
        self._characters = [[" "] * width for _ in range(height)]
        self._styles = [[""] * width for _ in range(height)]

    def draw(self, dots: list[tuple[int, int]], curve: Curve) -> None:
        if curve.marker:
            for x, y in dots:
                self._put(x // 2, y // 4, curve.marker, curve.style)
            return
        bits: dict[tuple[int, int], int] = {}
        for x, (low, high) in _columns_of(dots).items():
            for y in range(0 if curve.filled else low, high + 1):
                cell = (x // 2, y // 4)
                bits[cell] = bits.get(cell, _BLANK) | _DOT_BITS[y % 4][x % 2]
        for (column, row), code in bits.items():
            self._put(column, row, chr(code), curve.style)

    def _put(self, column: int, row: int, character: str, style: str) -> None:
        self._characters[row][column] = character
        self._styles[row][column] = style

    def rows(self) -> Iterator[list[Segment]]:
        """Yield the rows from the top, with one segment for each run of a style."""
        for characters, styles in zip(reversed(self._characters), reversed(self._styles), strict=True):
            segments, start = [], 0
            for style, run in groupby(styles):
                end = start + len(list(run))
                segments.append(Segment("".join(characters[start:end]), Style.parse(style or "none")))
                start = end
            yield segments
