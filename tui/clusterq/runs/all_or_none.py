"""Submitting several jobs so that either all of them stay, or none does.

Slurm has no transactions. So each job is submitted on hold, and they are released together once the last has been
accepted. After a refusal or a Ctrl-C, those that were accepted are cancelled before any of them has run.
If neither can be done, they stay held, and their marks let `why` and `jobs` say so.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from clusterq.base.errors import ClusterqError, Interrupted
from clusterq.base.files import without_syncing
from clusterq.runs.store import discard
from clusterq.runs.unreleased import remove_mark, write_mark
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.jobs import control, current_user, in_batches, list_jobs

_IDS_IN_A_MESSAGE = 20
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Submits:
    """What has been done so far, and so may have to be taken back."""

    # For each script that was given to sbatch, the job's id, or None while there is no answer.
    job_ids: dict[str, str | None] = field(default_factory=dict)
    # Scripts whose jobs the user wants held.
    stay_held: set[str] = field(default_factory=set)
    folders: list[Path] = field(default_factory=list)
    undo: list[Callable[[], object]] = field(default_factory=list)
    # The real paths of the export folders that are taken, by its jobs or by others.
    export_folders: set[str] = field(default_factory=set)
    id: str = field(default_factory=lambda: os.urandom(8).hex())

    def begin(self, script: str) -> None:
        """Record that this script is about to be given to sbatch."""
        write_mark(script, self.id)
        self.job_ids[script] = None

    def mark(self, scripts: Iterable[str], *, is_whole: bool, goes_on: bool) -> None:
        """Bring their marks up to date. A disk that is full by now must not keep the jobs from starting."""
        with suppress(ClusterqError), without_syncing():
            for script in scripts:
                write_mark(script, self.id, is_whole=is_whole, goes_on=goes_on)


_CURRENT = ContextVar[Submits | None]("submits", default=None)
_HANDOVER = ContextVar[ExitStack | None]("handover", default=None)


def current_submits() -> Submits | None:
    """Return the record of the `all_or_none` block that this thread is in, if it is in one."""
    return _CURRENT.get()


@contextmanager
def all_or_none() -> Iterator[Submits]:
    """Make every submit inside the block one of a whole. A block inside another belongs to the outer one."""
    if outer := current_submits():
        yield outer
        return
    submits = Submits()
    token = _CURRENT.set(submits)
    try:
        with _on_signals(_interrupt):
            yield submits
    except BaseException as error:
        with _on_signals(signal.SIG_IGN):
            _take_back(submits, error)
        if isinstance(error, KeyboardInterrupt | Interrupted):
            raise Interrupted("The submit was interrupted.", "None of its jobs is in the queue.") from None
        if isinstance(error, ClusterqError) and any(submits.job_ids.values()):
            fix = f"{error.fix} The jobs before it were taken back, so none is in the queue."
            raise type(error)(error.cause, fix.strip()) from error
        raise
    else:
        # From here on it is all of them.
        commit_to_handover()
        with _on_signals(signal.SIG_IGN):
            _release(submits)
    finally:
        _CURRENT.reset(token)


@contextmanager
def with_handover() -> Iterator[None]:
    """Enclose a resubmit, and the moving of the jobs that wait for the old job.

    An interrupt stops it until the new job may start. After that it is ignored, or those jobs would be left behind.
    """
    with ExitStack() as until_the_end:
        until_the_end.callback(_HANDOVER.reset, _HANDOVER.set(until_the_end))
        yield


def commit_to_handover() -> bool:
    """Ignore interrupts until the end of the `with_handover` block. Tell whether this thread is in one."""
    until_the_end = _HANDOVER.get()
    if until_the_end:
        until_the_end.enter_context(_on_signals(signal.SIG_IGN))
    return bool(until_the_end)


def _interrupt(_number: int, _frame: FrameType | None) -> None:
    raise KeyboardInterrupt


@contextmanager
def _on_signals(handler: Any) -> Iterator[None]:
    # The app submits on another thread, which gets no signals.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.getsignal(number) for number in _ENDING_SIGNALS}
    for number, old in before.items():
        # Under nohup, a hang-up is to be ignored.
        if old != signal.SIG_IGN:
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _release(submits: Submits) -> None:
    for script in submits.stay_held:
        remove_mark(script)
    scripts = [script for script in submits.job_ids if script not in submits.stay_held]
    ids = list(filter(None, map(submits.job_ids.get, scripts)))
    submits.mark(scripts, is_whole=True, goes_on=True)
    try:
        for batch in in_batches(ids):
            _release_some(batch)
    except ClusterqError as error:
        submits.mark(scripts, is_whole=True, goes_on=False)
        cause = f"All the jobs were submitted, but they may still be held. {error.cause}"
        raise type(error)(cause, _how_to("release", ids)) from error
    for script in scripts:
        remove_mark(script)


def _release_some(ids: list[str]) -> None:
    try:
        control("release", ids)
    except SlurmRefused:
        # Slurm also complains of a job that it has released, if its nodes are down or the like.
        if any(job.is_held and job.parent_id in ids for job in list_jobs(user=current_user())):
            raise


def _take_back(submits: Submits, reason: BaseException) -> None:
    ids = [job_id for job_id in submits.job_ids.values() if job_id]
    try:
        ids += _accepted_without_answer(submits)
        # The later ones go first, since they may wait for the earlier.
        ids.reverse()
        control("cancel", ids)
    except ClusterqError as error:
        submits.mark(submits.job_ids, is_whole=False, goes_on=False)
        cause = getattr(reason, "cause", "The submit was interrupted.")
        # A job whose sbatch never answered has no id here.
        how = _how_to("cancel", ids if all(submits.job_ids.values()) else [])
        fix = f"Any of its jobs that Slurm accepted is held, and will not run. {how}"
        raise type(error)(cause, fix) from error
    for folder in submits.folders:
        discard(folder)
    for undo in reversed(submits.undo):
        with suppress(OSError):
            undo()


def _accepted_without_answer(submits: Submits) -> list[str]:
    """Find the jobs for which sbatch timed out or was interrupted. Each is known by its script."""
    scripts = [script for script, job_id in submits.job_ids.items() if job_id is None]
    if not scripts:
        return []
    ids = set()
    for job in list_jobs(user=current_user()):
        if job.is_held and any(f"{job.command} ".startswith(f"{script} ") for script in scripts):
            ids.add(job.parent_id)
    return sorted(ids)


def _how_to(verb: str, ids: list[str]) -> str:
    if 0 < len(ids) <= _IDS_IN_A_MESSAGE:
        return f"Once Slurm answers, run: clusterq {verb} {' '.join(ids)}"
    return f"Once Slurm answers, `clusterq jobs` gives the command to {verb} them."
