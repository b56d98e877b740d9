"""Submitting a user's own script again. It has no plan, so there are only sbatch's options and its arguments."""

import shlex
from dataclasses import replace
from functools import partial

from rich.console import Group, RenderableType
from rich.text import Text

from clusterq.app.background import in_thread
from clusterq.app.base_app import BaseApp
from clusterq.app.submitting import ask_to_submit, replacement_note
from clusterq.app.widgets.fields_dialog import FieldsDialog, field, words_in
from clusterq.app.wording import facts, problems
from clusterq.base.findings import Finding, errors_in
from clusterq.base.text import printable
from clusterq.plan.storage import Values
from clusterq.runs.record import Run
from clusterq.runs.tracking import just_submitted
from clusterq.services.script_rerun import lost_quotes
from clusterq.services.script_rerun.earlier_call import RULE
from clusterq.services.script_rerun.rerun import ScriptRerun
from clusterq.services.scripts import CheckedScript


class ScriptDialog(FieldsDialog[Run]):
    def __init__(self, rerun: ScriptRerun, *, replaces: bool) -> None:
        call = rerun.call
        self._rerun, self._replaces = rerun, replaces
        self._options = field(
            shlex.join(call.options), "such as -t 8:00:00, over the directives", "script-options"
        )
        self._arguments = field(shlex.join(call.arguments), "none", "script-arguments")
        super().__init__(
            f"Resubmit job {rerun.job_id}",
            facts([("Script", call.script or "as it was typed"), ("Folder", call.folder)]),
            {"sbatch options": self._options, "Arguments": self._arguments},
            _problems(rerun.notes),
        )

    def on_mount(self) -> None:
        # A remedy has made its changes already.
        if self._replaces:
            self.action_go_on()

    async def work(self) -> None:
        rerun = self._rerun.with_typed_options(words_in(self._options.value))
        if (arguments := words_in(self._arguments.value)) != rerun.call.arguments:
            rerun = rerun.with_flags({"command": arguments})
        checked = await in_thread(rerun.check)
        self.verdict.show(_problems([*rerun.notes, *_serious(checked)]))
        if choice := await self._confirm(rerun, checked):
            self.verdict.show(Text("Submitting…", "dim"))
            force = bool(errors_in(checked.findings))
            run, told = await in_thread(
                partial(rerun.submit, checked, force=force, replaces=choice == "replace")
            )
            self.app.tell(told)
            self.answer(run)

    async def _confirm(self, rerun: ScriptRerun, checked: CheckedScript) -> str | None:
        old_job = rerun.second_copy()
        if self._replaces:
            old_job = replacement_note(f"job {rerun.job_id}", is_queued=bool(old_job))
        parts: list[RenderableType] = [Text(printable(rerun.command_line))]
        if serious := _serious(checked):
            parts += ["", _problems(serious)]
        if old_job:
            parts += ["", Text(old_job, "yellow")]
        return await ask_to_submit(
            self.app,
            rerun.name,
            Group(*parts),
            has_errors=bool(errors_in(checked.findings)),
            has_old_job=bool(old_job),
            replaces=self._replaces,
        )


def _serious(checked: CheckedScript) -> list[Finding]:
    found = [finding for finding in checked.findings if finding.severity != "note"]
    return [
        replace(item, message=f"Line {item.line}: {item.message}") if item.line else item for item in found
    ]


def _problems(findings: list[Finding]) -> RenderableType:
    in_order = sorted(findings, key=lambda finding: finding.severity != "error")
    return problems((item.severity, item.message, _fix_here(item)) for item in in_order)


def _fix_here(finding: Finding) -> str:
    """The fixes of a resubmit name the command's flags. Here the fields are in plain sight."""
    if finding.rule == lost_quotes.RULE:
        return "Put quotes in “Arguments” around any that held a space."
    return "" if finding.rule == RULE and "--" in finding.fix else finding.fix


async def resubmit_script(
    app: BaseApp,
    reference: str,
    job_id: str,
    changes: Values,
    *,
    replaces: bool = False,
    same_code: bool = False,
) -> None:
    """Open the dialog on a job, with these changes, and then the new job."""

    def read() -> ScriptRerun:
        rerun = ScriptRerun.of(reference, job_id, same_code=same_code)
        if replaces or not rerun.parts[0].job.has_ended:
            rerun = rerun.taking_its_place()
        return rerun.with_flags(changes)

    run = await app.push_screen_wait(ScriptDialog(await in_thread(read), replaces=replaces))
    if run:
        new = await in_thread(partial(just_submitted, run))
        app.expect(new.job.id)
        await app.open_job(new)
