"""The plots below the table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.console import Group
from rich.text import Text

from clusterq.app.compare.live import LiveComparison
from clusterq.app.widgets.boxes import FRAME_COLUMNS, FRAME_LINES, Box, Row, shares
from clusterq.app.widgets.table import WIDE
from clusterq.app.wording import dotted
from clusterq.services.compare.comparison import ComparedRun, Comparison
from clusterq.services.compare.results import QUALITY, SIZE
from clusterq.views.compare import plots

_LINES_OF_A_SMALL_PLOT = 9
_MOST_LEGEND_LINES = 6
_GOAL_WORDS = {"min": "lower is better", "max": "higher is better", None: ""}
_NO_METRICS = "No run has printed a number yet. `clusterq metrics JOB` says more about one of them."


class Scene(NamedTuple):
    """All that is drawn. A thread draws it, while the screen goes on."""

    comparison: Comparison
    # Those that the filter shows, and the one under the cursor.
    runs: Sequence[ComparedRun]
    current: ComparedRun | None
    # The plotted runs' letters, by their keys.
    letters: Mapping[str, str]
    metric: str
    options: plots.PlotOptions


def lay_out(scene: Scene, live: LiveComparison, width: int, height: int) -> list[Row]:
    comparison = scene.comparison
    if not scene.metric:
        return [Row([Box("Metrics", Text(_NO_METRICS if comparison.runs else "", "dim"))], height)]
    entries = sorted((scene.letters[run.key], run) for run in comparison.runs if run.key in scene.letters)
    if scene.metric in (*QUALITY, SIZE) and plots.quality_metric(comparison.runs):
        return [Row([_size_box(scene, entries, width, height)], height)]
    traces = [plots.Trace(letter, run, live.curves_of(run)) for letter, run in entries]
    traces.sort(key=lambda trace: trace.run is not scene.current)
    others = [name for name in comparison.metrics if name != scene.metric and comparison.has_curve(name)]
    others = others[: min(height // _LINES_OF_A_SMALL_PLOT, 3)] if width >= WIDE else []
    side_width = width // 3 if others else 0
    main = _curves_box(scene, traces, entries, width - side_width, height)
    if not others:
        return [Row([main], height)]
    # Beside the main plot, small ones stand one above the other.
    small = []
    for name, lines in zip(others, shares(height - FRAME_LINES, len(others)), strict=True):
        small += [
            Text(name, "bold", no_wrap=True),
            plots.curves_plot(traces, name, lines - 2, scene.options).plot,
        ]
    return [Row([main, Box("", Group(*small), width=side_width)], height)]


def _legend(entries: list[tuple[str, ComparedRun]], width: int, height: int) -> list[Text]:
    """Return the legend if the plot can spare its lines. The table has the letters too."""
    lines = plots.legend(entries, width - FRAME_COLUMNS)
    return lines if len(lines) <= min(height // 5, _MOST_LEGEND_LINES) else []


def _curves_box(
    scene: Scene, traces: list[plots.Trace], entries: list[tuple[str, ComparedRun]], width: int, height: int
) -> Box:
    options, legend = scene.options, _legend(entries, width, height)
    drawing = plots.curves_plot(traces, scene.metric, height - FRAME_LINES - 1 - len(legend), options)
    note = dotted(
        drawing.note,
        f"zoom {2**options.zoom}x" if options.zoom else "",
        "log scale" if options.log_scale else "",
    )
    figure = [(_GOAL_WORDS[scene.comparison.goal_for(scene.metric)], "dim")]
    return Box(scene.metric, Group(drawing.plot, *legend), figure, [(note, "dim")])


def _size_box(scene: Scene, entries: list[tuple[str, ComparedRun]], width: int, height: int) -> Box:
    """Draw the runs that were measured as the one under the cursor was."""
    bases = [run.results.basis for run in [scene.current, *scene.runs] if run and run.results.basis]
    basis = bases[0] if bases else ""
    alike = [run for run in scene.runs if run.results.basis == basis]
    metric = scene.metric if scene.metric != SIZE else plots.quality_metric(alike) or scene.metric
    legend = _legend([entry for entry in entries if entry[1].results.basis == basis], width, height)
    drawing = plots.size_plot(alike, scene.letters, metric, height - FRAME_LINES - 1 - len(legend))
    title = f"{metric} against size"
    if basis in scene.comparison.bases:
        title += f", {scene.comparison.bases[basis]} of {len(scene.comparison.bases)}"
    note = basis if len(basis) < width - 8 else f"…{basis[9 - width :]}"
    return Box(title, Group(drawing.plot, *legend), [(drawing.note, "dim")], [(note, "dim")])
