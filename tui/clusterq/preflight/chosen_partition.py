"""The check of a partition that clusterq chose, since the default one cannot hold the job."""

from clusterq.base.findings import Finding
from clusterq.plan.draft import Draft
from clusterq.plan.placement import suitable_nodes
from clusterq.slurm.cluster import Cluster
from clusterq.slurm.scontrol import read_partition_terms

_RULE = "chosen-partition"


def check_chosen_partition(draft: Draft, cluster: Cluster) -> list[Finding]:
    """Say where the job goes. Only the user can trade the default partition's terms for more nodes."""
    resources = draft.plan.resources
    default = next(iter(cluster.partitions_named(None)), None)
    chosen = resources.partition
    if not default or not chosen or chosen == default.name or "resources.partition" not in draft.defaulted:
        return []
    has_some_nodes = bool(suitable_nodes(cluster, resources, [default]))
    lack = "too few" if has_some_nodes else "no"
    reason = f"The default partition {default.name} has {lack} nodes that suit the job"
    drawback = _drawback(chosen, default.name)
    if not drawback:
        return [Finding(_RULE, "note", f"{reason}, so it goes to {chosen}.")]
    if has_some_nodes:
        fix = f"Give -p {chosen} if that will do. `clusterq fit` lists the shapes of every partition."
        return [Finding(_RULE, "error", f"{reason}. Partition {chosen} has enough, but {drawback}.", fix)]
    message = f"{reason}, so it goes to {chosen}, where {drawback}."
    return [Finding(_RULE, "warning", message, "Name the partition with -p.")]


def _drawback(chosen: str, default: str) -> str:
    terms = read_partition_terms()
    if chosen not in terms or default not in terms:
        return ""
    if terms[chosen].is_preemptible and not terms[default].is_preemptible:
        return "jobs can be preempted"
    if terms[chosen].billing_weights and terms[chosen].billing_weights != terms[default].billing_weights:
        return "jobs are billed at other rates"
    return ""
