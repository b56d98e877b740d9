"""The headings and the cells of a comparison's table."""

import math

from clusterq.base.units import format_duration
from clusterq.services.compare.columns import Column
from clusterq.services.compare.comparison import ComparedRun
from clusterq.services.compare.results import SIZE
from clusterq.views.plot import short_number

MISSING = "-"
WINNER = "*"
_HEADINGS = {"job_id": "job", "seconds": "time", SIZE: "size"}


def heading(column: Column) -> str:
    return _HEADINGS.get(column.key, column.key)


def shortened(text: str, length: int) -> str:
    """Cut out the middle, since long values such as paths mostly differ at their end."""
    if len(text) <= length:
        return text
    start = length // 3
    return f"{text[:start]}…{text[start + 1 - length :]}"


def size_text(size: float) -> str:
    """Return a size with three digits, since exports may differ by little."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"


def metric_text(metric: str, value: float) -> str:
    return size_text(value) if metric == SIZE else short_number(value, 4)


def cell(column: Column, run: ComparedRun, *, is_winner: bool = False) -> tuple[str, str]:
    """Return a cell's text and its style. Neither a winner nor a diverged run needs colour to be seen."""
    value = column.value(run)
    if value is None:
        return MISSING, "dim"
    if isinstance(value, str):
        return value or '""', ""
    at_least = "" if run.time.is_whole else "≥"
    if column.kind == "time":
        return at_least + format_duration(value), ""
    if column.kind == "gpu_hours":
        return at_least + (f"{value:,.0f}" if value >= 100 else f"{value:.3f}"[:5].rstrip(".")), ""
    if column.kind == "step":
        return f"{value:,}", ""
    text = metric_text(column.metric, value)
    if not math.isfinite(value):
        return text, "bold red"
    return (WINNER + text, "bold green") if is_winner else (text, "")
