"""The columns of a comparison, and sorting by them. The table, the CSV and the app share these."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.services.compare.comparison import ComparedRun, Comparison
from clusterq.services.compare.results import QUALITY
from clusterq.services.compare.settings import as_number
from clusterq.telemetry.goals import Goal, best_of

Kind = Literal["job", "state", "text", "param", "last", "best", "step", "time", "gpu_hours"]
Value = float | str | None

_FIXED_KEYS = ("job", "job_id", "name", "state", "time", "measured_on", "step", "seconds", "gpu_hours")
_OTHER_NAMES = {
    "job": "job_id",
    "id": "job_id",
    "time": "seconds",
    "elapsed": "seconds",
    "size": "size_bytes",
}
_DIGITS = re.compile(r"(\d{1,30})", re.ASCII)


@dataclass(frozen=True)
class Column:
    # Its heading in CSV, and its name for --sort.
    key: str
    kind: Kind
    value: Callable[[ComparedRun], Value]
    metric: str = ""
    goal: Goal | None = None


def columns_of(comparison: Comparison, metrics: Sequence[str], *, only_telling: bool = False) -> list[Column]:
    """With `only_telling`, leave out the columns that are the same for all runs, and say nothing by themselves."""
    runs = comparison.runs
    columns = [Column("job_id", "job", lambda run: run.tracked.job.id)]
    if not only_telling or len({run.tracked.job.name for run in runs}) > 1:
        columns.append(Column("name", "text", lambda run: run.tracked.job.name))
    columns.append(Column("state", "state", lambda run: run.tracked.job.state))
    param_names = _param_names(runs)
    for name in param_names:
        if not only_telling or len(runs) == 1 or len({run.params.get(name) for run in runs}) > 1:
            columns.append(_param_column(name))
    if comparison.bases:
        columns.append(Column("measured_on", "text", lambda run: comparison.bases.get(run.results.basis)))
    for metric in metrics:
        # A parameter such as lr is often printed as a metric too.
        is_taken = metric in param_names or metric in _FIXED_KEYS
        goal = comparison.goal_for(metric)
        key = f"{metric}.last" if is_taken else metric
        columns.append(Column(key, "last", partial(_last, metric), metric, goal))
        if goal and comparison.has_curve(metric):
            columns.append(Column(f"{metric}.best", "best", partial(_best, metric), metric, goal))
    if not only_telling or any(run.step for run in runs):
        columns.append(Column("step", "step", lambda run: run.step))
    columns.append(Column("seconds", "time", lambda run: run.time.seconds))
    if not only_telling or any(run.gpus for run in runs):
        columns.append(Column("gpu_hours", "gpu_hours", lambda run: run.gpu_hours))
    return columns


def _param_names(runs: Sequence[ComparedRun]) -> list[str]:
    """Return them in the order that each run has them in, though a run may lack some."""
    names: list[str] = []
    for of_run in dict.fromkeys(tuple(run.params) for run in runs):
        place = 0
        for name in of_run:
            if name not in names:
                names.insert(place, name)
            place = names.index(name) + 1
    return names


def _param_column(name: str) -> Column:
    return Column(f"param.{name}" if name in _FIXED_KEYS else name, "param", lambda run: run.params.get(name))


def _last(metric: str, run: ComparedRun) -> float | None:
    return run.scores[metric].last if metric in run.scores else None


def _best(metric: str, run: ComparedRun) -> float | None:
    return run.scores[metric].best if metric in run.scores else None


def column_named(comparison: Comparison, name: str) -> Column:
    by_name: dict[str, Column] = {}
    everything = columns_of(comparison, comparison.metrics)
    for column in everything:
        by_name[column.key] = column
        if column.kind == "last":
            by_name[f"{column.metric}.last"] = column
        if column.kind == "last" and column.goal:
            # The best of a single value is that value.
            by_name[f"{column.metric}.best"] = column
    for other, key in _OTHER_NAMES.items():
        if key in by_name:
            by_name.setdefault(other, by_name[key])
    in_lower_case = {key.lower(): column for key, column in by_name.items()}
    column_found = by_name.get(name) or in_lower_case.get(name.lower())
    metric = name.removesuffix(".best")
    if not column_found and metric in comparison.metrics:
        fix = f"Add --goal {metric}=min or --goal {metric}=max."
        raise BadInput(f"The name {metric} does not tell whether low or high is best.", fix)
    if not column_found:
        keys = [column.key for column in everything]
        fix = f"{did_you_mean(name, by_name)}There are {', '.join(keys[:30])}."
        raise BadInput(f"The comparison has no column named {name}.", fix)
    return column_found


def in_order(comparison: Comparison, column: Column, *, reverse: bool = False) -> list[ComparedRun]:
    """Put the best or the lowest first. What is not finite, and then what is missing, is last either way."""
    ranked, not_finite, missing = [], [], []
    for run in comparison.runs:
        value = column.value(run)
        if value is None:
            missing.append(run)
        elif isinstance(value, float) and not math.isfinite(value):
            not_finite.append(run)
        else:
            ranked.append((_sort_key(value), run))
    ranked.sort(key=lambda pair: pair[0], reverse=reverse != (column.goal == "max"))
    runs = [run for _, run in ranked]
    if column.metric in QUALITY and comparison.bases:
        bases = ["", *comparison.bases]
        runs.sort(key=lambda run: bases.index(run.results.basis))
    return runs + not_finite + missing


def _sort_key(value: float | str) -> tuple[int, float, list[str]]:
    """Put numbers before words, and count within words, so that 12_9 comes before 12_10."""
    number = as_number(value) if isinstance(value, str) else value
    if number is not None:
        return 0, number, []
    return 1, 0, [part.zfill(30) if part.isdecimal() else part for part in _DIGITS.split(str(value).lower())]


def matching(runs: list[ComparedRun], query: str) -> list[ComparedRun]:
    """Keep the runs that every word matches: `word`, `name=a,b`, or either after `!` for the opposite."""
    for term in query.lower().split():
        if wanted := term.removeprefix("!"):
            runs = [run for run in runs if _matches(run, wanted) != term.startswith("!")]
    return runs


def _matches(run: ComparedRun, term: str) -> bool:
    job = run.tracked.job
    fields = {"id": job.id, "name": job.name, "state": job.state} | run.params
    values = {name.lower(): value.lower() for name, value in fields.items()}
    name, has_value, alternatives = re.sub("[=:]", "=", term, count=1).partition("=")
    if not has_value:
        return any(term in text for text in (*values.values(), *map(str.lower, run.params)))
    # A value that is still being typed hides nothing.
    if name not in values or not alternatives:
        return not alternatives
    return any(_sort_key(values[name]) == _sort_key(value) for value in alternatives.split(","))


def winners(comparison: Comparison, column: Column) -> set[str]:
    """Return the keys of the runs that have the column's best value, where some other run has a worse one."""
    if not column.goal:
        return set()
    values_by_basis: dict[str, dict[str, float]] = {}
    for run in comparison.runs:
        value = column.value(run)
        if isinstance(value, int | float):
            basis = run.results.basis if column.metric in QUALITY else ""
            values_by_basis.setdefault(basis, {})[run.key] = value
    keys = set()
    for values in values_by_basis.values():
        best = best_of(values.values(), column.goal)
        tied = {key for key, value in values.items() if value == best}
        if len(tied) < len(values):
            keys |= tied
    return keys
