"""The metrics of whatever the user names: a job, a log, or TensorBoard's files."""

import os
from pathlib import Path

from clusterq.base.errors import BadInput
from clusterq.logs.reader import LogFile
from clusterq.plan.metric_patterns import MetricPattern
from clusterq.runs.names import hidden_job_notes, means_job
from clusterq.services.jobs import find_and_record, tasks_in_words
from clusterq.telemetry.event_files import find_event_files, run_folders
from clusterq.telemetry.metrics import Metrics
from clusterq.telemetry.metrics_reader import MetricsReader

# A command's output is read by programs, and holds every point of any ordinary run.
_MAX_POINTS = 100_000


def read_metrics(source: str, patterns: list[str]) -> tuple[Metrics, list[str]]:
    """Return the metrics, and sentences on what the user should know of them."""
    compiled = [_compile(pattern) for pattern in patterns]
    path, notes = Path(source), []
    hint = "If it prints some, name them with --pattern, as in 'L=(?P<loss>\\S+)'."
    is_job = means_job(source, lambda folder: bool(find_event_files([folder], since=0, until=None)))
    if not is_job and os.path.lexists(path):
        reader = MetricsReader(None, _files_at(path), compiled, max_points=_MAX_POINTS, is_complete=True)
        nothing = f"No metrics were found in {source}."
        notes += hidden_job_notes(source)
    elif not is_job:
        raise BadInput(f"There is no file or run directory at {source}.", "Check the path, or give a job id.")
    else:
        parts = find_and_record(source)
        job = parts[0].job
        reader = MetricsReader(parts[0], patterns=compiled, max_points=_MAX_POINTS)
        _require_readable(parts[0].log_path())
        nothing = (
            f"Job {job.id} is {job.state}, and no metrics of its own were found in {parts[0].log_path()}."
        )
        if parts[0].run and parts[0].run.workload == "quantize":
            hint = f"A quantization's figures are in `clusterq report {job.id}`."
        if tasks := tasks_in_words(parts):
            notes.append(f"These are the metrics of {job.id}. {tasks} Name another task to see its own.")
    metrics = reader.poll()
    if not metrics.series:
        notes.append(f"{nothing} {hint}")
    elif metrics.is_sampled:
        notes.append(
            "The log is long, so its middle was sampled. Its end and the loss's spikes are all there."
        )
    return metrics, notes


def _compile(pattern: str) -> MetricPattern:
    try:
        return MetricPattern(pattern)
    except ValueError as error:
        raise BadInput(f"The pattern {pattern} {error}.", "See docs/metrics.md.") from error


def _require_readable(path: Path) -> None:
    if os.path.realpath(path) != os.devnull:
        with LogFile(path):
            pass


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        with LogFile(path):
            return [path]
    files = find_event_files([path], since=0, until=None)
    runs = sorted(run_folders(files))
    if not runs:
        raise BadInput(f"{path} is no run directory, and holds no TensorBoard files.", "Name a log or a job.")
    if len(runs) > 1:
        raise BadInput(
            f"{path} holds the TensorBoard files of several runs.", f"Name one, such as {runs[-1]}."
        )
    return [file.path for file in files if file.run_folder == runs[0]]
