"""A plan with stages: each stage's job and checks, the plan's text to edit, and the submit of them all."""

import re
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult

from clusterq.app.background import in_thread
from clusterq.app.keys import bindings
from clusterq.app.launch.field_words import FieldWords
from clusterq.app.launch.form import TOKEN_GAP, PlanForm
from clusterq.app.launch.plan_views import findings_view, size_in_words, submission_view
from clusterq.app.launch.saving import ask_where_to_save
from clusterq.app.launch.starts import FormStart
from clusterq.app.launch.text_editor import TextEditor
from clusterq.app.launch.unsent import SECONDS_TO_KEEP_A_PLAN, unsent_path
from clusterq.app.widgets.dialogs import Confirm, Notice, Override
from clusterq.app.widgets.highlight import script_view
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.screens import MainScreen, title
from clusterq.app.widgets.spans import Cell
from clusterq.app.widgets.table import Column
from clusterq.app.widgets.text_pane import TextPane
from clusterq.app.wording import error_view, facts
from clusterq.base.errors import ClusterqError
from clusterq.base.files import write_atomically
from clusterq.base.findings import Finding, errors_in
from clusterq.base.threads import start_thread
from clusterq.base.units import counted
from clusterq.plan.secrets import hide_credentials, is_credential
from clusterq.plan.storage import parse_values
from clusterq.runs.tracking import just_submitted
from clusterq.services.chains.stages import CheckedChain, CheckedStage, check_chain, submit_chain

_VARIABLE = re.compile(r"""(\w+)["']?\s*=\s*(["'])(.+?)\2""")


def _size(item: CheckedStage) -> str:
    size, sweep = size_in_words(item.checked.draft.plan), item.checked.sweep
    return f"{counted(sweep.size, 'run')} of {size}" if sweep else size


def _with_keys(findings: list[Finding], workload: str = "command") -> list[Finding]:
    """Return the findings with fixes that name the plan's keys, since it is edited as text."""
    words = FieldWords(PlanForm(workload), as_keys=True)
    return [replace(finding, fix=words.text(finding.fix)) for finding in findings]


def _verdict(item: CheckedStage) -> Cell:
    findings = item.checked.findings
    if errors := errors_in(findings):
        return [(f"✗ {errors[0].message}", "red")]
    warnings = [finding for finding in findings if finding.severity == "warning"]
    return [(f"! {warnings[0].message}", "yellow")] if warnings else [("✓ ready", "green")]


_COLUMNS = [
    Column[CheckedStage]("Stage", lambda item: item.stage.name, 12, share=1),
    Column[CheckedStage]("After", lambda item: ", ".join(item.after), 14, share=1),
    Column[CheckedStage]("Size", _size, 44, needs=120),
    Column[CheckedStage]("Checks", _verdict, 30, share=4),
]


