"""Whether a job that Slurm accepts could start at once, and what it would wait for."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from clusterq.base.findings import Finding
from clusterq.base.units import format_duration, parse_memory_mib
from clusterq.plan.model import Plan, Resources
from clusterq.plan.placement import suitable_nodes
from clusterq.preflight.limits import requested_seconds
from clusterq.slurm.accounting import AccountLimits
from clusterq.slurm.cluster import Availability, Cluster, Node, Partition, gpu_types_of
from clusterq.slurm.contention import Reservation, WaitingJobs, read_reservations, read_waiting_jobs
from clusterq.slurm.jobs import current_user
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.slurm.quotas import Measure, Quota, Usage, read_usage

_A_YEAR = 365 * 86400


@dataclass
class Competition:
    """What stands between a job and the nodes. Each part is read from the controller once, if it is needed."""

    cluster: Cluster
    account_limits: AccountLimits | None

    @cached_property
    def usage(self) -> Usage | None:
        return read_usage(self.account_limits)

    @cached_property
    def reservations(self) -> list[Reservation]:
        return read_reservations()

    @cached_property
    def waiting_jobs(self) -> WaitingJobs | None:
        return read_waiting_jobs()

    def over_quota(self, plan: Plan, partition: Partition) -> Finding | None:
        """Return an error for a limit that the job alone exceeds, or a warning for one that is in use."""
        resources, usage = plan.resources, self.usage
        if not usage:
            return None
        association = usage.account_limits.association(resources.account, partition.name)
        if not association:
            return None
        asked = self._charged(plan, partition)
        # Where the job names no time, Slurm gives it as much as its limits allow.
        minutes = 1
        if resources.time:
            minutes = math.ceil(_seconds(resources, partition) / 60)
        quotas = usage.quotas(association, resources.qos, partition)
        exceeded = [quota for quota in quotas if quota.charge(asked, minutes) > quota.left]
        if not exceeded:
            return None
        for quota in exceeded:
            charge = quota.charge(asked, minutes)
            if charge > quota.limit:
                whole = ", as it takes whole nodes" if _takes_whole_nodes(resources, partition) else ""
                message = f"{quota} This job needs {quota.in_words(charge)}{whole}."
                fix = "Ask for less, or choose another partition, account (-A) or QOS (-q)."
                return Finding("qos-limit", "error", message, fix)
        return _in_use(exceeded[0])

    def _charged(self, plan: Plan, partition: Partition) -> Counter[str]:
        """Return the job's amount of each resource that a limit can name."""
        resources = plan.resources
        nodes = suitable_nodes(self.cluster, resources, [partition])
        # The weights of `billing` are the site's own, so only a limit on it that is used up is seen.
        each = Counter({"node": 1, "cpu": plan.cpus_per_node, "gres/gpu": resources.gpus_per_node or 0})
        if resources.gpu_request == "none":
            each["gres/gpu"] = 0
        each["mem"] = resources.mem_mib
        if nodes and resources.mem == "0":
            each["mem"] = min(node.memory_mib for node in nodes)
        if nodes and _takes_whole_nodes(resources, partition):
            each["cpu"] = min(node.cpus for node in nodes)
            each["gres/gpu"] = min(node.total_gpus(_gres_type(resources)) for node in nodes)
        # A job that names no type is charged for the type that it gets.
        types = gpu_types_of(nodes)
        gpu_type = _gres_type(resources)
        if not gpu_type and len(types) == 1:
            (gpu_type,) = types
        if gpu_type:
            each[f"gres/gpu:{gpu_type}"] = each["gres/gpu"]
        asked = Counter({name: amount * resources.nodes for name, amount in each.items()})
        asked.update(jobs=1, billing=1)
        return asked

    def ready_nodes(self, plan: Plan, partition: Partition) -> list[Node]:
        """Return the nodes on which the job could start now, and run to its time limit."""
        roomy = self._nodes_with_room(plan, partition)
        if not roomy or not self.waiting_jobs:
            return roomy
        # Backfill starts a job on a node that is promised to another only if it ends in time.
        end = time.time() + _seconds(plan.resources, partition)
        return [node for node in roomy if self.waiting_jobs.promised.get(node.name, end) >= end]

    def is_promised_away(self, plan: Plan, partition: Partition) -> bool:
        """Return whether the job lacks only nodes that the scheduler keeps for jobs in the queue."""
        nodes = suitable_nodes(self.cluster, plan.resources, [partition])
        planned = sum(node.availability is Availability.PLANNED for node in nodes)
        return len(self._nodes_with_room(plan, partition)) + planned >= plan.resources.nodes

    def has_no_rivals(self, nodes: list[Node]) -> bool:
        """Return whether no job is in line in any partition that has one of these nodes."""
        waiting = self.waiting_jobs
        return waiting is not None and all(waiting.in_line.isdisjoint(node.partitions) for node in nodes)

    def _nodes_with_room(self, plan: Plan, partition: Partition) -> list[Node]:
        in_reservation = bool(plan.resources.reservation)
        if not partition.takes_jobs(in_reservation=in_reservation):
            return []
        roomy = []
        for node in self._unreserved_nodes(plan, partition):
            seen = node.unreserved() if in_reservation else node
            if _has_room(seen.seen_from(partition), plan):
                roomy.append(node)
        return roomy

    def _allowed_nodes(self, plan: Plan, partition: Partition) -> list[Node]:
        resources = plan.resources
        named = set(expand_nodelist(resources.nodelist or ""))
        excluded = set(expand_nodelist(resources.exclude or ""))
        suitable = suitable_nodes(self.cluster, resources, [partition])
        nodes = [node for node in suitable if node.name not in excluded]
        # A list that names too few nodes is filled up with any others.
        if len(named) < resources.nodes:
            return nodes
        return [node for node in nodes if node.name in named]

    def _unreserved_nodes(self, plan: Plan, partition: Partition) -> list[Node]:
        """Return the allowed nodes that no reservation keeps from the job."""
        nodes = self._allowed_nodes(plan, partition)
        reserved: set[str] = set()
        if plan.resources.reservation:
            # A job in a reservation runs only on that reservation's nodes.
            own = plan.resources.reservation.split(",")
            for reservation in self.reservations:
                if reservation.name in own and reservation.is_active:
                    reserved.update(reservation.nodes)
            return [node for node in nodes if node.name in reserved]
        for reservation in self._in_the_way(plan, partition):
            reserved.update(reservation.nodes)
        return [node for node in nodes if node.name not in reserved]

    def _in_the_way(self, plan: Plan, partition: Partition) -> list[Reservation]:
        seconds = _seconds(plan.resources, partition)
        return [item for item in self.reservations if item.begins_within(seconds)]

    def behind_reservation(self, plan: Plan, partition: Partition) -> Finding | None:
        """Return a warning if reservations leave the job too few nodes, whatever else runs."""
        nodes, needed = self._allowed_nodes(plan, partition), plan.resources.nodes
        if plan.resources.reservation or len(nodes) < needed:
            return None
        if len(self._unreserved_nodes(plan, partition)) >= needed:
            return None
        names = {node.name for node in nodes}
        touching = [item for item in self._in_the_way(plan, partition) if item.nodes & names]
        last, now = max(touching, key=lambda item: item.start), time.time()
        message = f"The job would wait for the reservation {last.name} to end, in {format_duration(last.end - now)}."
        if last.start - now < 120:
            fix = f"If it is yours, add --reservation {last.name}."
        else:
            fix = f"To end before it begins, give -t {int(last.start - now) // 60 - 1} or less."
        return Finding("reservation", "warning", message, fix)

    def obstacle(self, plan: Plan, partition: Partition) -> Finding | None:
        return self.over_quota(plan, partition) or self.behind_reservation(plan, partition)


