"""What the payload's ranks last said about themselves."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.logs.follow import LogFollower
from clusterq_ptq.spec.events import HEARTBEAT_SECONDS, Event, EventKind
from clusterq_ptq.spec.run_files import rank_events

# Three missed heartbeats, and the minute for which NFS may hide a write.
QUIET_SECONDS = 3 * HEARTBEAT_SECONDS + 60


@dataclass
class RankStatus:
    rank: int
    world_size: int = 1
    host: str = ""
    last_heard: float = 0
    last_progress: float = 0
    phase: str | None = None
    # These are the phases that it has begun, in order. A search goes through some of them several times.
    phases: list[str] = field(default_factory=list)
    phase_started: float = 0
    first_step: int = 0  # Above zero after a resume.
    done: int = 0
    total: int = 0
    memory_bytes: int = 0
    layer_placement: str | None = None
    activation_placement: str | None = None
    finished: bool = False
    error: str | None = None
    error_code: str | None = None
    error_origin: str | None = None

    @property
    def seconds_left(self) -> float | None:
        """Return the time that this phase still takes, at the pace so far."""
        steps = self.done - self.first_step
        if steps <= 0:
            return None
        seconds_per_step = (self.last_progress - self.phase_started) / steps
        return seconds_per_step * (self.total - self.done)

    def is_quiet(self, now: float) -> bool:
        return not self.finished and now - self.last_heard > QUIET_SECONDS


class EventReader:
    """Each poll reads only what was appended since the last."""

    def __init__(self, run_folder: Path, only_rank: int | None = None) -> None:
        self._folder = run_folder
        self._pattern = rank_events("*" if only_rank is None else only_rank)
        self._followers: dict[Path, LogFollower] = {}
        self._ranks: dict[int, RankStatus] = {}

    def poll(self) -> list[RankStatus]:
        """Return the ranks of the latest attempt, in order."""
        for path in self._folder.glob(self._pattern):
            follower = self._followers.setdefault(path, LogFollower(path))
            # One rank's unreadable file must not hide the others, nor all that is shown beside them.
            with suppress(ClusterqError):
                while lines := follower.read():
                    for line in lines:
                        if event := Event.from_line(line.text):
                            self._take(event)
        return [status for _, status in sorted(self._ranks.items())]

    def _take(self, event: Event) -> None:
        # A requeued job appends to the same file, so a start discards the earlier attempt.
        if event.event == EventKind.START or event.rank not in self._ranks:
            self._ranks[event.rank] = RankStatus(event.rank, event.world_size, event.host)
        status = self._ranks[event.rank]
        status.last_heard = event.time
        status.memory_bytes = event.memory_bytes or status.memory_bytes
        status.layer_placement = event.layer_placement
        status.activation_placement = event.activation_placement
        match event.event:
            case EventKind.PROGRESS:
                _take_progress(status, event)
            case EventKind.DONE:
                status.finished = True
            case EventKind.ERROR:
                status.error = event.message
                status.error_code = event.code
                status.error_origin = event.origin


def _take_progress(status: RankStatus, event: Event) -> None:
    # A resumed job jumps over its saved layers, which must not count towards its pace.
    has_jumped = status.done == 0 and event.done > 1
    is_new_phase = event.phase != status.phase or event.done < status.done
    if is_new_phase and event.phase:
        status.phases.append(event.phase)
    if is_new_phase or has_jumped:
        status.phase_started = event.time
        status.first_step = event.done
    status.phase = event.phase
    status.done = event.done
    status.total = event.total
    status.last_progress = event.time
