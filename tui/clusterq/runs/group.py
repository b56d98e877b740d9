"""A sweep as it is stored. docs/run-directory.md states the format.

Each of its runs is an ordinary run directory, whose run.json names the group, its position and its parameters.
The group's own file is written once. A rerun is a newer run with the same position, so nothing is ever updated.
"""

import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.base.stored import has_type
from clusterq.runs.record import Run
from clusterq.runs.store import default_runs_dir, folder_of, load_entry
from clusterq_ptq.spec import run_files

# A group's folder is named STAMP-ID, and its id NAME-TAG. The folders of its runs hold `-TAG.`.
_GROUP_ID = re.compile(r"[\w.-]+-[0-9a-f]{6}", re.ASCII)
_STAMP_LENGTH = len("20260105-093000-")


class Member(NamedTuple):
    """A run's place in a sweep."""

    group: str
    position: int
    params: dict[str, str]

    @classmethod
    def of(cls, run: Run) -> "Member | None":
        return cls(run.group, run.position, run.params) if run.group else None


@dataclass(frozen=True)
class Group:
    folder: Path
    id: str
    name: str
    created: float
    size: int
    # The parameters' names, in the order in which they were given.
    parameters: list[str]
    # The plan's dotted key, for each parameter that sets one.
    plan_keys: dict[str, str]
    max_running: int | None = None

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / run_files.GROUP
        stored = read_json(path) or {}
        kinds = {
            "id": str,
            "name": str,
            "created": float,
            "size": int,
            "parameters": list[str],
            "plan_keys": dict[str, str],
            "max_running": int | None,
        }
        wrong = [key for key, kind in kinds.items() if not has_type(stored.get(key), kind)]
        if not wrong and (stored.get("max_running") or 1) < 1:
            wrong.append("max_running")
        if wrong:
            raise ClusterqError(
                f"{path} is damaged: {wrong[0]} is missing or wrong.", "Name its runs by their job ids."
            )
        return cls(folder, **{key: stored.get(key) for key in kinds})  # type: ignore[arg-type]

    def lost_positions(self) -> set[int]:
        """Return those of the runs whose directories are gone or damaged."""
        return set(range(self.size)) - {run.position for run in attempts_of(self.id)}

    def lost_in_words(self) -> str:
        lost = len(self.lost_positions())
        told = f"{lost} of the {self.size} runs of {self.id} are left out: their run directories are gone or damaged."
        return told if lost else ""

    def save(self) -> None:
        stored = asdict(self)
        del stored["folder"]
        write_json(self.folder / run_files.GROUP, stored)


def id_of_folder(folder: Path) -> str:
    return folder.name[_STAMP_LENGTH:]


def tag_of(group_id: str) -> str:
    return group_id.rpartition("-")[2]


def find_group(reference: str) -> Group | None:
    """Return the group with that id or folder, or None if the reference is anything else."""
    if reference and os.path.lexists(Path(reference, run_files.GROUP)):
        return Group.load(Path(reference).absolute())
    folder = group_folder(reference)
    return Group.load(folder) if folder else None


def group_folder(group_id: str) -> Path | None:
    """Return the folder of the group with that id, even if its file is damaged."""
    if not _GROUP_ID.fullmatch(group_id):
        return None
    for folder in map(folder_of, _entries_with(group_id)):
        if id_of_folder(folder) == group_id and os.path.lexists(folder / run_files.GROUP):
            return folder
    return None


def attempts_of(group_id: str) -> list[Run]:
    """Return every run of the group, with the attempts that were rerun, by position and then from old to new."""
    runs = []
    for entry in _entries_with(f"-{tag_of(group_id)}."):
        # One damaged run must not hide the others.
        with suppress(ClusterqError):
            run = load_entry(entry)
            if run and run.group == group_id:
                runs.append(run)
    return sorted(runs, key=lambda run: (run.position, run.created))


def runs_of(group_id: str) -> list[Run]:
    """Return the latest attempt of each of the group's runs, in the sweep's order."""
    return list({run.position: run for run in attempts_of(group_id)}.values())


def _entries_with(text: str) -> list[os.DirEntry[str]]:
    """Return the entries of the index with this text in their names."""
    try:
        return [entry for entry in os.scandir(default_runs_dir()) if text in entry.name]
    except OSError:
        return []
