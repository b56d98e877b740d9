"""The few lines of a stretch of log from which the parser gets the last and the best values of all of it.

Of each shape they are the first, the last, the best, and those where the count goes back. Each comes with the
lines that decide what the parser makes of it: those that give it its step, and those that may replace its value.
"""

import re
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

from clusterq.logs.lines import split_label
from clusterq.telemetry.line_shapes import Form, Forms, Measure

# A stretch with more shapes is prose, such as a model's own answers.
_MAX_SHAPES, _MAX_TELLING_SHAPES = 5000, 200
_LAST_LINES = 2
_LONGEST_TRACEBACK = 400
_PROBED_COUNTS = 16
_LABEL = re.compile(rb"(?: *\d{1,6}: )?+(?:\[(?:rank|default)\d{1,6}\]:)?+")
_INDENTED = re.compile(_LABEL.pattern + "(?:  |│)".encode())


class CannotSkim(Exception):
    """The log has to be parsed."""


class _Shape(NamedTuple):
    form: Form
    places: list[int]
    # Those of the lowest rank, whose values the parser takes.
    leading: list[int]
    leading_lines: list[bytes]


class Excerpt:
    def __init__(
        self,
        lines: list[bytes],
        by_shape: dict[bytes, list[int]],
        forms: Forms,
        samples: int,
        *,
        is_all: bool,
    ) -> None:
        """`is_all` says that the log has no other lines, so that a line which stands alone makes no curve."""
        self.places: set[int] = set()
        # The values that have to come out of the parser, each with the end of its series' name.
        self.expected: list[tuple[str, float]] = []
        # Where the first shape begins that has values, and lines which are left out.
        self.thinned_from = len(lines)
        self.has_thinned_rows = False
        self._lines = lines
        if len(by_shape) > _MAX_SHAPES:
            raise CannotSkim
        found = [(forms.of(shape, lines[places[-1]]), places) for shape, places in by_shape.items()]
        # A table's heading is a line like any other, until its rows come.
        has_table = any(form.is_row for form, _ in found)
        self._shapes = []
        for form, places in found:
            may_be_curve = form.has_values and (len(places) > 1 or not is_all)
            if has_table or form.is_telling or may_be_curve:
                self._shapes.append(_shape_at(places, lines, form))
        self._counting = [shape for shape in self._shapes if shape.form.counter]
        if sum(shape.form.is_telling for shape in self._shapes) > _MAX_TELLING_SHAPES:
            raise CannotSkim
        for shape in self._shapes:
            self._choose(shape, samples)
        if not is_all:
            # The next stretch may begin in the middle of a traceback. The empty text after the last newline is no line.
            self._add_heading(len(lines) - 1 if lines[-1:] == [b""] else len(lines))
        if samples:
            self._require_steps()

    def _choose(self, shape: _Shape, samples: int) -> None:
        form, places, leading, _ = shape
        chosen = {leading[0], *leading[-_LAST_LINES:], places[-1]}
        if not form.is_finite:
            # Any rank's NaN counts, and the first at a step stays.
            chosen.update(places[:1], places[bisect_left(places, min(leading[-_LAST_LINES:])) :])
        if samples and form.has_values:
            chosen.update(leading[:: max(len(leading) // samples, 1)])
        is_thinned = len(leading) > _LAST_LINES + 1
        if is_thinned and form.measures is None:
            raise CannotSkim
        if is_thinned and form.has_values:
            self.thinned_from = min(self.thinned_from, places[0])
        self.has_thinned_rows |= is_thinned and form.is_row
        for place in chosen:
            self._add(shape, place)
        if is_thinned:
            self._search(shape)
        elif form.measures:
            for place in leading:
                self._add_rivals(shape, place)

    def _search(self, shape: _Shape) -> None:
        lines = shape.leading_lines
        if shape.form.counter:
            for index in _falls(shape.form.counter, lines):
                self._add(shape, shape.leading[index - 1])
                self._add(shape, shape.leading[index])
        text = b"\n".join(lines) if shape.form.measures else b""
        for measure in shape.form.measures or ():
            numbers = _numbers(measure, text, len(lines))
            # Ranks without labels give one step several values, of which the parser takes the last.
            expected = numbers[-1 if shape.form.is_bar else -_LAST_LINES :]
            for goal in measure.goals:
                choose = min if goal == "min" else max
                best = choose(numbers) if _are_aligned(numbers) else choose(numbers, key=float)
                expected.append(best)
                self._add_rivals(shape, shape.leading[numbers.index(best)])
            self.expected += [(measure.name, float(number)) for number in expected]

    def _add(self, shape: _Shape, place: int) -> None:
        """Choose a line, and those that its step may come from."""
        self.places.add(place)
        if not shape.form.is_telling and not shape.form.has_values:
            return
        if not shape.form.has_step:
            self._add_heading(place)
        for other in self._counting:
            if other is not shape and (before := bisect_left(other.leading, place)):
                self.places.add(other.leading[before - 1])

    def _add_heading(self, place: int) -> None:
        """Choose the lines above, up to one that is not indented. In a traceback, `loss = 0.5 * x` is no value."""
        first = max(place - _LONGEST_TRACEBACK, 0)
        for above in reversed(range(first, place)):
            self.places.add(above)
            if not _INDENTED.match(self._lines[above]):
                return

    def _add_rivals(self, shape: _Shape, place: int) -> None:
        """Choose a line, and those beside it that may have the same step and so replace its value."""
        self._add(shape, place)
        for other in self._shapes:
            if other.form.is_telling:
                places = other.leading if other.form.is_finite else other.places
                for rival in places[max(bisect_left(places, place) - 1, 0) : bisect_right(places, place) + 1]:
                    self._add(other, rival)

    def _require_steps(self) -> None:
        """A curve needs true steps, which a line without its own gets from the lines that are left out."""
        measured = [shape for shape in self._shapes if shape.form.measures]
        longest = max(measured, key=lambda shape: len(shape.leading), default=None)
        if longest and not longest.form.has_step and not self.places.issuperset(longest.leading):
            raise CannotSkim


def _numbers(measure: Measure, text: bytes, line_count: int) -> list[bytes]:
    found = measure.pattern.findall(text)
    if len(found) != measure.per_line * line_count:
        raise CannotSkim
    return found[measure.position :: measure.per_line]


def _are_aligned(numbers: list[bytes]) -> bool:
    """Tell whether they sort as text, as 1.25 and 3.50 do. Converting them would take longer than finding them."""
    width, count = len(numbers[0]) + 1, len(numbers)
    text, point = b" ".join(numbers) + b" ", numbers[0].find(b".")
    has_one_width = text[width - 1 :: width] == b" " * count
    has_one_point = point > 0 and text[point::width] == b"." * count
    has_no_signs = len(text.translate(None, b"0123456789")) == 2 * count
    return has_one_width and has_one_point and has_no_signs


def _falls(counter: re.Pattern[bytes], lines: list[bytes]) -> list[int]:
    """Return the lines whose count is below that of the line before, as after a restart or an epoch."""

    def counts_of(some: list[bytes]) -> list[float]:
        counts = list(map(float, counter.findall(b"\n".join(some))))
        if len(counts) != len(some):
            raise CannotSkim
        return counts

    # Most logs count evenly, which a few lines show.
    last = len(lines) - 1
    probed = [*range(0, last, last // _PROBED_COUNTS + 1), last - 1, last]
    counts = counts_of([lines[index] for index in probed])
    stride = counts[-1] - counts[-2]
    if stride > 0 and counts == [counts[0] + index * stride for index in probed]:
        return []
    pairs = enumerate(pairwise(counts_of(lines)), 1)
    return [index for index, (before, count) in pairs if count < before]


def label_of(line: bytes) -> bytes:
    label = _LABEL.match(line)
    return label[0] if label else b""


def _rank_of(label: bytes) -> int:
    return split_label(label.decode())[0] or 0


def _shape_at(places: list[int], lines: list[bytes], form: Form) -> _Shape:
    its_lines = [lines[place] for place in places]
    label = label_of(its_lines[0])
    # Lines that sort between two with one label have it too.
    if not label or (min(its_lines).startswith(label) and max(its_lines).startswith(label)):
        return _Shape(form, places, places, its_lines)
    labels = set(map(label_of, its_lines))
    lowest = min(labels, key=_rank_of)
    # As in `100: loss 0.5`, what looks like srun's label may be a step.
    are_steps = b"]" not in lowest and len(labels) == len(places) > _LAST_LINES + 1
    if are_steps and max(map(_rank_of, labels)) >= len(places) and form.has_values:
        raise CannotSkim
    leading = [place for place in places if lines[place].startswith(lowest)]
    return _Shape(form, places, leading, [lines[place] for place in leading])
