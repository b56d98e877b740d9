"""Reading a growing log by polling, which is all that works on NFS."""

import os
from contextlib import closing
from pathlib import Path

from clusterq.logs.bars import BarHolder, collapse_bars
from clusterq.logs.lines import MAX_LINE_BYTES, LogLine, parse_line, parse_piece
from clusterq.logs.pieces import Joiner
from clusterq.logs.reader import LogFile

_CHUNK_BYTES = 1024 * 1024
_CUT = b" [line cut] "
# More than a line's labels take, or a character or an escape code.
_MARGIN_BYTES = 128


class LogFollower:
    """A reader that gives each line once. The file may not exist yet, and may be truncated or replaced.

    An overlong line loses its middle, unless `whole_lines` is set: then it comes in pieces. A progress bar
    comes once, when it is over; until then it is among the `unfinished_lines`.
    """

    def __init__(
        self, path: Path, offset: int = 0, stop: int | None = None, *, whole_lines: bool = False
    ) -> None:
        self.path = path
        self.at_end = False
        self.stop = stop
        self.offset = offset
        self._whole_lines = whole_lines
        self._file = LogFile(path)
        self._has_existed = False
        self._unfinished = b""
        self._last_piece: LogLine | None = None
        self._joiner, self._bars = Joiner(), BarHolder()
        # How many bytes the joiner has had.
        self._joined = 0

    def read(self, *, is_complete: bool = False) -> list[LogLine]:
        """Return the next whole lines, a megabyte or two at most. Call again until `at_end`.

        With `is_complete`, nothing more will be written, so the end of the file also ends its last lines.
        """
        lines = self._next_lines()
        is_last = is_complete and self.at_end
        if is_last:
            lines += self._rest(self._joiner)
            self._unfinished, self._last_piece = b"", None
        return self._bars.pass_on(lines, is_last=is_last)

    def _next_lines(self) -> list[LogLine]:
        chunk = self._next_chunk()
        self.at_end = len(chunk) < _CHUNK_BYTES
        *whole, self._unfinished = (self._unfinished + chunk).split(b"\n")
        if not self._whole_lines:
            self._unfinished = _shortened(self._unfinished)
            whole = [_shortened(raw) for raw in whole]
        lines = []
        for raw in whole:
            if self._last_piece:
                lines.append(self._parse(raw))
            else:
                lines += [parse_line(line) for _, line in self._joiner.feed(self._joined, raw)]
            self._joined += len(raw) + 1
        if len(self._unfinished) > _CHUNK_BYTES:
            lines += self._take_piece()
        return lines

    def _parse(self, raw: bytes) -> LogLine:
        before, self._last_piece = self._last_piece, None
        return parse_piece(raw, before.rank) if before else parse_line(raw)

    def _take_piece(self) -> list[LogLine]:
        """Hand out most of a line that is too long to hold, cut outside any escape code or character."""
        raw = self._unfinished
        redrawn_at = raw.rfind(b"\r", 0, -1)
        if redrawn_at > _MARGIN_BYTES:
            # A progress bar: its label and its last state are all that would be shown.
            self._unfinished = raw[:_MARGIN_BYTES] + raw[redrawn_at:]
            return []
        cut = raw.rfind(b"\x1b", -_MARGIN_BYTES)
        if cut < 0:
            cut = len(raw) - 1
            while raw[cut] & 0xC0 == 0x80 and cut > len(raw) - _MARGIN_BYTES:  # Inside a UTF-8 character.
                cut -= 1
        self._last_piece, self._unfinished = self._parse(raw[:cut])._replace(goes_on=True), raw[cut:]
        return [self._last_piece]

    def unfinished_lines(self) -> list[LogLine]:
        """Return the bars that are still being redrawn, and the lines that have no newline yet."""
        lines = self._bars.held + self._rest(self._joiner.copy())
        return [line for line in collapse_bars(lines).values() if line.plain.strip()]

    def _rest(self, joiner: Joiner) -> list[LogLine]:
        if self._last_piece:
            return [parse_piece(self._unfinished, self._last_piece.rank)]
        joined = joiner.feed(self._joined, self._unfinished, has_newline=False) if self._unfinished else []
        return [parse_line(line) for _, line in sorted(joined + joiner.flush())]

    def _next_chunk(self) -> bytes:
        # A job may send its log to /dev/null.
        if not self._has_existed and os.path.realpath(self.path) == os.devnull:
            return b""
        with closing(self._file) as file:
            is_same_file = file.reopen()
            if not file.exists:
                return b""
            if file.size < self.offset or (self._has_existed and not is_same_file):
                self.offset, self._unfinished, self._last_piece = 0, b"", None
            self._has_existed = True
            end = self.offset + _CHUNK_BYTES
            if self.stop is not None:
                end = min(end, self.stop)
            chunk = file.read(self.offset, end)
        self.offset += len(chunk)
        return chunk


def _shortened(raw: bytes) -> bytes:
    """Keep both ends of an overlong line: its label is at the start, and a progress bar's state at the end."""
    if len(raw) <= MAX_LINE_BYTES:
        return raw
    return raw[: MAX_LINE_BYTES // 2] + _CUT + raw[-MAX_LINE_BYTES // 4 :]
