"""Which of the job's hosts a word names."""

import re
from enum import Enum, auto

from clusterq.sbatch.script import Script
from clusterq.sbatch.shell.model import UNKNOWN_MARK, UnknownValue
from clusterq.sbatch.slurm_variables import NODE_LIST

LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0")
_MAX_ITEMS_DEEP = 10


class HostKind(Enum):
    UNKNOWN = auto()
    LOOPBACK = auto()
    FIXED = auto()  # A name or an address that is written out.
    OWN = auto()  # Each task's own node.
    SUBMIT = auto()  # Where sbatch was called.
    LAST = auto()  # The last node of the job.
    ONE = auto()  # An item of the list of all hosts.
    ALL = auto()  # Every host's name, in one word.
    RANGE = auto()  # Slurm's short form, node[1-4].
    NONE = auto()  # An item beyond the end of an array.


def host_of(address: str) -> str:
    """Return the host in `tcp://host:port`."""
    return address.rpartition("://")[2].partition(":")[0]


def host_kind(host: str, script: Script, depth: int = 0) -> HostKind:
    """Tell what a word names, by following its unknown value back to the variable or command that gives it."""
    if LOOPBACK.fullmatch(host):
        return HostKind.LOOPBACK
    if re.fullmatch(r"[\w.-]+", host, re.ASCII):
        return HostKind.FIXED
    if not UNKNOWN_MARK.fullmatch(host) or depth > _MAX_ITEMS_DEEP:
        return HostKind.UNKNOWN
    unknown = script.trace.unknowns_in(host, deep=False)[0]
    if unknown.array:
        return _kind_of_array_item(unknown, script, depth)
    if unknown.commands:
        return _kind_of_output(unknown, script)
    if unknown.default and script.is_never_set(unknown):
        return host_kind(unknown.default, script)
    if unknown.name in NODE_LIST:
        return HostKind.RANGE
    if unknown.name == "SLURMD_NODENAME" and unknown.shell.step:
        return HostKind.OWN
    return HostKind.SUBMIT if unknown.name == "SLURM_SUBMIT_HOST" else HostKind.UNKNOWN


def _kind_of_array_item(unknown: UnknownValue, script: Script, depth: int) -> HostKind:
    assert unknown.array
    if len(unknown.array.items) != 1:
        return HostKind.UNKNOWN
    content = host_kind(unknown.array.value.text, script, depth + 1)
    if content is HostKind.ALL and unknown.array.may_split:
        return HostKind.LAST if unknown.subscript == "-1" else HostKind.ONE
    if content not in (HostKind.ALL, HostKind.RANGE, HostKind.ONE):
        return HostKind.UNKNOWN
    return content if unknown.subscript in ("0", "-1") else HostKind.NONE


def _kind_of_output(unknown: UnknownValue, script: Script) -> HostKind:
    first, *filters = unknown.commands
    if first.name == "hostname":
        if not first.own_step:
            return HostKind.OWN if unknown.shell.step else HostKind.UNKNOWN
        # Unless srun is held to some of the nodes, each of them answers.
        limits = ("nodes", "ntasks")
        is_everywhere = first.own_step.is_clear and not any(name in first.own_step.request for name in limits)
        return HostKind.ALL if is_everywhere and not filters else HostKind.UNKNOWN
    has_list = any(script.is_variable(argument, *NODE_LIST) for argument in first.arguments)
    filtered = [" ".join([command.name, *command.arguments]) for command in filters]
    if first.name == "scontrol" and re.match(r"show hostname", " ".join(first.arguments)):
        if first.arguments[2:] and not has_list:
            return HostKind.UNKNOWN
        if not filters:
            return HostKind.ALL
        return HostKind.LAST if re.fullmatch(r"tail -(n ?)?1", " | ".join(filtered)) else HostKind.UNKNOWN
    # Cutting at a comma leaves node[1-4] as it is.
    if (
        first.name == "echo"
        and has_list
        and all(re.fullmatch(r"cut (-f ?1 )?-d ?,( -f ?1)?", text) for text in filtered)
    ):
        return HostKind.RANGE
    return HostKind.UNKNOWN
