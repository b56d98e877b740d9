"""Which job a name or `last` stands for. Jobs that clusterq did not submit count too, while Slurm knows them."""

import math
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import BadInput, ClusterqError, SlurmUnreachable, did_you_mean
from clusterq.base.text import some_of
from clusterq.runs.group import attempts_of, find_group
from clusterq.runs.record import Run, is_run_folder
from clusterq.runs.store import iter_runs
from clusterq.runs.tracking import cluster_name
from clusterq.slurm.jobs import JOB_ID, Job, current_user, list_history, list_jobs
from clusterq_ptq.spec import run_files

LAST = "last"
# What follows this is a name, even if it looks like an id, a path or `last`.
NAME_PREFIX = "name:"

_ACCOUNTING_DAYS = 30
# Folders are listed by the second in which they were begun, so their order is only nearly that of the runs.
_DISORDER_SECONDS = 5
_SAME_COMMAND_SECONDS = 5
_RUNS_FOR_A_SUGGESTION = 200
_IDS_IN_A_WARNING = 20
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt")
# The end of a plan's command or submit line: its script, and then its run directory if Slurm shows arguments.
_SCRIPT_OF_A_RUN = re.compile(
    rf"(?:^| )(/(?:(?! /).)*/\d{{8}}-\d{{6}}-[\w.-]+)/{re.escape(run_files.SCRIPT)}(?: \1)?$"
)


class Meaning(NamedTuple):
    # A run directory, a sweep's id, or a job id.
    reference: str
    # The ids of the other jobs of that name that wait or run.
    namesakes: tuple[str, ...] = ()
    # Why the user may have meant another job. A command that changes the job refuses then.
    doubt: str = ""

    def left_alone(self, typed: str) -> tuple[str, str]:
        """Return the warning about the namesakes, and its fix."""
        ids = some_of(self.namesakes, _IDS_IN_A_WARNING, separator=" ")
        message = f"{typed} means the latest job of that name. Others of that name wait or run: {ids}."
        return message, "They were left alone; give their ids if you mean them."


def is_name(reference: str) -> bool:
    """Tell whether it is a name or `last`, as opposed to the id or the folder of a job or a sweep."""
    if JOB_ID.fullmatch(reference) or (reference and is_run_folder(Path(reference))):
        return False
    return not find_group(reference)


def resolved(reference: str) -> str:
    """Return the id or the folder of the job or sweep that any reference stands for."""
    return meaning_of(reference).reference if is_name(reference) else reference


def meaning_of(reference: str) -> Meaning:
    """Return the user's latest job of that name, or of any name for `last`. This cluster's jobs come first."""
    name = None if reference == LAST else reference.removeprefix(NAME_PREFIX)
    try:
        queued = list_jobs(user=current_user())
        run, newer_elsewhere = _latest_runs(name, cluster_name())
    except SlurmUnreachable:
        # The run directories may answer alone. Whoever opens the run finds out whether it has ended.
        if run := _newest(_submitted_runs(name)):
            return Meaning(_reference_to(_submitted_with(run, name)))
        raise
    jobs = _called(name, queued)
    accounted = list_history(user=current_user(), days=_days_to_search(run, jobs))
    runs = _submitted_with(run, name) if run else []
    job = _latest_job([*jobs, *_called(name, accounted)], runs)
    if job:
        meant, ids = job.parent_id, [job.parent_id]
    elif run:
        meant, ids = _reference_to(runs), [each.parent_id for each in runs]
    elif newer_elsewhere:
        return Meaning(_reference_to(_submitted_with(newer_elsewhere, name)))
    else:
        raise _no_such_name(name, _called(None, [*queued, *accounted]))

    job_id, others = ids[0], _active_ids(_called(name or LAST, queued), but=ids)
    if name:
        return Meaning(meant, others)
    if others:
        return Meaning(meant, doubt=f"Your latest job is {job_id}, but job {others[0]} is named last.")
    if newer_elsewhere and (not job or newer_elsewhere.created > (job.submitted or 0)):
        doubt = f"Your latest job here is {job_id}, but you submitted one to {newer_elsewhere.cluster} since."
        return Meaning(meant, doubt=doubt)
    return Meaning(meant)


def job_to_change(reference: str) -> Meaning:
    """Return what any reference stands for, for a command that changes the job. It refuses where there is doubt."""
    if not is_name(reference):
        return Meaning(reference)
    meant = meaning_of(reference)
    if meant.doubt:
        raise BadInput(meant.doubt, "Give the id of the one that you mean.")
    return meant


def has_job_named(name: str) -> bool:
    with suppress(ClusterqError):
        return bool(meaning_of(NAME_PREFIX + name))
    return False


def means_job(reference: str, takes_folder: Callable[[Path], bool] = lambda _: False) -> bool:
    """Tell a job from a path, for a command that takes either. A path that the command can use wins.

    A job is often named after a script or a folder that lies right here, and those do not hide it.
    """
    path = Path(reference)
    if not is_name(reference):
        return True
    if not os.path.lexists(path):
        is_name_only = reference.startswith(NAME_PREFIX) or not _looks_like_a_path(reference)
        return is_name_only or any(_submitted_runs(reference))
    if _looks_like_a_path(reference):
        return False
    is_usable = takes_folder(path) if os.path.isdir(path) else not _is_program(path)
    return not is_usable and (reference == LAST or has_job_named(reference))


