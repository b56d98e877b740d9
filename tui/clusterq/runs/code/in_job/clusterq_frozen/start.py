"""What every Python of the job does before it runs its program."""

import os

from . import imports, installed, opening
from .files import FrozenFiles


def start(code: str) -> None:
    if os.environ.get("SLURM_PROCID", "0") == "0" and os.environ.get("RANK", "0") == "0":
        installed.record(os.path.dirname(code) + "/installed")
    files = FrozenFiles(code)
    if files:
        imports.install(files)
        opening.install(files)
