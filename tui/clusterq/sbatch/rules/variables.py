"""Variables that are set in a way that will hurt."""

import re
from collections.abc import Iterator

from clusterq.base.findings import Finding
from clusterq.sbatch.request import whole_number
from clusterq.sbatch.script import Script
from clusterq.sbatch.shell.model import Assignment

# `$(( ))` on the end of the job id, with neither `10#` nor a digit put before it.
_COMPUTES_WITH_LAST_DIGITS = re.compile(r"\$\(\((?!.*(10#|\d\$)).*(tail -c|SLURM_JOB_?ID: *\(?-)")
_USE_JOB_PORT = "Use $((20000 + SLURM_JOB_ID % 10000))."


def set_twice(script: Script) -> Iterator[Finding]:
    earlier: dict[str, Assignment] = {}
    first_work = min((command.place.statement for command in script.work), default=0)
    for assignment in script.trace.assignments:
        if assignment.shell.parent or assignment.place.branches or assignment.place.statement > first_work:
            continue
        old, value = earlier.get(assignment.name), assignment.variable.value.text
        earlier[assignment.name] = assignment
        if not old or not old.variable.exported or old.variable.value.text == value:
            continue
        between = "\n".join(script.lines[old.variable.line : assignment.variable.line])
        if not re.search(rf"\$\{{?{re.escape(assignment.name)}\b|\+=", between):
            message = f"{assignment.name} is set again, which undoes line {old.variable.line}."
            yield Finding("variable-set-twice", "note", message, "Keep one.", assignment.variable.line)


def visible_devices(script: Script) -> Iterator[Finding]:
    if not script.request.asks_for_gpus:
        return
    for assignment in script.trace.assignments:
        if assignment.name == "CUDA_VISIBLE_DEVICES" and re.fullmatch(
            r"[\d,]+", assignment.variable.value.text
        ):
            message = "This overrides the GPUs that Slurm assigns, and may name another job's."
            yield Finding(
                "visible-devices", "note", message, "Remove it; Slurm sets it.", assignment.variable.line
            )


def ports(script: Script) -> Iterator[Finding]:
    for assignment in script.trace.assignments:
        if assignment.name != "MASTER_PORT":
            continue
        port, line = assignment.variable.value.text, assignment.variable.line
        if whole_number(port):
            message = f"Two jobs on one node would both want port {port}."
            yield Finding("fixed-port", "note", message, _USE_JOB_PORT, line)
        for unknown in script.trace.unknowns_in(port, deep=False):
            if _COMPUTES_WITH_LAST_DIGITS.match(unknown.written):
                message = "$(( )) reads digits with a leading 0 as octal, so this fails for a job id ending in 0089."
                yield Finding("octal-port", "warning", message, _USE_JOB_PORT, line)


def missing_port(script: Script) -> Iterator[Finding]:
    if script.launchers or not script.steps or "MASTER_PORT" in script.source.text:
        return
    if address := script.steps[-1].environment.get("MASTER_ADDR"):
        message = "MASTER_ADDR is set without MASTER_PORT, and torch.distributed needs both."
        yield Finding("no-master-port", "note", message, "Export MASTER_PORT too.", address.line)


def moved_hub_home(script: Script) -> Iterator[Finding]:
    names = {
        assignment.name: assignment for assignment in script.trace.assignments if assignment.variable.exported
    }
    if "HF_HOME" in names and not names.keys() & {"HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"}:
        message = "The stored Hugging Face login is looked for in HF_HOME, so moving it logs the job out."
        fix = "For gated models, export HF_TOKEN_PATH=~/.cache/huggingface/token."
        yield Finding("hub-login-lost", "note", message, fix, names["HF_HOME"].variable.line)


def conda_without_hook(script: Script) -> Iterator[Finding]:
    """Find a `conda activate` that nothing defines: a job does not inherit that shell function."""
    is_login_shell = any(re.fullmatch(r"-\w*[li]\w*|--login", word) for word in script.source.interpreter)
    if is_login_shell or script.trace.unclear_line:
        return
    for command in script.trace.commands:
        may_define_it = command.name in ("source", ".", "eval", "module", "ml", "spack")
        if may_define_it or (command.words and not command.words[0].is_literal):
            return
        if command.name == "conda" and command.arguments[:1] == ["activate"] and not command.shell.parent:
            message = "A batch shell reads no .bashrc, so `conda activate` fails unless the site sets it up."
            fix = 'Put `eval "$(conda shell.bash hook)"` above it.'
            yield Finding("conda-not-set-up", "warning", message, fix, command.line)
            return
