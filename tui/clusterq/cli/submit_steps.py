"""The steps that the submits of a job, a sweep and a chain have in common."""

from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console

from clusterq.cli.options import SubmitOptions
from clusterq.cli.output import err, out, print_json, print_problem, say

if TYPE_CHECKING:
    from clusterq.runs.record import Run
    from clusterq.runs.tracking import TrackedJob
    from clusterq.services.checked import Checked


def stop_unless_forced(status: int, result: dict[str, Any], options: SubmitOptions) -> None:
    """End the command if its checks failed with this status. `result` is what --json then prints."""
    if not status:
        return
    if options.force:
        say("Submitting all the same, because of --force.")
        return
    if options.json_output:
        print_json(result)
    else:
        say("Nothing was submitted. Mend the errors, or add --force.")
    raise typer.Exit(status)


def script_and_plan(checked: "Checked", options: SubmitOptions) -> dict[str, Any]:
    """Return what a dry run shows."""
    if checked.holds_credential and not options.force:
        return {"script": "", "plan": None}
    return {"script": checked.draft.script, "plan": checked.draft.plan.model_dump(exclude_none=True)}


def console_for_ids(options: SubmitOptions) -> Console:
    """Return stdout, unless JSON or the log is to have it alone."""
    return err if options.json_output or options.follow else out


def go_where_it_runs(run: "Run") -> None:
    from clusterq.runs.tracking import go_to_cluster_of

    if go_to_cluster_of(run):
        say(f"It is on another cluster. To see it later: export SLURM_CLUSTERS={run.cluster}")


def follow_submitted(runs: list["Run"], job_id: str, options: SubmitOptions) -> "list[TrackedJob] | None":
    """Print the log of a job or sweep until it ends. Return the ended jobs, or None if the user detached."""
    from clusterq.cli.follow import ReaderLeft, follow, noun_for
    from clusterq.runs.tracking import just_submitted

    try:
        return follow(list(map(just_submitted, runs)), job_id, console=err if options.json_output else out)
    except ReaderLeft:
        say(f"Nothing reads its log any more; {noun_for(job_id)} {job_id} goes on.")
        raise typer.Exit(1) from None


def warn_of_second_copy(sentence: str) -> None:
    if sentence:
        print_problem("warning", sentence, "With --replace, the new job takes its place.")
