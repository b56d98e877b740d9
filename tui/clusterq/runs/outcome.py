"""How a run ended, for when Slurm no longer says."""

import re
from contextlib import suppress
from typing import Any

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.logs.follow import read_tail
from clusterq.runs.record import Run
from clusterq.slurm.jobs import Job
from clusterq.slurm.log_pattern import expand_log_pattern

_REMEMBERED = (
    "partition",
    "state",
    "reason",
    "elapsed",
    "time_limit",
    "nodelist",
    "started",
    "ended",
    "exit_status",
    "exit_signal",
)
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


def remember(run: Run, job: Job) -> None:
    """Keep Slurm's last word on a job: a killed script, or one submitted unchanged, records nothing."""
    if not job.has_ended or job.id != run.job_id:
        return
    path, outcome = run.folder / "outcome.json", {key: getattr(job, key) for key in _REMEMBERED}
    with suppress(ClusterqError):
        if not outcome.items() <= (read_json(path) or {}).items():
            write_json(path, outcome)


def jobs_from_files(run: Run) -> list[Job]:
    """One job, or each task of an array that recorded its end."""
    job = Job(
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
    try:
        seen = read_json(run.folder / "outcome.json")
        exits = {
            path.stem.partition("-")[2]: read_json(path) for path in sorted(run.folder.glob("exit*.json"))
        }
        recorded = [_ended_as_recorded(job, task, record) for task, record in exits.items() if record]
        # The script's record is the newer one if the job was requeued after clusterq last looked.
        if seen and not any((later.ended or 0) > (seen["ended"] or 0) + 300 for later in recorded):
            return [job._replace(**{key: seen[key] for key in _REMEMBERED if key in seen})]
        return recorded or [job]
    except ClusterqError as error:
        return [job._replace(reason=error.cause)]
    except (KeyError, TypeError):
        return [job._replace(reason=f"The record of its end in {run.folder} is damaged.")]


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
