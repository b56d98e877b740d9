"""Putting a new job in an old one's place.

The order is what keeps work from being lost. The new job is submitted first, since that may be refused.
Then the jobs that wait for the old one are moved, since its end would start or doom them. The cancel is last.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.files import read_json, write_json
from clusterq.base.findings import Finding
from clusterq.base.units import number_ranges
from clusterq.plan.storage import Values
from clusterq.runs.amended_plan import amended_values
from clusterq.runs.chain_links import own_terms
from clusterq.runs.group import attempts_of
from clusterq.runs.lookup import find_parts, require_known_state
from clusterq.runs.record import Run, is_run_folder
from clusterq.runs.tracking import TrackedJob, cluster_name
from clusterq.services.chains.handover import follower_ids, hand_over
from clusterq.services.chains.linking import comes_after_itself
from clusterq.services.job_control import record_change
from clusterq.services.jobs import find_and_record
from clusterq.slurm.arrays import task_numbers, without_throttle
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.dependencies import Dependency, Term, WaitingJob, list_waiting, set_dependency
from clusterq.slurm.jobs import control, current_user, list_jobs, parent_id_of
from clusterq_ptq.spec import run_files

if TYPE_CHECKING:
    from clusterq.services.planning import Checked, Planner


class _CannotMove(ClusterqError):
    """No dependency would mean for the new job what this one meant for the old."""


def waiting_for(tracked: TrackedJob) -> list[str]:
    """Return the ids of the user's jobs that wait for this one."""
    if not tracked.has_its_id:
        return []
    ids = {tracked.job.parent_id, tracked.job.raw_id}
    return [job.id for job in list_waiting(current_user()) if _waits_for(job, ids)]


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


def _waits_for(job: WaitingJob, job_ids: set[str]) -> bool:
    return any(term.job_id in job_ids for term in job.dependency.terms)


