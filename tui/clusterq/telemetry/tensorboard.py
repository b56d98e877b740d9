"""The scalars in TensorBoard's event files, read without TensorBoard or protobuf.

A file is a row of records: a length, its checksum, an `Event` message, and that one's checksum.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from clusterq.logs.reader import LogFile, UnreadableLog
from clusterq.telemetry import names
from clusterq.telemetry.curve import Curves
from clusterq.telemetry.steps import Pace

_HEADER, _FOOTER = 12, 4
_CHUNK_BYTES = 1024 * 1024
# A larger record holds an image or a graph, and is stepped over.
_MAX_RECORD_BYTES = 64 * 1024
# So many records are decoded at a time, besides the last ones of a file.
_MAX_DECODED = 150_000
_RUN_OF_RECORDS = 200

# The numbers of the fields in event.proto, summary.proto and tensor.proto.
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _SHAPE, _CONTENT, _FLOAT_VALUE, _DOUBLE_VALUE = 1, 2, 4, 5, 6
_FLOAT_FORMATS = {1: "<f", 2: "<d"}

Message = dict[int, int | bytes]


class Scalars:
    """The curves of a job's event files."""

    def __init__(self, max_points: int) -> None:
        self.curves = Curves(max_points)
        self.pace = Pace()
        self.step: int | None = None
        self._offsets: dict[Path, int] = {}

    def read(self, path: Path, *, is_quick: bool) -> None:
        """Read the records that are new and whole. A quick look leaves a large file out."""
        # Keras and others tell the two apart only by the folder.
        prefix = "eval_" if names.is_evaluation(path.parent.name) and path.parent.name.isalpha() else ""
        with suppress(UnreadableLog), LogFile(path) as file:
            if is_quick and file.size > _CHUNK_BYTES:
                return
            for record in self._records(path, file):
                with suppress(ValueError, IndexError, TypeError, struct.error):
                    self._add(record, prefix)

    def _records(self, path: Path, file: LogFile) -> Iterator[bytes]:
        """Yield the new records. Of a very long stretch, yield runs of them, and all of its last megabyte."""
        offset = self._offsets.get(path, 0)
        one_in = (file.size - offset) // (50 * _MAX_DECODED) + 1
        data, start, count = b"", offset, 0
        while offset + _HEADER <= file.size:
            if offset + _HEADER + _MAX_RECORD_BYTES > start + len(data) and start + len(data) < file.size:
                start, data = offset, file.read(offset, offset + _CHUNK_BYTES)
            at = offset - start + _HEADER
            length = int.from_bytes(data[at - _HEADER : at - 4], "little")
            end = offset + _HEADER + length + _FOOTER
            # No event is empty. NFS shows zeros where a write has yet to arrive.
            if not length or end > file.size:
                break
            is_wanted = count // _RUN_OF_RECORDS % one_in == 0 or end > file.size - _CHUNK_BYTES
            if is_wanted and length <= _MAX_RECORD_BYTES:
                yield data[at : at + length]
            self._offsets[path] = offset = end
            count += 1

    def _add(self, record: bytes, prefix: str) -> None:
        event = dict(_fields(record))
        step = event.get(_STEP, 0)
        if not isinstance(step, int) or step >= 2**62:
            return
        for _, summary_value in _fields(_bytes(event, _SUMMARY)):
            value = dict(_fields(bytes(summary_value) if isinstance(summary_value, bytes) else b""))
            number, name = _scalar(value), _bytes(value, _TAG).decode(errors="replace")[:200]
            if number is None or not name or name == "hp_metric":
                continue
            if not names.is_evaluation(name):
                name = prefix + name
            self.curves.add({name: number}, step)
            # Some tags are drawn over samples or tokens instead of steps.
            counts_steps = name in self.curves and not names.is_evaluation(name) and " vs " not in name
            if counts_steps and step >= (self.step or 0):
                self.step = step
                self.pace.note(step, struct.unpack("<d", _bytes(event, _WALL_TIME))[0])


def _scalar(value: Message) -> float | None:
    if _SIMPLE_VALUE in value:
        return _unpack("<f", _bytes(value, _SIMPLE_VALUE))
    tensor = dict(_fields(_bytes(value, _TENSOR)))
    dtype = tensor.get(_DTYPE)
    if not isinstance(dtype, int) or dtype not in _FLOAT_FORMATS or _bytes(tensor, _SHAPE):
        return None
    data = _bytes(tensor, _CONTENT) or _bytes(tensor, _FLOAT_VALUE) or _bytes(tensor, _DOUBLE_VALUE)
    return _unpack(_FLOAT_FORMATS[dtype], data)


def _unpack(form: str, data: bytes) -> float:
    number: float = struct.unpack(form, data)[0]
    # A 32-bit 0.1 would otherwise read as 0.10000000149.
    return float(f"{number:.7g}") if form == "<f" else number


def _bytes(message: Message, number: int) -> bytes:
    content = message.get(number)
    return content if isinstance(content, bytes) else b""


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield the fields of a protobuf message, each with its number."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, wire_type = key >> 3, key & 7
        if wire_type == 0:
            value, at = _varint(data, at)
            yield number, value
            continue
        if wire_type == 2:
            length, at = _varint(data, at)
        elif wire_type in (1, 5):
            length = 8 if wire_type == 1 else 4
        else:
            raise ValueError("The record is damaged.")
        yield number, data[at : at + length]
        at += length


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1
