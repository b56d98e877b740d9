"""What the shell offers on Tab. Where Slurm does not answer, it offers nothing."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from clusterq.base.errors import ClusterqError
from clusterq.base.text import printable

if TYPE_CHECKING:
    from clusterq.runs.tracking import TrackedJob
    from clusterq.services.job_control import Verb
    from clusterq.slurm.jobs import Job

# What a shell takes as one word, and clusterq as a name.
_PLAIN_NAME = re.compile(r"(?![\d_+]+$)\w[\w.+-]*")


def partitions() -> list[str]:
    from clusterq.slurm.scontrol import read_partitions

    with suppress(ClusterqError):
        return [partition.name for partition in read_partitions()]
    return []


def gpu_types() -> list[str]:
    from clusterq.slurm.cluster import gpu_types_of
    from clusterq.slurm.gres import UNTYPED
    from clusterq.slurm.scontrol import read_cluster

    with suppress(ClusterqError):
        return sorted(gpu_types_of(read_cluster().nodes) - {UNTYPED})
    return []


def job_ids() -> list[tuple[str, str]]:
    from clusterq.runs.tracking import HISTORY_DAYS
    from clusterq.services.jobs import read_listing

    with suppress(ClusterqError):
        return _references(read_listing(days=HISTORY_DAYS))
    return []


def jobs_to(verb: "Verb") -> Callable[[], list[tuple[str, str]]]:
    """Return a completer that offers only the jobs that the verb makes sense for."""

    def complete() -> list[tuple[str, str]]:
        from clusterq.services.job_control import eligible
        from clusterq.services.jobs import read_listing

        with suppress(ClusterqError):
            listed = read_listing(days=0)
            suitable = set(eligible(verb, listed))
            return _references(listed, suitable.__contains__)
        return []

    return complete


def _references(
    listed: list["TrackedJob"], suits: Callable[["Job"], bool] = lambda _: True
) -> list[tuple[str, str]]:
    """Return `last`, the names, the sweeps and the ids. A name is offered only if its latest job suits."""
    from clusterq.runs.names import LAST

    names: dict[str, str | None] = {}
    ids = []
    for tracked in sorted(listed, key=lambda item: (item.job.submitted or 0, item.job.id), reverse=True):
        job, group = tracked.job, tracked.run.group if tracked.run else ""
        if not job.id:
            continue
        about = printable(f"{job.name}, {job.state}")
        names.setdefault(LAST, f"{job.id}, {about}" if suits(job) else None)
        if _PLAIN_NAME.fullmatch(job.name):
            names.setdefault(job.name, f"{job.id}, {job.state}" if suits(job) else None)
        if suits(job):
            ids.append((job.id, about))
            if group:
                names[group] = "a sweep"
    return [(name, about) for name, about in names.items() if about] + ids


def sites() -> list[str]:
    from clusterq.plan.profile import known_sites

    return sorted(known_sites())


def recipes() -> list[str]:
    from clusterq.plan.recipes import catalogue

    return [recipe.name for recipe in catalogue()]


def templates() -> list[str]:
    from clusterq.plan.template_catalogue import template_paths

    return list(template_paths())
