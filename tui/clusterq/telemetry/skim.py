"""Finding the last and the best values of a log without parsing all of it.

Parsing a line takes some fifty times as long as searching it, which counts when a thousand logs are compared.
So the parser is given only an `Excerpt` of each stretch. What the search found has to come out of the parser too.
Where it does not, or the run has gone back to a checkpoint, the skim gives no answer.
"""

import re

from clusterq.logs.pieces import Joiner
from clusterq.logs.reader import LogFile
from clusterq.telemetry.excerpt import CannotSkim, Excerpt, label_of
from clusterq.telemetry.line_shapes import Forms, places_by_shape
from clusterq.telemetry.log_sampling import LogSource
from clusterq.telemetry.metrics import Point
from clusterq.telemetry.training_log import TrainingLog

_CHUNK_BYTES = 1024**2
_SRUN_LINE_BYTES = 1024
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")


class LogSkim:
    """It reads each byte once, so a log that grows may be skimmed again and again."""

    def __init__(self, sources: list[LogSource], forms: Forms, samples: int = 0) -> None:
        """With `samples`, about that many more lines of each shape are parsed, which is enough to draw curves."""
        self._sources, self._forms, self._samples = sources, forms, samples
        self._offsets = [source.start for source in sources]
        self._joiner = Joiner()
        self._log = TrainingLog(())
        self._expected: list[tuple[str, float]] = []
        self._has_thinned_values = self._has_thinned_rows = False

    def series(self, *, is_complete: bool) -> dict[str, list[Point]] | None:
        """Return some points of each series, with its last and its best. After a None, the skim is of no use."""
        try:
            for index, source in enumerate(self._sources):
                self._read(index, is_complete or source.stop is not None)
        except CannotSkim:
            return None
        series = self._log.series()
        is_right = self._agrees_with(series)
        self._expected = []
        return series if is_right else None

    def _read(self, index: int, is_complete: bool) -> None:
        source = self._sources[index]
        with LogFile(source.path) as file:
            end = file.size if source.stop is None else min(source.stop, file.size)
            while (start := self._offsets[index]) < end:
                data = file.read(start, min(start + _CHUNK_BYTES, end))
                is_last = is_complete and start + len(data) == end
                if not is_last:
                    data = _without_last_line(data)
                if not data and end - start > _CHUNK_BYTES:
                    raise CannotSkim
                if not data:
                    return
                self._offsets[index] += len(data)
                lines, by_shape = self._lines_of(data, start)
                samples = self._samples and self._samples * len(data) // (end - source.start) + 1
                is_all = is_last and start == source.start
                self._parse(lines, Excerpt(lines, by_shape, self._forms, samples, is_all=is_all))

    def _lines_of(self, data: bytes, offset: int) -> tuple[list[bytes], dict[bytes, list[int]]]:
        if b"\x1b" in data:
            data = _COLOUR.sub(b"", data)
        # torchrun labels the newline that ends a bar's state. That is the commonest cut, and the easiest to mend.
        if b"%" in data:
            data = data.replace(b"][rank0]:\n", b"]\n")
        lines, by_shape = data.split(b"\n"), places_by_shape(data)
        if b"\r" in data or any(_may_be_cut(shape, lines[at[0]]) for shape, at in by_shape.items()):
            lines = self._whole_states(lines, offset)
            by_shape = places_by_shape(b"\n".join(lines)) if lines else {}
        return lines, by_shape

    def _whole_states(self, pieces: list[bytes], offset: int) -> list[bytes]:
        """Join the lines that a launcher has cut, and make a line of each state of a bar."""
        joiner, joined = self._joiner, []
        for piece in pieces:
            if joiner.is_idle and len(piece) <= _SRUN_LINE_BYTES and piece.count(b"[rank") < 2:
                joined.append(piece)
            else:
                joined += [line for _, line in joiner.feed(offset, piece)]
            offset += len(piece) + 1
        lines = []
        for line in joined + [line for _, line in joiner.flush()]:
            if b"\r" in line:
                label = label_of(line)
                # The parser pairs the wipes of a bar with lines by counting both, so it must not get just some.
                states = filter(bytes.strip, line[len(label) :].split(b"\r"))
                lines += [label + state for state in states]
            else:
                lines.append(line)
        return lines

    def _parse(self, lines: list[bytes], excerpt: Excerpt) -> None:
        log, previous = self._log, -1
        for place in sorted(excerpt.places):
            if place > previous + 1:
                log.skip()
            step_before = log.step or 0
            log.add_line(lines[place])
            previous = place
            # The steps that are run again replace values, and the best of the rest may have been left out.
            if (log.step or 0) < step_before and (self._has_thinned_values or place > excerpt.thinned_from):
                raise CannotSkim
        self._expected += excerpt.expected
        self._has_thinned_values |= excerpt.thinned_from < len(lines)
        self._has_thinned_rows |= excerpt.has_thinned_rows

    def _agrees_with(self, series: dict[str, list[Point]]) -> bool:
        """Tell whether the lines that were left out would have changed no last or best value."""
        parsed: dict[str, set[float]] = {searched: set() for searched, _ in self._expected}
        for name, points in series.items():
            # The parser may have put eval_ or epoch_ before the name.
            its_searches = [searched for searched in parsed if name.endswith(searched)]
            for searched in its_searches:
                parsed[searched].update(value for _, value in points)
            # A table's columns have no text before them to search for.
            if self._has_thinned_rows and not its_searches and self._forms.goal_of(name):
                return False
        if self._has_thinned_rows and not series:
            return False
        return all(value in parsed[searched] for searched, value in self._expected)


def _without_last_line(data: bytes) -> bytes:
    """Leave out what may be unfinished. A bar without a label, which never ends its line, is cut between two states."""
    if b"\n" in data or label_of(data):
        return data[: data.rfind(b"\n") + 1]
    return data[: data.rfind(b"\r") + 1]


def _may_be_cut(shape: bytes, line: bytes) -> bool:
    """Tell whether torchrun has put a label in the middle of such a line, or srun may have broken it."""
    return shape.rfind(b"[rank") > 1 or len(line) > _SRUN_LINE_BYTES
