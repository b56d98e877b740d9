"""Series as they are being read: their steps only rise, and their size is bounded."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise
from statistics import median_low

from clusterq.telemetry import names
from clusterq.telemetry.metrics import Point

MAX_SERIES = 200
MAX_POINTS = 2000
_WHOLE_POINTS = 250
_LONG_SERIES = 16


class Curve:
    """A point at an earlier step replaces what lay beyond it, as a run does that resumes from a checkpoint.

    What it replaced is kept aside, and comes back if the next step lies past it all: then the early point was
    no restart, but a stray line or a rank that lags.
    """

    def __init__(self, max_points: int = MAX_POINTS) -> None:
        self.points: list[Point] = []
        # The rank whose values are taken. Other ranks repeat them, or have their own share of the batch.
        self.rank: int | None = None
        self._max_points = max_points
        self._replaced: list[Point] = []
        self._forked_at = 0

    def add(self, step: int, value: float, rank: int | None = None) -> None:
        points = self.points
        if rank != self.rank and not self._takes(rank, step, value):
            return
        if points and step == points[-1][0]:
            if math.isfinite(points[-1][1]):
                points[-1] = (step, value)
            return
        if self._replaced:
            self._settle_fork(step)
        if points and step < points[-1][0]:
            self._forked_at = bisect_left(points, step, key=lambda point: point[0])
            self._replaced = points[self._forked_at :]
            del points[self._forked_at :]
        points.append((step, value))
        if len(points) > self._max_points:
            self._replaced = []
            self.points = thinned(points[:-_WHOLE_POINTS], self._max_points // 5) + points[-_WHOLE_POINTS:]

    @property
    def has_changed(self) -> bool:
        return len({value for _, value in self.points}) > 1

    def _takes(self, rank: int | None, step: int, value: float) -> bool:
        """Tell whether to take a point of another rank than the curve's own, which is the lowest that prints."""
        if not self.points or rank is None or self.rank is None or rank < self.rank:
            self.rank = rank
            return True
        if not math.isfinite(value):
            return step >= self.points[-1][0]
        # After a restart on other nodes, or in a sampled log, the curve's own rank may have fallen silent.
        if len(self.points) < 2:
            return False
        (earlier, _), (last, _) = self.points[-2:]
        return step - last > 20 * (last - earlier)

    def _settle_fork(self, step: int) -> None:
        reached = self._replaced[-1][0]
        stride = reached - self._replaced[-2][0] if len(self._replaced) > 1 else 0
        if step > reached and step - self.points[-1][0] > 2 * stride:
            self.points[self._forked_at :] = self._replaced
        if step >= reached:
            self._replaced = []


class Curves(dict[str, Curve]):
    """A run's curves by name. Their number is bounded, and only the first few get more points than the usual."""

    def __init__(self, max_points: int) -> None:
        super().__init__()
        self._max_points = max_points

    def add(self, values: Mapping[str, float], step: int, rank: int | None = None) -> None:
        for name, value in values.items():
            curve = self.get(name)
            if curve is None:
                # A loss is let in after the others.
                if len(self) >= MAX_SERIES + (20 if names.is_loss(name) else 0):
                    continue
                is_long = len(self) < _LONG_SERIES
                curve = self[name] = Curve(self._max_points if is_long else min(self._max_points, MAX_POINTS))
            curve.add(step, value, rank)

    def usual_stride(self) -> int:
        """Return how many steps lie between two points of the longest curve."""
        longest = max((curve.points for curve in self.values()), key=len, default=[])
        strides = [later - earlier for (earlier, _), (later, _) in pairwise(longest[-10:])]
        return median_low(strides) if strides else 1


def thinned(points: list[Point], buckets: int) -> list[Point]:
    """Keep the first point, and of each stretch of steps the highest, the lowest and the first that is not finite."""
    first = points[0][0]
    width = (points[-1][0] - first) // buckets + 1
    kept = {0}
    start = 0
    while start < len(points):
        bucket_end = first + ((points[start][0] - first) // width + 1) * width
        end = bisect_left(points, bucket_end, start, key=lambda point: point[0])
        values = [value for _, value in points[start:end]]
        finite = values
        if not math.isfinite(sum(values)):
            finite = list(filter(math.isfinite, values))
            kept.update([at for at in range(start, end) if not math.isfinite(points[at][1])][:1])
        if finite:
            kept.update((start + values.index(min(finite)), start + values.index(max(finite))))
        start = end
    return [points[at] for at in sorted(kept)]