def _is_singleton(job: WaitingJob) -> bool:
    return any(term.kind == "singleton" for term in job.dependency.terms)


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
        return cls(parts, task_numbers(job_id.partition("_")[2]))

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

    def submit_with(
        self, start: Callable[[Sequence[str]], Run], dependency: str, array: str
    ) -> tuple[Run, list[Finding]]:
        """Replace the job by one with this dependency and array. `start` submits that, with more options for sbatch."""
        tasks = self._replaced_tasks(array)
        self._require_no_successor()
        needs_old = re.search(rf"after(ok|corr)(:[\d_+]+)*:{self.old_id}(?![\d_])", dependency)
        if needs_old and not self.parts[0].job.has_ended:
            raise BadInput(
                f"The new job would wait for job {self.old_id} to succeed, and that job would be cancelled.",
                "Leave out either --replace or that dependency. Nothing was submitted.",
            )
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
        old = f"{self.old_id}_[{number_ranges(tasks)}]" if tasks else self.old_id
        try:
            if run.cluster == (old_run.cluster if old_run else cluster_name()):
                findings += self._move_dependents(run, tasks, same_name)
            findings += self._cancel(old, tasks)
        except ClusterqError as error:
            message = f"Job {run.job_id} was submitted, but job {old} was not cancelled. {error.cause}"
            fix = f"See what still waits for it with `squeue -O JobID,Dependency`, then `clusterq cancel {old}`."
            raise type(error)(message, fix) from error
        return run, findings

    @property
    def _old_run(self) -> Run | None:
        """A job of plain sbatch has none."""
        return self.parts[0].run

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
            is_next = job_id in namesakes and _is_singleton(job) and int(job_id) > int(self.old_id)
            if _waits_for(job, behind) or (is_next and not old.has_ended):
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

    def _cancel(self, old: str, tasks: set[int]) -> list[Finding]:
        active = [part for part in self._parts_among(tasks) if not part.job.has_ended]
        if not active:
            return []
        if tasks:
            left = set().union(*(task_numbers(part.job.task) for part in active)) & tasks
            old = f"{self.old_id}_[{number_ranges(left)}]"
        control("cancel", [old])
        record_change(self.parts[0], self.old_id)
        return [Finding("replace", "note", f"Cancelled job {old}.")]

    def _move_dependents(self, new: Run, tasks: set[int], same_name: _SameName) -> list[Finding]:
        """Make the jobs that wait for the old job wait for the new one.

        First each one's new dependency is worked out, and then Slurm is told, once for each job or array.
        """
        old_ids = {self.old_id, *(part.job.raw_id for part in self.parts)}
        # An array's tasks are listed one by one, and are moved together.
        moves = defaultdict[tuple[str, str, str], set[int]](set)
        findings = []
        handed_over = follower_ids(self._old_run) if self._old_run else set()
        if new.group:
            # A sweep's jobs wait for one another only to keep its limit, and the new one may wait for them.
            handed_over |= {parent_id_of(run.job_id or "") for run in attempts_of(new.group)}
        for job in list_waiting():
            names_it = _waits_for(job, old_ids)
            is_behind = parent_id_of(job.id) in same_name.behind and _is_singleton(job)
            if parent_id_of(job.id) in (new.job_id, self.old_id, *handed_over) or not (names_it or is_behind):
                continue
            own_tasks = task_numbers(job.id.partition("_")[2])
            if tasks and any(term.kind == "aftercorr" for term in job.dependency.terms):
                own_tasks &= tasks
                if not own_tasks:
                    continue
            try:
                moved = self._moved(job.dependency, new, tasks)
            except _CannotMove as error:
                findings.append(_left_behind(job.id, job.user, error, new))
                continue
            if not names_it and not moved.is_any:
                moved = Dependency([*moved.terms, Term("afterany", new.job_id or "")])
            if moved != job.dependency:
                moves[job.id.partition("_")[0], job.user, str(moved)] |= own_tasks
        for (parent_id, user, dependency), own_tasks in moves.items():
            job_id = f"{parent_id}_[{number_ranges(own_tasks)}]" if own_tasks else parent_id
            try:
                set_dependency(job_id, dependency)
                findings.append(
                    Finding("replace", "note", f"Job {job_id} waits for job {new.job_id} instead.")
                )
            except SlurmRefused as error:
                findings.append(_left_behind(job_id, user, error, new))
        return findings

    def _moved(self, dependency: Dependency, new: Run, tasks: set[int]) -> Dependency:
        terms: list[Term] = []
        for term in dependency.terms:
            in_its_place = self._in_place_of(term, new, tasks)
            if in_its_place[1:] and dependency.is_any:
                raise _CannotMove("It would have to wait for two arrays, beside an alternative.")
            terms += in_its_place
        for term in terms:
            # Slurm would take a job that it has forgotten for one that succeeded.
            if term.has_failed and terms != dependency.terms and not list_jobs(job_id=term.job_id):
                raise _CannotMove(f"It also needs job {term.job_id}, which failed.")
        return dependency._replace(terms=terms)

    def _in_place_of(self, term: Term, new: Run, tasks: set[int]) -> list[Term]:
        task_by_raw_id = {part.job.raw_id: part.job.task for part in self.parts}
        if term.job_id != self.old_id and term.job_id not in task_by_raw_id:
            return [term]
        task = term.task if term.job_id == self.old_id else task_by_raw_id[term.job_id]
        whole_new = Term(term.kind, new.job_id or "", "", term.delay)
        if task.isdecimal():
            if tasks and int(task) not in tasks:
                return [term]
            if int(task) in task_numbers(new.array):
                return [whole_new._replace(task=task)]
            return [whole_new]
        # From here on, it waits for a whole job, of which some tasks may stay.
        if not tasks or term.kind == "aftercorr":
            return [whole_new]
        if term.kind == "afterok":
            return [*self._success_of_others(tasks), whole_new]
        if term.kind == "afternotok":
            raise _CannotMove("It would have to wait for a failure in either of two arrays.")
        return [term, whole_new]

    def _success_of_others(self, replaced: set[int]) -> list[Term]:
        """Return the terms that wait for the success of the tasks that are not replaced.

        The old array as a whole can no longer succeed, so its other tasks are named one by one.
        """
        terms = []
        for part in self.parts:
            others = sorted(task_numbers(part.job.task) - replaced)
            if part.job.state == "COMPLETED" or not others:
                continue
            if part.source != "squeue":
                raise _CannotMove(f"It also needs job {self.old_id}_{others[0]}, which did not complete.")
            terms += [Term("afterok", self.old_id, str(number)) for number in others]
        return terms


def _is_on_nodes(part: TrackedJob) -> bool:
    return not part.job.has_ended and part.job.state != "PENDING"


def _left_behind(job_id: str, user: str, error: ClusterqError, new: Run) -> Finding:
    """Hold a job that could not be moved, or the old job's end might start it."""
    message = f"Job {job_id} of {user} could not be made to wait for job {new.job_id}. {error.cause}"
    fix = f"Change it with `scontrol update JobId={job_id} Dependency=...`."
    if user == current_user():
        with suppress(SlurmRefused):
            control("hold", [job_id])
            fix += f" It is held until `scontrol release {job_id}`."
    return Finding("replace", "warning", message, fix)
