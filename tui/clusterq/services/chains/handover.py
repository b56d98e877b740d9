"""Making the jobs that come after a job wait for its next attempt.

Slurm gives up on a dependency at the first failure, and forgets the failed job minutes later. So each time, the
dependency is worked out anew from the run directories. While any job that it names is stuck, it stays as it is.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding
from clusterq.plan.links import Links
from clusterq.runs.amendments import Amendment, record_amendment
from clusterq.runs.chain_links import (
    attempts_at,
    awaited_ids,
    followers_of,
    is_parked,
    join_chain,
    origin_of,
    read_links,
    relate,
    save_links,
    stage_name,
)
from clusterq.runs.record import Run
from clusterq.services.chains.inputs import RULE
from clusterq.services.chains.linking import comes_after_itself, with_new_after
from clusterq.services.chains.makers import maker_at, maker_of
from clusterq.services.chains.standing import Queue, Standing, as_awaited, in_words
from clusterq.services.chains.stored_plan import store_plan, with_latest_outputs
from clusterq.slurm.arrays import task_numbers, without_throttle
from clusterq.slurm.dependencies import Dependency, Term, set_dependency
from clusterq.slurm.jobs import Job, control, parent_id_of
from clusterq_ptq.spec import run_files


def hand_over(earlier: Run, new: Run, *, replaces: bool = False) -> list[Finding]:
    """Make `new` the next attempt at `earlier`, unless it is a second copy. Return what the user should know."""
    origin = origin_of(earlier)
    try:
        # A sweep keeps its own account of attempts.
        if not new.group:
            if earlier.group or not (replaces or _is_next_attempt(earlier, new)):
                return _left_with(earlier)
            relate(new.folder, "origin", origin)
            relate(origin, "attempt", new.folder)
        return move_followers(origin)
    except ClusterqError as error:
        message = f"The jobs that come after job {earlier.job_id} may not wait for the new one. {error.cause}"
        return [Finding(RULE, "warning", message, f"Try again with `clusterq release --chain {new.job_id}`.")]


def _is_next_attempt(earlier: Run, new: Run) -> bool:
    """Tell whether the new run takes over the followers. A job that may yet succeed keeps them."""
    if comes_after_itself(read_links(new.folder), earlier):
        return False
    standing = Queue().standing(as_awaited(earlier)._replace(tasks=new.array))
    return standing.is_stuck or (standing.is_done and _redoes_a_success(origin_of(earlier), new))


def _redoes_a_success(origin: Path, new: Run) -> bool:
    """Tell a job that is done again from another experiment, which leaves the first one's result as it is."""
    if stage_name(origin):
        return True
    if any((follower.folder / run_files.REFUSED_INPUTS).exists() for follower in followers_of(origin)):
        return True
    latest, places = maker_at(str(origin)), maker_of(new, str(origin)).places_written
    return bool(latest and places and places == latest.places_written)


def _left_with(earlier: Run) -> list[Finding]:
    followers = followers_of(origin_of(earlier))
    ids = list(_pending(followers, Queue())) if followers else []
    if not ids:
        return []
    message = f"Job {ids[0]} does not wait for this copy."
    return [Finding(RULE, "note", message, "With --replace, a new job takes over those that wait.")]


def _pending(runs: list[Run], queue: Queue) -> dict[str, tuple[Job, list[Run]]]:
    """Return the queue's records of the runs that wait, by id. A sweep's runs share one."""
    by_parent = defaultdict[str, list[Run]](list)
    for run in runs:
        by_parent[run.parent_id].append(run)
    found = {}
    for job in queue.jobs:
        tasks = {str(number) for number in task_numbers(job.task)}
        own = [run for run in by_parent.get(job.parent_id, ()) if not run.task or run.task in tasks]
        if own and job.state == "PENDING" and own[0].is_submit_of(job):
            found[without_throttle(job.id)] = (job, own)
    return found


def move_followers(origin: Path, *, tell_of_started: bool = True) -> list[Finding]:
    """Bring up to date the dependency, and the inputs, of each job that waits for this one."""
    followers = followers_of(origin)
    if not followers:
        return []
    queue = Queue()
    findings: list[Finding] = []
    for job_id, (job, runs) in _pending(followers, queue).items():
        try:
            findings += _move(job, runs, origin, queue)
        except ClusterqError as error:
            message = f"Job {job_id} could not be made to wait for the new attempt. {error.cause}"
            findings.append(Finding(RULE, "warning", message, f"Run `clusterq resubmit {job_id} --replace`."))
    if tell_of_started:
        findings += _already_started(followers, queue)
    return findings


