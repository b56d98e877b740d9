"""What a plan gets for the things that it leaves unsaid. Slurm's own defaults would starve a GPU job."""

import re
from pathlib import Path
from typing import Any

from clusterq.base.units import format_duration, parse_duration
from clusterq.plan.merge import merge, nest
from clusterq.plan.model import Plan, Resources, Section
from clusterq.plan.placement import gpus_for, open_partitions, suitable_nodes
from clusterq.plan.program import Program
from clusterq.plan.storage import plan_values, validate
from clusterq.slurm.cluster import Cluster, Node, Partition
from clusterq.slurm.nodelist import expand_nodelist

DEFAULT_SECONDS = 4 * 3600
WARN_SECONDS = 300

# Values by dotted key, such as resources.time.
Defaults = dict[str, Any]


def fill_unset(plan: Plan, defaults: Defaults) -> tuple[Plan, list[str]]:
    """Return the plan with those defaults that it has no value for, and their dotted keys."""
    unset = {key: value for key, value in defaults.items() if _is_unset(plan, key)}
    if unset:
        plan = validate(Plan, merge(plan_values(plan), nest(unset)), "The plan")
    return plan, list(unset)


def _is_unset(plan: Plan, dotted_key: str) -> bool:
    table, _, name = dotted_key.rpartition(".")
    section: Section = getattr(plan, table) if table else plan
    return name not in section.model_fields_set or getattr(section, name) in (None, [])


def short_name(path: str) -> str:
    """Return the last part of a path or hub id, in a form that suits a job's or a folder's name."""
    return re.sub(r"[^\w.+-]+", "-", Path(path).name, flags=re.ASCII).strip("-.")[:48] or "job"


def node_count(plan: Plan) -> Defaults:
    """Return the default number of nodes. As sbatch does, the job gets all the nodes that it names."""
    named = set(expand_nodelist(plan.resources.nodelist or ""))
    return {"resources.nodes": len(named)} if len(named) > 1 else {}


def gpu_count(plan: Plan, cluster: Cluster, program: Program) -> Defaults:
    """Return the default number of GPUs.

    A job gets one GPU on each node, unless its partition has none and nothing says that it needs one.
    """
    resources = plan.resources
    if resources.has_directive("--gpus-per-task", "--gpus-per-socket"):
        return {}
    nodes = cluster.nodes_in(cluster.partitions_named(resources.partition))
    wants_gpu = resources.gpu_type or program.device == "cuda"
    has_none = nodes and not any(node.gpus for node in nodes)
    return {"resources.gpus_per_node": 0 if has_none and not wants_gpu else 1}


def partition_with_gpus(plan: Plan, cluster: Cluster) -> Defaults:
    """Choose another partition if the default one cannot run the job. It is often the one without GPUs."""
    in_default = suitable_nodes(cluster, plan.resources)
    # The larger partition may well be one of GPU nodes, which are not for a job without GPUs to fill.
    if len(in_default) >= plan.resources.nodes or (in_default and not plan.resources.gpus_per_node):
        return {}
    seconds = parse_duration(plan.resources.time or "") or DEFAULT_SECONDS

    def is_too_short(partition: Partition) -> bool:
        return (partition.max_seconds or seconds) < seconds

    for partition in sorted(open_partitions(cluster), key=is_too_short):
        if len(suitable_nodes(cluster, plan.resources, [partition])) >= plan.resources.nodes:
            return {"resources.partition": partition.name}
    return {}


def share_of_node(plan: Plan, cluster: Cluster) -> Defaults:
    """Give the job its GPUs' share of CPUs and memory, small enough for every node that could run it."""
    resources = plan.resources
    nodes = suitable_nodes(cluster, resources)
    sets_memory = not resources.has_directive("--mem-per-cpu", "--mem-per-gpu")
    if not nodes or not (resources.gpus_per_node or resources.exclusive):
        # --exclusive gives every CPU and GPU, but only the memory asked for.
        if resources.exclusive and sets_memory:
            return {"resources.mem": "0"}
        return {}

    partitions = cluster.partitions_named(resources.partition)
    cpus = _cpu_share(resources, nodes, partitions)
    cpus_per_task = resources.cpus_per_task or max(cpus // plan.tasks_per_node, 1)
    caps = memory_caps(partitions, cpus_per_task * plan.tasks_per_node)
    memory_shares = [_share(node.memory_mib, node, resources) for node in nodes]
    memory = min(memory_shares + caps)

    defaults: Defaults = {}
    if not resources.has_directive("--cpus-per-gpu"):
        defaults["resources.cpus_per_task"] = cpus_per_task
    # A site that does not schedule memory leaves RealMemory at 1.
    if memory > 1 and sets_memory:
        takes_all = resources.exclusive and not caps
        defaults["resources.mem"] = "0" if takes_all else f"{memory}M"
    return defaults


def _share(amount: int, node: Node, resources: Resources) -> int:
    if resources.exclusive:
        return amount
    gpus_of_node = max(gpus_for(node, resources), node.total_gpus())
    return amount * (resources.gpus_per_node or 0) // gpus_of_node


def _cpu_share(resources: Resources, nodes: list[Node], partitions: list[Partition]) -> int:
    limits = [partition.max_cpus_per_node for partition in partitions if partition.max_cpus_per_node]
    for node in nodes:
        # Slurm hands out whole cores, so an odd thread would be taken from a neighbour's share.
        cores = _share(node.cpus // node.threads_per_core, node, resources)
        limits.append(cores * node.threads_per_core)
    return min(limits)


def memory_caps(partitions: list[Partition], cpus: int) -> list[int]:
    """Return the partitions' limits, in MiB, on the memory of a job with this many CPUs on a node."""
    caps = []
    for partition in partitions:
        if partition.max_memory_per_node_mib:
            caps.append(partition.max_memory_per_node_mib)
        if partition.max_memory_per_cpu_mib:
            caps.append(partition.max_memory_per_cpu_mib * cpus)
    return caps


def time_limit(plan: Plan, cluster: Cluster) -> Defaults:
    limits = [partition.max_seconds for partition in cluster.partitions_named(plan.resources.partition)]
    return {"resources.time": format_duration(min([DEFAULT_SECONDS, *filter(None, limits)]))}


def warning_time(plan: Plan) -> Defaults:
    if not plan.requeue.enabled:
        return {}
    limit = parse_duration(plan.resources.time or "") or DEFAULT_SECONDS
    return {"requeue.warn_seconds": max(min(WARN_SECONDS, limit // 4), 10)}
