"""Where the app's data and its clock come from."""

import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from clusterq.app.jobs.feed import JobFeed, QueueSnapshot
from clusterq.runs.tracking import TrackedJob, cluster_name
from clusterq.services.gpu_demand import ClusterDemand, demand_on
from clusterq.services.gpus import GpuSummary, read_summary
from clusterq.services.vitals import Vitals, read_vitals
from clusterq.slurm.claims import read_claims
from clusterq.slurm.jobs import Job, list_jobs

if TYPE_CHECKING:
    from clusterq.services.queue_place import QueueReport
    from clusterq.telemetry.alerts import Alert


class ClusterSnapshot(NamedTuple):
    name: str
    gpus: GpuSummary


class Sources:
    def __init__(
        self, job_feed: JobFeed | None = None, first_queue: Future[QueueSnapshot] | None = None
    ) -> None:
        self.job_feed = job_feed or JobFeed()
        self.first_queue = first_queue

    def now(self) -> float:
        return time.time()

    def queue(self) -> QueueSnapshot:
        return self.job_feed.read()

    def cluster(self) -> ClusterSnapshot:
        return ClusterSnapshot(cluster_name(), read_summary())

    def demand(self, summary: GpuSummary) -> ClusterDemand:
        return demand_on(summary, read_claims())

    def vitals(self, tracked: TrackedJob) -> Vitals:
        return read_vitals(tracked)

    def pass_on(self, tracked: TrackedJob, alerts: "list[Alert]") -> list[str]:
        """Run the profile's hook, and return what went wrong with it."""
        from clusterq.services.alerts import pass_on

        return pass_on(tracked, alerts)

    def place_in_queue(self, job: Job) -> "QueueReport | None":
        from clusterq.services.queue_place import recent_report_on

        return recent_report_on(job)

    def jobs_on(self, node: str) -> list[Job]:
        return [job for job in list_jobs(node=node) if job.nodelist and not job.has_ended]
