"""The app itself: its three modes, which are Cluster, Launch and Jobs, and the ways between its screens."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from textual.screen import Screen

from clusterq.app.background import in_thread
from clusterq.app.base_app import BaseApp
from clusterq.app.jobs.feed import FIRST_READ_SECONDS, QueueSnapshot
from clusterq.app.keys import bindings
from clusterq.app.settings import Settings
from clusterq.app.sources import Sources
from clusterq.app.widgets.screens import MainScreen
from clusterq.base.errors import ClusterqError
from clusterq.base.threads import start_thread
from clusterq.runs.tracking import TrackedJob
from clusterq.services.gpus import PartitionGpus
from clusterq.services.jobs import find_and_record

if TYPE_CHECKING:
    from clusterq.app.jobs.screen import JobsScreen
    from clusterq.app.launch.rerun import Rerun
    from clusterq.app.launch.screen import LaunchScreen


# Each screen is imported when it is first shown, which keeps the start short.
def _cluster_screen() -> Screen[None]:
    from clusterq.app.cluster.screen import ClusterScreen

    return ClusterScreen()


def _launch_screen() -> Screen[None]:
    from clusterq.app.launch.screen import LaunchScreen

    return LaunchScreen()


def _jobs_screen() -> Screen[None]:
    from clusterq.app.jobs.screen import JobsScreen

    return JobsScreen()


class ClusterqApp(BaseApp):
    TITLE = "clusterq"
    CSS_PATH = "app.tcss"
    BINDINGS = bindings("app")
    MODES = {"cluster": _cluster_screen, "launch": _launch_screen, "jobs": _jobs_screen}  # noqa: RUF012

    def __init__(
        self, sources: Sources | None = None, settings: Settings | None = None, open_job: str | None = None
    ) -> None:
        super().__init__(sources or Sources(), settings or Settings())
        self._first_job_id = open_job
        self._has_chosen_mode = False

    async def on_mount(self) -> None:
        self.apply_settings()
        first_read = self.sources.first_queue
        if not first_read:
            first_read = start_thread(self.sources.queue)
            wait([first_read], FIRST_READ_SECONDS)
        is_answered = first_read.done()
        if is_answered:
            await self.queue.poll(first_read)
        await self.switch_mode("cluster" if self._has_no_jobs() else "jobs")
        self.run_worker(self._keep_reading(None if is_answered else first_read))

    def _has_no_jobs(self) -> bool:
        return self.queue.value is not None and not self.queue.value.rows

    async def _keep_reading(self, late_read: Future[QueueSnapshot] | None) -> None:
        if late_read:
            await self.queue.poll(late_read)
        if self._first_job_id:
            self.run_worker(self._open_by_id(self._first_job_id))
        elif late_read and self._has_no_jobs() and not self._has_chosen_mode:
            await self.go_to("cluster")
        await self.polling.run()

    async def _open_by_id(self, job_id: str) -> None:
        try:
            parts = await in_thread(partial(find_and_record, job_id))
            await self.open_job(parts[0])
        except ClusterqError as error:
            self.complain(error)

    async def go_to(self, mode: str) -> Screen[Any]:
        self._has_chosen_mode = True
        while len(self.screen_stack) > 1:
            await self.pop_screen()
        await self.switch_mode(mode)
        self.polling.pace_for(self.current_mode)
        return self.get_screen_stack(mode)[0]

    async def open_job(
        self, tracked: TrackedJob, tab: str | None = None, array: Sequence[TrackedJob] = ()
    ) -> None:
        from clusterq.app.job.screen import JobScreen

        jobs = cast("JobsScreen", await self.go_to("jobs"))
        if jobs.job != tracked:
            jobs.point_at(tracked)
        await self.push_screen(JobScreen(tracked, tab, array))

    async def open_sweep(self, tracked: TrackedJob) -> None:
        jobs = cast("JobsScreen", await self.go_to("jobs"))
        jobs.point_at(tracked, unfold=True)

    async def open_form(self, partition: PartitionGpus | None = None) -> None:
        launch = cast("LaunchScreen", await self.go_to("launch"))
        launch.begin(partition)

    async def open_form_after(self, values: dict[str, Any]) -> None:
        launch = cast("LaunchScreen", await self.go_to("launch"))
        await launch.begin_after(values)

    async def open_rerun(self, rerun: "Rerun", changes: dict[str, Any], *, submit: bool = False) -> None:
        from clusterq.app.launch.rerun import start_rerun

        if rerun.run.workload == "script":
            from clusterq.app.job.script_dialog import resubmit_script

            folder, replaces, same_code = str(rerun.run.folder), rerun.replaces, rerun.same_code
            await resubmit_script(self, folder, rerun.job_id, changes, replaces=replaces, same_code=same_code)
            return
        # The plan is read before the mode changes, so that no other plan is ever shown in its place.
        start = await in_thread(partial(start_rerun, rerun, changes))
        launch = cast("LaunchScreen", await self.go_to("launch"))
        await launch.take_start(start, rerun)
        if submit:
            launch.submit()

    async def action_cluster(self) -> None:
        await self.go_to("cluster")

    async def action_launch(self) -> None:
        await self.go_to("launch")

    async def action_jobs(self) -> None:
        await self.go_to("jobs")

    def action_refresh(self) -> None:
        self.queue.refresh()
        if self.current_mode != "jobs":
            self.cluster.refresh()
        if isinstance(self.screen, MainScreen):
            self.screen.refresh_asked()

    def action_usage(self) -> None:
        from clusterq.app.usage import UsageDialog

        self.push_screen(UsageDialog())

    def action_help(self) -> None:
        from clusterq.app.help import HelpDialog

        self.push_screen(HelpDialog(self.screen))

    def action_help_quit(self) -> None:
        self.notify(f"Press {self.key_for('app.quit')} to quit, or ctrl+q while typing. Jobs go on.")

    def action_command_palette(self) -> None:
        from clusterq.app.palette import open_palette

        if isinstance(self.screen, MainScreen):
            open_palette(self)
