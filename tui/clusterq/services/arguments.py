"""Changing single arguments of a job that is run again."""

import shlex
from dataclasses import replace

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding
from clusterq.plan.arguments import RULE, ArgumentChanges, change_arguments, change_in_shell
from clusterq.plan.command_line import are_arguments
from clusterq.plan.secrets import redact
from clusterq.plan.storage import Values


def take_changes(flags: Values, named: list[str] | None, dropped: list[str] | None) -> ArgumentChanges:
    """Return the changes. What followed -- is taken out of the flags if it is arguments, and no whole command."""
    changes = ArgumentChanges((), named or (), dropped or ())
    if are_arguments(flags.get("command", [])):
        return replace(changes, typed=flags.pop("command"))
    return changes


def with_changes(values: Values, changes: ArgumentChanges) -> tuple[Values, list[Finding]]:
    """Return a plan's values with its program's arguments changed, and notes that say how."""
    if not changes:
        return values, []
    if values.get("command"):
        command, notes = change_arguments(values["command"], changes)
        notes.append(Finding(RULE, "note", f"It runs: {redact(shlex.join(command))}"))
        return values | {"command": command}, notes
    if values.get("body"):
        body, notes = change_in_shell(values["body"], changes)
        return values | {"body": body}, notes
    raise BadInput(
        "The job runs no command of yours, so it has no arguments to change.",
        "Give clusterq's own flags, before any --, as in --recipe w4a16 or --set KEY=VALUE.",
    )
