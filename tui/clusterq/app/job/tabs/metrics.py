"""The Metrics tab: every number that the job prints, side by side or one at a time."""

from rich.text import Text

from clusterq.app.job.live_tab import ChoosingTab
from clusterq.app.job.panes.curves import CurveView, curve_box
from clusterq.app.keys import bindings, tab_bindings
from clusterq.app.widgets.boxes import Box, Row, fitted_row, shares
from clusterq.app.wording import dotted
from clusterq.telemetry.metrics import Metrics, Series
from clusterq.views.plot import SMOOTHINGS

_SMALLEST_PLOT_WIDTH, _SMALLEST_PLOT_HEIGHT = 40, 9
_FEWEST_STEPS_IN_SIGHT = 8
_NO_METRICS = (
    "No step, loss or other number has been found in the log or in TensorBoard files. "
    "If the job prints them in a form of its own, give the plan a pattern: see `clusterq metrics --help`."
)


class MetricsTab(ChoosingTab):
    CHOICES_A_PAGE = 4
    HELP = (
        "Every number that the job prints. Up and down choose a curve; left and right move it when zoomed in."
    )
    BINDINGS = [*tab_bindings("metrics"), *bindings("move", "sideways")]  # noqa: RUF012

    _chosen_name = ""
    _is_alone = False
    _log_scale = False
    _smoothing: float = 0
    # Each level halves the steps in sight. Without a last step, the view follows the newest.
    _zoom = 0
    _last_step: float | None = None

    @property
    def _metrics(self) -> Metrics:
        return self.live.reading.metrics

    def _position(self, names: list[str]) -> int:
        return names.index(self._chosen_name) if self._chosen_name in names else 0

    def _all_steps(self) -> tuple[int, int]:
        everything = self._metrics.series.values()
        first = min((series.points[0][0] for series in everything), default=0)
        return first, max((series.points[-1][0] for series in everything), default=0)

    def _window(self) -> tuple[float, float]:
        first, last = self._all_steps()
        span = (last - first) / 2**self._zoom
        end = last if self._last_step is None else min(max(self._last_step, first + span), last)
        return end - span, end

    def lay_out(self, width: int, height: int) -> list[Row]:
        reading = self.live.reading
        metrics, everything = reading.metrics, list(reading.metrics.series.values())
        if not everything:
            note = Text(_NO_METRICS if reading.is_whole else "Reading the log…", "dim")
            return [fitted_row([Box("Metrics", note)], width, height)]
        view = CurveView(self._window() if self._zoom else None, self._log_scale, self._smoothing)
        position = self._position(list(metrics.series))

        def box(series: Series, box_height: int) -> Box:
            drawn = curve_box(series, metrics, box_height, view)
            if series.name != everything[position].name:
                return drawn
            return drawn._replace(colour="blue", note=drawn.note or [(self._settings(), "dim")])

        if self._is_alone:
            return [Row([box(everything[position], height)], height)]
        columns = min(max(width // _SMALLEST_PLOT_WIDTH, 1), 2 if len(everything) <= 4 else 3)
        per_page = columns * max(height // _SMALLEST_PLOT_HEIGHT, 1)
        page_start = position // per_page * per_page
        page = everything[page_start : page_start + per_page]
        rows = []
        for index, row_height in enumerate(shares(height, -(-len(page) // columns))):
            in_row = page[index * columns : (index + 1) * columns]
            rows.append(Row([box(series, row_height) for series in in_row], row_height))
        return rows

    def _settings(self) -> str:
        if not self.live.reading.is_whole:
            return "reading the log…"
        names = list(self._metrics.series)
        return dotted(
            f"zoom {2**self._zoom}x" if self._zoom else "",
            "log scale" if self._log_scale else "",
            f"smoothing {self._smoothing}" if self._smoothing else "",
            f"{self._position(names) + 1} of {len(names)}",
        )

    def _choose(self, step: int) -> None:
        names = list(self._metrics.series)
        if names:
            self._chosen_name = names[min(max(self._position(names) + step, 0), len(names) - 1)]
            self.reload()

    def _choice_count(self) -> int:
        return len(self._metrics.series)

    def _pan(self, share: float) -> None:
        start, end = self._window()
        end += share * (end - start)
        self._last_step = end if end < self._all_steps()[1] else None
        self.reload()

    def action_left(self) -> None:
        self._pan(-0.5)

    def action_right(self) -> None:
        self._pan(0.5)

    def action_zoom_in(self) -> None:
        start, end = self._window()
        if end - start >= 2 * _FEWEST_STEPS_IN_SIGHT:
            self._zoom += 1
            self.reload()

    def action_zoom_out(self) -> None:
        self._zoom = max(self._zoom - 1, 0)
        self._pan(0)

    def action_enlarge(self) -> None:
        self._is_alone = not self._is_alone
        self.reload()

    def action_log_scale(self) -> None:
        self._log_scale = not self._log_scale
        self.reload()

    def action_smooth(self) -> None:
        self._smoothing = SMOOTHINGS[(SMOOTHINGS.index(self._smoothing) + 1) % len(SMOOTHINGS)]
        self.reload()
