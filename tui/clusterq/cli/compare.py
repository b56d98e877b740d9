"""`compare`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from clusterq.base.errors import BadInput
from clusterq.base.text import printable, some_of
from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import out, print_json, print_table, say, state_text

if TYPE_CHECKING:
    from clusterq.runs.tracking import TrackedJob
    from clusterq.services.compare.comparison import ComparedRun, Comparer, Comparison
    from clusterq.telemetry.goals import Goal

_PLOT_HEIGHT, _PLOT_WIDTH = 14, 120
_PLOTTED_SETS = 4
_CELL_LENGTH = 60
_OTHER_METRICS_NAMED = 12


def compare(
    references: Annotated[
        list[str],
        typer.Argument(
            metavar="GROUP|JOB...",
            help="Sweeps, arrays and jobs: by id, run directory or name, or last.",
            show_default=False,
            autocompletion=completion.job_ids,
        ),
    ],
    metric: Annotated[
        list[str] | None,
        typer.Option(
            "--metric", "-m", metavar="NAME", help="Show this metric, and plot the first. Repeatable."
        ),
    ] = None,
    goal: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=min|max", help="Say whether a metric is best low or high. Repeatable."),
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Put its best or lowest first, as in lr, loss.best or time."),
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="Reverse the order.")] = False,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the first N runs.")] = None,
    plot: Annotated[bool, typer.Option(help="Draw the first runs' curves, or size against quality.")] = True,
    log_scale: Annotated[bool, typer.Option("--log-scale", help="Draw the curves on a log scale.")] = False,
    diff: Annotated[
        bool, typer.Option("--diff", help="Print how the others' code differs from the first run's.")
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each run.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Put runs side by side: what differs, their last and best metrics, and what they cost.

    Example: clusterq compare 4711 4712 --sort eval_loss.best
    """
    from clusterq.services.compare import export
    from clusterq.services.compare.columns import column_named, in_order
    from clusterq.services.compare.comparison import Comparer
    from clusterq.services.compare.members import find_members

    if as_csv and (as_json or diff):
        raise BadInput(f"--csv does not go with {'--json' if as_json else '--diff'}.", "Give one of them.")
    goals = dict(map(_parse_goal, goal or []))
    members = find_members(references)
    if diff:
        jobs = members.jobs
        if len(references) == 1:
            # The code of a sweep changes with its reruns.
            jobs = sorted(jobs, key=lambda tracked: tracked.run.created if tracked.run else 0)
        _print_diffs(jobs, as_json=as_json)
        return
    comparer = Comparer(goals)
    comparison = comparer.compare(members, may_fork=True)
    chosen = [comparison.metric_named(name) for name in dict.fromkeys(metric or [])]
    with_goals = [comparison.metric_named(name) for name in goals]
    shown = chosen or list(dict.fromkeys([*with_goals, *comparison.headline]))
    column = column_named(comparison, sort) if sort else None
    if column and column.metric and not chosen:
        shown = list(dict.fromkeys([column.metric, *shown]))
    # A program gets the runs as they were named, and a person the best first.
    if not column and shown and (top or not (as_json or as_csv)):
        column = column_named(comparison, f"{shown[0]}.last")
    if column:
        runs = in_order(comparison, column, reverse=reverse)
    else:
        runs = comparison.runs[::-1] if reverse else comparison.runs
    runs = runs[:top]
    if as_json:
        print_json(export.as_json(comparison, runs, chosen or comparison.metrics))
    elif as_csv:
        export.as_csv(sys.stdout, comparison, runs, chosen or comparison.metrics)
    else:
        _print_runs(comparison, runs, shown)
        if plot:
            _print_plots(comparer, comparison, runs, shown, log_scale=log_scale)
        _say_what_else(comparison, shown)
    for note in comparison.notes:
        say(note)


def _parse_goal(text: str) -> tuple[str, "Goal"]:
    name, _, goal = text.rpartition("=")
    if not name or goal not in ("min", "max"):
        raise BadInput(f"--goal {text} is not NAME=min or NAME=max.", "Write it as in: --goal elbo=max")
    return name, "min" if goal == "min" else "max"


