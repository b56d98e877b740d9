"""Putting a new job in an old one's place.

The order is what keeps work from being lost. The new job is submitted first, since that may be refused.
Then the jobs that wait for the old one are moved, since its end would start or doom them. The cancel is last.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.base.findings import Finding
from clusterq.plan.storage import Values
from clusterq.runs.all_or_none import with_handover
from clusterq.runs.amended_plan import amended_values
from clusterq.runs.chain_links import own_terms
from clusterq.runs.lookup import find_parts, require_known_state
from clusterq.runs.record import Run, is_run_folder
from clusterq.runs.tracking import TrackedJob, cluster_name
from clusterq.services.chains.handover import hand_over
from clusterq.services.chains.linking import comes_after_itself
from clusterq.services.dependents import Dependents
from clusterq.services.job_control import record_change
from clusterq.services.jobs import find_and_record
from clusterq.slurm.arrays import id_of_tasks, task_numbers, tasks_of, without_throttle
from clusterq.slurm.dependencies import (
    list_waiting,
    parse_dependency,
)
from clusterq.slurm.jobs import control, current_user, list_jobs, parent_id_of
from clusterq_ptq.spec import run_files

if TYPE_CHECKING:
    from clusterq.services.planning import Checked, Planner


def waiting_for(tracked: TrackedJob) -> list[str]:
    """Return the ids of the user's jobs that wait for this one."""
    if not tracked.has_its_id:
        return []
    ids = {tracked.job.parent_id, tracked.job.raw_id}
    return [job.id for job in list_waiting(current_user()) if job.waits_for(ids)]


def second_copy(parts: list[TrackedJob], new_array: str) -> str:
    """Return a sentence if a new job with these tasks would run beside the old one, and otherwise nothing."""
    new_tasks = task_numbers(new_array)
    for part in parts:
        job = part.job
        if new_tasks and job.task and new_tasks.isdisjoint(task_numbers(job.task)):
            continue
        if part.other_cluster and job.state == "UNKNOWN":
            return f"Job {job.id} may still run on {part.other_cluster}, and this would be a second copy."
        if not job.has_ended:
            return f"Job {job.id} is still {job.state.lower()}, and this is a second copy."
    return ""


class _SameName(NamedTuple):
    """The user's other jobs with the old one's name. A singleton waits for all that were submitted before it."""

    ahead: list[str]
    behind: set[str]


