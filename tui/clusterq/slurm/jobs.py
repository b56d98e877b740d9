"""Jobs, from `squeue` and, where the site keeps accounts, from `sacct`."""

import os
import pwd
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from clusterq.base.errors import SlurmUnreachable
from clusterq.base.units import parse_duration
from clusterq.slurm import commands
from clusterq.slurm.arrays import without_throttle
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.gres import count_gpus

ENDED_STATES = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED"}
    | {"BOOT_FAIL", "DEADLINE", "REVOKED", "UNKNOWN"}
)
_OTHER_HOLD_REASONS = ("JobHoldMaxRequeue", "ReservationDeleted")
JOB_ID = re.compile(r"\d{1,10}(?:[_+]\d{1,10}|_\[[\d,:%-]+\])?", re.ASCII)
# A job can be requeued only while the controller holds it, which is minutes after its end at most sites.
REQUEUE_WINDOW_SECONDS = 86400
# One argument may hold 128 KiB, and each call has its own timeout.
_IDS_PER_CALL = 500

# Separators that names, paths and reasons do not hold, unlike `|` and newline.
_FIELD, _RECORD = "\x1f", "\x1e"
_SQUEUE_FIELDS = (
    "JobArrayID JobID Name UserName Partition State Reason TimeUsed TimeLimit NumNodes NodeList tres-alloc "
    "tres-per-node tres-per-job tres-per-task NumTasks SubmitTime StartTime EndTime Account QOS WorkDir STDOUT "
    "STDERR Command exit_code RestartCnt"
)
_SQUEUE_LAYOUT = f":{_FIELD},".join(_SQUEUE_FIELDS.split()) + f":{_RECORD}"
SQUEUE = ("squeue", "--noheader", "--all", "--states=all", f"--Format={_SQUEUE_LAYOUT}")
_SACCT_FIELDS = (
    "JobID,JobIDRaw,JobName,User,Partition,State,ElapsedRaw,Timelimit,NNodes,NodeList,AllocTRES,"
    "Submit,Start,End,Account,QOS,WorkDir,ExitCode,SubmitLine,Cluster"
)


class Job(NamedTuple):
    """One record of Slurm's, with times in epoch seconds. It is a tuple, since there may be 50,000."""

    id: str  # As users see it: 123, 123_4, 123_[5-9] or 123+1.
    raw_id: str
    name: str
    user: str
    partition: str
    state: str
    reason: str = ""
    elapsed: int = 0
    time_limit: int | None = None
    nodes: int = 0
    nodelist: str = ""
    gpus: int = 0
    submitted: int | None = None  # A requeue sets it anew.
    started: int | None = None  # An estimate while the job is pending.
    ended: int | None = None
    account: str = ""
    qos: str = ""
    workdir: str = ""
    stdout: str = ""  # May still be a pattern; see `expand_log_pattern`.
    stderr: str = ""
    command: str = ""
    exit_status: int | None = None
    exit_signal: int | None = None
    restarts: int = 0
    submit_line: str = ""  # From sacct, which has no `command`.
    earlier_elapsed: int = 0  # From sacct: the seconds of the attempts before a requeue.

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def has_failed(self) -> bool:
        """Tell whether it has ended without success: by an error, a limit, a lost node or a cancel."""
        return self.has_ended and self.state != "COMPLETED"

    @property
    def is_held(self) -> bool:
        """Tell whether it stays in the queue until it is released. Slurm says so only in its reason."""
        has_held_reason = "held" in self.reason.lower() or self.reason in _OTHER_HOLD_REASONS
        return has_held_reason and not self.has_ended

    @property
    def present_reason(self) -> str:
        """Return the reason, unless it is only what the job once waited for, which Slurm leaves in its record."""
        return "" if self.state in ("RUNNING", "COMPLETING", "COMPLETED", "CANCELLED") else self.reason

    @property
    def parent_id(self) -> str:
        """Return the id that sbatch gave: the job's own, or that of its array or heterogeneous job."""
        return parent_id_of(self.id)

    @property
    def task(self) -> str:
        """Return an array task's number, or several in brackets. Any other job has none."""
        return self.id.partition("_")[2]


