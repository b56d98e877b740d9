"""From a job to a shell in it: wait until it runs, find its program on the node, and go in."""

import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from clusterq.base.errors import ClusterqError, SlurmUnreachable
from clusterq.base.units import format_duration
from clusterq.explain.pending import explain_pending
from clusterq.runs.lookup import refresh
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob
from clusterq.services.shell.entrance import entrance
from clusterq.services.shell.surroundings import NodeView, expected_place, look_at
from clusterq.services.shell.target import choose_node, is_starting, require_enterable
from clusterq.slurm.commands import timeout_seconds
from clusterq.slurm.jobs import Job
from clusterq.slurm.overlap import run_attached

# The pause between two questions to the controller grows from the first to the second.
_POLL_SECONDS = (0.3, 10.0)
# How long after its start a job gets to reach its program, by where that is expected. After that, a user who wants
# to see why the set-up hangs is let in.
_SET_UP_SECONDS = {"anywhere": 4, "step": 30, "container": 60}
_LOOK_SECONDS = 3
_FROZEN_CODE = (
    "Python and scripts read the job's frozen code here. For your later edits: unset CLUSTERQ_CODE_JOB"
)


class Progress(Protocol):
    """How a session tells its user what goes on."""

    def waiting(self, headline: str, detail: str = "") -> None:
        """Show the present state in place of the last. Only a change of the headline is news."""

    def done_waiting(self) -> None: ...

    def note(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...


class EndedEarly(ClusterqError):
    """The job ended while a shell waited for it."""

    def __init__(self, tracked: TrackedJob) -> None:
        super().__init__(
            f"Job {tracked.job.id} ended as {tracked.job.state} before it could be entered.",
            f"See `clusterq why {shlex.quote(tracked.reference)}`.",
        )
        self.tracked = tracked


@dataclass(frozen=True)
class Session:
    progress: Progress
    # A name, or a number from 0.
    node: str | None = None
    # Without one, it is a shell.
    command: Sequence[str] = ()
    # Whether it waits in the queue, and for the job's set-up, however long they take.
    waits: bool = False

    def enter(self, tracked: TrackedJob) -> int:
        """Run the shell or command in the job, and return its exit status."""
        require_enterable(tracked, may_wait=self.waits)
        try:
            tracked, node, view = self._reach(tracked)
        finally:
            self.progress.done_waiting()
        way_in = entrance(tracked.job, node, view, self.command)
        if way_in.shortfall:
            self.progress.warn(way_in.shortfall)
        elif not view.has_started and expected_place(tracked) != "anywhere":
            self.progress.warn(f"The job's program has not started on {node}; its set-up may be incomplete.")
        has_terminal = all(os.isatty(descriptor) for descriptor in (0, 1, 2))
        if has_terminal and not self.command:
            self.progress.note(_greeting(tracked.job, node))
            if way_in.is_frozen:
                self.progress.note(_FROZEN_CODE)
        status = run_attached(tracked.job, node, way_in.argv, way_in.variables, has_terminal=has_terminal)
        if status > 128:
            self._tell_if_ended(tracked)
        return status

    def _reach(self, tracked: TrackedJob) -> tuple[TrackedJob, str, NodeView]:
        """Return the job once it runs, the node, and what is there once the program has started."""
        place, pause = expected_place(tracked), _POLL_SECONDS[0]
        while True:
            tracked = self._once_running(tracked)
            node = choose_node(tracked.job, self.node)
            patience = _SET_UP_SECONDS[place] - tracked.job.elapsed
            # A script may never start anything on this node.
            is_patient = self.waits and place != "anywhere"
            seconds = min(_LOOK_SECONDS, timeout_seconds() / 3) if is_patient or patience > 0 else 0
            try:
                view = look_at(tracked, node, place, seconds)
            except ClusterqError:
                tracked = _refreshed(tracked)
                if tracked.job.state == "RUNNING":
                    raise
                continue
            if view.has_started or not (is_patient or patience > seconds):
                return tracked, node, view
            self.progress.waiting(f"Job {tracked.job.id} is setting up on {node}.")
            time.sleep(pause)
            pause = min(pause * 2, _POLL_SECONDS[1])
            tracked = _refreshed(tracked)

    def _once_running(self, tracked: TrackedJob) -> TrackedJob:
        pause = _POLL_SECONDS[0]
        while tracked.job.state != "RUNNING":
            if tracked.job.has_ended:
                raise EndedEarly(tracked)
            if tracked.job.state != "COMPLETING":
                require_enterable(tracked, may_wait=self.waits)
            self._show_wait(tracked.job)
            time.sleep(pause)
            pause = min(pause * 1.3, _POLL_SECONDS[1])
            try:
                tracked = _refreshed(tracked)
            except SlurmUnreachable as error:
                if not self.waits:
                    raise
                self.progress.waiting(f"{error.cause} Still waiting.")
                time.sleep(_POLL_SECONDS[1])
        return tracked

    def _show_wait(self, job: Job) -> None:
        if job.state != "PENDING" or is_starting(job):
            self.progress.waiting(f"Job {job.id} is {job.state}.")
            return
        found = explain_pending(job, None, None)
        estimate = "Slurm has no estimate of its start yet."
        if not found.will_start:
            estimate = f"It will not start until something is changed. {found.fix}"
        elif found.start:
            estimate = (
                f"Slurm expects it to start about {time.strftime('%a %H:%M', time.localtime(found.start))}."
            )
        waited = format_duration(max(time.time() - (job.submitted or time.time()), 0))
        headline = f"Job {job.id} waits ({job.reason}). {found.summary} {estimate}"
        self.progress.waiting(headline, f"In the queue for {waited}.")

    def _tell_if_ended(self, tracked: TrackedJob) -> None:
        """Say why a shell was killed, if that was the end of its job."""
        with suppress(ClusterqError):
            job = _refreshed(tracked).job
            if job.state != "RUNNING":
                self.progress.warn(f"Job {job.id} is {job.state}, so the shell has ended with it.")


def _refreshed(tracked: TrackedJob) -> TrackedJob:
    parts = refresh(tracked, tracked.job.id)
    record_outcomes(parts)
    return parts[0]


def _greeting(job: Job, node: str) -> str:
    greeting = f"Entering job {job.id} ({job.name}) on {node}"
    if job.nodes > 1:
        greeting += f", one of {job.nodelist}"
    if job.time_limit:
        greeting += f", with {format_duration(max(job.time_limit - job.elapsed, 0))} left"
    return f"{greeting}."