def _move(job: Job, runs: list[Run], origin: Path, queue: Queue) -> Iterator[Finding]:
    """Bring one waiting job up to date. It has several runs if it is a sweep's array."""
    job_id, links = without_throttle(job.id), read_links(runs[0].folder)
    ours, present = awaited_ids(runs[0]), queue.dependency_of(job)
    named = {term.job_id for term in present.terms}
    if not links.is_parked and named.isdisjoint(ours) and _only_failures_before(origin, queue):
        # The user has taken the dependency away.
        return
    for run in runs:
        yield from _follow_output(run, origin)

    standings = [queue.standing(awaited) for awaited in links.after if awaited.origin]
    standings = [standing for standing in standings if not _was_met(standing, named, links)]
    # Terms for other jobs stay: those of --dependency, and those for jobs that are not clusterq's.
    foreign = {parent_id_of(awaited.name) for awaited in links.after if not awaited.origin}
    terms = [term for term in present.terms if term.kind != "afterok" or term.job_id not in ours - foreign]
    if obstacle := _obstacle(job_id, standings, terms):
        yield obstacle
        return

    for standing in standings:
        terms += standing.terms
    if set(terms) == set(present.terms) and not links.is_parked:
        return
    set_dependency(job_id, str(Dependency(list(dict.fromkeys(terms)))))
    _unpark(job_id, runs)
    for standing in standings:
        if standing.awaited.origin == str(origin) and not standing.is_done:
            yield Finding(RULE, "note", f"Job {job_id} ({job.name}) waits for {standing.label}.")


def _obstacle(job_id: str, standings: list[Standing], other_terms: list[Term]) -> Finding | None:
    """Return a warning if the job needs one that has failed. Slurm would take that for a success once forgotten."""
    for standing in standings:
        if standing.is_stuck:
            fix = f"It goes on after `clusterq resubmit {standing.to_resubmit}`." if standing.speaker else ""
            return Finding(
                RULE, "warning", f"Job {job_id} also needs {standing.label}, {standing.which}.", fix
            )
    for term in other_terms:
        if term.has_failed:
            message = f"Job {job_id} also needs {term}, which can no longer come true."
            return Finding(RULE, "warning", message, f"Change it with `clusterq edit {job_id} --after JOB`.")
    return None


def _only_failures_before(origin: Path, queue: Queue) -> bool:
    """Tell whether Slurm cannot have dropped the dependency by itself, as it does at a success."""
    earlier = attempts_at(origin)[:-1]
    if not earlier or any(run.group or run.array for run in earlier):
        return False
    return all(queue.parts_of(run)[0].job.state not in ("COMPLETED", "UNKNOWN") for run in earlier)


def _was_met(standing: Standing, named: set[str], links: Links) -> bool:
    """Tell whether Slurm saw a success of which there is no record. It then took the term out of the dependency."""
    if links.is_parked or not standing.is_stuck:
        return False
    attempts = attempts_at(Path(standing.awaited.origin))
    ids = {standing.awaited.name, *(run.job_id or "" for run in attempts)}
    is_unknown = all(part.job.state == "UNKNOWN" for part in standing.failed)
    return is_unknown and named.isdisjoint(parent_id_of(job_id) for job_id in ids)


def _follow_output(run: Run, origin: Path) -> Iterator[Finding]:
    before = read_links(run.folder)
    if not before.inputs:
        return
    values, links = with_latest_outputs(run, before)
    anew = [path for path, maker in links.inputs.items() if maker == str(origin) and not links.awaits(path)]
    store_plan(run, values)
    save_links(run.folder, replace(links, awaited=links.awaited + anew))
    if not run.group:
        for path in links.inputs.keys() - before.inputs.keys():
            yield Finding(RULE, "note", f"Job {run.job_id} will read {path}.")


def _unpark(job_id: str, runs: list[Run]) -> None:
    parked = [run for run in runs if is_parked(run)]
    # The record goes first, since a job that starts while it says so stops at once.
    for run in parked:
        save_links(run.folder, replace(read_links(run.folder), is_parked=False))
    if parked:
        control("release", [job_id])


def _already_started(followers: list[Run], queue: Queue) -> Iterator[Finding]:
    """Name the jobs that are past waiting, and so do not get the new attempt's output."""
    for awaited in {as_awaited(run).origin: as_awaited(run) for run in followers}.values():
        standing = queue.standing(awaited)
        states = {part.job.state for part in standing.parts if not part.job.has_ended}
        if not standing.speaker or states == {"PENDING"}:
            continue
        message = f"After it comes {standing.label}, which {in_words(standing.speaker.job)}."
        again = f"clusterq resubmit {standing.job_id}"
        if states:
            fix = f"What it reads may change under it. To make it wait for the new job, use `{again} --replace`."
            yield Finding(RULE, "warning", message, fix)
        else:
            yield Finding(RULE, "note", message, f"To run that again too, use `{again}`.")


def follower_ids(run: Run) -> set[str]:
    """Return the ids of the jobs whose waiting `hand_over` sees to."""
    return {follower.parent_id for follower in followers_of(origin_of(run))}


def record_new_after(job_id: str, runs: list[Run], links: Links) -> None:
    """Record what waiting runs come after, once Slurm has their new dependency."""
    was_parked = any(map(is_parked, runs))
    for run in runs:
        changed = with_new_after(run, links.after)
        save_links(run.folder, changed)
        join_chain(run.folder, changed)
        record_amendment(run, Amendment("edit", {"after": ",".join(item.name for item in links.after)}))
    if was_parked:
        control("release", [job_id])
