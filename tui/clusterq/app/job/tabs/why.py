"""The Why tab: why a job waits or failed, with one key to the evidence and one to the remedy."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from rich.console import Group, RenderableType
from rich.text import Text

from clusterq.app.background import in_thread
from clusterq.app.job.fix_words import in_app_words
from clusterq.app.job.tab import TabHost, TextTab
from clusterq.app.keys import tab_bindings
from clusterq.app.wording import error_view
from clusterq.base.errors import ClusterqError
from clusterq.base.text import printable
from clusterq.runs.tracking import TrackedJob

if TYPE_CHECKING:
    from clusterq.app.job.tabs.log import LogTab
    from clusterq.explain.diagnosis import Diagnosis


class WhyTab(TextTab):
    HELP = "Why the job waits or failed. Of an array, the first task that failed is explained."
    WHILE_READING = "Reading the log, and asking Slurm…"
    BINDINGS = tab_bindings("why")

    def __init__(self, job_screen: TabHost) -> None:
        super().__init__(job_screen)
        self._diagnosis: Diagnosis | None = None
        self._alerts_seen: list[str] = []
        # Tasks that the list's filter hid stay out of the diagnosis, and so out of its remedy.
        chosen_ids = {task.job.id for task in job_screen.array}
        self._hidden_ids = {task.job.id for task in self._queued_tasks()} - chosen_ids

    def on_mount(self) -> None:
        self._alerts_seen = self._alert_keys()
        self.app.polling.vitals.changed.subscribe(self, lambda _: self._follow_alerts())

    def _alert_keys(self) -> list[str]:
        return [alert.key for alert in self.app.polling.vitals.book.of(self.tracked).alerts]

    def _follow_alerts(self) -> None:
        """Else “no sign of trouble” would stay on the screen of a job that has since been found to hang."""
        before, self._alerts_seen = self._alerts_seen, self._alert_keys()
        if before != self._alerts_seen and self.is_in_front:
            self.reload()

    def _queued_tasks(self) -> list[TrackedJob]:
        queue = self.app.queue.value
        return queue.tasks_beside(self.tracked) if queue and self.job_screen.array else []

    def _jobs_to_explain(self) -> list[TrackedJob]:
        """Return the screen's job, and then the other tasks of its array as they are now."""
        left_out = self._hidden_ids | {self.tracked.job.id}
        others = [task for task in self._queued_tasks() if task.job.id not in left_out]
        return [self.tracked, *others]

    async def load(self) -> None:
        jobs, is_stale = self._jobs_to_explain(), self.app.queue.error is not None
        keys = {key_id: self.app.key_for(key_id) for key_id in ("job.resubmit", "tab.stacks")}
        try:
            self._diagnosis, explained, view = await in_thread(
                lambda: _diagnose(jobs, keys, is_stale=is_stale)
            )
        except ClusterqError as error:
            self._diagnosis, view = None, error_view(error)
        else:
            if explained.job.id != jobs[0].job.id and self.display:
                # The headline and the other tabs follow, so that the whole screen is about one task.
                self.job_screen.show_job(explained)
        self.show(view)
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        found = self._diagnosis
        if action == "evidence":
            return bool(found and found.location and found.location.path)
        if action == "remedy":
            return bool(found and found.remedy)
        return True

    def action_evidence(self) -> None:
        self.job_screen.call_later(self._show_evidence)

    async def _show_evidence(self) -> None:
        location = self._diagnosis.location if self._diagnosis else None
        if location and location.path:
            log = cast("LogTab", await self.job_screen.show_tab("log"))
            log.jump_to(location.path, location.offset or 0)

    def action_remedy(self) -> None:
        self.job_screen.attempt(self._submit_remedy())

    async def _submit_remedy(self) -> None:
        from clusterq.app.launch.rerun import Rerun

        found, tracked = self._diagnosis, self.tracked
        if found and found.remedy and found.remedy.is_in_place:
            from clusterq.app.job.edit_dialog import confirm_edit
            from clusterq.services.editing.remedies import changes_in_place

            await confirm_edit(self.app, tracked, changes_in_place(found.remedy))
        elif found and found.remedy and tracked.run:
            # The id is the whole array's: the remedy itself names the tasks that run again.
            rerun = Rerun(tracked.run, tracked.whole_id, replaces=True)
            await self.app.open_rerun(rerun, found.remedy.values, submit=True)
        elif found and found.remedy:
            from clusterq.app.job.script_dialog import resubmit_script

            job_id = tracked.job.parent_id
            await resubmit_script(self.app, job_id, job_id, found.remedy.values, replaces=True)


def _diagnose(
    jobs: list[TrackedJob], keys: dict[str, str], *, is_stale: bool
) -> "tuple[Diagnosis, TrackedJob, RenderableType]":
    """Return the diagnosis, the job or task that it is about, and its view."""
    # Imported here, off the app's thread: they bring in the plan and every rule.
    from clusterq.services.why import why_parts
    from clusterq.views.diagnosis import diagnosis_view

    found, explained = why_parts(jobs)
    fix, *notes = (in_app_words(text, keys["tab.stacks"]) for text in (found.fix, *found.notes))
    lines: list[RenderableType] = [diagnosis_view(replace(found, fix=fix, notes=tuple(notes)))]
    if found.remedy:
        how = "keep its place in the queue, and run" if found.remedy.is_in_place else "run again"
        lines += ["", Text(printable(f"It can {how} {found.remedy.description}."), "green")]
    elif found.kind and explained.run and explained.job.state != "PENDING":
        hint = f"{keys['job.resubmit']} runs it again, with a change."
        lines += ["", Text(hint, "green")]
    if is_stale and not explained.job.has_ended:
        lines += ["", Text("Slurm does not answer, so this is the job as it was last seen.", "yellow")]
    return found, explained, Group(*lines)
