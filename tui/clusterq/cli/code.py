"""`code`."""

import sys
from typing import Annotated

import typer

from clusterq.base.errors import BadInput
from clusterq.cli.options import JobArgument, JsonFlag
from clusterq.cli.output import out, print_json, say


def code(
    reference: JobArgument,
    diff: Annotated[bool, typer.Option("--diff", help="Print the uncommitted changes, as a patch.")] = False,
    packages: Annotated[bool, typer.Option("--packages", help="Print the installed packages.")] = False,
    json_output: JsonFlag = False,
) -> None:
    """Show what code a job runs: its commit, its uncommitted changes, its frozen copy and its packages.

    Example: clusterq code last --diff
    """
    from clusterq.services.code import code_of
    from clusterq.services.jobs import find_and_record
    from clusterq.views.code import package_lines, patch_view, summary_view

    if diff and packages:
        raise BadInput("--diff and --packages each print one thing.", "Give one, or --json for both.")
    tracked = find_and_record(reference)[0]
    found = code_of(tracked)
    if json_output:
        print_json({"job_id": tracked.job.id, **found.as_json()})
    elif packages:
        for line in package_lines(found):
            out.print(line, soft_wrap=True)
    elif not diff:
        out.print(summary_view(found))
    elif not found.diff:
        say("Everything was committed." if found.record.commit else "The code was not in a git work tree.")
    elif out.is_terminal:
        out.print(patch_view(found.diff), soft_wrap=True)
    else:
        sys.stdout.buffer.write(found.record.patch())
