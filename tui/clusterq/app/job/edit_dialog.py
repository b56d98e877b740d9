"""Changing waiting jobs in place: a few fields, checked while the user types."""

import re
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.timer import Timer
from textual.widgets import Input, Label

from clusterq.app.background import in_thread
from clusterq.app.base_app import BaseApp
from clusterq.app.launch.field_words import FieldWords
from clusterq.app.launch.form import PlanForm
from clusterq.app.widgets.dialogs import Confirm
from clusterq.app.widgets.screens import Dialog
from clusterq.app.widgets.text_pane import TextPane
from clusterq.app.wording import facts, problems
from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.text import printable
from clusterq.plan.flag_values import flags_as_values
from clusterq.plan.merge import nest
from clusterq.runs.amendments import Changes
from clusterq.runs.tracking import TrackedJob
from clusterq.services.editing.apply import apply_edit
from clusterq.services.editing.prepare import Edit, as_changes, prepare_edit
from clusterq.services.editing.targets import find_targets, name_of, with_noun

# Each check asks the controller, so it waits until the typing stops.
_PAUSE_SECONDS = 0.7
_FIELDS = {
    "time": "Time limit",
    "nodes": "Nodes",
    "partition": "Partition",
    "gpus_per_node": "GPUs per node",
    "qos": "QOS",
    "gpu_type": "GPU type",
    "account": "Account",
    "cpus_per_task": "CPUs per task",
    "dependency": "Dependency",
    "mem": "Memory",
    "after": "After job",
    "exclude": "Exclude",
}
_LABELS = {f"resources.{name}": label for name, label in _FIELDS.items()} | {"after": _FIELDS["after"]}
# Launch has shapes to adopt, and this dialog has none.
_ABOUT_SHAPES = re.compile(r"[;.] `clusterq fit` lists[^.]*")
_HINT = "It keeps its id and its place in the queue. CPUs and memory that were defaults follow the GPUs."
_HINT_WHILE_RUNNING = (
    "It runs, so only its time limit can change. Anyone may lower it, and only an operator raise it."
)


class Outcome(NamedTuple):
    action: Literal["changed", "replace"]
    asked: Changes


class EditDialog(Dialog[Outcome]):
    DEFAULT_CSS = """
    EditDialog Grid { height: auto; grid-size: 4; grid-columns: 11 1fr 14 1fr; grid-rows: 1; grid-gutter: 0 1; }
    EditDialog Label { color: $text-muted; }
    EditDialog Input { width: 1fr; }
    EditDialog #edit-verdict { height: auto; min-height: 4; max-height: 10; margin-top: 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "apply(False)", "change", priority=True),
        Binding("ctrl+r", "replace", "replace with a new job"),
        Binding("ctrl+o", "apply(True)", "change all the same"),
        Binding("escape", "close", "close"),
        Binding("down", "step(2)", show=False),
        Binding("up", "step(-2)", show=False),
    ]

    def __init__(self, parts: Sequence[TrackedJob], present: dict[str, str | None]) -> None:
        """`present` has each field's value, or None where the jobs differ."""
        self._parts, self._job_id = parts, name_of(parts)
        super().__init__(f"Edit {with_noun(self._job_id, parts)}")
        self._present = {name: value or "" for name, value in present.items()}
        jobs = {(part.job.parent_id, part.run.folder if part.run else None) for part in parts}
        self._is_one_job = len(jobs) == 1
        self._inputs = {}
        for name, value in present.items():
            self._inputs[name] = Input(
                value, "various" if value is None else "", compact=True, id=f"edit-{name}"
            )
            self._inputs[name].cursor_blink = False
        self._hint = Text(_HINT if "nodes" in present else _HINT_WHILE_RUNNING, "dim")
        self._verdict = TextPane(self._hint, id="edit-verdict")
        self._pause: Timer | None = None
        self._is_sending = self._is_refused = self._can_force = False

    def compose_body(self) -> ComposeResult:
        with Grid():
            for name, field in self._inputs.items():
                yield Label(_FIELDS[name])
                yield field
        yield self._verdict

    def _asked(self) -> Changes:
        typed = {name: field.value.strip() for name, field in self._inputs.items()}
        flags: Changes = {
            f"resources.{name}": text for name, text in typed.items() if text != self._present[name]
        }
        if "resources.after" in flags:
            flags["after"] = flags.pop("resources.after").split() or [""]
        return as_changes(flags_as_values(flags))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "replace":
            return self._is_refused and self._is_one_job
        return self._can_force if parameters == (True,) else True

    def action_step(self, step: int) -> None:
        fields = list(self._inputs.values())
        if isinstance(self.focused, Input):
            fields[(fields.index(self.focused) + step) % len(fields)].focus()

    def on_input_changed(self) -> None:
        if self._pause:
            self._pause.stop()
        self._pause = self.set_timer(_PAUSE_SECONDS, self._start_check)

    def _start_check(self) -> None:
        if not self._is_sending:
            self.run_worker(self._check, group="check", exclusive=True)  # type: ignore[arg-type]

    def _show(self, content: RenderableType, *, is_refused: bool = False, can_force: bool = False) -> None:
        self._is_refused, self._can_force = is_refused, can_force
        self._verdict.show(content)
        self.refresh_bindings()

    def _show_refusal(self, error: ClusterqError) -> None:
        fix = _in_fields(error.fix, self._is_one_job)
        self._show(problems([("error", _in_fields(error.cause, False), fix)]), is_refused=True)

    async def _check(self, force: bool = False) -> Edit | None:
        try:
            if not (asked := self._asked()):
                self._show(self._hint)
                return None
            edit = await in_thread(lambda: prepare_edit(self._parts, self._job_id, asked, force=force))
        except ClusterqError as error:
            self._show_refusal(error)
            return None
        is_refused = bool(edit.exit_status)
        view = edit_view(edit, can_replace=is_refused and self._is_one_job)
        self._show(view, is_refused=is_refused, can_force=is_refused)
        return edit

    def action_apply(self, force: bool) -> None:
        if not self._is_sending:
            self._is_sending = True
            self.workers.cancel_group(self, "check")
            self.run_worker(self._apply(force))

    async def _apply(self, force: bool) -> None:
        try:
            edit = await self._check(force)
            if edit and (force or not edit.exit_status):
                await _send(self.app, edit)
                self.answer(Outcome("changed", edit.asked))
        except ClusterqError as error:
            self._show_refusal(error)
        finally:
            self._is_sending = False

    def action_replace(self) -> None:
        try:
            self.answer(Outcome("replace", self._asked()))
        except ClusterqError as error:
            self._show_refusal(error)

    def action_close(self) -> None:
        # What is on its way to Slurm is seen through, and its result told.
        if not self._is_sending:
            self.answer(None)


