"""Bringing a run's amendments up to date before it is submitted again."""

from contextlib import suppress
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding
from clusterq.runs.amended_plan import amended
from clusterq.runs.amendments import Amendment, record_amendment
from clusterq.runs.chain_links import attempts_at, read_links
from clusterq.runs.changes_in_slurm import KnownRequests, as_record, record_changes, records_of_run
from clusterq.runs.record import Run
from clusterq.runs.tracking import cluster_name
from clusterq.slurm.dependencies import Term, parse_dependency
from clusterq.slurm.jobs import list_history, list_jobs
from clusterq.slurm.requests import JobRecord, read_records
from clusterq_ptq.spec import run_files


def catch_up(run: Run) -> None:
    """Record what Slurm still knows to have been changed. A job can be resubmitted without, so this never fails."""
    with suppress(ClusterqError):
        if not run.job_id or run.cluster != cluster_name():
            return
        if any(map(run.is_job, list_jobs(job_id=run.job_id))):
            records = read_records(run.job_id)
            record_changes(run, records)
            _record_dropped_dependency(run, records_of_run(run, records))
        elif not any(run.folder.glob(run_files.SLURM_RECORD.replace(".", "*."))):
            # The script's own record is fuller than accounting's, and tells what Slurm chose from what was asked.
            accounted = [as_record(job) for job in list_history(job_id=run.job_id) if run.is_job(job)]
            record_changes(run, accounted)


def _record_dropped_dependency(run: Run, records: list[JobRecord]) -> None:
    """Slurm drops a term when it is met. One that is gone though it is not met was taken out by the user."""
    if len(records) != 1:
        return
    before = parse_dependency(KnownRequests(run).of(None).get("dependency", ""))
    now = records[0].request["dependency"]
    present = parse_dependency(now).terms

    def was_taken_out(term: Term) -> bool:
        return all(form not in present and _is_unmet(form) for form in _for_each_attempt(run, term))

    if not before.is_any and any(map(was_taken_out, before.terms)):
        record_amendment(run, Amendment("slurm", {"resources.dependency": now}, request={"dependency": now}))


def _for_each_attempt(run: Run, term: Term) -> list[Term]:
    """Return the term and those that clusterq may have put in its place, as `after` follows a resubmit."""
    terms = [term]
    for awaited in read_links(run.folder).after:
        ids = [attempt.parent_id for attempt in attempts_at(Path(awaited.origin))] if awaited.origin else []
        if term.kind == "afterok" and term.job_id in ids:
            terms += [Term("afterok", job_id) for job_id in dict.fromkeys(ids) if job_id != term.job_id]
    return terms


def _is_unmet(term: Term) -> bool:
    if term.kind not in ("afterok", "afterany", "afternotok"):
        return False
    jobs = list_jobs(job_id=term.awaited_id)
    has_failed = any(job.has_failed for job in jobs)
    is_first_attempt = any(not job.has_ended and not job.restarts for job in jobs)
    return is_first_attempt or (term.kind == "afterok" and has_failed)


def kept_changes(run: Run, job_id: str = "", overridden: frozenset[str] = frozenset()) -> list[Finding]:
    """Return the notes on what a new job keeps. `overridden` are the resources that it is given anew."""
    found = amended(run, job_id)
    kept = []
    for key, value in found.changes.items():
        name = key.removeprefix("resources.")
        if key not in found.defaulted and name not in overridden:
            kept.append(f"{name} {value if value != '' else 'none'}")
    notes = []
    if kept:
        notes.append(
            Finding("amended", "note", f"It keeps what was changed after the submit: {', '.join(kept)}.")
        )
    if left_out := [key.removeprefix("resources.") for key in found.left_out]:
        message = f"What was changed for only some of the tasks is not kept: {', '.join(left_out)}."
        notes.append(
            Finding("amended", "note", message, f"Resubmit those by themselves, as in {run.job_id}_3.")
        )
    return notes
