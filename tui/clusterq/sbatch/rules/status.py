"""Rules on whether a failure of the work becomes a failure of the job."""

import re
from collections.abc import Iterator
from itertools import dropwhile

from clusterq.base.findings import Finding
from clusterq.sbatch.launchers import find_launcher
from clusterq.sbatch.script import Script, is_setup_command
from clusterq.sbatch.shell.model import Command

_MAX_SHELLS = 50
_CANNOT_FAIL = "pwd date hostname dirname basename echo whoami id expr nproc shuf".split()


def lost_exit_code(script: Script) -> Iterator[Finding]:
    if script.trace.unclear_line:
        return
    # In each shell the last piece of work counts, and a step counts for more than what follows it.
    last = {command.shell: command for command in script.work}
    last |= {command.shell: command for command in script.work if command.own_step}
    for command in list(last.values())[-_MAX_SHELLS:]:
        later = _later_in_same_shell(script, command)
        if cause := _how_it_is_lost(script, command, later):
            how, fix = cause
            name = command.own_step.tool if command.own_step else script.trace.as_written(command.name)
            outcome = "the task still succeeds" if command.shell.parent else "the job still ends as COMPLETED"
            message = f"If {name} fails, {outcome}: {how}."
            yield Finding("exit-code-lost", "warning", message, fix, command.line)


def _later_in_same_shell(script: Script, command: Command) -> list[Command]:
    """Return the commands that may run after this one, and so set the shell's status."""
    commands = script.trace.commands
    later = []
    for other in commands[commands.index(command) + 1 :]:
        can_follow = not other.place.captured and not other.place.excludes(command.place)
        if other.shell is command.shell and can_follow:
            later.append(other)
    return later


def _how_it_is_lost(script: Script, command: Command, later: list[Command]) -> tuple[str, str] | None:
    """Return how the command's exit status is lost, and the fix, or None if it may be passed on.

    A shell ends with the status of its last command. An earlier failure counts only under `set -e`,
    or if the script keeps the status and exits with it. A pipe, `&` or a test each hide it in their own way.
    """
    if command.words[0].text == "exec" and not command.place.piped:
        return None
    if command.place.piped and "pipefail" not in command.options:
        if "PIPESTATUS" in script.source.text:
            return None
        strict = "-o pipefail" if "errexit" in command.options else "-eo pipefail"
        return "a pipeline has the status of its last command", f"Put `set {strict}` above it."
    if command.place.background:
        waits = [other for other in later if other.name == "wait"]
        if waits and not any(wait.arguments for wait in waits) and not _can_fail_on_purpose(later):
            return f"the bare `wait` on line {waits[0].line} returns 0", 'Keep $! and use `wait "$pid"`.'
        return None
    # A stray option is a broken continuation, which has a rule of its own.
    if _traps_errors(script) or any(other.name.startswith("--") for other in later):
        return None
    if command.place.tested:
        return _lost_in_test(command, later)
    if "errexit" in command.options:
        return None
    # The rest of its own pipeline is no follower.
    if command.place.piped:
        later = list(dropwhile(lambda other: other.place.piped, later))[1:]
    # Without srun or a launcher to mark the main work, it may as well be whatever follows.
    is_main = command.own_step or find_launcher(command) or all(map(is_setup_command, later))
    if not later or not is_main or _passes_status_on(script, later):
        return None
    return (
        f"the script goes on, and its status is that of line {later[-1].line}",
        "Put `set -e` at the top, or keep `status=$?` and end with `exit $status`.",
    )


def _lost_in_test(command: Command, later: list[Command]) -> tuple[str, str] | None:
    """Judge a command whose status is tested. `|| true` is meant, and an unknown command may end the script."""
    if command.place.tested == "&&":
        later = [other for other in later if len(other.place.branches) <= len(command.place.branches)]
    if (
        command.place.looped
        or not later
        or later[0].name in ("true", ":")
        or not all(map(is_setup_command, later))
    ):
        return None
    if any(other.name in ("exit", "return", "test") and other.arguments != ["0"] for other in later):
        return None
    return (
        "its status is tested, and nothing ends the script with it",
        "Add `exit 1` where the failure is handled.",
    )


def _passes_status_on(script: Script, later: list[Command]) -> bool:
    def reads_status(command: Command) -> list[int]:
        unknowns = script.trace.unknowns_in("".join(word.text for word in command.words))
        return [unknown.line for unknown in unknowns if unknown.name in ("?", "PIPESTATUS")]

    if later[0].name in ("exit", "return") and later[0].arguments != ["0"]:
        return True
    # `exit $?` further down passes on the status of whatever came just before it.
    deliberate = [other for other in later if reads_status(other) != [other.line] or other.name != "exit"]
    ends_in_test = later[-1].name == "test" and reads_status(later[-1])
    return bool(ends_in_test) or _can_fail_on_purpose(deliberate)


def _can_fail_on_purpose(commands: list[Command]) -> bool:
    for command in commands:
        gives_a_status = command.name in ("exit", "return") and command.arguments not in ([], ["0"])
        if gives_a_status or command.name == "false":
            return True
    return False


def _traps_errors(script: Script) -> bool:
    return any(command.name == "trap" and "ERR" in command.arguments for command in script.trace.commands)


def abandoned_step(script: Script) -> Iterator[Finding]:
    last = script.steps[-1] if script.steps and not script.trace.unclear_line else None
    if last and last.place.background and not last.shell.parent:
        later = _later_in_same_shell(script, last)
        if all(other.name in ("", "echo", "date", "tee", "exit") for other in later):
            message = (
                "srun runs in the background and nothing waits for it, so the job ends at once and kills it."
            )
            yield Finding(
                "missing-wait", "error", message, 'Remove the &, or end with `wait "$!"`.', last.line
            )


def hidden_failures(script: Script) -> Iterator[Finding]:
    for assignment in script.trace.assignments:
        if not assignment.declared or "errexit" not in script.trace.commands[assignment.position].options:
            continue
        for unknown in script.trace.unknowns_in(assignment.variable.value.text, deep=False):
            is_own = unknown.line == assignment.variable.line and re.match(r"\$\((?!\()|`", unknown.written)
            if is_own and unknown.name not in _CANNOT_FAIL:
                program = unknown.name or "the command"
                message = f"If {program} fails, `set -e` does not notice: the declaration succeeds."
                fix = f"Assign {assignment.name} first, and export it on the next line."
                yield Finding("masked-failure", "note", message, fix, unknown.line)
    for command in script.trace.commands:
        loads = command.name == "module" and command.arguments[:1] == ["load"]
        if loads and "errexit" not in command.options and not command.place.tested:
            message = "If a module cannot be loaded, the script carries on without it."
            yield Finding("unchecked-setup", "note", message, "Add `|| exit`, or `set -e`.", command.line)
            break
