"""Decides whether a job reads a file from the copy or in place, and whether it finds one that was added since.

The copy must never hide what a job wrote. So the live file counts if some job's Python has written it, which
leaves a mark, or if it may have been written where no mark is left: by a shell or by compiled code, in this job
or in one that this job waited for.
"""

import os
import sys
from _io import open
from posix import listdir, stat

from . import changes, index
from .marks import Marks, file_name_for, is_visitor
from .places import is_there, real_path, real_place, suffix_of

# File systems round their times, and their clocks differ a little.
_CLOCK_SLACK = 2
_TEXT_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".jsonl", ".txt", ".csv")
_DATA = (index.DATA, index.UNTRACKED_DATA)
# A script runs again from its top, and so makes these again. What else it saves, it reads back later.
_MADE_IN_EACH_ATTEMPT = (index.UNTRACKED_CODE, index.SETTINGS)


class FrozenFiles:
    def __init__(self, code: str) -> None:
        self._run_dir = os.path.dirname(code)
        self._marks = Marks(os.path.dirname(self._run_dir))
        # By the real path of each original: its kind, and the tree's root.
        self._files: dict[str, tuple[str, str]] = {}
        self._sizes: dict[str, int] = {}
        # The copy of each root.
        self._copies: dict[str, str] = {}
        # The last parts of those paths. By them, nearly every other path is passed over without a system call.
        self.names: set[str] = set()
        self._closed: set[str] = set()
        self._present: set[str] = set()
        self._outputs: list[str] = []
        self._read_index(code)
        self.closed_suffixes = tuple({suffix_of(pattern) for pattern in self._closed})
        self._marked_suffixes = _TEXT_SUFFIXES + self.closed_suffixes
        self._root_prefixes = tuple(f"{root}/" for root in self._copies)
        self._names_by_folder: dict[str, list[str]] = {}
        # The version of each live file that was last found to be like its copy.
        self._alike: dict[str, tuple[int, int, int]] = {}
        self._told: set[str] = set()
        self._unseen: set[str] = set()

    def _read_index(self, code: str) -> None:
        path = f"{code}/.clusterq/{index.FILE}"
        with open(path, "rb") as file:
            fields = os.fsdecode(file.read()).split("\0")
        # The last field counts the others.
        if fields.pop() != f"{index.END}{len(fields)}" or not all(fields):
            raise ValueError(f"{path} is damaged")
        self._taken = stat(path).st_mtime
        self.surely_before_submit = self._taken - _CLOCK_SLACK
        root, copy, size = "", "", 0
        for field in fields:
            kind, text = field[0], field[1:]
            if kind == index.TREE:
                copy = f"{code}/{text}"
            elif kind == index.ROOT:
                root = real_path(text)
                self._copies[root] = copy
            elif kind == index.SIZE:
                size = int(text)
            elif kind == index.CLOSED:
                self._closed.add(f"{root}/{text}")
            elif kind == index.PRESENT:
                self._present.add(f"{root}/{text}")
            elif kind == index.OUTPUT:
                self._outputs.append(f"{root}/{text}")
            else:
                self._files[f"{root}/{text}"] = (kind, root)
                self._sizes[f"{root}/{text}"] = size
                self.names.add(text.rpartition("/")[2])

    def __bool__(self) -> bool:
        return bool(self._files)

    def changed_paths(self) -> "list[str]":
        """Return the frozen files that differ from the live ones, whoever changed them."""
        return [path for path in self._files if not self._is_alike(path)]

    def is_in_a_tree(self, real: str) -> bool:
        return real.startswith(self._root_prefixes)

    def copy_of_folder(self, folder: str) -> "str | None":
        """Return the copy of a folder, if it has one."""
        real = real_path(folder)
        for root, copy in self._copies.items():
            if f"{real}/".startswith(f"{root}/") and is_there(copy + real[len(root) :]):
                return copy + real[len(root) :]
        return None

    def code_at(self, path: str) -> "str | None":
        """Return the copy from which a module or script is to be read, if there is one."""
        real = self._find(path)
        if real and (self._is_alike(real) or not self._is_output(real)):
            return self._copy_of(real)
        return None

    def changed_at(self, path: str) -> "str | None":
        """Return the copy if the job is to read that, and the live file would not do as well."""
        real = self._find(path)
        if not real or self._is_alike(real) or self._is_output(real):
            return None
        return self._copy_of(real)

    def hides(self, path: str) -> bool:
        """Tell whether Python is not to find a file, and if so say that."""
        real = real_place(path)
        if not self._was_added(real):
            return False
        self._unseen.add(real)
        self._tell(real, f"{real} was added after the submit, so the job does not find it")
        return True

    def _was_added(self, real: str) -> bool:
        """Tell whether a file was put among the frozen ones while the job waited, and by no job."""
        if not self._is_closed(real) or not is_there(real) or _waited_for_another():
            return False
        if self._marks.has(real, self._taken) or self._marks.has_pattern(real, self._taken):
            return False
        return stat(real).st_ctime < self._start_of("first")

    def added_paths(self) -> "list[str]":
        """Return the added files beside frozen ones, which a shell's `*` finds."""
        paths = []
        for folder in {os.path.dirname(pattern) for pattern in self._closed}:
            if os.access(folder, os.R_OK) and os.path.isdir(folder):
                paths += [f"{folder}/{name}" for name in listdir(folder)]
        return [path for path in paths if self._was_added(path)]

    def listing_changes(self, folder: str) -> "tuple[set[str], set[str]]":
        """Return the names that a folder's listing is to lose, and those that it is to regain."""
        real = real_path(folder)
        if not f"{real}/".startswith(self._root_prefixes):
            return set(), set()
        added = set()
        if is_there(real) and any(self._is_closed(f"{real}/*{suffix}") for suffix in self.closed_suffixes):
            added = {name for name in listdir(real) if self.hides(f"{real}/{name}")}
        missing = [name for name in self._frozen_names_in(real) if not is_there(f"{real}/{name}")]
        return added, {name for name in missing if self.changed_at(f"{real}/{name}")}

    def note_read(self, path: str) -> None:
        """Say that a file is read as it was submitted. For code, that goes without saying."""
        self._unseen.add(real_place(path))
        if not path.endswith((".py", ".sh")):
            message = f"{path} has changed since the submit; the job reads it as it was submitted"
            self._tell(real_place(path), message)

    def note_read_in_place(self, path: str) -> None:
        """Say so if code or settings changed while the job ran. That may be its shell's work, or the user's edit."""
        real = self._find(path)
        if not real or real in self._told or self._files[real][0] not in _MADE_IN_EACH_ATTEMPT:
            return
        if is_there(real) and not self._is_alike(real) and not self._is_marked(real, *self._files[real]):
            self._tell(real, f"{path} has changed while the job ran; the job reads it as it is now")
            if not is_visitor():
                changes.store(self._run_dir, f"read-{file_name_for(real)}", [real])

    def note_write(self, path: str) -> None:
        """Leave a mark before a file or folder is written, moved or removed, so that no job reads its old copy."""
        name = path.rstrip("/").rpartition("/")[2]
        if name not in self.names and "." in name and not name.endswith(self._marked_suffixes):
            return
        real = self._find(path) or real_place(path)
        if not self.is_in_a_tree(real):
            return
        if real in self._unseen:
            self._unseen.remove(real)
            self.keep(real)
        # A job that was submitted later may have any file that exists in its copy.
        if real in self._files or self._is_closed(real) or is_there(real):
            self._marks.leave(real, real in self._files)

    def mark_outputs(self) -> None:
        """Leave the marks that the job's shell will not."""
        for real in self._outputs:
            self._marks.leave(real, True)

    def keep(self, real: str) -> None:
        """Save an edit that the job never saw, and is about to overwrite."""
        content = _content(real)
        if content is None:
            return
        kept = f"{self._run_dir}/overwritten/{os.urandom(3).hex()}-{os.path.basename(real)}"
        os.makedirs(os.path.dirname(kept), mode=0o700, exist_ok=True)
        with open(kept, "wb") as file:
            file.write(content)
        _say(f"the job overwrites {real}, which had changed since the submit; that version is kept as {kept}")

    def _tell(self, real: str, message: str) -> None:
        if os.environ.get("RANK", "0") == "0" and real not in self._told:
            self._told.add(real)
            _say(message)

    def _find(self, path: str) -> "str | None":
        if path.rpartition("/")[2] not in self.names:
            return None
        real = real_place(path)
        if real not in self._files:
            real = real_path(real)
        return real if real in self._files else None

    def _copy_of(self, real: str) -> str:
        root = self._files[real][1]
        copy = self._copies[root] + real[len(root) :]
        # No OSError, which a program would take for a missing file of its own.
        try:
            is_whole = stat(copy).st_size == self._sizes[real]
        except FileNotFoundError:
            raise RuntimeError(f"clusterq: the job's frozen code is gone from {copy}") from None
        if not is_whole:
            raise RuntimeError(f"clusterq: the job's frozen code is damaged: {copy} has changed its size")
        return copy

    def _frozen_names_in(self, folder: str) -> "list[str]":
        if not self._names_by_folder:
            by_folder: dict[str, list[str]] = {}
            for path in self._files:
                parent, _, name = path.rpartition("/")
                by_folder.setdefault(parent, []).append(name)
            self._names_by_folder = by_folder
        return self._names_by_folder.get(folder, [])

    def _is_closed(self, real: str) -> bool:
        """Tell whether a path is new, and fits one of the index's patterns."""
        suffix = suffix_of(real)
        if suffix not in self.closed_suffixes or real in self._files or real in self._present:
            return False
        folder = os.path.dirname(real)
        if f"{folder}/*{suffix}" in self._closed:
            return True
        while folder != "/" and f"{folder}/**{suffix}" not in self._closed:
            if folder in self._present:
                return False
            folder = os.path.dirname(folder)
        return folder != "/"

    def _is_alike(self, real: str) -> bool:
        try:
            live = stat(real)
        except OSError:
            return False
        version = (live.st_ino, live.st_size, live.st_ctime_ns)
        if self._alike.get(real) == version:
            return True
        copy = self._copy_of(real)
        frozen = stat(copy)
        if live.st_size != frozen.st_size:
            return False
        is_untouched = live.st_ctime < self.surely_before_submit and live.st_mtime == frozen.st_mtime
        if not is_untouched and _content(real) != _content(copy):
            return False
        self._alike[real] = version
        return True

    def _is_output(self, real: str) -> bool:
        """Tell whether a job may have made this file what it is now."""
        kind, root = self._files[real]
        if self._is_marked(real, kind, root):
            return True
        if kind == index.CODE:
            return False
        if kind in (index.UNTRACKED_INPUT, index.UNTRACKED_DATA) and _waited_for_another():
            return True
        if not is_there(real):
            return self._went_after_start(real, kind)
        if kind in _MADE_IN_EACH_ATTEMPT:
            attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
            return "CLUSTERQ_CODE_SHELL" in os.environ and stat(real).st_ctime >= self._start_of(attempt)
        return stat(real).st_ctime >= self._start_of("first")

    def _went_after_start(self, real: str, kind: str) -> bool:
        """Tell whether the job itself may have removed a file that is gone."""
        if kind == index.UNTRACKED_DATA:
            # It may be a flag or a cache, so any change of its folder counts.
            while not is_there(real):
                real = os.path.dirname(real)
            return stat(real).st_ctime > self._start_of("first")
        # A job's shell notes at its start what is missing already.
        edited = f"{self._run_dir}/{index.EDITED}"
        was_compared = is_there(f"{edited}/{os.environ['CLUSTERQ_CODE_JOB']}.compared")
        return was_compared and not is_there(f"{edited}/names/{os.path.basename(real)}")

    def _is_marked(self, real: str, kind: str, root: str) -> bool:
        """Look for a mark on the file, or on a folder that it was moved with."""
        # Data that a job has ever written is an output, and that job may still hold it open.
        if kind in _DATA and (self._marks.has(real, 0) or self._marks.has_pattern(real, self._taken)):
            return True
        while real != root:
            if self._marks.has(real, self._taken):
                return True
            real = os.path.dirname(real)
        return False

    def _start_of(self, attempt: str) -> float:
        stamp = f"{self._run_dir}/started/{os.environ['CLUSTERQ_CODE_JOB']}.{attempt}"
        try:
            return stat(stamp).st_mtime
        except OSError as error:
            raise RuntimeError(f"clusterq: cannot tell when the job started: {error}") from None


def _waited_for_another() -> bool:
    return bool(os.environ.get("SLURM_JOB_DEPENDENCY"))


def _content(path: str) -> "bytes | None":
    try:
        with open(path, "rb") as file:
            # More than any copy holds.
            return file.read(min(os.fstat(file.fileno()).st_size, 64 * 1024 * 1024))
    except OSError:
        return None


def _say(message: str) -> None:
    if sys.stderr:
        sys.stderr.write(f"clusterq: {message}\n")