def _in_fields(fix: str, can_replace: bool) -> str:
    """Name the dialog's fields and keys in place of flags. Without the key, the command to paste stays."""
    words, command, rest = _ABOUT_SHAPES.sub("", fix).partition("clusterq resubmit")
    words = FieldWords(PlanForm("command"), labels=_LABELS).text(words)
    return f"{words}press ctrl+r." if command and can_replace else words + command + rest


def edit_view(edit: Edit, *, can_replace: bool = False) -> RenderableType:
    """Return the problems first, since a short dialog has to show those."""
    in_order = sorted(edit.findings, key=lambda finding: finding.severity != "error")
    found = problems((item.severity, item.message, _in_fields(item.fix, can_replace)) for item in in_order)
    changes = facts(edit.in_words()) if edit.updates else Text("It already asks for that.", "dim")
    return Group(found, changes) if in_order else changes


async def _send(app: BaseApp, edit: Edit) -> None:
    try:
        notes = await in_thread(lambda: apply_edit(edit))
    finally:
        app.queue.hurry()
    changes = ", ".join(f"{name} {change}" for name, change in edit.in_words())
    changed = f"Changed {with_noun(edit.job_id, edit.parts)}: {changes}."
    app.notify(changed if changes else "Nothing had to be changed.")
    app.tell(finding for finding in [*edit.findings, *notes] if finding.severity == "warning")


def _present_values(parts: Sequence[TrackedJob]) -> dict[str, str | None]:
    targets = find_targets(parts)
    waiting = [target for target in targets if target.record.state == "PENDING"]
    if not targets:
        raise BadInput("There is nothing to edit.", "Choose a job that waits or runs.")
    present: dict[str, str | None] = {}
    for name in _FIELDS if waiting else ["time"]:
        values = set()
        for target in waiting or targets:
            request = {"nodes": target.tracked.job.nodes} | target.record.request
            values.add(printable(str(request.get(name, ""))))
        present[name] = values.pop() if len(values) == 1 else None
    return present


async def edit_jobs(app: BaseApp, parts: Sequence[TrackedJob]) -> bool:
    """Open the dialog on these jobs, and tell whether they were changed."""
    outcome = await app.push_screen_wait(EditDialog(parts, await in_thread(lambda: _present_values(parts))))
    if outcome and outcome.action == "replace":
        await _replace(app, parts, outcome.asked)
    return bool(outcome)


async def _replace(app: BaseApp, parts: Sequence[TrackedJob], asked: Changes) -> None:
    from clusterq.app.job.script_dialog import resubmit_script
    from clusterq.app.launch.rerun import Rerun
    from clusterq.plan.merge import stack
    from clusterq.services.plan_of_run import only_tasks_of

    run, job_id = parts[0].run, name_of(parts)
    if run:
        changes = stack(only_tasks_of(job_id, run), nest(asked))
        await app.open_rerun(Rerun(run, job_id, replaces=True), changes, submit=True)
    else:
        await resubmit_script(app, parts[0].job.parent_id, job_id, nest(asked), replaces=True)


async def confirm_edit(app: BaseApp, tracked: TrackedJob, asked: Changes) -> None:
    """Make a remedy's changes in place, after asking."""
    edit = await in_thread(lambda: prepare_edit([tracked], name_of([tracked]), asked))
    if edit.exit_status:
        raise ClusterqError(
            *next((item.message, item.fix) for item in edit.findings if item.severity == "error")
        )
    question = Group(edit_view(edit), "", Text("It keeps its place in the queue.", "green"))
    if await app.push_screen_wait(Confirm(f"Change job {edit.job_id}?", question)):
        await _send(app, edit)
