"""Advice for a job that Slurm stopped, and that is requeued already. The rules' advice is to use --requeue."""

from dataclasses import replace

from clusterq.base.errors import ClusterqError
from clusterq.explain.diagnosis import Diagnosis
from clusterq.plan.model import Requeue
from clusterq.runs.amended_plan import amended_values
from clusterq.runs.tracking import TrackedJob

_OTHER_WAYS = {"preempted": "choose a QOS that is not preempted", "time-limit": "ask for more time with -t"}


def with_requeue_advice(found: Diagnosis, tracked: TrackedJob) -> Diagnosis:
    if found.kind not in _OTHER_WAYS:
        return found
    job, allowed = tracked.job, _requeues_allowed(tracked)
    # Slurm counts a requeue as soon as it is asked for.
    used_before = job.restarts - 1 if job.state in ("PENDING", "COMPLETING") else job.restarts
    if allowed is not None and used_before >= allowed:
        fix = f"It has no requeue left. Raise --max-retries from {allowed}, or {_OTHER_WAYS[found.kind]}."
        return replace(found, fix=fix)
    comes_back = job.state == "PENDING" or (allowed is not None and not job.has_ended)
    if found.kind == "preempted" and comes_back:
        fix = "Wait: it starts again by itself. Its program has to resume from its own checkpoint."
        return replace(found, fix=fix, remedy_name="")
    return found


def _requeues_allowed(tracked: TrackedJob) -> int | None:
    """Return None for a job that does not requeue itself, or whose plan cannot be read."""
    if not tracked.run or not tracked.run.plan_path.exists():
        return None
    try:
        requeue = Requeue.model_validate(amended_values(tracked.run, tracked.job.id).get("requeue", {}))
    except (ClusterqError, ValueError):
        return None
    return requeue.max_retries if requeue.enabled else None
