"""Submitting a user's own script again. It has no plan, so there are only sbatch's options and its arguments."""

import shlex
from dataclasses import replace
from functools import partial
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.widgets import Input, Label

from clusterq.app.background import in_thread
from clusterq.app.base_app import BaseApp
from clusterq.app.widgets.dialogs import Confirm, CopyOrReplace, Override
from clusterq.app.widgets.screens import Dialog
from clusterq.app.widgets.text_pane import TextPane
from clusterq.app.wording import error_view, facts, problems
from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.findings import Finding, errors_in
from clusterq.base.text import printable
from clusterq.plan.storage import Values
from clusterq.runs.record import Run
from clusterq.runs.tracking import just_submitted
from clusterq.services.script_rerun import lost_quotes
from clusterq.services.script_rerun.earlier_call import RULE
from clusterq.services.script_rerun.rerun import ScriptRerun
from clusterq.services.scripts import CheckedScript


class ScriptDialog(Dialog[Run]):
    """It stays open, with what was typed, until a job is submitted or the user gives up."""

    DEFAULT_CSS = """
    ScriptDialog Grid { height: auto; grid-size: 2; grid-columns: 15 1fr; grid-rows: 1; margin: 1 0; }
    ScriptDialog Label { color: $text-muted; }
    ScriptDialog Input { width: 1fr; }
    ScriptDialog #script-facts { height: auto; }
    ScriptDialog #script-verdict { height: auto; max-height: 10; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "submit", "check and submit", priority=True),
        Binding("escape", "close", "close"),
        Binding("down", "app.focus_next", show=False),
        Binding("up", "app.focus_previous", show=False),
    ]

    def __init__(self, rerun: ScriptRerun, *, replaces: bool) -> None:
        super().__init__(f"Resubmit job {rerun.job_id}")
        self._rerun, self._replaces, self._is_busy = rerun, replaces, False
        self._options = _field(
            rerun.call.options, "such as -t 8:00:00, over the directives", "script-options"
        )
        self._arguments = _field(rerun.call.arguments, "none", "script-arguments")
        self._verdict = TextPane(_problems(rerun.notes), id="script-verdict")

    def compose_body(self) -> ComposeResult:
        call = self._rerun.call
        yield TextPane(
            facts([("Script", call.script or "as it was typed"), ("Folder", call.folder)]), id="script-facts"
        )
        with Grid():
            yield Label("sbatch options")
            yield self._options
            yield Label("Arguments")
            yield self._arguments
        yield self._verdict

    def on_mount(self) -> None:
        # A remedy has made its changes already.
        if self._replaces:
            self.action_submit()

    def action_submit(self) -> None:
        if not self._is_busy:
            self._is_busy = True
            self.run_worker(self._submit())

    def action_close(self) -> None:
        # What is on its way to Slurm is seen through.
        if not self._is_busy:
            self.answer(None)

    async def _submit(self) -> None:
        try:
            self._verdict.show(Text("Checking…", "dim"))
            rerun = self._rerun.with_typed_options(_words(self._options))
            if (arguments := _words(self._arguments)) != rerun.call.arguments:
                rerun = rerun.with_flags({"command": arguments})
            checked = await in_thread(rerun.check)
            self._verdict.show(_problems([*rerun.notes, *_serious(checked)]))
            if choice := await self._confirm(rerun, checked):
                self._verdict.show(Text("Submitting…", "dim"))
                force = bool(errors_in(checked.findings))
                run, told = await in_thread(
                    partial(rerun.submit, checked, force=force, replaces=choice == "replace")
                )
                for finding in told:
                    message = printable(f"{finding.message} {finding.fix}".strip())
                    self.app.notify(
                        message, severity="information" if finding.severity == "note" else "warning"
                    )
                self.answer(run)
        except ClusterqError as error:
            self._verdict.show(error_view(error))
        finally:
            self._is_busy = False

    async def _confirm(self, rerun: ScriptRerun, checked: CheckedScript) -> str | None:
        ask, old_job = self.app.push_screen_wait, rerun.second_copy()
        if self._replaces:
            fate = "It is cancelled once this one is accepted. " if old_job else ""
            old_job = f"This replaces job {rerun.job_id}. {fate}Jobs that wait for it then wait for this one."
        parts: list[RenderableType] = [Text(printable(rerun.command_line))]
        if serious := _serious(checked):
            parts += ["", _problems(serious)]
        if old_job:
            parts += ["", Text(old_job, "yellow")]
        if errors_in(checked.findings):
            agreed = await ask(Override(f"{rerun.name} did not pass its checks", Group(*parts)))
        elif old_job and not self._replaces:
            return await ask(CopyOrReplace(f"Submit {rerun.name}?", Group(*parts)))
        else:
            agreed = await ask(Confirm(f"Submit {rerun.name}?", Group(*parts)))
        if not agreed:
            return None
        return "replace" if self._replaces else "copy"


def _field(words: list[str], hint: str, name: str) -> Input:
    field = Input(shlex.join(words), hint, compact=True, select_on_focus=False, id=name)
    field.cursor_blink = False
    return field


def _words(field: Input) -> list[str]:
    try:
        return shlex.split(field.value)
    except ValueError as error:
        raise BadInput("A quote or a backslash is left open.", "Close it.") from error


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
        app.sources.job_feed.expect(new.job.id)
        app.queue.hurry()
        await app.open_job(new)
