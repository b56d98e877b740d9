"""Making the jobs that wait for a replaced job, by a --dependency of their own, wait for the new one."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding
from clusterq.runs.group import attempts_of
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.services.chains.handover import follower_ids
from clusterq.slurm.arrays import id_of_tasks, task_numbers, tasks_of
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.dependencies import Dependency, Term, WaitingJob, list_waiting, set_dependency
from clusterq.slurm.jobs import control, current_user, list_jobs, parent_id_of


class _CannotMove(ClusterqError):
    """No dependency would mean for the new job what this one meant for the old."""


@dataclass(frozen=True)
class Dependents:
    # The old job with all its tasks, and those of them that give way: all, if the set is empty.
    old: list[TrackedJob]
    tasks: set[int]
    new: Run
    # The jobs of the same name that wait behind the old one.
    namesakes_behind: set[str]

    def move(self) -> list[Finding]:
        """Work out each one's new dependency, and then tell Slurm, once for each job or array."""
        # squeue may list an array's tasks one by one.
        tasks_by_move = defaultdict[tuple[str, str, str], set[int]](set)
        findings = []
        for job, own_tasks in self._concerned():
            try:
                moved = self._new_dependency(job)
            except _CannotMove as error:
                findings.append(self._left_behind(job.id, job.user, error))
                continue
            if moved != job.dependency:
                tasks_by_move[job.id.partition("_")[0], job.user, str(moved)] |= own_tasks
        for (parent_id, user, dependency), own_tasks in tasks_by_move.items():
            job_id = id_of_tasks(parent_id, own_tasks)
            try:
                set_dependency(job_id, dependency)
            except SlurmRefused as error:
                findings.append(self._left_behind(job_id, user, error))
            else:
                message = f"Job {job_id} waits for job {self.new.job_id} instead."
                findings.append(Finding("replace", "note", message))
        return findings

    @property
    def _old_id(self) -> str:
        return self.old[0].job.parent_id

    @cached_property
    def _old_ids(self) -> set[str]:
        return {self._old_id, *(part.job.raw_id for part in self.old)}

    def _concerned(self) -> Iterator[tuple[WaitingJob, set[int]]]:
        """Yield each job that has to move, with those of its tasks that do."""
        left_alone = {self._old_id, self.new.job_id}
        if old_run := self.old[0].run:
            left_alone |= follower_ids(old_run)
        if self.new.group:
            # A sweep's jobs wait for one another only to keep its limit, and the new one may wait for them.
            left_alone |= {run.parent_id for run in attempts_of(self.new.group)}
        for job in list_waiting():
            parent_id = parent_id_of(job.id)
            is_behind = job.is_singleton and parent_id in self.namesakes_behind
            if parent_id in left_alone or not (is_behind or job.waits_for(self._old_ids)):
                continue
            own_tasks = task_numbers(tasks_of(job.id))
            if self.tasks and any(term.kind == "aftercorr" for term in job.dependency.terms):
                own_tasks &= self.tasks
                if not own_tasks:
                    continue
            yield job, own_tasks

    def _new_dependency(self, job: WaitingJob) -> Dependency:
        before = job.dependency
        terms: list[Term] = []
        for term in before.terms:
            in_its_place = self._in_place_of(term)
            if len(in_its_place) > 1 and before.is_any:
                raise _CannotMove("It would have to wait for two arrays, beside an alternative.")
            terms += in_its_place
        for term in terms:
            # Slurm would take a job that it has forgotten for one that succeeded.
            if term.has_failed and terms != before.terms and not list_jobs(job_id=term.job_id):
                raise _CannotMove(f"It also needs job {term.job_id}, which failed.")
        if not job.waits_for(self._old_ids) and not before.is_any:
            # A singleton waits only for the namesakes that were submitted before it.
            terms.append(Term("afterany", self.new.job_id or ""))
        return before._replace(terms=terms)

    def _in_place_of(self, term: Term) -> list[Term]:
        if term.job_id not in self._old_ids:
            return [term]
        task_by_raw_id = {part.job.raw_id: part.job.task for part in self.old}
        task = term.task if term.job_id == self._old_id else task_by_raw_id[term.job_id]
        whole_new = Term(term.kind, self.new.job_id or "", "", term.delay)
        if task.isdecimal():
            if self.tasks and int(task) not in self.tasks:
                return [term]
            if int(task) in task_numbers(self.new.array):
                return [whole_new._replace(task=task)]
            return [whole_new]
        # From here on, it waits for a whole job, of which some tasks may stay.
        if not self.tasks or term.kind == "aftercorr":
            return [whole_new]
        if term.kind == "afterok":
            return [*self._success_of_others(), whole_new]
        if term.kind == "afternotok":
            raise _CannotMove("It would have to wait for a failure in either of two arrays.")
        return [term, whole_new]

    def _success_of_others(self) -> list[Term]:
        """Return the terms that wait for the success of the tasks that are not replaced.

        The old array as a whole can no longer succeed, so its other tasks are named one by one.
        """
        terms = []
        for part in self.old:
            others = sorted(task_numbers(part.job.task) - self.tasks)
            if part.job.state == "COMPLETED" or not others:
                continue
            if part.source != "squeue":
                raise _CannotMove(f"It also needs job {self._old_id}_{others[0]}, which did not complete.")
            terms += [Term("afterok", self._old_id, str(number)) for number in others]
        return terms

    def _left_behind(self, job_id: str, user: str, error: ClusterqError) -> Finding:
        """Hold a job that could not be moved, or the old job's end might start it."""
        message = f"Job {job_id} of {user} could not be made to wait for job {self.new.job_id}. {error.cause}"
        fix = f"Change it with `scontrol update JobId={job_id} Dependency=...`."
        if user == current_user():
            with suppress(SlurmRefused):
                control("hold", [job_id])
                fix += f" It is held until `scontrol release {job_id}`."
        return Finding("replace", "warning", message, fix)
