"""Checks that a command's program is there and can be started. No shell reads a command: it is run word for word."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from clusterq.base.findings import Finding, Severity
from clusterq.plan.environments import describe_environment, in_container, prefix_of, search_path
from clusterq.plan.model import Plan
from clusterq.plan.paths import is_local
from clusterq.plan.program import with_interpreter
from clusterq.plan.secrets import redact
from clusterq.sbatch.shell.prefixes import ASSIGNMENT, ENVIRONMENT_MANAGERS, after_prefix

_RULE = "missing-program"
_PYTHON = re.compile(r"python[\d.]*")
# What may stand between python or a shell and the file to run.
_PLAIN_SWITCH = re.compile(r"-[uBOIEexl]+|-[WX].+")
_VALUED_SWITCHES = ("-W", "-X")
# After these, the file is looked for in another folder, or the program on another PATH.
_CHANGES_PLACE = ("PATH=", "-C", "--chdir", "--cwd", "--directory", "-i", "-S")
_STAY_IN_THE_FOLDER = ("uv", "conda", "mamba", "micromamba", "poetry", "pipenv")
_SHELL_OPERATORS = ("&&", "||", "|", "|&", ">", ">>", "2>", "&>", "2>&1")
_SHEBANG = re.compile(rb"#![ \t]*(/[^ \t\n\0]*)")
_SHELL_WORDS = ("cd", "source", ".", "export", "module", "ml", "set", "ulimit", "eval", "exec", "for", "if")
# Login nodes seldom have the tools for hardware that they lack.
_NODE_TOOLS = re.compile(
    r"nvidia-.*|nvcc|nvtop|nsys|ncu|dcgmi|(rocm|amd|hl|xpu)-smi|rocminfo|ib(stat\w*|v_\w+|_\w+|dev2netdev)"
    r"|fi_info|ucx_info|numactl|lstopo.*|apptainer|singularity|enroot"
)


def check_program(plan: Plan) -> Iterator[Finding]:
    first = plan.command[0]
    if first.startswith("-") and first != "-m":
        message = f"The command starts with the option {first}, so it has no program."
        fix = "Words after -- replace the plan's command; give all of it."
        if plan.launcher.has_helper:
            fix += f" An option of {plan.launcher.name}'s goes in --launcher-flag."
        yield Finding(_RULE, "error", message, fix)
    elif finding := _misread(plan, first) or _absent(plan):
        yield finding
    elif operator := next((word for word in plan.command if word in _SHELL_OPERATORS), None):
        # It can be an argument, such as a delimiter.
        message = f"No shell reads the command, so the program gets {operator} as an argument."
        yield Finding(
            "shell-operator", "warning", message, "If it is meant for a shell, write -- bash -c '...'."
        )


def python_file(plan: Plan) -> Path | None:
    """Return the file that the command hands to the environment's own Python."""
    words = with_interpreter(plan.command)
    script = _file_to_run(words) if words and _PYTHON.fullmatch(words[0]) else None
    return Path(plan.launch.workdir or "", script) if script else None


def _misread(plan: Plan, first: str) -> Finding | None:
    """Find shell syntax in the program's place. It fails in any environment."""
    if os.path.lexists(Path(plan.launch.workdir or "", first)) and first != ".":
        return None
    if ASSIGNMENT.fullmatch(first):
        flags = []
        for word in plan.command:
            if not ASSIGNMENT.fullmatch(word):
                break
            flags.append(f"--env {shlex.quote(word)}")
        message = (
            f"No shell reads the command, so {first.partition('=')[0]}=... would be taken for the program."
        )
        return Finding(_RULE, "error", message, redact(f"Set it before the two dashes: {' '.join(flags)}"))
    if first in _SHELL_WORDS:
        message = f"{first} is a word of the shell, and no shell reads the command."
        return Finding(_RULE, "error", message, "Put that step in --setup, or write -- bash -c '...'.")
    if " " in first and not first.startswith(("/", ".")):
        message = (
            f"The program would be all of {shlex.quote(redact(first))}, since no shell splits the command."
        )
        return Finding(_RULE, "error", message, "Leave out the quotes around it, or write -- bash -c '...'.")
    return None


def _absent(plan: Plan) -> Finding | None:
    """Look for each program in `env A=1 timeout 9 python x.py`, and then for the file that the last one runs."""
    words, knows_path = with_interpreter(plan.command), True
    while True:
        if knows_path and (finding := _check_executable(plan, words[0])):
            return finding
        behind = after_prefix(words, 0)
        if behind is None:
            break
        manager = Path(words[0]).name
        if any(word.startswith(_CHANGES_PLACE) for word in words[1:behind]):
            return None
        if manager in ENVIRONMENT_MANAGERS and manager not in _STAY_IN_THE_FOLDER:
            return None
        knows_path = knows_path and manager not in ENVIRONMENT_MANAGERS
        words = words[behind:]
        # uv hands a .py file to Python, and also takes one from a URL.
        if manager == "uv" and "://" not in words[0]:
            words = with_interpreter(words)
    script = _file_to_run(words)
    return _check_file(plan, script) if script else None


