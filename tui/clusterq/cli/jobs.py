"""`jobs`, `logs`, `cancel` and `report`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from clusterq.base.errors import ClusterqError
from clusterq.base.units import format_duration
from clusterq.cli import completion
from clusterq.cli.options import JobArgument, JsonFlag
from clusterq.cli.output import (
    out,
    print_json,
    print_problem,
    print_table,
    say,
    state_text,
)

if TYPE_CHECKING:
    from clusterq.slurm.jobs import Job

_HEADINGS = (*"JOB NAME USER STATE PARTITION NODES GPUS TIME SUBMITTED".split(), "WHERE OR WHY")


def jobs(
    everyone: Annotated[
        bool, typer.Option("--all", help="Everyone's jobs in the queue, not only yours.")
    ] = False,
    days: Annotated[int, typer.Option(min=0, max=36500, help="How far back to list your ended jobs.")] = 7,
    json_output: JsonFlag = False,
) -> None:
    """List your jobs: those in the queue, then those that have ended.

    Example: clusterq jobs --days 30
    """
    from clusterq.actions.jobs import active_first, as_json
    from clusterq.runs.tracking import list_tracked

    found = active_first(
        list_tracked(
            everyone=everyone,
            days=days,
            on_damaged=lambda error: print_problem("warning", error.cause, error.fix),
        )
    )
    if json_output:
        print_json([as_json(tracked) for tracked in found])
    elif not found:
        say("No jobs. Start one with `clusterq submit`.")
    else:
        print_table(_HEADINGS, (_row(tracked.job) for tracked in found))


def _row(job: "Job") -> tuple[str | Text, ...]:
    return (
        job.id or "?",
        job.name,
        job.user,
        state_text(job.state),
        job.partition or "-",
        str(job.nodes),
        str(job.gpus),
        format_duration(job.elapsed) if job.elapsed else "-",
        time.strftime("%m-%dT%H:%M", time.localtime(job.submitted)) if job.submitted else "-",
        job.nodelist or job.reason,
    )


def logs(
    job: JobArgument,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends, and exit with its outcome.")
    ] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's lines.")] = None,
    stderr: Annotated[
        bool, typer.Option("--stderr", help="Only stderr, where it has a file of its own.")
    ] = False,
) -> None:
    """Print a job's log. It works for any Slurm job.

    Example: clusterq logs 4711 -f --rank 0
    """
    from clusterq.actions.watch import read_log
    from clusterq.cli import follow as following
    from clusterq.runs.tracking import find_job

    tracked = find_job(job)
    if follow:
        streams: following.Streams = ("stderr",) if stderr else ("stdout", "stderr")
        job_id = job if job.isdecimal() else tracked.job.id
        following.exit_with_outcome(following.follow(tracked, job_id, rank=rank, streams=streams))
        return
    path = tracked.log_path("stderr" if stderr else "stdout")
    if tracked.job.has_ended and not path.exists():
        raise ClusterqError(
            f"Job {tracked.job.id} ended as {tracked.job.state}, and there is no log at {path}."
        )
    if not path.exists():
        say(f"Job {tracked.job.id} is {tracked.job.state} and has no log yet. Add -f to wait for it.")
    for lines in read_log(tracked, "stderr" if stderr else "stdout"):
        following.print_lines(lines, rank)
    if not stderr and tracked.log_path("stderr") != path:
        say("This job's stderr has a file of its own; see it with --stderr.")


def cancel(
    references: Annotated[
        list[str],
        typer.Argument(
            metavar="JOB...", help="Job ids.", show_default=False, autocompletion=completion.job_ids
        ),
    ],
    json_output: JsonFlag = False,
) -> None:
    """Cancel jobs.

    Example: clusterq cancel 4711 4712
    """
    from clusterq.actions import jobs as actions

    results = []
    for reference in references:
        job = actions.cancel(reference).job
        results.append({"job_id": job.id, "cancelled": not job.has_ended})
        if not json_output:
            out.print(
                f"Job {job.id} had already ended as {job.state}."
                if job.has_ended
                else f"Cancelled job {reference}"
            )
    if json_output:
        print_json(results)


def report(job: JobArgument, json_output: JsonFlag = False) -> None:
    """Show a quantization's result.

    Example: clusterq report 4711 --json
    """
    from clusterq.actions.jobs import read_report, with_estimate
    from clusterq.runs.tracking import find_job

    tracked = find_job(job)
    content = read_report(tracked)
    if json_output:
        print_json(content)
    else:
        from clusterq.actions.report_view import report_view

        out.print(report_view(with_estimate(content, tracked)))