class StagesScreen(MainScreen):
    HELP = "Each stage is a job, which starts once those that it comes after have succeeded."
    BINDINGS = bindings("stages")
    AUTO_FOCUS = "#stages"

    def __init__(self, start: FormStart) -> None:
        super().__init__()
        self._planner, self._origin, self._file = start.planner, start.origin, start.stages_file
        self._text = self._untouched = start.stages_text
        self._rows = RowList(_COLUMNS, lambda item: item.stage.name, id="stages")
        self._about = TextPane(id="about-stage", focusable=True)
        self._is_submitting = False

    def compose_body(self) -> ComposeResult:
        yield self._rows
        yield self._about

    def on_mount(self) -> None:
        self._rows.border_title = title(f"Stages: {self._origin}")
        self.refresh_asked()

    def on_unmount(self) -> None:
        if self._text != self._untouched:
            wait([start_thread(self._keep_unsent)], SECONDS_TO_KEEP_A_PLAN)

    def _keep_unsent(self) -> None:
        with suppress(ClusterqError):
            self._write(unsent_path())

    def _write(self, path: Path) -> None:
        # The text may not parse, so its variables are found by their form.
        secrets = {
            name: value for name, _, value in _VARIABLE.findall(self._text) if is_credential(name, value)
        }
        write_atomically(path, hide_credentials(self._text, secrets, mark=TOKEN_GAP), private=True)

    def refresh_asked(self) -> None:
        self.run_worker(self._show_checks, exclusive=True)  # type: ignore[arg-type]

    def _check(self, *, needs_slurm: bool) -> CheckedChain:
        values = parse_values(self._text, Path(self._origin))
        label = Path(self._file).stem or "chain"
        return check_chain(self._planner, values, {}, label, needs_slurm=needs_slurm)

    async def _show_checks(self) -> None:
        self._rows.border_subtitle = title("checking…")
        try:
            chain = await in_thread(partial(self._check, needs_slurm=False))
        except ClusterqError as error:
            self._rows.when_empty = f"The plan is wrong; {self.app.key_for('stages.edit')} edits it."
            self._rows.show([])
            self._about.border_title = title("Checks")
            self._about.show(error_view(error))
        else:
            self._rows.show(chain.stages)
        self._rows.border_subtitle = title("")

    def on_row_list_moved(self) -> None:
        if item := self._rows.current:
            self._about.border_title = title(f"Stage {item.stage.name}")
            findings = _with_keys(item.checked.findings, item.checked.draft.plan.workload)
            self._about.show(submission_view(replace(item.checked, findings=findings)))

    def on_row_list_opened(self) -> None:
        self.action_edit()

    def action_edit(self) -> None:
        def take(text: str | None) -> None:
            if text is not None and text != self._text:
                self._text = text
                self.refresh_asked()

        current = self._rows.current
        heading = f"[stages.{current.stage.name}]" if current else ""
        line = self._text[: max(self._text.find(heading), 0)].count("\n")
        self.app.push_screen(TextEditor(self._origin, self._text, line=line), take)

    def action_view(self) -> None:
        item = self._rows.current
        if item and not item.checked.holds_credential:
            script = script_view(item.checked.draft.script)
            self.app.push_screen(Notice(f"The script of stage {item.stage.name}", script))

    async def action_save(self) -> None:
        def saved(file: str) -> None:
            self._file, self._untouched = file, self._text

        await ask_where_to_save(self, self._file, self._write, saved)

    def action_back(self) -> None:
        if self.is_active:
            self.app.pop_screen()

    def action_submit(self) -> None:
        if not self._is_submitting:
            self._is_submitting = True
            self.attempt(self._submit())

    async def _submit(self) -> None:
        app, text = self.app, self._text
        try:
            self._rows.border_subtitle = title("checking before the submit…")
            chain = await in_thread(partial(self._check, needs_slurm=True))
            if text != self._text or not self.is_active or not await self._confirm(chain):
                return
            self._rows.border_subtitle = title("submitting…")
            runs = await in_thread(partial(submit_chain, self._planner, chain, force=True))
        finally:
            self._is_submitting = False
            self._rows.border_subtitle = title("")
        self._untouched = text
        jobs = await in_thread(lambda: [just_submitted(run) for run in runs.values()])
        app.expect(*(tracked.job.id for tracked in jobs))
        await app.open_job(jobs[0], "chain")

    async def _confirm(self, chain: CheckedChain) -> bool:
        self._rows.show(chain.stages)
        sizes = facts((item.stage.name, _size(item)) for item in chain.stages)
        told = [finding for finding in chain.findings if finding.severity != "note"]
        view = Group(sizes, Text(""), findings_view(_with_keys(told))) if told else sizes
        jobs = counted(len(chain.stages), "stage")
        if errors_in(told):
            return bool(
                await self.app.push_screen_wait(Override(f"The {jobs} did not pass their checks", view))
            )
        return bool(await self.app.push_screen_wait(Confirm(f"Submit {jobs}?", view)))
