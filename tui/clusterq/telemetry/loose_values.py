"""The values of lines that have neither a counter nor a measure. Such a line may be a setting."""

from collections.abc import Iterator

from clusterq.telemetry import names
from clusterq.telemetry.curve import MAX_SERIES, Curve, Curves

# Such a line makes a curve once it has come so often, with other values.
REPEATS_OF_A_CURVE = 3


class LooseValues:
    """Keeps them apart from a log's curves, until they prove to be curves too."""

    def __init__(self, max_points: int) -> None:
        self._max_points = max_points
        # By the names that a line has.
        self._by_line: dict[tuple[str, ...], Curves] = {}

    def add(self, values: dict[str, float], step: int | None, rank: int | None) -> None:
        """Take a line's values. Where the log has no step, its repeats are numbered."""
        line = tuple(values)
        if line not in self._by_line:
            if len(self._by_line) >= MAX_SERIES:
                del self._by_line[min(self._by_line, key=self._repeats_of)]
            self._by_line[line] = Curves(self._max_points)
        curves = self._by_line[line]
        if step is None:
            step = curves[line[0]].points[-1][0] + 1 if curves else 1
        curves.add(values, step, rank)

    def _repeats_of(self, line: tuple[str, ...]) -> int:
        return len(self._by_line[line][line[0]].points)

    def clear(self) -> None:
        self._by_line.clear()

    def proven(self, *, has_steps: bool) -> Iterator[tuple[str, Curve]]:
        for curves in self._by_line.values():
            for name, curve in curves.items():
                needed = 2 if has_steps and names.is_learning_rate(name) else REPEATS_OF_A_CURVE
                if len(curve.points) >= needed and (has_steps or curve.has_changed):
                    yield name, curve
