"""What has been read of each job's files, for the list to draw from."""

from typing import TYPE_CHECKING

from clusterq.app.jobs.rows import JobRow
from clusterq.runs.tracking import TrackedJob
from clusterq.services.vitals import Vitals

if TYPE_CHECKING:
    from clusterq.telemetry.alerts import Alert

# Slurm reuses ids, and a requeue gives a job a new time of submission. A job's end makes its alerts stale.
JobKey = tuple[str, int | None, bool]

_NOTHING = Vitals()


def job_key(tracked: TrackedJob) -> JobKey:
    return tracked.job.id, tracked.job.submitted, tracked.job.has_ended


class VitalsBook:
    def __init__(self) -> None:
        self.by_job: dict[JobKey, Vitals] = {}

    def of(self, tracked: TrackedJob) -> Vitals:
        return self.by_job.get(job_key(tracked), _NOTHING)

    def alerts_in(self, row: JobRow) -> "list[Alert]":
        """Return a job's alerts, or those of an array's running tasks, the severe ones first."""
        if not row.tasks:
            return list(self.of(row.tracked).alerts)
        prefix, alerts = f"{row.tracked.job.parent_id}_", list["Alert"]()
        # A sweep's runs may be of several arrays, or of none.
        runs = {task.job.id for task in row.jobs if task.job.state == "RUNNING"} if row.group else ()
        for (job_id, _, has_ended), vitals in self.by_job.items():
            if vitals.alerts and not has_ended and (job_id.startswith(prefix) or job_id in runs):
                alerts += vitals.alerts
        return sorted(alerts, key=lambda alert: not alert.is_severe)

    @property
    def running_with_alerts(self) -> int:
        return sum(bool(vitals.alerts) and not has_ended for (_, _, has_ended), vitals in self.by_job.items())