def hidden_job_notes(path: str) -> list[str]:
    """Return a sentence if a path that was read is also the word for a job."""
    if path == LAST:
        return [f"This is about ./{LAST}. For your last job, give its id or its name."]
    if not _looks_like_a_path(path) and has_job_named(path):
        return [f"This is about ./{path}. For your job of that name, write {NAME_PREFIX}{path}."]
    return []


def _looks_like_a_path(reference: str) -> bool:
    return "/" in reference or Path(reference).suffix in _LOG_SUFFIXES


def _is_program(path: Path) -> bool:
    # A pipe can be read only once.
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix == ".py" or file.read(4).startswith((b"#!", b"\x7fELF"))
    return False


def _submitted_runs(name: str | None) -> Iterable[Run]:
    return (run for run in iter_runs(name=name) if run.job_id)


def _newest(runs: Iterable[Run]) -> Run | None:
    """Return the newest of runs that come nearly in order, and read no more of them than that takes."""
    newest = None
    for run in runs:
        if newest and run.created < newest.created - _DISORDER_SECONDS:
            break
        if not newest or run.created > newest.created:
            newest = run
    return newest


def _latest_runs(name: str | None, cluster: str) -> tuple[Run | None, Run | None]:
    """Return the latest run on this cluster, and the latest of all if that is on another."""
    latest = _newest(_submitted_runs(name))
    if not latest or latest.cluster == cluster:
        return latest, None
    return _newest(run for run in _submitted_runs(name) if run.cluster == cluster), latest


def _submitted_with(run: Run, name: str | None) -> list[Run]:
    """Return the run and then the others of its sweep. One that was rerun alone is the last job by itself."""
    if not run.group:
        return [run]
    attempts = attempts_of(run.group)
    reruns = [later for earlier, later in pairwise(attempts) if earlier.position == later.position]
    at_once = [other for other in reruns if abs(other.created - run.created) < _SAME_COMMAND_SECONDS]
    if name is None and at_once == [run]:
        return [run]
    return [run, *(other for other in attempts if other != run)]


def _reference_to(runs: list[Run]) -> str:
    return runs[0].group if len(runs) > 1 else str(runs[0].folder)


def _called(name: str | None, jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if name in (None, job.name) and not _was_taken_back(job)]


def _was_taken_back(job: Job) -> bool:
    """Tell a job of a submit that failed half-way: it was cancelled while it waited, and its folder removed."""
    if job.state != "CANCELLED" or job.elapsed:
        return False
    script = _SCRIPT_OF_A_RUN.search(job.command or job.submit_line)
    return bool(script and not os.path.isdir(script[1]))


def _active_ids(jobs: list[Job], but: list[str]) -> tuple[str, ...]:
    ids = {job.parent_id for job in jobs if not job.has_ended}
    return tuple(sorted(ids.difference(but), key=int))


def _days_to_search(run: Run | None, queued: list[Job]) -> int:
    """Return how far back accounting has to be asked: only a job newer than those at hand matters."""
    times: list[float] = [job.submitted for job in queued if job.submitted and not job.restarts]
    if run:
        times.append(run.created)
    days = math.ceil((time.time() - max(times, default=0)) / 86400)
    return min(max(days, 1), _ACCOUNTING_DAYS)


def _latest_job(jobs: list[Job], runs: list[Run]) -> Job | None:
    """Return the job that was submitted last, unless it is of these runs, or the first of them is as late.

    Times decide, since ids start over. But a requeue sets a job's time anew, so such a job goes by its id.
    """
    run = runs[0] if runs else None
    run_id = int(run.parent_id) if run and run.parent_id.isdecimal() else 0
    highest_id = max([run_id, *(int(job.parent_id) for job in jobs)])
    candidates = [job for job in jobs if not job.restarts or int(job.parent_id) == highest_id]

    def order(job: Job) -> tuple[int, int]:
        return job.submitted or 0, int(job.parent_id)

    latest = max(candidates, key=order, default=None)
    if not latest or not run:
        return latest
    if any(each.is_submit_of(latest) for each in runs):
        return None
    # If Slurm still knows the run's job, its clock has already compared the two.
    is_compared = any(map(run.is_submit_of, candidates))
    return latest if is_compared or order(latest) > (int(run.created), run_id) else None


def _no_such_name(name: str | None, jobs: list[Job]) -> BadInput:
    if name is None:
        return BadInput(
            f"You have no job on {cluster_name()} yet, so there is no last one.",
            "`clusterq submit` starts one.",
        )
    known = {LAST, *(job.name for job in jobs)}
    known.update(run.name for run in islice(iter_runs(), _RUNS_FOR_A_SUGGESTION))
    return BadInput(
        f"{name or repr(name)} is neither a job id, a run directory nor the name of one of your jobs.",
        f"{did_you_mean(name, known)}`clusterq jobs` lists your jobs.",
    )
