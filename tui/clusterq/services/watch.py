"""Following a job to its end, with few calls to the controller."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import SlurmUnreachable
from clusterq.logs.follow import LogFollower
from clusterq.logs.lines import LogLine
from clusterq.logs.reader import LogFile
from clusterq.logs.tail import spans_of_tail
from clusterq.runs.events import EventReader, RankStatus
from clusterq.runs.lookup import refresh
from clusterq.runs.own_lines import marks_its_log, own_lines
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import Stream, TrackedJob, from_files

_FILE_POLL_SECONDS = 0.2
# An array's hundreds of logs must not keep the file server busy.
_SECONDS_FOR_EACH_LOG = 0.02
_SECONDS_FOR_EACH_TASK = 0.002
_SLURM_POLL_SECONDS = (1.0, 15.0)


@dataclass(frozen=True)
class Update:
    # The job, or an array's tasks with the one that speaks for it first.
    parts: list[TrackedJob]
    log: Path | None
    lines: list[LogLine]
    unfinished: list[LogLine]
    ranks: list[RankStatus]
    slurm_error: str | None

    @property
    def tracked(self) -> TrackedJob:
        return self.parts[0]


def read_log(path: Path, spans: list[range] | None, *, whole_lines: bool) -> Iterator[list[LogLine]]:
    """Read those ranges of bytes or, with None, the whole file."""
    bounds = [(0, None)] if spans is None else [(span.start, span.stop) for span in spans]
    for start, stop in bounds:
        follower = LogFollower(path, start, stop, whole_lines=whole_lines)
        while not follower.at_end:
            yield follower.read(is_complete=True)


class Tail(NamedTuple):
    """The last lines of one rank, or of all."""

    lines: int
    rank: int | None


def read_tail(
    path: Path, spans: list[range] | None, tail: Tail, *, whole_lines: bool
) -> Iterator[list[LogLine]]:
    """Read the last lines in those ranges of bytes or, with None, in the whole file."""
    if not tail.lines or os.path.realpath(path) == os.devnull:
        return
    spans = spans_of_tail(path, [range(sys.maxsize)] if spans is None else spans, tail.lines, tail.rank)

    def batches() -> Iterator[list[LogLine]]:
        for lines in read_log(path, spans, whole_lines=whole_lines):
            yield [line for line in lines if tail.rank in (None, line.rank)]

    # They are read twice, first to count them, so that any number of lines takes little memory.
    surplus = -tail.lines
    for lines in batches():
        surplus += sum(not line.goes_on for line in lines)
    for lines in batches():
        first = 0
        while surplus > 0 and first < len(lines):
            surplus -= not lines[first].goes_on
            first += 1
        if lines[first:]:
            yield lines[first:]


def watch(
    parts: list[TrackedJob],
    streams: Sequence[Stream],
    job_id: str,
    *,
    whole_lines: bool = False,
    tail: Tail | None = None,
) -> Iterator[Update]:
    """Yield updates until the job has ended, and record its outcome. An outage of the controller is waited out.

    With a `tail`, only that much is given of what each log holds already.
    """
    events = EventReader(parts[0].run.folder) if parts[0].run else None
    poller, logs = _StatePoller(parts, job_id), _Logs(streams, whole_lines, tail)
    while True:
        # Read after the state, so that nothing written before the end is missed.
        parts = poller.current()
        ranks = events.poll() if events else []
        for path, lines in logs.read(parts):
            yield Update(parts, path, lines, [], ranks, poller.error)
            if parts[0].job.state == "PENDING":
                poller.hurry()
        yield Update(parts, None, [], logs.unfinished_lines(), ranks, poller.error)
        if parts[0].job.has_ended and not logs.open:
            return
        if all(follower.at_end for follower in logs.open.values()):
            pause = len(logs.open) * _SECONDS_FOR_EACH_LOG + len(parts) * _SECONDS_FOR_EACH_TASK
            time.sleep(max(_FILE_POLL_SECONDS, pause))


class _Logs:
    """The logs of a job or of its tasks. One whose task has ended is read to its end, and then left alone."""

    def __init__(self, streams: Sequence[Stream], whole_lines: bool, tail: Tail | None) -> None:
        self.open: dict[Path, LogFollower] = {}
        self._closed: dict[Path, LogFollower] = {}
        self._streams, self._whole_lines = streams, whole_lines
        self._tail = tail

    def read(self, parts: list[TrackedJob]) -> Iterator[tuple[Path, list[LogLine]]]:
        in_use = set()
        for part, stream in product(parts, self._streams):
            # A pattern with the node's name has its meaning only once the job runs.
            path = part.log_path(stream)
            if not part.job.has_ended:
                in_use.add(path)
            elif path in self._closed:
                continue
            # While it waits, a log of a fixed name can only be growing from another job.
            is_anothers = part.job.state == "PENDING" and part.may_share(path)
            if path in self.open or is_anothers or not part.has_written(path):
                continue
            if follower := self._closed.pop(path, None) or self._follower(path, part, parts):
                self.open[path] = follower
                if self._tail:
                    yield from self._skip_to_tail(path, self._tail, part)
        # A log that appears later is all new.
        self._tail = None
        if parts[0].job.has_ended and not parts[1:]:
            self._leave_out_later_jobs(parts[0])
        for path, follower in list(self.open.items()):
            lines = follower.read(is_complete=path not in in_use)
            if follower.at_end and path not in in_use:
                self._closed[path] = self.open.pop(path)
            if lines:
                yield path, lines

    def _skip_to_tail(self, path: Path, tail: Tail, part: TrackedJob) -> Iterator[tuple[Path, list[LogLine]]]:
        """Give the last lines that the log holds, and let its follower go on from there."""
        follower = self.open[path]
        if os.path.realpath(path) == os.devnull:
            return
        with LogFile(path) as file:
            # A line that is still being written is left to the follower.
            end = file.size if part.job.has_ended else file.line_start(file.size)
        own = own_lines(part, path)
        if part.job.has_ended and own.spans is not None and not own.is_guess:
            end = own.spans[-1].stop if own.spans else 0
        for lines in read_tail(path, [range(follower.offset, end)], tail, whole_lines=self._whole_lines):
            yield path, lines
        self.open[path] = LogFollower(path, max(end, follower.offset), whole_lines=self._whole_lines)

    def _follower(self, path: Path, part: TrackedJob, parts: list[TrackedJob]) -> LogFollower | None:
        """Start at the job's own lines. Return None while its script has yet to say where they begin."""
        if not part.may_share(path):
            return LogFollower(path, whole_lines=self._whole_lines)
        spans = own_lines(part, path).spans
        if not spans and not part.job.has_ended and part.run and marks_its_log(part.run):
            return None
        # An array's other tasks may have written before this one.
        start = spans[0].start if spans and not parts[1:] else 0
        return LogFollower(path, start, whole_lines=self._whole_lines)

    def _leave_out_later_jobs(self, ended: TrackedJob) -> None:
        for path, follower in self.open.items():
            if follower.stop is None:
                own = own_lines(ended, path)
                if own.spans is not None and not own.is_guess:
                    follower.stop = own.spans[-1].stop if own.spans else 0
                else:
                    follower.stop = sys.maxsize

    def unfinished_lines(self) -> list[LogLine]:
        return [line for follower in self.open.values() for line in follower.unfinished_lines()]


