"""Which nodes of a cluster could run a plan."""

import re

from clusterq.plan.model import Resources
from clusterq.slurm.cluster import Cluster, Node, Partition


def gpus_for(node: Node, resources: Resources) -> int:
    """Return how many GPUs of the kind asked for the node has."""
    if resources.gpu_request in ("gpus-per-node", "gres"):
        return node.total_gpus(resources.gpu_type)
    if (
        resources.gpu_request == "constraint"
        and resources.gpu_type
        and resources.gpu_type not in node.features
    ):
        return 0
    # Where Slurm does not manage GPUs, the plan is all that is known about them.
    return node.total_gpus() or resources.gpus_per_node or 0


def has_features(node: Node, constraint: str | None) -> bool:
    """Judge a plain `a&b` and `a|b`. Anything with counts or brackets is left to Slurm."""
    if not constraint or re.search(r"[\[(*]", constraint) or ("|" in constraint and "&" in constraint):
        return True
    combine = any if "|" in constraint else all
    return combine(feature in node.features for feature in re.split(r"[&,|]", constraint))


def open_partitions(cluster: Cluster) -> list[Partition]:
    """Return those that a job which names none may be sent to."""
    return [
        partition
        for partition in cluster.partitions
        if partition.takes_jobs() and not partition.allow_accounts
    ]


def suitable_nodes(
    cluster: Cluster, resources: Resources, partitions: list[Partition] | None = None
) -> list[Node]:
    """Return the nodes with the features and GPUs asked for, whatever they are doing now."""
    if not partitions:
        partitions = cluster.partitions_named(resources.partition)
    needed = resources.gpus_per_node or 0
    suitable = []
    for node in cluster.nodes_in(partitions):
        if has_features(node, resources.constraint) and gpus_for(node, resources) >= needed:
            suitable.append(node)
    return suitable
