"""What Slurm and the run directory say of a job or a sweep, as labels and values."""

from pathlib import Path

from rich.text import Text

from clusterq.app.jobs.rows import JobRow
from clusterq.app.wording import job_in_words, moment, state_span, task_summary, where_or_why
from clusterq.base.text import params_in_words, printable
from clusterq.base.units import counted, format_duration
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.jobs import Job


def _short_path(path: Path, run: Run | None = None) -> str:
    if run and path.parent == run.folder:
        return f"{path.name}, in the run's folder"
    if path.is_relative_to(Path.home()):
        return str("~" / path.relative_to(Path.home()))
    return str(path)


def _timeline(job: Job, now: float) -> str:
    start = "starts" if job.state == "PENDING" else "started"
    times = {"submitted": job.submitted, start: job.started, "ended": job.ended}
    return ", ".join(f"{event} {moment(seconds, now)}" for event, seconds in times.items() if seconds)


def _owner(job: Job) -> str:
    parts = [job.user] if job.user else []
    if job.account:
        parts.append(f"account {job.account}")
    if job.qos:
        parts.append(f"QOS {job.qos}")
    return ", ".join(parts)


def job_facts(tracked: TrackedJob, now: float) -> list[tuple[str, object]]:
    job, run = tracked.job, tracked.run
    # The nodes have a line of their own.
    why = printable(where_or_why(job._replace(nodelist=""), now))
    limit = f" of {format_duration(job.time_limit)}" if job.time_limit else ""
    stdout, stderr = tracked.log_path(), tracked.log_path("stderr")
    return [
        ("Name", job.name),
        ("Sweep", run and run.group and f"{params_in_words(run.params)}, of {run.group}"),
        ("State", Text.assemble(state_span(job), "  ", why)),
        (
            "Size",
            f"{counted(job.nodes, 'node')}, {counted(job.gpus, 'GPU')} in partition {job.partition or '?'}",
        ),
        ("Time", format_duration(job.elapsed) + limit),
        ("When", _timeline(job, now)),
        ("User", _owner(job)),
        ("Folder", job.workdir and _short_path(Path(job.workdir))),
        ("Run", _short_path(run.folder)) if run else ("Script", job.command),
        ("Log", _short_path(stdout, run)),
        ("Stderr", stderr != stdout and _short_path(stderr, run)),
        # This is last, since it may run to many lines.
        ("Nodes", job.nodelist),
    ]


def sweep_facts(row: JobRow, shown: TrackedJob) -> list[tuple[str, object]]:
    """Return a sweep's states, and the values of each parameter."""
    lists: dict[str, dict[str, None]] = {}
    for tracked in row.jobs:
        for name, value in tracked.run.params.items() if tracked.run else ():
            lists.setdefault(name, {})[value] = None
    gpus = sum(tracked.job.gpus for tracked in row.jobs if tracked.job.state == "RUNNING")
    return [
        ("Runs", task_summary(row)),
        *((name, ", ".join(values).replace("\n", " ")) for name, values in lists.items()),
        ("In use", gpus and counted(gpus, "GPU")),
        ("Shown", f"job {job_in_words(shown)}"),
    ]
