"""`resubmit` for a job that was a script of the user's."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from clusterq.base.findings import errors_in
from clusterq.cli.launch import submit_or_show
from clusterq.cli.options import SubmitOptions
from clusterq.cli.output import err, print_findings, print_findings_in, say
from clusterq.cli.submit_steps import warn_of_second_copy
from clusterq.plan.arguments import ArgumentChanges
from clusterq.runs.tracking import TrackedJob
from clusterq.services.script_rerun.rerun import ScriptRerun, whole_job

if TYPE_CHECKING:
    from clusterq.runs.record import Run


def resubmit_script(
    tracked: TrackedJob,
    job_id: str,
    flags: dict[str, Any],
    changes: ArgumentChanges,
    site: str | None,
    options: SubmitOptions,
    *,
    replaces: bool,
    same_code: bool,
) -> None:
    rerun = ScriptRerun.of(whole_job(tracked), job_id, same_code=same_code)
    if replaces:
        rerun = rerun.taking_its_place()
    rerun = rerun.with_flags(flags).with_argument_changes(changes)
    print_findings(rerun.notes)
    if not replaces:
        warn_of_second_copy(rerun.second_copy())
    checked = rerun.check()
    problems = [finding for finding in checked.findings if finding.severity != "note"]
    print_findings([finding for finding in problems if not finding.line])
    print_findings_in(
        Path(rerun.call.script or rerun.name), [finding for finding in problems if finding.line], err
    )
    say(f"In {rerun.call.folder}: {rerun.command_line}")

    def submit() -> "Run":
        run, told = rerun.submit(checked, site, force=options.force, replaces=replaces)
        print_findings(told)
        return run

    status = 1 if errors_in(checked.findings) else 0
    submit_or_show(checked.findings, status, {"script": checked.shown}, submit, options)