class _StatePoller:
    """The job's state, asked for less and less often while nothing changes, and at once when the script exits."""

    def __init__(self, parts: list[TrackedJob], job_id: str) -> None:
        self.error: str | None = None
        self._parts, self._job_id = parts, job_id
        self._interval, self._asked = _SLURM_POLL_SECONDS[0], time.monotonic()
        self._had_exited = False

    def hurry(self) -> None:
        self._interval = _SLURM_POLL_SECONDS[0]

    def current(self) -> list[TrackedJob]:
        tracked = self._parts[0]
        has_exited = bool(tracked.run and tracked.run.has_exited())
        if has_exited and not self._had_exited:
            self._interval = _FILE_POLL_SECONDS
        self._had_exited = has_exited
        if tracked.job.has_ended or time.monotonic() - self._asked < self._interval:
            return self._parts
        try:
            self._parts, self.error = refresh(tracked, self._job_id), None
            record_outcomes(self._parts)
        except SlurmUnreachable as error:
            self.error = error.cause
            is_one_of_a_sweep = tracked.run and tracked.run.group and self._parts[1:]
            if tracked.run and has_exited and not is_one_of_a_sweep:
                self._parts = from_files(tracked.run)
        self._asked, self._interval = time.monotonic(), min(self._interval * 1.5, _SLURM_POLL_SECONDS[1])
        if self._parts[0].job.state != tracked.job.state:
            self.hurry()
        return self._parts
