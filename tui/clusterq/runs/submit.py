"""Making a run directory and handing its script to sbatch."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from clusterq.base.errors import ClusterqError, Interrupted, SlurmUnreachable
from clusterq.base.files import write_atomically
from clusterq.plan.draft import Draft
from clusterq.plan.launchers.base import HELPER_PACKAGE
from clusterq.plan.paths import absolute_log
from clusterq.plan.payload import AGENT_PACKAGE, PACKAGE
from clusterq.plan.script.packages import needs_payload
from clusterq.plan.storage import to_toml
from clusterq.runs.all_or_none import current_submits
from clusterq.runs.chain_links import join_chain
from clusterq.runs.changes_in_slurm import record_submit
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.payload_copy import copy_package
from clusterq.runs.record import Run
from clusterq.runs.store import discard, run_folder
from clusterq.runs.tracking import cluster_name
from clusterq.slurm import sbatch
from clusterq.slurm.commands import SlurmAbsent, SlurmRefused
from clusterq.slurm.jobs import current_user
from clusterq.slurm.log_pattern import log_folder
from clusterq_ptq.spec import run_files


def submit_draft(
    draft: Draft,
    estimated_memory_bytes: int | None = None,
    sbatch_options: Sequence[str] = (),
    snapshot: Snapshot | None = None,
) -> Run:
    """Submit a plan. `sbatch_options` concern this submit alone, and are not stored in the plan."""
    plan, resources, cluster = draft.plan, draft.plan.resources, cluster_name()
    with run_folder(draft.profile.runs_dir, plan.name or "job") as folder:
        write_atomically(folder / run_files.PLAN, to_toml(plan.model_dump(exclude_none=True)), private=True)
        write_atomically(folder / run_files.SCRIPT, draft.script, private=True)
        if needs_payload(plan, draft.program):
            copy_package(PACKAGE, folder)
        if plan.launch.agent:
            copy_package(AGENT_PACKAGE, folder)
        if plan.launcher.has_helper:
            copy_package(HELPER_PACKAGE, folder)
        (snapshot or Snapshot()).give_to(folder, draft)
        # Slurm expands %a to the task's number, and %% to a percent sign.
        log_dir = str(folder).replace("%", "%%")
        task = "%a" if resources.array else ""
        workdir = plan.launch.workdir or str(Path.cwd())
        stdout = resources.output or f"{log_dir}/{run_files.stdout_log(task)}"
        stderr = resources.error or ""
        if plan.launch.separate_stderr and not stderr:
            stderr = f"{log_dir}/{run_files.stderr_log(task)}"
        run = Run(
            folder=folder,
            name=plan.name or "job",
            created=time.time(),
            cluster=cluster,
            user=current_user(),
            workload=plan.workload,
            script=str(folder / run_files.SCRIPT),
            workdir=workdir,
            stdout=absolute_log(stdout, workdir),
            stderr=absolute_log(stderr, workdir) if stderr else "",
            partition=resources.partition or "",
            nodes=resources.nodes,
            gpus=resources.nodes * (resources.gpus_per_node or 0),
            array=resources.array or "",
            defaulted=draft.defaulted,
            estimated_memory_bytes=estimated_memory_bytes,
        )
        make_log_folders(run)
        join_chain(folder, draft.links)
        run.save()
    options = [f"--chdir={run.workdir}", f"--output={run.stdout}"]
    if run.stderr:
        options.append(f"--error={run.stderr}")
    options += draft.links.with_waits([*sbatch_options], plan.resources.own_dependency)
    return submit_run(run, [*options, run.script, str(folder)], sbatch.isolated_environ() | draft.secrets)


def send(
    script: str, folders: Sequence[Path], arguments: Sequence[str], environ: Mapping[str, str]
) -> sbatch.Accepted:
    """Submit once and never retry: a request that timed out may have been accepted.

    The `folders` were made for this job, and go again if it is refused.
    """
    if submits := current_submits():
        submits.folders += folders
        submits.job_ids[script] = None
        if _asks_for_hold(script, arguments):
            submits.stay_held.add(script)
        accepted = sbatch.submit(["--hold", *arguments], environ)
        submits.job_ids[script] = accepted.job_id
        return accepted
    try:
        return sbatch.submit(arguments, environ)
    except (SlurmRefused, SlurmAbsent):
        for folder in folders:
            discard(folder)
        raise
    except (SlurmUnreachable, KeyboardInterrupt) as error:
        doubt = "The job may have been accepted all the same."
        fix = f"Before you submit again, see whether `clusterq jobs` lists it. Its run directory is {folders[0]}."
        if isinstance(error, SlurmUnreachable):
            raise SlurmUnreachable(f"{error.cause} {doubt}", fix) from error
        raise Interrupted(f"sbatch was interrupted. {doubt}", fix) from None


def _asks_for_hold(script: str, arguments: Sequence[str]) -> bool:
    options = arguments[: arguments.index(script)]
    directive = re.search(rb"(?m)^#SBATCH\s+(--hold|-H)\b", Path(script).read_bytes())
    return bool(directive) or "--hold" in options or "-H" in options


def submit_run(run: Run, arguments: Sequence[str], environ: Mapping[str, str]) -> Run:
    job_id, cluster = send(run.script, [run.folder], arguments, environ)
    run = replace(run, cluster=cluster or run.cluster, job_id=job_id)
    try:
        run.save()
    except ClusterqError as error:
        raise ClusterqError(f"Job {job_id} was submitted. {error.cause}", error.fix) from error
    if run.cluster == cluster_name():
        record_submit([run])
    return run


def make_log_folders(run: Run) -> None:
    """Create the folders of the run's logs.

    Before 23.02, Slurm fails a job whose log folder is missing, and leaves no word of why.
    """
    for pattern in (run.stdout, run.stderr):
        folder = log_folder(pattern, run.workdir, run.name, run.user) if pattern else None
        # A `$` or `~` is a mistake that sbatch does not expand, and no folder that anyone wants.
        if folder and Path(run.workdir).is_dir() and not set("$~") & set(str(Path(pattern).parent)):
            folder.mkdir(parents=True, exist_ok=True)
