"""`shell`."""

import functools
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clusterq.base.errors import BadInput
from clusterq.cli import completion
from clusterq.cli.options import SiteOption
from clusterq.cli.output import err, print_findings, say
from clusterq.cli.plan_flags import with_plan_flags
from clusterq.cli.why import print_why_it_failed
from clusterq.plan.flags import Flag

if TYPE_CHECKING:
    from clusterq.services.shell.session import Session
    from clusterq.services.shell.signals import Endings

JobToEnter = Annotated[
    str | None,
    typer.Argument(
        metavar="[JOB]",
        help="A running job: its id, name or run directory, or `last`. Without one, an allocation is made.",
        show_default=False,
        autocompletion=completion.job_ids,
    ),
]
NodeOption = Annotated[
    str | None,
    typer.Option(metavar="NAME|N", help="The node, by name or counted from 0. Default: the job's first."),
]
WaitFlag = Annotated[bool, typer.Option("--wait", help="Wait for a JOB that is still in the queue.")]
LikeOption = Annotated[
    str | None,
    typer.Option(
        metavar="JOB",
        help="Make an allocation with that job's resources and environment.",
        autocompletion=completion.job_ids,
    ),
]
ForceFlag = Annotated[bool, typer.Option("--force", help="Ask for the allocation even if checks fail.")]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Check the allocation, and ask for nothing.")]

_ONLY_FOR_BATCH_JOBS = ("resources.array", "resources.output", "resources.error")


def _suits_an_allocation(flag: Flag) -> bool:
    if flag.key in ("name", "launch.workdir", "launch.agent"):
        return True
    return flag.key.startswith(("resources.", "runtime.")) and flag.key not in _ONLY_FOR_BATCH_JOBS


@functools.partial(with_plan_flags, only=_suits_an_allocation)
def shell(
    flags: dict[str, Any],
    job: JobToEnter = None,
    node: NodeOption = None,
    wait: WaitFlag = False,
    like: LikeOption = None,
    site: SiteOption = None,
    dry_run: DryRunFlag = False,
    force: ForceFlag = False,
) -> None:
    """Open a shell, or run the command after --, in a running job's environment or in a new allocation.

    Example: clusterq shell 4711 --node 1

    Example: clusterq shell --gpus 2 -t 30m -- nvidia-smi
    """
    from clusterq.services.shell.session import EndedEarly, Session
    from clusterq.services.shell.signals import Endings, Signalled
    from clusterq.views.shell import ConsoleProgress

    command = flags.pop("command", [])
    if job is not None:
        # srun's own flag for a node.
        node = node or flags.get("resources", {}).pop("nodelist", None)
        if any(flags.values()) or like or site or dry_run or force:
            raise BadInput(
                f"Job {job} has its resources and environment already, and takes only --node and --wait.",
                f"Leave the other flags out or, for a new allocation like it, write --like {job}. "
                "A command goes after --.",
            )
    session = Session(ConsoleProgress(err), node, command, wait)
    try:
        with Endings() as endings:
            if job is not None:
                status = _enter(job, session)
            else:
                status = _allocate(flags, like, site, session, endings, dry_run=dry_run, force=force)
    except Signalled as ending:
        status = 128 + ending.number
    except EndedEarly as error:
        if error.tracked.job.state not in ("COMPLETED", "CANCELLED"):
            print_why_it_failed([error.tracked])
        raise
    raise typer.Exit(status)


def _enter(job: str, session: "Session") -> int:
    from clusterq.services.jobs import find_and_record

    parts = find_and_record(job)
    running = [part.job.id for part in parts if part.job.state == "RUNNING"]
    if len(running) > 1:
        say(f"Of the {len(running)} that run, this is {running[0]}. Name another as in {running[1]}.")
    return session.enter(parts[0])


def _allocate(
    flags: dict[str, Any],
    like: str | None,
    site: str | None,
    session: "Session",
    endings: "Endings",
    *,
    dry_run: bool,
    force: bool,
) -> int:
    from clusterq.plan.profile import load_profile
    from clusterq.services.jobs import find_and_record
    from clusterq.services.planning import Planner
    from clusterq.services.shell.allocation import allocate_and_enter, allocation_values, require_node

    planner = Planner(load_profile(site))
    values = allocation_values(flags, find_and_record(like)[0] if like else None)
    checked = planner.check(values, thorough=force or dry_run)
    print_findings(checked.findings)
    require_node(checked, session.node)
    if checked.exit_status and not force:
        say("Nothing was allocated. Mend the errors, or add --force.")
        return checked.exit_status
    if dry_run:
        say(checked.summary)
        return 0
    return allocate_and_enter(planner, checked, session, endings, force=force)
