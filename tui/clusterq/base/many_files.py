"""Work on many small files. On NFS that is mostly waiting, but on a quick disk threads get in one another's way."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_THREADS = 16
_FILES_TIMED = 15
_SLOW_FILE_SECONDS = 0.0005


def for_each_file(work: Callable[[Item], None], items: Sequence[Item]) -> None:
    """Do the work on each item: in threads, if most of the first few are slow."""

    def work_through(some: Sequence[Item]) -> None:
        for item in some:
            work(item)

    slow_count, rest = 0, items[_FILES_TIMED:]
    for item in items[:_FILES_TIMED]:
        started = time.perf_counter()
        work(item)
        slow_count += time.perf_counter() - started >= _SLOW_FILE_SECONDS
    if not rest or 2 * slow_count < _FILES_TIMED:
        work_through(rest)
        return
    from concurrent.futures import ThreadPoolExecutor

    # A folder takes one new file at a time, so each thread gets a stretch of neighbours.
    size = len(rest) // _THREADS + 1
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work_through, [rest[start : start + size] for start in range(0, len(rest), size)]))
