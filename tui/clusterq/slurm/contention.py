"""Where other jobs are in line for nodes."""

import re

from clusterq.slurm import commands, scontrol

_STANDS_ASIDE = re.compile(r"JobHeld|Dependency|BeginTime|JobArrayTaskLimit|.*requeued.held")


def contested_partitions() -> set[str] | None:
    """Those with a job that waits for its turn. None where that does not tell whether idle nodes can be had."""
    if re.search("jobs|reservations", scontrol.read_config().get("PrivateData", "")):
        return None
    # A reservation can hold idle nodes too.
    if "ReservationName=" in commands.run("scontrol", "show", "reservation").stdout:
        return None
    waiting = commands.run("squeue", "--noheader", "--all", "--states=PENDING", "--format=%P %r").stdout
    rows = (line.partition(" ") for line in set(waiting.splitlines()))
    return {name for names, _, reason in rows if not _STANDS_ASIDE.match(reason) for name in names.split(",")}
