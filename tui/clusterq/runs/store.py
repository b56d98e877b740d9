"""Where run directories are made and found."""

import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.base.files import make_own_folder
from clusterq.base.folders import state_dir
from clusterq.runs.record import Run
from clusterq_ptq.spec import run_files

_RUNS_KEPT_IN_MEMORY = 20_000
_SPARE_BYTES = 256 * 1024


def default_runs_dir() -> Path:
    """Return the folder that is also the index of all runs: a run that lives elsewhere has a link here."""
    return state_dir() / "runs"


def _stamp(seconds: float) -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))


def _label(job_name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", job_name, flags=re.ASCII)[:40]


def run_folder(runs_dir: Path | None, job_name: str, group_tag: str = "") -> AbstractContextManager[Path]:
    """Make a folder with a new name. That of a sweep's run has the group's tag, by which the group finds it."""
    parent = (runs_dir or default_runs_dir()).absolute()
    own = ".".join(filter(None, [group_tag, os.urandom(3).hex()]))
    return folder_at(parent / f"{_stamp(time.time())}-{_label(job_name)}-{own}")


@contextmanager
def folder_at(folder: Path) -> Iterator[Path]:
    """Make a private folder and its link in the index. Both are removed again if it cannot be filled."""
    try:
        make_own_folder(default_runs_dir())
        # It will hold the user's script, variables and logs, and any of those may hold a key.
        folder.mkdir(mode=0o700, parents=True)
        link = default_runs_dir() / folder.name
        if not link.exists():
            link.symlink_to(folder)
        yield folder
    except BaseException as error:
        discard(folder)
        fault = error.__cause__ if isinstance(error, ClusterqError) else error
        if isinstance(fault, OSError):
            raise _cannot_prepare(folder, fault) from error
        raise


def require_room(folder: Path) -> None:
    """Raise OSError unless there is room for what is recorded after sbatch: the job's id, and who waits for it.

    Only a write meets a quota, and only random bytes take room on a disk that compresses.
    """
    trial = folder / ".room"
    with trial.open("wb") as file:
        file.write(os.urandom(_SPARE_BYTES))
    trial.unlink()


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        (default_runs_dir() / folder.name).unlink()


def _cannot_prepare(folder: Path, fault: OSError) -> ClusterqError:
    """Return the error for a run that could not be written.

    The place at fault may also be the index or a log's folder, and moving the runs would not mend those.
    """
    place = Path(fault.filename2 or fault.filename or folder)
    if place.is_relative_to(folder):
        place = folder.parent
    elif place.name == folder.name:
        place = place.parent
    is_full = fault.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Free some space or quota there" if is_full else "Make it a folder that you can write to"
    if default_runs_dir().is_relative_to(place):
        # Every run is listed here, wherever runs_dir puts it.
        fix += ", or set XDG_STATE_HOME to a folder on another disk"
    elif folder.is_relative_to(place):
        fix += ", or change runs_dir in your site profile"
    return ClusterqError(f"Cannot write to {place}: {fault.strerror}.", f"{fix}. Nothing was submitted.")


def iter_runs(
    since: float = 0, on_damaged: Callable[[ClusterqError], None] = lambda _: None, name: str | None = None
) -> Iterator[Run]:
    """Yield the runs, newest first, or only those of that name.

    A folder is named after its time and its job, so the other folders are never opened.
    """
    try:
        entries = sorted(os.scandir(default_runs_dir()), key=lambda entry: entry.name, reverse=True)
    except OSError:
        return
    oldest = _stamp(since)
    label = "" if name is None else f"-{_label(name)}-"
    for entry in entries:
        if entry.name < oldest:
            return
        if label not in entry.name:
            continue
        try:
            run = load_entry(entry)
        except ClusterqError as error:
            on_damaged(error)
            continue
        if run and name in (None, run.name):
            yield run


def folder_of(entry: os.DirEntry[str]) -> Path:
    """Return where an entry of the index really is."""
    folder = Path(entry.path)
    return folder.parent / folder.readlink() if entry.is_symlink() else folder


def load_entry(entry: os.DirEntry[str]) -> Run | None:
    """Return the run of an entry of the index. The app lists thousands again and again, and reads only new files."""
    try:
        status = os.lstat(f"{entry.path}/{run_files.RUN}")
    except OSError:
        # Without run.json it is no run, is being made at this moment, or was purged from scratch.
        return None
    return _load(folder_of(entry), (status.st_ino, status.st_ctime_ns, status.st_size))


@lru_cache(_RUNS_KEPT_IN_MEMORY)
def _load(folder: Path, _version: tuple[int, int, int]) -> Run:
    return Run.load(folder)
