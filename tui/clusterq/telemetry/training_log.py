"""Following a training run through the lines of its log."""

import copy
import math
import re
from collections.abc import Sequence
from typing import Literal

from clusterq.logs.bars import WIPE
from clusterq.logs.lines import split_label, without_codes
from clusterq.plan.metric_patterns import MetricPattern
from clusterq.telemetry import names
from clusterq.telemetry.activity import activity_in, planned_epochs, planned_steps
from clusterq.telemetry.box import Box
from clusterq.telemetry.curve import MAX_POINTS, MAX_SERIES, Curves
from clusterq.telemetry.line_reading import BarState, LineReader, Reading, split_message_from_bar
from clusterq.telemetry.loose_values import REPEATS_OF_A_CURVE, LooseValues
from clusterq.telemetry.metrics import Activity, Point, Progress
from clusterq.telemetry.numbered_lines import NumberedLines
from clusterq.telemetry.position import Position
from clusterq.telemetry.quoted_source import QuotedSource
from clusterq.telemetry.steps import StepCounter, StepsOfWrites
from clusterq.telemetry.training_bar import TrainingBar

_MAX_WAITING_LINES = 500
_FIRST_SECONDS = 30
_BAR_RATE = "it/s"
_BAR_OF_STEPS = re.compile(r"(?i)\bsteps\W*$")
# What mpirun --tag-output puts before a line.
_MPI_TAG = re.compile(r"\[\d+,(\d+)\]<std(?:out|err)>:")
_DOWNLOAD_BAR = "━━"
_CURSOR_UP = "\x1b[A"