@dataclass(frozen=True)
class Replacement:
    """The old job with all its tasks, and those of them that the user named: all, if the set is empty."""

    parts: list[TrackedJob]
    named_tasks: set[int]

    @classmethod
    def of(cls, run: Run, job_id: str) -> "Replacement":
        """Look the job up anew, by its run, so that it is neither stale nor another with the same id."""
        parts = find_and_record(str(run.folder))
        require_known_state(parts)
        if run.task:
            # A sweep's run is one task, whatever id it was named by. Its array's other tasks stay.
            array = find_and_record(parts[0].job.parent_id) if parts[0].has_its_id else []
            return cls([*parts, *(part for part in array if part.job.task != run.task)], {int(run.task)})
        return cls(parts, task_numbers(tasks_of(job_id)))

    @property
    def old_id(self) -> str:
        return self.parts[0].job.parent_id

    def inherited_values(self, planned: str | None = None) -> Values:
        """Give the new job what the old one still waits for. Its plan may name jobs that were replaced since.

        A script has no plan, so its dependency is given as `planned`.
        """
        parts = self._parts_among(self.named_tasks)
        if not parts or parts[0].job.state in ("CANCELLED", "UNKNOWN"):
            return {}
        old = self._old_run
        if planned is None:
            if not old or not old.plan_path.exists():
                return {}
            planned = amended_values(old).get("resources", {}).get("dependency") or ""
        if not planned and parts[0].job.state != "PENDING":
            return {}
        left = "singleton" if "singleton" in planned else ""
        own = {without_throttle(part.job.id) for part in parts if part.job.state == "PENDING"}
        if own:
            for job in list_waiting(current_user()):
                if job.id in own:
                    left = str(own_terms(old, job.dependency) if old else job.dependency)
        if left == planned:
            return {}
        return {"resources": {"dependency": left}}

    def submit(self, planner: "Planner", checked: "Checked", *, force: bool) -> tuple[Run, list[Finding]]:
        """Return the new run of a plan, and what became of the other jobs."""
        resources = checked.draft.plan.resources
        if self._old_run and comes_after_itself(checked.draft.links, self._old_run):
            raise BadInput(
                f"The new job would come after job {self.old_id}, and also take its place.",
                "Leave out either --replace or that --after. Nothing was submitted.",
            )

        def start(options: Sequence[str]) -> Run:
            return planner.submit(checked, force=force, sbatch_options=options, replaces_earlier=True)

        return self.submit_with(start, resources.dependency or "", resources.array or "")

    @with_handover()
    def submit_with(
        self, start: Callable[[Sequence[str]], Run], dependency: str, array: str
    ) -> tuple[Run, list[Finding]]:
        """Replace the job by one with this dependency and array. `start` submits that, with more options for sbatch."""
        tasks = self._replaced_tasks(array)
        self._require_no_successor()
        self._require_independent(dependency)
        same_name = _SameName([], set())
        if self.parts[0].has_its_id and not tasks:
            same_name = self._same_name()
        run, old_run = start(self._options(dependency, tasks, same_name)), self._old_run
        if old_run and not tasks:
            with suppress(ClusterqError):
                write_json(old_run.folder / run_files.REPLACED_BY, {"run_dir": str(run.folder)})
        findings = hand_over(old_run, run, replaces=True) if old_run else []
        if not self.parts[0].has_its_id:
            return run, findings
        old = id_of_tasks(self.old_id, tasks)
        try:
            if run.cluster == (old_run.cluster if old_run else cluster_name()):
                findings += Dependents(self.parts, tasks, run, same_name.behind).move()
            findings += self._cancel(tasks)
        except ClusterqError as error:
            message = f"Job {run.job_id} was submitted, but job {old} was not cancelled. {error.cause}"
            fix = f"See what still waits for it with `squeue -O JobID,Dependency`, then `clusterq cancel {old}`."
            raise type(error)(message, fix) from error
        return run, findings

    @property
    def _old_run(self) -> Run | None:
        """A job of plain sbatch has none."""
        return self.parts[0].run

    def _require_independent(self, dependency: str) -> None:
        if self.parts[0].job.has_ended:
            return
        for term in parse_dependency(dependency).terms:
            if term.kind in ("afterok", "aftercorr") and term.awaited_id == self.old_id:
                raise BadInput(
                    f"The new job would wait for job {self.old_id} to succeed, and that job would be cancelled.",
                    "Leave out either --replace or that dependency. Nothing was submitted.",
                )

    def _require_no_successor(self) -> None:
        """Refuse to replace a job whose replacement still waits or runs.

        A remedy that is pasted twice would start two copies, and only the first has the jobs that wait.
        """
        if not self._old_run:
            return
        # Each replaced run names the next. The chain is followed to its end.
        folder, seen = self._old_run.folder, set()
        while folder not in seen:
            record = read_json(folder / run_files.REPLACED_BY)
            if not record:
                break
            seen.add(folder)
            folder = Path(str(record.get("run_dir")))
        if not seen or not is_run_folder(folder):
            return
        job = find_parts(str(folder))[0].job
        if not job.has_ended:
            raise BadInput(
                f"Job {job.parent_id} has already replaced job {self.old_id}, and is {job.state.lower()}.",
                f"To replace that one, run `clusterq resubmit {job.parent_id} --replace`. Nothing was submitted.",
            )

    def _same_name(self) -> _SameName:
        """Return the user's other active jobs of the same name, split by whether they wait behind the old one."""
        old, user = self.parts[0].job, current_user()
        namesakes = set()
        for active in list_jobs(user=user):
            if not active.has_ended and active.name == old.name and active.parent_id != self.old_id:
                namesakes.add(active.parent_id)
        waiting = list_waiting(user) if namesakes else []
        behind = {self.old_id}
        for job in sorted(waiting, key=lambda job: int(parent_id_of(job.id))):
            job_id = parent_id_of(job.id)
            is_next = job_id in namesakes and job.is_singleton and int(job_id) > int(self.old_id)
            if job.waits_for(behind) or (is_next and not old.has_ended):
                behind.add(job_id)
        return _SameName(sorted(namesakes - behind), namesakes & behind)

    def _options(self, dependency: str, tasks: set[int], same_name: _SameName) -> list[str]:
        """Return what sbatch needs so that the new job starts in its turn."""
        # Until the old job has gone, it holds its export folder and may still write its checkpoint.
        before = [part.job.id for part in self._parts_among(tasks) if _is_on_nodes(part)]
        terms = [term for term in dependency.split(",") if term]
        if same_name.behind and "singleton" in terms:
            # As a singleton it would wait for the jobs that are to wait for it.
            terms.remove("singleton")
            before = [self.old_id, *same_name.ahead]
        if not before or "?" in dependency:
            return []
        terms.append(":".join(["afterany", *before]))
        return [f"--dependency={','.join(terms)}"]

    def _replaced_tasks(self, new_array: str) -> set[int]:
        """Return those of an array's tasks that give way. The set is empty where the whole job does."""
        every = task_numbers(self._old_run.array if self._old_run else "")
        for part in self.parts:
            every = every | task_numbers(part.job.task)
        named, new = self.named_tasks or every, task_numbers(new_array)
        replaced = new if new and new < named else named
        return set() if replaced == every else replaced

    def _parts_among(self, tasks: set[int]) -> list[TrackedJob]:
        return [part for part in self.parts if not tasks or tasks & task_numbers(part.job.task)]

    def _cancel(self, tasks: set[int]) -> list[Finding]:
        active = [part for part in self._parts_among(tasks) if not part.job.has_ended]
        if not active:
            return []
        active_tasks = set[int]().union(*(task_numbers(part.job.task) for part in active))
        old = id_of_tasks(self.old_id, active_tasks & tasks)
        control("cancel", [old])
        record_change(self.parts[0], self.old_id)
        return [Finding("replace", "note", f"Cancelled job {old}.")]


def _is_on_nodes(part: TrackedJob) -> bool:
    return not part.job.has_ended and part.job.state != "PENDING"
