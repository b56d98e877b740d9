"""Where the user's waiting jobs stand in the queue, and the limits that bind them."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.units import counted, format_duration
from clusterq.runs.tracking import cluster_name
from clusterq.slurm import priority, scontrol
from clusterq.slurm.accounting import AccountLimits, Association, read_account_limits
from clusterq.slurm.arrays import task_numbers, tasks_of
from clusterq.slurm.cluster import Partition
from clusterq.slurm.commands import destination
from clusterq.slurm.contention import hides_others
from clusterq.slurm.jobs import Job, current_user, parent_id_of
from clusterq.slurm.priority import Factor, InLine, Running, Share, factor_name
from clusterq.slurm.quotas import Measure, Usage, read_usage

_NEIGHBOURS = 40
_OF_EACH_JOB = (Measure.EACH_JOB, Measure.EACH_NODE, Measure.JOB_MINUTES)


@dataclass(frozen=True)
class Place:
    job: Job
    # Of several, the one where it is furthest ahead.
    partition: str
    priority: int
    factors: dict[str, Factor]
    # From 1, among the jobs that wait for their turn in that partition. None while it stands aside.
    place: int | None
    in_line: int
    # The site hides other users' jobs, so these count only the user's own.
    is_partial: bool
    # The jobs just ahead of it and behind, itself among them, each with its place.
    around: Sequence[tuple[int, InLine]] = ()

    def in_words(self) -> str:
        if self.place is None:
            return f"not in line ({self.job.reason or 'held'})"
        if self.is_partial:
            return f"{self.place} of your {self.in_line} in {self.partition}; others' jobs are hidden"
        return f"{self.place} of {self.in_line} in {self.partition}"

    def as_sentence(self) -> str:
        points = [f"{factor_name(name)} {factor.points}" for name, factor in self.factors.items()]
        of_what = f": {', '.join(points)}" if points else ""
        return f"Its place in the queue is {self.in_words()}. Its priority is {self.priority}{of_what}."

    def as_json(self) -> dict[str, Any]:
        return {
            "job_id": self.job.id,
            "name": self.job.name,
            "partition": self.partition,
            "reason": self.job.reason,
            "priority": self.priority,
            "factors": {name: factor.points for name, factor in self.factors.items()},
            "weights": {name: factor.weight for name, factor in self.factors.items()},
            "place": None if self.is_partial else self.place,
            "in_line": None if self.is_partial else self.in_line,
            "place_among_own": self.place if self.is_partial else None,
        }


class Limit(NamedTuple):
    owner: str
    # Slurm's name for it, such as MaxTRESPU.
    setting: str
    # `seconds`, `jobs`, or a name such as cpu, mem (MiB) or gres/gpu.
    resource: str
    limit: int
    # None for a limit on each job by itself.
    used: int | None
    words: str


@dataclass(frozen=True)
class QueueReport:
    places: list[Place] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    # What is not shown and why, by the part that it is about: priority, shares or limits.
    notes: dict[str, str] = field(default_factory=dict)
    # For a screen about one job: the running jobs of its partition that have the least time left.
    ending: Sequence[Running] = ()

    def as_json(self) -> dict[str, Any]:
        return {
            "waiting": [place.as_json() for place in self.places],
            "fair_share": [share._asdict() for share in self.shares],
            "limits": [limit._asdict() for limit in self.limits],
            "notes": list(self.notes.values()),
        }


def report_on_job(job: Job) -> QueueReport:
    """Return the place of one waiting job, with its account's share and the limits that bind it."""
    return _report([job], job.user, job)


