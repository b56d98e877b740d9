"""The lines before the launch: modules, an environment and variables where they can be lifted, else set-up."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

from tree_sitter import Node

from clusterq.sbatch.importer.result import Imported
from clusterq.sbatch.script import Script
from clusterq.sbatch.shell.model import UNKNOWN_MARK, Assignment, Command

# The rendered script sets these itself.
RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT")
_PER_JOB = {*RENDEZVOUS, "RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"}
_WITHOUT_SIDE_EFFECTS = "scontrol hostname pwd expr echo head tail cut sed awk shuf".split()
_HARMLESS = ("test", "echo", "printf", "date", "set", "hostname", "pwd", "mkdir", "ulimit", "nvidia-smi", "")
# Activation reads these, or may set them.
_ACTIVATION_VARIABLE = re.compile(r".*(PATH|HOME|ROOT|DIR|DIRS|PREFIX)|(CONDA|MAMBA|MODULE|LMOD).*|CC|CXX")


class _Statement(NamedTuple):
    node: Node
    commands: list[Command]
    assignments: list[Assignment]


def import_preamble(script: Script, end: int, imported: Imported, *, replaced: set[str]) -> None:
    """Import the statements before `end`, which is the launch's.

    A plan first activates, then exports, then runs its set-up. A statement moves into one of the first two
    only while nothing above it could notice the move; the rest are kept as set-up. The `replaced` variables
    are left out, unless a kept line reads them.
    """
    commands: dict[int, list[Command]] = defaultdict(list)
    assignments: dict[int, list[Assignment]] = defaultdict(list)
    for command in script.trace.commands:
        commands[command.place.statement].append(command)
    for assignment in script.trace.assignments:
        assignments[assignment.place.statement].append(assignment)
    kept: list[_Statement] = []
    can_activate = can_export = True
    mentioned = set[str]()
    for index, node in enumerate(script.code.statements[:end]):
        own = commands[index]
        own_assignments = assignments[index]
        text = script.code.text(node)
        is_plain = (
            node.type == "command" and len(own) == 1 and not own[0].prefix and not own[0].place.background
        )
        if is_plain and can_activate and _take_activation(script, own[0], imported):
            continue
        names = {assignment.name for assignment in own_assignments}
        can_activate &= not any(map(_ACTIVATION_VARIABLE.fullmatch, names))
        if (
            can_export
            and _is_literal_export(node, own_assignments, text)
            and not names & (mentioned | replaced)
        ):
            for assignment in own_assignments:
                imported.set_variable(assignment.name, assignment.variable.value.text)
            continue
        kept.append(_Statement(node, own, own_assignments))
        mentioned |= set(re.findall(r"\w+", text))
        # Any other program may read a variable, or change what a later line does.
        programs = {command.name for command in own if not command.place.captured} - set(_HARMLESS)
        can_activate &= not programs
        can_export &= programs <= {"cd"}
    lines = _needed_lines(script, kept, replaced)
    if any(not re.match(r"set [-+]", line) for line in lines):
        imported.keys["runtime.setup"] = _as_setup(lines, script)


def _as_setup(lines: list[str], script: Script) -> str:
    """Return the lines as a plan's set-up, which runs in strict mode. They may not be written for that."""
    is_strict = re.fullmatch(r"set -[a-z]*e[a-z]*o pipefail", lines[0])
    if not is_strict:
        from_shebang = [
            f"set {word}" for word in script.source.interpreter[1:] if re.fullmatch(r"-[ex]+", word)
        ]
        lines = ["set +e +o pipefail", *from_shebang, *lines]
    return "\n".join([*lines, "set -eo pipefail\n"])


def _take_activation(script: Script, command: Command, imported: Imported) -> bool:
    """Put a `module load` or the activation of an environment into the plan, and tell whether it was one."""
    words = []
    for word in command.words:
        # A plan's paths may start with ~.
        is_in_home = script.is_variable(word.text[:1], "HOME")
        words.append(f"~{word.text[1:]}" if is_in_home else word.text)
    has_environment = any(f"runtime.{key}" in imported.keys for key in ("conda", "venv"))
    if has_environment or not all(words) or UNKNOWN_MARK.search("".join(words)):
        return False
    if words[:2] in (["module", "load"], ["module", "add"]) and not any(word[0] == "-" for word in words):
        imported.add("runtime.modules", *words[2:])
    elif "runtime.image" in imported.keys:
        return False
    elif len(words) == 3 and words[:2] in (["conda", "activate"], ["source", "activate"]):
        imported.keys["runtime.conda"] = words[2]
    elif len(words) == 2 and words[0] in ("source", ".") and words[1].endswith("/bin/activate"):
        if re.search("conda|forge", words[1]):
            return False
        imported.keys["runtime.venv"] = str(PurePosixPath(words[1]).parent.parent)
    else:
        return False
    return True


def _is_literal_export(node: Node, own_assignments: list[Assignment], text: str) -> bool:
    if node.type != "declaration_command" or not text.startswith("export"):
        return False
    if any(child.type != "variable_assignment" for child in node.named_children):
        return False
    variables = [assignment.variable for assignment in own_assignments]
    return all(len(variable.items) == 1 and variable.value.is_literal for variable in variables)


def _needed_lines(script: Script, kept: list[_Statement], replaced: set[str]) -> list[str]:
    """Return the lines that still have a use. Going backwards shows which variables a kept line reads."""
    lines: list[str] = []
    read: set[str] = set()
    may_be_sourced = False
    for node, own, own_assignments in reversed(kept):
        text = script.code.text(node)
        words = set(re.findall(r"\w+", text))
        only_assigns = own_assignments and all(_has_no_side_effect(command) for command in own)
        needed = False
        for assignment in own_assignments:
            is_spent = assignment.name in replaced or _is_read_by_script_only(assignment, may_be_sourced)
            if assignment.name in read or not is_spent:
                needed = True
        # It would print a value that the job no longer uses.
        misleads = (
            node.type == "command"
            and [command.name for command in own] == ["echo"]
            and words & replaced & _PER_JOB
        )
        if (only_assigns and not needed) or misleads:
            continue
        in_background = node.next_sibling and node.next_sibling.type == "&"
        lines.append(f"{text} &" if in_background else text)
        read |= words
        may_be_sourced |= any(command.sources_a_file for command in own)
    return lines[::-1]


def _has_no_side_effect(command: Command) -> bool:
    return command.name in (_WITHOUT_SIDE_EFFECTS if command.place.captured else ("", "test"))


def _is_read_by_script_only(assignment: Assignment, may_be_sourced: bool) -> bool:
    """Tell whether no program sees the variable. PATH and its like are exported already."""
    return not (
        assignment.variable.exported or may_be_sourced or _ACTIVATION_VARIABLE.fullmatch(assignment.name)
    )
