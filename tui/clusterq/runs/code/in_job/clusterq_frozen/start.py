"""What every Python of the job does before it runs its program."""

import os

from . import imports, installed, opening, savers
from .files import FrozenFiles
from .marks import is_visitor
from .overwrites import Overwrites


def start(code: str) -> None:
    is_first_rank = os.environ.get("SLURM_PROCID", "0") == os.environ.get("RANK", "0") == "0"
    # The set-up may be about to install some.
    if is_first_rank and not is_visitor() and "CLUSTERQ_CODE_SETUP" not in os.environ:
        installed.record(os.path.dirname(code) + "/installed")
    files = FrozenFiles(code)
    if files:
        imports.install(files)
        overwrites = Overwrites(files, os.path.dirname(code))
        opening.install(files, overwrites)
        if overwrites.is_watching:
            savers.install(overwrites)
