"""Reading a growing log by polling, which is all that works on NFS."""

import os
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.logs.lines import MAX_LINE_BYTES, LogLine, parse_line

_CHUNK_BYTES = 1024 * 1024
_CUT = b" [line cut] "


class LogFollower:
    """Gives each line once. The file may not exist yet, and may be truncated or replaced."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.at_end = False
        self._offset = offset
        self._inode: int | None = None
        self._unfinished = b""

    def read(self) -> list[LogLine]:
        """The next whole lines, a megabyte at most. Call again until `at_end`."""
        chunk = self._next_chunk()
        self.at_end = len(chunk) < _CHUNK_BYTES
        *whole, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = _shortened(rest)
        return [parse_line(_shortened(raw)) for raw in whole]

    def unfinished_line(self) -> LogLine | None:
        """What follows the last newline, such as a progress bar."""
        return parse_line(self._unfinished) if self._unfinished else None

    def take_rest(self) -> list[LogLine]:
        """For when nothing more will be written: the last line, if it has no newline."""
        last, self._unfinished = self.unfinished_line(), b""
        return [last] if last else []

    def _next_chunk(self) -> bytes:
        try:
            # Opened anew each time: NFS looks for new content only on open.
            with self.path.open("rb") as file:
                stat = os.fstat(file.fileno())
                if stat.st_size < self._offset or self._inode not in (None, stat.st_ino):
                    self._offset, self._unfinished = 0, b""
                self._inode = stat.st_ino
                file.seek(self._offset)
                chunk = file.read(_CHUNK_BYTES)
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise ClusterqError(f"Cannot read the log {self.path}: {error.strerror}.") from error
        self._offset += len(chunk)
        return chunk


def _shortened(raw: bytes) -> bytes:
    """Both ends of an overlong line: its label is at the start, and a progress bar's state at the end."""
    if len(raw) <= MAX_LINE_BYTES:
        return raw
    return raw[: MAX_LINE_BYTES // 2] + _CUT + raw[-MAX_LINE_BYTES // 4 :]


def read_tail(path: Path, size: int) -> bytes:
    """The last bytes of a log; nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - size, 0))
            return file.read(size)
    except OSError:
        return b""
