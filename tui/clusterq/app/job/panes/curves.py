"""A metric's curve in a box."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from clusterq.app.widgets.boxes import FRAME_LINES, Box
from clusterq.app.widgets.spans import Span
from clusterq.telemetry.metrics import Metrics, Series
from clusterq.views.plot import Curve, Plot, Point, short_number, smoothed

# A box's border, and the labels of the steps.
AROUND_A_PLOT = FRAME_LINES + 1


class CurveView(NamedTuple):
    """How the user looks at curves."""

    # The steps in sight, or all.
    window: tuple[float, float] | None = None
    log_scale: bool = False
    smoothing: float = 0


def colour_of(series: Series, metrics: Metrics) -> str:
    if series.is_evaluation:
        return "yellow"
    if series == metrics.loss:
        return "cyan"
    return "green" if series == metrics.throughput else "magenta"


def last_value(series: Series, colour: str) -> Span:
    return short_number(series.last, 4), f"bold {colour if math.isfinite(series.last) else 'red'}"


def _step_label(step: float) -> str:
    return f"{round(step):,}"


def _in_sight(points: Sequence[Point], view: CurveView) -> Sequence[Point]:
    if not view.window:
        return points
    first, last = view.window
    return [point for point in points if first <= point[0] <= last]


def _plot(curves: list[Curve], height: int, view: CurveView) -> RenderableType:
    values = [value for curve in curves for _, value in curve.points if math.isfinite(value)]
    if not values:
        return Text("No finite value in these steps.", "dim")
    if view.log_scale and max(values) <= 0:
        return Text("No value is above zero, as a log scale needs.", "dim")
    return Plot(curves, height - AROUND_A_PLOT, x_label=_step_label, log_y=view.log_scale)


def curve_box(
    series: Series, metrics: Metrics, height: int, view: CurveView, evaluation: Series | None = None
) -> Box:
    """Return a series' box, with its last value in the border. An evaluation is drawn over it."""
    colour = colour_of(series, metrics)
    points = _in_sight(series.points, view)
    curves = [Curve(points, colour)]
    # An evaluation is a mean already, and so sparse that an average would lag far behind it.
    if view.smoothing and not series.is_evaluation:
        # From the first step on, so that the average does not depend on the zoom.
        average = _in_sight(smoothed(series.points, view.smoothing), view)
        curves = [Curve(points, f"dim {colour}"), Curve(average, colour)]
    figure = [last_value(series, colour)]
    if evaluation:
        curves.append(Curve(_in_sight(evaluation.points, view), "yellow", marker="•"))
        figure += [(f"  • {evaluation.name} ", "yellow"), last_value(evaluation, "yellow")]
    note: list[Span] = []
    broken = [step for step, value in points if not math.isfinite(value)]
    if broken:
        note = [(f"not finite at step {_step_label(broken[0])}", "red")]
    return Box(series.name, _plot(curves, height, view), figure, note)


def main_curves(metrics: Metrics, count: int, height: int) -> list[Box]:
    """Return the loss and the throughput, and then whichever other metrics there is room for."""
    chosen = {series.name: series for series in (metrics.loss, metrics.throughput) if series}
    losses = [series for series in metrics.evaluations if "loss" in series.name.lower()]
    evaluation = losses[0] if losses and metrics.loss and losses[0] != metrics.loss else None
    for series in metrics.series.values():
        # A constant, such as a fixed learning rate, would take the room from the loss.
        if series != evaluation and any(value != series.last for _, value in series.points):
            chosen.setdefault(series.name, series)
    boxes = []
    for series in list(chosen.values())[:count]:
        over_it = evaluation if series == metrics.loss else None
        boxes.append(curve_box(series, metrics, height, CurveView(), over_it))
    return boxes
