"""The tabs that draw what the job's files say, as they grow."""

from textual.app import ComposeResult
from textual.geometry import Size

from clusterq.app.job.tab import JobTab, TabHost
from clusterq.app.widgets.board import Board
from clusterq.app.widgets.boxes import Row
from clusterq.slurm.jobs import current_user

_PAINT_SECONDS = 0.25


class LiveTab(JobTab):
    """A subclass writes `lay_out`."""

    IS_LIVE = True

    def __init__(self, job_screen: TabHost) -> None:
        super().__init__(job_screen)
        self.board = Board(self.lay_out)
        self._drawn_size = Size()
        # A thread that draws keeps to this one, even if the screen turns to another task meanwhile.
        self.live = job_screen.live

    def lay_out(self, width: int, height: int) -> list[Row]:
        """Return the rows of the board, for a tab of this size. This runs on a thread."""
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield self.board

    def reload(self) -> None:
        self.live = self.job_screen.live
        self.board.redraw()

    def came_to_front(self) -> None:
        """Show the lines that are there first, and let the reading start only once they are on screen."""
        if not self.board.has_lines or self.live is not self.job_screen.live:
            self.reload()
        self.set_timer(_PAINT_SECONDS, self._catch_up)

    def _catch_up(self) -> None:
        if self.is_in_front:
            self.reload()
            self.live.resume()

    def on_resize(self) -> None:
        if self.size.area and self.size != self._drawn_size:
            self._drawn_size = self.size
            self.reload()

    @property
    def can_sample(self) -> bool:
        """Only a job's owner may start a step in it."""
        return self.live.can_be_sampled and self.tracked.job.user == current_user()

    def action_sample(self) -> None:
        self.job_screen.attempt(self.live.sample())


class ChoosingTab(LiveTab):
    """The cursor keys choose what it shows, such as a metric or a node."""

    CHOICES_A_PAGE = 1

    def _choose(self, step: int) -> None:
        """Move the choice by that many places, and stop at either end."""
        raise NotImplementedError

    def _choice_count(self) -> int:
        raise NotImplementedError

    def action_up(self) -> None:
        self._choose(-1)

    def action_down(self) -> None:
        self._choose(1)

    def action_page_up(self) -> None:
        self._choose(-self.CHOICES_A_PAGE)

    def action_page_down(self) -> None:
        self._choose(self.CHOICES_A_PAGE)

    def action_first(self) -> None:
        self._choose(-self._choice_count())

    def action_last(self) -> None:
        self._choose(self._choice_count())
