"""`metrics`."""

import math
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import out, print_json, say

if TYPE_CHECKING:
    from clusterq.telemetry.metrics import Metrics, Series


def metrics(
    source: Annotated[
        str,
        typer.Argument(
            metavar="JOB|LOGFILE",
            help="A job id or name, last, a run directory, a log, or TensorBoard's event file or folder.",
            show_default=False,
            autocompletion=completion.job_ids,
        ),
    ],
    series: Annotated[
        list[str] | None, typer.Option("--series", "-s", metavar="NAME", help="Only this series. Repeatable.")
    ] = None,
    pattern: Annotated[
        list[str] | None,
        typer.Option(
            metavar="REGEX", help="For lines that are not understood: each named group is a series."
        ),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each step.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Draw the loss and the other numbers in a log. It works for any Slurm job.

    Example: clusterq metrics 4711 --csv > curves.csv
    """
    from clusterq.services.metrics import read_metrics

    if as_csv and as_json:
        raise BadInput("--csv and --json are two forms of the same output.", "Give one of them.")
    found, notes = read_metrics(source, pattern or [])
    chosen = [_series_named(name, found) for name in series or []]
    if as_json:
        print_json(_as_json(found, chosen or list(found.series.values())))
    elif as_csv:
        _print_csv(chosen or list(found.series.values()))
    elif found.series:
        from clusterq.views.metrics import metrics_view

        out.print(metrics_view(found, chosen))
    for note in notes:
        say(note)


def _series_named(name: str, found: "Metrics") -> "Series":
    if name not in found.series:
        fix = f"{did_you_mean(name, found.series)}Without --series, all are listed."
        raise BadInput(f"There is no series named {name}.", fix)
    return found.series[name]


def _as_json(found: "Metrics", chosen: list["Series"]) -> dict[str, Any]:
    series = {}
    for one in chosen:
        # JSON has no NaN or infinity.
        series[one.name] = [[step, value if math.isfinite(value) else None] for step, value in one.points]
    return {
        "series": series,
        "loss": found.loss and found.loss.name,
        "learning_rate": found.learning_rate and found.learning_rate.name,
        "throughput": found.throughput and found.throughput.name,
        "evaluations": [one.name for one in found.evaluations],
        "progress": found.progress and found.progress._asdict(),
        "activity": found.activity,
        "is_sampled": found.is_sampled,
    }


def _print_csv(chosen: list["Series"]) -> None:
    from clusterq.base.spreadsheet import write_csv

    columns = [dict(one.points) for one in chosen]
    write_csv(sys.stdout, [["step", *(one.name for one in chosen)]])
    steps = sorted(set().union(*columns))
    write_csv(sys.stdout, ([step, *(column.get(step) for column in columns)] for step in steps))
