"""Finding the last and the best values of a log without parsing all of it.

Parsing a line takes some fifty times as long as searching it, which counts when a thousand logs are compared.
1. Lines are sorted by their shape: what is left of them without digits. A log has few shapes.
2. One line of each shape is parsed, which tells the text that stands before each of its measures.
   A search for that text finds the line with the measure's best value.
3. Only those lines, and each shape's first and last ones, go to a `TrainingLog`.

What the search found has to come out of the parser too. Where it does not, the skim gives no answer.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from clusterq.logs.lines import split_label, without_codes
from clusterq.logs.pieces import Joiner
from clusterq.logs.reader import LogFile
from clusterq.telemetry.goals import Goal, goal_of
from clusterq.telemetry.line_layout import NUMBER
from clusterq.telemetry.line_reading import LineReader
from clusterq.telemetry.log_sampling import LogSource
from clusterq.telemetry.metrics import Point
from clusterq.telemetry.training_log import TrainingLog

_CHUNK_BYTES = 1024**2
_SRUN_LINE_BYTES = 1024
# A log with more shapes is prose, such as a model's own answers.
_MAX_SHAPES = 5000
_LAST_LINES = 2
# Whatever changes from line to line: numbers, their padding, and the filling of a bar.
_VARYING = b"0123456789.+e #=>" + bytes(range(128, 256))
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_LABEL = re.compile(rb"(?: *\d{1,6}: )?(?:\[(?:rank|default)\d{1,6}\]:)?")
_VALUE = rb" *+(-?[0-9]++\.?+[0-9]*+(?:[eE][-+]?[0-9]+)?+)"
_KEY_LENGTH = 24

# A line's place in the log, and its text.
_Line = tuple[int, bytes]


class _CannotSkim(Exception):
    """The log has to be parsed."""


class _Measure(NamedTuple):
    """Of the `per_line` numbers that the pattern finds in a line, this measure is the one at `position`."""

    name: str
    goal: Goal
    pattern: re.Pattern[bytes]
    position: int
    per_line: int


class _Form(NamedTuple):
    """What the lines of one shape say."""

    measures: list[_Measure]
    # Whether one such line matters. Settings and messages do not.
    is_telling: bool
    has_values: bool
    has_step: bool
    is_bar: bool
    # Whether it is mostly numbers without names, as a table's row is.
    is_row: bool


# The form of each shape, or None if its measures cannot be searched for. The logs of one program share most.
Forms = dict[bytes, _Form | None]


@dataclass(slots=True)
class _Kept:
    """The few lines of one shape that are worth parsing."""

    form: _Form | None
    first: _Line
    count: int = 0
    label: bytes | None = None
    last: list[_Line] = field(default_factory=list)
    best: dict[str, tuple[float, _Line]] = field(default_factory=dict)
    samples: list[_Line] = field(default_factory=list)
    stride: int = 1


class LogSkim:
    """It reads each byte once, so a log that grows may be skimmed again and again."""

    def __init__(self, sources: list[LogSource], forms: Forms, samples: int = 0) -> None:
        """With `samples`, about that many more lines of each shape are parsed, which is enough to draw curves."""
        self._sources, self._forms, self._samples = sources, forms, samples
        self._offsets = [source.start for source in sources]
        self._kept: dict[bytes, _Kept] = {}
        self._joiner = Joiner()
        self._line_count = 0

    def series(self, *, is_complete: bool) -> dict[str, list[Point]] | None:
        """Return some points of each series, with its last and its best. After a None, the skim is of no use."""
        try:
            for index, source in enumerate(self._sources):
                self._read(index, is_complete or source.stop is not None)
            return self._parse()
        except _CannotSkim:
            return None

    def _read(self, index: int, is_complete: bool) -> None:
        source = self._sources[index]
        with LogFile(source.path) as file:
            end = file.size if source.stop is None else min(source.stop, file.size)
            while (start := self._offsets[index]) < end:
                data = file.read(start, min(start + _CHUNK_BYTES, end))
                if not (is_complete and start + len(data) == end):
                    data = data[: data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1]
                if not data and end - start > _CHUNK_BYTES:
                    raise _CannotSkim
                if not data:
                    return
                self._offsets[index] += len(data)
                self._sort(data, start)

    def _sort(self, data: bytes, offset: int) -> None:
        if b"\x1b" in data:
            data = _COLOUR.sub(b"", data)
        # torchrun labels the newline that ends a bar's state. That is the commonest cut, and the easiest to mend.
        if b"%" in data:
            data = data.replace(b"][rank0]:\n", b"]\n")
        lines, places = data.split(b"\n"), _places_by_shape(data)
        if b"\r" in data or any(_may_be_cut(shape, lines[at[0]]) for shape, at in places.items()):
            lines = self._whole_states(lines, offset)
            places = _places_by_shape(b"\n".join(lines)) if lines else {}
        for shape, its_places in places.items():
            kept = self._kept.get(shape) or self._begin(shape, lines, its_places)
            if not kept.form or kept.form.is_telling or kept.form.has_values or kept.form.is_row:
                self._keep(kept, lines, its_places)
        self._line_count += len(lines)

    def _begin(self, shape: bytes, lines: list[bytes], places: list[int]) -> _Kept:
        if len(self._kept) >= _MAX_SHAPES:
            raise _CannotSkim
        if shape not in self._forms:
            if len(self._forms) > 4 * _MAX_SHAPES:
                self._forms.clear()
            self._forms[shape] = _form_of(lines[places[-1]])
        self._kept[shape] = _Kept(self._forms[shape], (self._line_count + places[0], lines[places[0]]))
        return self._kept[shape]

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
                label = _label_of(line)
                lines += [label + state for state in line[len(label) :].split(b"\r") if state]
            else:
                lines.append(line)
        return lines

    def _keep(self, kept: _Kept, lines: list[bytes], places: list[int]) -> None:
        if len(places) == 1 and not kept.count:
            kept.label, text = _label_of(lines[places[0]]), lines[places[0]]
        else:
            places, text = _of_lowest_rank(kept, lines, places)

        def numbered(some: list[int]) -> list[_Line]:
            return [(self._line_count + place, lines[place]) for place in some]

        if self._samples and kept.form and kept.form.has_values:
            while (kept.count + len(places)) // kept.stride > 2 * self._samples:
                kept.stride, kept.samples = 2 * kept.stride, kept.samples[::2]
            kept.samples += numbered(places[-kept.count % kept.stride :: kept.stride])
        kept.count += len(places)
        kept.last = (kept.last + numbered(places[-_LAST_LINES:]))[-_LAST_LINES:]
        for measure in kept.form.measures if kept.form and places else ():
            found = measure.pattern.findall(text)
            if len(found) != measure.per_line * len(places):
                kept.form = None
                return
            numbers = found[measure.position :: measure.per_line]
            choose = min if measure.goal == "min" else max
            best = choose(numbers) if _are_aligned(numbers) else choose(numbers, key=float)
            before = kept.best.get(measure.name)
            if not before or choose(before[0], float(best)) != before[0]:
                kept.best[measure.name] = (float(best), numbered([places[numbers.index(best)]])[0])

    def _parse(self) -> dict[str, list[Point]]:
        # A table's heading is a line like any other, until its rows come.
        has_table = any(kept.form and kept.form.is_row for kept in self._kept.values())
        chosen: set[_Line] = set()
        for kept in self._kept.values():
            form = kept.form
            if has_table or not form or form.is_telling or (form.has_values and kept.count > 1):
                chosen.update([kept.first], kept.last, kept.samples, (line for _, line in kept.best.values()))
        log, previous = TrainingLog(()), -1
        for place, line in sorted(chosen):
            if place > previous + 1:
                log.skip()
            log.add_line(line)
            previous = place
        series = log.series()
        self._check(series)
        return series

    def _check(self, series: dict[str, list[Point]]) -> None:
        """Make sure that the lines which were left out would have changed no last or best value."""
        thinned = [kept for kept in self._kept.values() if kept.count > _LAST_LINES + 1]
        for kept in thinned:
            if not kept.form:
                raise _CannotSkim
            for measure in kept.form.measures:
                parsed: set[float] = set()
                for name, points in series.items():
                    # The parser may have put eval_ or epoch_ before the name.
                    if name.endswith(measure.name):
                        parsed.update(value for _, value in points)
                expected = {kept.best[measure.name][0]}
                # Ranks without labels give one step several values, of which the parser takes the last.
                for _, line in kept.last[-1 if kept.form.is_bar else -2 :]:
                    expected.add(float(measure.pattern.findall(line)[measure.position]))
                if not expected <= parsed:
                    raise _CannotSkim
        # A curve needs true steps, which a line without its own gets from the lines that were left out.
        measured = [kept for kept in thinned if kept.form and kept.form.measures]
        longest = max(measured, key=lambda kept: kept.count, default=None)
        if self._samples and longest and longest.form and not longest.form.has_step:
            raise _CannotSkim
        # A table's columns have no text before them to search for.
        if any(kept.form and kept.form.is_row for kept in thinned):
            searched = tuple(name for kept in thinned for name in kept.best)
            if not series or any(goal_of(name) and not name.endswith(searched) for name in series):
                raise _CannotSkim


def _places_by_shape(data: bytes) -> dict[bytes, list[int]]:
    places = defaultdict(list)
    for place, shape in enumerate(data.translate(None, _VARYING).split(b"\n")):
        places[shape].append(place)
    return places


def _may_be_cut(shape: bytes, line: bytes) -> bool:
    """Tell whether torchrun has put a label in the middle of such a line, or srun may have broken it."""
    return shape.rfind(b"[rank") > 1 or len(line) > _SRUN_LINE_BYTES


def _are_aligned(numbers: list[bytes]) -> bool:
    """Tell whether they sort as text, as 1.25 and 3.50 do. Converting them would take longer than finding them."""
    width, count = len(numbers[0]) + 1, len(numbers)
    text, point = b" ".join(numbers) + b" ", numbers[0].find(b".")
    has_columns = (
        point > 0 and text[width - 1 :: width] == b" " * count and text[point::width] == b"." * count
    )
    return has_columns and len(text.translate(None, b"0123456789")) == 2 * count


def _label_of(line: bytes) -> bytes:
    label = _LABEL.match(line)
    return label[0] if label else b""


def _rank_of(label: bytes) -> int:
    return split_label(label.decode())[0] or 0


def _of_lowest_rank(kept: _Kept, lines: list[bytes], places: list[int]) -> tuple[list[int], bytes]:
    """Return the places and the text of the lines that the parser would take: the lowest rank's."""
    text = b"\n".join(map(lines.__getitem__, places))
    label = _label_of(text) if kept.label is None else kept.label
    if not label or (text.startswith(label) and text.count(b"\n" + label) == len(places) - 1):
        kept.label = label
        return places, text
    labels = {label} | {_label_of(lines[place]) for place in places}
    lowest = min(labels, key=_rank_of)
    # As in `100: loss 0.5`, what looks like srun's label may be a step.
    are_steps = b"]" not in lowest and len(labels) == len(places) > _LAST_LINES + 1
    if are_steps and max(map(_rank_of, labels)) >= len(places) and kept.form and kept.form.has_values:
        raise _CannotSkim
    if kept.label != lowest:
        kept.count, kept.last, kept.best, kept.samples = 0, [], {}, []
    kept.label = lowest
    places = [place for place in places if lines[place].startswith(lowest)]
    return places, b"\n".join(map(lines.__getitem__, places))


