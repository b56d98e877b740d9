"""The Dashboard tab: how the job goes, above the end of its log."""

from typing import TYPE_CHECKING

from textual.app import ComposeResult

from clusterq.app.job.live_tab import LiveTab
from clusterq.app.job.log_tail import LogTail
from clusterq.app.job.panes.overview import Overview
from clusterq.app.job.panes.timeline import elapsed_now
from clusterq.app.job.tab import TabHost
from clusterq.app.job.tabs import has_plan
from clusterq.app.keys import tab_bindings
from clusterq.app.widgets.boxes import Row
from clusterq.runs.tracking import TrackedJob

if TYPE_CHECKING:
    from clusterq.workloads.remedy import Remedy


class DashboardTab(LiveTab):
    HELP = (
        "How far the job is, its curves, its GPUs and the end of its log. In the time bar, the dashed part is "
        "what the job still needs. A GPU is green when busy, red when idle, and purple when throttled or on a "
        "node whose rank is stuck or slow."
    )
    BINDINGS = tab_bindings("dashboard")

    def __init__(self, job_screen: TabHost) -> None:
        super().__init__(job_screen)
        self._tail = LogTail()
        # The keys that move go to the log.
        self.board.can_focus = False
        self._offered: tuple[object, ...] = ()

    def compose(self) -> ComposeResult:
        yield self.board
        yield self._tail

    def _tasks(self) -> list[TrackedJob]:
        queue = self.app.queue.value
        is_one_of_many = self.tracked.job.task or (self.tracked.run and self.tracked.run.group)
        return queue.tasks_beside(self.tracked) if queue and is_one_of_many else []

    def lay_out(self, width: int, height: int) -> list[Row]:
        app, live = self.app, self.live
        now, tracked = app.sources.now(), live.tracked
        used = elapsed_now(tracked.job, now)
        tasks, book = self._tasks(), app.polling.vitals.book
        alerted_ids = {task.job.id for task in tasks if book.has_alert(task)}
        return Overview(
            tracked, tasks, alerted_ids, live.reading, now, used, self.can_sample, app.key_for, width, height
        ).rows()

    def reload(self) -> None:
        super().reload()
        job = self.tracked.job
        # A job that waits has no log yet. The pane stays, without a size, since it holds the focus.
        self._tail.set_class(job.state == "PENDING" and not self.live.reading.log_lines, "-empty")
        self._tail.follow(self.tracked)
        offered = (self.can_sample, bool(self._advice), len(self._tasks()) > 1)
        if offered != self._offered:
            self._offered = offered
            self.refresh_bindings()

    def to_copy(self) -> tuple[str, str]:
        return str(self._tail.path), str(self._tail.path)

    @property
    def _advice(self) -> "Remedy | None":
        return self.live.reading.advice if has_plan(self.tracked) else None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "sample":
            return self.can_sample
        if action == "adopt":
            return bool(self._advice)
        if action in ("next_task", "previous_task"):
            return len(self._tasks()) > 1
        return True

    def action_adopt(self) -> None:
        if self._advice:
            self.job_screen.attempt(self.job_screen.resubmit(self.tracked, self._advice.values))

    def action_next_task(self) -> None:
        self._turn_to_task(1)

    def action_previous_task(self) -> None:
        self._turn_to_task(-1)

    def _turn_to_task(self, step: int) -> None:
        tasks = self._tasks()
        ids = [task.job.id for task in tasks]
        position = ids.index(self.tracked.job.id) if self.tracked.job.id in ids else 0
        self.job_screen.show_job(tasks[(position + step) % len(tasks)])
        self.reload()
