"""Starts a daemon, and reaps whatever it and its descendants orphan.

    python reaper.py ENVIRONMENT_AS_JSON PROGRAM ARGUMENT...

A job ends when its process group is empty, and a zombie stays in its group. The first process of a container,
often `sleep` or `tail`, reaps none, so every job would hang at its end and then drain its node.
"""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import suppress

# From linux/prctl.h.
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def main() -> int:
    """Return when the daemon has detached itself. A child stays behind for as long as it has children."""
    reading, writing = os.pipe()
    if os.fork():
        os.close(writing)
        has_started = os.read(reading, 1)
        return 0 if has_started else 1
    os.setsid()
    adopt_orphans()
    if subprocess.call(sys.argv[2:], env=json.loads(sys.argv[1])) == 0:
        os.write(writing, b"1")
    os.close(writing)
    os.chdir("/")
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return 0


if __name__ == "__main__":
    sys.exit(main())
