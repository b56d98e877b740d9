"""Decides whether a job reads a file from the copy or in place.

The copy must never hide what a job wrote. So a frozen file that differs from the live one is read in place if
some job's Python has written it since the submit, which leaves a mark, or if it changed while this job ran and
may have been written where no mark is left: by a shell, or by compiled code.
"""

import os
import sys
from _io import open
from posix import stat

from . import index

# File systems round their times, and their clocks differ a little.
_CLOCK_SLACK = 2
_MOST_OTHER_MARKS = 200
_TEXT_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".jsonl", ".txt", ".csv")


class FrozenFiles:
    def __init__(self, code: str) -> None:
        self._run_dir = os.path.dirname(code)
        self._marks = f"{os.path.dirname(self._run_dir)}/.written-{os.environ.get('SLURM_JOB_UID', '')}"
        # By the real path of each original: its kind, and the tree's root and copy.
        self._files: dict[str, tuple[str, str, str]] = {}
        self._names: set[str] = set()
        self._roots: dict[str, str] = {}
        self._told: set[str] = set()
        self._read_stale: set[str] = set()
        self._marked: set[str] = set()
        self._read_index(code)

    def _read_index(self, code: str) -> None:
        path = f"{code}/.clusterq/{index.FILE}"
        with open(path, "rb") as file:
            fields = os.fsdecode(file.read()).split("\0")
        if fields.pop() != index.END:
            raise ValueError(f"{path} is cut short")
        self._taken = stat(path).st_mtime
        root = copy = ""
        for field in fields:
            kind, text = field[0], field[1:]
            if kind == index.TREE:
                copy = f"{code}/{text}"
            elif kind == index.ROOT:
                root = os.path.realpath(text)
                self._roots[root] = copy
            else:
                self._files[f"{root}/{text}"] = (kind, root, copy)
                self._names.add(text.rpartition("/")[2])

    def __bool__(self) -> bool:
        return bool(self._files)

    def paths(self, *suffixes: str) -> "list[str]":
        return [path for path in self._files if path.endswith(suffixes)]

    def copy_of_folder(self, folder: str) -> "str | None":
        """Return where the copy of a folder in one of the trees would be."""
        real = os.path.realpath(folder)
        for root, copy in self._roots.items():
            if f"{real}/".startswith(f"{root}/") and is_there(copy + real[len(root) :]):
                return copy + real[len(root) :]
        return None

    def code_at(self, path: str) -> "str | None":
        """Return the copy from which a module or script is to be read, if there is one."""
        real = self._find(path)
        if not real:
            return None
        copy = self._copy_of(real)
        return copy if self._looks_alike(real, copy) or not self._is_output(real) else None

    def changed_at(self, path: str) -> "str | None":
        """Return the copy if the job is to read that, and the live file would not do as well."""
        real = self._find(path)
        if not real or (self._files[real][0] == index.RESOURCE and not os.path.isabs(path)):
            return None
        copy = self._copy_of(real)
        if self._looks_alike(real, copy) or self._is_output(real) or _content(real) == _content(copy):
            return None
        return copy

    def note_read(self, path: str) -> None:
        self._read_stale.add(_real_place(path))
        self.tell_of(path)

    def tell_of(self, path: str) -> None:
        """Say once that a file is read as it was submitted. For code, that goes without saying."""
        real = _real_place(path)
        is_first_rank = os.environ.get("RANK", "0") == "0"
        if is_first_rank and real not in self._told and not real.endswith(".py"):
            self._told.add(real)
            _say(f"{path} has changed since the submit; the job reads it as it was submitted")

    def note_write(self, path: str) -> None:
        """Leave a mark before a file or folder is written, moved or removed, so that no job reads its old copy."""
        name = path.rstrip("/").rpartition("/")[2]
        if name not in self._names and "." in name and not name.endswith(_TEXT_SUFFIXES):
            return
        real = self._find(path) or _real_place(path)
        if real not in self._files:
            # A job that was submitted later may have it in its copy.
            is_inside = any(real.startswith(f"{root}/") for root in self._roots)
            if not is_inside or real in self._marked or len(self._marked) >= _MOST_OTHER_MARKS:
                return
            if not is_there(real):
                return
        self._marked.add(real)
        if real in self._read_stale:
            self._read_stale.remove(real)
            self.keep(real)
        if is_visitor():
            return
        try:
            os.makedirs(self._marks, mode=0o700, exist_ok=True)
            with open(self._mark_of(real), "wb") as mark:
                mark.write(os.fsencode(real))
        except OSError:
            # This process at least knows.
            pass

    def keep(self, real: str) -> None:
        """Save an edit that the job never saw, and is about to overwrite."""
        content = _content(real)
        if content is not None:
            kept = f"{self._run_dir}/overwritten/{os.getpid()}-{os.path.basename(real)}"
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            with open(kept, "wb") as file:
                file.write(content)
            _say(
                f"the job overwrites {real}, which had changed since the submit; that version is kept as {kept}"
            )

    def _find(self, path: str) -> "str | None":
        # Most paths end here, without a system call.
        if path.rpartition("/")[2] not in self._names:
            return None
        real = _real_place(path)
        if real not in self._files:
            real = os.path.realpath(real)
        return real if real in self._files else None

    def _copy_of(self, real: str) -> str:
        _, root, copy = self._files[real]
        return copy + real[len(root) :]

    def _looks_alike(self, real: str, copy: str) -> bool:
        frozen = stat(copy)
        try:
            live = stat(real)
        except OSError:
            return False
        is_older = live.st_ctime < self._taken - _CLOCK_SLACK
        return is_older and (live.st_size, live.st_mtime) == (frozen.st_size, frozen.st_mtime)

    def _is_output(self, real: str) -> bool:
        """Tell whether a job may have made this file what it is now."""
        kind, root, _ = self._files[real]
        if real in self._marked or self._is_marked(real, root, 0 if kind == index.RESOURCE else self._taken):
            return True
        has_shell = "CLUSTERQ_CODE_SHELL" in os.environ
        if kind == index.CODE or (not has_shell and (kind in (index.UNTRACKED_CODE, index.SETTINGS))):
            return False
        if not has_shell and not is_there(real):
            return False
        if kind in (index.UNTRACKED_INPUT, index.RESOURCE) and os.environ.get("SLURM_JOB_DEPENDENCY"):
            return True
        # A script runs again from its top, and so makes its settings again. What it saves, it reads back later.
        attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
        if kind not in (index.UNTRACKED_CODE, index.SETTINGS):
            attempt = "first"
        try:
            started = stat(f"{self._run_dir}/started/{os.environ['CLUSTERQ_CODE_JOB']}.{attempt}").st_mtime
        except OSError:
            return True
        return _changed_time(real) >= started

    def _is_marked(self, real: str, root: str, since: float) -> bool:
        """Look for a mark on the file, or on a folder that it was moved with."""
        while real != root:
            try:
                if stat(self._mark_of(real)).st_mtime >= since:
                    return True
            except OSError:
                pass
            real, since = os.path.dirname(real), self._taken
        return False

    def _mark_of(self, real: str) -> str:
        # The remainder by a large prime: a hash that needs no import.
        return f"{self._marks}/{int.from_bytes(os.fsencode(real), 'big') % (2**127 - 2721):032x}"


def is_visitor() -> bool:
    """Tell whether this process was started from `clusterq shell`, which must not change the job."""
    return os.environ.get("CLUSTERQ_VISITS_JOB") == os.environ.get("SLURM_JOB_ID", "")


def is_there(path: str) -> bool:
    """Tell whether a path exists in fact. `os.path.exists` also finds a deleted file that the copy has."""
    try:
        stat(path)
    except OSError:
        return False
    return True


def _real_place(path: str) -> str:
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(folder), name)


def _content(path: str) -> "bytes | None":
    try:
        with open(path, "rb") as file:
            # More than any copy holds.
            return file.read(min(os.fstat(file.fileno()).st_size, 64 * 1024 * 1024))
    except OSError:
        return None


def _changed_time(path: str) -> float:
    """Return when a file last changed. One that is gone went no later than its folder last changed."""
    while not is_there(path):
        path = os.path.dirname(path)
    return stat(path).st_ctime


def _say(message: str) -> None:
    if sys.stderr:
        sys.stderr.write(f"clusterq: {message}\n")
