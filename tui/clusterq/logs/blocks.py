"""Whole lines from any place in a file of any size. Nothing is indexed: a place is a byte offset."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.units import format_bytes

BLOCK_BYTES = 64 * 1024
# A longer line is given in pieces, so that no single read has to search gigabytes for a newline.
PIECE_BYTES = 16 * 1024 * 1024
_SCAN_BYTES = 256 * 1024
_KEPT_OF_EACH_END = 2048
_FINGERPRINT_BYTES = 256


class Block(NamedTuple):
    """Whole lines, or both ends of one overlong line."""

    start: int
    end: int
    data: bytes

    def lines(self) -> Iterator[tuple[int, bytes]]:
        offset = self.start
        if not self.data:
            return
        for raw in self.data.removesuffix(b"\n").split(b"\n"):
            yield offset, raw
            offset += len(raw) + 1


class LogFile:
    """Reads see the file at the size that it had at the last `reopen`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._descriptor: int | None = None
        self._inode = 0
        self._fingerprint = b""

    @property
    def exists(self) -> bool:
        return self._descriptor is not None

    def reopen(self) -> bool:
        """Whether what was read before still holds. NFS looks for new content only on open."""
        self.close()
        size, inode, fingerprint = self.size, self._inode, self._fingerprint
        self.size, self._inode, self._fingerprint = 0, 0, b""
        try:
            # Opening a named pipe would otherwise wait for a writer.
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            status = os.fstat(self._descriptor)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise self._unreadable(error.strerror) from error
        if not stat.S_ISREG(status.st_mode):
            raise self._unreadable("it is not a regular file")
        self.size, self._inode = status.st_size, status.st_ino
        # A file that was emptied may have outgrown its old size by now.
        self._fingerprint = self._read(0, min(_FINGERPRINT_BYTES, self.size))
        return self._inode == inode and self.size >= size and self._fingerprint.startswith(fingerprint)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def block_after(self, start: int) -> Block:
        end = min(start + BLOCK_BYTES, self.size)
        data = self._read(start, end)
        if end == self.size:
            return Block(start, end, data)
        if length := data.rfind(b"\n") + 1:
            return Block(start, start + length, data[:length])
        return self._overlong(start, self._line_end(end))

    def block_before(self, end: int) -> Block:
        start = max(end - BLOCK_BYTES, 0)
        data = self._read(start, end)
        if start == 0:
            return Block(start, end, data)
        if skipped := data.find(b"\n", 0, -1) + 1:
            return Block(start + skipped, end, data[skipped:])
        return self._overlong(self.line_start(start), end)

    def line_start(self, offset: int) -> int:
        """Where the line that holds this byte begins."""
        limit = max(offset - PIECE_BYTES, 0)
        for end in range(offset, limit, -_SCAN_BYTES):
            start = max(end - _SCAN_BYTES, limit)
            if length := self._read(start, end).rfind(b"\n") + 1:
                return start + length
        return limit

    def _line_end(self, offset: int) -> int:
        limit = min(offset + PIECE_BYTES, self.size)
        for start in range(offset, limit, _SCAN_BYTES):
            if length := self._read(start, min(start + _SCAN_BYTES, limit)).find(b"\n") + 1:
                return start + length
        return limit

    def _overlong(self, start: int, end: int) -> Block:
        """Its label is at the start, and a progress bar's last state at the end."""
        head, tail = self._read(start, start + _KEPT_OF_EACH_END), self._read(end - _KEPT_OF_EACH_END, end)
        note = f" [{format_bytes(end - start - 2 * _KEPT_OF_EACH_END)} left out] "
        return Block(start, end, head + note.encode() + tail)

    def _read(self, start: int, end: int) -> bytes:
        try:
            return b"" if self._descriptor is None else os.pread(self._descriptor, end - start, start)
        except OSError as error:
            raise self._unreadable(error.strerror) from error

    def _unreadable(self, why: str | None) -> ClusterqError:
        return ClusterqError(f"Cannot read the log {self.path}: {why}.")
