"""Editing a plan: the form, and beside it what the form comes to."""

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import Container, Vertical
from textual.widgets import Input

from clusterq.app.launch.checks import PlanChecks
from clusterq.app.launch.choices import choices_for, room_for, values_for
from clusterq.app.launch.field_list import FieldEditor, FieldList
from clusterq.app.launch.field_words import FieldWords
from clusterq.app.launch.fields import WORKLOAD, Field
from clusterq.app.launch.form import PlanForm
from clusterq.app.launch.plan_views import SHAPE_COLUMNS, START_COLUMNS, shape_in_words, verdict_view
from clusterq.app.launch.script_pane import ScriptPane
from clusterq.app.widgets.choice import Choice
from clusterq.app.widgets.picker import Picker
from clusterq.app.widgets.row_list import RowList
from clusterq.app.widgets.screens import MainScreen, title
from clusterq.app.widgets.text_pane import TextPane
from clusterq.base.text import printable
from clusterq.services.gpus import PartitionGpus

_NAMES_LISTED = 40
# The form's border and its help.
_FORM_FRAME_LINES = 5
_LEAST_STARTS_LINES = 5


class FormScreen(MainScreen):
    AUTO_FOCUS = "#fields"

    def __init__(self) -> None:
        super().__init__()
        self.checks = PlanChecks(self._show_checks)
        self.fields, self.editor = FieldList(), FieldEditor()
        self.field_help = TextPane(id="field-help")
        self.verdict = TextPane(id="verdict", focusable=True)
        self.shapes = RowList(SHAPE_COLUMNS, lambda shape: str(shape.values()), id="shapes")
        self.script = ScriptPane()
        self.form_box = Vertical(id="form")
        self.starts = RowList(START_COLUMNS, lambda start: start.value, id="starts", headed=False)
        self._everything = False
        # The fields behind "more" that a finding has named. They stay in sight, for the user to act on it.
        self.revealed: set[str] = set()
        self._verdict_shown: object = None

    @property
    def form(self) -> PlanForm:
        return self.checks.form

    def compose_body(self) -> ComposeResult:
        with Container(id="launch-panes"):
            with Vertical(id="plan"):
                with self.form_box:
                    yield self.fields
                    yield self.editor
                    yield self.field_help
                yield self.starts
            with Vertical(id="outcome"):
                yield self.verdict
                yield self.shapes
                yield self.script

    def on_mount(self) -> None:
        self.verdict.border_title, self.shapes.border_title = "Checks", "Shapes that fit"
        self.script.border_title, self.starts.border_title = "Script", "Start from"
        self.app.cluster_changed.subscribe(self, lambda _: self.take_cluster())
        self.run_worker(self.checks.run())
        self.change(self.form)

    def take_cluster(self) -> None:
        if self.app.cluster.value:
            self.checks.planner.cluster = self.app.cluster.value.gpus.cluster
            self.checks.preview_again()

    def change(self, form: PlanForm, *, typing: bool = False, again: bool = False) -> None:
        self.fields.form = form
        self._show_fields()
        self.checks.update(form, typing=typing, again=again)

    def _show_fields(self) -> None:
        shown = self.fields.form.fields(everything=self._everything, also=self.revealed)
        # A field that is emptied while the user types in it has to stay under the editor.
        if self.editor.key:
            shown = [row for row in self.fields.rows if not row.line]
        self.fields.show_fields(shown, self.editor.key)

    def share_height(self) -> None:
        """Give the list of starts the lines that the fields do not need."""
        spare = self.query_one("#plan").size.height - len(self.fields.rows) - _FORM_FRAME_LINES
        height = min(spare, len(self.starts.rows) + 2)
        self.starts.display = height >= _LEAST_STARTS_LINES
        self.starts.styles.height = max(height, 0)

    def _show_checks(self) -> None:
        """This runs twice for each key press, so a pane is touched only if it changes."""
        checks, local = self.checks, self.checks.local
        if local and local.draft:
            self.script.show_script(local.draft.script)
        if local:
            # While the plan is wrong, the last good script and defaults stay.
            self.fields.take(local.defaults(checks.planner.cluster) or self.fields.defaults, local.wrong_key)
        note = "as of the last valid plan" if local and not local.draft else ""
        if note != (self.script.border_subtitle or ""):
            self.script.border_subtitle = title(note)
        verdict = (checks.findings, checks.memory, checks.waiting_for)
        if verdict != self._verdict_shown:
            self._verdict_shown = verdict
            words = FieldWords(self.form)
            self.verdict.show(verdict_view(list(map(words.finding, checks.findings)), *verdict[1:]))
            self._reveal(words.named)
        self._show_shapes()

    def _reveal(self, keys: set[str]) -> None:
        if not keys <= self.revealed:
            self.revealed |= keys
            self._show_fields()

    def _show_shapes(self) -> None:
        if self.checks.shapes is not None:
            note = FieldWords(self.form).text(self.checks.why_no_shapes)
        elif self.checks.can_ask and not self.editor.key:
            note = "Asking Slurm…"
        else:
            note = "They are listed once the plan is whole."
        shapes = self.checks.shapes or []
        if (note, shapes) != (self.shapes.when_empty, self.shapes.rows):
            self.shapes.when_empty = note
            self.shapes.show(shapes)

    def _setting(self, key: str) -> str:
        return self.form.text(key) or self.fields.defaults.get(key, "")

    def on_row_list_moved(self) -> None:
        self.share_height()
        if self.editor.key:
            self.editor.place(self.fields)
        self._show_help()

    def _show_help(self) -> None:
        if field := self.fields.current:
            summary = self.app.gpu_summary
            room = room_for(
                field.key, self._setting("resources.partition"), self._setting("resources.gpu_type"), summary
            )
            key = "" if field.key == WORKLOAD else printable(f"  {field.key}")
            about = FieldWords(self.form).text(field.help)
            self.field_help.show(Text.assemble(about, (f" {room}".rstrip(), "cyan"), (key, "dim")))

    async def _list_names(self, typed: str) -> None:
        """Show the files that the path being typed may go on to, in place of the help."""
        names = (await self.editor.paths.complete(typed)).names
        if self.editor.key and self.editor.value == typed:
            if len(names) > 1:
                self.field_help.show(Text("  ".join(names[:_NAMES_LISTED]), "cyan"))
            else:
                self._show_help()

    def on_row_list_opened(self) -> None:
        self.action_edit()

    def action_edit(self) -> None:
        field = self.fields.current
        if self.focused is self.shapes and self.shapes.current:
            self.adopt(self.shapes.cursor)
        elif self.focused is self.starts and self.starts.current:
            self.start_from(self.starts.current.value)
        elif self.focused is self.fields and field:
            self.edit(field)

    def start_from(self, point: str) -> None:
        raise NotImplementedError

    def begin(self, row: PartitionGpus | None = None) -> None:
        """Open the field for the model's name or the command, if that is still to be given."""
        if row:
            self.change(self.form.with_values(values_for(row)))
        if self.form.missing:
            self.remove_class("-flipped")
            self.fields.move_to(self.fields.index_of(self.form.missing) or 0)
            assert self.fields.current
            self.edit(self.fields.current)
            self.on_resize()

    def edit(self, field: Field) -> None:
        def take(text: str | None) -> None:
            if text is None:
                return
            self.change(self.form.with_text(field.key, text))
            if field.key == WORKLOAD:
                self.begin()

        if field.kind == "switch":
            take("no" if self._setting(field.key) == "yes" else "yes")
        elif field.kind == "lines":
            from clusterq.app.launch.text_editor import TextEditor

            self.app.push_screen(TextEditor(field.label, self.form.text(field.key)), take)
        elif choices := self._choices(field):
            if field.key != WORKLOAD:
                choices.append(Choice("", "(default)", "What the profile, or else clusterq, would choose"))
            self.app.push_screen(
                Picker(field.label, choices, self._setting(field.key), open_ended=field.kind != "choice"),
                take,
            )
        else:
            workdir = "" if field.key == "launch.workdir" else self._setting("launch.workdir").strip()
            self.fields.to_first_row()
            self.editor.open_over(self.fields, workdir)
            self._show_fields()
            self.fields.to_first_row()
            self.editor.place(self.fields)

    def _choices(self, field: Field) -> list[Choice]:
        summary = self.app.gpu_summary
        limits, reword = self.checks.planner.known_account_limits, FieldWords(self.form).text
        choices = choices_for(field, self._setting("resources.partition"), summary, limits)
        return [item._replace(summary=reword(item.summary), about=reword(item.about)) for item in choices]

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.editor.key:
            self.change(self.form.with_text(self.editor.key, event.value), typing=True)
            if self.editor.suggester:
                self.run_worker(self._list_names(event.value), group="names")

    def close_editor(self) -> None:
        if key := self.editor.key:
            self.editor.key = None
            if self.focused is self.editor:
                self.set_focus(self.fields)
            self.editor.display = False
            self.change(self.form.with_text(key, self.editor.value).with_gpus_settled(key))

    def on_field_editor_finished(self, event: FieldEditor.Finished) -> None:
        self.close_editor()
        if event.step:
            self.fields.step(event.step)
        # The user goes on typing after a Tab, and letters that no field takes are commands.
        if event.goes_on and (field := self.fields.current) and self._is_typed_in_place(field):
            self.edit(field)

    def _is_typed_in_place(self, field: Field) -> bool:
        return field.kind not in ("switch", "lines") and not self._choices(field)

    def on_descendant_blur(self, event: events.DescendantBlur) -> None:
        if event.widget is self.editor and self.focused is not self.editor and self.app.app_focus:
            self.close_editor()

    def on_resize(self) -> None:
        self.call_after_refresh(self.share_height)
        self.call_after_refresh(self.editor.place, self.fields)

    def action_clear(self) -> None:
        if self.focused is self.fields and (field := self.fields.current) and field.key != WORKLOAD:
            self.change(self.form.with_text(field.key, ""))

    def action_more(self) -> None:
        self._everything = not self._everything
        self.revealed.clear()
        self.change(self.form)

    def action_view(self) -> None:
        self.toggle_class("-flipped")
        self.set_focus(self.script if self.has_class("-flipped") else self.fields)

    def action_adopt(self) -> None:
        self.adopt(0)

    def adopt(self, index: int) -> None:
        if not self.checks.shapes:
            self.app.notify(f"There is no shape to adopt. {self.shapes.when_empty}", severity="warning")
            return
        shapes = self.checks.shapes
        self.change(self.form.with_values(shapes[index].values()))
        self.app.notify(f"Adopted {shape_in_words(shapes[index])} in {shapes[index].partition}.", timeout=3)

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self.script.text)
        is_current = self.checks.local and self.checks.local.draft
        self.app.notify(f"Copied the script{'' if is_current else ' of the last valid plan'}.")
