"""Rules on whether the warning that --signal asks for reaches the program, or the trap that waits for it."""

import re
import signal
from collections.abc import Iterator

from clusterq.base.findings import Finding
from clusterq.sbatch.script import Script, is_setup_command
from clusterq.sbatch.shell.model import Command

_REQUEST = re.compile(r"(?i)(?:([BR]{1,2}):)?(\w+)(?:@\d+)?")


def _number(name: str) -> int | None:
    if name.isdecimal():
        return int(name[:3])
    return signal.Signals.__members__.get(f"SIG{name.upper().removeprefix('SIG')}")


def warning_signal(script: Script) -> Iterator[Finding]:
    request = _REQUEST.fullmatch(script.request.value("signal") or "")
    number = _number(request[2]) if request else None
    if not request or not number or not script.source.is_shell or script.has_hidden_shell:
        return
    batch = [command for command in script.trace.commands if not command.shell.parent]
    all_traps = [command for command in batch if command.name == "trap"]
    traps = [trap for trap in all_traps if number in map(_number, trap.arguments[1:])]
    work = [command for command in script.work if not command.shell.parent]
    line, name = script.request.options["signal"].line or 1, request[2]
    if "B" in (request[1] or "").upper():
        cause = _lost_in_batch_shell(name, batch, traps, work)
    else:
        cause = _lost_without_steps(script, name, traps, work)
    if cause:
        message, fix = cause
        yield Finding("signal-lost", "warning", message, fix, line)


def _lost_without_steps(
    script: Script, name: str, traps: list[Command], work: list[Command]
) -> tuple[str, str] | None:
    # An empty trap ignores the signal, and waits for nothing.
    if traps and traps[-1].arguments[0]:
        message = (
            f"Without B:, {name} goes to the steps only, so the trap on line {traps[-1].line} never runs."
        )
        return message, f"Write --signal=B:{name}@..., run the work with &, and `wait` for it."
    # Another script may hold the srun.
    hides_steps = any(command.name.endswith("sh") and not command.inner for command in work)
    if work and not hides_steps and not script.working_steps:
        message = f"Without B:, {name} goes to the steps only, and the script starts none."
        return message, "Start the program with srun."
    return None


def _lost_in_batch_shell(
    name: str, batch: list[Command], traps: list[Command], work: list[Command]
) -> tuple[str, str] | None:
    replaces_the_shell = any(command.words and command.words[0].text == "exec" for command in work)
    if not work or replaces_the_shell:
        return None
    if not traps:
        message = f"With B:, {name} goes to the batch shell only, which has no trap for it. The program is not told."
        return message, "Remove B: and start the program with srun, or trap the signal and pass it on."
    is_waited_for = any(command.place.background and not is_setup_command(command) for command in batch)
    if not is_waited_for and traps[-1].arguments[0]:
        message = f"bash runs the trap for {name} only after the command on line {work[-1].line} has ended."
        return message, 'End that line with &, and follow it with `wait "$!"`.'
    return None
