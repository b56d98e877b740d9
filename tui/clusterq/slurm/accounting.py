"""The user's accounts and QOS, with their limits, at sites that keep them."""

import re
from dataclasses import dataclass

from clusterq.base.errors import SlurmUnreachable
from clusterq.base.units import parse_duration
from clusterq.slurm import commands
from clusterq.slurm.commands import SlurmRefused

# By scope (job, node, user or group), then by `seconds` or a name such as cpu, mem (MiB) or gres/gpu:h100.
Limits = dict[tuple[str, str], int]

_TRES = re.compile(r"([\w/:.-]+)=(\d+(?:\.\d+)?)([KMGTP]?)(?:,|$)")
_SCOPES = ("job", "node", "group", "user")


@dataclass(frozen=True)
class Association:
    account: str
    partition: str
    qos: tuple[str, ...]
    default_qos: str
    limits: Limits


@dataclass(frozen=True)
class Qos:
    limits: Limits
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Entitlements:
    default_account: str
    associations: tuple[Association, ...]
    qos: dict[str, Qos]

    def association(self, account: str | None, partition: str | None) -> Association | None:
        """The one that Slurm would charge: for this partition if there is one, else for any."""
        own = [
            item for item in self.associations if item.account == (account or self.default_account).lower()
        ]
        return next((item for name in (partition, "") for item in own if item.partition == name), None)


def read_entitlements(user: str, cluster: str) -> Entitlements | None:
    """None at a site without accounting, or while its database is down."""
    try:
        return parse_entitlements(*ask_sacctmgr(user, cluster))
    except (SlurmRefused, SlurmUnreachable):
        return None


def ask_sacctmgr(user: str, cluster: str) -> tuple[str, str]:
    """The default account on one line and the associations below it; then the QOS."""

    def show(*arguments: str) -> str:
        return commands.run("sacctmgr", "--noheader", "--parsable2", "show", *arguments).stdout

    default = show("user", user, "format=DefaultAccount").strip()
    fields = "format=Account,Partition,QOS,DefaultQOS,MaxWall,MaxTRES,MaxTRESPerNode,GrpTRES"
    associations = show("associations", f"user={user}", f"cluster={cluster}", fields)
    return f"{default}\n{associations}", show(
        "qos", "format=Name,Flags,MaxWall,MaxTRES,MaxTRESPerNode,GrpTRES,MaxTRESPU"
    )


def parse_entitlements(users: str, qos: str) -> Entitlements:
    default_account, *lines = users.split("\n")
    rows = [row for line in lines if len(row := line.split("|")) == 8]
    return Entitlements(
        default_account=default_account,
        associations=tuple(
            Association(account, partition, _names(names), default, _limits(*limits))
            for account, partition, names, default, *limits in rows
        ),
        qos={
            row[0]: Qos(_limits(*row[2:]), _names(row[1]))
            for line in qos.splitlines()
            if len(row := line.split("|")) == 7
        },
    )


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


def _limits(wall: str, *by_scope: str) -> Limits:
    limits = {("job", "seconds"): seconds} if (seconds := parse_duration(wall)) is not None else {}
    for scope, tres in zip(_SCOPES, by_scope, strict=False):
        for name, number, unit in _TRES.findall(tres):
            powers = " KMGTP".index(unit or ("M" if name == "mem" else " ")) - (2 if name == "mem" else 0)
            limits[scope, name] = int(float(number) * 1024**powers)
    return limits
