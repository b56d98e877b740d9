"""One row of a log as lines on the screen: coloured, with a search's matches, and shifted or wrapped."""

import re
from functools import lru_cache
from itertools import pairwise

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

from clusterq.app.widgets.text_pane import CONSOLE
from clusterq.logs.folding import LogRow

_RANK_COLOURS = ("cyan", "magenta", "blue", "green", "yellow")
_TAB_CELLS = 8
MARK, NO_MARK = Segment("▶", Style.parse("bold yellow")), Segment(" ", Style())


def whole_line(row: LogRow, highlight: str) -> Strip:
    """Each rank's label has a colour. That of a line which several ranks repeat is dim."""
    colour = "dim"
    if len(row.ranks) == 1:
        colour = _RANK_COLOURS[(row.line.rank or 0) % len(_RANK_COLOURS)]
    return _styled(row.label, colour, row.line.text, highlight)


def wrapped(line: Strip, width: int) -> list[Strip]:
    # The cuts are not at multiples of the width, which may fall inside a wide character.
    cuts = [0]
    for piece in chop_cells(line.text, width) or [""]:
        cuts.append(cuts[-1] + cell_len(piece))
    return [line.crop(start, end) for start, end in pairwise(cuts)]


def match_column(row: LogRow, highlight: str) -> int:
    """Return the cell at which the row's first match begins, or 0. Lower case matches either case."""
    text = row.label + row.line.plain.expandtabs(_TAB_CELLS)
    searched = text.lower() if highlight.islower() else text
    start = max(searched.find(highlight), 0)
    return cell_len(text[:start])


@lru_cache(maxsize=200)
def _styled(label: str, colour: str, line: str, highlight: str) -> Strip:
    text = Text.from_ansi(line) if "\x1b" in line else Text(line)
    text.expand_tabs(_TAB_CELLS)
    if highlight:
        flags = re.IGNORECASE if highlight.islower() else 0
        text.highlight_regex(re.compile(re.escape(highlight), flags), "reverse yellow")
    segments = Text.assemble((label, colour), text).render(CONSOLE)
    return Strip([Segment(segment.text, segment.style or Style()) for segment in segments])
