"""A number of GPUs in all, as nodes with so many GPUs each. The product is always that number."""

from typing import NamedTuple

from clusterq.base.errors import BadInput
from clusterq.base.units import counted, parse_duration
from clusterq.plan.model import Resources
from clusterq.plan.placement import open_partitions, suitable_nodes
from clusterq.slurm.cluster import Cluster, Partition
from clusterq.slurm.nodelist import expand_nodelist

# The GPUs of a node, where neither Slurm nor the profile tells.
USUAL_NODE_SIZE = 8
_LARGEST_NODE = 1024


class Layout(NamedTuple):
    nodes: int
    gpus_per_node: int
    # Set where the default partition cannot hold the job, and this one can.
    partition: str | None = None


def given_layout(resources: Resources) -> Layout | None:
    """Return the layout if the request leaves no choice. Raise BadInput if its numbers do not multiply."""
    total, per_node = resources.gpus or 0, resources.gpus_per_node
    if resources.gpu_directives or resources.has_directive("--gpus-per-task", "--gpus-per-socket"):
        raise BadInput("A directive counts the job's GPUs too.", "Keep either it or --gpus.")
    nodes = len(set(expand_nodelist(resources.nodelist or ""))) or None
    nodes_flag = "--nodelist"
    if "nodes" in resources.model_fields_set:
        nodes, nodes_flag = resources.nodes, "-N"
    asked = counted(total, "GPU")
    if nodes and per_node is not None:
        if nodes * per_node != total:
            raise BadInput(
                f"The job asks for {asked} in all, but {counted(nodes, 'node')} x {per_node} is {nodes * per_node}.",
                f"Drop one of --gpus, {nodes_flag} and --gpus-per-node.",
            )
        return Layout(nodes, per_node)
    if not total and not per_node:
        return Layout(nodes or 1, 0)
    if nodes:
        if total % nodes:
            raise BadInput(
                f"{asked} cannot be shared evenly among {nodes} nodes.",
                f"Use --gpus {_multiples_around(total, nodes)}, or drop {nodes_flag}.",
            )
        return Layout(nodes, total // nodes)
    if per_node is not None:
        if not per_node or not total or total % per_node:
            counts = f"Use --gpus {_multiples_around(total, per_node)}, or drop" if per_node else "Drop"
            raise BadInput(
                f"{asked} cannot be made of nodes with {per_node} each.", f"{counts} --gpus-per-node."
            )
        return Layout(total // per_node, per_node)
    return None


def _multiples_around(total: int, step: int) -> str:
    below = total // step * step
    return f"{below} or {below + step}" if below else str(step)


def widths_of(total: int, node_size: int = _LARGEST_NODE) -> list[int]:
    """Return the numbers of GPUs on each node that make up the total, the largest first."""
    return [width for width in range(min(total, node_size), 0, -1) if total % width == 0]


def fewest_nodes(resources: Resources, cluster: Cluster, *, on_one_node: bool = False) -> Layout | None:
    """Return the tightest layout that a partition has the nodes for, busy or not. The default one goes first."""
    total = resources.gpus or 0
    widths = [total] if on_one_node else widths_of(total)
    own = cluster.partitions_named(resources.partition)
    others = [] if resources.partition else _others_to_try(resources, cluster)
    excluded = set(expand_nodelist(resources.exclude or ""))
    for partitions in (own, others):
        for width in widths:
            request, count = resources.model_copy(update={"gpus_per_node": width}), total // width
            for partition in partitions:
                nodes = {node.name for node in suitable_nodes(cluster, request, [partition])} - excluded
                if partition.min_nodes <= count <= min(len(nodes), partition.max_nodes or count):
                    return Layout(count, width, None if partition in own else partition.name)
    return None


def _others_to_try(resources: Resources, cluster: Cluster) -> list[Partition]:
    seconds = parse_duration(resources.time or "") or 0
    return [other for other in open_partitions(cluster) if (other.max_seconds or seconds) >= seconds]


def shows_gpus(resources: Resources, cluster: Cluster) -> bool:
    """Tell whether Slurm says how many GPUs its nodes have."""
    asks_slurm = resources.gpu_request in ("gpus-per-node", "gres")
    return any(node.gpus or asks_slurm for node in cluster.nodes)


def layout_for(resources: Resources, cluster: Cluster, node_size: int | None, *, on_one_node: bool) -> Layout:
    """Return a layout in any case. If the cluster cannot run it, the checks say so.

    `node_size` is the profile's number of GPUs on a node, for a cluster that does not show its own.
    """
    if given := given_layout(resources):
        return given
    total = resources.gpus or 0
    if shows_gpus(resources, cluster):
        if found := fewest_nodes(resources, cluster, on_one_node=on_one_node):
            return found
        node_size = max(node.total_gpus(resources.gpu_type) for node in cluster.nodes)
    width = widths_of(total, _LARGEST_NODE if on_one_node else node_size or USUAL_NODE_SIZE)[0]
    return Layout(total // width, width)
