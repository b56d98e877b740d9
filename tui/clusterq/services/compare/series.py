"""Reading the series of many runs: a few short logs whole, and the others by a skim."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.logs.lines import parse_line
from clusterq.logs.reader import LogFile
from clusterq.runs.tracking import TrackedJob
from clusterq.services.compare.members import identity
from clusterq.slurm.jobs import Job, list_jobs
from clusterq.telemetry.goals import GoalOf, goal_of
from clusterq.telemetry.job_sources import EventFileFinder, log_sources, patterns_of
from clusterq.telemetry.line_reading import LineReader
from clusterq.telemetry.line_shapes import Forms
from clusterq.telemetry.log_sampling import LogSource
from clusterq.telemetry.metrics import Point
from clusterq.telemetry.metrics_reader import MetricsReader
from clusterq.telemetry.skim import LogSkim

# All of a comparison's logs together are parsed whole up to this size, which takes about half a second.
_WHOLE_BYTES = 1536 * 1024
# With more runs than this, even the shortest log is skimmed, and the runs of one sweep or array are taken to log alike.
_FEW_RUNS = 40
_PROBED_RUNS = 3
_WHOLE_BYTES_OF_A_CURVE = 32 * 1024
_CURVE_SAMPLES = 150
_KEPT_CURVES = 24
_RESULT_BYTES = 2048


class RunSeries(NamedTuple):
    points: Mapping[str, Sequence[Point]]
    # Whether the best value may have been missed, in a long log that cannot be searched.
    is_sampled: bool = False


class _Reader:
    """One job's series, for as long as its state stays the same."""

    def __init__(self, tracked: TrackedJob, sources: list[LogSource], skim: LogSkim | None) -> None:
        self.skim = skim
        self.parser: MetricsReader | None = None
        self._job, self.sources = tracked.job, sources
        if not tracked.job.has_ended:
            for source in sources:
                source.was_replaced()

    def still_suits(self, job: Job) -> bool:
        is_same = (job.state, job.restarts) == (self._job.state, self._job.restarts)
        if not is_same or not self.sources:
            return False
        return job.has_ended or not any(source.was_replaced() for source in self.sources)


def _final_results(sources: list[LogSource], goal_of: GoalOf) -> dict[str, list[Point]]:
    """Return the measures at the end of a log that has no curves, such as one `accuracy: 0.93`."""
    results = {}
    for source in sources:
        with LogFile(source.path) as file:
            end = file.size if source.stop is None else source.stop
            start = max(end - _RESULT_BYTES, source.start)
            lines = file.read(start, end).split(b"\n")
        # The first may be the end of a line.
        for line in lines[start > source.start :]:
            for name, value in LineReader().read(parse_line(line).plain).values.items():
                if goal_of(name):
                    results[name] = [(0, value)]
    return results


class SeriesBook:
    """It remembers how far each log has been read. One thread at a time may use it."""

    def __init__(self, goal_of: GoalOf = goal_of) -> None:
        self._forms = Forms(goal_of)
        self._readers: dict[str, _Reader] = {}
        self._curve_readers = OrderedDict[str, _Reader]()
        self._probes = defaultdict[str, list[bool]](list)
        self._queue_of = lru_cache(lambda user: list_jobs(user=user))
        self._run_count = 1

    def begin(self, run_count: int) -> None:
        self._run_count = run_count

    def for_table(self, tracked: TrackedJob) -> RunSeries:
        """Return enough points of each series to hold its last and its best."""
        is_few = self._run_count <= _FEW_RUNS
        whole_bytes = _WHOLE_BYTES // self._run_count if is_few else 0
        series = self._read(tracked, self._readers, whole_bytes, samples=0)
        if tracked.job.has_ended and not is_few:
            self._readers.pop(identity(tracked), None)
        return series

    def for_plot(self, tracked: TrackedJob) -> RunSeries:
        """Return enough points of each series to draw it."""
        key = identity(tracked)
        if key in self._readers and self._readers[key].parser:
            return self.for_table(tracked)
        series = self._read(tracked, self._curve_readers, _WHOLE_BYTES_OF_A_CURVE, _CURVE_SAMPLES)
        if key in self._curve_readers:
            self._curve_readers.move_to_end(key)
        if len(self._curve_readers) > _KEPT_CURVES:
            self._curve_readers.popitem(last=False)
        return series

    def _read(
        self, tracked: TrackedJob, readers: dict[str, _Reader], whole_bytes: int, samples: int
    ) -> RunSeries:
        job, key = tracked.job, identity(tracked)
        has_log = not tracked.run or tracked.run.workload in ("command", "body", "script")
        if not has_log or (job.state == "PENDING" and not job.restarts):
            return RunSeries({})
        with suppress(ClusterqError, OSError):
            reader = readers.get(key)
            if not reader or not reader.still_suits(job):
                reader = readers[key] = self._open(tracked, whole_bytes, samples)
            series = self._poll(reader, tracked)
            if not series.points and job.state == "COMPLETED":
                return RunSeries(_final_results(reader.sources, self._forms.goal_of))
            return series
        return RunSeries({})

    def _poll(self, reader: _Reader, tracked: TrackedJob) -> RunSeries:
        if reader.skim and (points := reader.skim.series(is_complete=tracked.job.has_ended)) is not None:
            return RunSeries(points)
        reader.skim = None
        reader.parser = reader.parser or MetricsReader(tracked, finder=EventFileFinder(self._queue_of))
        metrics = reader.parser.poll()
        return RunSeries({name: one.points for name, one in metrics.series.items()}, metrics.is_sampled)

    def _open(self, tracked: TrackedJob, whole_bytes: int, samples: int) -> _Reader:
        sources = [source for stream in log_sources(tracked, is_quick=False) for source in stream]
        is_short = whole_bytes and sum(source.path.stat().st_size for source in sources) <= whole_bytes
        if is_short or (sources and self._needs_parser(tracked)):
            return _Reader(tracked, sources, None)
        return _Reader(tracked, sources, LogSkim(sources, self._forms, samples))

    def _needs_parser(self, tracked: TrackedJob) -> bool:
        """Tell whether the job has patterns of its own or TensorBoard's files, of which a skim knows nothing."""
        run, is_few = tracked.run, self._run_count <= _FEW_RUNS
        probes = self._probes[run.group if run and run.group else tracked.job.parent_id]
        if not is_few and (any(probes) or len(probes) >= _PROBED_RUNS):
            return any(probes)
        finder = EventFileFinder(self._queue_of)
        needs = bool(patterns_of(tracked) or finder.find(tracked, is_quick=False))
        # A job that failed may never have got as far as making its files.
        if needs or tracked.job.state != "FAILED":
            probes.append(needs)
        return needs
