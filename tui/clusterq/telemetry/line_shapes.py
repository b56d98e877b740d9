"""What the lines of one shape say, and how to search them. A shape is what is left of a line without its digits."""

import math
import re
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

from clusterq.logs.lines import split_label, without_codes
from clusterq.telemetry.goals import Goal, GoalOf, goal_of
from clusterq.telemetry.line_layout import NUMBER
from clusterq.telemetry.line_reading import LineReader, Reading

_MAX_FORMS = 20_000
# Whatever changes from line to line: numbers, their padding, and the filling of a bar.
_VARYING = b"0123456789.+e #=>" + bytes(range(128, 256))
_VALUE = rb" *+(-?[0-9]++\.?+[0-9]*+(?:[eE][-+]?[0-9]+)?+)"
_DIGITS = rb"[0-9]++(?:\.[0-9]++)?+"
_KEY_LENGTH = 24
# The parser may put one of these before a name, for what the lines around it say.
_PREFIXES = ("", "eval_", "epoch_")


class Measure(NamedTuple):
    """Of the `per_line` numbers that the pattern finds in a line, this measure is the one at `position`."""

    name: str
    goals: frozenset[Goal]
    pattern: re.Pattern[bytes]
    position: int
    per_line: int


class Form(NamedTuple):
    # None if they cannot be searched for.
    measures: list[Measure] | None
    # It finds a line's step, or else its epoch.
    counter: re.Pattern[bytes] | None
    # Whether one such line matters. Settings and messages do not.
    is_telling: bool
    has_values: bool
    has_step: bool
    is_finite: bool
    is_bar: bool
    # Whether it is mostly numbers without names, as a table's row is.
    is_row: bool


def places_by_shape(data: bytes) -> dict[bytes, list[int]]:
    places = defaultdict[bytes, list[int]](list)
    start = 0
    # Lines of one shape mostly follow each other, and comparing two is quicker than hashing one.
    for shape, alike in groupby(data.translate(None, _VARYING).split(b"\n")):
        end = start + len(list(alike))
        places[shape] += range(start, end)
        start = end
    return places


class Forms:
    """The form of each shape, learnt from one line of it. The logs of one program share most."""

    def __init__(self, goal_of: GoalOf = goal_of) -> None:
        self.goal_of = goal_of
        self._forms: dict[bytes, Form] = {}

    def of(self, shape: bytes, line: bytes) -> Form:
        if shape not in self._forms:
            if len(self._forms) > _MAX_FORMS:
                self._forms.clear()
            self._forms[shape] = self._learn(line)
        return self._forms[shape]

    def _learn(self, line: bytes) -> Form:
        text = _text_of(line)
        reading = LineReader().read(text)
        measures = self._measures(reading, text, line)
        has_measure = reading.has_measure or measures != []
        has_count = _count_of(reading) is not None
        unnamed = reading.bar.description if reading.bar else text
        is_numbers = sum(map(str.isdigit, unnamed)) > sum(map(str.isalpha, unnamed))
        counter = _find_counter(line, reading) if has_count else None
        return Form(
            measures=None if has_count and not counter else measures,
            counter=counter,
            is_telling=has_measure or has_count,
            has_values=bool(reading.values),
            has_step=reading.step is not None or bool(reading.bar),
            is_finite=all(map(math.isfinite, reading.values.values())),
            is_bar=bool(reading.bar),
            is_row=not has_measure and is_numbers and len(NUMBER.findall(unnamed)) > 1,
        )

    def _measures(self, reading: Reading, text: str, line: bytes) -> list[Measure] | None:
        measures = []
        for name, value in reading.values.items():
            goals = frozenset(filter(None, (self.goal_of(prefix + name) for prefix in _PREFIXES)))
            # nan and inf are letters, so a line that has them has a shape of its own.
            if not goals or not math.isfinite(value):
                continue
            pattern = _find_value(name, value, text)
            found = [float(number) for number in pattern.findall(line)] if pattern else []
            if not pattern or found.count(value) != 1:
                return None
            measures.append(Measure(name, goals, pattern, found.index(value), len(found)))
        return measures


def _text_of(line: bytes) -> str:
    return without_codes(split_label(line.decode(errors="replace"))[2])


def _count_of(reading: Reading) -> float | None:
    if reading.step is not None:
        return reading.step
    return reading.bar.done if reading.bar else reading.epoch


def _find_counter(line: bytes, reading: Reading) -> re.Pattern[bytes] | None:
    """Return a pattern for the number that changes the line's count when it is changed itself."""
    count = _count_of(reading)
    for earlier, number in enumerate(re.finditer(_DIGITS, line)):
        if float(number[0]) != count:
            continue
        changed = line[: number.start()] + b"1" + line[number.start() :]
        if _count_of(LineReader().read(_text_of(changed))) != count:
            return re.compile(rb"(?m)^(?:[^0-9\n]*+%b){%d}[^0-9\n]*+(%b)" % (_DIGITS, earlier, _DIGITS))
    return None


def _find_value(name: str, value: float, text: str) -> re.Pattern[bytes] | None:
    """Return a pattern for a value: the text between its number and the one before."""
    parts = NUMBER.split(text)
    last_word = re.split(r"[\W_]+", name.lower())[-1]
    keys = []
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        if before.strip() and float(number.replace(",", "")) == value:
            keys.append(before.strip()[-_KEY_LENGTH:])
    # Another number of the line may be equal by chance.
    keys = [key for key in keys if last_word in key.lower()] or keys
    return re.compile(re.escape(keys[0].encode()) + _VALUE) if len(keys) == 1 else None
