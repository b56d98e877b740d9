"""Making one rising step out of a log's counters, and judging the pace."""

from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from clusterq.telemetry.line_reading import Reading

_PACE_POINTS = 200
_DAY_SECONDS = 86400


class _Count(NamedTuple):
    epoch: int | None
    number: int
    total: int | None


class _Span(NamedTuple):
    steps: int
    seconds: float

    @property
    def pace(self) -> float:
        return self.seconds / self.steps


class StepCounter:
    """Joins an epoch and a counter that may or may not start again with each epoch."""

    def __init__(self, epochs: int | None = None) -> None:
        self.epoch: int | None = None
        self.epochs = epochs
        self.total: int | None = None
        self._first_epoch, self._first_count = 1, 1
        # None until the end of an epoch has shown it.
        self._restarts_each_epoch: bool | None = None
        self._last: _Count | None = None
        self._longest_epoch = 0
        self._epochs_done = 0
        # Whether 3/500 has turned out to mean batch 500 of epoch 3.
        self._is_epoch_and_batch = False

    def note_epoch(self, epoch: float, epochs: int | None) -> None:
        self._first_epoch = min(self._first_epoch, int(epoch))
        if self.epoch is not None and epoch < self.epoch:
            self._epochs_done = 0
        self.epoch, self.epochs = int(epoch), epochs or self.epochs

    def skip(self) -> None:
        """Note that the next count does not follow the last."""
        self._last = None

    def step_of(self, count: int, total: int | None, *, is_named_step: bool, is_global: bool = False) -> int:
        last = self._last
        if last and self.epoch is None and count == last.number and last.total is not None:
            self._is_epoch_and_batch |= not is_named_step and (total or 0) > last.total
        if self._is_epoch_and_batch and total is not None:
            self.note_epoch(count, None)
            count, total = total, None
        self._last, self._first_count = _Count(self.epoch, count, total), min(self._first_count, count)

        if last and self.epoch is not None and last.epoch == self.epoch - 1:
            self._restarts_each_epoch = count < last.number or (count == last.number and bool(total))
            self._epochs_done += count < last.number
        elif last and last.epoch != self.epoch and count > last.number and self._restarts_each_epoch is None:
            # The epochs lie within a step, as those of a policy's update do.
            self._restarts_each_epoch = False
        elif last and total and not is_named_step and count < total * 0.5 and last.number >= total * 0.8:
            # The counter has come to its end and starts again, though no line has named a new epoch.
            self._restarts_each_epoch = True
            self._epochs_done += 1
        if is_global or not self._is_within_epoch(count, total, is_named_step):
            self.total, self._longest_epoch = total or self.total, count
            return count
        if self.epoch is not None:
            self._epochs_done = max(self._epochs_done, self.epoch - self._first_epoch)
        self._longest_epoch = max(self._longest_epoch, count)
        self.total = total * self.epochs if total and self.epochs else None
        return self._epochs_done * (total or self._longest_epoch + 1 - self._first_count) + count

    def _is_within_epoch(self, count: int, total: int | None, is_named_step: bool) -> bool:
        if self._restarts_each_epoch is not None:
            return self._restarts_each_epoch
        if self.epoch is None or not total:
            return False
        if self.epochs and is_named_step:
            # A count of the whole run is as far along as the epochs are.
            done = self.epoch - self._first_epoch
            if done:
                return not done / self.epochs <= count / total <= (done + 1) / self.epochs
            # In the first epoch the two look alike, until the count passes that epoch's share.
            return count / total > 1 / self.epochs or total % self.epochs != 0
        return not is_named_step


