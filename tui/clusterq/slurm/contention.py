"""Where other jobs are in line for nodes."""

import re

from clusterq.slurm import commands, scontrol

_STANDS_ASIDE = re.compile(
    r"JobHeld|Dependency|BeginTime|JobArrayTaskLimit|Partition(Time|Node)Limit|.*requeued.held"
)


def partitions_with_only_bystanders() -> set[str]:
    """Those where jobs wait, and none for its turn. Empty where idle nodes may be spoken for in ways not seen here."""
    if re.search("jobs|reservations", scontrol.read_config().get("PrivateData", "")):
        return set()
    if "ReservationName=" in commands.run("scontrol", "show", "reservation").stdout:
        return set()
    waiting = commands.run("squeue", "--noheader", "--all", "--states=PENDING", "--format=%P %r").stdout
    rows = [line.partition(" ") for line in set(waiting.splitlines())]
    # Partitions overlap, so a job in line anywhere may be promised the nodes.
    if not all(_STANDS_ASIDE.match(reason) for _, _, reason in rows):
        return set()
    return {name for names, _, _ in rows for name in names.split(",")}
