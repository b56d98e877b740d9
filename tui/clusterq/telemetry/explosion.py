"""Telling a loss that explodes from the many that rise in a healthy run.

A run that is called diverged may be cancelled for it. So a jump alone never counts, however high: a new phase, a
resume or another reduction gives one too. The loss has to go on multiplying.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from clusterq.telemetry import names
from clusterq.telemetry.metrics import Metrics, Point

# A loss is judged by stretches of this many points, so that no single batch decides.
_STRETCH = 10
_FACTOR = 10
# A loss that starts below this, as a penalty does, rises many times over in healthy runs.
_LEAST_START = 1
# By how much a sum's slope may change, as the losses that are added up do.
_SLOPE_FACTOR = 5


def explosion_step(metrics: Metrics) -> int | None:
    """Return since which step the loss has been ten times its first values, if it has grown tenfold again."""
    loss = metrics.loss
    if not loss or loss.is_evaluation:
        return None
    points = [point for point in loss.points if math.isfinite(point[1])]
    # A loss around zero has no proportions.
    if not points or min(_values(points)) < 0:
        return None
    start = max(*_values(points[:_STRETCH]), _LEAST_START)
    high = _last_points_above(points, _FACTOR * start)
    if len(high) < _STRETCH:
        return None
    first, latest = high[:_STRETCH], high[-_STRETCH:]
    if min(_values(latest)) < _FACTOR * median(_values(first)):
        return None
    if _is_running_sum(first, latest) or any(map(names.is_of_moving_target, metrics.series)):
        return None
    step, _ = high[0]
    return step


def _values(points: Sequence[Point]) -> list[float]:
    return [value for _, value in points]


def _last_points_above(points: Sequence[Point], level: float) -> Sequence[Point]:
    begin = len(points)
    while begin and points[begin - 1][1] > level:
        begin -= 1
    return points[begin:]


def _is_running_sum(first: Sequence[Point], latest: Sequence[Point]) -> bool:
    """A sum of losses does not fall, and rises at about one pace. A long log's samples may hide its resets."""
    slopes = _slopes(latest)
    falls = sum(slope < 0 for slope in slopes)
    return falls <= 1 and median(slopes) <= _SLOPE_FACTOR * max(_slopes(first))


def _slopes(points: Sequence[Point]) -> list[float]:
    """Return the change for each step, between each point and the next."""
    slopes = []
    for (step, value), (next_step, next_value) in pairwise(points):
        slopes.append((next_value - value) / (next_step - step))
    return slopes
