"""The job list, drawn while Textual is still being imported. The app's first frame then takes its place."""

import os
import sys
import termios
import threading
import time
import tty
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Self

from clusterq.app.jobs.cells import JobCells
from clusterq.app.jobs.columns import column_widths, job_columns, list_title
from clusterq.app.jobs.feed import QueueSnapshot
from clusterq.app.jobs.rows import foremost, in_order, rows_of
from clusterq.app.widgets.spans import Cell, fit
from clusterq.app.widgets.table import TALL, joined, lay_out
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.jobs import Job

ENTER_ALTERNATE_SCREEN = "\x1b[?1049h"
_LEAVE_ALTERNATE_SCREEN = "\x1b[?1049l"
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_CLEAR = "\x1b[2J"
_ATTRIBUTES = {"bold": "1", "dim": "2"}
_COLOURS = {"red": "31", "green": "32", "yellow": "33", "blue": "34", "magenta": "35", "cyan": "36"}
# The list's share of a tall screen, as in app.tcss.
_SHARE_OF_TALL = 0.55
_LEAST_WIDTH, _LEAST_HEIGHT = 20, 8


class FirstPaint:
    """While it is open, keys wait in the terminal, unechoed and unchanged, for the app to read them."""

    def __init__(self, columns: Sequence[str] | None, *, is_wanted: bool) -> None:
        self._columns = columns
        self._lock = threading.Lock()
        self._is_painted = False
        self._is_closed = not is_wanted

    def __enter__(self) -> Self:
        self._modes = termios.tcgetattr(sys.stdin)
        modes = termios.tcgetattr(sys.stdin)
        # No echo and no line editing. Enter stays a carriage return, and Ctrl-S stays a key.
        modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
        modes[tty.IFLAG] &= ~(termios.ICRNL | termios.IXON)
        termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        return self

    def __exit__(self, *_: object) -> None:
        # After a hang-up there is no terminal to restore.
        if sys.stdin.isatty():
            if self.hand_over():
                _write(_LEAVE_ALTERNATE_SCREEN + _SHOW_CURSOR)
            termios.tcsetattr(sys.stdin, termios.TCSANOW, self._modes)

    def paint_queued(self, queued: list[Job]) -> None:
        """Draw what squeue gave. Ended jobs from the run directories, and the counts, are still to come."""
        if self._is_closed:
            return
        jobs = foremost(queued, os.get_terminal_size(sys.stderr.fileno()).lines)
        rows = rows_of(TrackedJob(job, None, "squeue") for job in jobs)
        self._paint(QueueSnapshot(rows), "My jobs")

    def paint_all(self, read: Future[QueueSnapshot]) -> None:
        if not read.exception() and not self._is_closed:
            self._paint(read.result(), list_title(read.result()))

    def _paint(self, queue: QueueSnapshot, title: str) -> None:
        width, height = os.get_terminal_size(sys.stderr.fileno())
        if not queue.rows or width < _LEAST_WIDTH or height < _LEAST_HEIGHT:
            return
        text = ""
        for number, line in enumerate(_lines(queue, title, self._columns, width, height), 1):
            text += _go_to_line(number) + _styled(line, width)
        with self._lock:
            if self._is_closed:
                return
            if not self._is_painted:
                text = ENTER_ALTERNATE_SCREEN + _HIDE_CURSOR + _CLEAR + text
            _write(text)
            self._is_painted = True

    def hand_over(self) -> bool:
        """Paint no more, and tell whether the alternate screen is now the caller's to leave."""
        with self._lock:
            was_painted = self._is_painted
            self._is_painted, self._is_closed = False, True
        return was_painted


def _go_to_line(number: int) -> str:
    return f"\x1b[{number}H"


def _write(text: str) -> None:
    # Textual draws on stderr too.
    sys.stderr.write(text)
    sys.stderr.flush()


def _lines(
    queue: QueueSnapshot, title: str, chosen: Sequence[str] | None, width: int, height: int
) -> list[Cell]:
    """Return the top bar and the list in its box, where the app's first frame will have them."""
    # Less the top bar and the footer.
    box_height = height - 2
    if height >= TALL:
        box_height = int(box_height * _SHARE_OF_TALL)
    # Less two borders, and the heading.
    rows = in_order(queue.rows, "state")[: box_height - 3]
    # Two borders, and a scrollbar.
    room = width - 3
    columns = job_columns(queue, column_widths(queue, chosen, room), JobCells(time.time()))
    layout = lay_out(columns, room)
    table = [joined([[(column.title, "bold dim")] for column in columns], layout)]
    for row in rows:
        table.append(joined([column.cell(row) for column in columns], layout))
    heading, edge = f" {title} ", ("│", "blue")
    return [
        [(" clusterq ", "bold blue")],
        [("╭─", "blue"), (heading, "bold"), ("─" * (width - len(heading) - 3) + "╮", "blue")],
        *([edge, *fit(spans, width - 2), edge] for spans in table),
        [("╰" + "─" * (width - 2) + "╯", "blue")],
    ]


def _styled(line: Cell, width: int) -> str:
    """Turn the styles into escape codes."""
    known = _ATTRIBUTES if "NO_COLOR" in os.environ else _ATTRIBUTES | _COLOURS
    styled = ""
    for text, style in fit(line, width):
        codes = ";".join(known[word] for word in style.split() if word in known)
        styled += f"\x1b[{codes}m{text}\x1b[0m" if codes else text
    return styled
