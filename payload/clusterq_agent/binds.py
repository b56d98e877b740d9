"""Finding which of the node's paths a container has mounted. Apptainer itself tells only where they are inside."""

import os
import re
from contextlib import suppress
from typing import List, NamedTuple, Optional

from clusterq_agent.files import read


class _Mount(NamedTuple):
    device: str
    # The path within its file system, and the place at which that is seen.
    root: str
    place: str
    is_read_only: bool


def binds_of(pid: int, places: List[str]) -> List[str]:
    """Return SOURCE:DESTINATION:MODE for each of these places in the process's container."""
    inside = {mount.place: mount for mount in _mounts(str(pid))}
    of_node = _mounts("self")
    binds = []
    for place in filter(inside.__contains__, places):
        source = _source(inside[place], of_node, f"/proc/{pid}/root{place}")
        if source:
            binds.append(f"{source}:{place}:{'ro' if inside[place].is_read_only else 'rw'}")
    return binds


def _source(bind: _Mount, of_node: List[_Mount], seen_inside: str) -> Optional[str]:
    paths = [bind.place]
    for mount in of_node:
        if mount.device == bind.device:
            paths.append(os.path.normpath(os.path.join(mount.place, os.path.relpath(bind.root, mount.root))))
    for path in paths:
        with suppress(OSError):
            if os.path.samefile(path, seen_inside):
                return path
    return None


def _mounts(pid: str) -> List[_Mount]:
    mounts = []
    for line in read(f"/proc/{pid}/mountinfo").splitlines():
        _, _, device, root, place, options = line.split(" ")[:6]
        mounts.append(_Mount(device, _unescaped(root), _unescaped(place), "ro" in options.split(",")))
    return mounts


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match.group(1), 8)), path)
