"""The Launch screen: where a plan comes from, and where it goes."""

from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from textual.worker import Worker

from clusterq.app.background import in_thread
from clusterq.app.keys import bindings
from clusterq.app.launch import starts
from clusterq.app.launch.field_words import FieldWords
from clusterq.app.launch.fields import WORKLOAD
from clusterq.app.launch.form import PlanForm
from clusterq.app.launch.form_screen import FormScreen
from clusterq.app.launch.path_completion import PathCompleter
from clusterq.app.launch.plan_views import findings_view, submission_view
from clusterq.app.launch.rerun import Rerun
from clusterq.app.launch.saving import ask_where_to_save
from clusterq.app.launch.starts import FormStart
from clusterq.app.launch.unsent import SECONDS_TO_KEEP_A_PLAN, keep_unsent
from clusterq.app.submitting import ask_to_submit, replacement_note
from clusterq.app.widgets.bars import FooterKeys
from clusterq.app.widgets.dialogs import Notice
from clusterq.app.widgets.picker import Picker
from clusterq.app.widgets.screens import title
from clusterq.base.errors import ClusterqError
from clusterq.base.findings import errors_in
from clusterq.base.threads import start_thread
from clusterq.base.units import counted
from clusterq.plan.model import WORKLOADS
from clusterq.plan.storage import Values
from clusterq.runs.record import Run
from clusterq.runs.tracking import just_submitted
from clusterq.services.chains.handover import hand_over
from clusterq.services.code import code_findings
from clusterq.services.planning import Checked

_LAST_JOB = "last:"
_SECONDS_TO_FIND_THE_LAST_JOB = 1


