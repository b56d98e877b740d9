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
ArgOption = Annotated[
    list[str] | None,
    typer.Option(
        "--arg",
        metavar="NAME=VALUE",
        help="Change or add one argument of your program. So does -- --lr 1e-4. Repeatable.",
    ),
]
DropArgOption = Annotated[
    list[str] | None,
    typer.Option("--drop-arg", metavar="NAME", help="Remove one argument of your program. Repeatable."),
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


@dataclass(frozen=True)
class SubmitOptions:
    """The flags that say how to submit, as opposed to what."""

    dry_run: bool
    force: bool
    follow: bool
    json_output: bool
