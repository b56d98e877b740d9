"""How a run ended, for when Slurm no longer says."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.base.units import number_ranges
from clusterq.logs.follow import read_tail
from clusterq.runs.record import Run
from clusterq.slurm.arrays import task_numbers
from clusterq.slurm.jobs import Job
from clusterq.slurm.log_pattern import expand_log_pattern

_REMEMBERED = """
raw_id partition state reason elapsed time_limit nodelist started ended exit_status exit_signal
""".split()
# A script that is being killed may write its record this long after Slurm has ended the job.
_SAME_ATTEMPT_SECONDS = 300
_LAST_WORDS = re.compile(
    rb"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE|JOB REQUEUE))?"
    rb"|clusterq: stopped at the (time limit)"
)
_STATES = {
    b"": "CANCELLED",
    b"TIME LIMIT": "TIMEOUT",
    b"PREEMPTION": "PREEMPTED",
    b"NODE FAILURE": "NODE_FAIL",
}


def remember(run: Run, jobs: Iterable[Job]) -> None:
    """Keep Slurm's last word: a killed script, or one submitted unchanged, records nothing."""
    ended = {job.id: {key: getattr(job, key) for key in _REMEMBERED} for job in jobs if job.has_ended}
    with suppress(ClusterqError):
        if whole := ended.pop(run.job_id or "", None):
            path = run.folder / "outcome.json"
            _add_to(path, read_json(path) or {}, whole)
        if not ended:
            return
        path = run.folder / "parts.json"
        earlier = read_json(path) or {}
        if run.workload != "script":
            # Of an array's thousands of tasks, those that completed at the first try have said so themselves.
            ended = {
                part: end
                for part, end in ended.items()
                if end["state"] != "COMPLETED" or "+" in part or part in earlier
            }
        _add_to(path, earlier, ended)


def _add_to(path: Path, stored: dict[str, Any], news: dict[str, Any]) -> None:
    if any(stored.get(key, ...) != value for key, value in news.items()):
        write_json(path, stored | news)


def jobs_from_files(run: Run, known: Iterable[Job] = ()) -> list[Job]:
    """One job, or an array's tasks, or a heterogeneous job's components. Of the `known` ones, Slurm has told."""
    blank = _as_submitted(run)
    try:
        ends = _ends_on_file(run, blank)
    except ClusterqError as error:
        return [blank._replace(reason=error.cause)]
    except (KeyError, TypeError):
        return [blank._replace(reason=f"The record of its end in {run.folder} is damaged.")]
    jobs = list((ends | {job.id: job for job in known}).values())
    return _with_untold_tasks(run, jobs, blank) or [blank]


def _as_submitted(run: Run) -> Job:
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


def _ends_on_file(run: Run, blank: Job) -> dict[str, Job]:
    exits = ((path.stem.partition("-")[2], read_json(path)) for path in sorted(run.folder.glob("exit*.json")))
    recorded = (_ended_as_recorded(blank, task, record) for task, record in exits if record)
    ends = {job.id: job for job in recorded}
    seen = (read_json(run.folder / "parts.json") or {}) | {blank.id: read_json(run.folder / "outcome.json")}
    for job_id, end in seen.items():
        if not isinstance(end, dict):
            continue
        if not _was_retried(ends.get(job_id, blank), end):
            told = {key: end[key] for key in _REMEMBERED if end.get(key) is not None}
            ends[job_id] = ends.get(job_id, blank)._replace(id=job_id, **told)
    return ends


def _was_retried(by_script: Job, seen: dict[str, Any]) -> bool:
    """Whether the job was requeued after clusterq last looked, which makes the script's own record the newer."""
    later = (by_script.ended or 0) - (seen["ended"] or 0)
    return later > _SAME_ATTEMPT_SECONDS or (
        later > 0 and (seen["state"], by_script.state) == ("FAILED", "COMPLETED")
    )


def _with_untold_tasks(run: Run, jobs: list[Job], blank: Job) -> list[Job]:
    """Slurm keeps no record of a task that was cancelled before it started, or one for all, under the array's id."""
    tasks = [job for job in jobs if job.task]
    if not tasks or not run.array:
        return jobs
    untold = task_numbers(run.array).difference(*(task_numbers(job.task) for job in tasks))
    rest = next(
        (job for job in jobs if not job.task), blank._replace(reason="never started, or left no record")
    )
    return [*tasks, rest._replace(id=f"{run.job_id}_[{number_ranges(untold)}]")] if untold else tasks


def _ended_as_recorded(job: Job, task: str, record: dict[str, Any]) -> Job:
    raw_id = str(record["job_id"]) if task or not job.id else job.id
    job = job._replace(id=f"{job.id}_{task}" if task else raw_id, raw_id=raw_id, reason="")
    job = job._replace(exit_status=record["status"], ended=record["time"])
    if record["status"] == 0:
        return job._replace(state="COMPLETED")
    # The script sees only a signal; why it was sent is in the log.
    last_words = _LAST_WORDS.findall(read_tail(expand_log_pattern(job.stderr or job.stdout, job), 65536))
    return job._replace(
        state=_STATES.get(b"".join(last_words[-1]).upper(), "FAILED") if last_words else "FAILED"
    )
