"""A job's metrics as curves and a table."""

import math
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from clusterq.base.text import printable
from clusterq.base.units import format_duration
from clusterq.telemetry import names
from clusterq.telemetry.metrics import Metrics, Progress, Series
from clusterq.views.meters import sparkline
from clusterq.views.plot import Curve, Plot

_MAX_WIDTH = 120
_TREND_CELLS = 20


def metrics_view(metrics: Metrics, chosen: Sequence[Series] = ()) -> RenderableType:
    """Draw the chosen series. With none, draw the loss, learning rate and throughput, and list every series."""
    parts: list[RenderableType] = []
    if metrics.progress:
        parts += [progress_line(metrics.progress), Text()]
    main = [series for series in (metrics.loss, metrics.learning_rate, metrics.throughput) if series]
    drawn = chosen or main or list(metrics.series.values())[:2]
    for series in drawn:
        curves = [Curve(series.points, marker="•" if len(series.points) == 1 else "")]
        title = Text.assemble((printable(series.name), "bold cyan"), f" {_number(series.last)}")
        if series is metrics.loss and not chosen and (held_out := _evaluation_loss(metrics)):
            curves.append(Curve(held_out.points, "magenta", "•"))
            title.append(f"   • {printable(held_out.name)}", "bold magenta")
            title.append(f" {_number(held_out.last)}")
        if not_finite := [step for step, value in series.points if not math.isfinite(value)]:
            title.append(f"   not finite at step {not_finite[0]:,}", "bold red")
        height = 10 if chosen or series is drawn[0] else 4
        parts += [title, Plot(curves, height, max_width=_MAX_WIDTH, x_label="{:,.0f}".format), Text()]
    if not chosen:
        parts.append(_table(list(metrics.series.values())))
    return Group(*parts)


def _evaluation_loss(metrics: Metrics) -> Series | None:
    name = names.choose_loss({series.name: len(series.points) for series in metrics.evaluations})
    return metrics.series[name] if name and metrics.series[name] is not metrics.loss else None


def progress_line(progress: Progress) -> Text:
    words = [f"{progress.unit.capitalize()} {progress.step:,}"]
    if progress.total:
        words[0] += f" of {progress.total:,} ({progress.step * 100 // progress.total}%)"
    if progress.seconds_per_step:
        words.append(f"{progress.seconds_per_step:.3g} s each")
    if progress.eta_seconds:
        words.append(f"{format_duration(progress.eta_seconds)} left")
    return Text(", ".join(words), "bold")


def _table(all_series: list[Series]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("SERIES", overflow="fold")
    for heading in ("LAST", "MIN", "MAX"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("TREND", no_wrap=True)
    for series in all_series:
        finite = list(filter(math.isfinite, series.values))
        numbers = (series.last, min(finite, default=math.nan), max(finite, default=math.nan))
        trend = Text(sparkline(series.points, _TREND_CELLS), "magenta" if series.is_evaluation else "cyan")
        table.add_row(Text(printable(series.name)), *map(_number, numbers), trend)
    return table


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e10 else f"{value:.4g}"
