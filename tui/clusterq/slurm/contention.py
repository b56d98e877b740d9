"""Other claims on nodes that look free: reservations, and jobs that are in line."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

from clusterq.slurm import commands, scontrol
from clusterq.slurm.jobs import current_user
from clusterq.slurm.nodelist import expand_nodelist

# Jobs that wait for one of these reasons keep no other job from starting.
STANDS_ASIDE = re.compile(
    r"JobHeld|Dependency|BeginTime|JobArrayTaskLimit|Partition(Time|Node)Limit|.*requeued.held"
    r"|(Assoc|QOS)(Max|Grp|Min)|Max\w+PerAcc"
)


@dataclass(frozen=True)
class Reservation:
    name: str
    nodes: frozenset[str]
    start: int
    end: int

    @property
    def is_active(self) -> bool:
        return self.start <= time.time() < self.end

    def begins_within(self, seconds: float) -> bool:
        """Return whether it would overlap a job of this length that starts now."""
        now = time.time()
        return self.start < now + seconds and now < self.end


@dataclass(frozen=True)
class WaitingJobs:
    # The partitions in which a job waits for its turn.
    in_line: frozenset[str]
    # Those in which a job waits for something else, such as its release or another job.
    standing_aside: frozenset[str]
    # By node, when the first job that the scheduler has placed there is to start.
    promised: dict[str, int]


def read_reservations() -> list[Reservation]:
    reservations = []
    for record in scontrol.records(scontrol.unless_private("show", "reservation"), "ReservationName"):
        nodes, start, end = (record.get(key, "") for key in ("Nodes", "StartTime", "EndTime"))
        # A reservation of licences has no nodes.
        if nodes not in ("", "(null)") and start.isdecimal() and end.isdecimal():
            names = frozenset(expand_nodelist(nodes))
            reservations.append(Reservation(record["ReservationName"], names, int(start), int(end)))
    return reservations


def read_own_nodes() -> set[str]:
    """Return the nodes on which the user's jobs run, and nobody else's."""
    if scontrol.is_private("jobs"):
        return set()
    user = current_user()
    running = ("squeue", "--noheader", "--all", "--states=RUNNING,SUSPENDED,CONFIGURING")
    lists = set(commands.run(*running, f"--user={user}", "--format=%N").stdout.split())
    own: set[str] = set()
    for nodelist in lists:
        own.update(expand_nodelist(nodelist))
    if not own:
        return own
    for line in set(commands.run(*running, "--format=%u %N").stdout.splitlines()):
        name, _, nodes = line.partition(" ")
        if name != user:
            own.difference_update(expand_nodelist(nodes))
    return own


def hides_others(owners: Iterable[str]) -> bool:
    """Tell whether a listing with these owners lacks other users' jobs. Root and operators see every job."""
    user = current_user()
    return scontrol.is_private("jobs") and user != "root" and all(owner == user for owner in owners)


def read_waiting_jobs() -> WaitingJobs | None:
    """Return None where the site hides what else has a claim on its nodes."""
    if scontrol.is_private("jobs") or scontrol.is_private("reservations"):
        return None
    listing = commands.run("squeue", "--noheader", "--all", "--states=PENDING", "--format=%P|%S|%Y|%r")
    in_line: set[str] = set()
    standing_aside: set[str] = set()
    promised: dict[str, int] = {}
    for line in set(listing.stdout.splitlines()):
        if line.count("|") < 3:
            continue
        partitions, start, nodes, reason = line.split("|", 3)
        if STANDS_ASIDE.match(reason):
            standing_aside.update(partitions.split(","))
            continue
        in_line.update(partitions.split(","))
        if start.isdecimal() and nodes != "(null)":
            for node in expand_nodelist(nodes):
                promised[node] = min(int(start), promised.get(node, int(start)))
    return WaitingJobs(frozenset(in_line), frozenset(standing_aside), promised)