class LaunchScreen(FormScreen):
    HELP = (
        "Dim values are defaults, from your profile or the cluster. Lists are words with spaces between, "
        'quoted as in a shell; "" drops what the profile says. '
        "In a field, Tab completes a path; elsewhere it moves among the panes."
    )
    BINDINGS = bindings("launch")

    def __init__(self) -> None:
        super().__init__()
        self.is_submitting = False
        self._untouched = self.form  # As it was last loaded, saved or submitted.
        self._submitted: PlanForm | None = None
        self._file = ""
        self._has_last_job = False
        self._loading: Worker[bool] | None = None
        self._rerun: Rerun | None = None
        self._profile_problem: ClusterqError | None = None

    def on_mount(self) -> None:
        # Keys that follow at once must find the right fields, but a slow disk may not hold the screen up.
        last_kind = start_thread(starts.kind_of_last_job)
        wait([last_kind], _SECONDS_TO_FIND_THE_LAST_JOB)
        kind = last_kind.result() if last_kind.done() and not last_kind.exception() else None
        self._has_last_job = kind is not None
        try:
            # One small file, and nothing can be drafted without it.
            start = starts.start_from("empty:")
            self._take(start._replace(form=start.form.with_text(WORKLOAD, kind or "")))
        except ClusterqError as error:
            self._profile_problem = error
            self.form_box.border_title = title("Plan: the site profile cannot be read")
            self.app.complain(error)

    def on_screen_resume(self) -> None:
        self.attempt(self._list_starts())

    async def _list_starts(self) -> None:
        points = await in_thread(starts.likely_starts)
        self.starts.show(points)
        self._has_last_job = any(point.value.startswith("run:") for point in points)
        self.refresh_bindings()

    def footer_keys(self) -> FooterKeys:
        return FooterKeys() if self._has_last_job else FooterKeys(unsuited=frozenset({"launch.again"}))

    def on_unmount(self) -> None:
        if self.form != self._untouched:
            wait([start_thread(partial(keep_unsent, self.form))], SECONDS_TO_KEEP_A_PLAN)

    def _take(self, start: FormStart) -> None:
        self.close_editor()
        self.checks.planner, self._untouched, self._profile_problem = start.planner, start.form, None
        self.revealed.clear()
        profile = start.planner.profile.path
        self.form_box.border_title = title(f"Plan: {start.origin}" if start.origin else "Plan")
        self.form_box.border_subtitle = title(f"profile {profile.stem}" if profile else "no site profile")
        self.take_cluster()
        self.change(start.form, again=True)

    async def _replace_form(self, read: Callable[[], FormStart]) -> None:
        await self.take_start(await in_thread(read))

    async def take_start(self, start: FormStart, rerun: Rerun | None = None) -> None:
        if start.stages_text:
            from clusterq.app.launch.stages_screen import StagesScreen

            await self.app.push_screen(StagesScreen(start))
            return
        if self.form != self._untouched:
            await in_thread(partial(keep_unsent, self.form))
        self._take(start)
        self._rerun = rerun
        if rerun and (index := self.fields.index_of(self.form.main_key)) is not None:
            self.fields.move_to(index)
        self.set_focus(self.script if self.has_class("-flipped") else self.fields)
        if start.notes:
            # An import's remarks are about the script's own flags.
            reword = FieldWords(start.form).finding
            notes = [note if note.rule == "import" else reword(note) for note in start.notes]
            self.app.push_screen(Notice(f"Loaded {start.origin}", findings_view(notes)))

    async def begin_after(self, values: Values) -> None:
        """Make the plan wait for other jobs. A run's plan, or one that was just submitted, gives way to a new one."""
        if self.checks.planner.earlier or self.form == self._submitted:
            await self._replace_form(partial(starts.start_from, "empty:"))
        # A plan that is already whole keeps what it runs.
        if not self.form.missing:
            values = {"after": values["after"]}
        form = self.form.with_values(values)
        workload = next((key for key in values if key in WORKLOADS), form.workload)
        self.change(form.with_text(WORKLOAD, workload))
        self.begin()

    def action_start_from(self) -> None:
        self.attempt(self._start_from())

    async def _start_from(self) -> None:
        points = await in_thread(starts.starting_points)
        chosen = await self.app.push_screen_wait(Picker("Start from", points, open_ended=False))
        if chosen:
            self.start_from(chosen)

    def start_from(self, point: str) -> None:
        self._loading = self.app.run_worker(self._load(point), group="attempt")

    def action_again(self) -> None:
        self.start_from(_LAST_JOB)

    async def _load(self, point: str) -> bool:
        """Put a start into the form, and tell whether that worked."""
        try:
            if point == _LAST_JOB:
                run = await in_thread(starts.last_run)
            elif point.startswith("run:"):
                run = await in_thread(partial(Run.load, Path(point.removeprefix("run:"))))
            else:
                await self._replace_form(partial(starts.start_from, point))
                return True
            if run.group:
                await self._replace_form(partial(starts.start_from_sweep, run.group))
            else:
                await self.app.open_rerun(Rerun(run, run.job_id or ""), {})
        except ClusterqError as error:
            self.app.complain(error)
            return False
        return True

    async def action_load(self) -> None:
        async def load(path: str) -> None:
            await self._replace_form(partial(starts.start_from, f"file:{path.strip()}"))
            # A plan with stages has a screen of its own, and the form must not be saved over it.
            self._file = path if path.endswith(".toml") and self.is_current else ""

        hint = "A plan in TOML, or an sbatch script. The right arrow completes a name."
        await self.ask("Load", hint, load, suggester=PathCompleter())

    async def action_save(self) -> None:
        form = self.form

        def saved(file: str) -> None:
            self._file, self._untouched = file, form

        await ask_where_to_save(self, self._file, form.save, saved)

    def refresh_asked(self) -> None:
        self.change(self.form, again=True)

    def action_submit(self) -> None:
        if self._loading and not self._loading.is_finished:
            self.attempt(self._submit_once_loaded(self._loading))
        else:
            self.submit()

    async def _submit_once_loaded(self, loading: Worker[bool]) -> None:
        """A key that follows at once is meant for the plan that is on its way, not for the one on screen."""
        if await loading.wait() and self.is_active:
            self.submit()

    def submit(self) -> None:
        self.close_editor()
        if self.form.missing:
            self.begin()
        elif not self.is_submitting:
            self.is_submitting = True
            self.attempt(self._submit())

    async def _submit(self) -> None:
        app, planner, form, rerun = self.app, self.checks.planner, self.form, self._rerun
        try:
            if self._profile_problem:
                start = await in_thread(partial(starts.start_from, "empty:"))
                planner = self.checks.planner = start.planner
                self._profile_problem = None
            self.verdict.border_subtitle = title("checking before the submit…")
            checked = await in_thread(lambda: planner.check(form.values(), thorough=True))
            self.verdict.border_subtitle = title("")
            if form != self.form or not self.is_active:
                return
            # A sweep that started from a job's plan does not take that job's place.
            rerun = None if checked.sweep else rerun
            choice = await self._confirm(checked, rerun)
            if not choice:
                return
            self.verdict.border_subtitle = title("submitting…")
            force = bool(errors_in(checked.findings))
            if rerun and choice == "replace":
                run, told = await in_thread(lambda: rerun.replacement().submit(planner, checked, force=force))
            else:
                run = await in_thread(partial(planner.submit, checked, force=force))
                told = await in_thread(partial(hand_over, rerun.run, run)) if rerun else []
        except ClusterqError as error:
            words = FieldWords(form)
            raise ClusterqError(words.text(error.cause), words.text(error.fix)) from error
        finally:
            self.is_submitting = False
            self.verdict.border_subtitle = title("")
        self._untouched, self._submitted, self._rerun = form, form, None
        planner.snapshot = None
        told += await in_thread(partial(code_findings, run))
        app.tell(map(FieldWords(form).finding, told))
        tracked = await in_thread(partial(just_submitted, run))
        app.expect(run.group or tracked.job.id)
        if checked.sweep:
            await app.open_sweep(tracked)
        else:
            await app.open_job(tracked)

    async def _confirm(self, checked: Checked, rerun: Rerun | None) -> Literal["copy", "replace"] | None:
        plan = checked.draft.plan
        old_job = await in_thread(partial(rerun.second_copy, plan.resources.array or "")) if rerun else ""
        replaces = bool(rerun and rerun.replaces)
        if rerun and replaces:
            which = "these tasks of job" if (plan.resources.array or "") != rerun.run.array else "job"
            old_job = replacement_note(f"{which} {rerun.job_id}", is_queued=bool(old_job))
        findings = list(map(FieldWords(self.form).finding, checked.findings))
        view = submission_view(replace(checked, findings=findings), old_job, self.checks.planner.snapshot)
        has_errors, name = bool(errors_in(checked.findings)), str(plan.name)
        if checked.sweep and not has_errors:
            name = f"{counted(checked.sweep.size, 'run')} of {plan.name}"
        return await ask_to_submit(
            self.app, name, view, has_errors=has_errors, has_old_job=bool(old_job), replaces=replaces
        )
