"""Reading a job's metrics as its output grows."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from clusterq.base.errors import ClusterqError
from clusterq.plan.metric_patterns import MetricPattern
from clusterq.runs.tracking import TrackedJob
from clusterq.telemetry import names
from clusterq.telemetry.curve import MAX_POINTS
from clusterq.telemetry.event_files import is_event_file
from clusterq.telemetry.job_sources import EventFileFinder, log_sources, patterns_of
from clusterq.telemetry.log_sampling import QUICK, THOROUGH, LogSource
from clusterq.telemetry.metrics import Metrics, Point, Progress, Series
from clusterq.telemetry.steps import Pace
from clusterq.telemetry.tensorboard import Scalars
from clusterq.telemetry.training_log import TrainingLog

# Event files are looked for less and less often.
_SEARCH_SECONDS = (5.0, 120.0)


class MetricsReader:
    """The metrics of a job, or of some files. Any thread may poll it."""

    def __init__(
        self,
        tracked: TrackedJob | None,
        files: Sequence[Path] = (),
        patterns: Sequence[MetricPattern] = (),
        *,
        is_quick: bool = False,
        is_complete: bool = False,
        max_points: int = MAX_POINTS,
        finder: EventFileFinder | None = None,
    ) -> None:
        """With `is_complete`, the files are read once, so a last line counts without its newline too."""
        self._is_complete, self._max_points = is_complete, max_points
        # The caller may replace it with a newer record of the same job.
        self.tracked = tracked
        self._files, self._patterns, self._is_quick = files, patterns, is_quick
        self._lock = threading.Lock()
        self._finder = finder or EventFileFinder()
        self._event_files = [path for path in files if is_event_file(path)]
        self._next_search, self._search_interval = 0.0, _SEARCH_SECONDS[0]
        self._scalars = Scalars(max_points)
        self._streams: list[list[LogSource]] = []
        self._log = TrainingLog(())
        self._observed = Pace()
        self._opened_for: object = None
        self._state: object = None
        self._metrics = Metrics()

    @classmethod
    def of_job(cls, tracked: TrackedJob, patterns: Sequence[MetricPattern] = ()) -> Self:
        return cls(tracked, patterns=patterns)

    @classmethod
    def of_files(cls, files: Sequence[Path], patterns: Sequence[MetricPattern] = ()) -> Self:
        """Read logs or event files that belong to one run."""
        return cls(None, files, patterns)

    def poll(self) -> Metrics:
        """Read what is new. While nothing is, the same object is returned."""
        with self._lock:
            tracked = self.tracked
            with suppress(ClusterqError, OSError):
                self._open_logs(tracked)
            with suppress(ClusterqError, OSError):
                self._search_event_files(tracked)
            paths = [stream[0].path for stream in self._streams] + self._event_files
            marks = [mark for path in paths if (mark := _mark_of(path))]
            written = max((changed for _, changed in marks), default=None)
            is_complete = tracked.job.has_ended if tracked else self._is_complete
            state = (marks, is_complete, self._log)
            if state != self._state:
                self._state = state
                self._read_logs(is_complete)
                for path in self._event_files:
                    self._scalars.read(path, is_quick=self._is_quick)
                self._metrics = self._summary(tracked, written)
            return self._metrics

    def _open_logs(self, tracked: TrackedJob | None) -> None:
        """Start afresh if there are other logs than before, or one was emptied or replaced."""
        purpose: object = self._files
        if tracked:
            paths = {tracked.log_path("stdout"), tracked.log_path("stderr")}
            # In a log that other jobs write to as well, a job's own lines end with it.
            is_closed = tracked.job.has_ended and any(map(tracked.may_share, paths))
            purpose = (
                {path for path in paths if tracked.has_written(path)},
                is_closed,
                tracked.job.state == "PENDING",
            )
        replaced = [source.was_replaced() for stream in self._streams for source in stream]
        if purpose == self._opened_for and self._streams and not any(replaced):
            return
        patterns = list(self._patterns)
        if tracked:
            streams = log_sources(tracked, is_quick=self._is_quick)
            patterns += patterns_of(tracked) if streams else []
        else:
            streams = [[LogSource(path)] for path in self._files if not is_event_file(path)]
        if streams or self._streams:
            self._streams, self._observed = streams, Pace()
            self._log = TrainingLog(patterns, self._max_points)
        self._opened_for = purpose
        for stream in streams:
            for source in stream:
                source.was_replaced()

    def _search_event_files(self, tracked: TrackedJob | None) -> None:
        if not tracked or self._is_quick or time.monotonic() < self._next_search:
            return
        self._next_search = (
            float("inf") if tracked.job.has_ended else time.monotonic() + self._search_interval
        )
        self._search_interval = min(2 * self._search_interval, _SEARCH_SECONDS[1])
        # Files that were found stay the job's, even if another job's turn up beside them.
        found = self._finder.find(tracked, is_quick=False)
        self._event_files = list(dict.fromkeys(self._event_files + found))

    def _read_logs(self, is_complete: bool) -> None:
        """Read stdout and stderr in step, since a line of one may take its step from a bar in the other."""
        effort = QUICK if self._is_quick else THOROUGH

        def read(stream: list[LogSource]) -> Iterator[float]:
            for source in stream:
                yield from source.read_into(
                    self._log, effort, is_complete=is_complete or source.stop is not None
                )

        shares = {read(stream): 0.0 for stream in self._streams}
        while shares:
            behind = min(shares, key=shares.__getitem__)
            share = next(behind, None)
            if share is None:
                del shares[behind]
            else:
                shares[behind] = share
        if self._is_quick and self.tracked and self._log.step is None:
            with suppress(ClusterqError, OSError):
                self._event_files = self._finder.find(self.tracked, is_quick=True)

    def _summary(self, tracked: TrackedJob | None, written: float | None) -> Metrics:
        points = self._log.series()
        for name, curve in self._scalars.curves.items():
            if len(curve.points) >= len(points.get(name, ())):
                points[name] = list(curve.points)
        series, roles = _in_order(points)
        progress = self._progress(tracked, written)
        activity = self._log.activity
        if activity in ("starting", "loading") and self._log.step is None and progress:
            activity = "training"
        is_sampled = any(source.is_sampled for stream in self._streams for source in stream)
        return Metrics(series, *roles, progress, activity, written, is_sampled)

    def _progress(self, tracked: TrackedJob | None, written: float | None) -> Progress | None:
        """Fill in the pace where the log has no clock: from how it grows, or else from the job's start."""
        progress = self._log.progress()
        if self._scalars.step is not None and (not progress or progress.unit == "line"):
            total = self._log.planned_steps
            total = total if total and total >= self._scalars.step else None
            progress = Progress(self._scalars.step, total, self._scalars.pace.seconds_per_step())
        if not progress:
            return None
        pace, is_rough = progress.seconds_per_step, False
        if written:
            self._observed.note(progress.step, written)
        pace = pace or self._observed.seconds_per_step()
        if not pace and tracked and tracked.job.started and written and not tracked.job.restarts:
            steps = self._log.steps_done + progress.steps_per_line
            if self._log.steps_done and written > tracked.job.started:
                pace, is_rough = (written - tracked.job.started) / steps, True
        left = progress.eta_seconds
        if left is None and pace and progress.total:
            left = (progress.total - progress.step) * pace
        return progress._replace(seconds_per_step=pace, eta_seconds=left, is_rough=is_rough)


