"""Where a path leads in fact. These functions go past the hook's stand-ins."""

import os
from posix import getcwd, readlink, stat

_MOST_REMEMBERED = 50_000
_MOST_LINKS = 40
# Paths without a link in them. Links are read each time, since a job may point them elsewhere.
_plain = {""}


def real_place(path: str) -> str:
    """Resolve the links among a file's folders. The file itself may stay a link."""
    folder, _, name = _absolute(path).rstrip("/").rpartition("/")
    return f"{_resolved(folder, 0)}/{name}"


def real_path(path: str) -> str:
    """Do as `os.path.realpath`, which asks the file system about every part of every path."""
    return _resolved(_absolute(path), 0) or "/"


def _absolute(path: str) -> str:
    if path.startswith("/"):
        return path
    try:
        return f"{getcwd()}/{path}"
    except OSError:
        # The working folder is gone, and the program's own call will say so.
        return f"/proc/self/cwd/{path}"


def _resolved(path: str, links: int) -> str:
    if path in _plain:
        return path
    above, _, name = path.rpartition("/")
    folder = _resolved(above, links)
    if name in ("", "."):
        return folder
    if name == "..":
        return folder.rpartition("/")[0]
    place = f"{folder}/{name}"
    if place in _plain or links > _MOST_LINKS:
        return place
    try:
        target = readlink(place)
    except FileNotFoundError:
        return place
    except OSError:
        if len(_plain) > _MOST_REMEMBERED:
            _plain.intersection_update({""})
        _plain.add(place)
        return place
    return _resolved(os.path.join(f"{folder}/", target), links + 1)


def is_there(path: str) -> bool:
    """Tell whether a path exists in fact. `os.path.exists` also finds a deleted file that the copy has."""
    try:
        stat(path)
    except OSError:
        return False
    return True


def suffix_of(path: str) -> str:
    _, dot, suffix = path.rpartition("/")[2].rpartition(".")
    return dot + suffix if dot else ""
