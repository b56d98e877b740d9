"""The order of the queue: each waiting job's priority and its factors, and the user's fair share."""

import re
from contextlib import suppress
from typing import NamedTuple

from clusterq.slurm import commands, scontrol
from clusterq.slurm.arrays import task_count
from clusterq.slurm.commands import SlurmAbsent, SlurmRefused
from clusterq.slurm.contention import STANDS_ASIDE
from clusterq.slurm.jobs import parent_id_of

# Each factor's letter in sprio's format, and the setting that holds its weight.
_FACTORS = {
    "age": ("A", "PriorityWeightAge"),
    "fair_share": ("F", "PriorityWeightFairShare"),
    "job_size": ("J", "PriorityWeightJobSize"),
    "partition": ("P", "PriorityWeightPartition"),
    "qos": ("Q", "PriorityWeightQOS"),
    "association": ("B", "PriorityWeightAssoc"),
    "tres": ("T", "PriorityWeightTRES"),
    "site": ("S", ""),
    "nice": ("N", ""),
}
_SHARE_FIELDS = "Account,User,Partition,NormShares,EffectvUsage,FairShare"


class InLine(NamedTuple):
    """A waiting job in one partition, or the tasks of an array that wait together."""

    id: str
    raw_id: str
    user: str
    partition: str
    priority: int
    # It is held, or waits for something other than its turn, and so keeps no other job from starting.
    stands_aside: bool
    nodes: str
    time_limit: str

    @property
    def jobs(self) -> int:
        """Count those that could start before a later job. The tasks beyond an array's limit let it pass."""
        limit = re.search(r"%(\d+)", self.id)
        return min(task_count(self.id), int(limit[1])) if limit and int(limit[1]) else task_count(self.id)

    @property
    def order(self) -> tuple[int, int, int]:
        """Return what the scheduler sorts by. Of equal priorities, the older job goes first."""
        first_task = re.search(r"_\[?(\d+)", self.id)
        return -self.priority, int(parent_id_of(self.id)), int(first_task[1]) if first_task else 0


class Running(NamedTuple):
    id: str
    user: str
    nodelist: str
    # When its time limit is reached.
    ends: int


class Factor(NamedTuple):
    points: int
    # The most that it can give. The site's own factor and nice have no such bound.
    weight: int | None


class Share(NamedTuple):
    account: str
    partition: str
    # From 0 to 1. It is what the fair-share factor gives of its weight.
    factor: float
    # The account's part of the shares and of the recent use, among those that it competes with.
    account_shares: float | None
    account_usage: float | None


def factor_name(key: str) -> str:
    return key.upper() if key in ("qos", "tres") else key.replace("_", " ")


def read_line() -> list[InLine]:
    """List every waiting job that the site shows, once for each of its partitions."""
    argv = [
        "squeue",
        "--noheader",
        "--all",
        "--states=PENDING",
        "--priority",
        "--format=%i|%A|%u|%P|%Q|%D|%l|%r",
    ]
    line = []
    for text in commands.run(*argv).stdout.splitlines():
        row = text.split("|", 7)
        if len(row) == 8 and row[4].isdecimal() and parent_id_of(row[0]).isdecimal():
            job_id, raw_id, user, partition, priority, nodes, limit, reason = row
            stands_aside = priority == "0" or bool(STANDS_ASIDE.match(reason))
            line.append(InLine(job_id, raw_id, user, partition, int(priority), stands_aside, nodes, limit))
    return line


def read_running(partition: str) -> list[Running]:
    """List the partition's running jobs that have a time limit, the one that reaches it first at the top."""
    argv = [
        "squeue",
        "--noheader",
        "--all",
        "--states=RUNNING",
        f"--partition={partition}",
        "--format=%i|%u|%N|%e",
    ]
    rows = (text.split("|") for text in commands.run(*argv).stdout.splitlines())
    running = [
        Running(row[0], row[1], row[2], int(row[3])) for row in rows if len(row) == 4 and row[3].isdecimal()
    ]
    return sorted(running, key=lambda job: job.ends)


def weighs_factors() -> bool:
    return scontrol.read_config().get("PriorityType", "").endswith("multifactor")


def read_factors(user: str) -> dict[tuple[str, str], dict[str, Factor]]:
    """Return the factors that count here, by raw job id and partition. A job that stands aside may have none."""
    if not weighs_factors():
        return {}
    layout = "|".join(["%i", "%r", *(f"%{letter}" for letter, _ in _FACTORS.values())])
    with suppress(SlurmRefused, SlurmAbsent):
        listing = commands.run("sprio", "--noheader", f"--user={user}", f"--format={layout}").stdout
        return parse_factors(listing, scontrol.read_config())
    return {}


def parse_factors(text: str, config: dict[str, str]) -> dict[tuple[str, str], dict[str, Factor]]:
    by_job = {}
    for line in text.splitlines():
        row = [cell.strip() for cell in line.split("|")]
        if len(row) != len(_FACTORS) + 2:
            continue
        factors = {}
        for (name, (_, setting)), cell in zip(_FACTORS.items(), row[2:], strict=True):
            points, weight = _total(cell), _total(config.get(setting, ""))
            if points or weight:
                factors[name] = Factor(-points if name == "nice" else points, weight or None)
        by_job[row[0], row[1]] = factors
    return by_job


def _total(text: str) -> int:
    """Add up a number, or a list such as cpu=10,gres/gpu:h100=40."""
    amounts = [item.rpartition("=")[2] for item in text.split(",")]
    return round(sum(float(amount) for amount in amounts if re.fullmatch(r"-?\d+(\.\d+)?", amount)))


def read_shares(user: str) -> list[Share]:
    """Return the user's share in each of their accounts. There are none without accounting or factors."""
    if not weighs_factors() or not scontrol.keeps_accounts():
        return []
    with suppress(SlurmRefused, SlurmAbsent):
        argv = ["sshare", "--noheader", "--parsable2", f"--users={user}", f"--format={_SHARE_FIELDS}"]
        return parse_shares(commands.run(*argv).stdout, user)
    return []


def parse_shares(text: str, user: str) -> list[Share]:
    accounts: dict[str, tuple[float | None, float | None]] = {}
    shares = []
    for line in text.splitlines():
        row = [cell.strip() for cell in line.split("|")]
        if len(row) != _SHARE_FIELDS.count(",") + 1:
            continue
        account, name, partition, entitled, used, factor = row
        if not name:
            accounts[account] = _fraction(entitled), _fraction(used)
        elif name == user and (fraction := _fraction(factor)) is not None:
            # An account comes before its users, unless the site hides it.
            shares.append(Share(account, partition, fraction, *accounts.get(account, (None, None))))
    return shares


def _fraction(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d+\.\d+", text) else None
