"""The change to a plan that cures a failure."""

from clusterq.base.units import format_duration, parse_duration, parse_memory_mib
from clusterq.explain.diagnosis import Diagnosis
from clusterq.plan.model import Plan
from clusterq.plan.placement import suitable_nodes
from clusterq.preflight.account import binding_limits
from clusterq.slurm.accounting import AccountLimits
from clusterq.slurm.cluster import Cluster
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.telemetry.curve_alerts import limit_for
from clusterq.workloads.remedy import Remedy
from clusterq.workloads.table import workload_of


def remedy_for(
    found: Diagnosis, plan: Plan, cluster: Cluster | None, account_limits: AccountLimits | None
) -> Remedy | None:
    """Return None where no value of a plan helps, or the cluster has no more to give."""
    match found.remedy_name:
        case "again":
            return Remedy("as it was", {})
        case "without-node":
            return _without_node(found.host, plan, cluster)
        case "more-time":
            return _more_time(plan, cluster, account_limits, found.needed_seconds)
        case "more-memory":
            return _more_memory(plan, cluster)
        case "offline" if not plan.runtime.offline:
            return Remedy("from the cache, once `clusterq fetch` has filled it", {"runtime.offline": True})
        case "unlimited-memlock" if not plan.resources.has_directive("--propagate"):
            return Remedy("with the nodes' own limits", {"resources.directives": ["--propagate=NONE"]})
    return workload_of(plan).remedy(found.remedy_name, plan, cluster)


def _without_node(host: str | None, plan: Plan, cluster: Cluster | None) -> Remedy | None:
    bad, resources = expand_nodelist(host or ""), plan.resources
    # Slurm refuses to exclude a name that it does not know.
    if not bad or (cluster and not set(bad) <= {node.name for node in cluster.nodes}):
        return None
    excluded = dict.fromkeys([*expand_nodelist(resources.exclude or ""), *bad])
    changes: dict[str, object] = {"resources.exclude": ",".join(excluded)}
    if set(bad) & set(expand_nodelist(resources.nodelist or "")):
        # All of it: Slurm 22.05 refuses a part of the nodes by name together with an exclusion.
        changes["resources.nodelist"] = ""
        if resources.nodes > 1:
            # The count may have come from the list.
            changes["resources.nodes"] = resources.nodes
    if cluster:
        left = [node for node in suitable_nodes(cluster, resources) if node.name not in excluded]
        if len(left) < resources.nodes:
            return None
    return Remedy(f"without {host}", changes)


def _more_time(
    plan: Plan, cluster: Cluster | None, account_limits: AccountLimits | None, needed: int | None
) -> Remedy | None:
    had = parse_duration(plan.resources.time or "")
    if not had and not needed:
        return None
    limits = [limit_for(needed) if needed else 2 * (had or 0)]
    if cluster and (partitions := cluster.partitions_named(plan.resources.partition)):
        limits += filter(None, [partitions[0].max_seconds])
        binding = binding_limits(plan.resources, partitions[0], account_limits) if account_limits else {}
        if "seconds" in binding:
            limits.append(binding["seconds"].amount)
    if min(limits) > (needed or had or 0):
        return Remedy("with more time", {"resources.time": format_duration(min(limits))})
    # There is no more time to be had, but the workload may be able to go on where it stopped.
    return workload_of(plan).remedy("more-time", plan, cluster)


def _more_memory(plan: Plan, cluster: Cluster | None) -> Remedy | None:
    had = parse_memory_mib(plan.resources.mem or "")
    if not had:
        return None
    wanted = 2 * had
    if cluster:
        # The job needs the memory on each of its nodes, so the smallest of the largest ones is the limit.
        sizes = sorted(node.memory_mib for node in suitable_nodes(cluster, plan.resources))
        wanted = min([wanted, *sizes[-plan.resources.nodes :]])
    if wanted <= had:
        return None
    return Remedy(
        "with more memory", {"resources.mem": f"{wanted}M" if wanted % 1024 else f"{wanted // 1024}G"}
    )
