"""Work for several cores, in a command. The app must not use it: a process with threads cannot safely fork."""

import os
import signal
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# The login node is shared.
_MOST_PROCESSES = 4
_ITEMS_AT_A_TIME = 25

# A child finds its work here, as it was at the fork, so only the results are ever pickled.
_work: list[Callable[[int], Any]] = []


def map_in_processes(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return the results in the order of the items."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    _work[:] = [lambda index: function(items[index])]
    count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    # Ctrl-C ends the children without a word, and the parent reports it.
    quietly = (signal.SIGINT, signal.SIG_DFL)
    with ProcessPoolExecutor(count, get_context("fork"), signal.signal, quietly) as pool:
        return list(pool.map(_do, range(len(items)), chunksize=_ITEMS_AT_A_TIME))


def _do(index: int) -> Any:
    return _work[0](index)
