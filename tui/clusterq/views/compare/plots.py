"""Several runs in one plot. Each has a letter, on its curve and in the legend, so no colour is needed."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from string import ascii_uppercase
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from clusterq.base.text import printable
from clusterq.services.compare.comparison import ComparedRun
from clusterq.services.compare.results import KL, PERPLEXITY, SIZE
from clusterq.telemetry import names
from clusterq.views.compare.cells import metric_text, size_text
from clusterq.views.plot import Curve, Plot, Point, smoothed

LETTERS = ascii_uppercase
_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
CURVES_UNASKED = len(_COLOURS)
# A loss that is this many times the usual first loss has exploded, and would flatten every other curve.
_EXPLODED = 3
_LABEL_CELLS = 48
_POINTS_TO_SMOOTH = 100


def colour_of(letter: str) -> str:
    return _COLOURS[LETTERS.index(letter) % len(_COLOURS)]


class Trace(NamedTuple):
    letter: str
    run: ComparedRun
    points: Mapping[str, Sequence[Point]]


class PlotOptions(NamedTuple):
    log_scale: bool = False
    # Several noisy curves in one plot are a blur.
    smoothing: float = 0.9
    # Each level halves the steps in sight, towards the last.
    zoom: int = 0


class Drawing(NamedTuple):
    plot: RenderableType
    # What the reader has to know of it.
    note: str = ""


def curves_plot(traces: Sequence[Trace], metric: str, height: int, options: PlotOptions) -> Drawing:
    """Draw the metric of each run. The first trace lies on top."""
    lines, notes = {}, []
    for trace in traces:
        points = [point for point in trace.points.get(metric, ()) if math.isfinite(point[1])]
        if points:
            lines[trace.letter] = points
    # An evaluation is a mean already, and an average would lag far behind a curve of few points.
    is_dense = any(len(points) >= _POINTS_TO_SMOOTH for points in lines.values())
    if options.smoothing and is_dense and not names.is_evaluation(metric):
        lines = {letter: smoothed(points, options.smoothing) for letter, points in lines.items()}
        notes.append(f"smoothing {options.smoothing}")
    if not lines:
        return Drawing(Text(f"These runs have no finite value of {printable(metric)}.", "dim"))
    goals = {trace.run.scores[metric].goal for trace in traces if metric in trace.run.scores}
    may_explode = "min" in goals and not options.log_scale
    ceiling = _ceiling(list(lines.values())) if may_explode else math.inf
    if any(value > ceiling for points in lines.values() for _, value in points):
        notes.append(f"cut off at {metric_text(metric, ceiling)}")
    first = min(points[0][0] for points in lines.values())
    last = max(points[-1][0] for points in lines.values())
    start = last - (last - first) / 2**options.zoom
    curves, labels = [], []
    for number, (letter, points) in enumerate(lines.items()):
        seen = [(step, min(value, ceiling)) for step, value in points if step >= start]
        if options.log_scale:
            seen = [point for point in seen if point[1] > 0]
        if seen:
            # Curves often end in one place, so each is also labelled where no other is.
            apart = seen[len(seen) * (2 * number + len(lines)) // (4 * len(lines))]
            curves.append(Curve(seen, colour_of(letter)))
            labels.append(Curve([apart, seen[-1]], f"bold {colour_of(letter)}", marker=letter))
    if not curves:
        return Drawing(Text("No value is above zero, as a log scale needs.", "dim"))
    layers = [*reversed(curves), *reversed(labels)]
    return Drawing(Plot(layers, height, x_label="{:,.0f}".format, log_y=options.log_scale), ", ".join(notes))


def _ceiling(lines: list[list[Point]]) -> float:
    """Return the highest value to draw: that of the runs which did not explode."""
    first_values = [points[0][1] for points in lines]
    if min(first_values) <= 0 or min(map(len, lines)) < 2:
        return math.inf
    # Runs that all rise have no outlier among them.
    usual = max(median(first_values), min(points[-1][1] for points in lines))
    highs = [max(value for _, value in points) for points in lines]
    tame = [high for high in highs if high <= _EXPLODED * usual]
    return max([*tame, usual]) if tame else _EXPLODED * usual


def quality_metric(runs: Sequence[ComparedRun]) -> str | None:
    """Return what to plot against size. A report of an early release has only a perplexity."""
    for metric in (KL, PERPLEXITY):
        if any(SIZE in run.scores and metric in run.scores for run in runs):
            return metric
    return None


def size_plot(runs: Sequence[ComparedRun], letters: Mapping[str, str], metric: str, height: int) -> Drawing:
    """Draw size against quality, with a line through the exports that no other beats in both."""
    points = {}
    for run in runs:
        if SIZE in run.scores and metric in run.scores and math.isfinite(run.scores[metric].last):
            points[run.key] = (run.scores[SIZE].last, run.scores[metric].last)
    if not points:
        return Drawing(Text("None of these runs has a report yet.", "dim"))
    frontier: list[Point] = []
    for point in sorted(points.values()):
        if not frontier or point[1] < frontier[-1][1]:
            frontier.append(point)
    curves = [Curve(frontier, "dim"), Curve(list(points.values()), "", marker="•")]
    for key, letter in reversed(list(letters.items())):
        if key in points:
            curves.append(Curve([points[key]], f"bold {colour_of(letter)}", marker=letter))
    log_y = metric == KL and all(value > 0 for _, value in points.values())
    plot = Plot(curves, height, x_label=size_text, log_y=log_y)
    return Drawing(plot, "lower left is better")


def legend(entries: Sequence[tuple[str, ComparedRun]], width: int) -> list[Text]:
    """Return lines that name each letter's run by what sets it apart from the others in the plot."""
    differing = []
    for name in dict.fromkeys(name for _, run in entries for name in run.params):
        if len(entries) == 1 or len({run.params.get(name) for _, run in entries}) > 1:
            differing.append(name)
    lines = [Text()]
    for letter, run in entries:
        words = [f"{name}={run.params[name]}" for name in differing if name in run.params]
        label = Text(printable(" ".join(words) or f"{run.tracked.job.id} {run.tracked.job.name}"))
        label.truncate(min(_LABEL_CELLS, width - 2), overflow="ellipsis")
        entry = Text.assemble((letter, f"bold {colour_of(letter)}"), " ", label)
        if lines[-1] and lines[-1].cell_len + 3 + entry.cell_len > width:
            lines.append(Text())
        lines[-1].append("   " if lines[-1] else "").append(entry)
    return lines
