"""`why`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from clusterq.base.errors import ClusterqError
from clusterq.base.text import printable
from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import err, out, print_json, print_problem

if TYPE_CHECKING:
    from clusterq.explain.diagnosis import Diagnosis
    from clusterq.runs.tracking import TrackedJob

_UNWRAPPED = 10_000


def why(
    reference: Annotated[
        str,
        typer.Argument(
            autocompletion=completion.job_ids,
            metavar="JOB|LOGFILE",
            help="A job id or name, last, a run directory, or a log.",
            show_default=False,
        ),
    ],
    json_output: JsonFlag = False,
) -> None:
    """Say why a job waits or failed, and what to do. It works for any Slurm job, and for a log alone.

    Example: clusterq why 4711
    """
    from clusterq.services import why as service
    from clusterq.services.jobs import lost_runs
    from clusterq.services.queue_place import report_on_job

    found, tracked = service.why(reference)
    if tracked and (lost := lost_runs(reference, tracked)):
        found = found.with_notes(lost)
    queue = None
    if tracked and tracked.job.state == "PENDING":
        with suppress(ClusterqError):
            queue = report_on_job(tracked.job)
    if json_output:
        print_json(service.as_json(found, tracked) | {"queue": queue.as_json() if queue else None})
        return
    if queue and queue.places and queue.places[0].place:
        found = found.with_notes(queue.places[0].as_sentence())
    print_diagnosis(found, tracked, out)


def print_why_it_failed(parts: list["TrackedJob"]) -> None:
    """Explain a failure at the end of a --follow, whose exit status stays the job's whatever happens here."""
    from clusterq.services.why import why_parts

    try:
        print_diagnosis(*why_parts(parts), err)
    except ClusterqError as error:
        print_problem("warning", error.cause, error.fix)


def print_diagnosis(found: "Diagnosis", tracked: "TrackedJob | None", console: Console) -> None:
    from clusterq.services.editing.remedies import edit_line
    from clusterq.services.why import resubmit_line
    from clusterq.views.diagnosis import diagnosis_view

    if console.is_terminal:
        console.print(diagnosis_view(found), soft_wrap=False)
    else:
        # In a pipe or a file, a wrapped line of evidence would be lost to grep.
        lines = console.render_lines(
            diagnosis_view(found), console.options.update_width(_UNWRAPPED), pad=False
        )
        for line in lines:
            text = "".join(part.text for part in line)
            console.file.write(text.rstrip() + "\n")
    if tracked and found.remedy and found.remedy.is_in_place:
        console.print(
            printable(f"Keep its place in the queue, and run it {found.remedy.description}:"), soft_wrap=True
        )
        console.print(printable(f"  {edit_line(tracked, found.remedy)}"), soft_wrap=True)
    elif tracked and found.remedy:
        console.print(printable(f"Run it again {found.remedy.description}:"), soft_wrap=True)
        console.print(printable(f"  {resubmit_line(tracked, found.remedy)}"), soft_wrap=True)
