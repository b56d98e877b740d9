"""The request against the user's accounts and QOS. Slurm queues a job over these limits, and never starts it."""

from collections.abc import Iterator
from typing import NamedTuple

from clusterq.base.errors import did_you_mean
from clusterq.base.findings import Finding
from clusterq.base.units import counted, format_duration
from clusterq.plan.model import Plan, Resources
from clusterq.preflight.limits import requested_seconds
from clusterq.slurm.accounting import AccountLimits
from clusterq.slurm.cluster import Cluster, Partition

_NAMES = {"seconds": "seconds", "node": "nodes", "gres/gpu": "gpus", "cpu": "cpus", "mem": "memory"}
_NOUNS = {"nodes": "node", "gpus": "GPU", "cpus": "CPU"}


class Limit(NamedTuple):
    # The QOS or account that sets it.
    owner: str
    amount: int


def check_accounts(plan: Plan, cluster: Cluster, account_limits: AccountLimits | None) -> list[Finding]:
    """Return the findings about the job's account and QOS.

    With several partitions, the job runs in whichever takes it.
    """
    if not account_limits:
        return []
    partitions = cluster.partitions_named(plan.resources.partition)
    verdicts = [list(check_account(plan, partition, account_limits)) for partition in partitions]
    return min(verdicts, key=len, default=[])


def check_account(plan: Plan, partition: Partition, account_limits: AccountLimits) -> Iterator[Finding]:
    resources = plan.resources
    # A user without associations can submit only where they are not enforced.
    if not account_limits.associations:
        return
    association = account_limits.association(resources.account, partition.name)
    if not association:
        usable = sorted(
            {item.account for item in account_limits.associations if item.partition in ("", partition.name)}
        )
        account = resources.account or account_limits.default_account
        fix = "Choose another -p."
        if usable:
            fix = f"{did_you_mean(account, usable)}Choose one with -A: {', '.join(usable)}."
        yield Finding(
            "account", "error", f"You cannot use the account {account} in partition {partition.name}.", fix
        )
        return
    if resources.qos and resources.qos.lower() not in association.qos:
        fix = (
            f"{did_you_mean(resources.qos, association.qos)}Choose one with -q: {', '.join(association.qos)}."
        )
        yield Finding("qos", "error", f"The account {association.account} has no QOS {resources.qos}.", fix)
        return
    asked = {
        "seconds": requested_seconds(resources) or 0,
        "nodes": resources.nodes,
        "gpus": resources.total_gpus,
        "cpus": resources.nodes * plan.cpus_per_node,
        "memory": resources.nodes * resources.mem_mib,
    }
    for what, (owner, limit) in binding_limits(resources, partition, account_limits).items():
        if asked[what] > limit:
            message = f"The {owner} allows a job {in_words(what, limit)}, and this one asks for more."
            yield Finding("qos-limit", "error", message, "Ask for less, or choose another QOS with -q.")


def within_limits(plan: Plan, limits: dict[str, Limit]) -> dict[str, object]:
    """Return dotted keys with lower values, for the time, CPUs and memory that are over these limits."""
    resources, nodes = plan.resources, plan.resources.nodes
    amounts = {what: limit.amount for what, limit in limits.items()}
    seconds, cpus, memory = amounts.get("seconds", 0), amounts.get("cpus", 0), amounts.get("memory", 0)
    lower: dict[str, object] = {}
    if 0 < seconds < (requested_seconds(resources) or 0):
        lower["resources.time"] = format_duration(seconds)
    if 0 < cpus < nodes * plan.cpus_per_node:
        lower["resources.cpus_per_task"] = max(cpus // (nodes * plan.tasks_per_node), 1)
    if 0 < memory < nodes * resources.mem_mib:
        lower["resources.mem"] = f"{max(memory // nodes, 1)}M"
    return lower


def in_words(what: str, amount: int) -> str:
    """Return a limit's amount with its unit. `what` is a key of `binding_limits`."""
    if what in _NOUNS:
        return counted(amount, _NOUNS[what])
    return format_duration(amount) if what == "seconds" else f"{amount}M of memory"


def binding_limits(
    resources: Resources, partition: Partition, account_limits: AccountLimits
) -> dict[str, Limit]:
    """Return, for seconds, nodes, gpus, cpus and memory, who allows this job the least, and how much."""
    association = account_limits.association(resources.account, partition.name)
    if not association:
        return {}
    names = account_limits.qos_order(association, resources.qos, partition.qos)
    order = []
    for name in names:
        if name in account_limits.qos:
            order.append((f"QOS {name}", account_limits.qos[name].limits))
    order.append((f"account {association.account}", association.limits))
    # In Slurm's order, the first that sets a limit decides.
    deciding: dict[tuple[str, str], Limit] = {}
    for owner, limits in reversed(order):
        for key, limit in limits.items():
            deciding[key] = Limit(owner, limit)
    known = dict(_NAMES)
    if resources.gpu_request != "constraint":
        known[f"gres/gpu:{resources.gpu_type}"] = "gpus"
    # Several limits may bear on one thing, such as the GPUs of a job and of each node. The lowest binds.
    binding: dict[str, Limit] = {}
    for (scope, name), (owner, limit) in deciding.items():
        what = known.get(name)
        total = limit * resources.nodes if scope == "node" else limit
        if what and (what not in binding or total < binding[what].amount):
            binding[what] = Limit(owner, total)
    return binding
