"""`report`."""

from typing import Annotated

import typer

from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import (
    out,
    print_json,
)

_JobOrFolder = Annotated[
    str,
    typer.Argument(
        metavar="JOB",
        help="A job id or name, last, a run directory, or an export's folder.",
        show_default=False,
        autocompletion=completion.job_ids,
    ),
]


def report(job: _JobOrFolder, json_output: JsonFlag = False) -> None:
    """Show a quantization's result.

    Example: clusterq report 4711 --json
    """
    from clusterq.services.reports import find_report

    content, tracked = find_report(job)
    if json_output:
        print_json(content.json)
    else:
        from clusterq.services.jobs import with_estimate
        from clusterq.views.report import report_view

        out.print(report_view(with_estimate(content, tracked) if tracked else content))
