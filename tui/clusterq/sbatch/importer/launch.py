"""Lifting the launch out of a script. Every doubt raises CannotImport, and the body is then kept."""

import re
from collections.abc import Sequence
from dataclasses import replace

from clusterq.sbatch.importer.container import take_apptainer
from clusterq.sbatch.importer.find_launch import drop_trailing_echoes, only_launch
from clusterq.sbatch.importer.known_text import known_text
from clusterq.sbatch.importer.preamble import RENDEZVOUS, import_preamble
from clusterq.sbatch.importer.result import CannotImport, Imported
from clusterq.sbatch.importer.srun import TASK_VARIABLES, take_ranks, take_step
from clusterq.sbatch.importer.torchrun import take_torchrun
from clusterq.sbatch.launchers import find_launcher
from clusterq.sbatch.script import Script
from clusterq.sbatch.shell.model import Command, Word


def import_launch(script: Script, imported: Imported) -> None:
    launch, program = only_launch(script)
    drop_trailing_echoes(script, launch, imported)
    _refuse_other_work(script, launch, program)
    _refuse_overridable(script, program)
    if take_apptainer(script, launch, imported):
        unwrapped = replace(launch, wrappers=())
        if program is launch:
            program = unwrapped
        launch = unwrapped
    replaced = set(RENDEZVOUS)
    if launcher := find_launcher(program):
        take_torchrun(script, launcher, imported)
    else:
        take_ranks(script, program, imported)
        replaced.update(TASK_VARIABLES)
    _refuse_stale_arguments(script, launcher.program if launcher else program.program, replaced)
    take_step(script, launch, imported)
    import_preamble(script, launch.place.statement, imported, replaced=replaced)
    for name, variable in (launch.prefix | program.prefix).items():
        if re.search(rf"\b{name}\b", imported.keys.get("runtime.setup", "")):
            raise CannotImport(f"{name} has another value in the launch than before it", launch.line)
        imported.set_variable(name, known_text(variable.value.text, script, imported))


def _refuse_other_work(script: Script, launch: Command, program: Command) -> None:
    for command in script.trace.commands:
        # The rendered script has traps of its own.
        if command.name in ("trap", "exec") and command.place.statement < launch.place.statement:
            raise CannotImport(f"it uses {command.name}", command.line)
        if command.shell is launch.inner and command is not program and command.name != "set":
            raise CannotImport("each task runs more than the program", command.line)
    if any(unknown.name.isdecimal() or unknown.name in ("@", "*", "#") for unknown in script.trace.unknowns):
        raise CannotImport("it reads its own name or arguments")


def _refuse_stale_arguments(script: Script, words: Sequence[Word], replaced: set[str]) -> None:
    """Refuse a program whose arguments hold a value that the plan sets anew."""
    for assignment in script.trace.assignments:
        if assignment.name not in replaced:
            continue
        lines = set(assignment.variable.value.lines)
        is_read = re.search(rf"\$\{{?{assignment.name}\b", script.source.text)
        if is_read and any(lines.intersection(word.lines) for word in words):
            raise CannotImport(
                f"its arguments hold {assignment.name}, which a plan sets itself", assignment.variable.line
            )


def _refuse_overridable(script: Script, program: Command) -> None:
    """Refuse a script that sources a file after it has set variables for the launch."""
    earliest = min(line for word in program.words for line in word.lines)
    for command in script.trace.commands:
        is_source = command.sources_a_file and earliest < command.line
        if is_source and not re.search(r"activate|conda\.sh|bashrc|profile", "".join(command.arguments[:1])):
            raise CannotImport("a sourced file may change the launch's variables", command.line)
