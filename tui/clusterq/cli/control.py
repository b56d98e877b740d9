"""`cancel`, `hold`, `release` and `requeue`, which differ only in their verb."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterq.base.errors import ClusterqError, SlurmUnreachable
from clusterq.cli import completion
from clusterq.cli.options import JsonFlag
from clusterq.cli.output import out, print_findings, print_json, print_problem, say

if TYPE_CHECKING:
    from clusterq.runs.tracking import TrackedJob
    from clusterq.services.job_control import Verb


ChainFlag = Annotated[
    bool, typer.Option("--chain", help="Also the other stages of its plan, and every job that comes after.")
]


def _jobs_argument(complete: Callable[[], list[tuple[str, str]]]) -> Any:
    return typer.Argument(
        metavar="JOB...",
        help="Job ids, names, run directories, or last.",
        show_default=False,
        autocompletion=complete,
    )


def cancel(
    references: Annotated[list[str], _jobs_argument(completion.jobs_to("cancel"))],
    chain: ChainFlag = False,
    json_output: JsonFlag = False,
) -> None:
    """Cancel jobs.

    Example: clusterq cancel 4711 4712
    """
    _act_on_each("cancel", references, json_output, chain=chain)


def hold(
    references: Annotated[list[str], _jobs_argument(completion.jobs_to("hold"))],
    chain: ChainFlag = False,
    json_output: JsonFlag = False,
) -> None:
    """Keep waiting jobs from starting, until you release them.

    Example: clusterq hold 4711 4712
    """
    _act_on_each("hold", references, json_output, chain=chain)


def release(
    references: Annotated[list[str], _jobs_argument(completion.jobs_to("release"))],
    chain: ChainFlag = False,
    json_output: JsonFlag = False,
) -> None:
    """Let held jobs start.

    Example: clusterq release 4711 4712
    """
    _act_on_each("release", references, json_output, chain=chain)


def requeue(
    references: Annotated[list[str], _jobs_argument(completion.jobs_to("requeue"))],
    json_output: JsonFlag = False,
) -> None:
    """Put jobs back in the queue, under the same ids. Each script starts again from its top.

    Example: clusterq requeue 4711
    """
    _act_on_each("requeue", references, json_output)


def _act_on_each(verb: "Verb", references: list[str], json_output: bool, *, chain: bool = False) -> None:
    from clusterq.runs.chain_links import is_in_chain
    from clusterq.runs.lookup import RunIndex
    from clusterq.runs.names import job_to_change
    from clusterq.services.job_control import RULES, act_on

    index, done_key = RunIndex(), RULES[verb].done.lower()
    results: list[dict[str, object]] = []
    changed: list[TrackedJob] = []
    status = 0
    if chain:
        references = _ids_in_chains(verb, references)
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
        changed += result.parts
        if not json_output:
            out.print(result.message, soft_wrap=True)
        if meant.namesakes:
            print_problem("warning", *meant.left_alone(reference))
    if any(part.run and is_in_chain(part.run) for part in changed):
        from clusterq.services.chains.overview import after_control

        print_findings(after_control(verb, changed))
    if json_output:
        print_json(results)
    raise typer.Exit(status)


def _ids_in_chains(verb: "Verb", references: list[str]) -> list[str]:
    """Return the jobs of these chains that the verb suits. The last come first, so that none starts meanwhile."""
    from clusterq.runs.chain_links import is_parked
    from clusterq.runs.names import job_to_change
    from clusterq.services.chains.overview import jobs_of_chain, renew_waits
    from clusterq.services.job_control import RULES
    from clusterq.services.jobs import find_and_record

    jobs = []
    for reference in references:
        jobs += jobs_of_chain(find_and_record(job_to_change(reference).reference)[0])
    if verb == "release":
        print_findings(renew_waits(jobs))
        jobs = [tracked for tracked in jobs if not is_parked(tracked.run)]
    ids = [tracked.job.parent_id for tracked in reversed(jobs) if RULES[verb].applies(tracked.job)]
    if not ids:
        say(f"No job of that chain is left to {verb}.")
    return list(dict.fromkeys(ids))