class Pace:
    """The seconds that a step takes, over the latest steps and the pauses between them."""

    def __init__(self) -> None:
        self._points: deque[tuple[int, float]] = deque(maxlen=_PACE_POINTS)

    def note(self, step: int, time: float) -> None:
        points = self._points
        if points:
            last_step, last_time = points[-1]
            if time < last_time - _DAY_SECONDS / 2:
                # A clock without a date has passed midnight.
                time += _DAY_SECONDS * round((last_time - time) / _DAY_SECONDS)
            if step == last_step:
                return
            if step < last_step or time < last_time:
                points.clear()
            elif len(points) == _PACE_POINTS and time - points[0][1] < 600:
                # Quick steps: the stretch has to stay long enough for a clock of whole seconds.
                self._points = points = deque(list(points)[::2], maxlen=_PACE_POINTS)
        points.append((step, time))

    def seconds_per_step(self) -> float | None:
        spans = [_Span(to - step, end - start) for (step, start), (to, end) in pairwise(self._points)]
        if len(spans) > 2:
            # The first step compiles, and the longest pause may be a wait in the queue.
            slowest, usual = max(spans, key=lambda span: span.pace), median(span.pace for span in spans)
            if slowest.seconds > 5 and slowest.pace > 5 * usual:
                spans.remove(slowest)
        seconds = sum(span.seconds for span in spans)
        return seconds / sum(span.steps for span in spans) if seconds > 0 else None


class StepsOfWrites:
    """Finds the steps of lines that are written through a bar and have none, as the Hugging Face Trainer's are.

    For each such line tqdm wipes the bar and draws it again, at the exact step. The line goes to stdout and the
    bar to stderr, so either may reach the log long before the other; but both keep their order, and are paired
    in it. Where a line has an epoch, that shows a pair which is wrong.
    """

    def __init__(self) -> None:
        self.waiting: deque[tuple[Reading, int | None, int]] = deque()
        self.has_redraws = False
        self._redraws: deque[int] = deque(maxlen=50_000)
        self._steps_per_epoch = 0.0
        self._last_step, self._stride = 0, 0
        self._fallback_step = 0
        self._is_aligned = True

    def wait(self, reading: Reading, rank: int | None, step_of_bar: int | None) -> None:
        """Take a line. If no redraw ever comes, it gets the bar's step, or with no bar its own number."""
        self._fallback_step = max(step_of_bar or 0, self._fallback_step + (not reading.is_evaluation))
        self.waiting.append((reading, rank, self._fallback_step))

    def note_redraw(self, step: int) -> None:
        self.has_redraws = True
        self._redraws.append(step)

    def skip(self) -> None:
        self._redraws.clear()
        self._is_aligned = False

    def take_pairs(self, *, at_most_waiting: int) -> list[tuple[Reading, int | None, int]]:
        """Return the lines whose steps are known, and guess those of lines that have waited too long."""
        pairs = []
        while self.waiting and (self._redraws or len(self.waiting) > at_most_waiting):
            reading, rank, step = self.waiting.popleft()
            step = self._pair(reading) if self._redraws else self._guess(reading, self._last_step, step)
            if step > self._last_step and not reading.is_evaluation:
                self._stride = step - self._last_step
            if not reading.is_evaluation:
                self._last_step = step
            pairs.append((reading, rank, step))
        return pairs

    def guesses(self) -> list[tuple[Reading, int | None, int]]:
        """Return the lines that still wait, each with its likely step."""
        guessed, last = [], self._last_step
        for reading, rank, step in self.waiting:
            last = self._guess(reading, last, step)
            guessed.append((reading, rank, last))
        return guessed

    def _pair(self, reading: Reading) -> int:
        redraws = self._redraws
        if reading.epoch and self._steps_per_epoch:
            expected = reading.epoch * self._steps_per_epoch
            slack = self._slack(reading.epoch)
            while len(redraws) > 1 and redraws[0] < expected - slack and redraws[1] <= expected + slack:
                redraws.popleft()
            if not self._is_aligned and abs(redraws[0] - expected) > slack:
                return round(expected)
        step = redraws.popleft()
        if reading.epoch and reading.epoch >= 0.05:
            self._steps_per_epoch = step / reading.epoch
        return step

    def _slack(self, epoch: float) -> float:
        """Return by how many steps the rounding of epochs to two places can put a guess off."""
        ratio_error = 0.005 * self._steps_per_epoch / max(self._last_step, 1)
        return self._steps_per_epoch * (0.005 + epoch * ratio_error) + 0.5

    def _guess(self, reading: Reading, last: int, step_of_bar: int) -> int:
        if not self.has_redraws:
            return step_of_bar
        if reading.epoch and self._steps_per_epoch:
            step = round(reading.epoch * self._steps_per_epoch)
            if abs(step - last - self._stride) > self._slack(reading.epoch):
                return step
        return last if reading.is_evaluation else last + max(self._stride, 1)
