"""Whether the queue takes all the runs of a sweep. Each counts as a job, even as an array's task that waits."""

from collections import Counter
from collections.abc import Iterator, Sequence

from clusterq.base.findings import Finding
from clusterq.plan.model import Resources
from clusterq.slurm import scontrol
from clusterq.slurm.accounting import AccountLimits
from clusterq.slurm.cluster import Cluster
from clusterq.slurm.quotas import Measure, Quota, read_usage

_RULE = "sweep-size"


def check_queue_room(
    requests: Sequence[Resources], cluster: Cluster, account_limits: AccountLimits | None
) -> Iterator[Finding]:
    most = int(scontrol.read_config().get("MaxJobCount", len(requests)))
    if len(requests) > most:
        message = (
            f"These are {len(requests):,} runs, and the cluster's whole queue holds {most:,} (MaxJobCount)."
        )
        yield Finding(_RULE, "error", message, "Give fewer values.")
        return
    for quota, count in _charged(requests, cluster, account_limits).items():
        if count > quota.left:
            wait = ", or wait for some of the others to end" if count <= quota.limit else ""
            fix = f"Waiting runs count too, so --max-running does not help. Give fewer values{wait}."
            yield Finding(_RULE, "error", f"{quota} These are {count:,} runs.", fix)
            return


def _charged(
    requests: Sequence[Resources], cluster: Cluster, account_limits: AccountLimits | None
) -> Counter[Quota]:
    """Return how many of the runs each limit on submitted jobs counts."""
    charged = Counter[Quota]()
    usage = read_usage(account_limits)
    if not usage:
        return charged
    places = Counter((request.account, request.partition, request.qos) for request in requests)
    for (account, names, qos), count in places.items():
        for partition in cluster.partitions_named(names)[:1]:
            association = usage.account_limits.association(account, partition.name)
            for quota in usage.quotas(association, qos, partition) if association else ():
                if quota.measure is Measure.QUEUED:
                    charged[quota] += count
    return charged
