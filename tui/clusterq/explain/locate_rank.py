"""Which rank an error came from, and on which node it ran.

The line itself may have a rank's label or NCCL's host prefix. What it lacks comes from torchrun's closing
summary, or without torchrun from srun's line about the task that exited. The hosts that clusterq's own
tasks reported overrule all of these.
"""

import re
from dataclasses import dataclass

from clusterq.explain.rule_set import Role
from clusterq.explain.scan import Hit
from clusterq.slurm.nodelist import expand_ranges

_NCCL_PREFIX = re.compile(r"([A-Za-z][\w.-]{0,80}):\d+:\d+ \[\d+\]|\[([A-Za-z][\w.-]{0,80}):\d+[\]:]")
_NAMED_RANK = re.compile(r"(?i)\[(?:[^][]{0,60}[ ,])?rank[ =:]?(\d{1,6})\]")
_RAY_WORKER = re.compile(r"(?:\(pid=\d+, ip=|Worker IP address: )([\da-f.:]*[\da-f])")
_SUMMARY_FIELD = re.compile(r"\s*(host|rank|exitcode) +: (-?[\w.-]{1,255})")
_MAX_SUMMARIES, _SUMMARY_BYTES = 128, 16 * 1024


@dataclass(frozen=True)
class _FailedRank:
    """This is one entry of torchrun's closing summary."""

    hit: Hit
    host: str
    rank: int
    status: str


def locate(
    hit: Hit, hits: list[Hit], hosts: dict[int, str], nodes: list[str]
) -> tuple[int | None, str | None]:
    """Return the rank and the host. `hosts` is what is known for sure, and `nodes` has Slurm's names."""
    groups = hit.groups
    if hit.rule.witness:
        return _locate_culprit(hit, hits, hosts)
    failures = _summaries(hits)
    exits = [other for other in hits if other.rule.kind == "task-exit"]
    under_torchrun = bool(failures) or any(other.rule.kind == "torchrun" for other in hits)
    rank = _own_rank(hit, under_torchrun, bool(hosts))
    host = groups.get("host") or _host_in(hit)
    if failure := _summary_entry_for(hit, rank, failures):
        rank, host = failure.rank, host or failure.host
    if not under_torchrun and (task := _task_exit_for(hit, rank, exits)):
        host = host or task.groups["host"]
        if rank is None and task.groups["tasks"].isdecimal():
            rank = int(task.groups["tasks"])
    if rank in hosts:
        return rank, hosts[rank]
    if host and nodes and _slurm_name(host, nodes) is None and failure:
        # The machine has another name than Slurm's. Launchers exit in the order in which they sum up.
        position = list(dict.fromkeys(item.hit for item in failures)).index(failure.hit)
        if position < len(exits):
            host = exits[position].groups["host"]
    if len(nodes) == 1:
        return rank, nodes[0]
    return rank, host and (_slurm_name(host, nodes) or host)


def locate_ray_worker(
    lines: list[str], hits: list[Hit], hosts: dict[int, str]
) -> tuple[int | None, str | None] | None:
    """Return the place of the Ray worker whose error the driver printed, or None if the error is the driver's own."""
    nodes = {(hit.groups["host"], hit.groups["address"]) for hit in hits if hit.rule.kind == "ray-node"}
    worker = _RAY_WORKER.search("\n".join(lines))
    if not nodes or not worker:
        return None
    names = [name for name, address in nodes if address == worker[1]]
    if len(names) != 1:
        return None, None
    return next((rank for rank, host in hosts.items() if host == names[0]), None), names[0]


def _locate_culprit(hit: Hit, hits: list[Hit], hosts: dict[int, str]) -> tuple[int | None, str | None]:
    """Return the rank and host that a bystander's line complains of."""
    rank = int(hit.groups["rank"]) if "rank" in hit.groups else _only_one_missing(hit, hits, hosts)
    host = hit.groups.get("host")
    if not host and rank is not None:
        host = hosts.get(rank)
    return rank, host


def _slurm_name(host: str, nodes: list[str]) -> str | None:
    return next((name for name in (host, host.partition(".")[0]) if name in nodes), None)


def _own_rank(hit: Hit, under_torchrun: bool, is_our_job: bool) -> int | None:
    if "rank" in hit.groups:
        return int(hit.groups["rank"])
    label, body = hit.line.split()
    # srun's label counts tasks, and under torchrun a task is a whole node.
    label_is_rank = "[" in label or not under_torchrun or (is_our_job and "rank" in label)
    if hit.line.rank is not None and label_is_rank:
        return hit.line.rank
    named = _NAMED_RANK.search(body)
    return int(named[1]) if named else None


def _host_in(hit: Hit) -> str | None:
    match = _NCCL_PREFIX.search(hit.line.text)
    if not match:
        return None
    # `[host:1234]` looks just like a logger's `[file.py:12]`.
    if match[2] and match[2].endswith((".py", ".cpp")):
        return None
    return match[1] or match[2]


def _summaries(hits: list[Hit]) -> list[_FailedRank]:
    """Return the entries of torchrun's summaries, each summary with its root cause first."""
    headings = [hit for hit in hits if hit.rule.kind == "torchrun-summary"]
    failures: list[_FailedRank] = []
    offsets_read = set[int]()
    for heading in headings[:_MAX_SUMMARIES]:
        # A summary has two headings.
        if heading.line.offset not in offsets_read:
            failures += reversed(_read_summary(heading, offsets_read))
    return failures


def _read_summary(heading: Hit, offsets_read: set[int]) -> list[_FailedRank]:
    entries: list[_FailedRank] = []
    fields = {}
    for line in heading.log.own_lines_after(heading.line, _SUMMARY_BYTES):
        if entries and line.body.startswith("====="):
            break
        offsets_read.add(line.offset)
        if field := _SUMMARY_FIELD.match(line.body):
            name, value = field.groups()
            fields[name] = value
            # The exit code is the last field of an entry.
            if name == "exitcode" and fields.get("rank", "").isdecimal() and "host" in fields:
                entries.append(_FailedRank(heading, fields["host"], int(fields["rank"][:9]), value))
    return entries


def _summary_entry_for(hit: Hit, rank: int | None, failures: list[_FailedRank]) -> _FailedRank | None:
    if rank is not None:
        return next((failure for failure in failures if failure.rank == rank), None)
    if status := hit.groups.get("status"):
        return next((failure for failure in failures if failure.status == status), None)
    # Without a label on the line, it is the root cause of the one summary with more than SIGTERMs.
    suspects = [failure for failure in failures if failure.status != "-15"]
    summaries = {suspect.hit for suspect in suspects}
    return suspects[0] if len(summaries) == 1 else None


def _task_exit_for(hit: Hit, rank: int | None, exits: list[Hit]) -> Hit | None:
    if rank is not None:
        return next((item for item in exits if str(rank) in expand_ranges(item.groups["tasks"])), None)
    same_line = [item for item in exits if item.line.offset == hit.line.offset]
    suspects = same_line or [item for item in exits if not re.search("Terminated|Killed", item.line.text)]
    return suspects[0] if len(suspects) == 1 else None


def _only_one_missing(hit: Hit, hits: list[Hit], hosts: dict[int, str]) -> int | None:
    """Return the one rank that did not time out, since it is the one that the others waited for."""
    if hit.rule.role is not Role.SYMPTOM or len(hosts) < 3:
        return None
    missing = hosts.keys() - {other.line.rank for other in hits if other.rule.kind == hit.rule.kind}
    return missing.pop() if len(missing) == 1 else None
