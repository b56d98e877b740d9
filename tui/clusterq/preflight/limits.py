"""The request against the partition's nodes and limits. `sbatch --test-only` lets several of these through."""

from collections.abc import Iterator

from clusterq.base.errors import did_you_mean
from clusterq.base.findings import Finding, Severity, errors_in
from clusterq.base.units import counted, format_duration, parse_duration
from clusterq.plan.model import Plan, Resources
from clusterq.plan.placement import gpus_for, has_features, suitable_nodes
from clusterq.slurm.cluster import Availability, Cluster, Node, Partition, gpu_types_of
from clusterq.slurm.nodelist import expand_nodelist


def check_limits(plan: Plan, cluster: Cluster) -> list[Finding]:
    # PrivateData can hide both; Slurm is then the only judge.
    if not cluster.partitions:
        return []
    known = [partition.name for partition in cluster.partitions]
    choose = f"Choose one with -p: {', '.join(known)}."
    for name in (plan.resources.partition or "").split(","):
        if name and name not in known:
            fix = did_you_mean(name, known) + choose
            return [Finding("unknown-partition", "error", f"There is no partition {name}.", fix)]
    partitions = cluster.partitions_named(plan.resources.partition)
    if not partitions:
        return [Finding("no-partition", "warning", "This cluster has no default partition.", choose)]
    # With several partitions, the job runs in whichever can take it.
    verdicts = []
    for partition in partitions:
        findings = list(_check_partition(plan, partition, cluster))
        if cluster.nodes:
            findings += _check_nodes(plan, partition, cluster)
        verdicts.append(findings)
    return min(verdicts, key=lambda findings: len(errors_in(findings)))


def waits_for_repairs(findings: list[Finding]) -> bool:
    """Return whether the job would wait for closed nodes. sbatch queues it, but `--test-only` refuses it."""
    return any(finding.rule in ("nodes-down", "partition-state", "reservation") for finding in findings)


def requested_seconds(resources: Resources) -> float | None:
    """Return the time limit. It is infinite for UNLIMITED and for 0, and None where Slurm's default applies."""
    if not resources.time:
        return None
    return parse_duration(resources.time) or float("inf")


def _check_partition(plan: Plan, partition: Partition, cluster: Cluster) -> Iterator[Finding]:
    resources, name = plan.resources, partition.name
    if partition.state != "UP":
        severity: Severity = "warning" if partition.state == "DOWN" else "error"
        yield Finding(
            "partition-state", severity, f"Partition {name} is {partition.state}.", "Choose another with -p."
        )
    seconds = requested_seconds(resources)
    if seconds and partition.max_seconds and seconds > partition.max_seconds:
        limit = format_duration(partition.max_seconds)
        longer = [other.name for other in cluster.partitions if (other.max_seconds or seconds) >= seconds]
        fix = f"Use -t {limit} with --requeue."
        if longer:
            fix = f"Use -t {limit}, or -p {longer[0]}."
        yield Finding(
            "time-limit",
            "error",
            f"Partition {name} allows {limit}, and the job asks for {resources.time}.",
            fix,
        )
    if not partition.min_nodes <= resources.nodes <= (partition.max_nodes or resources.nodes):
        span = f"{partition.min_nodes or 1} to {partition.max_nodes or 'any number of'} nodes"
        message = f"Partition {name} takes jobs of {span}, not {resources.nodes}."
        yield Finding("node-count", "error", message, "Change -N, or choose another partition.")
    for what, value, allowed, denied in (
        ("account", resources.account, partition.allow_accounts, partition.deny_accounts),
        ("qos", resources.qos, partition.allow_qos, partition.deny_qos),
    ):
        if value and (value in denied or (allowed and value not in allowed)):
            # An account also passes through a parent that is allowed, which only Slurm can tell.
            fix = f"It takes {', '.join(allowed)}." if allowed else f"Choose another --{what} or partition."
            severity = "warning" if what == "account" and value not in denied else "error"
            yield Finding(what, severity, f"Partition {name} does not list the {what} {value}.", fix)


