"""Where a log's last lines lie. It is searched from its end, so its size does not matter."""

from collections.abc import Sequence
from pathlib import Path

from clusterq.logs.bars import bar_in
from clusterq.logs.lines import LogLine
from clusterq.logs.pieces import REACH_BYTES
from clusterq.logs.reader import Block, LogFile
from clusterq.logs.selection import Selection

# A line or a bar may be counted on both sides of a block's edge.
_SPARE_LINES = 2


def spans_of_tail(path: Path, within: Sequence[range], count: int, rank: int | None) -> list[range]:
    """Return ranges of bytes, in order, that hold at least the last lines of a rank or of all.

    The stretches in which the rank says nothing are left out, so that nobody has to parse them.
    """
    wanted = Selection(frozenset() if rank is None else frozenset([rank]))
    spans: list[range] = []
    missing = count + _SPARE_LINES
    with LogFile(path) as file:
        for bounds in reversed(within):
            end = min(bounds.stop, file.size)
            while end > bounds.start and missing > 0:
                block = file.block_before(end)
                if block.start < bounds.start:
                    block = Block(bounds.start, end, block.data[bounds.start - block.start :])
                lines = wanted.lines_of(file, block)
                missing -= sum(_is_there_to_stay(line) for _, line in lines)
                if lines:
                    start = max(_lead_in(file, block.start), bounds.start)
                    stop = spans.pop().stop if spans and spans[-1].start <= end else end
                    spans.append(range(start, stop))
                end = block.start
    return spans[::-1]


def _is_there_to_stay(line: LogLine) -> bool:
    """A later block may redraw a bar, or show that a blank line was only a bar's carriage return."""
    if not line.plain.strip():
        return not line.label
    bar = bar_in(line.plain)
    return not bar or bar.is_full


def _lead_in(file: LogFile, offset: int) -> int:
    """Return the start of a line early enough for the pieces of a line that a launcher has cut."""
    if offset <= REACH_BYTES:
        return 0
    skipped = file.read(offset - REACH_BYTES, offset).find(b"\n") + 1
    return offset - REACH_BYTES + skipped if skipped else offset
