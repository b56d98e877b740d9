"""Reading a log into a `TrainingLog` in bounded time: all of a short stretch, and samples of a long one."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from clusterq.logs.pieces import Joiner
from clusterq.logs.reader import LogFile, UnreadableLog
from clusterq.telemetry import names
from clusterq.telemetry.line_layout import NUMBER
from clusterq.telemetry.training_log import TrainingLog

_KIB, _MIB = 1024, 1024**2
_CHUNK_BYTES = 256 * _KIB
_LINE_BYTES = 8 * _KIB
_SCAN_BYTES = 4 * _MIB
_LOSS_KEY = re.compile(r"(?:[A-Za-z_/]+ ?)?(?i:loss)[\w/]*['\"]?(?: ?[:=]|(?= ))")
_BEFORE_NUMBER = re.compile(r"[ '\"]*(?:\x1b\[[\d;]*m|tensor\(|np\.float\d\d\()? *")
_NUMBER = rb"(-?\d+\.?\d*(?:[eE][-+]?\d+)?|[nN][aA][nN]|-?[iI][nN][fF])"
_KEY_BYTES = 128


class Effort(NamedTuple):
    """How much of a stretch is read."""

    whole_bytes: int
    head_bytes: int
    tail_bytes: int
    samples: int
    sample_bytes: int
    # Whether what lies between the samples is searched for the loss's spikes.
    finds_spikes: bool


THOROUGH = Effort(8 * _MIB, 512 * _KIB, _MIB, 400, 2 * _KIB, finds_spikes=True)
QUICK = Effort(96 * _KIB, 32 * _KIB, 32 * _KIB, 24, _KIB, finds_spikes=False)


class LogSource:
    """One file, and how far it has been read."""

    def __init__(self, path: Path, start: int = 0, stop: int | None = None) -> None:
        self.path, self.start, self.stop = path, start, stop
        self.is_sampled = False
        self._file = LogFile(path)
        self._offset = start
        self._has_existed = False
        self._joiner = Joiner()
        self._loss_values: re.Pattern[bytes] | None = None

    def was_replaced(self) -> bool:
        """Look at the file anew, and tell whether what has been read of it is gone."""
        with suppress(UnreadableLog), closing(self._file) as file:
            is_same = file.reopen()
            has_existed, self._has_existed = self._has_existed, self._has_existed or file.exists
            return has_existed and not is_same
        return False

    def read_into(self, log: TrainingLog, effort: Effort, *, is_complete: bool) -> Iterator[float]:
        """Read what is new. Yield the share that is done, so that two files can be read in step."""
        with suppress(UnreadableLog), LogFile(self.path) as file:
            start = self._offset
            end = file.size if self.stop is None else min(self.stop, file.size)
            if end - start > effort.whole_bytes:
                self.is_sampled = True
                head = self._read_lines(file, log, start + effort.head_bytes)
                if effort.finds_spikes:
                    self._loss_values = _pattern_of_loss(file.read(end - _CHUNK_BYTES, end) + head)
                for _ in self._sample(file, log, end - effort.tail_bytes, effort):
                    yield (self._offset - start) / (end - start)
            for stop in range(self._offset + _CHUNK_BYTES, end + _CHUNK_BYTES, _CHUNK_BYTES):
                self._read_lines(file, log, min(stop, end))
                yield (min(stop, end) - start) / (end - start)
            self._read_last_line(file, log, end, is_complete)

    def _read_lines(self, file: LogFile, log: TrainingLog, stop: int) -> bytes:
        """Read the lines that end before the stop, and the states that have been redrawn by then."""
        data = file.read(self._offset, stop)
        *whole, rest = data.split(b"\n")
        for raw in whole:
            for _, line in self._joiner.feed(self._offset, raw):
                log.add_line(line)
            self._offset += len(raw) + 1
        states, _, last = rest.rpartition(b"\r")
        if states and not re.match(rb" *\d+: ", rest):
            log.add_line(states)
            self._offset += len(states)
        elif len(last) > _CHUNK_BYTES:
            self._offset += len(rest)
        return data

    def _read_last_line(self, file: LogFile, log: TrainingLog, end: int, is_complete: bool) -> None:
        """Read a line without a newline, if it cannot end inside a number: a bar's latest state, or the very last."""
        rest = file.read(self._offset, end)
        if is_complete:
            joined = self._joiner.feed(self._offset, rest, has_newline=False) + self._joiner.flush()
            self._offset += len(rest)
        elif rest.rstrip().endswith(b"]"):
            joined = self._joiner.copy().feed(self._offset, rest, has_newline=False)
            # It is read again once it has ended, which changes nothing unless it holds another line too.
            joined = [(at, line) for at, line in joined if line.rstrip().endswith(b"]") and b"/" in line]
        else:
            return
        for _, line in joined:
            log.add_line(line)

    def _sample(self, file: LogFile, log: TrainingLog, stop: int, effort: Effort) -> Iterator[None]:
        first = self._offset
        for number in range(1, effort.samples + 1):
            target = _next_line(file, first + (stop - first) * number // effort.samples)
            if effort.finds_spikes and self._loss_values:
                for spike in self._spikes(file, self._loss_values, self._offset, target):
                    self._jump(log, _line_around(file, spike))
                    self._read_one_line(file, log)
            self._jump(log, target)
            if number < effort.samples:
                sample = self._read_lines(file, log, self._offset + effort.sample_bytes)
                if effort.finds_spikes and not self._loss_values:
                    self._loss_values = _pattern_of_loss(sample)
            yield

    def _read_one_line(self, file: LogFile, log: TrainingLog) -> None:
        line = re.split(rb"[\r\n]", file.read(self._offset, self._offset + _LINE_BYTES), maxsplit=1)[0]
        log.add_line(line)
        self._offset += len(line)

    def _jump(self, log: TrainingLog, target: int) -> None:
        if target > self._offset:
            log.skip()
            self._offset, self._joiner = target, Joiner()

    def _spikes(self, file: LogFile, pattern: re.Pattern[bytes], start: int, stop: int) -> list[int]:
        """Return where the highest loss of a stretch is printed, and the first that is not finite."""
        highest, not_finite = (-math.inf, -1), -1
        for offset in range(start, stop, _SCAN_BYTES):
            data = file.read(offset, min(offset + _SCAN_BYTES, stop))
            texts = pattern.findall(data)
            finite = values = list(map(float, texts))
            if not math.isfinite(sum(values)):
                finite = list(filter(math.isfinite, values))
                odd = next((text for text in texts if not math.isfinite(float(text))), None)
                if odd and not_finite < 0:
                    not_finite = offset + _place_of(odd, pattern, data)
            if finite and (top := max(finite)) > highest[0]:
                highest = (top, offset + _place_of(texts[values.index(top)], pattern, data))
        return sorted(offset for offset in (highest[1], not_finite) if offset >= 0)


def _next_line(file: LogFile, offset: int) -> int:
    """Return where the next line begins or, in a bar that goes on and on, its next state."""
    data = file.read(offset, offset + _LINE_BYTES)
    return offset + (data.find(b"\n") + 1 or data.find(b"\r") + 1 or len(data))


def _line_around(file: LogFile, offset: int) -> int:
    """Return where the line or the bar's state that holds this byte begins."""
    start = max(offset - _LINE_BYTES, 0)
    data = file.read(start, offset)
    return start + max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


def _place_of(text: bytes, pattern: re.Pattern[bytes], data: bytes) -> int:
    """Return where the pattern first finds this number. Looking for the number first is the quicker way."""
    at = data.find(text)
    while at >= 0:
        for match in pattern.finditer(data, max(at - _KEY_BYTES, 0), at + len(text) + 1):
            if match.start(1) == at and match[1] == text:
                return at
        at = data.find(text, at + 1)
    return 0


def _pattern_of_loss(sample: bytes) -> re.Pattern[bytes] | None:
    """Return a pattern for the loss as these lines print it. It starts with plain text, which is quick to find."""
    counts: dict[str, int] = {}
    wrappers: dict[str, str] = {}
    text = sample.decode(errors="replace")
    for key in _LOSS_KEY.finditer(text):
        wrapper = _BEFORE_NUMBER.match(text, key.end())
        if wrapper and not names.is_evaluation(key[0]) and NUMBER.match(text, wrapper.end()):
            counts[key[0]] = counts.get(key[0], 0) + 1
            wrappers[key[0]] = wrapper[0].strip()
    name = names.choose_loss(counts)
    if not name:
        return None
    before = " *".join(map(re.escape, filter(None, (name, wrappers[name]))))
    return re.compile(f"{before}[ '\"]*".encode() + _NUMBER)
