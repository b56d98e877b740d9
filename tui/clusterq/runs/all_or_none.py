"""Submitting several jobs so that either all of them stay, or none does.

Slurm has no transactions. So each job is submitted on hold, and they are released together once the last has been
accepted. After a refusal or a Ctrl-C, those that were accepted are cancelled before any of them has run.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from clusterq.base.errors import ClusterqError, Interrupted
from clusterq.runs.store import discard
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.jobs import control, current_user, list_jobs

_IDS_PER_CALL = 500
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


_CURRENT = ContextVar[Submits | None]("submits", default=None)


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
        with _on_signals(signal.SIG_IGN):
            _release(submits)
    finally:
        _CURRENT.reset(token)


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
    ids = [job_id for script, job_id in submits.job_ids.items() if job_id and script not in submits.stay_held]
    try:
        for start in range(0, len(ids), _IDS_PER_CALL):
            _release_some(ids[start : start + _IDS_PER_CALL])
    except ClusterqError as error:
        cause = f"All the jobs were submitted, but they may still be held. {error.cause}"
        raise type(error)(cause, f"Start them with: clusterq release {_listed(ids)}") from error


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
        for start in range(0, len(ids), _IDS_PER_CALL):
            control("cancel", ids[start : start + _IDS_PER_CALL])
    except ClusterqError as error:
        cause = getattr(reason, "cause", "The submit was interrupted.")
        fix = "Any of its jobs that Slurm accepted is held, and will not run. `clusterq jobs` lists them"
        fix += f"; remove them with: clusterq cancel {_listed(ids)}" if ids else "."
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


def _listed(ids: list[str]) -> str:
    return " ".join(ids[:_IDS_IN_A_MESSAGE]) + (" ..." if len(ids) > _IDS_IN_A_MESSAGE else "")
