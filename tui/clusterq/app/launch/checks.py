"""Checking a form while it is edited: the disk at every key press, Slurm and the hub once the user pauses."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from clusterq.app.background import in_thread
from clusterq.app.launch.form import PlanForm
from clusterq.app.launch.preview import Preview, preview
from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding, errors_in
from clusterq.preflight.memory import MemoryEstimate
from clusterq.preflight.shapes import Shape
from clusterq.services.planning import Checked, Planner

_PAUSE_SECONDS = 0.8
# The least time between two rounds of questions to the controller.
_REST_SECONDS = 2.0


class PlanChecks:
    """Two loops run side by side, one for the local checks and one for Slurm and the hub. An event wakes each.

    Every change of the form raises a version number, and a result for an earlier version is dropped.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.planner = Planner()
        self.form = PlanForm()
        self.local: Preview | None = None
        self.remote: list[Finding] | None = None
        self.memory: MemoryEstimate | None = None
        self.shapes: list[Shape] | None = None
        self.why_no_shapes = ""
        self._on_change = on_change
        self._with_needs: Checked | None = None
        self._is_typing = False
        self._version = self._local_version = 0
        self._local_due, self._remote_due = asyncio.Event(), asyncio.Event()

    @property
    def findings(self) -> list[Finding]:
        if self.remote is not None:
            return self.remote
        return self.local.findings if self.local else []

    @property
    def is_local_current(self) -> bool:
        return self._local_version == self._version

    @property
    def can_ask(self) -> bool:
        """Whether there is a plan to ask Slurm and the hub about."""
        return bool(self.local and self.local.draft and not self.form.missing)

    @property
    def waiting_for(self) -> str:
        if self.remote is not None or not self.can_ask or errors_in(self.findings):
            return ""
        return "Slurm is asked when you leave the field." if self._is_typing else "Asking Slurm."

    def update(self, form: PlanForm, *, typing: bool = False, again: bool = False) -> None:
        self._is_typing = typing
        if form != self.form or again:
            self.form, self._version = form, self._version + 1
            self.remote = self.shapes = None
            self._local_due.set()
        elif self.shapes is None:
            self._remote_due.set()
        self._on_change()

    def preview_again(self) -> None:
        """Defaults follow the cluster. That alone is no reason to ask the controller."""
        self._local_due.set()

    async def run(self) -> None:
        await asyncio.gather(self._check_locally(), self._check_remotely())

    async def _check_locally(self) -> None:
        while await self._local_due.wait():
            self._local_due.clear()
            version, form = self._version, self.form
            try:
                self.local = await in_thread(partial(preview, form, self.planner, self._with_needs))
            except ClusterqError as error:
                self.local = Preview(None, [Finding("plan", "error", error.cause, error.fix)])
            if version != self._local_version and version == self._version:
                self.memory = self.local.memory
                self._remote_due.set()
            self._local_version = version
            self._on_change()

    async def _check_remotely(self) -> None:
        while await self._remote_due.wait():
            # Wait until a whole pause has passed without a change.
            while self._remote_due.is_set():
                self._remote_due.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._remote_due.wait(), _PAUSE_SECONDS)
            if self.can_ask and self.is_local_current and not self._is_typing and self.shapes is None:
                await self._ask(self._version, self.form)
                await asyncio.sleep(_REST_SECONDS)

    async def _ask(self, version: int, form: PlanForm) -> None:
        planner, earlier = self.planner, self.findings
        try:
            checked: Checked = await in_thread(lambda: planner.check(form.values(), needs_slurm=False))
            findings, memory = checked.findings, checked.memory
            self._with_needs = checked if checked.needs else self._with_needs
        except ClusterqError as error:
            findings, memory = [*earlier, Finding("plan", "error", error.cause, error.fix)], None
        if version != self._version:
            return
        self.remote, self.memory = findings, memory or self.memory
        self._on_change()
        try:
            shapes = await in_thread(lambda: planner.shapes(form.values()))
            why_none = "Nothing here fits this job."
        except ClusterqError as error:
            shapes, why_none = [], error.cause
        if version == self._version:
            self.shapes, self.why_no_shapes = shapes, why_none
            self._on_change()
