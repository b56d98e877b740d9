"""Following a job to its end, with few calls to the controller."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

from clusterq.base.errors import SlurmUnreachable
from clusterq.logs.follow import LogFollower
from clusterq.logs.lines import LogLine
from clusterq.runs.events import EventReader, RankStatus
from clusterq.runs.lookup import refresh
from clusterq.runs.tracking import TrackedJob, from_files

_FILE_POLL_SECONDS = 0.2
# An array's hundreds of logs must not keep the file server busy.
_SECONDS_FOR_EACH_LOG = 0.02
_SLURM_POLL_SECONDS = (1.0, 15.0)


Stream = Literal["stdout", "stderr"]


@dataclass(frozen=True)
class Update:
    # The job, or an array's tasks with the one that speaks for it first.
    parts: list[TrackedJob]
    log: Path | None
    lines: list[LogLine]
    unfinished: LogLine | None
    ranks: list[RankStatus]
    slurm_error: str | None

    @property
    def tracked(self) -> TrackedJob:
        return self.parts[0]


def read_log(path: Path) -> Iterator[list[LogLine]]:
    follower = LogFollower(path)
    while not follower.at_end:
        yield follower.read()
    yield follower.take_rest()


def watch(parts: list[TrackedJob], streams: Sequence[Stream], job_id: str) -> Iterator[Update]:
    """The last update has the ended job. An outage of the controller is waited out."""
    events = EventReader(parts[0].run.folder) if parts[0].run else None
    poller, logs = _StatePoller(parts, job_id), _Logs(streams)
    while True:
        # Read after the state, so that nothing written before the end is missed.
        parts, ranks = poller.current(), events.poll() if events else []
        for path, lines in logs.read(parts):
            yield Update(parts, path, lines, None, ranks, poller.error)
            if parts[0].job.state == "PENDING":
                poller.hurry()
        yield Update(parts, None, [], logs.unfinished_line(), ranks, poller.error)
        if parts[0].job.has_ended and not logs.open:
            return
        if all(follower.at_end for follower in logs.open.values()):
            time.sleep(max(_FILE_POLL_SECONDS, len(logs.open) * _SECONDS_FOR_EACH_LOG))


class _Logs:
    """Those of a job or of its tasks. One whose task has ended is read to its end, and then left alone."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.open: dict[Path, LogFollower] = {}
        self._closed: dict[Path, LogFollower] = {}
        self._streams = streams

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
            if path not in self.open and part.has_written(path) and not is_anothers:
                self.open[path] = self._closed.pop(path, LogFollower(path))
        for path, follower in list(self.open.items()):
            lines = follower.read()
            if follower.at_end and path not in in_use:
                lines += follower.take_rest()
                self._closed[path] = self.open.pop(path)
            if lines:
                yield path, lines

    def unfinished_line(self) -> LogLine | None:
        return next(filter(None, (follower.unfinished_line() for follower in self.open.values())), None)


class _StatePoller:
    """Asks less and less often while nothing changes. The script's exit file says when to ask again at once."""

    def __init__(self, parts: list[TrackedJob], job_id: str) -> None:
        self.error: str | None = None
        self._parts, self._job_id = parts, job_id
        self._interval, self._asked = _SLURM_POLL_SECONDS[0], time.monotonic()
        self._had_exited = False

    def hurry(self) -> None:
        self._interval = _SLURM_POLL_SECONDS[0]

    def current(self) -> list[TrackedJob]:
        tracked = self._parts[0]
        has_exited = bool(tracked.run and (tracked.run.folder / "exit.json").exists())
        if has_exited and not self._had_exited:
            self._interval = _FILE_POLL_SECONDS
        self._had_exited = has_exited
        if tracked.job.has_ended or time.monotonic() - self._asked < self._interval:
            return self._parts
        try:
            self._parts, self.error = refresh(tracked, self._job_id), None
        except SlurmUnreachable as error:
            self.error = error.cause
            if tracked.run and has_exited:
                self._parts = from_files(tracked.run)
        self._asked, self._interval = time.monotonic(), min(self._interval * 1.5, _SLURM_POLL_SECONDS[1])
        if self._parts[0].job.state != tracked.job.state:
            self.hurry()
        return self._parts
