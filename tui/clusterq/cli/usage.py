"""`usage`."""

from typing import Annotated

import typer

from clusterq.base.errors import BadInput
from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import out, print_json

WaitingJobArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[JOB]",
        help="Only this waiting job.",
        show_default=False,
        autocompletion=completion.jobs_to("hold"),
    ),
]
MonthsOption = Annotated[
    int, typer.Option(metavar="N", min=1, max=120, help="The months of GPU hours, up to this one.")
]


def usage(job: WaitingJobArgument = None, months: MonthsOption = 6, json_output: JsonFlag = False) -> None:
    """Show your jobs' priority and place in the queue, your fair share, limits with their use, and GPU hours.

    Example: clusterq usage --months 12
    """
    from clusterq.services.jobs import find_and_record
    from clusterq.services.queue_place import report_on_job
    from clusterq.services.usage import read_usage_report
    from clusterq.views.usage import job_view, usage_view

    if job is None:
        report = read_usage_report(months)
        as_json, view = report.as_json(), usage_view(report)
    else:
        parts = find_and_record(job)
        waiting = [part.job for part in parts if part.job.state == "PENDING"]
        if not waiting:
            raise BadInput(
                f"Job {parts[0].job.id} is {parts[0].job.state}, so it has no place in the queue.",
                "`clusterq top` shows what a job uses, and `clusterq usage` what you do.",
            )
        of_job = report_on_job(waiting[0])
        as_json, view = of_job.as_json(), job_view(of_job)
    if json_output:
        print_json(as_json)
    else:
        out.print(view)
