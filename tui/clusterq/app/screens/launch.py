"""The Launch tab: where a plan comes from, and where it goes."""

import os
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from pathlib import Path

from textual.suggester import Suggester

from clusterq.actions import form_sources
from clusterq.actions.form import keep_unsent
from clusterq.actions.form_choices import values_for
from clusterq.actions.form_sources import Start
from clusterq.actions.gpus import Offer
from clusterq.actions.jobs import cancel
from clusterq.app.background import in_thread
from clusterq.app.keys import bindings
from clusterq.app.screens.base import title
from clusterq.app.screens.dialogs import Confirm, Notice, Override
from clusterq.app.screens.form import FormScreen
from clusterq.app.screens.picker import Picker
from clusterq.app.widgets.plan_views import findings_view, submission_view
from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.findings import errors_in
from clusterq.base.threads import start_thread
from clusterq.plan.storage import Values
from clusterq.runs.record import Run
from clusterq.runs.tracking import just_submitted
from clusterq.slurm.jobs import Job

_SECONDS_TO_KEEP_A_PLAN = 2


class _Paths(Suggester):
    async def get_suggestion(self, value: str) -> str | None:
        return await in_thread(partial(form_sources.complete_path, value))


class LaunchScreen(FormScreen):
    HELP = (
        "Dim values are defaults, from your profile or the cluster. Lists are words with spaces between, "
        'quoted as in a shell; "" drops what the profile says. Tab moves to the shapes and the script.'
    )
    BINDINGS = bindings("launch")

    def __init__(self) -> None:
        super().__init__()
        self.is_submitting = False
        self._untouched = self.form  # As it was last loaded, saved or submitted.
        self._file = ""
        self._profile_problem: ClusterqError | None = None

    def on_mount(self) -> None:
        try:
            # One small file, and nothing can be drafted without it.
            self._take(form_sources.start_from("empty:"))
        except ClusterqError as error:
            self._profile_problem = error
            self.form_box.border_title = title("Plan: the site profile cannot be read")
            self.app.complain(error)

    def on_unmount(self) -> None:
        if self.form != self._untouched:
            wait([start_thread(partial(keep_unsent, self.form))], _SECONDS_TO_KEEP_A_PLAN)

    def _take(self, start: Start) -> None:
        self.close_editor()
        self.checks.planner, self._untouched, self._profile_problem = start.planner, start.form, None
        profile = start.planner.profile.path
        self.form_box.border_title = title(f"Plan: {start.origin}" if start.origin else "Plan")
        self.form_box.border_subtitle = title(f"profile {profile.stem}" if profile else "no site profile")
        self.take_cluster()
        self.change(start.form, again=True)

    async def _replace_form(self, read: Callable[[], Start]) -> None:
        start = await in_thread(read)
        if self.form != self._untouched:
            await in_thread(partial(keep_unsent, self.form))
        self._take(start)
        if start.notes:
            self.app.push_screen(Notice(f"Loaded {start.origin}", findings_view(start.notes)))

    def begin(self, offer: Offer | None = None) -> None:
        """Ready for the model's name or the command, if that is still to be given."""
        if offer:
            self.change(self.form.with_values(values_for(offer)))
        if self.form.missing:
            self.remove_class("-flipped")
            self.fields.move_to(self.fields.index_of(self.form.missing) or 0)
            assert self.fields.current
            self.edit(self.fields.current)
            self.on_resize()

    async def start_from_run(self, run: Run, changes: Values | None = None) -> None:
        await self._replace_form(partial(form_sources.start_from_run, run, changes or {}))

    def action_start_from(self) -> None:
        self.attempt(self._start_from())

    async def _start_from(self) -> None:
        points = await in_thread(form_sources.starting_points)
        if chosen := await self.app.push_screen_wait(Picker("Start from", points, open_ended=False)):
            await self._replace_form(partial(form_sources.start_from, chosen))

    async def action_load(self) -> None:
        async def load(path: str) -> None:
            await self._replace_form(partial(form_sources.start_from, f"file:{path.strip()}"))
            self._file = path if path.endswith(".toml") else ""

        hint = "A plan in TOML, or an sbatch script. The right arrow completes a name."
        await self.ask("Load", hint, load, suggester=_Paths(use_cache=False, case_sensitive=True))

    async def action_save(self) -> None:
        may_replace = {self._file}

        async def save(typed: str) -> None:
            form, path = self.form, Path(os.path.expanduser(typed.strip()))
            if not path.name:
                raise BadInput("The plan needs a file's name.", "Give one, such as plan.toml.")
            if typed not in may_replace and await in_thread(path.exists):
                may_replace.add(typed)
                raise BadInput(f"{path} exists.", "Press Enter again to replace it.")
            await in_thread(partial(form.save, path))
            self._file, self._untouched = typed, form
            self.app.notify(f"Saved {path}")

        await self.ask("Save as", "Tokens are left out.", save, value=self._file or "plan.toml")

    def refresh_asked(self) -> None:
        self.change(self.form, again=True)

    def action_submit(self) -> None:
        self.submit()

    def submit(self, instead_of: Job | None = None) -> None:
        self.close_editor()
        if self.form.missing:
            self.begin()
        elif not self.is_submitting:
            self.is_submitting = True
            self.attempt(self._submit(instead_of))

    async def _submit(self, instead_of: Job | None) -> None:
        app, planner, form = self.app, self.checks.planner, self.form
        try:
            if self._profile_problem:
                planner = self.checks.planner = (
                    await in_thread(partial(form_sources.start_from, "empty:"))
                ).planner
                self._profile_problem = None
            self.verdict.border_subtitle = title("checking before the submit…")
            checked = await in_thread(lambda: planner.check(form.values(), thorough=True))
            self.verdict.border_subtitle = title("")
            if form != self.form or not self.is_active:
                return
            name, has_errors = checked.draft.plan.name, bool(errors_in(checked.findings))
            question = Override if has_errors else Confirm
            heading = f"{name} did not pass its checks" if has_errors else f"Submit {name}?"
            if not await app.push_screen_wait(question(heading, submission_view(checked, instead_of))):
                return
            self.verdict.border_subtitle = title("submitting…")
            run = await in_thread(partial(planner.submit, checked, force=has_errors))
        finally:
            self.is_submitting = False
            self.verdict.border_subtitle = title("")
        self._untouched = form
        if instead_of:
            # Only now: had the new job been refused, the old one would have lost its place for nothing.
            self.attempt(in_thread(partial(cancel, instead_of.id)))
        await app.open_submitted(await in_thread(partial(just_submitted, run)))
