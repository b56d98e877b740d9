"""For up to a minute, an NFS client remembers that a name was missing. Opening its folder makes it ask again."""

import contextlib
import os
from pathlib import Path


def forget_absence(path: Path) -> None:
    """Make a path that another node has just created visible on this one."""
    for folder in reversed(path.parents):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
