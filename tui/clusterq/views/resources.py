"""What a job uses, and how well it used its request, the same on the command line and in the app."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from clusterq.base.units import counted, format_bytes, format_duration
from clusterq.telemetry.efficiency import Efficiency
from clusterq.telemetry.resources import GpuUse, NodeUse, Resources
from clusterq.views.meters import meter

if TYPE_CHECKING:
    from clusterq.workloads.remedy import Remedy

Item = TypeVar("Item")

_UNKNOWN = Text("-", "dim")
_NEARLY_FULL = 0.9
_LITTLE = 0.3
_ADVISED = {
    "resources.time": "time {}",
    "resources.mem": "memory {}",
    "resources.cpus_per_task": "CPUs a task {}",
}


class _Columns:
    """Rows that are never wrapped: the last columns go where there is no room, and any that has no value.

    A Table would take a second over a large job's thousands of cells.
    """

    def __init__(self, headings: Sequence[str], rows: list[list[Text]], left_out: str = "") -> None:
        table = [[Text(heading, "bold") for heading in headings], *rows]
        self._columns = []
        for column in zip(*table, strict=True):
            if any(cell.plain not in ("", _UNKNOWN.plain) for cell in column[1:]):
                self._columns.append(column)
        self._left_out = left_out

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths: list[int] = []
        for column in self._columns:
            width = max(cell.cell_len for cell in column) + 2
            if widths and sum(widths) + width - 2 > options.max_width:
                break
            widths.append(width)
        for row in zip(*self._columns, strict=True):
            line = Text(no_wrap=True, overflow="crop")
            for cell, width in zip(row, widths, strict=False):
                line.append(cell).append(" " * (width - cell.cell_len))
            line.rstrip()
            yield line
        if self._left_out:
            yield Text(self._left_out, "dim")


def _gauge(fraction: float | None, words: str, style: str, width: int = 6) -> Text:
    if fraction is None:
        return Text(words)
    return Text.assemble(*meter(fraction, width, style), " ", words)


def _memory(used: int | None, total: int | None, width: int = 6) -> Text:
    if used is None:
        return _UNKNOWN
    if not total:
        return Text(format_bytes(used))
    number, unit = format_bytes(used).split()
    share = number if format_bytes(total).endswith(f" {unit}") else f"{number} {unit}"
    style = "red" if used / total > _NEARLY_FULL else "magenta"
    return _gauge(used / total, f"{share}/{format_bytes(total)}", style, width)


def _rates(first: float | None, second: float | None) -> Text:
    if first is None or second is None:
        return _UNKNOWN
    return Text(f"{_short(first)}/{_short(second)}", "" if first or second else "dim")


def _short(count: float) -> str:
    number, unit = format_bytes(count).split()
    return number + unit[0].replace("B", "")


def _extremes(
    items: Sequence[Item], limit: int | None, load: Callable[[Item], float], noun: str
) -> tuple[list[Item], str]:
    """Return the least and the most busy items, in their own order, and a line on the rest."""
    if limit is None or len(items) <= limit:
        return list(items), ""
    ranked = sorted(range(len(items)), key=lambda position: load(items[position]))
    positions = sorted(ranked[: limit - limit // 2] + ranked[len(items) - limit // 2 :])
    kept = [items[position] for position in positions]
    return kept, f"The {limit} least and most busy of {len(items):,} {noun}."


def nodes_view(resources: Resources, limit: int | None = None) -> RenderableType:
    nodes, left_out = _extremes(resources.nodes, limit, lambda node: node.cpu_percent, "nodes")
    headings = ("NODE", "CPUS BUSY", "MEMORY", "IB IN/OUT", "NET IN/OUT", "READ/WRITE")
    return _Columns(headings, list(map(_node_row, nodes)), left_out)


def _node_row(node: NodeUse) -> list[Text]:
    busy = node.cpu_percent / 100
    cpu = _gauge(busy / node.cpus, f"{busy:.1f}/{node.cpus}", "cyan") if node.cpus else Text(f"{busy:.1f}")
    return [
        Text(node.host),
        cpu,
        _memory(node.memory_bytes, node.memory_limit_bytes),
        _rates(node.infiniband_receive_rate, node.infiniband_send_rate),
        _rates(node.network_receive_rate, node.network_send_rate),
        _rates(node.disk_read_rate, node.disk_write_rate),
    ]


def gpus_view(resources: Resources, limit: int | None = None) -> RenderableType:
    gpus, left_out = _extremes(resources.gpus, limit, lambda gpu: gpu.util_percent or 0, "GPUs")
    headings = ("GPU", "USE", "MEMORY", "POWER", "TEMP", "THROTTLED BY", "MODEL")
    return _Columns(headings, list(map(_gpu_row, gpus)), left_out)


def _gpu_row(gpu: GpuUse) -> list[Text]:
    use = power = heat = _UNKNOWN
    if gpu.util_percent is not None:
        share = gpu.util_percent / 100
        use = _gauge(share, f"{gpu.util_percent:3.0f}%", "yellow" if share < _LITTLE else "green")
    if gpu.power_watts is not None:
        limit = f"/{gpu.power_limit_watts:.0f}" if gpu.power_limit_watts else ""
        power = Text(f"{gpu.power_watts:.0f}{limit} W")
    if gpu.temperature_celsius is not None:
        heat = Text(f"{gpu.temperature_celsius:.0f}°C", "red" if "temperature" in gpu.throttling else "")
    memory = _memory(gpu.memory_bytes, gpu.memory_total_bytes)
    throttling = Text(", ".join(gpu.throttling), "yellow")
    return [Text(f"{gpu.host}:{gpu.label}"), use, memory, power, heat, throttling, Text(gpu.name, "dim")]


def ranks_view(resources: Resources, limit: int | None = 32) -> RenderableType:
    ranks, left_out = _extremes(resources.ranks, limit, lambda rank: rank.cpu_percent, "ranks")
    rows = []
    for rank in ranks:
        words = (rank.rank, rank.host, f"{rank.cpu_percent:.0f}%", format_bytes(rank.memory_bytes))
        disk = _rates(rank.disk_read_rate, rank.disk_write_rate)
        rows.append(
            [*(Text(str(word)) for word in words), disk, Text(str(rank.processes)), Text(str(rank.pid))]
        )
    return _Columns(("RANK", "NODE", "CPU", "MEMORY", "READ/WRITE", "PROCESSES", "PID"), rows, left_out)


def efficiency_view(efficiency: Efficiency, advice: "Remedy | None" = None) -> RenderableType:
    rows = Table.grid(padding=(0, 2))
    rows.add_column(style="bold", no_wrap=True)
    rows.add_column(no_wrap=True)
    rows.add_column()
    for name, fraction, words, is_limit in _efficiency_rows(efficiency):
        gauge = _UNKNOWN
        if fraction is not None:
            style = "yellow" if fraction < _LITTLE else "green"
            if is_limit and fraction > _NEARLY_FULL:
                style = "red"
            gauge = _gauge(fraction, f"{fraction:4.0%}", style, 12)
        rows.add_row(name, gauge, words)
    if not advice:
        return rows
    changes = ", ".join(_ADVISED[key].format(value) for key, value in advice.changes.items())
    return Group(rows, Text(), Text.assemble(("Next time, ask for ", "bold"), f"{changes}."))


def _efficiency_rows(use: Efficiency) -> list[tuple[str, float | None, str, bool]]:
    """Return each row's name, share and words, and whether a job dies where that share is full."""
    time = format_duration(use.elapsed_seconds)
    if use.time_limit_seconds:
        time += f" of {format_duration(use.time_limit_seconds)}"
    given = f" of {use.cpus:g}" if use.cpus else ""
    cpus = f"{use.cpu_percent / 100:.1f}{given} busy on a node, {use.cpu_peak_percent / 100:.1f} at most"
    memory = _peak(use.memory_peak_bytes, use.memory_limit_bytes)
    rows = [
        ("Time", use.time_fraction, time, True),
        ("CPUs", use.cpu_fraction, cpus, False),
        ("Memory", use.memory_fraction, memory, True),
    ]
    if use.gpus:
        share = None if use.gpu_util_percent is None else use.gpu_util_percent / 100
        words = "not reported" if share is None else f"the mean of {counted(use.gpus, 'GPU')}"
        if use.unused_gpus:
            words += f"; {use.unused_gpus} more than it ever used"
        rows.append(("GPU use", share, words, False))
    if use.gpu_memory_peak_bytes is not None:
        words = _peak(use.gpu_memory_peak_bytes, use.gpu_memory_total_bytes)
        rows.append(("GPU memory", use.gpu_memory_fraction, words, False))
    return rows


def _peak(used: int, total: int | None) -> str:
    return f"{format_bytes(used)}{f' of {format_bytes(total)}' if total else ''} at its peak"
