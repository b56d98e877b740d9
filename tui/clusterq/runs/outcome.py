"""Reading how a run ended from its directory, for when Slurm no longer says."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from clusterq.base.errors import ClusterqError
from clusterq.base.files import damaged, read_json
from clusterq.logs.reader import read_tail
from clusterq.runs.record import Run
from clusterq.slurm.arrays import id_of_tasks, task_numbers
from clusterq.slurm.jobs import JOB_ID, Job
from clusterq.slurm.log_pattern import expand_log_pattern, is_named_by_id
from clusterq_ptq.spec import run_files

OUTCOME_FIELDS = """
raw_id partition state reason elapsed time_limit nodelist started ended exit_status exit_signal restarts
""".split()
_OUTCOME_KINDS = {key: Job.__annotations__[key] | None for key in OUTCOME_FIELDS}
_OUTCOME_KINDS |= {"state": str, "requeued": int | None}
_EXIT_KINDS = {"job_id": str | int, "status": int, "time": int | float, "restarts": int | None}
# A script that is being killed may write its record this long after Slurm has ended the job.
_SAME_ATTEMPT_SECONDS = 300
CLOCKS_DIFFER_SECONDS = 2
_LAST_WORDS = (
    r"\*\*\* JOB {job_id} ON \S+ CANCELLED AT \S+(?: DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE|JOB REQUEUE))?"
    r"|clusterq: stopped at the (time limit)"
)
_STATES = {"": "CANCELLED", "TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}


def log_time(run: Run, job: Job) -> float | None:
    """Return when the log was last written, if its name is this job's alone."""
    log = expand_log_pattern(run.stdout, job)
    with suppress(OSError):
        if log.is_relative_to(run.folder) or is_named_by_id(run.stdout, job):
            return log.stat().st_mtime
    return None


def log_changed_after_end(run: Run, job: Job) -> bool:
    """Tell whether the log was written again after clusterq saw the job end: by a requeue, or its id's next job."""
    with suppress(ClusterqError, KeyError, TypeError):
        seen = read_json(run.folder / run_files.OUTCOME) or {}
        return bool(log_time(run, job) > max(seen["log_time"], seen["ended"] + CLOCKS_DIFFER_SECONDS))
    return False


def jobs_from_files(run: Run, known: Iterable[Job] = (), *, id_is_taken: bool = False) -> list[Job]:
    """Return the job, or its tasks or components. What Slurm says of the `known` ones overrides the files."""
    blank = as_submitted(run)
    faults: dict[str, str] = {}
    ends = _ends_on_file(run, blank, id_is_taken, faults)
    # A damaged record costs only the part that it is of, and nothing where the other witness is whole.
    blank = blank._replace(reason=faults.pop(blank.id, blank.reason))
    unknown = {job_id: blank._replace(id=job_id, reason=fault) for job_id, fault in faults.items()}
    jobs = list((unknown | ends | {job.id: job for job in known}).values())
    return _with_untold_tasks(run, jobs, blank) or [blank]


def as_submitted(run: Run) -> Job:
    return Job(
        id=run.job_id or "",
        raw_id=run.job_id or "",
        name=run.name,
        user=run.user,
        partition=run.partition,
        state="UNKNOWN",
        reason="" if run.job_id else "sbatch never answered, and Slurm has no such job",
        nodes=run.nodes,
        gpus=run.gpus,
        submitted=int(run.created),
        workdir=run.workdir,
        stdout=run.stdout,
        stderr=run.stderr,
    )


def _ends_on_file(run: Run, blank: Job, id_is_taken: bool, faults: dict[str, str]) -> dict[str, Job]:
    """Return how each part of the job ended, by id, and add to `faults` why a part's record cannot be read.

    There are two witnesses: the exit record that the script wrote, and the outcome that clusterq saw in Slurm.
    Slurm's word is the better one, unless the script's is of a later attempt.
    """
    ends: dict[str, Job] = {}
    exits: dict[str, dict[str, Any]] = {}
    of_tasks = [] if run.group else sorted(run.folder.glob(run_files.task_exit("*")))
    for path in [*of_tasks, run.folder / run_files.EXIT]:
        task = path.stem.partition("-")[2]
        with _noting(faults, f"{blank.id}_{task}" if task else blank.id):
            if record := read_json(path):
                job = _ended_as_recorded(blank, task, _checked(record, _EXIT_KINDS, path))
                ends[job.id], exits[job.id] = job, record
    for job_id, outcome in _outcomes(run, blank.id, faults).items():
        if job_id in exits and _is_newer(exits[job_id], outcome):
            continue
        told = {key: outcome[key] for key in OUTCOME_FIELDS if outcome.get(key) is not None}
        same_attempt = blank if outcome["state"] == "UNKNOWN" else ends.get(job_id, blank)
        ends[job_id] = same_attempt._replace(id=job_id, **told)
    whole = ends.get(blank.id, blank)
    if whole.state == "COMPLETED" and not (exits or id_is_taken) and log_changed_after_end(run, whole):
        ends[blank.id] = blank._replace(reason="it completed, but its log shows that it ran again")
    return ends


