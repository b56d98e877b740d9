"""Keeping in a run directory what Slurm has said of its job, for when Slurm has forgotten it.

A script that is killed, or that was submitted unchanged, records nothing itself, and without accounting Slurm
forgets a job within minutes. Listing and looking up never write, so whoever shows a job calls this too.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from clusterq.base.errors import ClusterqError
from clusterq.base.files import Damaged, read_json, write_json
from clusterq.base.many_files import for_each_file
from clusterq.runs.changes_in_slurm import notice_changes
from clusterq.runs.outcome import OUTCOME_FIELDS, log_time
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.jobs import Job
from clusterq_ptq.spec import run_files

_REQUEUED = "it was requeued, and left no record of how that ended"


def record_outcomes(tracked: Iterable[TrackedJob]) -> None:
    """Write what is new of these jobs. A run directory that cannot be written to is passed over."""
    runs: dict[Path, Run] = {}
    jobs_by_folder = defaultdict[Path, list[Job]](list)
    queued = []
    for item in tracked:
        if item.run and item.source == "squeue":
            queued.append((item.run, item.job))
        if item.run and item.source != "run":
            runs[item.run.folder] = item.run
            jobs_by_folder[item.run.folder].append(item.narrowed_from or item.job)

    def record(run: Run) -> None:
        with suppress(ClusterqError):
            if run.id_is_unsaved:
                run.save()
            _record_run(run, jobs_by_folder[run.folder])

    # The first look at a sweep that has ended waits for the disk once for each run.
    for_each_file(record, list(runs.values()))
    notice_changes(queued)


def _record_run(run: Run, jobs: list[Job]) -> None:
    outcomes = {}
    for job in jobs:
        if outcome := _outcome_of(run, job):
            outcomes[job.id] = outcome
    if whole := outcomes.pop(run.job_id or "", None):
        path = run.folder / run_files.OUTCOME
        _update(path, _stored(path), whole)
    if not outcomes:
        return
    path = run.folder / run_files.PART_OUTCOMES
    stored = _stored(path)
    news = {}
    for job_id, outcome in outcomes.items():
        # Of a plan's thousands of tasks, those that completed at the first try have said so themselves.
        has_own_record = run.workload != "script" and outcome["state"] == "COMPLETED" and "+" not in job_id
        if job_id in stored or not has_own_record:
            news[job_id] = outcome
    _update(path, stored, news)


def _outcome_of(run: Run, job: Job) -> dict[str, Any] | None:
    if job.has_ended:
        outcome = {key: getattr(job, key) for key in OUTCOME_FIELDS}
        if job.id == run.job_id:
            outcome["log_time"] = log_time(run, job)
        return outcome
    if job.restarts and "[" not in job.id:
        # How the attempt before this one ended no longer holds.
        unknown = {"raw_id": job.raw_id, "state": "UNKNOWN", "reason": _REQUEUED, "restarts": job.restarts}
        return dict.fromkeys(OUTCOME_FIELDS) | unknown | {"requeued": job.submitted}
    return None


def _stored(path: Path) -> dict[str, Any]:
    """Return nothing of a damaged file, so that it is written anew while Slurm still knows the job."""
    with suppress(Damaged):
        return read_json(path) or {}
    return {}


def _update(path: Path, stored: dict[str, Any], news: dict[str, Any]) -> None:
    updated = stored | news
    if updated != stored:
        write_json(path, updated)
