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
        self._worst_alerts: dict[JobKey, Alert] = {}

    def of(self, tracked: TrackedJob) -> Vitals:
        return self.by_job.get(job_key(tracked), _NOTHING)

    def keep(self, key: JobKey, vitals: Vitals) -> None:
        self.by_job[key] = vitals
        if vitals.alerts:
            self._worst_alerts[key] = vitals.alerts[0]
        else:
            self._worst_alerts.pop(key, None)

    def forget(self, key: JobKey) -> None:
        """The alert of a job that has ended is kept, for the row that it is folded into."""
        self.by_job.pop(key, None)
        _, _, has_ended = key
        if not has_ended:
            self._worst_alerts.pop(key, None)

    def troubled_in(self, row: JobRow) -> "list[tuple[TrackedJob, Alert]]":
        """Return a folded row's tasks that have alerts, each with its worst. The most urgent come first."""
        troubled = []
        for task in row.tasks if self._worst_alerts else ():
            if alert := self._worst_alerts.get(job_key(task.tracked)):
                troubled.append((task.tracked, alert))
        return sorted(
            troubled, key=lambda pair: (not pair[1].is_severe, pair[0].job.has_ended, pair[1].order)
        )

    def has_alert(self, tracked: TrackedJob) -> bool:
        return job_key(tracked) in self._worst_alerts

    def trouble_of(self, tracked: TrackedJob) -> str:
        """Return why a job did no useful work, such as `stuck, timeout`, or nothing if it did."""
        alert, job = self._worst_alerts.get(job_key(tracked)), tracked.job
        words = [alert.kind_label] if alert and alert.is_severe else []
        if job.has_failed:
            words.append(job.state.lower().replace("_", " "))
        return ", ".join(words)

    def shown_for(self, row: JobRow) -> TrackedJob:
        """Return the job whose log and curve stand for the row. Of an array or a sweep, one in trouble goes first."""
        troubled = self.troubled_in(row)
        return troubled[0][0] if troubled else row.tracked

    @property
    def running_with_alerts(self) -> int:
        return sum(not has_ended for _, _, has_ended in self._worst_alerts)
