"""Whether the script that Slurm holds would run right under a new request. That script cannot be changed."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding
from clusterq.base.units import format_duration, parse_duration
from clusterq.plan.draft import Draft
from clusterq.plan.script.ending import NOTE_REQUEST
from clusterq.plan.script.requeue import EARLY_SECONDS
from clusterq.plan.storage import Values, read_values
from clusterq.runs.amendments import Changes
from clusterq.sbatch.lint import lint
from clusterq.sbatch.options import SlurmOption
from clusterq.sbatch.script import Script
from clusterq.sbatch.source import parse_source
from clusterq.services.editing.new_plan import NewPlan, has_plan
from clusterq.services.editing.targets import Target
from clusterq.slurm.batch_script import read_batch_script
from clusterq.slurm.requests import Request, updates_fully
from clusterq.workloads.draft import with_values
from clusterq_ptq.spec import run_files

_RULE = "fixed-in-script"
_COUNTS = {"nodes", "gpus_per_node", "gpu_type", "ntasks_per_node", "cpus_per_task"}
# Lines that depend on the counts, and do no harm if they are out of date.
_COMMENT_OR_PAUSE = re.compile(r"(?m)^#.*\n|sleep [\d.]+")
_GPU_FALLBACK = re.compile(r"(?<=SLURM_GPUS_ON_NODE:-)\d+")
_SIGNAL = re.compile(r"(?m)^#SBATCH\s.*--signal[= ]\S*@(\d{1,5})")
_STARTS_STEPS = re.compile(r"\b(srun|mpirun|mpiexec)\b")
# The names under which programs take a count, by what it counts.
_COUNT_NAMES = {
    "nodes": r"nnodes|num[-_]?nodes|num[-_]machines",
    "gpus": r"devices|num[-_]gpus|n[-_]?gpus|(?:n[-_]?)?gpus[-_]per[-_]node|nproc[-_]per[-_]node",
    "world": r"world[-_]size|num[-_]processes",
}


def check_warning_time(target: Target, asked: Changes, limit: int) -> list[Finding]:
    """Slurm sends a job's --signal a fixed time before the limit, and no update moves it."""
    is_shorter = limit < (parse_duration(target.record.request.get("time", "")) or float("inf"))
    signal = _SIGNAL.search(_script_of(target)) if is_shorter else None
    warning = int(signal[1]) if signal else 0
    if not warning or limit >= 2 * warning + EARLY_SECONDS:
        return []
    fact = (
        f"The job is told to save {format_duration(warning)} before its limit, and Slurm cannot change that."
    )
    if limit > warning + EARLY_SECONDS:
        message = f"{fact} Each attempt would work for {format_duration(limit - warning)} at most."
        return [Finding("warning-time", "warning", message, target.how_to_replace(asked))]
    message = f"{fact} With {format_duration(limit)} it would stop as soon as it starts."
    return [Finding("warning-time", "error", message, target.how_to_replace(asked))]


def check_script(target: Target, asked: Changes, plan: NewPlan) -> list[Finding]:
    if not plan.wanted.keys() & _COUNTS:
        return []
    before, fix = target.record.request, target.how_to_replace(asked)
    after, run = before | plan.wanted, target.tracked.run
    if "HetJobId" in target.record.fields:
        return [Finding(_RULE, "error", "A heterogeneous job's components cannot be resized in place.", fix)]
    if target.record.counts_gpus_otherwise and plan.wanted.keys() & {"nodes", "gpus_per_node", "gpu_type"}:
        message = "The job counts its GPUs for the whole job, a task or a socket, so they would not follow."
        return [Finding(_RULE, "error", message, fix)]
    text = _script_of(target)
    causes = list(_stale_variables(target, text, after)) if NOTE_REQUEST not in text else []
    if run and has_plan(target) and _differs(read_values(run.plan_path), plan.after):
        causes.append("Its script was written for the old counts.")
    if target.record.fixed_tasks and "nodes" in plan.wanted:
        causes.append(f"The job has {target.record.fixed_tasks} tasks, whatever its nodes.")

    old = plan.before.plan
    if old.body:
        in_the_text = [*_new_faults(text, before, after), *_written_counts(text, before, after)]
        change = "Change that in the script first."
    else:
        words = [*old.command, *(f"{name}={value}" for name, value in old.runtime.env.items())]
        in_the_text = list(_written_counts(shlex.join(words), before, after))
        change = "Give the command with the new count, after --."
    if in_the_text:
        return [Finding(_RULE, "error", in_the_text[0], f"{change} {fix}")]
    return [Finding(_RULE, "error", cause, fix) for cause in causes[:1]]


