"""One run directory. docs/run-directory.md states the format."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from clusterq.base.errors import ClusterqError
from clusterq.base.files import damaged, read_json, write_json
from clusterq.base.stored import has_type
from clusterq.slurm.jobs import REQUEUE_WINDOW_SECONDS, Job, parent_id_of
from clusterq_ptq.spec import run_files

if TYPE_CHECKING:
    from clusterq.runs.report import StoredReport

# The login node's clock and the controller's.
_CLOCK_SKEW = 600
# The components of a heterogeneous job may be stamped a moment apart.
_SAME_SUBMIT_SECONDS = 1
_NOT_STORED = ("folder", "id_is_unsaved")


def is_run_folder(folder: Path) -> bool:
    return os.path.lexists(folder / run_files.RUN)


def task_folder(array_folder: Path | str, task: str) -> str:
    """Return the run directory of a task of a sweep's array. It lies beside the array's own folder."""
    return f"{array_folder}.{task}"


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    created: float
    cluster: str
    user: str
    workload: str  # a plan's workload, such as quantize, or script
    script: str  # The path that sbatch was given.
    workdir: str
    stdout: str  # A pattern, as for sbatch.
    stderr: str = ""
    partition: str = ""
    nodes: int = 0
    gpus: int = 0
    array: str = ""  # As for sbatch.
    # None until sbatch has answered. If it never did, the job may exist all the same.
    job_id: str | None = None
    # The plan's keys that clusterq filled in.
    defaulted: list[str] = field(default_factory=list)
    estimated_memory_bytes: int | None = None
    # Of a script submitted unchanged: when Slurm took it, by the controller's clock.
    submitted: int | None = None
    # Of such a script that appends to its logs: their sizes before it was submitted, by path.
    log_sizes: dict[str, int] = field(default_factory=dict)
    # Of a sweep's run: the sweep's id, the run's place in it from 0, and its parameters as they were typed.
    group: str = ""
    position: int = 0
    params: dict[str, str] = field(default_factory=dict)
    # Its number, if it is a task of one of the sweep's arrays. `job_id` is then as in 12_3, and `script` the array's.
    task: str = ""
    # Whether `job_id` was found in Slurm's queue, and the file does not have it yet.
    id_is_unsaved: bool = field(default=False, compare=False)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / run_files.RUN
        stored = read_json(path)
        if stored is None:
            raise ClusterqError(
                f"{folder} is no run directory: it has no {run_files.RUN}.", "Check the path."
            )
        known = {item.name: item.type for item in fields(cls) if item.name not in _NOT_STORED}
        values = {key: stored[key] for key in known if key in stored}
        wrong = [key for key, value in values.items() if not has_type(value, known[key])]
        try:
            if not wrong:
                return cls(folder=folder, **values)._where_it_is_now()
        except TypeError:
            wrong = [key for key in known if key not in values]
        raise damaged(path, f"{wrong[0]} is missing or wrong")

    def _where_it_is_now(self) -> Self:
        """Return the run with its log paths under its present folder.

        A run directory that was moved or copied took its logs with it.
        """
        submitted_from = Path(self.script).parent
        made_in = f"{task_folder(submitted_from, self.task) if self.task else submitted_from}/"
        made_in = made_in.replace("%", "%%")
        now_in = f"{self.folder}/".replace("%", "%%")
        if self.workload == "script" or made_in == now_in:
            return self
        return replace(
            self, stdout=self.stdout.replace(made_in, now_in), stderr=self.stderr.replace(made_in, now_in)
        )

    def save(self) -> None:
        stored = {key: value for key, value in vars(self).items() if key not in _NOT_STORED}
        write_json(self.folder / run_files.RUN, stored)

    @property
    def plan_path(self) -> Path:
        return self.folder / run_files.PLAN

    @property
    def parent_id(self) -> str:
        """Return the id that sbatch gave, which the runs of a sweep's array share. It is empty until then."""
        return parent_id_of(self.job_id or "")

    @property
    def submission(self) -> str:
        """Return what the runs that one call of sbatch made have in common, and no other has."""
        return self.script if self.task else str(self.folder)

    def has_exited(self) -> bool:
        """Tell whether the script has written its exit record, which costs the controller nothing."""
        return (self.folder / run_files.EXIT).exists()

    def report(self) -> "StoredReport | None":
        # Its schema takes long to import, and a listing needs none.
        from clusterq.runs.report import StoredReport

        return StoredReport.read(self.folder)

    def is_job(self, job: Job) -> bool:
        """Tell whether this run made that job. The id alone does not tell: Slurm reuses ids."""
        return (not self.task or self.task == job.task) and self.is_submit_of(job)

    def is_submit_of(self, job: Job) -> bool:
        """Tell whether the job came of the same call of sbatch, as the other tasks of a sweep's array do."""
        has_other_id = self.job_id is not None and parent_id_of(self.job_id) != job.parent_id
        if has_other_id or not self._has_script_of(job):
            return False
        if job.submitted is None:
            return True
        if job.submitted < self.created - _CLOCK_SKEW:
            return False
        # A plan's script lies in its own run directory, but a user's is submitted again and again.
        return self.workload != "script" or self._is_submit_time(job.submitted, job.restarts)

    def _has_script_of(self, job: Job) -> bool:
        if job.command:
            return job.command == self.script or job.command.startswith(f"{self.script} ")
        if job.submit_line:
            return f" {self.script} " in f"{job.submit_line} "
        return self.job_id is not None and job.name == self.name

    def _is_submit_time(self, submitted: int, restarts: int) -> bool:
        """Return whether a job with this submit time can be the run's.

        A job keeps its submit time until it is requeued, so only a requeue explains a later one.
        """
        if self.submitted and submitted <= self.submitted + _SAME_SUBMIT_SECONDS:
            return submitted >= self.submitted - _SAME_SUBMIT_SECONDS
        with suppress(ClusterqError, TypeError):
            outcome = read_json(self.folder / run_files.OUTCOME) or {}
            if outcome.get("ended") and submitted > outcome["ended"]:
                requeues: int = restarts - outcome.get("restarts", 0)
                was_in_time: bool = submitted - outcome["ended"] <= REQUEUE_WINDOW_SECONDS
                return requeues > 1 or (requeues == 1 and was_in_time)
        if restarts and self.job_id:
            return True
        return not self.submitted and submitted <= self.created + _CLOCK_SKEW
