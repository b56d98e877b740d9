"""Arguments and options that several commands take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from clusterq.cli import completion

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JobArgument = Annotated[
    str,
    typer.Argument(
        metavar="JOB",
        help="A job id, a run directory, a name for its latest job, or last.",
        show_default=False,
        autocompletion=completion.job_ids,
    ),
]
ScriptArgument = Annotated[
    Path, typer.Argument(metavar="SCRIPT", help="An sbatch script.", show_default=False)
]
TemplateOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Start from one of `clusterq templates`.", autocompletion=completion.templates
    ),
]
SiteOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE",
        help="The site profile. Default: $CLUSTERQ_SITE.",
        autocompletion=completion.sites,
    ),
]

DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Check, print the script, and submit nothing.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Submit even if checks fail.")]
FollowFlag = Annotated[
    bool, typer.Option("--follow", "-f", help="Stream the log, and exit with the job's outcome.")
]


@dataclass(frozen=True)
class SubmitOptions:
    """The flags that say how to submit, as opposed to what."""

    dry_run: bool
    force: bool
    follow: bool
    json_output: bool
