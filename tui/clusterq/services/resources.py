"""What a job uses now, from its agents or on demand."""

from clusterq.base.errors import ClusterqError
from clusterq.runs.tracking import TrackedJob
from clusterq.services.agent_step import ask_nodes
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.jobs import current_user
from clusterq.telemetry.resources import Resources
from clusterq.telemetry.resources_reader import ResourcesReader, host_order, parse_sample


def sample_on_demand(tracked: TrackedJob) -> Resources:
    """Sample a running job through an overlapping step. It takes about two seconds, and writes no file."""
    job = tracked.job
    if job.state != "RUNNING" or not tracked.has_its_id:
        raise ClusterqError(f"Job {job.id} is not running here.", "Only a running job can be sampled.")
    if job.user != current_user():
        raise ClusterqError(f"Job {job.id} belongs to {job.user}.", "Only its owner can look inside it.")
    try:
        printed = ask_nodes(job, "once")
    except SlurmRefused as refusal:
        fix = "Sampling needs `srun --overlap --jobid`, which a site may forbid."
        raise ClusterqError(f"Job {job.id} cannot be sampled. {refusal.cause}", fix) from refusal
    nodes = filter(None, map(parse_sample, printed))
    found = Resources(tuple(sorted(nodes, key=lambda node: host_order(node.host))))
    if not found:
        raise ClusterqError(
            f"No node of job {job.id} gave a sample.", "The nodes need python3, 3.6 or newer."
        )
    return found


def present_use(tracked: TrackedJob) -> tuple[Resources, ClusterqError | None]:
    """Return a running job's use, asking on demand if a node has no agent, and the error if that failed."""
    recorded = ResourcesReader.of_job(tracked).current(tracked.job.restarts)
    if len(recorded.nodes) >= tracked.job.nodes:
        return recorded, None
    try:
        asked = sample_on_demand(tracked)
    except ClusterqError as error:
        return recorded, error
    by_host = {node.host: node for node in (*asked.nodes, *recorded.nodes)}
    return Resources(tuple(by_host[host] for host in sorted(by_host, key=host_order))), None
