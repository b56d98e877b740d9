"""What a plan's command runs: behind `env` or `uv run`, inside `bash -c`, and in the shell scripts that it calls."""

import os
import re
import shlex
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from clusterq.plan.model import Plan
from clusterq.preflight.unexpanded import OF_THE_JOB
from clusterq.sbatch.called import read_text, script_of
from clusterq.sbatch.shell.model import UNKNOWN_MARK, Shell, TooComplex, Trace, Variable, Word, without_marks
from clusterq.sbatch.shell.syntax import Code
from clusterq.sbatch.shell.walk import walk

# How deep scripts that call scripts are followed.
_MAX_DEPTH = 4
_WITH_DEFAULT = re.compile(r"\$\{([A-Za-z_]\w*):?[-=]([\w.:]+)}", re.ASCII)
_FOLDER_OPTIONS = ("--directory", "-C", "--chdir", "--cwd")
_ACTIVATION = re.compile(r"activate|conda\.sh")


def trace_command(plan: Plan) -> Trace:
    """Walk the command, read the scripts that the walk met, and walk again with those."""
    line = _as_word(shlex.join(plan.command))
    scripts: dict[str, Word] = {}
    trace = Trace()
    with suppress(TooComplex):
        code = Code(line)
        for _ in range(_MAX_DEPTH):
            trace = walk(code, [], _start(plan, scripts, {}))
            found = _new_scripts(plan, trace)
            if not found:
                break
            scripts |= found
        # A file that is sourced and could not be read may set any variable.
        sourced = [command for command in trace.commands if command.sources_a_file]
        if all(_ACTIVATION.search("".join(command.arguments)) for command in sourced):
            trace = walk(code, [], _start(plan, scripts, _defaults(plan, [line, *scripts.values()])))
    return trace


def _start(plan: Plan, scripts: dict[str, Word], defaults: dict[str, str]) -> Trace:
    # torchrun takes the variables that begin with PET_ for flags.
    values = {name: value for name, value in os.environ.items() if name.startswith("PET_")}
    values |= defaults | plan.runtime.env
    variables = {name: Variable((_as_word(value),), exported=True) for name, value in values.items()}
    return Trace(batch=Shell(variables=variables), files=dict(scripts))


def _new_scripts(plan: Plan, trace: Trace) -> dict[str, Word]:
    workdir = Path(plan.launch.workdir or "")
    # The walk does not follow the current folder, so a script is looked for in each that was met, latest first.
    folders, scripts = [workdir], {}
    for command in trace.commands:
        for before, word in pairwise(command.words):
            is_option = before.text in _FOLDER_OPTIONS and word in command.wrappers
            if (is_option or before.text == "cd") and os.path.isdir(folders[-1] / word.text):
                folders.append(folders[-1] / word.text)
        if not (script := script_of(command)):
            continue
        # Of `$(dirname "$0")/train.sh`, the end is known.
        name = script.text if script.is_literal else UNKNOWN_MARK.split(script.text)[-1].lstrip("/")
        # A pipe is not opened: reading it would wait, and would take the job's input.
        path = next(filter(os.path.isfile, (folder / name for folder in reversed(folders))), None)
        # The walk itself passes over a file whose shebang names no shell.
        if path and path.suffix != ".py" and not trace.written_file(script) and (text := read_text(path)):
            scripts[trace.file_name(script)] = _as_word(text)
        if path and path.parent not in folders:
            folders.insert(0, path.parent)
    return scripts


def _as_word(text: str) -> Word:
    return Word.at(without_marks(text), 1)


def _defaults(plan: Plan, texts: list[Word]) -> dict[str, str]:
    """Return what `${NNODES:-1}` and its like come to. Scripts that were made for one machine are full of them."""
    defaults: dict[str, str] = {}
    for text in texts:
        for name, default in _WITH_DEFAULT.findall(text.text):
            is_set_later = OF_THE_JOB.fullmatch(name) or name in (plan.runtime.setup or "")
            is_given_to_env = any(word.startswith(f"{name}=") for word in plan.command)
            if not is_set_later and not is_given_to_env:
                defaults.setdefault(name, os.environ.get(name) or default)
    return defaults
