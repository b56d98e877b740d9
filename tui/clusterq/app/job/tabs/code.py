"""The Code tab: the job's commit and frozen copy, with its uncommitted changes or its packages."""

from rich.console import RenderableType

from clusterq.app.job.tab import TextTab
from clusterq.app.keys import tab_bindings
from clusterq.runs.tracking import TrackedJob


class CodeTab(TextTab):
    HELP = "The code that the job runs: its commit, what was not committed, and the installed packages."
    BINDINGS = tab_bindings("code")
    _shows_packages = False
    _copied: tuple[str, str] | None = None

    def read(self, tracked: TrackedJob) -> RenderableType:
        from clusterq.services.code import code_of
        from clusterq.views.code import code_view, package_lines

        code = code_of(tracked)
        if self._shows_packages:
            self._copied = ("\n".join(package_lines(code)), "the packages.")
        elif code.diff:
            self._copied = (code.diff, "the diff.")
        else:
            self._copied = (code.record.commit, "the commit.") if code.record.commit else None
        return code_view(code, with_packages=self._shows_packages)

    def to_copy(self) -> tuple[str, str]:
        return self._copied or super().to_copy()

    def action_packages(self) -> None:
        self._shows_packages = not self._shows_packages
        self.reload()

    def action_resubmit_same(self) -> None:
        self.job_screen.attempt(self._open_form())

    async def _open_form(self) -> None:
        from clusterq.app.launch.rerun import Rerun
        from clusterq.services.plan_of_run import only_tasks_of

        run, job_id = self.tracked.run, self.tracked.job.id
        assert run
        await self.app.open_rerun(Rerun(run, job_id, same_code=True), only_tasks_of(job_id, run))
