"""Slurm's reason for a pending job, in plain words and with the limit that applies."""

import re
import time
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from clusterq.base.units import format_duration
from clusterq.explain.diagnosis import UNKNOWN, Diagnosis, Evidence
from clusterq.plan.model import Resources
from clusterq.preflight.account import Limit, binding_limits, in_words
from clusterq.slurm.accounting import AccountLimits
from clusterq.slurm.cluster import Availability, Cluster, Partition
from clusterq.slurm.jobs import Job
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.workloads.remedy import Remedy

_RESOURCES = {"gres": "GPUs", "cpu": "CPUs", "mem": "memory", "node": "nodes", "billing": "billing units"}
# Slurm puts the start a year ahead when a job in the way has no time limit.
_NO_ESTIMATE = 360 * 86400


@cache
def _reasons() -> list[dict[str, Any]]:
    text = (files(__package__) / "reasons.toml").read_text(encoding="utf-8")
    return list(tomllib.loads(text)["reason"])


def explain_reason(reason: str, job_id: str = "JOB") -> Diagnosis:
    entry = next((entry for entry in _reasons() if re.match(entry["pattern"], reason)), None)
    if entry is None:
        return Diagnosis(UNKNOWN, f"Slurm's reason is {reason}.", "See JOB REASON CODES in `man squeue`.")
    words = {
        "job": job_id,
        "owner": "QOS" if reason.startswith("QOS") else "account",
        "resource": _limited_resource(reason),
    }
    return Diagnosis(
        entry["kind"],
        entry["summary"].format_map(words),
        entry["fix"].format_map(words),
        will_start=entry.get("will_start", True),
        remedy_name=entry.get("remedy", ""),
    )


def _limited_resource(reason: str) -> str:
    for word, name in _RESOURCES.items():
        if word in reason.lower():
            return name
    return "jobs" if "Jobs" in reason or "Submit" in reason else "resources"


def explain_pending(job: Job, cluster: Cluster | None, account_limits: AccountLimits | None) -> Diagnosis:
    found = explain_reason(job.reason, job.id)
    if job.reason == "BeginTime" and job.restarts:
        found = replace(found, summary="Slurm holds a requeued job back, by default for two minutes.")
    partitions = cluster.partitions_named(job.partition) if cluster else []
    limits = _limits(job, partitions[0], account_limits) if partitions else {}
    notes: list[str] = []
    if found.kind in ("qos-limit", "request-unsatisfiable"):
        notes += _exceeded(job, limits)
        # No amount of waiting helps a job that is over a shared limit by itself.
        if found.will_start and any(limit < job.gpus for _, limit in limits.get("gpus", [])):
            found = replace(found, will_start=False, fix="Ask for less, or choose another QOS or account.")
    if cluster and found.kind == "nodes-unavailable":
        notes += _unavailable_nodes(job, cluster, partitions)
    allowed = min((limit for _, limit in limits.get("seconds", [])), default=None)
    if found.remedy_name == "allowed-time" and allowed:
        limit = format_duration(allowed)
        found = replace(
            found,
            remedy=Remedy("with the longest time allowed", {"resources.time": limit}),
        )
    has_estimate = found.will_start and job.started and job.started - time.time() < _NO_ESTIMATE
    return replace(
        found,
        evidence=(Evidence(f"JobState=PENDING Reason={job.reason or 'None'}"),),
        notes=tuple(notes),
        start=job.started if has_estimate else None,
    )


def _limits(job: Job, partition: Partition, account_limits: AccountLimits | None) -> dict[str, list[Limit]]:
    """Return for each quantity who limits it, and to what."""
    limits: dict[str, list[Limit]] = defaultdict(list)
    for what, limit in (("seconds", partition.max_seconds), ("nodes", partition.max_nodes)):
        limits[what] = []
        if limit:
            limits[what].append(Limit(f"partition {partition.name}", limit))
    if account_limits:
        resources = Resources(account=job.account or None, qos=job.qos or None, nodes=job.nodes or 1)
        for what, binding in binding_limits(resources, partition, account_limits).items():
            limits[what].append(binding)
    return limits


def _exceeded(job: Job, limits: dict[str, list[Limit]]) -> Iterator[str]:
    """Yield a sentence for each limit that may be what holds the job back."""
    asked = {"seconds": job.time_limit, "nodes": job.nodes, "gpus": job.gpus}
    for what, owners in limits.items():
        for owner, limit in owners:
            allows = f"The {owner} allows {in_words(what, limit)}"
            if what not in asked:
                if what[:3] in job.reason.lower():
                    yield f"{allows}."
                continue
            amount = asked[what]
            # A limit on GPUs may be for all of a user's jobs together, so it binds below its value too.
            if amount is None or amount > limit or (what == "gpus" and "GRES" in job.reason):
                request = "unlimited time" if amount is None else in_words(what, amount)
                yield f"{allows}; the job asks for {request}."


def _unavailable_nodes(job: Job, cluster: Cluster, partitions: list[Partition]) -> list[str]:
    named = set(expand_nodelist(job.reason.partition("UnavailableNodes:")[2]))
    down = [node for node in cluster.nodes_in(partitions) if node.availability is Availability.UNAVAILABLE]
    if named:
        down = [node for node in down if node.name in named]
    notes = [
        f"{node.name} is {'+'.join(node.state)}: {node.reason or 'no reason given'}" for node in down[:3]
    ]
    if len(down) > 3:
        notes.append(f"So are {len(down) - 3} more.")
    return notes
