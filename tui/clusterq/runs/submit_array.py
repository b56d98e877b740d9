"""Submitting runs of a sweep as one array. Each gets a run directory of its own, beside the array's folder."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from clusterq.base.files import write_atomically
from clusterq.base.units import number_ranges
from clusterq.plan.draft import Draft
from clusterq.plan.script.array import array_script
from clusterq.runs.changes_in_slurm import record_submit
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.group import Member, tag_of
from clusterq.runs.record import Run, task_folder
from clusterq.runs.store import folder_at, run_folder
from clusterq.runs.submit import copy_payload, fill_run_folder, log_patterns, options_for, send
from clusterq.runs.tracking import cluster_name
from clusterq.slurm import sbatch
from clusterq_ptq.spec import run_files


class Task(NamedTuple):
    draft: Draft
    member: Member
    estimated_memory_bytes: int | None


def submit_array(
    tasks: Mapping[int, Task],
    throttle: int | None,
    sbatch_options: Sequence[str],
    snapshot: Snapshot,
    *,
    behind: Sequence[str] = (),
) -> list[Run]:
    """Submit the tasks under these numbers. They have the same directives, and start once `behind` have ended."""
    draft, member, _ = next(iter(tasks.values()))
    indexes = number_ranges(tasks) + (f"%{throttle}" if throttle else "")
    runs = []
    with ExitStack() as folders:
        name = draft.plan.name or "job"
        own = folders.enter_context(run_folder(draft.profile.runs_dir, name, tag_of(member.group)))
        script = str(own / run_files.SCRIPT)
        write_atomically(Path(script), array_script(draft.plan, indexes), private=True)
        copy_payload(draft, own)
        for number, task in tasks.items():
            folder = folders.enter_context(folder_at(Path(task_folder(own, str(number)))))
            run = fill_run_folder(folder, task.draft, task.estimated_memory_bytes, snapshot, task.member)
            runs.append(replace(run, task=str(number), script=script))
            runs[-1].save()
    # Slurm expands %a to the task's number, and %% to a percent sign.
    stdout, stderr = log_patterns(draft.plan, task_folder(str(own).replace("%", "%%"), "%a"))
    options = options_for(replace(runs[0], stdout=stdout, stderr=stderr), draft, sbatch_options, behind)
    made = [own, *(run.folder for run in runs)]
    job_id, cluster = send(
        script, made, [*options, script, str(own)], sbatch.isolated_environ() | draft.secrets
    )
    runs = [replace(run, cluster=cluster or run.cluster, job_id=f"{job_id}_{run.task}") for run in runs]
    for run in runs:
        run.save()
    if runs[0].cluster == cluster_name():
        record_submit(runs)
    return runs
