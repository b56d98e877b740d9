"""The stretches of time for which a user's jobs held GPUs, from accounting."""

from typing import NamedTuple

from clusterq.slurm import commands, scontrol
from clusterq.slurm.gres import count_gpus


class Allocation(NamedTuple):
    """One attempt of a job. A requeue makes another, and so does a change of its size."""

    job_id: str
    gpus: int
    started: int
    ended: int
    # Less than the time between those two, if it was suspended.
    seconds: int
    account: str = ""


def accounts_for_gpus() -> bool:
    return "gres/gpu" in scontrol.read_config().get("AccountingStorageTRES", "").split(",")


def read_allocations(user: str, since: int, now: int) -> list[Allocation]:
    argv = ["--noheader", "--allocations", "--duplicates", "--parsable2", f"--user={user}"]
    argv += [f"--starttime=now-{now - since}", "--format=JobID,Start,End,ElapsedRaw,Account,AllocTRES"]
    return parse_allocations(commands.sacct(*argv), now)


def parse_allocations(text: str, now: int) -> list[Allocation]:
    allocations = []
    for line in text.splitlines():
        row = line.split("|")
        if len(row) == 6 and row[1].isdecimal() and row[3].isdecimal():
            job_id, started, ended, elapsed, account, tres = row
            end = int(ended) if ended.isdecimal() else now
            allocations.append(Allocation(job_id, count_gpus(tres), int(started), end, int(elapsed), account))
    return allocations
