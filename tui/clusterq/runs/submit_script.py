"""Submitting a hand-written script unchanged, and keeping it as a run."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.files import write_atomically
from clusterq.plan.links import Links
from clusterq.runs.chain_links import join_chain
from clusterq.runs.code.own_script import freeze_for_script
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.own_lines import sizes_of_logs
from clusterq.runs.payload_copy import prepare_for_script
from clusterq.runs.record import Run
from clusterq.runs.script_call import ScriptCall
from clusterq.runs.store import require_room, run_folder
from clusterq.runs.submit import make_log_folders, submit_run
from clusterq.runs.tracking import cluster_name
from clusterq.sbatch.script import Script
from clusterq.sbatch.secrets import without_real_secrets
from clusterq.slurm import sbatch
from clusterq.slurm.jobs import current_user, list_jobs
from clusterq_ptq.spec import run_files


def require_trackable(script: Script) -> None:
    for option in ("wait", "test-only"):
        if option in script.request:
            raise BadInput(
                f"clusterq cannot track a job that has --{option}.",
                "Remove it, and use --follow or --dry-run.",
            )


def submit_script(
    call: ScriptCall,
    script: Script,
    runs_dir: Path | None,
    *,
    is_copy: bool = False,
    sbatch_options: Sequence[str] = (),
    snapshot: Snapshot | None = None,
    links: Links,
) -> Run:
    """Submit a user's own script, and return its run.

    sbatch gets the original's path, since scripts ask Slurm for it to find the files beside them.
    With `is_copy`, it gets the run's own copy. `sbatch_options` concern this submit alone, and are not stored.
    """
    request, cluster = script.request, cluster_name()
    name = request.value("job-name") or Path(call.script).name
    environ = sbatch.environ_as_typed()
    if os.path.realpath(environ.get("PWD", "")) != call.folder:
        environ["PWD"] = call.folder
    options = [*call.options, *links.with_waits([*sbatch_options], request.value("dependency"))]
    if is_copy:
        options.append(f"--job-name={name}")
    with run_folder(runs_dir, name) as folder:
        write_atomically(folder / run_files.SCRIPT, without_real_secrets(script.source.raw), private=True)
        call.save(folder)
        run = Run(
            folder=folder,
            name=name,
            created=time.time(),
            cluster=cluster,
            user=current_user(),
            workload="script",
            script=str(folder / run_files.SCRIPT) if is_copy else call.script,
            workdir=str(Path.cwd() / (request.value("chdir") or "")),
            stdout=request.value("output") or "",
            stderr=request.value("error") or "",
            partition=request.value("partition") or "",
            nodes=request.nodes or 1,
            gpus=(request.nodes or 1) * (request.gpus_per_node or 0),
            array=request.value("array") or "",
        )
        if (request.value("open-mode") or "").lower().startswith("a"):
            run = replace(run, log_sizes=sizes_of_logs(run))
        if call.agent:
            environ |= prepare_for_script(folder, script.source.interpreter, environ)
        environ |= freeze_for_script(
            run, script, call.arguments, environ, snapshot or Snapshot(), freeze=bool(call.freeze)
        )
        make_log_folders(run)
        join_chain(folder, links)
        run.save()
        require_room(folder)
    run = submit_run(run, [*options, run.script, *call.arguments], environ)
    return _record_submit_time(run)


def _record_submit_time(run: Run) -> Run:
    """Record when Slurm took the script, which is all that tells its job from a later one with the same id."""
    with suppress(ClusterqError):
        queued = list_jobs(job_id=run.job_id) if run.cluster == cluster_name() else []
        if queued:
            run = replace(run, submitted=queued[0].submitted)
            run.save()
    return run
