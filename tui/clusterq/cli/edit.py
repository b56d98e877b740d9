"""`edit`."""

from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from clusterq.cli.options import JobArgument, JsonFlag
from clusterq.cli.output import out, print_findings, print_json, print_problem, say
from clusterq.cli.plan_flags import with_plan_flags
from clusterq.plan.editable import EDITABLE

DryRunFlag = Annotated[
    bool, typer.Option("--dry-run", help="Check, say what would change, and change nothing.")
]
ForceFlag = Annotated[bool, typer.Option("--force", help="Change it even if checks fail.")]


@partial(with_plan_flags, only=lambda flag: flag.key in EDITABLE, has_defaults=False)
def edit(
    flags: dict[str, Any],
    job: JobArgument,
    dry_run: DryRunFlag = False,
    force: ForceFlag = False,
    json_output: JsonFlag = False,
) -> None:
    """Change a waiting job in place, so that it keeps its id and its place in the queue.

    Example: clusterq edit 4711 -t 2h -p all --gpus-per-node 4
    """
    from clusterq.base.text import printable
    from clusterq.runs.names import job_to_change
    from clusterq.services.editing.apply import apply_edit
    from clusterq.services.editing.prepare import as_changes, prepare_edit
    from clusterq.services.editing.targets import named_id, with_noun
    from clusterq.services.jobs import find_and_record

    asked, meant = as_changes(flags), job_to_change(job)
    parts = find_and_record(meant.reference)
    edit = prepare_edit(parts, named_id(meant.reference, parts), asked, force=force)
    print_findings(edit.findings)
    status = 0 if force else edit.exit_status
    findings = list(edit.findings)
    if not status and not dry_run:
        notes = apply_edit(edit)
        print_findings(notes)
        findings += notes
    if json_output:
        changed = (
            {"changed": {}, "before": {}} if status else {"changed": edit.changed, "before": edit.before}
        )
        print_json({"job_id": edit.job_id, **changed, "findings": [asdict(finding) for finding in findings]})
    elif status:
        say("Nothing was changed. Mend the errors, or add --force.")
    elif not edit.updates:
        out.print(f"Job {edit.job_id} already asks for that.", soft_wrap=True)
    else:
        verb = "Would change" if dry_run else "Changed"
        out.print(f"{verb} {with_noun(edit.job_id, edit.parts)}:", soft_wrap=True)
        for name, change in edit.in_words():
            out.print(printable(f"  {name}: {change}"), soft_wrap=True)
    if meant.namesakes:
        print_problem("warning", *meant.left_alone(job))
    raise typer.Exit(status)