class TrainingLog:
    """Takes a job's lines in order, and keeps its curves, its progress and what it is doing."""

    def __init__(self, patterns: Sequence[MetricPattern], max_points: int = MAX_POINTS) -> None:
        self.activity: Activity = "starting"
        self._lines = LineReader(patterns)
        self._curves, self._loose = Curves(max_points), LooseValues(max_points)
        self._at, self._counter, self._writes = Position(), StepCounter(), StepsOfWrites()
        # Whether lines have given their own step, with a measure. Bars and bare counters then count for less.
        self._has_own_steps = False
        self._bar = TrainingBar()
        self._box = Box()
        self._is_after_wipe = False
        # Whether it is the Hugging Face Trainer, whose bar counts the steps of the whole run.
        self._is_trainer = False
        self.planned_steps: int | None = None
        # The first two steps that lines gave, which show that their counter moves.
        self._counted: set[int] = set()
        self._names_with_steps: set[str] = set()
        self._numbered = NumberedLines()
        self._source = QuotedSource()
        self._has_patterns = bool(patterns)

    @property
    def step(self) -> int | None:
        return self._at.step

    def add_line(self, raw: bytes) -> None:
        """Take a line with its label, and every state of it if it was redrawn."""
        line = raw.decode(errors="replace")
        rank, label, states = split_label(line)
        if rank is None and "]<std" in line and (tag := _MPI_TAG.search(line, 0, 100)):
            rank, states = int(tag[1]), line[: tag.start()] + line[tag.end() :]
        elif rank is not None and not label.endswith("]:"):
            if misread := self._numbered.judge(rank, states, raw):
                self._read_again(misread)
            if self._numbered.are_steps:
                rank, states = None, line
        for state in states.split("\r"):
            text = without_codes(state)
            if text and not text.isspace():
                # A pattern may span both.
                for piece in [text] if self._has_patterns else split_message_from_bar(text):
                    self._add_text(piece, rank)
            elif text.startswith(WIPE) and self._bar.state and self._at.follows(rank):
                # A bar below the first is wiped with the cursor moved down.
                self._is_after_wipe = self._is_after_wipe or _CURSOR_UP not in state

    def _read_again(self, lines: list[bytes]) -> None:
        self._curves.clear()
        self._at.rank = self._at.step = None
        for line in lines:
            self.add_line(line)

    def skip(self) -> None:
        """Note that the next line does not follow the last."""
        self._store_written(at_most_waiting=0)
        self._writes.skip()
        self._counter.skip()
        self._box = Box()
        self._source = QuotedSource()
        self._is_after_wipe = False

    def _add_text(self, text: str, rank: int | None) -> None:
        if self._source.has(text, rank):
            return
        if text.startswith("slurmstepd"):
            # It speaks of Slurm's steps, as in `slurmstepd-a100-1: error: *** STEP 12.0 ON a100-1 CANCELLED`.
            return
        if text.startswith("clusterq_ptq: "):
            # A quantization's progress is in its events, and its figures are in its report.
            return
        if text.startswith("clusterq: "):
            # The job has started, or started again.
            self._counter.skip()
            if text.endswith(" starts"):
                self.activity = "starting"
            return
        for reading, its_rank, its_text in self._box.in_order(self._lines.read(text), rank, text):
            self._add_reading(reading, its_rank, its_text)

    def _add_reading(self, reading: Reading, rank: int | None, text: str) -> None:
        if reading.bar:
            self._add_bar(reading, reading.bar, rank)
            return
        is_counted = reading.step is not None or reading.epoch is not None
        if reading.has_measure or (is_counted and reading.values):
            if reading.is_evaluation and self._has_the_trainings_step(reading):
                self._curves.add(reading.values, self._count(reading, rank) or 0, rank)
                self.activity = "training"
                return
            self._add_values(reading, rank)
            if reading.is_evaluation:
                is_under_way = reading.step is not None and reading.total and reading.step < reading.total
                self.activity = "evaluating" if is_under_way else "training"
            else:
                self.activity = "finished" if "train_runtime" in reading.values else "training"
            return
        activity = activity_in(text)
        if activity and (activity != "training" or self._at.step is not None):
            self.activity = activity
        if not self._curves:
            self.planned_steps = planned_steps(text) or self.planned_steps
            self._counter.epochs = planned_epochs(text) or self._counter.epochs
        if is_counted and not activity and not reading.is_evaluation:
            self._count(reading, rank)
        elif reading.values and not is_counted and _DOWNLOAD_BAR not in text:
            self._loose.add(reading.values, self._at.step, rank)

    def _has_the_trainings_step(self, reading: Reading) -> bool:
        """Tell whether the 50/900 of an evaluation's line counts the training's steps, and not its own batches."""
        if reading.step is None or not reading.is_named_step or not reading.total:
            return False
        if reading.opens_as_evaluation or self._bar.state:
            return False
        return reading.total == self._counter.total or not self._has_training_loss()

    def _has_training_loss(self) -> bool:
        return any(names.is_loss(name) and not names.is_evaluation(name) for name in self._curves)

    def _add_values(self, reading: Reading, rank: int | None) -> None:
        """Store a line's values at its own step, at the step of its bar's redraw, or at the present one."""
        if reading.step is not None and not reading.is_evaluation:
            if reading.has_measure or not self._has_own_steps or reading.is_named_step:
                step = self._count(reading, rank)
                self._has_own_steps |= reading.has_measure
                self._note_names(reading)
            else:
                step = self._at.step
        elif (
            reading.step is not None and reading.is_named_step and not reading.total and reading.epoch is None
        ):
            step = (
                reading.step
                if self._at.step is None or self._at.unit != "step"
                else max(reading.step, self._at.step)
            )
        elif reading.step is None and self._is_written_through_bar(reading):
            if self._at.follows(rank):
                self._writes.wait(reading, rank, self._at.step if self._bar.state else None)
                self._store_written(at_most_waiting=_MAX_WAITING_LINES)
            return
        else:
            step = self._place(reading, rank)
            self._counter.epochs = reading.epochs or self._counter.epochs
            if self._has_own_steps or self._bar.has_values:
                self._rename_summary(reading)
        self._curves.add(reading.values, step or 0, rank)

    def _note_names(self, reading: Reading) -> None:
        if len(self._names_with_steps) < MAX_SERIES:
            self._names_with_steps.update(reading.values)

    def _rename_summary(self, reading: Reading) -> None:
        """Keep a line without a step, such as an epoch's mean loss, out of the curves of the lines with one."""
        values = {}
        for name, value in reading.values.items():
            is_taken = name in self._names_with_steps and not names.is_evaluation(name)
            values[f"epoch_{name}" if is_taken else name] = value
        reading.values = values

    def _is_written_through_bar(self, reading: Reading) -> bool:
        if self._has_own_steps or self._bar.has_values:
            return False
        is_of_trainer = reading.epoch is not None and any(
            name in reading.values for name in ("learning_rate", "eval_runtime", "train_runtime")
        )
        self._is_trainer |= is_of_trainer
        return is_of_trainer or self._writes.has_redraws or self._is_after_wipe

    def _store_written(self, *, at_most_waiting: int) -> None:
        for reading, rank, step in self._writes.take_pairs(at_most_waiting=at_most_waiting):
            self._curves.add(reading.values, step, rank)

    def _place(self, reading: Reading, rank: int | None) -> int:
        """Return the step of a line that has none: its epoch, or else the present step, or else its number."""
        if reading.epoch is not None and self._counts_epochs(reading.epoch):
            return self._count(reading, rank) or 0
        if not self._at.follows(rank):
            return self._at.step or 0
        # Several lines may make up one step, each with its own names.
        is_repeat = not self._at.names_at_step.isdisjoint(reading.values)
        if reading.is_evaluation and self._has_training_values():
            is_repeat = False
        counter_stands_still = self._at.unit == "epoch" or (
            not self._bar.state and len(self._counted) < 2 and self._at.step == self._at.first_step
        )
        # Under one step's loss, several lines may give the same scores, as of each class.
        is_detail = self._has_training_loss() and not any(map(names.is_loss, reading.values))
        if is_repeat and counter_stands_still and not self._has_own_steps and not is_detail:
            self._at.unit = "line"
        if self._at.unit == "line" and (is_repeat or self._at.step is None):
            self._advance((self._at.step or 0) + 1, reading, rank)
        self._at.names_at_step.update(reading.values)
        return self._at.step or 0

    def _counts_epochs(self, epoch: float) -> bool:
        """Tell whether epochs are the finest count that the log has."""
        if self._at.unit == "line":
            return (
                epoch.is_integer() and (self._at.step or 0) < REPEATS_OF_A_CURVE and not self._writes.waiting
            )
        return self._at.unit == "epoch"

    def _has_training_values(self) -> bool:
        return bool(self._writes.waiting) or not all(map(names.is_evaluation, self._curves))

    def _count(self, reading: Reading, rank: int | None) -> int | None:
        """Return the step that a line's counters give, and make it the present one."""
        counter = self._counter_for(rank)
        if reading.epoch is not None:
            counter.note_epoch(reading.epoch, reading.epochs)
        if reading.step is not None:
            is_bare = not reading.values and not reading.total
            if is_bare and (self._has_own_steps or self._bar.state or counter.total):
                return self._at.step
            step = counter.step_of(
                reading.step,
                reading.total,
                is_named_step=reading.is_named_step,
                is_global=reading.is_global_step,
            )
            if len(self._counted) < 2:
                self._counted.add(step)
            self._set_unit("step")
        elif reading.epoch is not None and self._counts_epochs(reading.epoch):
            step = int(reading.epoch)
            self._set_unit("epoch")
        else:
            return self._at.step
        self._advance(step, reading, rank)
        return step

    def _counter_for(self, rank: int | None) -> StepCounter:
        """Return the counter, or a copy of it for a rank that may lag behind the one that is followed."""
        return self._counter if self._at.follows(rank) else copy.copy(self._counter)

    def _set_unit(self, unit: Literal["epoch", "step"]) -> None:
        if unit == self._at.unit:
            return
        if self._at.unit == "line":
            # What came before the first counter was a setting, or an evaluation of the untrained model.
            self._loose.clear()
            for name, curve in list(self._curves.items()):
                if names.is_evaluation(name):
                    curve.points = [(0, curve.points[-1][1])]
                else:
                    del self._curves[name]
        self._at.unit = unit
        self._at.forget_earlier_steps()

    def _advance(self, step: int, reading: Reading, rank: int | None) -> None:
        """Move to the step of the rank that is followed, or to another's if that one has fallen silent."""
        present = self._at.step
        if self._at.follows(rank) or (
            present is not None and step - present > 20 * self._curves.usual_stride()
        ):
            self._at.move_to(step, reading, rank)

    def _add_bar(self, reading: Reading, bar: BarState, rank: int | None) -> None:
        if not self._at.follows(rank) and self._bar.state:
            # Every rank draws the same bars, but its loss is its own.
            not_finite = {name: value for name, value in reading.values.items() if not math.isfinite(value)}
            self._curves.add(not_finite, self._at.step or 0, rank)
            return
        before = self._bar.state
        has_trained = self._writes.has_redraws or self._has_own_steps
        activity = self._bar.activity_of(reading, bar, has_trained=has_trained)
        if before and not self._bar.state and not self._has_own_steps:
            self._curves.pop(_BAR_RATE, None)
            self._counter = StepCounter(self._counter.epochs)
            self._at.forget_earlier_steps()
        if activity == "training":
            self._add_training_bar(reading, bar, rank)
        elif activity:
            if self.activity != "finished":
                is_over = activity == "evaluating" and bar.done == bar.total
                self.activity = "training" if is_over and self._at.step is not None else activity
            if activity == "evaluating" and reading.has_measure:
                reading.values = {_of_evaluation(name): value for name, value in reading.values.items()}
                self._curves.add(reading.values, self._at.step or 0, rank)

    def _add_training_bar(self, reading: Reading, bar: BarState, rank: int | None) -> None:
        if reading.step is not None and reading.is_named_step:
            reading.total = reading.total or (bar.total if reading.step == bar.done else None)
        elif self._has_own_steps:
            # The lines have the step, but only the bar may have the total.
            has_epochs = reading.epoch is not None or self._counter.epoch is not None
            if bar.total and (self._at.step or 0) <= bar.total and not has_epochs:
                self.planned_steps, self._bar.state = bar.total, bar
            self._curves.add(reading.values, self._at.step or 0, rank)
            return
        else:
            reading.step, reading.total = bar.done, bar.total
        has_moved = bar.done and not (self._bar.state and bar.done == self._bar.state.done)
        if has_moved and not (self._is_trainer and self.activity == "finished"):
            self.activity = "training"
        self._bar.update(reading, bar)
        if reading.epoch is None and self._bar.outer:
            reading.epoch, reading.epochs = self._bar.outer.done, self._bar.outer.total
        if reading.epoch is not None:
            self._counter.note_epoch(reading.epoch, reading.epochs)
        # Where no line names the epochs, only the bar's return to its start can show them.
        is_called_steps = self._counter.epoch is not None and bool(_BAR_OF_STEPS.search(bar.description))
        is_named_step = reading.is_named_step or self._is_trainer or is_called_steps
        step = self._counter.step_of(
            reading.step, reading.total, is_named_step=is_named_step, is_global=reading.is_global_step
        )
        self._set_unit("step")
        self._advance(step, reading, rank)
        if self._is_after_wipe:
            self._is_after_wipe = False
            self._writes.note_redraw(step)
            self._store_written(at_most_waiting=_MAX_WAITING_LINES)
        if self._bar.shows_own_values(reading, bar, step):
            self._note_names(reading)
            if bar.per_second:
                reading.values[_BAR_RATE] = bar.per_second
            self._curves.add(reading.values, step, rank)

    def _are_curves(self) -> bool:
        """Tell whether what was stored is more than settings and messages that hold a word such as loss or step."""
        if self._has_patterns or self._writes.waiting:
            return True
        if self._at.unit != "line":
            return any(
                names.is_measure(name) or len(curve.points) > 1 for name, curve in self._curves.items()
            )
        # Each rank may print the same setting.
        return any(curve.has_changed for curve in self._curves.values())

    def series(self) -> dict[str, list[Point]]:
        """Return a copy of each curve's points."""
        curves = copy.copy(self._curves)
        guesses = self._writes.guesses()
        for name in {name for reading, _, _ in guesses for name in reading.values} & curves.keys():
            curves[name] = copy.deepcopy(curves[name])
        for reading, rank, step in guesses:
            curves.add(reading.values, step, rank)
        series = {name: list(curve.points) for name, curve in curves.items()} if self._are_curves() else {}
        for name, curve in self._loose.proven(has_steps=bool(self._at.step)):
            series.setdefault(name, list(curve.points))
        return series

    def progress(self) -> Progress | None:
        """Return the progress, with the pace and the time left only as far as the log itself tells them."""
        step, total = self._at.step, None
        if self._writes.waiting and (self._writes.has_redraws or not self._bar.state):
            step = max(step or 0, self._writes.guesses()[-1][2])
        if step is None or (self._at.unit == "line" and not self._are_curves()):
            return None
        if self._at.unit == "step":
            total = self._counter.total or self.planned_steps
        elif self._at.unit == "epoch":
            total = self._counter.epochs
        if total and step > total:
            total = None
        bar, left = self._bar.state, self._at.seconds_left
        pace = self._at.pace.seconds_per_step()
        # A bar's clock has whole seconds, so at first its rate is the better figure.
        if bar and bar.per_second and (not pace or bar.done * pace < _FIRST_SECONDS):
            pace = 1 / bar.per_second
        if total and pace:
            left = (total - step) * pace
        elif self._counter.epoch is not None and bar:
            # What a bar says is left is one epoch's.
            left = None
        if total and left and not pace and step < total:
            pace = left / (total - step)
        return Progress(step, total, pace, left, self._at.unit, self._curves.usual_stride())

    @property
    def steps_done(self) -> int:
        """Return how many steps the log has seen, which leaves out those before a checkpoint that it began at."""
        return (self._at.step or 0) - (self._at.first_step or 0)


def _of_evaluation(name: str) -> str:
    return name if names.is_evaluation(name) else f"eval_{name}"
