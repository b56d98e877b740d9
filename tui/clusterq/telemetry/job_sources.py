"""Where a job's metrics are: its own lines of its logs, its event files, and its plan's patterns."""

import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.logs.marks import marked_spans
from clusterq.logs.reader import read_head
from clusterq.plan.metric_patterns import MetricPattern
from clusterq.plan.storage import Values, read_values
from clusterq.runs.own_lines import marks_its_log, own_lines
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.jobs import Job, list_jobs
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.telemetry.event_files import EventFile, find_event_files, run_folders
from clusterq.telemetry.log_sampling import LogSource

_HEAD_BYTES = 64 * 1024
_QUICK_SEARCH_BYTES = 8 * 1024 * 1024
_LAST_WORDS_SECONDS = 60
_MAX_NAMED_FOLDERS = 20
_NAMED_FOLDER = re.compile(
    r"(?i:tensorboard|log|output|out|save|work|exp|run|tb|root|dump)[\w -]{0,20}?(?i:dir|folder|path|at|to)\w*"
    r"['\"]?[ =:.]{1,80}?['\"]?(?P<folder>[\w./~][\w./+=@-]{1,300})"
)


def log_sources(tracked: TrackedJob, *, is_quick: bool) -> list[list[LogSource]]:
    """Return, for stderr and for stdout, a source for each attempt. A quick look never asks Slurm."""
    job, streams = tracked.job, []
    for path in dict.fromkeys((tracked.log_path("stderr"), tracked.log_path("stdout"))):
        is_anothers = job.state == "PENDING" and not job.restarts and tracked.may_share(path)
        if is_anothers or not tracked.has_written(path):
            continue
        spans = _spans_at_a_glance(tracked, path) if is_quick else own_lines(tracked, path).spans
        if spans is None:
            streams.append([LogSource(path)])
        elif spans:
            sources = [LogSource(path, span.start, span.stop) for span in spans]
            if not job.has_ended:
                sources[-1].stop = None
            streams.append(sources)
    return streams


def _spans_at_a_glance(tracked: TrackedJob, path: Path) -> list[range] | None:
    job, run = tracked.job, tracked.run
    if not tracked.may_share(path):
        return None
    status = path.stat()
    if run and status.st_size <= _QUICK_SEARCH_BYTES and marks_its_log(run):
        return marked_spans(path, job.raw_id, Path(run.script).parent.name, has_ended=job.has_ended).spans
    if job.has_ended and job.ended and status.st_mtime > job.ended + _LAST_WORDS_SECONDS:
        return []
    if run and (start := run.log_sizes.get(str(path))):
        return [range(start, status.st_size)]
    return None


def _plan_of(tracked: TrackedJob) -> Values:
    with suppress(ClusterqError):
        if tracked.run and tracked.run.plan_path.exists():
            return read_values(tracked.run.plan_path)
    return {}


def patterns_of(tracked: TrackedJob) -> list[MetricPattern]:
    with suppress(ValueError, TypeError, KeyError):
        return [MetricPattern(pattern) for pattern in _plan_of(tracked)["launch"]["metric_patterns"]]
    return []


class EventFileFinder:
    """Finds a job's event files: those made while it ran, on its nodes, where no other job can have made them."""

    def __init__(self, queue_of: Callable[[str], Sequence[Job]] = lambda user: list_jobs(user=user)) -> None:
        """`queue_of` gives a user's jobs. Whoever reads many jobs' files asks Slurm once for all of them."""
        self._queue_of = queue_of
        self._is_rivalled: dict[Path, bool] = {}

    def find(self, tracked: TrackedJob, *, is_quick: bool) -> list[Path]:
        """A quick look searches only the folders that the job names, and never asks Slurm."""
        job, run = tracked.job, tracked.run
        since = run.created if run and (job.restarts or not job.started) else job.started
        if not since or (job.state == "PENDING" and not job.restarts):
            return []
        until = job.ended if job.has_ended else None
        workdir = Path(job.workdir or (run.workdir if run else "/nonexistent"))
        nodes = {node.partition(".")[0] for node in expand_nodelist(job.nodelist)}

        def is_one_run(files: list[EventFile]) -> bool:
            return 0 < len(run_folders(files)) <= job.restarts + 1

        for folder in _named_folders(tracked, workdir):
            files = find_event_files([folder], since, until)
            files = [file for file in files if file.host in nodes] or files
            if is_one_run(files):
                return _paths(files)
        if is_quick:
            return []
        # On a cluster of one machine, the nodes' names need not be its own.
        hosts = nodes | {socket.gethostname().partition(".")[0]}
        files = [file for file in find_event_files([workdir], since, until) if file.host in hosts]
        if is_one_run(files) and not self._has_rival(tracked, files[0], nodes):
            return _paths(files)
        return []

    def _has_rival(self, tracked: TrackedJob, file: EventFile, nodes: set[str]) -> bool:
        """Tell whether another job may have made the file. Slurm is asked once for each."""
        if file.path not in self._is_rivalled:
            has_rival = False
            for other in self._queue_of(tracked.job.user):
                if other.raw_id == tracked.job.raw_id or not other.nodelist or not other.started:
                    continue
                had_ended = other.has_ended and (other.ended or 0) < file.created
                was_running = other.started <= file.created and not had_ended
                is_on_host = file.host not in nodes or file.host in expand_nodelist(other.nodelist)
                has_rival |= was_running and is_on_host and file.path.is_relative_to(other.workdir)
            self._is_rivalled[file.path] = has_rival
        return self._is_rivalled[file.path]


def _paths(files: list[EventFile]) -> list[Path]:
    folders = run_folders(files)
    return [file.path for file in files if file.run_folder in folders]


def _named_folders(tracked: TrackedJob, workdir: Path) -> list[Path]:
    """Return the folders that the job's command, script or log names, the deepest first, and its run directory."""
    plan = _plan_of(tracked)
    command = plan.get("command")
    words = [str(word).rpartition("=")[2] for word in command] if isinstance(command, list) else []
    texts = [read_head(tracked.log_path(stream), _HEAD_BYTES) for stream in ("stdout", "stderr")]
    if not command and tracked.job.command:
        texts.append(read_head(Path(tracked.job.command.split()[0]), _HEAD_BYTES))
    for text in dict.fromkeys(texts):
        words += _NAMED_FOLDER.findall(text.decode(errors="replace"))[: 3 * _MAX_NAMED_FOLDERS]
    folders = []
    for word in dict.fromkeys(words):
        with suppress(OSError, ValueError):
            folder = (workdir / word).resolve()
            if not workdir.resolve().is_relative_to(folder) and folder.is_dir():
                folders.append(folder)
    folders = sorted(folders[:_MAX_NAMED_FOLDERS], key=lambda folder: -len(folder.parts))
    return [*folders, tracked.run.folder] if tracked.run and tracked.job.id == tracked.whole_id else folders
