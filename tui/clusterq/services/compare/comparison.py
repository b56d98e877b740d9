"""A comparison: for each run, what sets it apart, how well it did and what it cost."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from clusterq.base.errors import BadInput, ClusterqError, did_you_mean
from clusterq.base.processes import map_in_processes
from clusterq.base.units import counted
from clusterq.runs.attempts import TimeRun, size_of, time_run
from clusterq.runs.tracking import TrackedJob
from clusterq.services.compare.members import Members, identity
from clusterq.services.compare.results import GOALS_OF_A_REPORT, Results, read_results
from clusterq.services.compare.series import RunSeries, SeriesBook
from clusterq.services.compare.settings import differences
from clusterq.telemetry import names
from clusterq.telemetry.goals import Goal, best_of, goal_of

_HEADLINE_METRICS = 3
_NOTES_OF_A_KIND = 3
_RUNS_WORTH_A_FORK, _RUNS_BEFORE_A_FORK = 100, 4


class Score(NamedTuple):
    # It may be NaN or infinite.
    last: float
    # Only a metric that should be low or high has a best value.
    best: float | None = None
    # How many points were read. A skim reads few, but more than one of any curve.
    points: int = 1
    goal: Goal | None = None


@dataclass(frozen=True)
class ComparedRun:
    tracked: TrackedJob
    params: dict[str, str]
    scores: dict[str, Score]
    step: int | None
    time: TimeRun
    gpus: int
    results: Results
    is_sampled: bool = False
    # Why a part of it cannot be read.
    problem: str = ""

    @cached_property
    def key(self) -> str:
        return identity(self.tracked)

    @property
    def gpu_hours(self) -> float | None:
        return None if self.time.seconds is None else self.time.seconds * self.gpus / 3600

    @property
    def not_finite(self) -> list[str]:
        return [name for name, score in self.scores.items() if not math.isfinite(score.last)]


@dataclass(frozen=True)
class Comparison:
    runs: list[ComparedRun]
    given_notes: list[str] = field(default_factory=list)

    @cached_property
    def _lengths(self) -> dict[str, int]:
        """The most points that a run has of each metric. Those that the most runs have come first."""
        lengths: dict[str, int] = {}
        run_counts = Counter[str]()
        for run in self.runs:
            run_counts.update(run.scores.keys())
            for name, score in run.scores.items():
                lengths[name] = max(lengths.get(name, 0), score.points)
        return {name: lengths[name] for name, _ in run_counts.most_common()}

    @cached_property
    def _goals(self) -> dict[str, Goal]:
        goals = {}
        for run in self.runs:
            goals.update({name: score.goal for name, score in run.scores.items() if score.goal})
        return goals

    def goal_for(self, metric: str) -> Goal | None:
        return self._goals.get(metric)

    @cached_property
    def headline(self) -> list[str]:
        """The few metrics that are shown unasked. The first is the one that runs are judged by."""
        reported = {name for run in self.runs for name in run.results.figures}
        if reported & GOALS_OF_A_REPORT.keys():
            return [name for name in GOALS_OF_A_REPORT if name in reported]
        held_out = {name: length for name, length in self._lengths.items() if names.is_evaluation(name)}
        training = {name: length for name, length in self._lengths.items() if name not in held_out}
        scores = [name for name in held_out if self.goal_for(name) and not names.is_loss(name)]
        others = [name for name in training if self.goal_for(name) and not names.is_loss(name)]
        loss = names.choose_loss(training)
        ranked = [names.choose_loss(held_out), *scores[:1], loss, *scores[1:], *others]
        chosen = [name for name in ranked if name] or list(self._lengths)
        return chosen[:_HEADLINE_METRICS]

    @cached_property
    def metrics(self) -> list[str]:
        """Every metric: the headline's, the other measures, and then the rest."""
        return list(dict.fromkeys([*self.headline, *filter(self.goal_for, self._lengths), *self._lengths]))

    @property
    def default_metric(self) -> str:
        """Return the one to plot unasked: the first of the headline that makes a curve, if any does."""
        return next(filter(self.has_curve, self.headline), next(iter(self.headline), ""))

    def has_curve(self, metric: str) -> bool:
        return self._lengths.get(metric, 0) > 1

    def metric_named(self, name: str) -> str:
        if name not in self._lengths:
            known = f"They have {', '.join(self.metrics[:20])}." if self.metrics else "They have none yet."
            raise BadInput(f"No run has a metric named {name}.", did_you_mean(name, self.metrics) + known)
        return name

    @cached_property
    def bases(self) -> dict[str, str]:
        """A label for each thing that quality was measured on, if there are several."""
        bases = dict.fromkeys(run.results.basis for run in self.runs if run.results.basis)
        if len(bases) < 2:
            return {}
        return {basis: f"set {number}" for number, basis in enumerate(bases, 1)}

    @property
    def notes(self) -> list[str]:
        notes = list(self.given_notes)
        if self.bases:
            notes.append(
                "Quality was measured on different sources or text, so each set is ranked by itself. "
                "Runs of one source that are given one --eval-dataset can be ranked together."
            )
            notes += [f"  {label}: {basis}" for basis, label in self.bases.items()][: 4 * _NOTES_OF_A_KIND]
        problems = [f"Job {run.tracked.job.id}: {run.problem}" for run in self.runs if run.problem]
        notes += problems[:_NOTES_OF_A_KIND]
        if more := problems[_NOTES_OF_A_KIND:]:
            notes.append(f"So it is with {counted(len(more), 'more run')}.")
        if sampled := sum(run.is_sampled for run in self.runs):
            notes.append(f"The best of {counted(sampled, 'run')} is that of a sample of a long log.")
        return notes


