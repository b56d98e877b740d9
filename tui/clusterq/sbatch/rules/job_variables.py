"""Variables that a launch depends on, and that the job does not have."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from clusterq.base.findings import Finding
from clusterq.sbatch import slurm_variables
from clusterq.sbatch.script import Script
from clusterq.sbatch.shell.model import UnknownValue, Word
from clusterq.sbatch.world import environment_of

_WORLD_FLAGS = ("nnodes", "nproc-per-node", "num-processes", "node-rank", "master-addr", "rdzv-endpoint")
_COUNTS = _WORLD_FLAGS[:3]
_INSTEAD = {"GPUS": "Use $SLURM_GPUS_ON_NODE.", "STEP": "Use the job's own, such as $SLURM_JOB_NODELIST."}


def _words_that_shape_the_world(script: Script) -> Iterator[Word]:
    for launcher in script.launchers:
        yield from (launcher.flags[name] for name in _WORLD_FLAGS if name in launcher.flags)
    for step, command in script.starters.items():
        for name in ("nodes", "ntasks", "ntasks-per-node", "nodelist"):
            yield Word.at(step.request.value(name) or "", command.line)
    if not script.launchers:
        for command in script.work:
            variables = environment_of(command)
            yield from (
                variables[name] for name in ("WORLD_SIZE", "RANK", "MASTER_ADDR") if name in variables
            )


def missing_variables(script: Script) -> Iterator[Finding]:
    trace = script.trace
    if not script.header.lines or script.is_heterogeneous or script.trace.unclear_line:
        return
    tested = trace.tested_names(trace.commands)
    unknowns = trace.unknowns_in("".join(word.text for word in _words_that_shape_the_world(script)))
    reported: set[str] = set()
    for unknown in unknowns:
        if unknown.commands or unknown.has_default or unknown.withheld or unknown.name in tested | reported:
            continue
        if cause := _why_empty(script, unknown):
            reported.add(unknown.name)
            why, fix = cause
            yield Finding("empty-variable", "warning", f"{unknown.name} is empty: {why}.", fix, unknown.line)


def _why_empty(script: Script, unknown: UnknownValue) -> tuple[str, str] | None:
    """Return why the job lacks the variable, and the fix, or None if it may have it."""
    name, step = unknown.name, unknown.shell.step
    if not re.fullmatch(r"\w+", name) or name in script.names_set:
        return None
    if cause := slurm_variables.why_missing(name, script.request, step.request if step else None):
        fix = next((fix for part, fix in _INSTEAD.items() if part in name), "Add that directive.")
        return cause, fix
    if name in slurm_variables.KNOWN or script.has_hidden_shell:
        return None
    if name.startswith("SLURM"):
        close = get_close_matches(name[:60], sorted(slurm_variables.KNOWN), n=1, cutoff=0.8)
        return ("Slurm sets no such variable", f"Did you mean {close[0]}?") if close else None
    if script.is_never_set(unknown):
        source = "$SLURM_NODEID, in each task" if "RANK" in name.upper() else "`scontrol show hostnames`"
        return "neither the script nor Slurm sets it", f"Take it from {source}."
    return None


def counts_that_are_no_numbers(script: Script) -> Iterator[Finding]:
    for launcher in script.launchers:
        for word in (launcher.flags[name] for name in _COUNTS if name in launcher.flags):
            for unknown in script.trace.unknowns_in(word.text, deep=False):
                option = slurm_variables.FROM_OPTION.get(unknown.name)
                value = script.request.value(option) if option else None
                if value and ":" in value:
                    message = (
                        f"{unknown.name} is {value}, with the GPUs' type, and {launcher.tool} needs a number."
                    )
                    yield Finding("not-a-number", "error", message, _INSTEAD["GPUS"], unknown.line)
                elif unknown.name == "SLURM_TASKS_PER_NODE" and (script.request.nodes or 0) > 1:
                    message = f"{unknown.name} is a list such as 1(x2), and {launcher.tool} needs a number."
                    yield Finding("not-a-number", "error", message, _INSTEAD["GPUS"], unknown.line)


def withheld_from_steps(script: Script) -> Iterator[Finding]:
    """Find an srun that inherits --export=NONE, and so passes on nothing that the script has set up."""
    if (script.request.value("export") or "").upper() != "NONE" or script.has_hidden_shell:
        return
    if "SLURM_EXPORT_ENV" in script.text or "SRUN_EXPORT_ENV" in script.text:
        return
    for command in script.steps:
        step = command.own_step
        names = [name for name in command.environment if not name.startswith(("SLURM_", "SRUN_"))]
        if names and step and step.is_clear and "export" not in step.request:
            message = (
                f"srun inherits --export=NONE, so its tasks do not get {names[0]}, or any other variable."
            )
            yield Finding(
                "unexported-variable", "warning", message, "Add --export=ALL to srun.", command.line
            )