def _form_of(line: bytes) -> _Form | None:
    text = without_codes(split_label(line.decode(errors="replace"))[2])
    reading = LineReader().read(text)
    measures = []
    for name, value in reading.values.items():
        goal = goal_of(name)
        # nan and inf are letters, so a line that has them has a shape of its own.
        if goal and math.isfinite(value):
            measure = _find_measure(name, goal, value, text, line)
            if not measure:
                return None
            measures.append(measure)
    unnamed = reading.bar.description if reading.bar else text
    is_numbers = sum(map(str.isdigit, unnamed)) > sum(map(str.isalpha, unnamed))
    has_counter = reading.step is not None or reading.epoch is not None
    return _Form(
        measures,
        is_telling=bool(measures or reading.has_measure or has_counter or reading.bar),
        has_values=bool(reading.values),
        has_step=reading.step is not None or bool(reading.bar),
        is_bar=bool(reading.bar),
        is_row=not reading.has_measure and not measures and is_numbers and len(NUMBER.findall(unnamed)) > 1,
    )


def _find_measure(name: str, goal: Goal, value: float, text: str, line: bytes) -> _Measure | None:
    """Return how to search for a measure: by the text between its number and the one before."""
    parts = NUMBER.split(text)
    last_word = re.split(r"[\W_]+", name.lower())[-1]
    keys = []
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        if before.strip() and float(number.replace(",", "")) == value:
            keys.append(before.strip()[-_KEY_LENGTH:])
    # Another number of the line may be equal by chance.
    named = [key for key in keys if last_word in key.lower()]
    if len(named or keys) != 1:
        return None
    pattern = re.compile(re.escape((named or keys)[0].encode()) + _VALUE)
    found = [float(number) for number in pattern.findall(line)]
    if found.count(value) != 1:
        return None
    return _Measure(name, goal, pattern, found.index(value), len(found))
