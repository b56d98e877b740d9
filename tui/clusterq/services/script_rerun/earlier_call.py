"""Finding out how a script was submitted: from its run directory, or else from what Slurm remembers."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.findings import Finding
from clusterq.plan.script.embedded_plan import read_plan
from clusterq.runs.record import Run
from clusterq.runs.script_call import ScriptCall
from clusterq.runs.tracking import TrackedJob
from clusterq.sbatch.inputs import most_arguments
from clusterq.sbatch.options import SlurmOption
from clusterq.sbatch.script import Script
from clusterq.sbatch.source import is_script, parse_source, read_source
from clusterq.sbatch.submit_line import SubmitLine, read_submit_line
from clusterq.services.script_rerun.recorded_options import beyond_request
from clusterq.slurm import scontrol
from clusterq.slurm.job_origin import Origin, read_origin, read_submitted_script
from clusterq.slurm.jobs import Job, current_user
from clusterq_ptq.spec import run_files

RULE = "resubmit"

# What is known of a job's arguments. They are lost only if its script reads any.
Arguments = Literal["exact", "unquoted", "lost"]


@dataclass(frozen=True)
class EarlierCall:
    call: ScriptCall
    # The script as it was submitted, if anything has kept it.
    text: bytes | None
    notes: list[Finding] = field(default_factory=list)
    arguments: Arguments = "exact"


def earlier_call(parts: list[TrackedJob]) -> EarlierCall:
    """Return the call that made a job, or raise BadInput if it cannot be repeated. `parts` has all its tasks."""
    tracked = parts[0]
    job, run = tracked.job, tracked.run
    text = None
    if run:
        with suppress(OSError):
            text = (run.folder / run_files.SCRIPT).read_bytes()
        if call := ScriptCall.load(run.folder):
            return EarlierCall(call, text)
        if tracked.source == "run":
            return _from_run_alone(run, text)
    elif job.user != current_user():
        raise BadInput(f"Job {job.id} belongs to {job.user}.", "Submit a copy of its script as your own.")
    return _from_slurm(parts, text)


def _from_run_alone(run: Run, text: bytes | None) -> EarlierCall:
    """Without its own record of the call, a run still tells the main things that were asked for."""
    written = Script(parse_source(text or b"#!/bin/bash\n")).request
    had = {"partition": run.partition, "array": run.array, "output": run.stdout, "error": run.stderr}
    had["nodes"] = str(run.nodes) if run.nodes != (written.nodes or 1) else ""
    had["job-name"] = run.name if run.name != Path(run.script).name else ""
    had["chdir"] = run.workdir if "chdir" in written else ""
    if run.nodes and run.gpus // run.nodes != (written.gpus_per_node or 0):
        gpus = str(run.gpus // run.nodes)
        had |= {"gres": f"gpu:{gpus}"} if written.gres_gpus else {"gpus-per-node": gpus}
    options = [f"--{name}={value}" for name, value in had.items() if value and value != written.value(name)]
    message = f"Nothing has kept the command line of job {run.job_id}, so a time limit or memory given there is lost."
    note = Finding(RULE, "warning", message, "Give such flags again.")
    call = ScriptCall(run.script, run.workdir, options)
    return EarlierCall(call, text, [note], "lost" if most_arguments(text) else "exact")


def _from_slurm(parts: list[TrackedJob], text: bytes | None) -> EarlierCall:
    tracked = parts[0]
    job, is_queued = tracked.job, tracked.source == "squeue"
    origin = read_origin(job, is_queued=is_queued)
    line = read_submit_line(origin.submit_line, lambda path: _may_be_script(path, job))
    is_batch = origin.record.fields.get("BatchFlag") != "0" if origin.record else bool(line)
    if not is_batch and (origin.record or origin.submit_line):
        raise BadInput(
            f"Job {job.id} was started by srun or salloc, so it has no script.",
            "Submit its command with `clusterq submit -- COMMAND`.",
        )
    if text is None and (kept := read_submitted_script(job, is_queued=is_queued)):
        text = kept.encode(errors="surrogateescape")
    if text is None and line and line.wrapped:
        text = f"#!/bin/sh\n{line.wrapped}\n".encode()
    script, arguments = _script_and_arguments(job, line)
    folder = _submit_folder(job, script, text)
    script = os.path.normpath(Path(folder, script)) if script else ""
    if tracked.run:
        script = tracked.run.script
    _require_script(job, script, text)

    source = parse_source(text) if text else read_source(Path(script))
    options = list(line.options) if line else []
    written = Script(source, options)
    if not written.is_heterogeneous and "+" not in job.id:
        options += beyond_request(parts, origin, written.request, script)
    elif not line or ":" in origin.submit_line.split():
        _require_components_in_script(job, written)
    if not script and "job-name" not in Script(source, options).request:
        options.append(SlurmOption("job-name", job.name))
    if "chdir" in written.request or folder != job.workdir:
        # A relative one would now start from itself.
        options.append(SlurmOption("chdir", job.workdir))
    words = [option.word for option in options]
    call = ScriptCall(script, folder, words, arguments)
    are_lost = not (line or arguments or _shows_arguments()) and most_arguments(source.raw)
    return EarlierCall(call, text, _doubts(origin, job), "lost" if are_lost else "unquoted")


def _may_be_script(path: str, job: Job) -> bool:
    if job.command:
        # It may have been typed from another folder than the job's, so only its end is compared.
        names = [name for name in Path(path).parts if name not in ("/", "..")]
        return bool(names) and list(Path(_first_path(job)).parts[-len(names) :]) == names
    # One that is gone is known by its ending, or by having given the job its name.
    if " " in path and not os.path.isfile(Path(job.workdir, path)):
        return False
    return is_script(Path(job.workdir, path)) or (bool(path) and Path(path).name == job.name)


def _first_path(job: Job) -> str:
    """Return the script's path in the controller's Command, where some releases put the arguments after it."""
    words = job.command.split(" ")
    paths = [" ".join(words[:count]) for count in range(1, len(words) + 1)]
    named = [
        path for path in paths if Path(path).name == job.name or path.endswith((".sh", ".sbatch", ".slurm"))
    ]
    return next(filter(os.path.isfile, paths), named[0] if named else paths[0])


def _script_and_arguments(job: Job, line: SubmitLine | None) -> tuple[str, list[str]]:
    script = _first_path(job) if job.command else ""
    if line and line.script:
        return script or line.script, list(line.arguments)
    rest = job.command.removeprefix(script).removeprefix(" ")
    return script, rest.split(" ") if rest else []


def _submit_folder(job: Job, script: str, text: bytes | None) -> str:
    """Return where a relative path to the script starts. After `sbatch --chdir`, Slurm has not kept that folder."""
    if not script or Path(script).is_absolute():
        return job.workdir
    workdir = Path(job.workdir)
    # From accounting, every path is as it was typed.
    has_moved = job.command or re.search(r" (-D|--chdir)", job.submit_line)
    folders = [workdir, Path.cwd(), *workdir.parents] if has_moved else []
    near = [folder for folder in folders if os.path.isfile(folder / script)]
    for folder in near:
        with suppress(ClusterqError):
            if text and read_source(folder / script).raw.rstrip() == text.rstrip():
                return str(folder)
    return str(near[0]) if near else job.workdir


def _require_script(job: Job, script: str, text: bytes | None) -> None:
    if os.path.isfile(script):
        return
    if text is None:
        what = f"Its script {script} is gone" if script else "It had no script file"
        raise BadInput(
            f"Job {job.id} cannot be submitted again. {what}, and Slurm has kept no copy.",
            "Submit the script with `clusterq submit SCRIPT`, which keeps one.",
        )
    if Path(script).name == run_files.SCRIPT and read_plan(text.decode(errors="replace")):
        raise BadInput(
            f"The run directory of job {job.id} is gone.",
            f"Save its script with `scontrol write batch_script {job.raw_id}`, and `clusterq import` that.",
        )


def _require_components_in_script(job: Job, written: Script) -> None:
    if not written.is_heterogeneous:
        raise BadInput(
            f"Job {job.id} is heterogeneous, and its parts were given on sbatch's command line.",
            "Put them into the script, with `#SBATCH hetjob` between them.",
        )


def _shows_arguments() -> bool:
    """Tell whether this controller's Command has a script's arguments. From 23.02 on, it has only the path."""
    return scontrol.release() < (23, 0)


def _doubts(origin: Origin, job: Job) -> list[Finding]:
    if origin.submit_line:
        return []
    message = (
        f"Slurm has not kept the command line of job {job.id}, so its options come from its record. "
        "That lacks some, such as --export and --signal."
    )
    return [Finding(RULE, "warning", message, "Give those again, as in --directive=--export=ALL,LR=1.")]
