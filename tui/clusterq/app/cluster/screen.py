"""The Cluster screen: what is free, who holds the rest, who waits for it, and when it comes free."""

from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.geometry import clamp

from clusterq.app.cluster import demand_views
from clusterq.app.cluster.node_dialog import NodeDialog, node_facts
from clusterq.app.cluster.node_map import NodeMap
from clusterq.app.cluster.overview import partition_columns, type_bars
from clusterq.app.keys import bindings
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.screens import MainScreen, title
from clusterq.app.widgets.span_pane import SpanPane
from clusterq.app.widgets.table import TALL, WIDE
from clusterq.app.widgets.text_pane import TextPane
from clusterq.app.wording import error_view, node_state
from clusterq.runs.tracking import TrackedJob
from clusterq.services.gpu_demand import ClusterDemand
from clusterq.services.gpus import HIDDEN, GpuSummary, PartitionGpus
from clusterq.slurm.jobs import Job
from clusterq.views.gpus import MARKS

_BORDER_LINES = 2
_NODE_FACT_LINES = 6


class ClusterScreen(MainScreen):
    HELP = (
        "A GPU is free if a job could get it now. It is not available on a node that is down, drained, "
        "reserved, held for a queued job, powered off, or out of CPUs or memory. "
        "Where nodes are many, each is one figure: its free GPUs. A * marks the default partition. "
        "WAITING counts the jobs in line for those GPUs, without the held, dependent and over-limit ones. "
        "GPUs come free at their jobs' time limits, or sooner, and jobs in line get them first."
    )
    BINDINGS = bindings("cluster")
    AUTO_FOCUS = "#partitions"

    def __init__(self) -> None:
        super().__init__()
        self.types = TextPane(Text("Asking Slurm…", "dim"), id="types")
        self.partitions = RowList[PartitionGpus](
            [], lambda row: (row.partition.name, row.gpu_type), id="partitions"
        )
        self.holders, self.waiting = SpanPane(id="holders"), SpanPane(id="waiting")
        self.releases, self.forecast = SpanPane(id="releases"), SpanPane(id="forecast")
        self.map = NodeMap()
        self.about_node = TextPane(id="about-node")

    def compose_body(self) -> ComposeResult:
        yield self.types
        yield self.partitions
        with Horizontal(id="node-panes"):
            yield self.map
            yield self.about_node
        with Horizontal(id="demand-panes"):
            yield self.holders
            yield self.waiting
            yield self.releases
        yield self.forecast

    def on_mount(self) -> None:
        self.types.border_title, self.partitions.border_title = "GPUs", "Partitions"
        self.holders.border_title, self.waiting.border_title = "Held by", "Queue"
        self.releases.border_title = "Next to come free"
        self.forecast.border_subtitle = "if each job runs to its limit, and no other starts"
        legend = "  ".join(f"{mark} {meaning}" for meaning, (mark, _) in MARKS.items())
        self.types.border_subtitle = title(legend)
        self.app.cluster_changed.subscribe(self, lambda _: self._show_cluster())
        self._show_cluster()

    def on_resize(self) -> None:
        self._show_cluster()

    def _show_cluster(self) -> None:
        if not self.app.cluster.value:
            if error := self.app.cluster.error:
                self.types.show(error_view(error))
            return
        summary, demand, now = self.app.cluster.value.gpus, self._demand, self.app.sources.now()
        if summary.cluster.nodes:
            self.types.border_title = title(f"GPUs: {summary.free:,} of {summary.total:,} free")
            self.types.show(type_bars(summary, demand, self.app.size.width))
        else:
            self.types.show(Text(HIDDEN))
        self.partitions.when_empty = "Slurm shows you no partitions."
        self.partitions.show(summary.partitions, partition_columns(summary.partitions, demand, now))
        self._size_panes(summary, demand)

    @property
    def _demand(self) -> ClusterDemand | None:
        poller = self.app.polling.demand
        # Holders that are older than the nodes beside them would not add up.
        return None if poller.error else poller.value

    def _size_panes(self, summary: GpuSummary, demand: ClusterDemand | None) -> None:
        """Give the panes what the fullest partition needs, so that none changes size as the cursor moves."""
        height, is_wide = self.app.size.height, self.app.size.width >= WIDE
        nodes = max((len(row.counts.nodes) for row in summary.partitions), default=0)
        lines = 1
        for each in demand.by_partition.values() if demand else ():
            lines = max(lines, len(each.holders) + 1, len(each.reasons) + 1, len(each.releases) + 1)
        if height >= TALL:
            node_lines = clamp(nodes, _NODE_FACT_LINES if is_wide else 2, height // 5)
            self.query_one("#node-panes").styles.height = node_lines + _BORDER_LINES
            self.query_one("#demand-panes").styles.height = clamp(lines, 2, height // 7) + _BORDER_LINES
        else:
            # There is no forecast, so these two share the room.
            self.query_one("#node-panes").styles.height = f"{clamp(nodes, 3, 6) + _BORDER_LINES}fr"
            self.query_one("#demand-panes").styles.height = f"{clamp(lines, 3, 4) + _BORDER_LINES}fr"

    def on_row_list_moved(self) -> None:
        row = self.partitions.current
        if row:
            kind = f"{row.gpu_type} nodes" if row.gpu_type else "Nodes without GPUs"
            self.map.border_title = title(f"{kind} in {row.partition.name}")
            self.map.show(row.counts.nodes, row.gpu_type)
        elif self.app.cluster.value:
            self.map.show(self.app.cluster.value.gpus.cluster.nodes, None)
        self._show_demand(row)

    def _show_demand(self, row: PartitionGpus | None) -> None:
        everywhere, error = self._demand, self.app.polling.demand.error
        if not (row and everywhere):
            note = error.cause if error else "Asking Slurm…"
            for pane in (self.holders, self.waiting, self.releases, self.forecast):
                pane.say(note if row else "")
            return
        demand, now, me = everywhere.of(row), self.app.sources.now(), self.app.sources.job_feed.user
        unit, free, total = "GPU", row.counts.free, row.counts.total
        if not row.gpu_type:
            unit, total = "CPU", sum(node.cpus for node in row.counts.nodes)
            free = sum(node.free_cpus for node in row.counts.nodes)
        self.holders.border_title = title(f"{unit}s held by")
        self.holders.show(partial(demand_views.holder_lines, demand, total, me))
        self.waiting.show(partial(demand_views.queue_lines, demand, unit, is_partial=everywhere.is_partial))
        self.releases.show(partial(demand_views.release_lines, demand, now))
        self.forecast.border_title = title(
            f"Free {row.gpu_type or unit + 's'} in {row.partition.name}, from now on"
        )
        self.forecast.show(partial(demand_views.forecast_lines, demand, free, total, now))

    def on_node_map_moved(self) -> None:
        node = self.map.current
        self.about_node.border_title = title(node.name if node else "")
        self.about_node.show(node_facts(node) if node else "")
        if not self.about_node.display:
            self.map.border_subtitle = title(f"{node.name}: {node_state(node)}" if node else "")

    def action_switch(self) -> None:
        self.set_focus(self.partitions if self.map.has_focus else self.map)

    def action_zoom(self) -> None:
        self.map.zoom()

    def action_open(self) -> None:
        if self.focused is not self.map:
            self.set_focus(self.map)
        elif self.map.current:
            self.app.push_screen(NodeDialog(self.map.current), self._open_job)

    def _open_job(self, job: Job | None) -> None:
        if job:
            picked = TrackedJob(job, None, "squeue")
            self.attempt(self.app.open_job(self.app.latest(picked)))

    def action_shell(self) -> None:
        from clusterq.app.shell import allocate

        if row := self.partitions.current:
            self.attempt(allocate(self.app, row, self.map.current if self.map.has_focus else None))

    async def action_plan(self) -> None:
        row = self.partitions.current
        await self.app.open_form(row)