class Comparer:
    """It reads an ended run once, and of any other only what is new. One thread at a time may use it."""

    def __init__(self, goals: Mapping[str, Goal] | None = None) -> None:
        """`goals` are the user's word on which metrics should be low or high, whatever their names suggest."""
        self._goals = dict(goals or {})
        self.series = SeriesBook(self._goal_of)
        self._ended: dict[str, ComparedRun] = {}
        self._params: dict[tuple[str, ...], list[dict[str, str]]] = {}

    def compare(self, members: Members, *, may_fork: bool = False) -> Comparison:
        self.series.begin(len(members.jobs))

        def read(pair: tuple[TrackedJob, dict[str, str]]) -> ComparedRun:
            tracked, params = pair
            run = self._ended.get(identity(tracked))
            if not run or run.tracked.job != tracked.job or run.params != params:
                run = self._read(tracked, params, time_run(tracked, members.accounted.get(tracked.job.id)))
            if tracked.job.has_ended:
                self._ended[run.key] = run
            return run

        pairs = list(zip(members.jobs, self._params_of(members), strict=True))
        started = sum(tracked.job.state != "PENDING" for tracked in members.jobs)
        if not may_fork or started < _RUNS_WORTH_A_FORK:
            return Comparison(list(map(read, pairs)), members.notes)
        # The first few teach the reader their forms of line, which the children then share.
        first = list(map(read, pairs[:_RUNS_BEFORE_A_FORK]))
        return Comparison(first + map_in_processes(read, pairs[_RUNS_BEFORE_A_FORK:]), members.notes)

    def _goal_of(self, metric: str) -> Goal | None:
        return self._goals.get(metric) or goal_of(metric)

    def _params_of(self, members: Members) -> list[dict[str, str]]:
        keys = tuple(map(identity, members.jobs))
        if keys not in self._params:
            self._params = {keys: differences(members.jobs, members.first_attempts)}
        return self._params[keys]

    def _read(self, tracked: TrackedJob, params: dict[str, str], time: TimeRun) -> ComparedRun:
        results, problem = Results({}), ""
        try:
            if tracked.run:
                results = read_results(tracked.run)
        except ClusterqError as error:
            problem = error.cause
        if tracked.source == "run" and "damaged" in tracked.job.reason:
            problem = tracked.job.reason
        series = self.series.for_table(tracked)
        scores = self._scores_of(series, results)
        step = max((points[-1][0] for points in series.points.values() if points), default=None)
        _, gpus = size_of(tracked)
        return ComparedRun(tracked, params, scores, step, time, gpus, results, series.is_sampled, problem)

    def _scores_of(self, series: RunSeries, results: Results) -> dict[str, Score]:
        scores = {}
        for name, points in series.points.items():
            if points:
                goal = self._goal_of(name)
                best = best_of((value for _, value in points), goal) if goal else None
                scores[name] = Score(points[-1][1], best, len(points), goal)
        for name, value in results.figures.items():
            scores[name] = Score(value, goal=self._goal_of(name) or GOALS_OF_A_REPORT.get(name))
        return scores
