"""Curves of what a job has used over its life."""

import time
from collections.abc import Callable
from typing import NamedTuple

from clusterq.app.job.panes.curves import AROUND_A_PLOT
from clusterq.app.widgets.boxes import Box, Row, shares
from clusterq.base.units import format_bytes
from clusterq.telemetry.resources import History, Resources
from clusterq.views.plot import Curve, Plot

_CURVE_WIDTH, _CURVE_HEIGHT = 50, 7


class _Chart(NamedTuple):
    title: str
    # The history's series, each with what the border calls it.
    series: dict[str, str]
    colour: str
    label: Callable[[float], str]
    reaches: float = 1


def _percent(value: float) -> str:
    return f"{value:.0f}%"


def _cores(percent: float) -> str:
    return f"{percent / 100:.{2 if percent < 100 else 1}f}"


def _rate(value: float) -> str:
    return f"{format_bytes(value)}/s"


def _in_and_out(title: str, name: str) -> _Chart:
    return _Chart(title, {f"{name}_receive_rate": "in ", f"{name}_send_rate": "out "}, "cyan", _rate, 1024)


# The most telling first.
_CHARTS = (
    _Chart("GPU use", {"gpu_util_percent": ""}, "green", _percent, 100),
    _Chart("GPU memory", {"gpu_memory_bytes": ""}, "magenta", format_bytes),
    _Chart("CPU cores busy", {"cpu_percent": ""}, "blue", _cores, 10),
    _Chart("Memory", {"memory_bytes": ""}, "magenta", format_bytes),
    _Chart("GPU power", {"gpu_power_watts": ""}, "yellow", "{:.0f} W".format),
    _Chart("GPU temperature", {"gpu_temperature_celsius": ""}, "red", "{:.0f}°C".format),
    _in_and_out("InfiniBand", "infiniband"),
    _in_and_out("Network", "network"),
    _Chart("Disk", {"disk_read_rate": "read ", "disk_write_rate": "write "}, "cyan", _rate, 1024),
)


def _charts_in(history: History) -> list[_Chart]:
    return [chart for chart in _CHARTS if any(len(history.series.get(name, ())) > 1 for name in chart.series)]


def count_use_curves(history: History) -> int:
    return len(_charts_in(history))


def _clock(span: float) -> Callable[[float], str]:
    form = "%H:%M:%S"
    if span > 600:
        form = "%H:%M" if span < 86400 else "%b %d %H:%M"
    return lambda seconds: time.strftime(form, time.localtime(seconds))


def _curve_boxes(charts: list[_Chart], history: History, limits: dict[str, int], height: int) -> list[Box]:
    boxes = []
    for chart in charts:
        curves = []
        figure: list[tuple[str, str]] = []
        for (name, word), colour in zip(chart.series.items(), (chart.colour, "yellow"), strict=False):
            if points := history.series.get(name):
                curves.append(Curve(points, colour, filled=len(chart.series) == 1))
                figure.append(
                    (f"{'  ' if figure else ''}{word}{chart.label(points[-1][1])}", f"bold {colour}")
                )
        drawn = curves[0].points
        # A limit far above the use would leave the chart empty.
        limit, peak = limits.get(chart.title, 0), max(value for _, value in drawn)
        top = min(limit, 2 * peak) if limit else chart.reaches
        clock = _clock(drawn[-1][0] - drawn[0][0])
        plot = Plot(
            curves,
            height - AROUND_A_PLOT,
            None,
            clock,
            chart.label,
            y_reaches=(0, top),
        )
        boxes.append(Box(chart.title, plot, figure))
    return boxes


def _limits(resources: Resources) -> dict[str, int]:
    """Return what there is of each kind of memory, which is where its chart ends."""
    return {
        "Memory": max((node.memory_limit_bytes or 0 for node in resources.nodes), default=0),
        "GPU memory": max((gpu.memory_total_bytes or 0 for gpu in resources.gpus), default=0),
    }


def use_rows(history: History, resources: Resources, width: int, height: int, most_rows: int) -> list[Row]:
    """Return as many of the curves of use as there is room for, in rows that fill the height."""
    charts = _charts_in(history)
    if not charts:
        return []
    columns = max(width // _CURVE_WIDTH, 2)
    row_count = max(min(-(-len(charts) // columns), most_rows, height // _CURVE_HEIGHT), 1)
    counts = shares(min(len(charts), columns * row_count), row_count)
    rows = []
    for count, row_height in zip(counts, shares(height, row_count), strict=True):
        rows.append(Row(_curve_boxes(charts[:count], history, _limits(resources), row_height), row_height))
        charts = charts[count:]
    return rows
