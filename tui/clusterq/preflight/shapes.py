"""The ways to lay a job over a cluster: partition, GPU type, nodes and GPUs a node."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from clusterq.base.findings import errors_in
from clusterq.base.units import parse_memory_mib
from clusterq.plan.defaults import runs_in_one_process
from clusterq.plan.draft import Draft
from clusterq.plan.layers import nest, stack
from clusterq.plan.model import Plan
from clusterq.plan.placement import gpus_for, has_features, suitable_nodes
from clusterq.plan.storage import Values
from clusterq.preflight.account import check_accounts
from clusterq.preflight.limits import check_limits
from clusterq.preflight.memory import fewest_gpus
from clusterq.preflight.model_facts import ModelFacts
from clusterq.preflight.quantization import estimate_for, gpu_memory_of
from clusterq.preflight.start_times import cached_start
from clusterq.slurm.accounting import Entitlements
from clusterq.slurm.cluster import Cluster, Node
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.contention import partitions_with_only_bystanders
from clusterq.slurm.gres import UNTYPED

# The controller answers these one at a time, for everyone.
MAX_START_QUERIES = 8
_SAME_START_SECONDS = 120


@dataclass(frozen=True)
class Shape:
    partition: str
    gpu_type: str | None
    nodes: int
    gpus_per_node: int
    free_now: bool = False
    start: int | None = None  # None where Slurm was not asked, or did not say.
    memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None

    def values(self) -> Values:
        """To lay over a plan."""
        chosen: dict[str, Any] = {
            key: getattr(self, key) or "" for key in ("partition", "gpu_type", "nodes", "gpus_per_node")
        }
        return nest({f"resources.{key}": value for key, value in chosen.items()})


@dataclass(frozen=True)
class ShapeSearch:
    """`total_gpus` is what the job must have; None asks for the fewest that hold the model."""

    values: Values
    make_draft: Callable[[Values], Draft]
    cluster: Cluster
    entitlements: Entitlements | None
    facts: ModelFacts | None
    total_gpus: int | None
    # None tries them all.
    partitions: str | None = None
    gpu_type: str | None = None

    def shapes(self) -> list[Shape]:
        """Soonest start first."""
        candidates = [
            pair for shape in self._candidates(self.make_draft(self.values)) if (pair := self._checked(shape))
        ]
        candidates.sort(key=lambda pair: (not pair[0].free_now, pair[0].nodes))
        timed = []
        for position, (shape, plan) in enumerate(candidates):
            try:
                timed.append(
                    replace(shape, start=cached_start(plan)) if position < MAX_START_QUERIES else shape
                )
            except SlurmRefused:
                continue
        idle = {shape for shape, plan in candidates if self._has_idle_nodes(plan)}
        timed = _without_false_waits(timed, idle)
        soonest = min((shape.start for shape in timed if shape.start), default=0)

        def order(shape: Shape) -> tuple[float, ...]:
            # Answers from within two minutes of each other are equal; then the smaller request wins.
            wait = (shape.start - soonest) // _SAME_START_SECONDS if shape.start else math.inf
            return wait, not shape.free_now, shape.nodes * shape.gpus_per_node, shape.nodes

        return sorted(timed, key=order)

    def _candidates(self, draft: Draft) -> Iterator[Shape]:
        plan = draft.plan
        partitions = (
            self.cluster.partitions_named(self.partitions) if self.partitions else self.cluster.partitions
        )
        for partition in sorted(partitions, key=lambda partition: not partition.is_default):
            nodes = [
                node
                for node in self.cluster.nodes_in([partition])
                if has_features(node, plan.resources.constraint)
            ]
            for gpu_type in self._types(nodes):
                resources = plan.resources.model_copy(update={"gpu_type": gpu_type})
                sizes = {node.name: gpus_for(node, resources) for node in nodes}
                memories = [
                    gpu_memory_of(node, gpu_type, draft.profile.gpu_memory_gib)
                    for node in nodes
                    if sizes[node.name]
                ]
                memory = min(filter(None, memories), default=None)
                for count, per_node in self._layouts(plan, max(sizes.values(), default=0), memory):
                    yield Shape(partition.name, gpu_type, count, per_node, gpu_memory_bytes=memory)

    def _types(self, nodes: list[Node]) -> list[str | None]:
        if self.gpu_type:
            return [self.gpu_type]
        types = sorted({gpus.type for node in nodes for gpus in node.gpus_of(None)})
        # A node with several types may be the only one with enough GPUs in all.
        is_mixed = any(len(node.gpus_of(None)) > 1 for node in nodes)
        named: list[str | None] = [name for name in types if name != UNTYPED]
        return [*named, None] if is_mixed or UNTYPED in types or not types else named

    def _layouts(self, plan: Plan, node_size: int, gpu_bytes: int | None) -> list[tuple[int, int]]:
        one_process = runs_in_one_process(plan)
        fewest: int | None = 1
        if self.facts and plan.quantize and plan.quantize.device == "cuda":
            fewest = (
                fewest_gpus(self.facts, plan.quantize, gpu_bytes, sharded=not one_process)
                if gpu_bytes
                else self.total_gpus
            )
        if fewest is None or not node_size or (self.total_gpus or fewest) < fewest:
            return []
        if self.total_gpus:
            widths = [width for width in range(node_size, 0, -1) if self.total_gpus % width == 0]
        else:
            # Whole nodes, halves and quarters: the pieces that a scheduler tends to have free.
            even = [width for width in range(node_size, 0, -1) if node_size % width == 0]
            widths = [width for width in even if width < fewest]
            widths[:0] = [width for width in even if width >= fewest][-1:]
        layouts = [(math.ceil((self.total_gpus or fewest) / width), width) for width in widths[:3]]
        return [(count, width) for count, width in layouts if count == 1 or not one_process]

    def _checked(self, shape: Shape) -> tuple[Shape, Plan] | None:
        plan = self.make_draft(stack(self.values, shape.values())).plan
        if errors_in(
            check_limits(plan, self.cluster) + check_accounts(plan, self.cluster, self.entitlements)
        ):
            return None
        ready = [node for node in suitable_nodes(self.cluster, plan.resources) if _has_room(node, plan)]
        memory = estimate_for(plan, self.facts).total if self.facts else None
        return replace(shape, free_now=len(ready) >= shape.nodes, memory_bytes=memory), plan

    def _has_idle_nodes(self, plan: Plan) -> bool:
        nodes = suitable_nodes(self.cluster, plan.resources)
        return sum(node.is_wholly_free for node in nodes) >= plan.resources.nodes


def _has_room(node: Node, plan: Plan) -> bool:
    resources = plan.resources
    if resources.exclusive or not node.gpus:
        return node.is_wholly_free
    typed = resources.gpu_type if resources.gpu_request in ("gpus-per-node", "gres") else None
    return (
        node.free_gpus(typed) >= (resources.gpus_per_node or 0)
        and node.cpus - node.cpus_used >= plan.cpus_per_node
        and node.memory_mib - node.memory_used_mib >= (parse_memory_mib(resources.mem or "0") or 0)
    )


def _without_false_waits(shapes: list[Shape], on_idle_nodes: set[Shape]) -> list[Shape]:
    """`sbatch --test-only` queues a job behind those that are held or wait for another, though they stand aside."""
    now = int(time.time())
    doubtful = [
        shape
        for shape in shapes
        if replace(shape, start=None) in on_idle_nodes and (shape.start or 0) > now + _SAME_START_SECONDS
    ]
    clear = partitions_with_only_bystanders() if doubtful else set()
    return [
        replace(shape, start=now) if shape in doubtful and shape.partition in clear else shape
        for shape in shapes
    ]
