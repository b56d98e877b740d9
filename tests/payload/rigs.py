"""Conditions for a run on several ranks. Each is entered on every rank, around that one run."""

import contextlib
import errno
from unittest.mock import patch


def nothing(ranks, options):
    return contextlib.nullcontext()


def last_rank_cannot_read_the_export(ranks, options):
    from clusterq_ptq.weights import checkpoint

    def safe_open(path, *args, real=checkpoint.safe_open):
        if path.parent.name == "checkpoint" and ranks.rank == ranks.world_size - 1:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return real(path, *args)

    return patch.object(checkpoint, "safe_open", safe_open)
