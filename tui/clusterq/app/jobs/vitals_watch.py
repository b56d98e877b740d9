"""Reading jobs' files in the background: those in sight for the list, and others for their alerts."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from textual.app import App
from textual.signal import Signal

from clusterq.app import wording
from clusterq.app.background import in_thread
from clusterq.app.jobs.feed import QueueSnapshot
from clusterq.app.jobs.rows import JobRow
from clusterq.app.jobs.vitals_book import JobKey, VitalsBook, job_key
from clusterq.app.sources import Sources
from clusterq.base.errors import ClusterqError
from clusterq.base.units import counted
from clusterq.runs.tracking import TrackedJob
from clusterq.services.vitals import Vitals, has_vitals

if TYPE_CHECKING:
    from clusterq.telemetry.alerts import Alert

_IN_SIGHT_SECONDS, _OUT_OF_SIGHT_SECONDS = 5, 20
# Reading again takes at most this share of a core. With many jobs, each is read less often.
_CPU_SHARE = 0.05
_TICK_SECONDS = 1
_REMEMBERED_ENDED_JOBS = 300
_NOTICES_A_MINUTE = 4


class VitalsWatch:
    """One job is read at a time, on a thread. Only the user's own are read, and one that has ended only once."""

    def __init__(self, app: App[None], sources: Sources) -> None:
        self.book = VitalsBook()
        self.changed: Signal[None] = Signal(app, "vitals")
        self.in_sight: Callable[[], list[JobRow]] = list
        self._app, self._sources = app, sources
        self._running: dict[JobKey, TrackedJob] = {}
        self._read_at: dict[JobKey, float] = {}
        self._ever_read_ended: set[JobKey] = set()
        self._cost = 0.0  # Of a read, in CPU seconds, as a moving mean.
        self._announced: set[tuple[JobKey, object]] = set()
        self._notice_times: list[float] = []
        self._unannounced = 0
        self._counted_at = -math.inf
        self._wake = asyncio.Event()

    def take_queue(self, queue: QueueSnapshot) -> None:
        self._running = {}
        for row in queue.rows:
            # An array's most active task speaks for it.
            if not row.tracked.job.has_ended and row.tracked.job.state != "PENDING":
                self._running |= {job_key(each): each for each in row.jobs if self._runs(each)}
        ended = [key for key in self._read_at if key[2]]
        stale = [key for key in self._read_at if not key[2] and key not in self._running]
        for key in stale + ended[:-_REMEMBERED_ENDED_JOBS]:
            del self._read_at[key]
            self.book.forget(key)
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    def _is_readable(self, tracked: TrackedJob) -> bool:
        return has_vitals(tracked, self._sources.job_feed.user)

    def _runs(self, tracked: TrackedJob) -> bool:
        return not tracked.job.has_ended and self._is_readable(tracked)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            rows = self.in_sight()
            in_sight = list(filter(self._is_readable, map(self.book.shown_for, rows)))
            if tracked := self._most_overdue(in_sight, _IN_SIGHT_SECONDS):
                await self._read(tracked)
            elif tracked := self._next_out_of_sight(rows):
                await self._read(tracked)
                await self._rest(self._cost / _CPU_SHARE)
            else:
                self._announce_the_rest()
                await self._rest(_TICK_SECONDS)

    def _next_out_of_sight(self, rows: list[JobRow]) -> TrackedJob | None:
        """Return a running job that is due, or else an ended task of a folded row, which may have diverged."""
        if tracked := self._most_overdue(list(self._running.values()), _OUT_OF_SIGHT_SECONDS):
            return tracked
        for row in rows:
            for task in row.tasks:
                is_new = task.tracked.job.has_ended and job_key(task.tracked) not in self._ever_read_ended
                if is_new and self._is_readable(task.tracked):
                    return task.tracked
        return None

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake.wait(), seconds)

    def _most_overdue(self, jobs: list[TrackedJob], seconds: float) -> TrackedJob | None:
        found, oldest = None, time.monotonic() - max(seconds, len(jobs) * self._cost / _CPU_SHARE)
        for tracked in jobs:
            read_at = self._read_at.get(job_key(tracked), -math.inf)
            if read_at < oldest:
                found, oldest = tracked, read_at
        return found

    async def _read(self, tracked: TrackedJob) -> None:
        def timed() -> tuple[Vitals, float]:
            began = time.thread_time()
            return self._sources.vitals(tracked), time.thread_time() - began

        key = job_key(tracked)
        try:
            vitals, cost = await in_thread(timed)
        except ClusterqError:
            # The job's own screen names what is wrong with its files.
            vitals, cost = Vitals(), 0
        self._cost += (cost - self._cost) / 4
        self._read_at[key] = math.inf if tracked.job.has_ended else time.monotonic()
        if tracked.job.has_ended:
            self._ever_read_ended.add(key)
        if vitals != self.book.of(tracked):
            self.book.keep(key, vitals)
            self.changed.publish(None)
        new = [alert for alert in vitals.alerts if (key, alert.key) not in self._announced]
        if new and not tracked.job.has_ended:
            self._announced.update((key, alert.key) for alert in new)
            self._app.run_worker(self._pass_on(tracked, new))
            for alert in new:
                self._announce(tracked, alert)

    async def _pass_on(self, tracked: TrackedJob, alerts: "list[Alert]") -> None:
        try:
            problems = await in_thread(partial(self._sources.pass_on, tracked, alerts))
        except ClusterqError as error:
            problems = [str(error)]
        for problem in problems:
            self._app.notify(problem, severity="warning", timeout=10)

    def _announce(self, tracked: TrackedJob, alert: "Alert") -> None:
        """A fault that strikes a whole sweep must not bury the screen, so the later ones are only counted."""
        now = time.monotonic()
        self._notice_times = [shown for shown in self._notice_times if shown > now - 60]
        if len(self._notice_times) >= _NOTICES_A_MINUTE:
            self._unannounced += 1
            return
        self._notice_times.append(now)
        self._app.notify(
            f"Job {wording.job_in_words(tracked)}: {alert.summary}",
            severity="error" if alert.is_severe else "warning",
            timeout=15,
        )
        self._app.bell()

    def _announce_the_rest(self) -> None:
        now = time.monotonic()
        if self._unannounced and now > self._counted_at + 60:
            count = counted(self._unannounced, "more alert")
            self._app.notify(f"{count}: see Jobs.", severity="warning", timeout=15)
            self._unannounced, self._counted_at = 0, now