def _script_of(target: Target) -> str:
    """Return what will run. A sweep's array only hands on to the script in each run's directory."""
    run = target.tracked.run
    with suppress(ClusterqError, OSError):
        if run and run.task:
            return (run.folder / run_files.SCRIPT).read_text(errors="replace")
        return read_batch_script(target.record.raw_id)
    # An allocation has no script, and another user's is not shown.
    return ""


def _differs(submitted: Values, edited: Draft) -> bool:
    """Tell whether the edited plan would have got other commands."""
    old_counts = {f"resources.{name}": submitted["resources"].get(name, "") for name in _COUNTS}
    texts = [_COMMENT_OR_PAUSE.sub("", draft.script) for draft in (with_values(edited, old_counts), edited)]
    if edited.plan.resources.gpus_per_node:
        # Slurm then sets the variable.
        texts = [_GPU_FALLBACK.sub("", text) for text in texts]
    return texts[0] != texts[1]


def _stale_variables(target: Target, text: str, after: Request) -> Iterator[str]:
    """sbatch copies some counts into the job's environment, where no update reaches them and srun reads them."""
    before, stale = target.record.request, []
    commands = "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("#"))
    directives = Script(parse_source(text.encode())).request
    if "ntasks_per_node" in before and after["ntasks_per_node"] != before["ntasks_per_node"]:
        stale.append("SLURM_NTASKS_PER_NODE")
    names_tasks = "ntasks_per_node" in before or "ntasks" in directives
    if names_tasks and after.get("nodes") != before.get("nodes") and not updates_fully():
        stale += ["SLURM_NTASKS", "SLURM_NPROCS"]
    has_other_gpus = any(after[key] != before[key] for key in ("gpus_per_node", "gpu_type"))
    if has_other_gpus and before["gpus_per_node"] and not directives.gres_gpus:
        stale.append("SLURM_GPUS_PER_NODE")
    for name in stale:
        if _STARTS_STEPS.search(commands) or name in commands:
            yield f"Slurm would leave the old count in {name}, and the job's script goes by that."
    tasks = before.get("ntasks_per_node", 0)
    if 1 < tasks == before["gpus_per_node"] != after["gpus_per_node"] and after["ntasks_per_node"] == tasks:
        yield f"The job starts {tasks} tasks on a node, one for each GPU, and would go on doing so."


def _new_faults(text: str, before: Request, after: Request) -> Iterator[str]:
    """Yield what `check` finds in the script under the new request, and not under the old."""
    source = parse_source(text.encode())
    old = {
        (finding.rule, finding.line) for finding in lint(Script(source, _options(before)), opens_files=True)
    }
    for finding in lint(Script(source, _options(after)), opens_files=True):
        if finding.severity != "note" and finding.line and (finding.rule, finding.line) not in old:
            yield f"Line {finding.line} of its script: {finding.message}"


def _options(request: Request) -> list[SlurmOption]:
    counts = ("nodes", "gpus_per_node", "ntasks_per_node", "cpus_per_task")
    return [SlurmOption(key.replace("_", "-"), str(request[key])) for key in counts if request.get(key)]


def _written_counts(text: str, before: Request, after: Request) -> Iterator[str]:
    """Yield a sentence for each argument or variable that spells out an old count, such as --num_nodes 2."""

    def counts(request: Request) -> dict[str, int]:
        nodes, gpus = request.get("nodes", 1), request["gpus_per_node"]
        return {"nodes": nodes, "gpus": gpus, "world": nodes * gpus}

    old, new = counts(before), counts(after)
    for kind, names in _COUNT_NAMES.items():
        pattern = rf"(?im)^[^#\n]*?((?:--)?(?<![\w$])(?:[\w.]+\.)?(?:{names})[= ]{old[kind]})(?![\w.,])"
        if old[kind] != new[kind] and (match := re.search(pattern, text)):
            yield f"The job says {match[1]}, which would no longer be so."
