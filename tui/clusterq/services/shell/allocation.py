"""An allocation for a shell. It is a plan like any other, whose program only holds the nodes."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.files import write_atomically
from clusterq.base.threads import start_thread
from clusterq.plan.merge import nest, stack
from clusterq.plan.storage import Values
from clusterq.runs.lookup import refresh
from clusterq.runs.record import Run
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob, go_to_cluster_of, just_submitted
from clusterq.services.plan_of_run import values_of_run
from clusterq.services.planning import Checked, Planner
from clusterq.services.shell.session import Progress, Session
from clusterq.services.shell.signals import Endings
from clusterq.slurm.jobs import control
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.workloads.shell import LEASE_SECONDS
from clusterq_ptq.spec import run_files

# These hold whatever a profile or an earlier job says. An empty string removes a value.
_OF_AN_ALLOCATION = {
    "shell": True,
    "resources.array": "",
    "resources.output": "",
    "resources.error": "",
    "launch.launcher": "srun",
    "launch.nproc_per_node": "",
    "launch.mpi": "",
    "launch.nsys": False,
    "requeue.enabled": False,
    "requeue.on_hang": "alert",
    "requeue.warn_seconds": "",
}
_NOT_TAKEN_OVER = ("dependency", "mail_user", "mail_type", "ntasks_per_node")
# These would keep the user waiting for the earlier job's hour, or for a release.
_DELAYS_A_START = re.compile(r"(--begin|--deadline|--dependency|--hold)(=|$)|-[bdH]")


def allocation_values(flags: Values, like: TrackedJob | None = None) -> Values:
    """Return the plan of an allocation. It may start from the resources and environment of an earlier job."""
    return stack(_taken_from(like) if like else {}, flags, nest(_OF_AN_ALLOCATION))


def _taken_from(tracked: TrackedJob) -> Values:
    if not tracked.run or not tracked.run.plan_path.exists():
        raise BadInput(
            f"Job {tracked.job.id} has no plan to take resources and an environment from.",
            "Give them as flags, as in: clusterq shell --gpus-per-node 2 --venv FOLDER",
        )
    values = values_of_run(tracked.run, tracked.job.id)
    resources = dict(values.get("resources", {}))
    if values.get("launch", {}).get("launcher") == "srun" and resources.get("cpus_per_task"):
        # The shell is one task, with the CPUs of all of the node's.
        resources["cpus_per_task"] *= resources.get("ntasks_per_node") or resources.get("gpus_per_node") or 1
    for key in _NOT_TAKEN_OVER:
        resources.pop(key, None)
    if directives := resources.get("directives"):
        resources["directives"] = [word for word in directives if not _DELAYS_A_START.match(word)]
    return {
        "resources": resources,
        "runtime": values.get("runtime", {}),
        "launch": {"workdir": tracked.run.workdir},
    }


def require_node(checked: Checked, node: str | None) -> None:
    """Refuse before the queue a node that the allocation cannot be known to have."""
    resources = checked.draft.plan.resources
    if node is None or (node.isdecimal() and int(node) < resources.nodes):
        return
    if node not in expand_nodelist(resources.nodelist or ""):
        raise BadInput(
            f"The allocation would have no node {node}.",
            f"Ask for a node by name with -w, or give --node a number below {resources.nodes}.",
        )


def allocate_and_enter(
    planner: Planner, checked: Checked, session: Session, endings: Endings, *, force: bool = False
) -> int:
    """Submit the allocation, run the session in it, and release it however that ends. Return the exit status."""
    run = None
    try:
        with endings.deferred():
            run = planner.submit(checked, force=force)
            go_to_cluster_of(run)
        session.progress.note(f"Job {run.job_id}, {checked.summary}. It is released when you leave.")
        with _leased(run):
            return replace(session, waits=True).enter(just_submitted(run))
    finally:
        if run:
            with endings.deferred():
                _release(run, session.progress)


@contextmanager
def _leased(run: Run) -> Iterator[None]:
    """Keep rewriting the file by which the job sees that this process still lives."""
    has_left = threading.Event()

    def renew() -> None:
        while not has_left.wait(LEASE_SECONDS / 8):
            with suppress(ClusterqError):
                write_atomically(run.folder / run_files.LEASE, f"{time.time():.0f}\n")

    start_thread(renew)
    try:
        yield
    finally:
        has_left.set()


def _release(run: Run, progress: Progress) -> None:
    assert run.job_id
    try:
        control("cancel", [run.job_id])
    except ClusterqError as error:
        if not run.has_exited():
            progress.warn(
                f"Job {run.job_id} was not released, and will end by itself within minutes. {error.cause}"
            )
        return
    # Slurm soon forgets a job that never started, and it leaves no record of its own.
    with suppress(ClusterqError):
        record_outcomes(refresh(just_submitted(run), run.job_id))
    progress.note(f"Released job {run.job_id}.")
