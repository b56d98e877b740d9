"""A comparison as JSON and as CSV."""

import math
from collections.abc import Sequence
from typing import Any, TextIO

from clusterq.base.spreadsheet import CsvCell, number_or_text, write_csv
from clusterq.services.compare.columns import Column, columns_of
from clusterq.services.compare.comparison import ComparedRun, Comparison
from clusterq.services.compare.settings import COMMIT


def as_json(comparison: Comparison, runs: Sequence[ComparedRun], metrics: Sequence[str]) -> dict[str, Any]:
    return {
        "runs": [_run_as_json(run, metrics) for run in runs],
        "goals": {name: comparison.goal_for(name) for name in metrics},
        "notes": [note.strip() for note in comparison.notes],
    }


def _run_as_json(run: ComparedRun, metrics: Sequence[str]) -> dict[str, Any]:
    job, stored = run.tracked.job, run.tracked.run
    last, best = {}, {}
    for name in metrics:
        if score := run.scores.get(name):
            # JSON has no NaN or infinity.
            last[name] = score.last if math.isfinite(score.last) else None
            if score.best is not None:
                best[name] = score.best
    return {
        "job_id": job.id or None,
        "name": job.name,
        "state": job.state,
        "run_dir": str(stored.folder) if stored else None,
        "group": (stored.group or None) if stored else None,
        "params": run.params,
        "metrics": last,
        "best": best,
        "not_finite": run.not_finite,
        "step": run.step,
        "seconds": run.time.seconds,
        "gpu_hours": run.gpu_hours,
        "time_is_whole": run.time.is_whole,
        "measured_on": run.results.basis or None,
        "rejected": run.results.is_rejected,
    }


def as_csv(file: TextIO, comparison: Comparison, runs: Sequence[ComparedRun], metrics: Sequence[str]) -> None:
    columns = columns_of(comparison, metrics)
    write_csv(file, [[column.key for column in columns]])
    write_csv(file, ([_csv_cell(column, run) for column in columns] for run in runs))


def _csv_cell(column: Column, run: ComparedRun) -> CsvCell:
    if column.key == "measured_on":
        return run.results.basis
    value = column.value(run)
    # A commit such as 1234e56 is no number.
    if isinstance(value, str) and column.kind in ("job", "param") and column.key != COMMIT:
        return number_or_text(value)
    return value
