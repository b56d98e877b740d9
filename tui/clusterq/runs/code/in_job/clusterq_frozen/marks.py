"""The traces of files that jobs have written. All of a user's frozen jobs in one runs folder share them."""

import os
import time
from _io import open
from posix import stat

from .places import suffix_of

# A process that writes more files than this marks the rest by pattern, such as `images/*.png`.
_MOST_SINGLE_MARKS = 200
_SECONDS_BETWEEN_RENEWALS = 1


def is_visitor() -> bool:
    """Tell whether this process was started from `clusterq shell`, which must not change the job."""
    return os.environ.get("CLUSTERQ_VISITS_JOB") == os.environ.get("SLURM_JOB_ID", "")


class Marks:
    def __init__(self, runs_dir: str) -> None:
        self._folder = f"{runs_dir}/.written-{os.environ.get('SLURM_JOB_UID', '')}"
        # When this process last left each.
        self._own: dict[str, float] = {}

    def leave(self, real: str, is_frozen: bool) -> None:
        if not is_frozen and real not in self._own and len(self._own) >= _MOST_SINGLE_MARKS:
            real = _pattern_of(real)
        now = time.monotonic()
        if real in self._own and now - self._own[real] < _SECONDS_BETWEEN_RENEWALS:
            return
        self._own[real] = now
        if is_visitor():
            return
        try:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            # It is empty, so that a full disk still has room for it.
            open(self._path_of(real), "wb").close()
            os.utime(self._path_of(real))
        except OSError:
            # This process at least knows.
            pass

    def has(self, real: str, since: float) -> bool:
        if real in self._own:
            return True
        try:
            return stat(self._path_of(real)).st_mtime >= since
        except OSError:
            return False

    def has_pattern(self, real: str, since: float) -> bool:
        return self.has(_pattern_of(real), since)

    def _path_of(self, real: str) -> str:
        return f"{self._folder}/{file_name_for(real)}"


def file_name_for(text: str) -> str:
    # The remainder by a large prime: a hash that needs no import.
    return f"{int.from_bytes(os.fsencode(text), 'big') % (2**127 - 2721):032x}"


def _pattern_of(real: str) -> str:
    return f"{os.path.dirname(real)}/*{suffix_of(real)}"
