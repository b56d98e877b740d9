"""The ways to lay a job over a cluster: partition, GPU type, nodes and GPUs a node."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from clusterq.base.findings import errors_in
from clusterq.plan.draft import Draft
from clusterq.plan.gpu_total import widths_of
from clusterq.plan.merge import stack
from clusterq.plan.model import Plan
from clusterq.plan.placement import gpus_for, has_features
from clusterq.plan.storage import Values
from clusterq.preflight.account import check_accounts
from clusterq.preflight.limits import check_limits
from clusterq.preflight.memory import MemoryNeeds, gpu_memory_of
from clusterq.preflight.start_times import cached_start
from clusterq.preflight.waiting import Competition, is_deferred
from clusterq.slurm.accounting import AccountLimits
from clusterq.slurm.cluster import Cluster, Node, Partition
from clusterq.slurm.commands import SlurmRefused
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
    waits_for: str | None = None  # The limit or reservation that keeps it from starting, in a sentence.

    def values(self) -> Values:
        """Return the shape as a partial plan, to lay over another."""
        # An empty string removes a GPU type, or a number of GPUs in all, that the plan had.
        resources = {
            "partition": self.partition,
            "gpu_type": self.gpu_type or "",
            "gpus": "",
            "nodes": self.nodes,
            "gpus_per_node": self.gpus_per_node,
        }
        return {"resources": resources}


class _Candidate(NamedTuple):
    shape: Shape
    plan: Plan
    partition: Partition
    # The nodes on which it could start now.
    ready: list[Node]


@dataclass(frozen=True)
class ShapeSearch:
    """`total_gpus` is what the job must have; None asks for the numbers that suit the model."""

    values: Values
    make_draft: Callable[[Values], Draft]
    cluster: Cluster
    account_limits: AccountLimits | None
    needs: MemoryNeeds | None
    total_gpus: int | None
    # None tries them all.
    partitions: str | None = None
    gpu_type: str | None = None

    def shapes(self) -> list[Shape]:
        """Return the shapes that the cluster would accept, the soonest start first."""
        competition = Competition(self.cluster, self.account_limits)
        possible = self._possible_shapes(self.make_draft(self.values))
        candidates = []
        for shape in possible:
            checked = self._checked(shape, competition)
            if checked:
                candidates.append(checked)
        # Slurm is asked about only a few, so the most promising go first.
        candidates.sort(key=lambda candidate: (not candidate.shape.free_now, candidate.shape.nodes))
        timed, queries = [], 0
        for candidate in candidates:
            # Slurm's estimate ignores the user's limits, so it is not asked about a shape that waits for one.
            if candidate.shape.waits_for or queries == MAX_START_QUERIES:
                timed.append(_without_start(candidate, competition))
                continue
            queries += 1
            with suppress(SlurmRefused):
                timed.append(_with_start(candidate, competition))
        soonest = min((shape.start for shape in timed if shape.start), default=0)

        def order(shape: Shape) -> tuple[float, ...]:
            # Answers from within two minutes of each other are equal; then the smaller request wins.
            wait = (shape.start - soonest) // _SAME_START_SECONDS if shape.start else math.inf
            size = shape.nodes * shape.gpus_per_node
            return wait, not shape.free_now, bool(shape.waits_for), size, shape.nodes

        return sorted(timed, key=order)

    def _possible_shapes(self, draft: Draft) -> Iterator[Shape]:
        plan = draft.plan
        partitions = list(self.cluster.partitions)
        if self.partitions:
            partitions = self.cluster.partitions_named(self.partitions)
        for partition in sorted(partitions, key=lambda partition: not partition.is_default):
            in_partition = self.cluster.nodes_in([partition])
            nodes = [node for node in in_partition if has_features(node, plan.resources.constraint)]
            for gpu_type in self._types(nodes):
                resources = plan.resources.model_copy(update={"gpu_type": gpu_type})
                with_gpus = [node for node in nodes if gpus_for(node, resources)]
                node_size = max((gpus_for(node, resources) for node in with_gpus), default=0)
                memories = [gpu_memory_of(node, gpu_type, draft.profile.gpu_memory_gib) for node in with_gpus]
                memory = min(filter(None, memories), default=None)
                for count, per_node in self._layouts(draft, node_size, memory):
                    yield Shape(partition.name, gpu_type, count, per_node, gpu_memory_bytes=memory)

    def _types(self, nodes: list[Node]) -> list[str | None]:
        """Return the GPU types to try on these nodes. None stands for a request that names no type."""
        if self.gpu_type:
            return [self.gpu_type]
        types: set[str] = set()
        for node in nodes:
            types.update(gpus.type for gpus in node.gpus_of(None))
        to_try: list[str | None] = [*sorted(types - {UNTYPED})]
        # A node with several types may be the only one with enough GPUs in all.
        is_mixed = any(len(node.gpus_of(None)) > 1 for node in nodes)
        if is_mixed or UNTYPED in types or not types:
            to_try.append(None)
        return to_try

    def _gpu_counts(self, draft: Draft, gpu_bytes: int | None) -> list[int]:
        """Return the numbers of GPUs in all to try."""
        if not self.needs or draft.program.device != "cuda":
            return [self.total_gpus or 1]
        if not gpu_bytes:
            # With GPUs of an unknown size, only the user's own number is tried.
            return [self.total_gpus] if self.total_gpus else []
        counts = self.needs.gpu_counts(draft.plan, gpu_bytes)
        if self.total_gpus:
            return [self.total_gpus] if counts and self.total_gpus >= counts[0] else []
        return counts

    def _layouts(self, draft: Draft, node_size: int, gpu_bytes: int | None) -> list[tuple[int, int]]:
        """Return pairs of a node count and the GPUs on each node."""
        if not node_size:
            return []
        counts = self._gpu_counts(draft, gpu_bytes)
        # Where the largest number takes several nodes, one whole node is the natural step in between.
        if counts and counts[0] < node_size < counts[-1]:
            counts = sorted({*counts, node_size})
        layouts = []
        for total in counts:
            for_total = self._layouts_of(total, draft, node_size)
            layouts += for_total if total == counts[-1] else for_total[:1]
        return list(dict.fromkeys(layouts))

    def _layouts_of(self, total: int, draft: Draft, node_size: int) -> list[tuple[int, int]]:
        """Return up to three layouts of so many GPUs, the fewest nodes first."""
        if self.total_gpus:
            widths = widths_of(total, node_size)
        else:
            # Whole nodes, halves and quarters: the pieces that a scheduler tends to have free.
            pieces = widths_of(node_size, node_size)
            large_enough = [width for width in pieces if width >= total]
            too_small = [width for width in pieces if width < total]
            widths = large_enough[-1:] + too_small
        layouts = []
        for width in widths[:3]:
            node_count = math.ceil(total / width)
            if node_count == 1 or not draft.program.is_single_process:
                layouts.append((node_count, width))
        return layouts

    def _checked(self, shape: Shape, competition: Competition) -> _Candidate | None:
        plan = self.make_draft(stack(self.values, shape.values())).plan
        findings = check_limits(plan, self.cluster) + check_accounts(plan, self.cluster, self.account_limits)
        if errors_in(findings):
            return None
        (partition,) = self.cluster.partitions_named(shape.partition)
        obstacle = competition.obstacle(plan, partition)
        if obstacle and obstacle.severity == "error":
            return None
        ready: list[Node] = []
        if not obstacle and not is_deferred(plan):
            ready = competition.ready_nodes(plan, partition)
        checked = replace(
            shape,
            free_now=len(ready) >= shape.nodes,
            waits_for=obstacle.message if obstacle else None,
            memory_bytes=self.needs.estimate(plan).total if self.needs else None,
        )
        return _Candidate(checked, plan, partition, ready)


def _with_start(candidate: _Candidate, competition: Competition) -> Shape:
    """Ask Slurm, and weigh its answer against what it leaves out. Raises SlurmRefused."""
    shape, now = candidate.shape, int(time.time())
    start = cached_start(candidate.plan)
    if start is None:
        return _without_start(candidate, competition)
    if start <= now + _SAME_START_SECONDS:
        # Slurm also says "now" of nodes that are promised to a job in another partition. Where nodes only have to
        # boot, or a job is to be preempted, the start is indeed near.
        plan, partition = candidate.plan, candidate.partition
        is_promised = not shape.free_now and competition.is_promised_away(plan, partition)
        return replace(shape, start=None if is_promised else start)
    if shape.free_now and _is_false_wait(candidate, competition):
        return replace(shape, start=now)
    return replace(shape, start=start, free_now=False)


def _without_start(candidate: _Candidate, competition: Competition) -> Shape:
    """Return the shape where Slurm gave no start. Free nodes count only if no other job is in line for them."""
    if candidate.shape.free_now and not competition.has_no_rivals(candidate.ready):
        return replace(candidate.shape, free_now=False)
    return candidate.shape


def _is_false_wait(candidate: _Candidate, competition: Competition) -> bool:
    """Return whether the job would start now, though Slurm's estimate is later.

    `sbatch --test-only` queues a job behind those that are held or wait for another, though they stand aside.
    """
    waiting, partition = competition.waiting_jobs, candidate.partition
    if not waiting or partition.name not in waiting.standing_aside:
        return False
    # On a shared node, Slurm may know of a reason to wait that is not modelled here.
    resources = candidate.plan.resources
    nodes = candidate.ready
    if resources.directives or partition.max_cpus_per_node:
        nodes = [node for node in nodes if not node.cpus_used]
    has_enough = len(nodes) >= resources.nodes and not resources.has_directive("--licenses")
    return has_enough and competition.has_no_rivals(nodes)
