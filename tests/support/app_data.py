"""Typed jobs and nodes for the tests whose pictures must never change."""

import math

from clusterq.app.jobs.feed import QueueSnapshot
from clusterq.app.jobs.rows import rows_of
from clusterq.app.sources import ClusterSnapshot, Sources
from clusterq.runs.tracking import TrackedJob
from clusterq.services.gpu_demand import demand_on
from clusterq.services.gpus import summarize
from clusterq.services.queue_place import Limit, Place, QueueReport
from clusterq.services.vitals import Vitals
from clusterq.slurm.claims import Claim, Claims
from clusterq.slurm.cluster import Cluster, Node, Partition
from clusterq.slurm.gres import parse_gpus
from clusterq.slurm.jobs import Job
from clusterq.slurm.priority import Factor, InLine, Running, Share
from clusterq.telemetry.metrics import Progress

NOW = 1_800_000_000


def node(name, gres="gpu:h100:8", used="", state="IDLE", partitions=("gpu",), cpus_used=0, reason=""):
    gpus, state = parse_gpus(gres, used), tuple(state.split("+"))
    return Node(name, state, partitions, 96, cpus_used, 1024**2, 8192 * cpus_used, gpus, reason=reason)


def job(job_id, name="train", state="RUNNING", **fields):
    usual = {"user": "me", "partition": "gpu", "nodes": 1, "submitted": NOW - 7200, "workdir": "work"}
    return Job(job_id, job_id, name, state=state, **usual | fields)


def rows(*jobs):
    return rows_of(TrackedJob(item, None, "squeue") for item in jobs)


def cluster(h100_nodes=40):
    def h100(number):
        name, used = f"h100-{number:02}", number * number % 11
        if number % 17 == 3:
            return node(name, state="IDLE+DRAIN", reason="Xid 79 [admin@1799990000]")
        used = min(used, 8)
        return node(name, used=f"gpu:h100:{used}", state="MIXED" if used else "IDLE", cpus_used=10 * used)

    nodes = (
        *map(h100, range(1, h100_nodes + 1)),
        node("a100-1", "gpu:a100:2,gpu:a100_1g.10gb:14", "gpu:a100_1g.10gb:3", "MIXED", ("debug",), 6),
        node("cpu-1", "(null)", partitions=("cpu",)),
    )
    partitions = (
        Partition("cpu", max_seconds=7 * 86400),
        Partition("debug", max_seconds=1800, max_nodes=1, allow_accounts=("dev",)),
        Partition("gpu", is_default=True, max_seconds=2 * 86400, max_nodes=16),
    )
    return Cluster(nodes, partitions)


def claims(nodes):
    """A job on each node that is in use, and some that wait."""
    users, found = ("ada", "me", "grace", "ada", "edsger", "ada", "barbara"), []
    for number, each in enumerate(nodes):
        ends = NOW + 700 + number * 7919 % 80000 if number % 13 else None
        for gpus in each.gpus:
            if gpus.used:
                held = {"gpus": gpus.used, "gpu_type": gpus.type, "nodelist": each.name, "ends": ends}
                found.append(Claim(1, users[number % len(users)], each.partitions, False, **held))
    for count, reason, gpus in ((1, "Resources", 64), (23, "Priority", 8), (18, "JobArrayTaskLimit", 1)):
        found.append(Claim(count, "ada", ("gpu",), True, reason, gpus=gpus))
    return Claims(found)


JOBS = (
    job(
        "107",
        "finetune",
        nodes=2,
        gpus=16,
        nodelist="h100-[01-02]",
        elapsed=5400,
        time_limit=86400,
        started=NOW - 5400,
    ),
    job("108", "run[/x]", "PENDING", reason="Resources", gpus=8, started=NOW + 4000, time_limit=3600),
    job("104_1", "sweep", gpus=1, nodelist="h100-04", elapsed=600),
    job("104_0", "sweep", "COMPLETED", gpus=1, nodelist="h100-04", elapsed=900),
    job("104_[2-19%1]", "sweep", "PENDING", gpus=1, reason="JobArrayTaskLimit"),
    job(
        "101", "評価", "FAILED", gpus=4, nodelist="h100-09", elapsed=42, exit_status=1, submitted=NOW - 90000
    ),
    job(
        "100", "tokenize", "COMPLETED", partition="cpu", nodelist="cpu-1", elapsed=310, submitted=NOW - 99000
    ),
)


LOSS = [(step, 1.4 + 1.5 * math.exp(-step / 200) + math.sin(step) / 25) for step in range(0, 641, 8)]
VITALS = {"107": Vitals(Progress(640, 1000, eta_seconds=3000), LOSS, 93), "104_1": Vitals(gpu_percent=41)}


class FixedSources(Sources):
    def __init__(self, jobs=JOBS, nodes=40):
        super().__init__()
        self.job_feed.user = "me"
        self._queue, self._summary = QueueSnapshot(rows(*jobs)), summarize(cluster(nodes))

    def now(self):
        return NOW

    def queue(self):
        return self._queue

    def cluster(self):
        return ClusterSnapshot("example", self._summary)

    def demand(self, summary):
        return demand_on(summary, claims(summary.cluster.nodes))

    def vitals(self, tracked):
        return VITALS.get(tracked.job.id, Vitals())

    def pass_on(self, tracked, alerts):
        return []

    def place_in_queue(self, job):
        factors = {"age": Factor(310, 1000), "fair_share": Factor(4200, 10000), "qos": Factor(500, 2000)}
        limits = [
            Limit("QOS normal", "MaxTRESPU", "gres/gpu", 64, 48, "64 GPUs"),
            Limit("account vision", "GrpTRES", "gres/gpu", 128, 128, "128 GPUs"),
            Limit("partition gpu", "MaxTime", "seconds", 86400, None, "1-00:00:00 a job"),
        ]
        line = []
        for number in range(1, 24):
            job_id, user = (job.id, "me") if number == 4 else (str(200 + number), "ada")
            line.append(
                (number, InLine(job_id, job_id, user, "gpu", 5410 - 100 * number, False, "1", "1:00:00"))
            )
        ending = [
            Running(str(90 + hours), "ben", f"h100-0{hours}", NOW + 3960 * hours) for hours in range(1, 9)
        ]
        place = Place(job, job.partition, 5010, factors, 4, 23, False, line)
        return QueueReport([place], [Share("vision", "", 0.42, 0.25, 0.4)], limits, ending=ending)

    def jobs_on(self, node):
        return [JOBS[0]]
