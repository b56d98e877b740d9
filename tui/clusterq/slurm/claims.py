"""What every user's jobs hold or wait for, from one call that is brief enough for 50,000 jobs."""

from collections import Counter
from typing import NamedTuple

from clusterq.base.units import parse_duration
from clusterq.slurm import commands
from clusterq.slurm.arrays import array_size
from clusterq.slurm.contention import hides_others
from clusterq.slurm.gres import requested_type
from clusterq.slurm.jobs import gpus_of_job

_FIELD = "\x1f"
# There is no job id, so jobs that ask for the same thing give the same line.
_FIELDS = (
    "ArrayTaskID UserName Partition State Reason NumNodes NumCPUs NumTasks NodeList EndTime TimeLimit Feature "
    "tres-alloc tres-per-job tres-per-node tres-per-task"
).split()


class Claim(NamedTuple):
    """Jobs that are alike. The numbers of CPUs and GPUs are those of one."""

    jobs: int
    user: str
    partitions: tuple[str, ...]
    is_waiting: bool
    reason: str = ""
    cpus: int = 1
    gpus: int = 0
    gpu_type: str | None = None
    nodelist: str = ""
    # When its time limit is reached. A job that has none, or is suspended, has no known end.
    ends: int | None = None
    constraint: str = ""


class Claims(NamedTuple):
    claims: list[Claim]
    # The site hides other users' jobs.
    is_partial: bool = False


def read_claims() -> Claims:
    layout = ",".join(f"{field}:{_FIELD}" for field in _FIELDS)
    claims = parse_claims(commands.run("squeue", "--noheader", "--all", f"--Format={layout}").stdout)
    return Claims(claims, hides_others(claim.user for claim in claims))


def parse_claims(text: str) -> list[Claim]:
    claims = []
    for line, repeats in Counter(text.split(f"{_FIELD}\n")).items():
        row = line.split(_FIELD)
        if len(row) == len(_FIELDS):
            claims.append(_claim(row, repeats))
    return claims


def _claim(row: list[str], repeats: int) -> Claim:
    array_tasks, user, partitions, state, reason, nodes, cpus, tasks, nodelist, ends, limit = row[:11]
    constraint, tres, per_job, per_node, per_task = row[11:]
    # Slurm puts the end of a job without a limit a year ahead.
    has_end = ends.isdecimal() and parse_duration(limit) is not None and state != "SUSPENDED"
    return Claim(
        jobs=repeats * (array_size(array_tasks) or 1),
        user=user,
        partitions=tuple(partitions.split(",")),
        is_waiting=state == "PENDING" or not nodelist,
        reason=reason,
        cpus=_least(cpus),
        gpus=gpus_of_job(tres, per_job, per_node, per_task, _least(nodes), tasks),
        gpu_type=requested_type(",".join(row[12:])),
        nodelist=nodelist,
        ends=int(ends) if has_end else None,
        constraint="" if constraint == "(null)" else constraint,
    )


def _least(count: str) -> int:
    """Read a number, or the lower end of a range such as 2-4."""
    lower = count.partition("-")[0]
    return int(lower) if lower.isdecimal() else 0
