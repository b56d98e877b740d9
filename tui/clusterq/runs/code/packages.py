"""The packages of a job's environment."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clusterq.runs.code.in_job.clusterq_frozen import installed
from clusterq.runs.code.record import CodeRecord
from clusterq_ptq.spec import run_files


class Packages(NamedTuple):
    environment: str
    versions: dict[str, str]
    # False if this is how the environment was at the submit.
    seen_by_job: bool


def _site_folders(prefix: Path) -> list[str]:
    folders = list(prefix.glob("lib/python3*/site-packages"))
    if folders and not (prefix / "pyvenv.cfg").exists():
        # Outside a venv, what `pip install --user` put there comes first.
        folders.insert(0, Path.home() / ".local" / folders[0].relative_to(prefix))
    return list(dict.fromkeys(os.path.realpath(folder) for folder in folders))


def packages_in(prefix: Path) -> dict[str, str]:
    return installed.versions(_site_folders(prefix))


def editable_folders(prefix: Path) -> list[str]:
    """Return the folders outside an environment from which it imports. clusterq's own is none of a job's code."""
    folders = []
    for site in _site_folders(prefix):
        for record in Path(site).glob("*.dist-info/direct_url.json"):
            if not record.parent.name.startswith("clusterq-"):
                folders.append(installed.editable_folder(str(record.parent)))
        for path_file in Path(site).glob("*.pth"):
            if path_file.stem.endswith("clusterq"):
                continue
            with suppress(OSError):
                folders += [
                    line for line in os.fsdecode(path_file.read_bytes()).splitlines() if line[:1] == "/"
                ]
    found = []
    for folder in dict.fromkeys(os.path.realpath(folder) for folder in folders if os.path.isdir(folder)):
        if not folder.endswith("-packages") and not Path(folder).is_relative_to(prefix.resolve()):
            found.append(folder)
    return found


def packages_of(record: CodeRecord) -> Packages:
    """Return what the job found installed or, until it has looked, what the submit did.

    A job may start several Pythons. The one with the most packages is taken for the program's.
    """
    seen = []
    for path in sorted((record.run_dir / run_files.INSTALLED).glob("*.txt")):
        with suppress(OSError):
            if parsed := installed.parse(path.read_bytes()):
                seen.append(Packages(*parsed, seen_by_job=True))
    if not seen:
        return Packages(record.environment, record.packages, seen_by_job=False)
    return max(seen, key=lambda found: (found.environment == record.environment, len(found.versions)))
