"""The top of the Cluster screen: a line for each type of GPU, and the columns of the partitions."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.geometry import clamp

from clusterq.app.cluster.demand_views import next_free_cell, waiting_cell
from clusterq.app.widgets.spans import Span
from clusterq.app.widgets.table import WIDE, Column
from clusterq.app.wording import brief_duration, dotted
from clusterq.base.text import printable
from clusterq.base.units import counted
from clusterq.services.gpu_demand import ClusterDemand
from clusterq.services.gpus import GpuSummary, PartitionGpus
from clusterq.slurm.gres import is_mig
from clusterq.views.gpus import gpu_bar, limits_in_words, partition_label

# The type, the count and the words, which matter more than a long bar.
_CELLS_BESIDE_A_BAR = 100


def partition_columns(
    rows: list[PartitionGpus], demand: ClusterDemand | None, now: float
) -> list[Column[PartitionGpus]]:
    name_width = clamp(max((len(row.partition.name) + 1 for row in rows), default=0), 9, 20)
    type_width = clamp(max((len(row.gpu_type or "") for row in rows), default=0), 4, 24)
    free_width = max([4, *(len(row.counts.free_of_total) for row in rows)])
    # What the columns that are always there take, with their gaps.
    taken = name_width + type_width + free_width + 7 + 14 + 10

    def free_nodes(row: PartitionGpus) -> str:
        return f"{row.counts.whole_nodes_free}/{len(row.counts.nodes)}"

    def waiting(row: PartitionGpus) -> list[Span]:
        return waiting_cell(demand.of(row), is_partial=demand.is_partial) if demand else []

    def max_time(row: PartitionGpus) -> str:
        seconds = row.partition.max_seconds
        return brief_duration(seconds) if seconds else "none"

    def limits(row: PartitionGpus) -> list[Span]:
        style = "dim" if row.partition.state == "UP" else "red"
        return [(limits_in_words(row.partition), style)]

    return [
        Column("PARTITION", lambda row: partition_label(row.partition), name_width),
        Column("GPU", lambda row: row.gpu_type or [("none", "dim")], type_width),
        Column("FREE", lambda row: row.counts.free_of_total if row.gpu_type else "", free_width, right=True),
        Column("", lambda row: gpu_bar(row.counts, 24), 24, needs=taken + 64),
        Column("FREE NODES", free_nodes, 10, right=True, needs=taken + 30),
        Column("WAITING", waiting, 7, right=True),
        Column("NEXT FREE", lambda row: next_free_cell(demand.of(row), now) if demand else "", 14),
        Column("MAX TIME", max_time, 8, right=True, needs=taken + 10),
        Column("LIMITS", limits, 6, share=1, needs=taken + 18),
    ]


def type_bars(summary: GpuSummary, demand: ClusterDemand | None, width: int) -> RenderableType:
    if not summary.types:
        return Text("This cluster has no GPUs.", "dim")
    grid = Table.grid(padding=(0, 2), expand=True)
    for justify in ("left", "left", "right"):
        grid.add_column(justify=justify, no_wrap=True)
    grid.add_column(no_wrap=True, ratio=1)
    for name, counts in summary.types.items():
        nodes = "MIG slices" if is_mig(name) else f"{counted(counts.whole_nodes_free, 'whole node')} free"
        note = Text(dotted(nodes, counts.withheld_in_words), "dim")
        of_type = demand.by_type.get(name) if demand else None
        if of_type and of_type.in_line.jobs and width >= WIDE:
            in_line = of_type.in_line
            note.append(f" · {counted(in_line.jobs, 'job')} in line for {in_line.amount:,}", "not dim yellow")
        grid.add_row(
            Text(printable(name), "bold"),
            Text.assemble(*gpu_bar(counts, clamp(width - _CELLS_BESIDE_A_BAR, 16, 60))),
            Text(counts.free_of_total, "bold green" if counts.free else "bold"),
            note,
        )
    return Group(grid, *(Text(printable(note), "yellow") for note in summary.notes))
