"""Which job and node a shell goes to, and why a job cannot be entered."""

import shlex

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.explain.pending import explain_reason
from clusterq.runs.lookup import require_known_state
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.jobs import Job, current_user
from clusterq.slurm.nodelist import expand_nodelist

# A job that was just submitted has no reason until the scheduler has looked at it.
_REASONS_OF_A_START = ("", "Prolog")


def is_starting(job: Job) -> bool:
    return job.state == "CONFIGURING" or (job.state == "PENDING" and job.reason in _REASONS_OF_A_START)


def require_enterable(tracked: TrackedJob, *, may_wait: bool = False) -> None:
    """Refuse a job that is not the user's, or that neither runs nor is about to. With `may_wait`, it may be queued."""
    require_known_state([tracked])
    job, named = tracked.job, shlex.quote(tracked.reference)
    if job.user != current_user():
        raise BadInput(f"Job {job.id} belongs to {job.user}.", "Only its owner can enter it.")
    if job.has_ended or job.state == "COMPLETING":
        ending = "is ending" if job.state == "COMPLETING" else f"has ended as {job.state}"
        fix = "`clusterq shell`, with flags in place of a job, makes a new allocation."
        if tracked.run and tracked.run.plan_path.exists():
            fix = f"For a new allocation with its resources and environment: clusterq shell --like {named}"
        raise BadInput(f"Job {job.id} {ending}.", fix)
    if job.state == "RUNNING" or is_starting(job) or may_wait:
        return
    cause = f"Job {job.id} is {job.state}, not running."
    if job.state == "PENDING":
        cause = f"Job {job.id} has not started. {explain_reason(job.reason, job.id).summary}"
    raise BadInput(cause, f"To enter it once it runs: clusterq shell --wait {named}")


def choose_node(job: Job, wanted: str | None) -> str:
    """Return the job's node of that name, or at that place counted from 0. The default is the first."""
    nodes = expand_nodelist(job.nodelist)
    if wanted is None:
        return nodes[0]
    if wanted in nodes:
        return wanted
    if wanted.isdecimal() and int(wanted) < len(nodes):
        return nodes[int(wanted)]
    numbers = "0" if len(nodes) == 1 else f"0 to {len(nodes) - 1}"
    raise BadInput(
        f"Job {job.id} has no node {wanted}. It runs on {job.nodelist}.",
        f"{did_you_mean(wanted, nodes)}Give --node a name, or a number: {numbers}.",
    )
