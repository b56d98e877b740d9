"""Finding the TensorBoard event files of one job, without walking a file system."""

import os
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"events\.out\.tfevents\.(\d{9,11})\.([^.]+)")
_LIKELY_FOLDER = re.compile(
    r"(?i)tensorboard|^tb|runs?\b|logs?\b|out|exp|result|checkpoint|ckpt|version_|work_?dir|summar|save"
)
_PART_OF_A_RUN = re.compile(r"(?i)train(?:ing)?|val(?:id|idation)?|eval|test|(?:rank|node)_?\d+")
_NEVER = frozenset({"site-packages", "node_modules", "__pycache__", "wandb"})
_MAX_FOLDERS = 150
_MAX_ENTRIES = 2000
_MAX_DEPTH = 6
_MAX_FILES = 32
# The clocks of a node and of the controller.
_CLOCK_SKEW_SECONDS = 2


class EventFile(NamedTuple):
    path: Path
    # A writer puts both into the file's name.
    created: int
    host: str

    @property
    def run_folder(self) -> Path:
        folder = self.path.parent
        return folder.parent if _PART_OF_A_RUN.fullmatch(folder.name) else folder


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name


def find_event_files(roots: Iterable[Path], since: float, until: float | None) -> list[EventFile]:
    """Return the files that were created in that time, the oldest first.

    The search is bounded. It takes first the folders that have changed since then, as a new run's folder and
    its parent have, and then those whose names suggest logs. It enters no others below the first level.
    """
    since -= _CLOCK_SKEW_SECONDS
    found: dict[Path, EventFile] = {}
    folders = deque((root, 0) for root in roots)
    seen: set[Path] = set()
    while folders and len(seen) < _MAX_FOLDERS:
        folder, depth = folders.popleft()
        if folder in seen:
            continue
        seen.add(folder)
        for entry in _entries(folder):
            path = Path(entry.path)
            if match := _NAME.match(entry.name):
                if since <= int(match[1]) <= (until or float("inf")) + _CLOCK_SKEW_SECONDS:
                    found[path] = EventFile(path, int(match[1]), match[2])
            elif depth < _MAX_DEPTH and not entry.name.startswith(".") and entry.name not in _NEVER:
                with suppress(OSError):
                    if not entry.is_dir():
                        continue
                    if entry.stat().st_mtime >= since:
                        folders.appendleft((path, depth + 1))
                    elif depth == 0 or any(map(_LIKELY_FOLDER.search, (entry.name, folder.name))):
                        folders.append((path, depth + 1))
    return sorted(found.values(), key=lambda file: (file.created, file.path))[-_MAX_FILES:]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        return list(islice(entries, _MAX_ENTRIES))
    return []


def run_folders(files: list[EventFile]) -> set[Path]:
    """Return the folder of each run. One inside another's holds that run's hyperparameters or the like."""
    folders = {file.run_folder for file in files}
    return {folder for folder in folders if folders.isdisjoint(folder.parents)}
