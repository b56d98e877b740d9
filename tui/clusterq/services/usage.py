"""What `usage` shows: the user's place in the queue, share and limits, and GPU hours by month."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import Any

from clusterq.base.errors import ClusterqError
from clusterq.base.units import counted
from clusterq.runs.attempts import read_attempts, size_of
from clusterq.runs.listing import list_tracked
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob
from clusterq.services.queue_place import QueueReport, report_on_user
from clusterq.slurm.allocations import Allocation, accounts_for_gpus, read_allocations
from clusterq.slurm.arrays import task_count
from clusterq.slurm.jobs import Job, current_user, list_history, list_jobs
from clusterq.slurm.scontrol import keeps_accounts

_LONGEST_JOB_DAYS = 30


@dataclass
class Month:
    # As in 2026-03, in the local time zone.
    name: str
    start: int
    end: int
    hours_by_account: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    job_ids: set[str] = field(default_factory=set)

    @property
    def gpu_hours(self) -> float:
        return sum(self.hours_by_account.values())


@dataclass(frozen=True)
class UsageReport:
    user: str
    # The user's jobs that wait or run.
    active: list[Job]
    queue: QueueReport
    months: list[Month]
    # Empty where the hours are from accounting.
    hours_note: str

    def count(self, state: str) -> tuple[int, int]:
        """Return the jobs that are in a state, and their GPUs."""
        jobs = [job for job in self.active if job.state == state]
        return sum(task_count(job.id) for job in jobs), sum(task_count(job.id) * job.gpus for job in jobs)

    def as_json(self) -> dict[str, Any]:
        report = self.queue.as_json()
        report["notes"] += filter(None, [self.hours_note])
        months = []
        for month in self.months:
            accounts = {name: round(hours, 4) for name, hours in month.hours_by_account.items() if name}
            hours = round(month.gpu_hours, 4)
            months.append(
                {"month": month.name, "gpu_hours": hours, "jobs": len(month.job_ids), "accounts": accounts}
            )
        jobs, gpus = self.count("RUNNING")
        return {
            "user": self.user,
            "running": {"jobs": jobs, "gpus": gpus},
            **report,
            "gpu_hours": months,
            "gpu_hours_source": "runs" if self.hours_note else "accounting",
        }


def read_usage_report(month_count: int = 6) -> UsageReport:
    user, now = current_user(), int(time.time())
    queued, months = list_jobs(user=user), last_months(month_count, now)
    active = [job for job in queued if not job.has_ended]
    queue = report_on_user([job for job in active if job.state == "PENDING"])
    allocations, note = _allocations(queued, months[0].start, now)
    add_hours(months, allocations)
    return UsageReport(user, active, queue, months, note)


def last_months(count: int, now: int) -> list[Month]:
    """Return that many months, up to the present one."""
    today = datetime.fromtimestamp(now)
    present = today.year * 12 + today.month - 1
    firsts = [datetime(index // 12, index % 12 + 1, 1) for index in range(present - count + 1, present + 2)]
    return [
        Month(f"{first:%Y-%m}", int(first.timestamp()), int(after.timestamp()))
        for first, after in pairwise(firsts)
    ]


def add_hours(months: Sequence[Month], allocations: Iterable[Allocation]) -> None:
    """Give each month the part of each allocation that lies in it."""
    for allocation in allocations:
        for month in months if allocation.gpus else ():
            inside = min(allocation.ended, month.end) - max(allocation.started, month.start)
            if inside > 0:
                seconds = allocation.seconds * inside / (allocation.ended - allocation.started)
                month.hours_by_account[allocation.account] += allocation.gpus * seconds / 3600
                month.job_ids.add(allocation.job_id)


def _allocations(queued: list[Job], since: int, now: int) -> tuple[list[Allocation], str]:
    """Return them from accounting. Where that cannot tell, return what else is known, with a note that says so."""
    days, accounted = (now - since) // 86400 + 1, []
    if not keeps_accounts():
        cause = "This cluster keeps no accounts"
    elif not accounts_for_gpus():
        cause = "This cluster's accounting counts no GPUs"
        accounted = list_history(user=current_user(), days=days)
    else:
        try:
            return read_allocations(current_user(), since, now), ""
        except ClusterqError as error:
            cause = f"{error.cause} Accounting cannot tell"
    # A job that ran into the first month was submitted before it.
    found = list_tracked(queued, accounted, days=days + _LONGEST_JOB_DAYS)
    record_outcomes(found)
    allocations, untold = [], 0
    for tracked in found:
        _, gpus = size_of(tracked)
        if gpus:
            own = _attempts_of(tracked, gpus, now)
            allocations += own
            untold += not own and tracked.job.state not in ("PENDING", "CANCELLED")
    note = f"{cause}, so these hours are of the jobs that clusterq submitted and those still in the queue."
    if untold:
        note += f" The time of {counted(untold, 'job')} is not known."
    return allocations, note


def _attempts_of(tracked: TrackedJob, gpus: int, now: int) -> list[Allocation]:
    run, job = tracked.run, tracked.job
    attempts = read_attempts(run, job.task if run.array else "") if run else {}
    spans = {restarts: (attempt.started, attempt.ended) for restarts, attempt in attempts.items()}
    # Slurm's own times are the better ones for the attempt that it describes.
    if job.started and job.nodelist and job.state != "PENDING":
        spans[job.restarts] = job.started, job.ended or now
    key = f"{job.id} {run.folder if run else ''}"
    return [Allocation(key, gpus, start, end, end - start, job.account) for start, end in spans.values()]
