"""Matching Slurm's records of a sweep's arrays to its runs, of which there is one for each task."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.arrays import task_numbers
from clusterq.slurm.jobs import Job, parent_id_of
from clusterq_ptq.spec import run_files

NEVER_STARTED = "never started"


class SweepArrays:
    """Slurm has one record for all the tasks that wait, and often none for those that were cancelled meanwhile."""

    def __init__(self, runs: Iterable[Run]) -> None:
        # One run of each array, by the array's id. It tells whether a record is of that array.
        self._samples = defaultdict[str | None, dict[str, Run]](dict)
        for run in runs:
            if run.task:
                self._samples[run.job_id and parent_id_of(run.job_id)][run.script] = run
        self._rest: dict[str, Job] = {}

    def script_of(self, job: Job) -> str | None:
        """Return the script of the sweep's array that this job is of, if it is of one."""
        for array_id in (job.parent_id, None):
            for run in self._samples.get(array_id, {}).values():
                if run.is_submit_of(job):
                    return run.script
        return None

    def one_by_one(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Yield the jobs, with a record for each task of these arrays."""
        for job in jobs:
            script = self.script_of(job) if self._samples and not job.task.isdecimal() else None
            if not script:
                yield job
            elif job.task:
                for number in sorted(task_numbers(job.task)):
                    yield job._replace(id=f"{job.parent_id}_{number}")
            else:
                # The tasks that were cancelled together stand under the array's own id.
                self._rest.setdefault(script, job)

    def with_known_end(self, on_file: TrackedJob) -> TrackedJob:
        """Return a run of which Slurm has no record, as cancelled if it never started."""
        run, job = on_file.run, on_file.job
        if not (run and run.task and run.job_id) or job.state != "UNKNOWN":
            return on_file
        if rest := self._rest.get(run.script):
            return on_file._replace(job=job._replace(state=rest.state, ended=rest.ended))
        if not any(map(os.path.lexists, (run.folder / run_files.SLURM_RECORD, on_file.log_path()))):
            return on_file._replace(job=job._replace(state="CANCELLED", reason=NEVER_STARTED))
        return on_file
