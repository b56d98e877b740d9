"""New folders named NAME, NAME-2 and so on."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from clusterq.base.errors import ClusterqError


def unused_folders(plain: Path) -> Iterator[Path]:
    for number in count(1):
        folder = plain if number == 1 else plain.with_name(f"{plain.name}-{number}")
        if not os.path.lexists(folder):
            yield folder


def take_folder(folder: Path, what: str, fix: str) -> bool:
    """Make the folder, which only one of several processes can do, and tell whether this one did."""
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    except OSError as error:
        raise ClusterqError(f"Cannot make the {what} {folder}: {error.strerror}.", fix) from error
    return True