def _outcomes(run: Run, whole_id: str, faults: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Return what clusterq saw Slurm say of each part, by id."""
    outcomes = {}
    path = run.folder / run_files.PART_OUTCOMES
    with _noting(faults, whole_id):
        for job_id, outcome in (read_json(path) or {}).items():
            if JOB_ID.fullmatch(job_id):
                with _noting(faults, job_id):
                    outcomes[job_id] = _checked(outcome, _OUTCOME_KINDS, path)
    path = run.folder / run_files.OUTCOME
    with _noting(faults, whole_id):
        if outcome := read_json(path):
            outcomes[whole_id] = _checked(outcome, _OUTCOME_KINDS, path)
    return outcomes


@contextmanager
def _noting(faults: dict[str, str], job_id: str) -> Iterator[None]:
    try:
        yield
    except ClusterqError as error:
        faults[job_id] = error.cause


def _checked(record: object, kinds: dict[str, Any], path: Path) -> dict[str, Any]:
    values = record if isinstance(record, dict) else {}
    for key, kind in kinds.items():
        if not isinstance(values.get(key), kind):
            raise damaged(path, f"{key} is missing or wrong")
    return values


def _is_newer(record: dict[str, Any], seen: dict[str, Any]) -> bool:
    """Tell whether the script's record is of an attempt whose end clusterq did not see."""
    saw_an_end = seen["state"] != "UNKNOWN"
    if record.get("restarts") is not None and seen.get("restarts") is not None:
        more_restarts: int = record["restarts"] - seen["restarts"]
        return more_restarts > 0 if saw_an_end else more_restarts >= 0
    later: int = record["time"] - (seen.get("ended") or seen.get("requeued") or 0)
    if not saw_an_end or later <= 0 or later > _SAME_ATTEMPT_SECONDS:
        return later > 0
    # Of one attempt, the two would agree, unless Slurm killed the script.
    ended_by_itself = seen["state"] in ("COMPLETED", "FAILED") and not seen.get("exit_signal")
    status: int = record["status"]
    return status != seen.get("exit_status") if ended_by_itself else status == 0


def _with_untold_tasks(run: Run, jobs: list[Job], blank: Job) -> list[Job]:
    """Return an array's tasks, with one more record for those that have none.

    Slurm keeps no record of a task that was cancelled before it started, or one for all, under the array's id.
    """
    tasks = [job for job in jobs if job.task]
    if not tasks or not run.array:
        return jobs
    untold = task_numbers(run.array)
    for job in tasks:
        untold -= task_numbers(job.task)
    rest = blank._replace(reason=blank.reason or "never started, or left no record")
    for job in jobs:
        if not job.task:
            rest = job
            break
    if untold:
        tasks.append(rest._replace(id=id_of_tasks(run.parent_id, untold)))
    return tasks


def _ended_as_recorded(job: Job, task: str, record: dict[str, Any]) -> Job:
    raw_id = str(record["job_id"]) if task or job.task or not job.id else job.id
    job = job._replace(id=f"{job.id}_{task}" if task else job.id or raw_id, raw_id=raw_id, reason="")
    job = job._replace(exit_status=record["status"], ended=record["time"])
    started, restarts = record.get("started"), record.get("restarts")
    if isinstance(started, int) and isinstance(restarts, int) and 0 < started <= record["time"]:
        job = job._replace(started=started, elapsed=int(record["time"] - started), restarts=restarts)
    if record["status"] == 0:
        return job._replace(state="COMPLETED")
    return job._replace(state=_stopped_as(job) or "FAILED")


def _stopped_as(job: Job) -> str | None:
    """Return the state in which Slurm stopped the job, if the log tells.

    The script sees only a signal; why it was sent is in the log.
    """
    tail = read_tail(expand_log_pattern(job.stderr or job.stdout, job), 65536).decode(errors="replace")
    job_id = re.escape(job.raw_id)
    # Only its last attempt counts, and nothing that a later job wrote to the same file.
    starts = re.split(rf"clusterq: job {job_id} of \S+ starts", tail)
    if starts[1:]:
        attempt = re.split(r"clusterq: job \d+ of \S+ starts", starts[-1])[0]
    else:
        attempt = re.split(r"clusterq: ranks? 0\b", tail)[-1]
    last_words = re.findall(_LAST_WORDS.format(job_id=job_id), attempt)
    if not last_words:
        return None
    cause = "".join(last_words[-1]).upper()
    return _STATES.get(cause)
