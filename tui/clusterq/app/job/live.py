"""What a job's files say of it, read again and again off the app's thread. Slurm is asked only
for a sample, and once a minute for a waiting job's place.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from clusterq.app.background import in_thread
from clusterq.app.job.tabs import is_quantization
from clusterq.base.errors import ClusterqError
from clusterq.runs.events import EventReader, RankStatus
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.cluster import Cluster
from clusterq.slurm.jobs import Job
from clusterq.telemetry.alerts import Alert, alerts_of
from clusterq.telemetry.metrics import Metrics
from clusterq.telemetry.metrics_reader import MetricsReader, glance
from clusterq.telemetry.resources import History, Resources
from clusterq.telemetry.resources_reader import ResourcesReader

if TYPE_CHECKING:
    from clusterq.explain.diagnosis import Diagnosis
    from clusterq.services.queue_place import QueueReport
    from clusterq.telemetry.efficiency import Efficiency
    from clusterq.workloads.remedy import Remedy

_POLL_SECONDS = 1.5
# Each node has a file to read, so a large job is read less often.
_POLL_SECONDS_PER_NODE = 0.02
# A shared file system may show an ended job's last writes only after a while.
_ENDED_POLL_SECONDS = 10
_LOG_HEAD_BYTES = 16 * 1024
_MANY_LINES = 1000

Changes = dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """All that is known at one moment. It is never changed, so any thread may draw it."""

    metrics: Metrics = field(default_factory=Metrics)
    # Until the whole log has been read, `metrics` comes from samples of it.
    is_whole: bool = False
    resources: Resources = field(default_factory=Resources)
    history: History = field(default_factory=History)
    alerts: list[Alert] = field(default_factory=list)
    ranks: list[RankStatus] = field(default_factory=list)
    # None before the first read. Those of a long log are not counted.
    log_lines: int | None = None
    # Why the job waits or failed.
    diagnosis: "Diagnosis | None" = None
    queue: "QueueReport | None" = None
    efficiency: "Efficiency | None" = None
    # What to ask for next time.
    advice: "Remedy | None" = None
    # What was sampled on demand, of a job without an agent.
    sampled: Resources = field(default_factory=Resources)
    is_sampling: bool = False


def _state_of(tracked: TrackedJob) -> tuple[object, ...]:
    return tracked.job.state, tracked.job.reason, tracked.job.restarts


class LiveJob:
    """The quick reads and the slow ones each have a loop, so a long log never holds up the rest."""

    def __init__(
        self,
        tracked: TrackedJob,
        cluster: Callable[[], Cluster | None],
        place_in_queue: "Callable[[Job], QueueReport | None]",
        is_watched: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self.tracked, self.reading = tracked, Reading()
        # Nothing is read while no tab in front would show it.
        self._is_watched = is_watched
        self.resources_reader = ResourcesReader.of_job(tracked)
        self._metrics_reader = MetricsReader.of_job(tracked)
        self._events = EventReader(tracked.run.folder) if tracked.run and is_quantization(tracked) else None
        self._cluster, self._on_change = cluster, on_change
        self._place_in_queue = place_in_queue
        self._judged_state: tuple[object, ...] = ()
        self._is_behind = False
        self._wakers: list[asyncio.Event] = []

    def follow(self, tracked: TrackedJob) -> None:
        """Take the same job in a newer state. What was said of the old state is dropped at once."""
        has_changed = _state_of(tracked) != _state_of(self.tracked)
        self.tracked = self._metrics_reader.tracked = tracked
        if has_changed:
            self.reading = replace(
                self.reading, diagnosis=None, efficiency=None, advice=None, alerts=[], sampled=Resources()
            )
            self._judged_state = ()
            self.hurry()

    def hurry(self) -> None:
        for waker in self._wakers:
            waker.set()

    def resume(self) -> None:
        """Read now, if a read was passed over while nobody looked."""
        if self._is_behind:
            self._is_behind = False
            self.hurry()

    async def run(self) -> None:
        await self._take(self._read_latest)
        await asyncio.gather(
            self._repeat(self._read_metrics, self._read_latest),
            self._repeat(self._read_history),
            self._repeat(self._judge, self._read_place),
        )

    async def _repeat(self, *reads: Callable[[], Changes]) -> None:
        waker = asyncio.Event()
        self._wakers.append(waker)
        while True:
            waker.clear()
            if self._is_watched():
                for read in reads:
                    await self._take(read)
            else:
                self._is_behind = True
            job = self.tracked.job
            seconds = _POLL_SECONDS + _POLL_SECONDS_PER_NODE * job.nodes
            with suppress(TimeoutError):
                await asyncio.wait_for(waker.wait(), _ENDED_POLL_SECONDS if job.has_ended else seconds)

    async def _take(self, read: Callable[[], Changes]) -> None:
        """Keep what a read found, unless the job's state changed meanwhile. One that fails is tried again later."""
        state = _state_of(self.tracked)
        with suppress(ClusterqError):
            changes = await in_thread(read)
            if changes and state == _state_of(self.tracked):
                self._change(changes)

    def _change(self, changes: Changes) -> None:
        self.reading = replace(self.reading, **changes)
        self._on_change()

    def _read_latest(self) -> Changes:
        tracked, reading = self.tracked, self.reading
        job = tracked.job
        changes: Changes = {"log_lines": _count_lines(tracked)}
        metrics = reading.metrics
        if reading.log_lines is None:
            metrics = changes["metrics"] = glance(tracked)
        resources = Resources()
        if job.has_ended:
            resources = self.resources_reader.latest()
        elif job.state != "PENDING":
            resources = self.resources_reader.current(job.restarts)
        if self._events:
            changes["ranks"] = [replace(rank) for rank in self._events.poll()]
        return changes | {"resources": resources, "alerts": alerts_of(tracked, metrics, resources)}

    def _read_metrics(self) -> Changes:
        metrics = self._metrics_reader.poll()
        is_known = metrics is self.reading.metrics and self.reading.is_whole
        return {} if is_known else {"metrics": metrics, "is_whole": True}

    def _read_history(self) -> Changes:
        history = self.resources_reader.history()
        return {} if history is self.reading.history else {"history": history}

    def _read_place(self) -> Changes:
        job = self.tracked.job
        report = self._place_in_queue(job) if job.state == "PENDING" else None
        return {} if report is self.reading.queue else {"queue": report}

    def _judge(self) -> Changes:
        """Explain a wait or an end, once for each state, from the nodes as the app last saw them."""
        tracked = self.tracked
        job = tracked.job
        if job.state == "PENDING":
            from clusterq.explain.pending import explain_pending

            # This reads no file, and Slurm's estimate of the start moves while the reason stays.
            return {"diagnosis": explain_pending(job, self._cluster(), None)}
        if not job.has_ended or self._judged_state == _state_of(tracked):
            return {}
        from clusterq.explain.job import explain_ended
        from clusterq.services.advice import advice_for
        from clusterq.telemetry.efficiency import efficiency_of

        self._judged_state = _state_of(tracked)
        efficiency = efficiency_of(tracked)
        changes: Changes = {"efficiency": efficiency}
        if efficiency:
            changes["advice"] = advice_for(tracked, efficiency)
        if job.state not in ("COMPLETED", "CANCELLED"):
            changes["diagnosis"] = explain_ended(tracked, self._cluster)
        return changes

    @property
    def can_be_sampled(self) -> bool:
        return self.tracked.job.state == "RUNNING" and not self.reading.resources

    async def sample(self) -> None:
        """Sample the job once, through a step beside its own."""
        from clusterq.services.resources import sample_on_demand

        if self.reading.is_sampling:
            return
        tracked = self.tracked
        self._change({"is_sampling": True})
        try:
            self._change({"sampled": await in_thread(lambda: sample_on_demand(tracked))})
        finally:
            self._change({"is_sampling": False})


def _count_lines(tracked: TrackedJob) -> int:
    path = tracked.log_path()
    if not os.path.isfile(path):
        return 0
    try:
        with path.open("rb") as file:
            head = file.read(_LOG_HEAD_BYTES)
    except OSError:
        return 0
    if len(head) == _LOG_HEAD_BYTES:
        return _MANY_LINES
    return head.rstrip(b"\n").count(b"\n") + bool(head)
