"""What can be done to a job, from the list and from its own screen alike."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from clusterq.app.background import in_thread
from clusterq.app.widgets.bars import FooterKeys
from clusterq.app.widgets.dialogs import Confirm
from clusterq.app.widgets.screens import MainScreen
from clusterq.app.wording import facts
from clusterq.base.findings import Finding
from clusterq.base.units import counted
from clusterq.runs.tracking import TrackedJob
from clusterq.services import job_control
from clusterq.services.job_control import RULES, Verb
from clusterq.slurm.arrays import task_count
from clusterq.slurm.jobs import Job

_NAMED_IN_A_QUESTION = 8


def _job_names(jobs: list[Job]) -> RenderableType:
    lines = []
    for job in jobs[:_NAMED_IN_A_QUESTION]:
        lines.append((job.id, f"{job.name} ({job.user}, {job.state.lower()})"))
    if len(jobs) > len(lines):
        lines.append(("", f"and {len(jobs) - len(lines)} more"))
    return facts(lines, one_line_each=True)


class JobActionsScreen(MainScreen):
    @property
    def job(self) -> TrackedJob | None:
        """The job that is being looked at."""
        raise NotImplementedError

    @property
    def tasks(self) -> list[TrackedJob]:
        """Where `job` only speaks for an array, all of its tasks."""
        return []

    def targets(self) -> list[TrackedJob]:
        """Return the jobs that a key acts on."""
        return [self.job] if self.job else []

    def acted(self) -> None:
        """React once Slurm has done as asked."""

    def footer_keys(self) -> FooterKeys:
        jobs = [tracked.job for tracked in self.targets()]
        unsuited = set()
        if all(job.has_ended for job in jobs):
            unsuited.add("job.cancel")
        if not any(job.state == "PENDING" for job in jobs):
            unsuited.add("job.change")
        if not self.job or self.job.job.state != "RUNNING":
            unsuited.add("job.shell")
        return FooterKeys(unsuited=frozenset(unsuited))

    def action_cancel(self) -> None:
        self.attempt(self.control("cancel", self.targets()))

    def action_hold(self) -> None:
        self.attempt(self.control("hold", self.targets()))

    def action_release(self) -> None:
        self.attempt(self.control("release", self.targets()))

    def action_requeue(self) -> None:
        self.attempt(self.control("requeue", self.targets()))

    async def control(self, verb: Verb, targets: list[TrackedJob]) -> None:
        app, rule = self.app, RULES[verb]
        jobs = job_control.eligible(verb, targets)
        count = sum(task_count(job.id) for job in jobs)
        which = f"job {jobs[0].id}" if count == 1 else counted(count, "job")
        if rule.loss:
            question = Group(_job_names(jobs), "", Text(rule.loss, "yellow"))
            if not await app.push_screen_wait(Confirm(f"{verb.title()} {which}?", question)):
                return
        try:
            await in_thread(lambda: job_control.apply(verb, jobs))
        finally:
            app.queue.hurry()
        app.notify(f"{rule.done} {which}.")
        self.acted()
        if verb in ("cancel", "requeue"):
            await self._see_to_chains(verb, targets)

    async def _see_to_chains(self, verb: Verb, targets: list[TrackedJob]) -> None:
        def findings() -> list[Finding]:
            from clusterq.services.chains.overview import after_control

            return after_control(verb, targets)

        for finding in await in_thread(findings):
            if finding.severity == "note":
                self.app.notify(finding.message)
            else:
                key = self.app.key_for("job.chain")
                self.app.notify(f"{finding.message} {key} shows the chain.", severity="warning", timeout=15)

    def action_after(self) -> None:
        if targets := self.targets():
            self.attempt(self._launch_after(targets))

    async def _launch_after(self, targets: list[TrackedJob]) -> None:
        def values() -> dict[str, Any]:
            from clusterq.services.chains.next_job import values_after

            return values_after(targets)

        await self.app.open_form_after(await in_thread(values))

    def action_shell(self) -> None:
        from clusterq.app.shell import enter_job

        if self.job:
            self.attempt(enter_job(self.app, self.job))

    def action_change(self) -> None:
        self.attempt(self._change(self.targets()))

    async def _change(self, targets: list[TrackedJob]) -> None:
        from clusterq.app.job.edit_dialog import edit_jobs

        if await edit_jobs(self.app, targets):
            self.acted()

    def action_resubmit(self) -> None:
        if self.job:
            self.attempt(self.resubmit(self.job, {}))

    async def resubmit(self, tracked: TrackedJob, changes: dict[str, Any]) -> None:
        """Open the form on the job's plan, or the dialog on its script, with these changes."""
        from clusterq.app.launch.rerun import Rerun
        from clusterq.plan.merge import stack
        from clusterq.services.plan_of_run import only_tasks_of

        job_id = tracked.whole_id if self.tasks else tracked.job.id
        if not tracked.run:
            from clusterq.app.job.script_dialog import resubmit_script

            await resubmit_script(self.app, tracked.job.parent_id, job_id, changes)
            return
        await self.app.open_rerun(
            Rerun(tracked.run, job_id), stack(only_tasks_of(job_id, tracked.run), changes)
        )
