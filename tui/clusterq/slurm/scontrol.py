"""The cluster as `scontrol` prints it. Text, because no JSON schema spans the releases in use."""

import re
from functools import cache
from typing import Literal, NamedTuple

from clusterq.base.units import parse_duration
from clusterq.slurm import commands
from clusterq.slurm.cluster import Cluster, Node, Partition
from clusterq.slurm.gres import parse_gpus

# These stand on a line of their own and may hold spaces and `=`.
_FREE_TEXT = ("Reason=", "OS=", "Comment=", "Extra=")
_NOTHING = ("", "(null)", "N/A", "ALL", "NONE")


def read_cluster() -> Cluster:
    # GresUsed is printed only with --details.
    return Cluster(
        partitions=read_partitions(), nodes=parse_nodes(unless_private("--details", "show", "node"))
    )


def read_partitions() -> tuple[Partition, ...]:
    return parse_partitions(unless_private("show", "partition"))


class PartitionTerms(NamedTuple):
    is_preemptible: bool
    # What its resources count for in an account's usage, as in `CPU=1,GRES/gpu=16`.
    billing_weights: frozenset[str]


def read_partition_terms() -> dict[str, PartitionTerms]:
    terms = {}
    for record in records(unless_private("show", "partition"), "PartitionName"):
        is_preemptible = record.get("PreemptMode", "OFF") not in ("OFF", "GANG")
        weights = frozenset(_names(record, "TRESBillingWeights"))
        terms[record["PartitionName"]] = PartitionTerms(is_preemptible, weights)
    return terms


def unless_private(*arguments: str) -> str:
    """Return what scontrol prints, or nothing where the site hides it.

    Under PrivateData the controller refuses to answer, and jobs can be submitted all the same.
    """
    try:
        return commands.run("scontrol", *arguments).stdout
    except commands.SlurmRefused as refusal:
        if "denied" in refusal.cause:
            return ""
        raise


def read_config() -> dict[str, str]:
    return _config_of(commands.destination())


@cache
def _config_of(_destination: object) -> dict[str, str]:
    text = commands.run("scontrol", "show", "config").stdout
    return dict(re.findall(r"^(\w+) += (.*)$", text, re.MULTILINE))


def keeps_accounts() -> bool:
    return read_config().get("AccountingStorageType", "").endswith("slurmdbd")


def is_private(kind: Literal["jobs", "reservations"]) -> bool:
    """Tell whether the site hides other users' records of this kind."""
    return kind in read_config().get("PrivateData", "")


def release() -> tuple[int, ...]:
    """Return the controller's release, such as (24, 11)."""
    return tuple(map(int, re.findall(r"\d+", read_config().get("SLURM_VERSION", ""))[:2]))


def records(text: str, first_key: str) -> list[dict[str, str]]:
    found: list[dict[str, str]] = []
    for line in text.splitlines():
        if line.startswith(f"{first_key}="):
            found.append({})
        line = line.strip()
        if found:
            for pair in [line] if line.startswith(_FREE_TEXT) else line.split():
                key, _, value = pair.partition("=")
                found[-1].setdefault(key, value)
    return found


def _number(record: dict[str, str], key: str) -> int | None:
    value = record.get(key, "")
    return int(value) if value.isdecimal() else None


def _names(record: dict[str, str], key: str) -> tuple[str, ...]:
    value = record.get(key, "")
    return () if value in _NOTHING else tuple(value.split(","))


def _owner(record: dict[str, str]) -> str:
    """Return the name in `Owner=ada(1000)`, or else the MCS label."""
    owners = _names(record, "Owner") + _names(record, "MCS_label")
    return owners[0].partition("(")[0] if owners else ""


def _exclusive(record: dict[str, str]) -> Literal["node", "user"] | None:
    """Return whether the partition gives a node to one job or to one user.

    Slurm 26.05 has one field for what earlier releases spread over three.
    """
    if record.get("Exclusive") in ("NODE", "TOPO"):
        return "node"
    if record.get("OverSubscribe") == "EXCLUSIVE" or record.get("ExclusiveTopo") == "YES":
        return "node"
    if record.get("Exclusive") == "USER" or record.get("ExclusiveUser") == "YES":
        return "user"
    return None


def parse_nodes(text: str) -> tuple[Node, ...]:
    return tuple(_node(record) for record in records(text, "NodeName"))


def _node(record: dict[str, str]) -> Node:
    state = record.get("State", "UNKNOWN").replace("*", "+NOT_RESPONDING")
    return Node(
        name=record["NodeName"],
        state=tuple(state.split("+")),
        partitions=_names(record, "Partitions"),
        cpus=_number(record, "CPUEfctv") or _number(record, "CPUTot") or 0,
        cpus_used=_number(record, "CPUAlloc") or 0,
        memory_mib=(_number(record, "RealMemory") or 0) - (_number(record, "MemSpecLimit") or 0),
        memory_used_mib=_number(record, "AllocMem") or 0,
        gpus=parse_gpus(record.get("Gres", ""), record.get("GresUsed", "")),
        threads_per_core=_number(record, "ThreadsPerCore") or 1,
        features=_names(record, "AvailableFeatures"),
        reason=record.get("Reason", ""),
        owner=_owner(record),
    )


def parse_partitions(text: str) -> tuple[Partition, ...]:
    return tuple(_partition(record) for record in records(text, "PartitionName"))


def _partition(record: dict[str, str]) -> Partition:
    qos_names = _names(record, "QoS")
    return Partition(
        name=record["PartitionName"],
        is_default=record.get("Default") == "YES",
        state=record.get("State", "UP"),
        max_seconds=parse_duration(record.get("MaxTime", "")),
        min_nodes=_number(record, "MinNodes") or 0,
        max_nodes=_number(record, "MaxNodes"),
        max_cpus_per_node=_number(record, "MaxCPUsPerNode"),
        max_memory_per_node_mib=_number(record, "MaxMemPerNode"),
        max_memory_per_cpu_mib=_number(record, "MaxMemPerCPU"),
        allow_accounts=_names(record, "AllowAccounts"),
        deny_accounts=_names(record, "DenyAccounts"),
        allow_qos=_names(record, "AllowQos"),
        deny_qos=_names(record, "DenyQos"),
        qos=qos_names[0] if qos_names else None,
        default_seconds=parse_duration(record.get("DefaultTime", "")),
        exclusive=_exclusive(record),
        needs_reservation=record.get("ReqResv") == "YES",
        is_root_only=record.get("RootOnly") == "YES",
    )
