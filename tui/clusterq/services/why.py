"""Why a job waits or failed, and the resubmit that would help."""

import os
import re
import shlex
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from clusterq.base.errors import BadInput, ClusterqError, SlurmUnreachable
from clusterq.base.text import params_in_words
from clusterq.explain.diagnosis import Diagnosis
from clusterq.explain.failure import diagnose_logs
from clusterq.explain.job import explain_ended, explain_requeue, explain_running
from clusterq.explain.pending import explain_pending
from clusterq.explain.remedies import remedy_for
from clusterq.plan.flag_words import flag_words
from clusterq.runs.lookup import refresh, require_known_state
from clusterq.runs.names import hidden_job_notes, means_job
from clusterq.runs.record import Run
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob
from clusterq.services.chains.overview import left_waiting
from clusterq.services.chains.waiting import explain_refused_inputs, explain_wait
from clusterq.services.editing.remedies import edit_line, in_place_if_possible
from clusterq.services.job_replace import waiting_for
from clusterq.services.jobs import find_and_record, group_of_all, tasks_in_words
from clusterq.services.left_held import explain_left_held
from clusterq.services.plan_of_run import only_tasks_of, values_of_run
from clusterq.services.planning import Planner, describe_start
from clusterq.services.sweeps.limit import limit_of
from clusterq.services.vitals import with_worst_alert
from clusterq.slurm.arrays import id_of_tasks
from clusterq.slurm.cluster import Cluster
from clusterq.slurm.jobs import Job
from clusterq.workloads.remedy import Remedy

_NO_FAILURE = ("COMPLETED", "CANCELLED", "UNKNOWN")
# A shape has to gain this much to be worth a change, which may cost the job its place in the queue.
_WORTHWHILE_SECONDS = 300
# By default, Slurm puts off its look at a new batch job for up to 3 s (batch_sched_delay).
_PAUSES_FOR_A_REASON = (0.5, 1, 1, 2)
_NEW_JOB_SECONDS = 60


def why(reference: str) -> tuple[Diagnosis, TrackedJob | None]:
    """Explain a job or a log file. A log whose name is a number is given as ./NAME."""
    path = Path(reference)
    if means_job(reference):
        return why_parts(find_and_record(reference))
    if not os.path.lexists(path):
        raise BadInput(
            f"{reference} is neither a job id nor a file.", "Check the path; `clusterq jobs` lists your jobs."
        )
    found = diagnose_logs([path]) or Diagnosis(None, "The log shows no failure.")
    return found.with_notes(*hidden_job_notes(reference)), None


def why_parts(parts: list[TrackedJob]) -> tuple[Diagnosis, TrackedJob]:
    """Return the diagnosis, and the part that it is about.

    Of an array or a sweep, that is the first task to fail, or else the one with the worst alert.
    """
    require_known_state(parts)
    parts = _once_scheduler_has_looked(parts)
    failed = [part for part in parts if part.job.has_ended and part.job.state not in _NO_FAILURE]
    chosen = failed[0] if failed else parts[0]
    if not failed and len(parts) > 1:
        chosen = with_worst_alert(parts) or chosen
    found = why_job(chosen)
    if tasks := tasks_in_words(parts):
        found = found.with_notes(f"{tasks} This is about {chosen.job.id}.")
    if chosen.run and chosen.run.group:
        return _for_sweep(found, chosen.run, len(failed)), chosen
    # Tasks that ended in the same way most likely need the same remedy.
    alike = []
    for part in failed:
        if _ending(part.job) == _ending(chosen.job) and part.job.task.isdecimal():
            alike.append(int(part.job.task))
    if len(alike) > 1 and chosen.run:
        found = _for_tasks(found, id_of_tasks(chosen.job.parent_id, alike), chosen.run)
    return found, chosen


def _for_sweep(found: Diagnosis, run: Run, failed: int) -> Diagnosis:
    note = f"It is the run with {params_in_words(run.params)} of the sweep {run.group}."
    if found.will_start and (limit := limit_of(run.group)):
        note += f" To keep to its limit of {limit} at once, a run may wait for others of it."
    if failed > 1:
        note += f" `clusterq resubmit {run.group}` runs all that failed again, and takes the same flags."
    return found.with_notes(note)


def _once_scheduler_has_looked(parts: list[TrackedJob]) -> list[TrackedJob]:
    """Wait a moment for a job that was just submitted: until the scheduler's next pass, it has no reason."""
    first = parts[0].job
    job_id = first.id if len(parts) == 1 else group_of_all(parts) or first.parent_id
    for pause in _PAUSES_FOR_A_REASON:
        job = parts[0].job
        is_new = time.time() - (job.submitted or 0) < _NEW_JOB_SECONDS
        if job.state != "PENDING" or job.reason or not is_new:
            break
        time.sleep(pause)
        try:
            parts = refresh(parts[0], job_id)
        except SlurmUnreachable:
            break
        record_outcomes(parts)
    return parts


def _ending(job: Job) -> tuple[object, ...]:
    return job.state, job.exit_status, job.exit_signal


def _for_tasks(found: Diagnosis, job_id: str, run: Run) -> Diagnosis:
    """Return the diagnosis with its remedy narrowed, so that only an array's tasks in question run again."""
    if not found.remedy:
        return found
    only = only_tasks_of(job_id, run)
    if not only:
        return found
    changes = found.remedy.changes | {"resources.array": only["resources"]["array"]}
    return replace(found, remedy=replace(found.remedy, changes=changes))


