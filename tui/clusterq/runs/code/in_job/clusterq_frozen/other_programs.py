"""Gives frozen files to a program that has no hook, if its arguments name some that have changed.

Nothing tells whether it will read such a file, write it, or write beside it. So it gets a stand-in for the file's
folder, with the frozen file and a link to all else. Whatever it writes there is moved to the real folder at its end.
"""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress

from . import changes, index
from .files import FrozenFiles
from .places import is_there

_MOST_LINKS = 2000
# The tools with which a shell reads a file.
_READERS = """
    awk cat cmp comm cp cut diff egrep gawk grep head join jq
    md5sum nl paste sed sha256sum shuf sort tac tail uniq wc yq
"""


def prepare_for_shell(code: str, files: FrozenFiles) -> None:
    """Compare the files. The other tasks of the job are spared that, but not its next attempt."""
    edited = f"{os.path.dirname(code)}/{index.EDITED}"
    attempt = f"{os.environ['CLUSTERQ_CODE_JOB']}.compared.{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    if not is_there(f"{edited}/{attempt}"):
        compare_for_shell(code, files)
        _touch(edited, [attempt])


def compare_for_shell(code: str, files: FrozenFiles) -> bool:
    """Tell whether files changed while the job waited. If so, note which, and put reader.sh in each tool's place."""
    files.mark_outputs()
    edited = f"{os.path.dirname(code)}/{index.EDITED}"
    changed = files.changed_paths()
    _touch(f"{edited}/names", {os.path.basename(path) for path in changed})
    # A tool that reads one says nothing, since a script may capture its stderr.
    by_no_job = [path for path in changed if files.changed_at(path)] + files.added_paths()
    changes.record_at_start(os.path.dirname(code), by_no_job, is_python=False)
    if changed:
        os.makedirs(f"{edited}/bin", exist_ok=True)
        for tool in filter(shutil.which, _READERS.split()):
            with suppress(FileExistsError):
                os.symlink(f"{code}/.clusterq/reader.sh", f"{edited}/bin/{tool}")
    _touch(edited, [f"{os.environ['CLUSTERQ_CODE_JOB']}.compared"])
    return bool(changed)


def _touch(folder: str, names: "Iterable[str]") -> None:
    for name in names:
        os.makedirs(folder, exist_ok=True)
        os.close(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o600))


def changed_arguments(files: FrozenFiles, words: "list[str]") -> "dict[int, str]":
    """Return the changed file that a word is or ends in, by the word's position."""
    starts_shell = any(os.path.basename(word) in ("bash", "sh", "dash") for word in words)
    changed = {}
    for position, word in enumerate(words):
        before = os.path.basename(words[position - 1]) if position else ""
        # The shell, and any Python that it starts, have hooks for these.
        if starts_shell and (
            word.endswith((".sh", ".bash", ".py")) or before == "bash" or "clusterq_text" in before
        ):
            continue
        for path in (word, word.partition("=")[2]):
            if path and files.changed_at(path):
                changed[position] = path
                break
    return changed


class _StandInFolder:
    def __init__(self, files: FrozenFiles, real: str, parent: str) -> None:
        self._files = files
        self._real = real
        self.path = os.path.join(tempfile.mkdtemp(dir=parent), os.path.basename(real))
        self._times: dict[str, int] = {}
        os.mkdir(self.path)
        for name in os.listdir(real)[:_MOST_LINKS] if is_there(real) else ():
            self.add(name)

    def add(self, name: str) -> None:
        real, stand_in = f"{self._real}/{name}", f"{self.path}/{name}"
        if os.path.lexists(stand_in):
            return
        copy = self._files.changed_at(real)
        if not copy:
            os.symlink(real, stand_in)
            return
        shutil.copy2(copy, stand_in)
        os.chmod(stand_in, os.stat(copy).st_mode | 0o200)
        self._times[name] = os.stat(stand_in).st_mtime_ns

    def hand_back(self) -> None:
        for entry in list(os.scandir(self.path)):
            real = f"{self._real}/{entry.name}"
            if entry.is_symlink() and os.readlink(entry.path) == real:
                continue
            if entry.stat(follow_symlinks=False).st_mtime_ns != self._times.get(entry.name):
                self._files.keep(real)
                self._files.note_write(real)
                os.makedirs(self._real, exist_ok=True)
                shutil.move(entry.path, real)
        shutil.rmtree(os.path.dirname(self.path))


def run_with_frozen_arguments(code: str, words: "list[str]") -> int:
    files, parent = FrozenFiles(code), os.path.dirname(code) + "/arguments"
    os.makedirs(parent, exist_ok=True)
    folders: dict[str, _StandInFolder] = {}
    for position, path in changed_arguments(files, words).items():
        real = os.path.realpath(os.path.dirname(path))
        if real not in folders:
            folders[real] = _StandInFolder(files, real, parent)
        name = os.path.basename(path)
        folders[real].add(name)
        words[position] = f"{words[position][: -len(path)]}{folders[real].path}/{name}"
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    program = subprocess.Popen(words, close_fds=False)
    signal.signal(signal.SIGTERM, lambda *_: program.terminate())
    status = program.wait()
    for folder in folders.values():
        folder.hand_back()
    return status if status >= 0 else 128 - status
