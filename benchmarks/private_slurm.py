"""A sandbox for one benchmark."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from clusterq.sandbox.lifecycle import Sandbox


@contextlib.contextmanager
def private_slurm() -> Iterator[Sandbox]:
    """Start a sandbox, and enter an empty project with settings and run directories of its own."""
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(Path(folder, "sandbox"))
        try:
            sandbox.up(print)
            os.environ |= sandbox.environ()
            os.environ |= {f"XDG_{kind}_HOME": f"{folder}/{kind}" for kind in ("STATE", "CONFIG", "CACHE")}
            Path(folder, "project").mkdir()
            with contextlib.chdir(Path(folder, "project")):
                yield sandbox
        finally:
            sandbox.down()