def check_wait(plan: Plan, cluster: Cluster, account_limits: AccountLimits | None) -> list[Finding]:
    """Name the limit or reservation that the job would wait for in every one of its partitions."""
    competition = Competition(cluster, account_limits)
    findings = []
    for partition in cluster.partitions_named(plan.resources.partition):
        finding = competition.obstacle(plan, partition)
        if not finding:
            return []
        findings.append(finding)
    # The job runs wherever it can, so a warning in one partition counts before an error in another.
    findings.sort(key=lambda finding: finding.severity == "error")
    return findings[:1]


def is_deferred(plan: Plan) -> bool:
    """Return whether the request itself says that the job is not to start yet."""
    resources = plan.resources
    begins_later = any(word.startswith(("-b", "-H")) for word in resources.directives)
    return begins_later or plan.waits_for_jobs or resources.has_directive("--begin", "--hold")


def _in_use(quota: Quota) -> Finding:
    if quota.measure is Measure.BUDGET:
        effect = "The job would wait until that is raised or reset."
    elif quota.measure is Measure.QUEUED:
        effect = "Slurm takes no more until one has ended."
    else:
        effect = "The job would wait for others to end."
    fix = "Another account (-A) or QOS (-q) may have room."
    return Finding("limit-in-use", "warning", f"{quota} {effect}", fix)


def _seconds(resources: Resources, partition: Partition) -> float:
    """Return the time limit that the job would get, up to a year."""
    for seconds in (requested_seconds(resources), partition.default_seconds, partition.max_seconds):
        if seconds:
            return min(seconds, _A_YEAR)
    return _A_YEAR


def _gres_type(resources: Resources) -> str | None:
    return resources.gpu_type if resources.gpu_request in ("gpus-per-node", "gres") else None


def _takes_whole_nodes(resources: Resources, partition: Partition) -> bool:
    return resources.exclusive or partition.exclusive == "node"


def _has_room(node: Node, plan: Plan) -> bool:
    resources = plan.resources
    if resources.exclusive or resources.mem == "0":
        return node.is_wholly_free
    # --exclusive=user and --exclusive=mcs share a node only with the user's own jobs.
    if resources.has_directive("--exclusive") and node.owner != current_user():
        return node.is_wholly_free
    if not node.gpus and resources.gpus_per_node:
        # Where Slurm does not count GPUs, any job on the node may be using them.
        return node.is_wholly_free
    return (
        node.availability is Availability.FREE
        and node.free_gpus(_gres_type(resources)) >= (resources.gpus_per_node or 0)
        and node.cpus - node.cpus_used >= plan.cpus_per_node
        and node.memory_mib - node.memory_used_mib >= _memory_mib(plan)
    )


def _memory_mib(plan: Plan) -> int:
    """Return what the job asks for on each node, in any of sbatch's three ways."""
    counts = {"--mem-per-cpu": plan.cpus_per_node, "--mem-per-gpu": plan.resources.gpus_per_node or 0}
    for directive in plan.resources.directives:
        name, _, size = directive.partition("=")
        if name in counts:
            return counts[name] * (parse_memory_mib(size) or 0)
    return plan.resources.mem_mib
