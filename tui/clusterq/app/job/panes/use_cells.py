"""What a job uses now: its GPUs or ranks as cells."""

from collections.abc import Sequence

from clusterq.app.job.panes.cells import IDLE_PERCENT, Cell, CellGrid, NodeCells, cpu_colour, gpu_colour
from clusterq.app.widgets.boxes import FRAME_COLUMNS, FRAME_LINES, Box, Row, lines
from clusterq.app.wording import dotted
from clusterq.base.units import GIB, counted, format_bytes
from clusterq.telemetry.alerts import Alert
from clusterq.telemetry.resources import GpuUse, NodeUse, RankUse, Resources, mean_of
from clusterq.views.plot import short_number

_TROUBLE = {"rank-stuck": "stuck", "straggler": "slow"}


def _gpu_cell(gpu: GpuUse) -> Cell:
    memory = ""
    if gpu.memory_bytes is not None and gpu.memory_total_bytes:
        memory = f"{gpu.memory_bytes / GIB:2.0f}/{gpu.memory_total_bytes / GIB:.0f} GiB"
    power = "" if gpu.power_watts is None else f"{gpu.power_watts:3.0f} W"
    heat = "" if gpu.temperature_celsius is None else f"{gpu.temperature_celsius:.0f}°C"
    detail = " ".join(filter(None, (memory, power, heat)))
    return Cell(f"GPU {gpu.label}", gpu.util_percent, detail, "throttled" if gpu.throttling else "")


def _rank_cell(rank: RankUse, troubles: dict[int | None, str]) -> Cell:
    return Cell(
        f"rank {rank.rank}", rank.cpu_percent, format_bytes(rank.memory_bytes), troubles.get(rank.rank, "")
    )


def _cpu_cells(node: NodeUse, troubles: dict[int | None, str]) -> list[Cell]:
    ranks = [_rank_cell(rank, troubles) for rank in node.ranks]
    return ranks or [Cell("CPU", node.cpu_percent, format_bytes(node.memory_bytes))]


def _gpu_summary(gpus: list[GpuUse]) -> str:
    mean = mean_of(gpu.util_percent for gpu in gpus)
    idle = sum(gpu.util_percent is not None and gpu.util_percent < IDLE_PERCENT for gpu in gpus)
    throttled = sum(bool(gpu.throttling) for gpu in gpus)
    watts = sum(gpu.power_watts or 0 for gpu in gpus)
    return dotted(
        "" if mean is None else f"{mean:.0f}% in use",
        f"{idle} idle" if idle else "",
        f"{throttled} throttled" if throttled else "",
        f"{short_number(watts)}W" if watts else "",
    )


def _node_summary(nodes: Sequence[NodeUse]) -> str:
    cpus = sum(node.cpus or 0 for node in nodes)
    busy = sum(node.cpu_percent for node in nodes) / 100
    fullest = max(nodes, key=lambda node: (node.memory_fraction or 0, node.memory_bytes))
    limit = f" of {format_bytes(fullest.memory_limit_bytes)}" if fullest.memory_limit_bytes else ""
    return dotted(
        f"{busy:,.1f} of {cpus:,} cores" if cpus else f"{busy:,.1f} cores",
        f"memory {format_bytes(fullest.memory_bytes)}{limit}{' a node' if len(nodes) > 1 else ''}",
    )


def cells_row(resources: Resources, alerts: list[Alert], note: str, width: int, max_height: int) -> Row:
    """Return a cell for each GPU, or for each rank's CPU where no GPU is sampled."""
    flagged = {alert.host for alert in alerts if alert.kind in _TROUBLE}
    troubles = {alert.rank: _TROUBLE[alert.kind] for alert in alerts if alert.kind in _TROUBLE}
    gpus, nodes = resources.gpus, []
    for node in resources.nodes:
        cells = [_gpu_cell(gpu) for gpu in node.gpus] if gpus else _cpu_cells(node, troubles)
        # Where the rank itself is marked, its node need not be.
        is_flagged = node.host in flagged and (bool(gpus) or not any(cell.trouble for cell in cells))
        nodes.append(NodeCells(node.host, cells, is_flagged))
    inside, max_lines = width - FRAME_COLUMNS, max(max_height - FRAME_LINES, 1)
    rows, legend = CellGrid(nodes, gpu_colour if gpus else cpu_colour, inside).lines(max_lines)
    where = counted(len(nodes), "node")
    if gpus:
        title, figure = f"{counted(len(gpus), 'GPU')} on {where}", _gpu_summary(gpus)
        note = dotted(legend, note) or _node_summary(resources.nodes)
    else:
        title, figure, note = (
            f"CPU on {where}",
            _node_summary(resources.nodes),
            dotted(legend, note) or "% of a core",
        )
    box = Box(title, lines(rows, inside), [(figure, "")], [(note, "dim")])
    return Row([box], min(len(rows), max_lines) + FRAME_LINES)
