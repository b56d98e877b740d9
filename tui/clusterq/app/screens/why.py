"""Why a job waits or failed, with one key to the evidence and one to the remedy."""

from typing import TYPE_CHECKING, Literal

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult

from clusterq.app.background import in_thread
from clusterq.app.keys import bindings
from clusterq.app.screens.base import Dialog
from clusterq.app.widgets.text_pane import TextPane
from clusterq.app.wording import problems
from clusterq.base.errors import ClusterqError
from clusterq.base.text import printable
from clusterq.runs.tracking import TrackedJob

if TYPE_CHECKING:
    from clusterq.app.application import ClusterqApp
    from clusterq.explain.diagnosis import Diagnosis


class WhyDialog(Dialog[Literal["evidence", "remedy"]]):
    BINDINGS = bindings("why")

    def __init__(self, tracked: TrackedJob) -> None:
        super().__init__(f"Job {tracked.job.id}: {tracked.job.name}")
        self._tracked = tracked
        self.found: Diagnosis | None = None
        self.pane = TextPane(
            Text("Reading the log, and asking Slurm…", "dim"), id="dialog-text", focusable=True
        )

    def compose_body(self) -> ComposeResult:
        yield self.pane

    def on_mount(self) -> None:
        self.run_worker(self._diagnose())

    async def _diagnose(self) -> None:
        def diagnosed() -> "tuple[Diagnosis, Group]":
            # Imported here, off the UI's thread: it brings in the plan and every rule.
            from clusterq.actions.why import why_job
            from clusterq.explain.view import diagnosis_view

            found = why_job(self._tracked)
            remedy = (
                [Text(printable(f"It can run again {found.remedy.description}."), "green")]
                if found.remedy
                else []
            )
            return found, Group(diagnosis_view(found), *remedy)

        try:
            self.found, view = await in_thread(diagnosed)
            self.pane.show(view)
        except ClusterqError as error:
            self.pane.show(problems([("error", error.cause, error.fix)]))
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "evidence":
            return bool(self.found and self.found.location)
        return bool(self.found and self.found.remedy and self._tracked.run) if action == "remedy" else True

    def action_evidence(self) -> None:
        self.answer("evidence")

    def action_remedy(self) -> None:
        self.answer("remedy")


async def diagnose(app: "ClusterqApp", tracked: TrackedJob) -> None:
    dialog = WhyDialog(tracked)
    wanted = await app.push_screen_wait(dialog)
    found = dialog.found
    if wanted == "evidence" and found and found.location and found.location.path:
        (await app.open_log(tracked)).jump_to(found.location.path, found.location.offset or 0)
    elif wanted == "remedy" and found and found.remedy and tracked.run:
        form = await app.open_form()
        await form.start_from_run(tracked.run, found.remedy.values)
        form.submit(instead_of=None if tracked.job.has_ended else tracked.job)