def recent_report_on(job: Job) -> QueueReport | None:
    """Return the report for a screen that asks again and again. It is None while Slurm does not answer."""
    # Slurm's estimate of the start moves all the time, and is no part of the report.
    return _report_in_minute(job._replace(started=None), int(time.monotonic() // 60), destination())


@lru_cache(maxsize=8)
def _report_in_minute(job: Job, _minute: int, _destination: object) -> QueueReport | None:
    with suppress(ClusterqError):
        return replace(report_on_job(job), ending=priority.read_running(job.partition)[:_NEIGHBOURS])
    return None


def report_on_user(waiting: Sequence[Job]) -> QueueReport:
    return _report(waiting, current_user(), None)


def _report(waiting: Sequence[Job], user: str, only: Job | None) -> QueueReport:
    notes = {}
    places = _places(waiting, user) if waiting else []
    if not priority.weighs_factors():
        notes["priority"] = "Priority has no factors here: jobs start in the order of their submits."
    elif not any(place.factors for place in places) and any(place.place for place in places):
        notes["priority"] = "No factor of priority has a weight here, or the site hides them."

    shares = [share for share in priority.read_shares(user) if not only or share.account == only.account]
    if not scontrol.keeps_accounts():
        notes["shares"] = "This cluster keeps no accounts, so there is no fair share."
    elif not shares:
        notes["shares"] = "Slurm shows no fair share for you here."
    elif scontrol.read_config().get("PriorityWeightFairShare", "0") == "0":
        notes["shares"] = "Fair share has no weight in priority here."

    partitions = scontrol.read_partitions()
    if only:
        partitions = tuple(item for item in partitions if item.name in only.partition.split(","))
    account_limits = usage = None
    if scontrol.keeps_accounts() and user == current_user():
        account_limits = read_account_limits(user, cluster_name())
        usage = read_usage(account_limits)
    limits = _account_limits(usage, partitions, only) if usage else []
    if not usage:
        notes["limits"] = _why_no_limits(user, account_limits)
    return QueueReport(places, shares, [*limits, *_partition_limits(partitions)], notes)


def _why_no_limits(user: str, account_limits: AccountLimits | None) -> str:
    if not scontrol.keeps_accounts():
        return "Without accounting, only partitions have limits."
    if user != current_user():
        return f"The limits of {user} are not shown."
    if not account_limits:
        return "The accounting database does not answer, so the limits of your accounts are not known."
    return "This cluster enforces no limits of an account or a QOS on you."


def _places(waiting: Sequence[Job], user: str) -> list[Place]:
    line, factors = priority.read_line(), priority.read_factors(user)
    is_partial = hides_others(entry.user for entry in line)
    in_order, by_parent = defaultdict[str, list[InLine]](list), defaultdict[str, list[InLine]](list)
    for entry in sorted(line, key=lambda entry: entry.order):
        by_parent[parent_id_of(entry.id)].append(entry)
        if not entry.stands_aside:
            in_order[entry.partition].append(entry)
    # For each partition, the jobs ahead of each entry. The last number is all of them.
    ahead = {name: [0, *accumulate(entry.jobs for entry in entries)] for name, entries in in_order.items()}

    def place_of(job: Job, entry: InLine) -> Place:
        counts, place = ahead.get(entry.partition, [0]), None
        entries, index = in_order[entry.partition], 0
        if not entry.stands_aside:
            index = bisect_left(entries, entry.order, key=lambda other: other.order)
            first = min(task_numbers(job.task), default=0)
            earlier_tasks = sum(task < first for task in task_numbers(tasks_of(entry.id)))
            place = counts[index] + earlier_tasks + 1
        own = factors.get((entry.raw_id, entry.partition), {})
        near = range(max(index - _NEIGHBOURS, 0), min(index + _NEIGHBOURS, len(entries)))
        around = [(counts[other] + 1, entries[other]) for other in near] if len(waiting) == 1 else []
        # A task beyond its array's limit is not among those counted.
        in_line = max(counts[-1], place or 0)
        return Place(job, entry.partition, entry.priority, own, place, in_line, is_partial, around)

    places = []
    for job in waiting:
        candidates = [place_of(job, entry) for entry in by_parent[job.parent_id] if _is_entry_of(job, entry)]
        places += sorted(candidates, key=_soonest_first)[:1]
    return sorted(places, key=_soonest_first)


def _is_entry_of(job: Job, entry: InLine) -> bool:
    tasks = task_numbers(tasks_of(entry.id))
    return bool(tasks & task_numbers(job.task)) if job.task else entry.raw_id == job.raw_id


def _soonest_first(place: Place) -> tuple[bool, int]:
    return place.place is None, place.place or 0


def _account_limits(usage: Usage, partitions: Sequence[Partition], only: Job | None) -> list[Limit]:
    """Return the limits on one job, or on any that the user could submit. Those that are shared come first."""
    known = usage.account_limits
    limits: list[Limit] = []
    # Partitions differ here only by their QOS. Where the site hides them, any will do.
    for partition in partitions or [Partition("")]:
        if only:
            association = known.association(only.account, partition.name)
            choices = [(association, only.qos)] if association else []
        else:
            usable = [item for item in known.associations if item.partition in ("", partition.name)]
            choices = [(item, qos) for item in usable for qos in item.qos or ("",)]
        for association, qos in choices:
            limits += _limits_of(usage, association, qos or None, partition)
    return sorted(
        set(limits), key=lambda limit: (limit.used is None, limit.owner, limit.setting, limit.resource)
    )


def _limits_of(
    usage: Usage, association: Association, qos: str | None, partition: Partition
) -> Iterable[Limit]:
    for quota in usage.quotas(association, qos, partition):
        owner = quota.owner
        if quota.is_personal:
            owner = f"you in {owner}"
        elif quota.setting.endswith("PA"):
            owner = f"{owner} for account {association.account}"
        words, used = quota.in_words(quota.limit), None
        if quota.measure is Measure.EACH_NODE:
            words += " a node"
        elif quota.measure in _OF_EACH_JOB:
            words += " a job"
        else:
            words += " in the queue" if quota.measure is Measure.QUEUED else ""
            used = quota.used
        yield Limit(owner, quota.setting, quota.resource, quota.limit, used, words)
    known = usage.account_limits
    names = [name for name in known.qos_order(association, qos, partition.qos) if name in known.qos]
    owners = [(f"QOS {name}", known.qos[name].limits) for name in names]
    for owner, limits in [*owners, (f"you in account {association.account}", association.limits)]:
        if seconds := limits.get(("job", "seconds")):
            yield Limit(owner, "MaxWall", "seconds", seconds, None, f"{format_duration(seconds)} a job")
            # The first that sets it decides.
            return


def _partition_limits(partitions: Sequence[Partition]) -> Iterable[Limit]:
    for partition in partitions:
        owner = f"partition {partition.name}"
        if seconds := partition.max_seconds:
            yield Limit(owner, "MaxTime", "seconds", seconds, None, f"{format_duration(seconds)} a job")
        if nodes := partition.max_nodes:
            yield Limit(owner, "MaxNodes", "node", nodes, None, f"{counted(nodes, 'node')} a job")
