"""The files that a script hands its work to: other shell scripts, accelerate's configuration, Python programs.

A file is opened only where its path is certain and the job is not about to change it. Nothing is ever run.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from clusterq.sbatch.launchers import find_launcher
from clusterq.sbatch.shell.model import UNKNOWN_MARK, Command, Shell, Trace, Word, without_marks
from clusterq.sbatch.shell.wrappers import PYTHON, SHELLS

SETS_UP_SOFTWARE = re.compile(r"activate|conda|mamba|\.bashrc|\.bash_profile|/etc/profile|modules?\b|lmod")
_MAX_BYTES = 128 * 1024
_SUBMIT_FOLDER = "SLURM_SUBMIT_DIR"
# These leave a file that they name as it is.
_ONLY_LOOK = ("", "echo", "printf", "cat", "test", "[", "chmod", "ls")
# Unlike other engines, these show the job's own folders in the container.
_SHARE_FOLDERS = ("apptainer", "singularity")


class CalledFile(NamedTuple):
    path: Path
    # As the script names it.
    word: Word
    text: str


def script_of(command: Command) -> Word | None:
    """Return the word that may name a shell script which the command runs or sources."""
    if command.name in (*SHELLS, "source", "."):
        return next(
            (word for word in command.program[1:] if not re.fullmatch(r"-.*|pipefail", word.text)), None
        )
    is_path = command.program and "/" in command.program[0].text and not command.name.endswith(".py")
    return command.program[0] if is_path and not PYTHON.fullmatch(command.name) else None


def python_file_of(command: Command) -> Word | None:
    """Return the Python file that the command runs without a launcher."""
    if PYTHON.fullmatch(command.name):
        words = [word for word in command.program[1:] if word.text != "-u"]
    else:
        words = list(command.program)
    return words[0] if words and words[0].text.endswith(".py") and not find_launcher(command) else None


def read_text(path: Path) -> str | None:
    """Return None for whatever is not a small text file. A pipe is not opened, since reading it would wait."""
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError:
        return None
    if b"\0" in raw or len(raw) > _MAX_BYTES:
        return None
    return without_marks(raw.decode("utf-8-sig", errors="replace"))


class CalledFiles:
    def __init__(self, trace: Trace, workdir: Path) -> None:
        self._trace = trace
        self._folders = dict(self._working_folders(workdir))
        # A command that is given a file's name, as `cp` or `sed -i` is, may change the file.
        self._named_by_others = set()
        for command in trace.commands:
            for word in self._may_change(command):
                value = word[word.text.rfind("=") + 1 :]
                self._named_by_others.add(trace.file_name(value))

    def for_the_walk(self) -> Iterator[CalledFile]:
        """Yield the shell scripts and configurations that the walk met and does not have."""
        paths: dict[str, dict[Path | None, Word]] = {}
        for command in self._trace.commands:
            word = _configuration_of(command) or (None if command.inner else script_of(command))
            is_set_up = command.sources_a_file and word and SETS_UP_SOFTWARE.search(word.text)
            if word and not is_set_up and not self._trace.written_file(word):
                paths.setdefault(self._trace.file_name(word), {})[self._path(word, command)] = word
        # The walk knows a file by its name alone, so it cannot be given two of one name.
        for words_by_path in paths.values():
            if len(words_by_path) > 1:
                continue
            path, word = words_by_path.popitem()
            if path and (text := read_text(path)):
                yield CalledFile(path, word, text)

    def program_of(self, command: Command) -> CalledFile | None:
        """Return the Python file that the command runs, if it can be read."""
        word = python_file_of(command)
        if not word or not (path := self._path(word, command)):
            return None
        text = read_text(path)
        return CalledFile(path, word, text) if text else None

    def _path(self, word: Word, command: Command) -> Path | None:
        """Return the file's path, if the job will find there what is there now."""
        name = self._trace.file_name(word)
        if name in self._trace.redirected_to or name in self._named_by_others:
            return None
        if command.in_container and not any(item.basename in _SHARE_FOLDERS for item in command.wrappers):
            return None
        return self._resolved(word, self._folders[command])

    def _may_change(self, command: Command) -> list[Word]:
        if command.name in _ONLY_LOOK or command.inner or find_launcher(command):
            return []
        runs = (script_of(command), python_file_of(command))
        return [word for word in command.program[1:] if word not in runs]

    def _working_folders(self, workdir: Path) -> Iterator[tuple[Command, Path | None]]:
        """Yield each command with the folder that it runs in, or None where that is not certain."""
        folders: dict[Shell, Path | None] = {self._trace.batch: workdir}
        for command in self._trace.commands:
            folder = folders.get(command.shell)
            if command.own_step and "chdir" in command.own_step.request:
                folder = None
            yield command, folder
            if command.inner:
                folders[command.inner] = folder
            if command.name in ("cd", "pushd", "popd") and not command.place.captured:
                is_plain = len(command.program) == 2 and not command.place.conditions
                folders[command.shell] = self._resolved(command.program[1], folder) if is_plain else None

    def _resolved(self, word: Word, folder: Path | None) -> Path | None:
        text = word.text
        if UNKNOWN_MARK.match(text) and text[1:2] in ("", "/"):
            name = self._trace.unknowns_in(text[0], deep=False)[0].name
            known = {"HOME": os.path.expanduser("~"), _SUBMIT_FOLDER: str(Path.cwd()), "PWD": ".", "pwd": "."}
            text = known.get(name, text[0]) + text[1:]
        if UNKNOWN_MARK.search(text):
            return None
        if text.startswith("/"):
            return Path(text)
        return folder / text if folder else None


def _configuration_of(command: Command) -> Word | None:
    launcher = find_launcher(command)
    return launcher.flags.get("config-file") if launcher else None
