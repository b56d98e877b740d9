"""`cancel`, `hold`, `release` and `requeue`, which differ only in their verb."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterq.base.errors import ClusterqError, SlurmUnreachable
from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import out, print_json, print_problem

if TYPE_CHECKING:
    from clusterq.services.job_control import Verb


def _jobs_argument(complete: Callable[[], list[tuple[str, str]]]) -> Any:
    return typer.Argument(
        metavar="JOB...",
        help="Job ids, names, run directories, or last.",
        show_default=False,
        autocompletion=complete,
    )


def cancel(
    references: Annotated[list[str], _jobs_argument(completion.jobs_to("cancel"))],
    json_output: JsonFlag = False,
) -> None:
    """Cancel jobs.

    Example: clusterq cancel 4711 4712
    """
    _act_on_each("cancel", references, json_output)


def hold(
    references: Annotated[list[str], _jobs_argument(completion.jobs_to("hold"))],
    json_output: JsonFlag = False,
) -> None:
    """Keep waiting jobs from starting, until you release them.

    Example: clusterq hold 4711 4712
    """
    _act_on_each("hold", references, json_output)


def release(
    references: Annotated[list[str], _jobs_argument(completion.jobs_to("release"))],
    json_output: JsonFlag = False,
) -> None:
    """Let held jobs start.

    Example: clusterq release 4711 4712
    """
    _act_on_each("release", references, json_output)


def requeue(
    references: Annotated[list[str], _jobs_argument(completion.jobs_to("requeue"))],
    json_output: JsonFlag = False,
) -> None:
    """Put jobs back in the queue, under the same ids. Each script starts again from its top.

    Example: clusterq requeue 4711
    """
    _act_on_each("requeue", references, json_output)


def _act_on_each(verb: "Verb", references: list[str], json_output: bool) -> None:
    from clusterq.runs.lookup import RunIndex
    from clusterq.runs.names import job_to_change
    from clusterq.services.job_control import RULES, act_on

    index, done_key = RunIndex(), RULES[verb].done.lower()
    results: list[dict[str, object]] = []
    status = 0
    for reference in references:
        try:
            meant = job_to_change(reference)
            result = act_on(verb, meant.reference, index)
        except SlurmUnreachable:
            raise
        except ClusterqError as error:
            # One mistyped id must not leave the other jobs holding their GPUs.
            print_problem("error", error.cause, error.fix)
            results.append({"job_id": reference, done_key: False})
            status = max(status, error.exit_status)
            continue
        results.append({"job_id": result.job_id, done_key: result.changed})
        if not json_output:
            out.print(result.message, soft_wrap=True)
        if meant.namesakes:
            print_problem("warning", *meant.left_alone(reference))
    if json_output:
        print_json(results)
    raise typer.Exit(status)
