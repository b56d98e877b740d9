"""The checks of a new dependency. Slurm takes one on a job that it does not know, and then does not wait."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding
from clusterq.services.editing.targets import Target
from clusterq.slurm.arrays import tasks_of
from clusterq.slurm.dependencies import list_waiting, parse_dependency
from clusterq.slurm.jobs import list_jobs, parent_id_of

_TERM = re.compile(
    r"singleton|after(ok|any|notok|corr|burstbuffer)?(:\d{1,10}(_(\d+|\*))?(\+\d+)?)+", re.ASCII
)


class QueueOnce:
    """What the checks ask of the queue. An edit of many jobs, or one that names many, asks each thing once."""

    def __init__(self) -> None:
        self.jobs_of = cache(lambda job_id: list_jobs(job_id=job_id))

    @cached_property
    def awaited_by(self) -> dict[str, set[str]]:
        """The jobs that each waiting job or array waits for."""
        awaited = defaultdict[str, set[str]](set)
        for job in list_waiting():
            awaited[parent_id_of(job.id)].update(term.job_id for term in job.dependency.terms)
        return awaited


def check_dependency(target: Target, dependency: str, queue: QueueOnce) -> Iterator[Finding]:
    terms = re.split(r"[,?]", dependency) if dependency else []
    if not all(map(_TERM.fullmatch, terms)) or ("," in dependency and "?" in dependency):
        raise BadInput(
            f"{dependency} is no dependency.",
            "Write it as in afterok:12,afterany:13, name a job with --after, or drop it with -d ''.",
        )
    for term in parse_dependency(dependency).terms:
        if term.job_id and (cause := _why_not(target, term.kind, term.awaited_id, queue)):
            # Of alternatives, another may yet be met.
            is_fatal = "?" not in dependency or "itself" in cause
            yield Finding("dependency", "error" if is_fatal else "warning", cause, "Name another job.")


def _why_not(target: Target, kind: str, job_id: str, queue: QueueOnce) -> str:
    if path := _path_back(target, job_id, queue):
        through = f", through {' and '.join(path[:-1])}" if path[:-1] else ""
        return f"Job {target.job_id} would wait for itself{through}."
    jobs = queue.jobs_of(job_id)
    if not jobs:
        return f"Job {job_id} is not in the queue, so Slurm cannot wait for it."
    failed = [job for job in jobs if job.has_failed]
    if kind == "afterok" and failed:
        return f"Job {failed[0].id} ended as {failed[0].state}, so this job would never start."
    if kind == "afternotok" and all(job.state == "COMPLETED" for job in jobs):
        return f"Job {job_id} has completed, so this job would never start."
    return ""


def _path_back(target: Target, job_id: str, queue: QueueOnce) -> list[str]:
    """Return the jobs by which the awaited one waits for the target, ending with the target, if it does."""
    own_id = target.tracked.job.parent_id
    task = tasks_of(job_id)
    if parent_id_of(job_id) == own_id:
        # One task may wait for another of its array.
        return [] if task and int(task) not in target.tasks else [own_id]
    paths, seen = [[parent_id_of(job_id)]], set()
    while paths:
        path = paths.pop()
        if path[-1] == own_id:
            return path
        if path[-1] not in seen:
            seen.add(path[-1])
            paths += [[*path, further] for further in queue.awaited_by.get(path[-1], ())]
    return []