def glance(tracked: TrackedJob) -> Metrics:
    """Return the metrics from both ends of the log and a few samples. It is quick, and never asks Slurm."""
    return MetricsReader(tracked, is_quick=True).poll()


def _mark_of(path: Path) -> tuple[int, float] | None:
    """Return a file's size and time. It is opened, since NFS otherwise answers from its cache."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb"):
                status = path.stat()
            return status.st_size, status.st_mtime
    return None


def _in_order(
    points: dict[str, list[Point]],
) -> tuple[dict[str, Series], tuple[Series | None, Series | None, Series | None]]:
    """Return the series in the order in which they are shown, and the loss, learning rate and throughput."""
    series = {name: Series(name, points[name], names.is_evaluation(name)) for name in points if points[name]}
    lengths = {name: len(one.points) for name, one in series.items() if not one.is_evaluation}
    # Some trainers print no loss but that of their evaluations, or only a perplexity or its like.
    repeated = {name: len(one.points) for name, one in series.items() if len(one.points) > 1}
    chosen = (
        names.choose_loss(lengths) or names.choose_loss(repeated) or names.choose_like_a_loss(lengths),
        names.choose_learning_rate(lengths),
        names.choose_throughput(lengths),
    )
    order = [*filter(None, chosen), *lengths, *series]
    loss, learning_rate, throughput = (series[name] if name else None for name in chosen)
    return {name: series[name] for name in order}, (loss, learning_rate, throughput)
