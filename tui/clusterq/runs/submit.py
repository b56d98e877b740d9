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
from clusterq.plan.model import Plan
from clusterq.plan.paths import absolute_log
from clusterq.plan.payload import AGENT_PACKAGE, PACKAGE
from clusterq.plan.script.packages import needs_payload
from clusterq.plan.storage import to_toml
from clusterq.runs.all_or_none import commit_to_handover, current_submits
from clusterq.runs.chain_links import join_chain
from clusterq.runs.changes_in_slurm import record_submit
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.group import Member, tag_of
from clusterq.runs.payload_copy import copy_package
from clusterq.runs.record import Run
from clusterq.runs.store import discard, require_room, run_folder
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
    *,
    member: Member | None = None,
    behind: Sequence[str] = (),
) -> Run:
    """Submit a plan, to start once the jobs of `behind` have ended.

    Those and `sbatch_options` concern this submit alone, and are not stored in the plan.
    """
    tag = tag_of(member.group) if member else ""
    with run_folder(draft.profile.runs_dir, draft.plan.name or "job", tag) as folder:
        copy_payload(draft, folder)
        run = fill_run_folder(folder, draft, estimated_memory_bytes, snapshot or Snapshot(), member)
        run.save()
        # A sweep or a chain is taken back if the disk fills.
        if not current_submits():
            require_room(folder)
    options = options_for(run, draft, sbatch_options, behind)
    return submit_run(run, [*options, run.script, str(folder)], sbatch.isolated_environ() | draft.secrets)


def copy_payload(draft: Draft, folder: Path) -> None:
    if needs_payload(draft.plan, draft.program):
        copy_package(PACKAGE, folder)
    if draft.plan.launch.agent:
        copy_package(AGENT_PACKAGE, folder)
    if draft.plan.launcher.has_helper:
        copy_package(HELPER_PACKAGE, folder)


def fill_run_folder(
    folder: Path, draft: Draft, estimated_memory_bytes: int | None, snapshot: Snapshot, member: Member | None
) -> Run:
    """Write the plan, the script and the code. Return the run, which is still to be saved."""
    plan, resources = draft.plan, draft.plan.resources
    write_atomically(folder / run_files.PLAN, to_toml(plan.model_dump(exclude_none=True)), private=True)
    write_atomically(folder / run_files.SCRIPT, draft.script, private=True)
    snapshot.give_to(folder, draft)
    # Slurm expands %% to a percent sign.
    stdout, stderr = log_patterns(plan, str(folder).replace("%", "%%"))
    run = Run(
        folder=folder,
        name=plan.name or "job",
        created=time.time(),
        cluster=cluster_name(),
        user=current_user(),
        workload=plan.workload,
        script=str(folder / run_files.SCRIPT),
        workdir=_workdir(plan),
        stdout=stdout,
        stderr=stderr,
        partition=resources.partition or "",
        nodes=resources.nodes,
        gpus=resources.total_gpus,
        array=resources.array or "",
        defaulted=draft.defaulted,
        estimated_memory_bytes=estimated_memory_bytes,
        **(member._asdict() if member else {}),
    )
    make_log_folders(run)
    join_chain(folder, draft.links)
    return run


def _workdir(plan: Plan) -> str:
    return plan.launch.workdir or str(Path.cwd())


def log_patterns(plan: Plan, log_dir: str) -> tuple[str, str]:
    """Return sbatch's patterns for stdout and, if it has a file, stderr. `log_dir` is one for the run directory."""
    resources, workdir = plan.resources, _workdir(plan)
    # Slurm expands %a to the task's number.
    task = "%a" if resources.array else ""
    stdout = resources.output or f"{log_dir}/{run_files.stdout_log(task)}"
    stderr = resources.error or ""
    if plan.launch.separate_stderr and not stderr:
        stderr = f"{log_dir}/{run_files.stderr_log(task)}"
    return absolute_log(stdout, workdir), absolute_log(stderr, workdir) if stderr else ""


def options_for(run: Run, draft: Draft, sbatch_options: Sequence[str], behind: Sequence[str]) -> list[str]:
    """Return what stands on sbatch's command line, over the script's directives."""
    options = [f"--chdir={run.workdir}", f"--output={run.stdout}"]
    if run.stderr:
        options.append(f"--error={run.stderr}")
    options += draft.links.with_waits([*sbatch_options], draft.plan.resources.own_dependency)
    if behind:
        given = [option.partition("=")[2] for option in options if option.startswith("--dependency=")]
        own = given[-1] if given else draft.plan.resources.dependency or ""
        # Slurm cannot mix alternatives with other terms. The jobs ahead have waited for those already.
        terms = [] if "?" in own or not own else [own]
        options.append(f"--dependency={','.join([*terms, ':'.join(['afterany', *behind])])}")
    return options


def send(
    script: str, folders: Sequence[Path], arguments: Sequence[str], environ: Mapping[str, str]
) -> sbatch.Accepted:
    """Submit once and never retry: a request that timed out may have been accepted.

    The `folders` were made for this job, and go again if it is refused.
    """
    if submits := current_submits():
        submits.folders += folders
        submits.begin(script)
        if _asks_for_hold(script, arguments):
            submits.stay_held.add(script)
        accepted = sbatch.submit(["--hold", *arguments], environ)
        submits.job_ids[script] = accepted.job_id
        return accepted
    is_resubmit = commit_to_handover()
    try:
        return sbatch.submit(arguments, environ)
    except (SlurmRefused, SlurmAbsent):
        for folder in folders:
            discard(folder)
        raise
    except (SlurmUnreachable, KeyboardInterrupt) as error:
        doubt = "The job may have been accepted all the same."
        fix = f"Before you submit again, see whether `clusterq jobs` lists it. Its run directory is {folders[0]}."
        if is_resubmit:
            fix += " If it is listed, cancel it and resubmit, since it has not taken the earlier job's place."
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
