"""Nodes by name with a mark for each GPU, as a list or a grid; where there are many, as one figure each."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from textual import events
from textual.message import Message
from textual.strip import Strip

from clusterq.app.keys import bindings
from clusterq.app.widgets.line_view import LineView
from clusterq.app.widgets.spans import Span, fit, strip_of
from clusterq.app.wording import node_reason, node_state
from clusterq.services.gpus import gpu_counts_of
from clusterq.slurm.cluster import Node
from clusterq.views.gpus import MARKS, gpu_bar

_MOST_MARKS = 8
_LONGEST_NAME = 24
# So many nodes are sample enough for how many GPUs a node has.
_SAMPLED_NODES = 100
# A digit or a mark, and a space.
_FIGURE_WIDTH = 2
_STATE_WIDTH = 16


class _Grid(NamedTuple):
    label_width: int  # Only rows of figures have a label, which is the name of their first node.
    cell_width: int
    columns: int


class NodeMap(LineView, can_focus=True):
    """It takes the roomiest of three layouts that shows every node: a list, a grid of names, a grid of figures."""

    BINDINGS = bindings("move", "sideways")
    COMPONENT_CLASSES: ClassVar[set[str]] = {"node-map--cursor"}

    class Moved(Message):
        pass

    def __init__(self) -> None:
        super().__init__(id="nodes")
        self.nodes: Sequence[Node] = []
        self.cursor = 0
        self._gpu_type: str | None = None
        self._name_width = self._marks = 0
        self._by_name: bool | None = None  # None: if they all fit.
        self._grid = _Grid(0, 1, 1)

    @property
    def current(self) -> Node | None:
        return self.nodes[self.cursor] if self.nodes else None

    def show(self, nodes: Sequence[Node], gpu_type: str | None) -> None:
        """The cursor stays on its node."""
        name = self.current.name if self.current else None
        self.nodes, self._gpu_type = nodes, gpu_type
        longest_name = max((len(node.name) for node in nodes), default=0)
        self._name_width = min(longest_name, _LONGEST_NAME)
        self._marks = min(_most_gpus(nodes, gpu_type), _MOST_MARKS)
        self.cursor = next((index for index, node in enumerate(nodes) if node.name == name), 0)
        self._arrange()

    def zoom(self) -> None:
        self._by_name = not self.shows_names
        self._arrange()

    @property
    def shows_names(self) -> bool:
        if self._by_name is not None:
            return self._by_name
        columns = (self.size.width - 1) // self._named_width
        return len(self.nodes) <= columns * self.size.height

    @property
    def _is_a_list(self) -> bool:
        return self.shows_names and len(self.nodes) <= self.size.height

    @property
    def _named_width(self) -> int:
        """A name has a space on each side, and its marks have two after them."""
        return self._name_width + self._marks + 4

    def _fit_grid(self) -> _Grid:
        if self._is_a_list:
            return _Grid(0, max(self.size.width, 1), 1)
        room = self.size.width - 1
        if self.shows_names:
            return _Grid(0, self._named_width, max(room // self._named_width, 1))
        label_width = self._name_width + 2
        columns = max((room - label_width) // _FIGURE_WIDTH, 1)
        if columns > 10:
            # Rows of round length make a node easy to find by its number.
            columns -= columns % 10
        return _Grid(label_width, _FIGURE_WIDTH, columns)

    def _arrange(self) -> None:
        self._grid = self._fit_grid()
        self.set_line_count(math.ceil(len(self.nodes) / self._grid.columns))
        self._move(0)
        self.refresh()

    def on_resize(self) -> None:
        self._arrange()

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.post_message(self.Moved())

    def _move(self, step: int) -> None:
        across = self._grid.columns
        self.refresh_line(self.cursor // across)
        self.cursor = max(min(self.cursor + step, len(self.nodes) - 1), 0)
        line = self.cursor // across
        self.refresh_line(line)
        # Scroll no further than it takes to keep the cursor in sight.
        top = min(max(self.scroll_offset.y, line - self.size.height + 1), line)
        self.scroll_to(y=top, animate=False, force=True)
        self.post_message(self.Moved())

    def action_left(self) -> None:
        self._move(-1)

    def action_right(self) -> None:
        self._move(1)

    def action_up(self) -> None:
        self._move(-self._grid.columns)

    def action_down(self) -> None:
        self._move(self._grid.columns)

    def action_page_up(self) -> None:
        self._move(-self._grid.columns * self.size.height)

    def action_page_down(self) -> None:
        self._move(self._grid.columns * self.size.height)

    def action_first(self) -> None:
        self._move(-len(self.nodes))

    def action_last(self) -> None:
        self._move(len(self.nodes))

    def on_click(self, event: events.Click) -> None:
        grid, clicked = self._grid, event.get_content_offset(self)
        if clicked is None:
            return
        column = (clicked.x - grid.label_width) // grid.cell_width
        if 0 <= column < grid.columns:
            index = (clicked.y + self.scroll_offset.y) * grid.columns + column
            self._move(index - self.cursor)

    def render_line(self, y: int) -> Strip:
        grid, base = self._grid, self.base_style
        first = (y + self.scroll_offset.y) * grid.columns
        nodes = self.nodes[first : first + grid.columns]
        draw_cell = self._figure if grid.label_width else self._named
        strips: list[Strip] = []
        # Cells gather here, to be drawn in one piece on each side of the cursor.
        spans: list[Span] = []
        if grid.label_width and nodes:
            spans += fit([(f" {nodes[0].name}", "dim")], grid.label_width)
        for index, node in enumerate(nodes, first):
            if index == self.cursor and self.has_focus:
                strips.append(strip_of(spans, base))
                strips.append(strip_of(draw_cell(node), self.get_component_rich_style("node-map--cursor")))
                spans = []
            else:
                spans += draw_cell(node)
        strips.append(strip_of(spans, base))
        return Strip.join(strips).adjust_cell_length(self.line_width, base)

    def _named(self, node: Node) -> list[Span]:
        counts = gpu_counts_of(node, self._gpu_type)
        marks = gpu_bar(counts, min(counts.total, self._marks)) if counts.total else [_cpu_mark(node)]
        named = [(" ", ""), *fit(node.name, self._name_width), (" ", ""), *fit(marks, self._marks + 2)]
        if not self._is_a_list:
            return named
        used_gib, gib = node.memory_used_mib // 1024, node.memory_mib // 1024
        use = f"{node.cpus_used:>4}/{node.cpus} CPUs {used_gib:>5}/{gib} GiB  "
        state = fit(node_state(node), _STATE_WIDTH)
        return fit([*named, *state, (use, "dim"), (node_reason(node.reason), "yellow")], self.size.width)

    def _figure(self, node: Node) -> list[Span]:
        """Return the number of free GPUs or, if none is, a mark for why not."""
        if self._gpu_type is None:
            text, style = _cpu_mark(node)
        elif free := node.free_gpus(self._gpu_type):
            text = str(free) if free < 10 else "+"
            style = "bold green" if node.is_wholly_free else "green"
        elif any(gpus.unallocated for gpus in node.gpus if gpus.type == self._gpu_type):
            text, style = MARKS["not available"]
        else:
            text, style = MARKS["in use"]
        return [(f"{text} ", style)]


def _most_gpus(nodes: Sequence[Node], gpu_type: str | None) -> int:
    stride = max(len(nodes) // _SAMPLED_NODES, 1)
    totals = [gpus.total for node in nodes[::stride] for gpus in node.gpus if gpus.type == gpu_type]
    return max(totals, default=1)


def _cpu_mark(node: Node) -> Span:
    if node.is_wholly_free:
        return MARKS["free"]
    return MARKS["in use" if node.cpus_used else "not available"]
