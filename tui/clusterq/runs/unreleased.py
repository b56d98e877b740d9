"""The mark of a job that an all-or-none submit has put on hold, and has yet to release.

It is written before sbatch is called, and removed after the release. So one that outlives its submit tells a job that
was left behind from one that the user holds.
"""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.base.stored import has_fields
from clusterq_ptq.spec import run_files

# A process on another login node cannot be seen. It is taken for dead once it has written nothing for this long.
_SILENT_SECONDS = 300


class Mark(NamedTuple):
    # The same for all the jobs of one submit.
    submit: str
    # Whether Slurm had accepted all of them.
    is_whole: bool
    written: float
    host: str
    # The process that submits, or 0 once it has given up.
    pid: int

    @property
    def may_go_on(self) -> bool:
        if self.pid <= 0 or time.time() - self.written > _SILENT_SECONDS:
            return False
        return self.host != socket.gethostname() or Path(f"/proc/{self.pid}").exists()


def write_mark(script: str, submit: str, *, is_whole: bool = False, goes_on: bool = True) -> None:
    mark = Mark(submit, is_whole, time.time(), socket.gethostname(), os.getpid() if goes_on else 0)
    write_json(_path(script), mark._asdict())


def remove_mark(script: str) -> None:
    with suppress(OSError):
        _path(script).unlink()


def read_mark(script: str) -> Mark | None:
    """Return the mark of the job with this script. A damaged one reads as none."""
    with suppress(ClusterqError):
        stored = read_json(_path(script)) or {}
        if has_fields(stored, Mark.__annotations__):
            return Mark(*(stored[name] for name in Mark._fields))
    return None


def _path(script: str) -> Path:
    return Path(script).with_name(run_files.UNRELEASED)