def parent_id_of(job_id: str) -> str:
    return job_id.partition("_")[0].partition("+")[0]


def current_user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def list_jobs(*, user: str | None = None, job_id: str | None = None, node: str | None = None) -> list[Job]:
    """List the jobs that the controller still holds, which includes those that ended in the last few minutes."""
    argv = list(SQUEUE)
    if user:
        argv.append(f"--user={user}")
    if job_id:
        argv.append(_jobs_option(job_id))
    if node:
        argv.append(f"--nodelist={node}")
    try:
        return parse_squeue(commands.run(*argv).stdout)
    except SlurmRefused as refusal:
        if job_id and "Invalid job id" in refusal.cause:
            return []
        raise


def _jobs_option(job_id: str) -> str:
    """Ask for the whole array where an id names several tasks, which squeue and sacct do not take."""
    return f"--jobs={job_id.partition('_[')[0]}"


def parse_squeue(text: str) -> list[Job]:
    rows = (record.split(_FIELD) for record in text.split(f"{_RECORD}\n"))
    width = len(_SQUEUE_FIELDS.split())
    return [_queued_job(row) for row in rows if len(row) == width]


# A long queue repeats a few requests and times over and over.
_duration = lru_cache(4096)(parse_duration)


@lru_cache(4096)
def gpus_of_job(tres: str, per_job: str, per_node: str, per_task: str, nodes: int, tasks: str) -> int:
    """TRES omits GPUs at sites that do not account for them. The request is then read, in each of its three forms."""
    return (
        count_gpus(tres)
        or count_gpus(per_job)
        or count_gpus(per_node) * nodes
        or count_gpus(per_task) * (_number(tasks) or 1)
    )


def _queued_job(row: list[str]) -> Job:
    (
        job_id, raw_id, name, user, partition, state, reason, used, limit, nodes, nodelist, tres, per_node, per_job,
        per_task, tasks, submitted, started, ended, account, qos, workdir, stdout, stderr, command, exit_code, restarts,
    ) = row  # fmt: skip
    node_count = _number(nodes.partition("-")[0]) or 0
    ended_at = exit_status = exit_signal = None
    if state in ENDED_STATES:
        ended_at = _number(ended)
        exit_status, exit_signal = _ending(state, exit_code)
    # The default log is printed as a path, in which a `%` is no pattern. Some releases print a plain job's
    # default for a task or a component too, whose default is another.
    default_log = f"{workdir}/slurm-{raw_id}.out"
    if stdout == default_log:
        stdout = ""
    if stderr == default_log:
        stderr = ""
    gpus = gpus_of_job(tres, per_job, per_node, per_task, node_count, tasks)
    # In the order of Job's fields. By their names, a long queue would take half as long again.
    return Job(
        job_id, raw_id, name, user, partition, state, _given(reason), _duration(used) or 0, _duration(limit),
        node_count, _given(nodelist), gpus, _number(submitted), _number(started), ended_at, _given(account),
        _given(qos), workdir, _given(stdout), _given(stderr), _given(command), exit_status, exit_signal,
        _number(restarts) or 0,
    )  # fmt: skip


def _ending(state: str, exit_code: str) -> tuple[int | None, int | None]:
    """Return the exit status and the signal, from `3:0` or, in the squeue of 22.05, from a wait status."""
    status, colon, signal = exit_code.partition(":")
    if state not in ENDED_STATES or not status.isdecimal():
        return None, None
    if colon:
        return int(status), _number(signal)
    killed_by = int(status) & 0x7F
    if killed_by:
        return 0, killed_by
    return int(status) >> 8 & 0xFF, 0


