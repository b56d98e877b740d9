"""The Resources tab: curves of what the job uses, above the figures of its nodes, GPUs and ranks."""

from rich.text import Text

from clusterq.app.job.live_tab import ChoosingTab
from clusterq.app.job.panes.use_curves import count_use_curves, use_rows
from clusterq.app.keys import bindings, tab_bindings
from clusterq.app.widgets.boxes import FRAME_LINES, Box, Row, fitted_row, height_of
from clusterq.app.widgets.table import WIDE
from clusterq.app.wording import dotted, moment
from clusterq.telemetry.resources import NodeUse, Resources
from clusterq.views.resources import gpus_view, nodes_view, ranks_view

_MOST_NODE_LINES = 8
_HEADING_LINES = 1
_SHORTEST_CURVES = 7


class ResourcesTab(ChoosingTab):
    CHOICES_A_PAGE = 16
    HELP = (
        "What the job uses. Up and down choose one node, or all. For all, a curve is the mean of the nodes or "
        "GPUs, and the highest for memory and temperature. A job without an agent is sampled once when this tab "
        "is first shown."
    )
    BINDINGS = [*tab_bindings("resources"), *bindings("move")]  # noqa: RUF012

    # 0 stands for all nodes, and 1 for the first.
    _choice = 0
    _has_sampled = False

    @property
    def _samples(self) -> tuple[NodeUse, ...]:
        return (self.live.reading.resources or self.live.reading.sampled).nodes

    def reload(self) -> None:
        super().reload()
        has_looked = self.live.reading.log_lines is not None
        if has_looked and self.can_sample and not self._has_sampled:
            self._has_sampled = True
            self.action_sample()
            self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.can_sample if action == "sample" else True

    def lay_out(self, width: int, height: int) -> list[Row]:
        live, nodes = self.live, self._samples
        if not nodes:
            return [fitted_row([Box("Resources", Text(self._why_empty(), "dim"))], width, height)]
        choice = min(self._choice, len(nodes))
        chosen = nodes[choice - 1 : choice] if choice else nodes
        history = live.reading.history
        if choice and live.reading.resources:
            history = live.resources_reader.node_totals(chosen[0].host)
        room = height - _SHORTEST_CURVES if count_use_curves(history) else height

        node_lines = min(max(room // 3 - FRAME_LINES, 1), _MOST_NODE_LINES)
        figure = f"{chosen[0].host}, {choice} of {len(nodes)}" if choice else f"all {len(nodes)}"
        when = f"sampled at {moment(Resources(nodes).time, self.app.sources.now())}"
        note = dotted(when, "↑↓ choose a node" if len(nodes) > 1 else "")
        table = nodes_view(Resources(chosen[:node_lines]))
        box = Box("Nodes", table, [(figure if len(nodes) > 1 else "", "bold")], [(note, "dim")])
        most_lines = min(room, max(height // 3, 6))
        parts = self._parts(chosen, most_lines)
        if width >= WIDE and len(parts) == 1:
            tables = [fitted_row([box, *parts], width, most_lines)]
        else:
            tables = [fitted_row([box], width, room)]
            left = min(room - height_of(tables), most_lines)
            if parts and left > FRAME_LINES + _HEADING_LINES:
                tables.append(fitted_row(parts if width >= WIDE else parts[:1], width, left))
        return use_rows(history, Resources(chosen), width, height - height_of(tables), most_rows=4) + tables

    def _parts(self, nodes: tuple[NodeUse, ...], room: int) -> list[Box]:
        """Return the tables of GPUs and ranks. Only as many nodes as can be seen are laid out."""
        seen, count = [], 0
        for node in nodes:
            if count <= room:
                seen.append(node)
                count += max(len(node.gpus), len(node.ranks), 1)
        resources, boxes = Resources(tuple(seen)), []
        if resources.gpus:
            boxes.append(Box("GPUs", gpus_view(resources)))
        if resources.ranks:
            boxes.append(Box("Ranks", ranks_view(resources, limit=None)))
        return boxes

    def _why_empty(self) -> str:
        job, reading = self.tracked.job, self.live.reading
        if reading.is_sampling:
            return "Sampling through a step beside the job's own…"
        if reading.log_lines is None:
            return "Reading…"
        if job.has_ended:
            return (
                "The job left no samples. Those that clusterq launches do, unless their agent is turned off."
            )
        if job.state != "RUNNING":
            return "There are samples once the job runs."
        if self.can_sample:
            return f"There is no sample; {self.app.key_for('resources.sample')} takes one."
        return "Only the job's owner can sample it."

    def _choose(self, step: int) -> None:
        count = len(self._samples)
        self._choice = min(max(self._choice + step, 0), count if count > 1 else 0)
        self.reload()

    def _choice_count(self) -> int:
        return len(self._samples)
