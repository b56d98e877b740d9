"""Putting together the lines that a launcher has cut up.

torchrun's tee copies whatever a rank has written so far, and puts the rank's label before each such piece, in
the middle of a line too. `srun --label` ends a line when its buffer is full, and labels the rest as a new one.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, Self

from clusterq.logs.bars import WIPE, bar_in
from clusterq.logs.lines import without_codes

# A line is given up as it stands once the log has gone this far past its start. So whoever begins to read
# this far before a place gets the same lines from there on as one who has read everything.
REACH_BYTES = 32 * 1024

_SRUN_BUFFER_BYTES = 1024
_SRUN_LABEL = re.compile(rb" *\d{1,6}: ")
# PyTorch's own prefix may follow the tee's.
_TEE_LABEL = re.compile(rb"(\[(?:rank|default)\d{1,6}\]:)(?:\1 ?)?")
# By how much one state of a bar may be longer than the one before.
_BAR_GROWTH_BYTES = 24
_WIPE = WIPE.encode()

# The offset of a line's last piece, and the line with its label.
Joined = tuple[int, bytes]


class _Held(NamedTuple):
    start: int
    last_piece: int
    line: bytes
    # Whether it is the first part of one state of a bar, which is worth nothing by itself.
    is_cut_bar: bool = False


class Joiner:
    """Takes a log's lines in order, and gives the lines that the ranks wrote."""

    def __init__(self) -> None:
        # By label, the oldest first.
        self._held: dict[bytes, _Held] = {}
        # The labels whose next bare newline is a bar's carriage return, and does not end a held line.
        self._open_bars: set[bytes] = set()

    def copy(self) -> Self:
        other = type(self)()
        other._held, other._open_bars = dict(self._held), set(self._open_bars)
        return other

    @property
    def is_idle(self) -> bool:
        """Tell whether no line is unfinished, so that a whole line would be given back as it is."""
        return not self._held

    def feed(self, offset: int, raw: bytes, *, has_newline: bool = True) -> list[Joined]:
        """Return the lines that this one completes."""
        lines = self._give_up(offset - REACH_BYTES) if self._held else []
        if raw.startswith(b"[") and _TEE_LABEL.match(raw):
            lines += self._from_tee(offset, raw, has_newline)
        elif (self._held or len(raw) > _SRUN_BUFFER_BYTES) and (label := _SRUN_LABEL.match(raw)):
            lines += self._from_srun(offset, label[0], raw[label.end() :])
        else:
            lines.append((offset, raw))
        return lines

    def flush(self) -> list[Joined]:
        """Return the lines that are still unfinished."""
        return self._give_up(None)

    def _give_up(self, started_before: int | None) -> list[Joined]:
        lines = []
        while self._held:
            label, held = next(iter(self._held.items()))
            if started_before is not None and held.start >= started_before:
                break
            del self._held[label]
            if not held.is_cut_bar:
                lines.append((held.last_piece, held.line))
        return lines

    def _from_tee(self, offset: int, raw: bytes, has_newline: bool) -> Iterator[Joined]:
        labels = list(_TEE_LABEL.finditer(raw))
        ends = [label.start() for label in labels[1:]] + [len(raw)]
        for label, end in zip(labels, ends, strict=True):
            at, text = offset + label.start(), raw[label.end() : end]
            is_ended = has_newline and end == len(raw)
            held = self._held.get(label[1])
            is_wipe = text.startswith(_WIPE) and text.isspace()
            owes_newline = label[1] in self._open_bars
            # A rank's stdout and stderr have the same label, and a bar is no part of the other's line.
            if is_wipe or ((held or owes_newline or not is_ended) and _is_bar(text)):
                if is_wipe or not is_ended:
                    self._open_bars.add(label[1])
                else:
                    self._open_bars.discard(label[1])
                yield at, label[0] + text
            elif is_ended and (not held or (owes_newline and not text)):
                if not text:
                    self._open_bars.discard(label[1])
                yield at, label[0] + text
            else:
                line = (held.line if held else label[0]) + text
                if is_ended:
                    del self._held[label[1]]
                    yield at, line
                else:
                    self._held[label[1]] = _Held(held.start if held else at, at, line)

    def _from_srun(self, offset: int, label: bytes, text: bytes) -> Iterator[Joined]:
        is_cut = len(text) == _SRUN_BUFFER_BYTES
        start, held = offset, self._held.get(label)
        if held:
            joined = held.line[len(label) :] + text
            if held.is_cut_bar and b"\r" not in text and not _is_bar(joined):
                # This is the rank's other stream.
                yield offset, label + text
                return
            start, text = held.start, joined
        if not is_cut:
            self._held.pop(label, None)
            yield offset, label + text
            return
        states, _, rest = text.rpartition(b"\r")
        states = states.rstrip(b" \r")
        last_state = states.rpartition(b"\r")[2]
        if _is_bar(last_state) and len(rest) <= len(last_state) + _BAR_GROWTH_BYTES:
            self._held.pop(label, None)
            # A wipe stays with the state that it announces.
            self._held[label] = _Held(offset, offset, label + text[len(states) :], is_cut_bar=True)
            yield offset, label + states
        else:
            self._held[label] = _Held(start, offset, label + text)


def _is_bar(text: bytes) -> bool:
    return bar_in(without_codes(text.rpartition(b"\r")[2].decode(errors="replace"))) is not None
