"""The job list over a long session: one call to the controller a refresh, and word of the jobs that ended."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from clusterq.app.jobs.rows import JobRow, rows_of
from clusterq.runs.array_tasks import NEVER_STARTED
from clusterq.runs.listing import list_tracked
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import HISTORY_DAYS, TrackedJob
from clusterq.slurm import commands
from clusterq.slurm.jobs import ENDED_STATES, Job, current_user, list_history, list_jobs

# Long enough to open in the right mode, as a rule, and too short to feel like a hang.
FIRST_READ_SECONDS = 0.5
_REMEMBERED_JOBS = 5000


@dataclass(frozen=True)
class QueueSnapshot:
    rows: list[JobRow]
    everyone: bool = False
    just_ended: list[JobRow] = field(default_factory=list)

    def find(self, wanted: TrackedJob) -> TrackedJob | None:
        """Return that job as it is now. Tasks that waited, and an array's own id, lead to the array's first task."""
        row = self._row_of(wanted)
        if row is None:
            return None
        return next((tracked for tracked in row.jobs if tracked.job.id == wanted.job.id), row.tracked)

    def tasks_beside(self, task: TrackedJob) -> list[TrackedJob]:
        """Return all the tasks of the array that this one belongs to."""
        row = self._row_of(task)
        return row.jobs if row else []

    def _row_of(self, wanted: TrackedJob) -> JobRow | None:
        job, group = wanted.job, wanted.run.group if wanted.run else ""
        for row in self.rows:
            if row.group or group:
                # An attempt that has been rerun is in no row.
                if group in ("", row.group) and any(task.job.id == job.id for task in row.jobs):
                    return row
                continue
            found = row.tracked
            if found.job.parent_id != job.parent_id or found.job.name != job.name:
                continue
            # Slurm reuses ids. A job that was picked from a node's list comes without its run.
            if wanted.run and not (found.run and found.run.created == wanted.run.created):
                continue
            if row.tasks or found.job.id == job.id:
                return row
        return None


def _is_on_its_way(tracked: TrackedJob, asked: float) -> bool:
    """A run directory is made before its job, so squeue may not have heard of it yet."""
    is_new = tracked.run is not None and tracked.run.created > asked - commands.timeout_seconds()
    return is_new and (tracked.job.state == "UNKNOWN" or tracked.job.reason == NEVER_STARTED)


class JobFeed:
    def __init__(self, first_answer: Callable[[], list[Job]] | None = None) -> None:
        """`first_answer` gives the user's jobs, from a call that is under way already."""
        self.everyone = False
        self.user = current_user()
        self._first_answer = first_answer
        self._has_read = False
        self._accounted: list[Job] = []
        self._queued: dict[str, Job] = {}
        # Only squeue knows where a job's log is, and it forgets within minutes.
        self._gone: dict[str, Job] = {}
        self._active: set[str] = set()

    def read_history(self) -> bool:
        """Ask accounting, and tell whether its answer changed. A slow database must never hold up `read`."""
        before, self._accounted = self._accounted, list_history(user=self.user, days=HISTORY_DAYS)
        return [job for job in before if job.has_ended] != [job for job in self._accounted if job.has_ended]

    def expect(self, job_id: str) -> None:
        """Note a job that was just submitted, so that its end is announced even if no read sees it run."""
        self._active.add(job_id)

    def read(self) -> QueueSnapshot:
        first, self._first_answer = self._first_answer, None
        everyone, active = self.everyone and not first, set(self._active)
        asked = time.time()
        queued = first() if first else list_jobs(user=None if everyone else self.user)
        own = {job.raw_id: job for job in queued if job.user == self.user}
        if self._has_read:
            # A job may come and go between two reads.
            active |= {job.parent_id for raw_id, job in own.items() if raw_id not in self._queued}
        self._note_departures(own)
        vanished = [job for job in self._gone.values() if job.state == "UNKNOWN"]
        joined = list_tracked(queued, self._history(), vanished=vanished)
        record_outcomes(joined)
        rows = rows_of(item for item in joined if item.source != "run" or not _is_on_its_way(item, asked))
        return QueueSnapshot(rows, everyone, self._note_endings(rows, active))

    def _note_endings(self, rows: list[JobRow], were_active: set[str]) -> list[JobRow]:
        """Return the rows that were active before this read and have ended, and remember which are active now."""
        ended = []
        for row in rows:
            if row.tracked.id_is_taken:
                continue
            job, job_id = row.tracked.job, row.key.removesuffix("_*")
            if job.state not in ENDED_STATES and job.user == self.user:
                self._active.add(job_id)
            elif job_id in were_active:
                self._active.discard(job_id)
                ended.append(row)
        return ended

    def _note_departures(self, own: dict[str, Job]) -> None:
        for raw_id in self._queued.keys() - own.keys():
            job = self._queued[raw_id]
            self._gone[raw_id] = job if job.has_ended else job._replace(state="UNKNOWN", reason="")
        self._queued, self._has_read = own, True
        for raw_id in list(islice(self._gone, max(len(self._gone) - _REMEMBERED_JOBS, 0))):
            del self._gone[raw_id]

    def _history(self) -> list[Job]:
        """Return the endings that were seen in the queue, and then those that accounting has."""
        seen = [job for job in self._gone.values() if job.state != "UNKNOWN"]
        # Accounting is read seldom, so its word that a job still runs is stale.
        return [*seen, *(job for job in self._accounted if job.has_ended)]