def why_job(tracked: TrackedJob) -> Diagnosis:
    """Explain one job or task. This reads whole logs and may ask Slurm, so the app calls it from a worker."""
    found, job = in_place_if_possible(_diagnose(tracked), tracked), tracked.job
    if tracked.run:
        found = _for_tasks(found, job.id, tracked.run)
    named = job.id.partition("_[")[0] or "JOB"
    return replace(found, fix=re.sub(r"(`s\w+ [^`]*)\bJOB\b", rf"\g<1>{named}", found.fix))


def _diagnose(tracked: TrackedJob) -> Diagnosis:
    planner = Planner()

    @cache
    def read_cluster() -> Cluster | None:
        with suppress(ClusterqError):
            return planner.connect()
        return None

    job = tracked.job
    if job.state == "PENDING":
        found = explain_wait(tracked, explain_pending(job, read_cluster(), planner.account_limits))
        found = explain_left_held(tracked, found)
        before = explain_requeue(tracked, read_cluster)
        if not before:
            return _with_sooner_shape(found, tracked, planner)
        notes = (f"The job is back in the queue. {found.summary}", *found.notes)
        found = replace(before, notes=notes, start=found.start, will_start=found.will_start)
        if found.remedy_name == "again":
            return found
    elif job.has_ended:
        found = explain_refused_inputs(tracked) or explain_ended(tracked, read_cluster)
        with suppress(ClusterqError):
            if waiting := left_waiting([tracked]):
                found = found.with_notes(f"{waiting.message} {waiting.fix}")
    else:
        found = explain_running(tracked, read_cluster)
    if found.remedy_name:
        # A job that cannot be submitted again still gets its diagnosis.
        with suppress(ClusterqError):
            cluster = read_cluster()
            account_limits = planner.account_limits if cluster else None
            if not tracked.run or tracked.run.workload == "script":
                from clusterq.services.script_rerun.remedy import remedy_for_script

                return replace(found, remedy=remedy_for_script(found, tracked, cluster, account_limits))
            plan = planner.draft(values_of_run(tracked.run, job.id)).plan
            remedy = remedy_for(found, plan, cluster, account_limits)
            return replace(found, remedy=remedy)
    return found


def resubmit_line(tracked: TrackedJob, remedy: Remedy) -> str:
    """Return the command line that submits the job again with the remedy's changes."""
    named = tracked.whole_id if tracked.has_its_id else tracked.reference
    words = ["clusterq", "resubmit", named]
    if _has_a_place(tracked):
        words.append("--replace")
    return shlex.join([*words, *flag_words(remedy.changes)])


def _has_a_place(tracked: TrackedJob) -> bool:
    """Tell whether a new job would have anything to take over: a place in the queue, or jobs that wait."""
    with suppress(ClusterqError):
        return not tracked.job.has_ended or bool(waiting_for(tracked))
    return False


def as_json(found: Diagnosis, tracked: TrackedJob | None) -> dict[str, Any]:
    plain = ("kind", "summary", "host", "rank", "fix", "certain", "notes", "start", "will_start", "waits_for")
    report = {key: getattr(found, key) for key in plain}
    report["evidence"] = [line.text for line in found.evidence]
    report["locations"] = []
    for line in found.evidence:
        location = None
        if line.path:
            location = {"file": str(line.path), "offset": line.offset}
        report["locations"].append(location)
    report.update(remedy=None, job_id=None, resubmit=None, edit=None)
    if found.remedy:
        report["remedy"] = {"description": found.remedy.description, "values": found.remedy.values}
    if tracked:
        report["job_id"] = tracked.job.id
    if tracked and found.remedy:
        report["resubmit"] = resubmit_line(tracked, found.remedy)
    if tracked and found.remedy and found.remedy.is_in_place:
        report["edit"] = edit_line(tracked, found.remedy)
    return report


def _with_sooner_shape(found: Diagnosis, tracked: TrackedJob, planner: Planner) -> Diagnosis:
    """Add the remedy of asking for the same number of GPUs in another shape, if one would start sooner."""
    job, run = tracked.job, tracked.run
    if not run or not run.plan_path.exists():
        return found
    shape_matters = found.kind in ("nodes-unavailable", "request-unsatisfiable")
    # Backfill may give a job its start time before the main scheduler has given it a reason.
    waits_for_room = job.reason in ("Priority", "Resources") or (not job.reason and bool(found.start))
    if found.remedy or not job.gpus or not (shape_matters or waits_for_room):
        return found
    try:
        values = values_of_run(run, job.id)
        resources = planner.draft(values).plan.resources
        shapes = planner.shapes(values, total_gpus=job.gpus)
    except ClusterqError:
        return found
    own = (job.partition, resources.nodes, resources.gpus_per_node)
    deadline = found.start - _WORTHWHILE_SECONDS if found.start else time.time() + _WORTHWHILE_SECONDS
    for shape in shapes:
        same = (shape.partition, shape.nodes, shape.gpus_per_node) == own
        if same and resources.gpu_type in (None, shape.gpu_type):
            continue
        if shape.start and (shape.start < deadline or not found.will_start):
            gpus = f"{shape.nodes} x {shape.gpus_per_node} {shape.gpu_type or 'GPU'}"
            description = f"as {gpus} in partition {shape.partition} (start: {describe_start(shape)})"
            changes = {f"resources.{key}": value for key, value in shape.values()["resources"].items()}
            return replace(found, remedy=Remedy(description, changes))
    return found