def _check_nodes(plan: Plan, partition: Partition, cluster: Cluster) -> Iterator[Finding]:
    resources, name = plan.resources, partition.name
    nodes = suitable_nodes(cluster, resources, [partition])
    if not nodes:
        yield _why_no_node(resources, partition, cluster)
        return
    tasks = plan.cpus_per_node // (resources.cpus_per_task or 1)
    cpus, memory = plan.cpus_per_node, resources.mem_mib
    most_cpus = min(max(node.cpus for node in nodes), partition.max_cpus_per_node or cpus)
    memory_limits = [max(node.memory_mib for node in nodes), partition.max_memory_per_node_mib]
    most_memory = min(filter(None, memory_limits), default=0)
    if per_cpu := partition.max_memory_per_cpu_mib:
        # Slurm gives a job more CPUs to cover its memory, as far as the node has them.
        most_memory = min(most_memory, per_cpu * max(node.cpus for node in nodes))
    fitting = [node for node in nodes if node.cpus >= cpus and node.memory_mib >= memory]
    if cpus > most_cpus:
        message = f"The job asks for {cpus} CPUs a node, and partition {name} gives {most_cpus}."
        yield Finding("cpus", "error", message, f"Use -c {max(most_cpus // tasks, 1)} or less.")
    elif memory > most_memory:
        message = f"The job asks for {memory}M of memory a node, and partition {name} gives {most_memory}M."
        yield Finding("memory", "error", message, f"Use --mem {most_memory}M or less.")
    elif len(fitting) < resources.nodes:
        message = f"Partition {name} has {counted(len(fitting), 'such node')}, and the job asks for {resources.nodes}."
        yield Finding("node-count", "error", message, "Lower -N; `clusterq fit` lists the shapes that work.")
    else:
        yield from _check_choice_of_nodes(resources, name, fitting)


def _check_choice_of_nodes(resources: Resources, partition: str, fitting: list[Node]) -> Iterator[Finding]:
    """Check that enough of the fitting nodes are in service, after --exclude and with --nodelist."""
    allowed = {node.name for node in fitting} - set(expand_nodelist(resources.exclude or ""))
    down = allowed & {node.name for node in fitting if node.availability is Availability.UNAVAILABLE}
    named = set(expand_nodelist(resources.nodelist or ""))
    if len(allowed) < resources.nodes:
        message = (
            f"--exclude leaves {counted(len(allowed), 'suitable node')} of {partition}, "
            f"and the job asks for {resources.nodes}."
        )
        yield Finding("node-count", "error", message, "Exclude fewer nodes, or lower -N.")
    # From a list that is longer than -N, Slurm may choose.
    elif named & down and len(named - down) < resources.nodes:
        message = f"--nodelist names nodes that are out of service: {', '.join(sorted(named & down))}."
        yield Finding(
            "nodes-down", "warning", message, "The job will wait for repairs, unless you name others."
        )
    elif len(allowed - down) < resources.nodes:
        message = (
            f"Only {len(allowed - down)} of the {len(allowed)} suitable nodes of {partition} are in service."
        )
        fix = "The job will wait for repairs; `clusterq fit` lists other shapes."
        yield Finding("nodes-down", "warning", message, fix)


def _why_no_node(resources: Resources, partition: Partition, cluster: Cluster) -> Finding:
    name, nodes = partition.name, cluster.nodes_in([partition])
    elsewhere = [other.name for other in cluster.partitions if suitable_nodes(cluster, resources, [other])]
    move = f"Use -p {elsewhere[0]}. " if elsewhere else ""
    featured = [node for node in nodes if has_features(node, resources.constraint)]
    if nodes and not featured:
        message = f"No node of partition {name} has the features {resources.constraint}."
        return Finding("constraint", "error", message, move + _listing("Features here", _features(nodes)))
    most = max((gpus_for(node, resources) for node in featured), default=0)
    if resources.gpu_type and not most:
        choices = sorted(gpu_types_of(nodes))
        if resources.gpu_request == "constraint":
            choices = _features(nodes)
        hint = move or did_you_mean(resources.gpu_type, choices)
        if not move and resources.gpu_request != "constraint" and resources.gpu_type in _features(nodes):
            hint = "This site names the type as a feature: use --set gpu_request=constraint. "
        message = f"Partition {name} has no GPUs of type {resources.gpu_type}."
        return Finding("gpu-type", "error", message, hint + _listing("Types here", choices))
    message = (
        f"The nodes of partition {name} have at most {counted(most, 'GPU')}, not {resources.gpus_per_node}."
    )
    if most:
        fix = f"Use --gpus-per-node {most} on more nodes."
    else:
        fix = "If Slurm does not manage GPUs here, --set gpu_request=none."
    return Finding("gpu-count", "error", message, move + fix)


def _features(nodes: list[Node]) -> list[str]:
    features: set[str] = set()
    for node in nodes:
        features.update(node.features)
    return sorted(features)


def _listing(title: str, names: list[str]) -> str:
    return f"{title}: {', '.join(names) or 'none'}."
