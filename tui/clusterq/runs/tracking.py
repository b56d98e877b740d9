"""A job together with its run directory, and the cluster that it is on."""

import os
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from clusterq.runs.outcome import jobs_from_files
from clusterq.runs.record import Run
from clusterq.slurm import commands, scontrol
from clusterq.slurm.jobs import Job
from clusterq.slurm.log_pattern import find_log, is_named_by_id

HISTORY_DAYS = 7

JobSource = Literal["squeue", "sacct", "run"]
Stream = Literal["stdout", "stderr"]


class TrackedJob(NamedTuple):
    job: Job
    run: Run | None
    source: JobSource
    # Slurm has given its id to another job since.
    id_is_taken: bool = False
    # Where it was submitted, if that is not the cluster which answers here.
    other_cluster: str = ""
    # Slurm's own record, where `job` holds only those of its tasks that the user named.
    narrowed_from: Job | None = None

    @property
    def has_its_id(self) -> bool:
        """Tell whether its id, given to a command here, cannot mean another job."""
        return not (self.id_is_taken or self.other_cluster)

    @property
    def reference(self) -> str:
        """Return what to call it in a command that the user is to paste."""
        return self.job.id if self.has_its_id or not self.run else str(self.run.folder)

    @property
    def whole_id(self) -> str:
        """Return the id of all that its run submitted: a whole array, unless it is one run of a sweep's."""
        return self.job.id if self.run and self.run.task else self.job.parent_id

    def log_path(self, stream: Stream = "stdout") -> Path:
        return find_log(self._log_pattern(stream), self.job)

    def _log_pattern(self, stream: Stream) -> str:
        """Return the pattern of a stream's log file.

        Without a file of its own, stderr goes where stdout does.
        """
        origin: Run | Job = self.job
        # Of a user's own script, the controller knows best where the log goes.
        if self.run and (self.run.workload != "script" or self.source != "squeue"):
            origin = self.run
        if stream == "stderr" and origin.stderr:
            return origin.stderr
        return origin.stdout

    def may_share(self, log: Path) -> bool:
        """Tell whether other jobs can have written to it: its path does not tell this one from them."""
        if self.run and log.is_relative_to(self.run.folder):
            return False
        pattern = self._log_pattern("stdout" if log == self.log_path() else "stderr")
        return self.id_is_taken or not is_named_by_id(pattern, self.job)

    def has_written(self, log: Path) -> bool:
        """Tell whether the log exists, and is not one that an earlier job left under the same name."""
        try:
            changed = log.stat().st_mtime
        except OSError:
            # Reading it will name the cause.
            return os.path.lexists(log)
        has_run = self.job.has_ended and self.job.state != "CANCELLED"
        submitted = self.run.created if self.run else self.job.submitted or 0
        return has_run or changed >= submitted or not self.may_share(log)


def cluster_name() -> str:
    return _cluster_name(commands.destination())


@cache
def _cluster_name(_destination: object) -> str:
    return scontrol.read_config().get("ClusterName", "")


def go_to_cluster_of(run: Run) -> bool:
    """Tell whether sbatch sent it to another cluster. If so, this process talks to that one from now on."""
    if run.cluster == cluster_name():
        return False
    commands.choose_cluster(run.cluster)
    return True


def from_files(run: Run, *, id_is_taken: bool = False) -> list[TrackedJob]:
    return [TrackedJob(job, run, "run", id_is_taken) for job in jobs_from_files(run, id_is_taken=id_is_taken)]


def just_submitted(run: Run) -> TrackedJob:
    job = jobs_from_files(run)[0]
    return TrackedJob(job._replace(id=run.job_id or "", state="PENDING"), run, "run")