def _file_to_run(words: Sequence[str]) -> str | None:
    name = Path(words[0]).name
    if not (_PYTHON.fullmatch(name) or name in ("bash", "sh")):
        return None
    script = "-"
    for before, word in pairwise(words):
        if not (_PLAIN_SWITCH.fullmatch(word) or {before, word} & set(_VALUED_SWITCHES)):
            script = word
            break
    # A shell also looks for its file on PATH.
    is_on_path = name in ("bash", "sh") and shutil.which(script, os.R_OK)
    return None if script.startswith(("-", "+")) or is_on_path else script


def _check_executable(plan: Plan, program: str) -> Finding | None:
    workdir = Path(plan.launch.workdir or "")
    if "/" in program:
        path = workdir / program
        if os.path.isdir(path) or (os.path.isfile(path) and not os.access(path, os.X_OK)):
            fix = f"Run `chmod +x {shlex.quote(program)}`, or put bash or python in front of it."
            return Finding(_RULE, _severity(plan), f"{program} is not an executable file.", fix)
        return _check_file(plan, program) or _check_interpreter(plan, program)
    folders = [str(workdir / folder) for folder in search_path(plan.runtime)]
    if shutil.which(program, path=os.pathsep.join(folders)):
        return None
    if os.path.isfile(workdir / program):
        message = f"{program} is looked for on PATH, not in the working folder."
        return Finding(
            _RULE, _severity(plan) if _path_is_known(plan) else "warning", message, f"Write ./{program}."
        )
    if not _path_is_known(plan):
        return None
    message = f"There is no program {program} in {describe_environment(plan)} or elsewhere on PATH."
    if _NODE_TOOLS.fullmatch(program):
        return Finding(_RULE, "warning", message, "The job will fail unless the compute nodes have it.")
    fix = (
        "Check the name, or choose its environment with --venv, --conda or --module. "
        "If only the compute nodes have it, add --force."
    )
    return Finding(_RULE, _severity(plan), message, fix)


def _check_interpreter(plan: Plan, program: str) -> Finding | None:
    """The kernel says "No such file" of the script, when it is the script's interpreter that is missing."""
    path = Path(plan.launch.workdir or "", program)
    if in_container(plan) or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        start = file.read(256)
    shebang = _SHEBANG.match(start)
    if shebang and start.partition(b"\n")[0].endswith(b"\r"):
        message, fix = f"{program} has Windows line endings.", f"Run `dos2unix {shlex.quote(program)}`."
    elif shebang and not os.access(shebang[1], os.F_OK):
        message = f"{program} starts with #!{shebang[1].decode(errors='replace')}, which does not exist."
        fix = "Correct that line. If only the compute nodes have it, add --force."
    elif plan.launcher.needs_shebang and _lacks_shebang(start) and program == plan.command[0]:
        # A shell would run such a file itself, and so do srun's task and `env`.
        message = f"{program} has no #! line, so {plan.launcher.name} cannot start it."
        fix = "Put bash in front of it."
    else:
        return None
    return Finding(_RULE, _severity(plan), message, fix)


def _lacks_shebang(start: bytes) -> bool:
    return b"\0" not in start and not start.startswith(b"#!")


def _check_file(plan: Plan, word: str) -> Finding | None:
    workdir = Path(plan.launch.workdir or "")
    is_in_image = in_container(plan) and is_local(word)
    if is_in_image or os.access(workdir / word, os.F_OK) or not os.path.isdir(workdir):
        return None
    message = f"There is no {word}{'' if is_local(word) else f' in {workdir}'}."
    fix = "Check the name, or give the folder with --chdir. If only the compute nodes have it, add --force."
    return Finding(_RULE, _severity(plan), message, fix)


def _path_is_known(plan: Plan) -> bool:
    runtime = plan.runtime
    is_found_later = runtime.conda and not prefix_of(runtime)
    return not (in_container(plan) or runtime.modules or runtime.setup or runtime.packages or is_found_later)


def _severity(plan: Plan) -> Severity:
    """What is absent is only a warning if something may yet supply it, or lead the job elsewhere."""
    runtime = plan.runtime
    moves = any(flag.startswith(("--chdir", "-D")) for flag in plan.launch.srun_flags)
    # An image's own folder, or a mount, may lie over the working folder.
    is_covered = in_container(plan) and (runtime.mounts or not runtime.image)
    return "warning" if runtime.setup or plan.waits_for_jobs or moves or is_covered else "error"
