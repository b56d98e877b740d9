"""`logs`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clusterq.base.errors import ClusterqError
from clusterq.cli.options import JobArgument
from clusterq.cli.output import (
    out,
    print_problem,
    say,
)

if TYPE_CHECKING:
    from clusterq.runs.tracking import Stream, TrackedJob
    from clusterq.services.watch import Tail
    from clusterq.slurm.jobs import Job


def logs(
    job: JobArgument,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends, and exit with its outcome.")
    ] = False,
    tail: Annotated[
        int | None,
        typer.Option(
            "--tail", "-n", min=0, metavar="N", help="Only the last N lines; with -f, then the new ones."
        ),
    ] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's lines.")] = None,
    stderr: Annotated[
        bool, typer.Option("--stderr", help="Only stderr, where it has a file of its own.")
    ] = False,
) -> None:
    """Print a job's log. It works for any Slurm job.

    Example: clusterq logs last -f --tail 20 --rank 0
    """
    from clusterq.cli import follow as following
    from clusterq.runs.lookup import id_meant, require_known_state
    from clusterq.services.jobs import find_and_record, group_meant
    from clusterq.services.watch import Tail

    last = None if tail is None else Tail(tail, rank)
    parts = find_and_record(job)
    stream: Stream = "stderr" if stderr else "stdout"
    # Whoever reads only the start, as `head` does, has had what they asked for.
    with suppress(following.ReaderLeft):
        if follow:
            require_known_state(parts)
            _warn_of_other_jobs_lines(parts[0], stream)
            streams: tuple[Stream, ...] = ("stderr",) if stderr else ("stdout", "stderr")
            ended = following.follow(
                parts,
                group_meant(job, parts) or id_meant(job, parts[0]),
                rank=rank,
                streams=streams,
                tail=last,
            )
            following.exit_with_outcome(ended)
        else:
            _print_log(parts, stream, rank, last)


def _warn_of_other_jobs_lines(tracked: "TrackedJob", stream: "Stream") -> None:
    from clusterq.runs.own_lines import own_lines

    if tracked.job.state == "PENDING":
        return
    caveat = own_lines(tracked, tracked.log_path(stream)).caveat
    if caveat:
        print_problem("warning", caveat)


def _print_log(parts: list["TrackedJob"], stream: "Stream", rank: int | None, tail: "Tail | None") -> None:
    from clusterq.cli.follow import print_lines
    from clusterq.runs.lookup import require_known_state
    from clusterq.runs.own_lines import own_lines
    from clusterq.services.jobs import tasks_in_words
    from clusterq.services.watch import read_log, read_tail

    tracked = parts[0]
    path = tracked.log_path(stream)
    is_waiting_to_share = (
        tracked.job.state == "PENDING" and not tracked.job.restarts and tracked.may_share(path)
    )
    if is_waiting_to_share or not tracked.has_written(path):
        require_known_state(parts)
        _tell_of_no_log(tracked.job, path)
        return
    own = own_lines(tracked, path)
    if own.is_lost and not own.is_guess:
        raise ClusterqError(own.caveat, "Read the file itself. With %j in its name, each job has its own.")
    if own.caveat:
        print_problem("warning", own.caveat)
    if tail:
        batches = read_tail(path, own.spans or None, tail, whole_lines=not out.is_terminal)
    else:
        batches = read_log(path, own.spans or None, whole_lines=not out.is_terminal)
    printed = [print_lines(lines, rank) for lines in batches]
    if rank is not None and not any(printed) and not (tail and tail.lines == 0):
        say(f"No line of this log is labelled as rank {rank}'s.")
    if tasks := tasks_in_words(parts):
        say(f"That is the log of {tracked.job.id}. {tasks} Name another task, or add -f for all.")
    if stream == "stdout" and tracked.log_path("stderr") != path:
        say("This job's stderr has a file of its own; see it with --stderr.")


def _tell_of_no_log(job: "Job", path: Path) -> None:
    if job.has_ended:
        raise ClusterqError(f"Job {job.id} ended as {job.state}, and there is no log of it at {path}.")
    interactive = " A job started by srun or salloc never has one." if job.nodelist else ""
    say(f"Job {job.id} is {job.state} and has no log yet. Add -f to wait for it.{interactive}")
