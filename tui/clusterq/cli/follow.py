"""Printing a log, and following a job with its progress."""

import sys
import time
from collections.abc import Iterable, Sequence

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from clusterq.base.errors import Interrupted
from clusterq.base.text import params_in_words, printable
from clusterq.base.units import format_duration
from clusterq.cli.output import err, out, say, state_text
from clusterq.cli.pipes import reader_has_left
from clusterq.cli.why import print_why_it_failed
from clusterq.logs.lines import LogLine
from clusterq.runs.chain_links import read_links
from clusterq.runs.tracking import Stream, TrackedJob
from clusterq.services.jobs import tasks_in_words
from clusterq.services.watch import Tail, Update, watch
from clusterq.slurm.jobs import JOB_ID

_BOTH: tuple[Stream, ...] = ("stdout", "stderr")
_UNFINISHED_ROWS = 4


class ReaderLeft(Exception):
    """Nobody reads the log's lines any more, as after `head`."""


def print_lines(lines: list[LogLine], rank: int | None, console: Console = out) -> bool:
    """Print the lines of one rank or of all, and tell whether there were any."""
    coloured = console.is_terminal and not console.no_color
    pieces = []
    for line in lines:
        if rank is not None and line.rank != rank:
            continue
        pieces.append(line.label)
        pieces.append(line.text if coloured else line.plain)
        if not line.goes_on:
            pieces.append("\n")
    text = "".join(pieces)
    # A colour that the log leaves on must not spill into what follows.
    reset = "\x1b[0m" if "\x1b" in text else ""
    console.file.write(text + reset)
    console.file.flush()
    if reader_has_left(console.file):
        raise ReaderLeft
    return bool(text)


def follow(
    parts: list[TrackedJob],
    job_id: str,
    *,
    rank: int | None = None,
    streams: Sequence[Stream] = _BOTH,
    console: Console = out,
    tail: Tail | None = None,
) -> list[TrackedJob] | None:
    """Print the log until the job ends. Return the ended job or its tasks, or None if the user detached."""
    try:
        updates = watch(parts, streams, job_id, whole_lines=not console.is_terminal, tail=tail)
        return stream(updates, job_id, rank, console)
    except KeyboardInterrupt:
        say(f"Detached; {noun_for(job_id)} {job_id} goes on.")
        say(f"  Come back:  clusterq logs -f {job_id}")
        say(f"  Cancel it:  clusterq cancel {job_id}")
        return None


def stream(updates: Iterable[Update], job_id: str, rank: int | None, console: Console) -> list[TrackedJob]:
    told, last_log = "", None
    with Live(console=err, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        for update in updates:
            if update.lines:
                # The log goes above the status line, so that one is wiped first.
                live.update("", refresh=True)
                is_one_of_many = update.tracked.job.task or (update.tracked.run and update.tracked.run.group)
                follows_many_tasks = is_one_of_many and update.tracked.job.id != job_id
                if follows_many_tasks and update.log != last_log:
                    last_log = update.log
                    say(f"==> {_log_title(update)} <==")
                print_lines(update.lines, rank, console)
            elif err.is_terminal:
                live.update(_status(update, rank), refresh=True)
            elif not update.tracked.job.has_ended:
                headline = _headline(update).plain
                if headline != told:
                    told = headline
                    say(headline)
    job, tasks = update.tracked.job, tasks_in_words(update.parts)
    took = f" after {format_duration(job.elapsed)}" if job.elapsed and not tasks else ""
    err.print(
        Text.assemble(
            f"{noun_for(job_id).title()} {job_id} ended as ",
            state_text(job.state),
            f"{took}. {tasks}".rstrip(),
        )
    )
    return update.parts


def noun_for(job_id: str) -> str:
    return "job" if JOB_ID.fullmatch(job_id) else "sweep"


def _log_title(update: Update) -> str:
    """Return the log's path or, for a run of a sweep, its id and parameters."""
    for part in update.parts if update.tracked.run and update.tracked.run.group else ():
        if part.run and update.log in (part.log_path(), part.log_path("stderr")):
            return f"{part.job.id} {params_in_words(part.run.params)}"
    return str(update.log)


def exit_with_outcome(ended: list[TrackedJob] | None) -> None:
    sys.stdout.flush()
    if ended is None:
        raise typer.Exit(Interrupted.exit_status)
    if ended[0].job.state != "COMPLETED":
        print_why_it_failed(ended)
        raise typer.Exit(1)


def _headline(update: Update) -> Text:
    job, run = update.tracked.job, update.tracked.run
    where = ""
    if job.nodelist:
        where = f" on {job.nodelist}"
    elif job.reason:
        where = f" ({job.reason})"
    if job.reason == "DependencyNeverSatisfied":
        is_linked = run and read_links(run.folder).after
        where += ", until the job before it is resubmitted" if is_linked else ", and will never start"
    outage = f" {update.slurm_error} Still following the log." if update.slurm_error else ""
    runs = f" {tasks_in_words(update.parts)}".rstrip() if run and run.group else ""
    return Text.assemble(f"Job {job.id} is ", state_text(job.state), printable(f"{where}.{runs}{outage}"))


def _status(update: Update, rank: int | None) -> RenderableType:
    row: list[RenderableType] = [_headline(update)]
    first = None
    if update.ranks and update.tracked.job.state == "RUNNING":
        first = update.ranks[0]
    if first and first.phase:
        left = f", {format_duration(first.seconds_left)} left" if first.seconds_left else ""
        row += [Text(printable(first.phase)), ProgressBar(first.total or None, first.done, width=20)]
        row.append(Text(f"{first.done}/{first.total}{left}"))
        quiet = [status for status in update.ranks if status.is_quiet(time.time())]
        if quiet:
            row.append(Text(printable(f"rank {quiet[0].rank} on {quiet[0].host} is quiet"), "yellow"))
    grid = Table.grid(padding=(0, 1))
    grid.add_row(*row)
    return Group(*_unfinished_rows(update.unfinished, rank), grid)


def _unfinished_rows(lines: list[LogLine], rank: int | None) -> list[Text]:
    """Return the bars and unfinished lines of the lowest ranks. A long one loses its middle."""
    wanted = [line for line in lines if rank in (None, line.rank)]
    wanted.sort(key=lambda line: line.rank or 0)
    rows = []
    for line in wanted[:_UNFINISHED_ROWS]:
        text = line.label + line.plain
        if len(text) > err.width:
            start = err.width // 3
            text = f"{text[:start]}…{text[start + 1 - err.width :]}"
        rows.append(Text(text, no_wrap=True))
    return rows