def _print_runs(comparison: "Comparison", runs: list["ComparedRun"], metrics: list[str]) -> None:
    from clusterq.services.compare.columns import columns_of, winners
    from clusterq.views.compare.cells import cell, heading, shortened

    columns = columns_of(comparison, metrics, only_telling=True)
    winning = [winners(comparison, column) for column in columns]
    rows = []
    for run in runs:
        row = []
        for column, keys in zip(columns, winning, strict=True):
            text, style = cell(column, run, is_winner=run.key in keys)
            if column.kind == "state":
                row.append(state_text("REJECTED" if run.results.is_rejected else text))
            else:
                row.append(Text(shortened(text, _CELL_LENGTH), style))
        rows.append(row)
    print_table([heading(column) for column in columns], rows)


def _print_plots(
    comparer: "Comparer",
    comparison: "Comparison",
    runs: list["ComparedRun"],
    metrics: list[str],
    *,
    log_scale: bool,
) -> None:
    from clusterq.views.compare import plots

    def show(title: str, drawing: plots.Drawing, entries: list[tuple[str, "ComparedRun"]]) -> None:
        width = min(out.width, _PLOT_WIDTH)
        out.print()
        out.print(Text.assemble((printable(title), "bold"), ("  " + drawing.note, "dim")))
        out.print(drawing.plot, *plots.legend(entries, width), width=width, sep="\n")

    with_curves = [name for name in metrics if comparison.has_curve(name)]
    if with_curves:
        metric = with_curves[0]
        having = [run for run in runs if metric in run.scores]
        entries = list(zip(plots.LETTERS, having[: plots.CURVES_UNASKED], strict=False))
        traces = [
            plots.Trace(letter, run, comparer.series.for_plot(run.tracked).points) for letter, run in entries
        ]
        title = metric if len(entries) == len(having) else f"{metric} of the first {len(entries)} runs"
        if traces:
            drawing = plots.curves_plot(traces, metric, _PLOT_HEIGHT, plots.PlotOptions(log_scale))
            show(title, drawing, entries)
    for basis in list(comparison.bases or [""])[:_PLOTTED_SETS]:
        alike = [run for run in runs if run.results.basis and basis in ("", run.results.basis)]
        quality = plots.quality_metric(alike)
        if quality and len(alike) > 1:
            entries = list(zip(plots.LETTERS, alike, strict=False))
            letters = {run.key: letter for letter, run in entries}
            title = f"{quality} against size" + (f", {comparison.bases[basis]}" if basis else "")
            show(title, plots.size_plot(alike, letters, quality, _PLOT_HEIGHT), entries)


def _say_what_else(comparison: "Comparison", shown: list[str]) -> None:
    from clusterq.services.compare.settings import COMMIT

    if others := [name for name in comparison.metrics if name not in shown]:
        say(f"--metric also shows {some_of(others, _OTHER_METRICS_NAMED)}.")
    if any(COMMIT in run.params for run in comparison.runs):
        say("Their code differs; --diff shows how.")


def _print_diffs(jobs: list["TrackedJob"], *, as_json: bool) -> None:
    from clusterq.services.compare.code import code_changes
    from clusterq.views.compare.diff import patch_lines

    if len(jobs) < 2:
        raise BadInput("A diff needs two runs.", "Name both, as in: clusterq compare --diff 4711 4712")
    diffs = []
    for other, change in code_changes(jobs):
        if as_json:
            ids = {"from": jobs[0].job.id, "to": other.job.id}
            diffs.append(ids | {"summary": change.summary, "patch": change.patch})
            continue
        for sentence in change.summary:
            say(sentence)
        if out.is_terminal:
            for line, style in patch_lines(change.patch):
                out.print(Text(line, style), soft_wrap=True)
        else:
            sys.stdout.write(change.patch)
    if as_json:
        print_json({"diffs": diffs})
