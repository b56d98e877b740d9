"""A run's plan in the form, which remembers the job that it came from."""

from contextlib import suppress
from typing import NamedTuple

from clusterq.app.launch.starts import FormStart, start_from_run
from clusterq.base.errors import ClusterqError
from clusterq.plan.merge import stack
from clusterq.plan.storage import Values
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.lookup import find_parts
from clusterq.runs.record import Run, is_run_folder
from clusterq.services.job_replace import Replacement, second_copy


class Rerun(NamedTuple):
    run: Run
    job_id: str  # The whole job, or some of its tasks.
    # A remedy takes the old job's place. Otherwise the user is asked, if the old job is still in the queue.
    replaces: bool = False
    same_code: bool = False

    def replacement(self) -> Replacement:
        return Replacement.of(self.run, self.job_id)

    def second_copy(self, new_array: str) -> str:
        """Ask Slurm whether the old job is still in the queue, and return a sentence if so."""
        if not is_run_folder(self.run.folder):
            return ""
        return second_copy(find_parts(str(self.run.folder)), new_array)


def start_rerun(rerun: Rerun, changes: Values) -> FormStart:
    inherited: Values = {}
    # A plan can be edited while Slurm is down.
    with suppress(ClusterqError):
        old = rerun.replacement()
        if rerun.replaces or not old.parts[0].job.has_ended:
            inherited = old.inherited_values()
    start = start_from_run(rerun.run, stack(inherited, changes))
    if rerun.same_code:
        start.planner.snapshot = Snapshot.of_run(rerun.run.folder, rerun.job_id)
    return start
