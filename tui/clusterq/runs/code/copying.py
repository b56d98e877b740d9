"""Choosing which of a tree's files to copy, and copying them as they were at one moment."""

import hashlib
import os
import stat
from dataclasses import dataclass

from clusterq.base.errors import ClusterqError
from clusterq.base.many_files import for_each_file
from clusterq.runs.code import kinds
from clusterq.runs.code.request import CodeRequest
from clusterq.runs.code.trees import Tree

_MIB = 1024 * 1024
_LARGEST_FILE = 10 * _MIB
_LARGEST_BINARY = _MIB
# Of all that is neither code nor settings. The largest files go first.
_MOST_DATA = 100 * _MIB
LARGE = "large"
SECRET = "may hold a secret"
_ROUNDS = 4


@dataclass
class Entry:
    """One file of the copy."""

    path: str  # In its tree.
    source: str
    target: str
    is_tracked: bool
    # How the job's hook treats it. None leaves the job to the live file.
    kind: str | None
    status: os.stat_result
    # Code and settings: what makes the program what it is.
    is_essential: bool
    # Without it the job would not be frozen, so it is copied whatever it holds.
    is_run: bool
    checksum: bytes = b""
    holds_secret: bool = False


def choose(tree: Tree, request: CodeRequest, target: str) -> list[Entry]:
    """Return the files to copy. The others are noted in the tree, where a user might miss them."""
    entries = []
    programs = set(request.programs)
    outputs = tuple(f"{output}/" for output in request.outputs)
    models = kinds.model_folders(tree.root, tree.files)
    for path, is_tracked in tree.files.items():
        source = f"{tree.root}/{path}"
        status = _regular_file(source, path)
        if status is None or "__pycache__/" in path or kinds.is_in_workspace(path):
            continue
        option, is_program = request.named.get(source), source in programs
        kind = kinds.kind_of(path, is_tracked=is_tracked, option=option, is_program=is_program)
        is_code = is_program or kinds.is_code(path)
        if f"{source}/".startswith(outputs) and not (is_tracked and is_code):
            continue
        may_be_output = not (is_tracked or is_code or option is not None)
        output_folder = kinds.output_folder_of(path) if may_be_output else ""
        largest = _LARGEST_BINARY if kinds.is_binary_data(path) else _LARGEST_FILE
        if output_folder and not kinds.names_settings(output_folder):
            tree.left_out[output_folder] = "outputs"
        elif may_be_output and path.startswith(models):
            # The weights are read in place, and an old config or tokenizer may not fit new weights.
            tree.left_out[next(filter(path.startswith, models))] = "a model"
        elif kinds.is_secret(path):
            tree.left_out[path] = SECRET
        elif status.st_size > largest:
            tree.left_out[path] = LARGE
        else:
            is_essential = is_code or (kind is not None and (option is not None or kinds.is_settings(path)))
            is_run = is_program or path.endswith(".py")
            entries.append(
                Entry(path, source, f"{target}/{path}", is_tracked, kind, status, is_essential, is_run)
            )
    return _within_budget(entries, tree)


def _regular_file(source: str, path: str) -> os.stat_result | None:
    """Return the status of a file that can be copied. A link counts as its target, if both are code or settings."""
    try:
        status = os.lstat(source)
        if stat.S_ISLNK(status.st_mode):
            target = os.path.realpath(source)
            are_both_code = all(kinds.is_code(name) or kinds.is_settings(name) for name in (path, target))
            if not are_both_code or kinds.is_secret(target):
                return None
            status = os.stat(source)
    except OSError:
        # git lists a tracked file that was deleted.
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _within_budget(entries: list[Entry], tree: Tree) -> list[Entry]:
    data = sorted(
        (entry for entry in entries if not entry.is_essential), key=lambda entry: entry.status.st_size
    )
    total = sum(entry.status.st_size for entry in data)
    while total > _MOST_DATA:
        largest = data.pop()
        total -= largest.status.st_size
        tree.left_out[largest.path] = LARGE
    return [entry for entry in entries if entry.path not in tree.left_out]


def copy(entries: list[Entry], tree: Tree) -> list[Entry]:
    """Copy the files, and return those that were copied.

    Code that changed meanwhile is copied again, so that a save or a checkout is in the copy whole or not at all.
    """
    for folder in sorted({entry.target.rpartition("/")[0] for entry in entries}):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    waiting = entries
    for _ in range(_ROUNDS):
        for_each_file(_copy_one, waiting)
        waiting = [entry for entry in entries if entry.checksum and _has_changed(entry)]
        if not waiting:
            break
    for entry in waiting:
        if kinds.is_code(entry.path):
            raise ClusterqError(
                f"{entry.source} keeps changing, so it cannot be frozen. Nothing was submitted.",
                "Wait for whatever writes it, or submit with --no-freeze.",
            )
        os.unlink(entry.target)
        entry.checksum = b""
        tree.left_out[entry.path] = "being written"
    for entry in entries:
        if not entry.checksum and os.path.exists(entry.source):
            tree.left_out.setdefault(entry.path, SECRET if entry.holds_secret else "unreadable")
    return [entry for entry in entries if entry.checksum]


def _copy_one(entry: Entry) -> None:
    if entry.checksum:
        os.unlink(entry.target)
        entry.checksum = b""
    try:
        with open(entry.source, "rb", buffering=0) as source:
            entry.status = os.fstat(source.fileno())
            content = source.readall() if entry.status.st_size <= _LARGEST_FILE else None
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError):
        return
    entry.holds_secret = content is not None and not entry.is_run and kinds.holds_credential(content)
    if content is not None and not entry.holds_secret:
        write_copy(entry.target, content, entry.status)
        entry.checksum = hashlib.sha1(content, usedforsecurity=False).digest()


def write_copy(target: str, content: bytes, status: os.stat_result) -> None:
    """Write a private, read-only file. Its time is the original's, by which a job sees that the two are alike."""
    mode = 0o400 | (status.st_mode & 0o100)
    try:
        with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
    except OSError as error:
        # A failed write does not name its file.
        raise OSError(error.errno, error.strerror, target) from error


def _has_changed(entry: Entry) -> bool:
    try:
        now = os.stat(entry.source)
    except OSError:
        return True
    then = entry.status
    return (now.st_ino, now.st_size, now.st_ctime_ns) != (then.st_ino, then.st_size, then.st_ctime_ns)