def list_history(*, user: str | None = None, job_id: str | None = None, days: int = 7) -> list[Job]:
    """List the jobs in the accounting database, newest first. There are none while it is down or absent."""
    # Without --duplicates, the last job to have an id would hide the earlier ones.
    argv = ["--noheader", "--allocations", "--duplicates", "--parsable2", f"--delimiter={_FIELD}"]
    argv += [f"--format={_SACCT_FIELDS}", f"--user={user}" if user else "--allusers"]
    argv += [_jobs_option(job_id) if job_id else f"--starttime=now-{days}days"]
    try:
        return parse_sacct(commands.sacct(*argv))
    except (SlurmRefused, SlurmUnreachable):
        return []


def parse_sacct(text: str) -> list[Job]:
    # A name or path may hold a newline, so a record ends after its number of fields, not with its line.
    record = re.compile(f"(?:[^{_FIELD}]*{_FIELD}){{{_SACCT_FIELDS.count(',')}}}[^\n]*\n")
    return _last_attempts([_accounted_job(match[0].split(_FIELD)) for match in record.finditer(text)])


def _last_attempts(records: list[Job]) -> list[Job]:
    """Keep one record of each job, newest first. Accounting has one for every time that it was queued."""
    attempts: dict[tuple[str, ...], list[Job]] = {}
    for record in sorted(records, key=lambda job: job.submitted or 0):
        alike = attempts.setdefault((record.raw_id, record.user, record.workdir, record.submit_line), [])
        if alike and _is_requeue_of(alike[-1], record):
            before = alike[-1]
            seconds = before.earlier_elapsed + before.elapsed
            alike[-1] = record._replace(restarts=before.restarts + 1, earlier_elapsed=seconds)
        else:
            alike.append(record)
    jobs = []
    for alike in attempts.values():
        jobs += alike
    return sorted(jobs, key=lambda job: job.submitted or 0, reverse=True)


def _is_requeue_of(earlier: Job, later: Job) -> bool:
    if not (earlier.ended and later.submitted):
        return True
    return later.submitted - earlier.ended <= REQUEUE_WINDOW_SECONDS


def _accounted_job(row: list[str]) -> Job:
    job_id, raw_id, name, user, partition, state, elapsed, limit, nodes, nodelist, tres = row[:11]
    submitted, started, ended, account, qos, workdir, exit_code, submit_line, _cluster = row[11:]
    state = state.partition(" ")[0]  # "CANCELLED by 1234"
    exit_status, exit_signal = _ending(state, exit_code)
    return Job(
        id=job_id,
        raw_id=raw_id,
        name=name,
        user=user,
        partition=partition,
        state=state,
        elapsed=_number(elapsed) or 0,
        time_limit=parse_duration(limit),
        nodes=_number(nodes) or 0,
        nodelist=_given(nodelist),
        gpus=count_gpus(tres),
        submitted=_number(submitted),
        started=_number(started),
        ended=_number(ended),
        account=account,
        qos=qos,
        workdir=workdir,
        submit_line=submit_line,
        exit_status=exit_status,
        exit_signal=exit_signal,
    )


@lru_cache(4096)
def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


@lru_cache(4096)
def _given(text: str) -> str:
    return "" if text in ("(null)", "None", "N/A", "n/a", "None assigned") else text


def in_batches(job_ids: list[str]) -> list[list[str]]:
    return [job_ids[start : start + _IDS_PER_CALL] for start in range(0, len(job_ids), _IDS_PER_CALL)]


def control(action: Literal["cancel", "hold", "release", "requeue"], job_ids: Sequence[str]) -> None:
    for ids in in_batches([without_throttle(job_id) for job_id in job_ids]):
        if action == "cancel":
            # Some releases of scancel report a refusal, and still exit 0.
            if complaint := commands.run("scancel", *ids).stderr.strip():
                raise SlurmRefused(f"Slurm refused: {complaint}.")
        else:
            # `hold` by an operator could be released only by an operator.
            commands.run("scontrol", "uhold" if action == "hold" else action, ",".join(ids))
