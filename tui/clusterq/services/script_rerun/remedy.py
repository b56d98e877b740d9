"""The remedies that a script can take without being edited: those that are options of sbatch."""

from dataclasses import replace

from clusterq.base.units import format_duration
from clusterq.explain.diagnosis import Diagnosis
from clusterq.explain.remedies import remedy_for
from clusterq.plan.merge import merge, nest
from clusterq.plan.model import Plan
from clusterq.plan.storage import validate
from clusterq.runs.tracking import TrackedJob
from clusterq.sbatch.importer.resources import import_resources
from clusterq.services.script_rerun.rerun import ScriptRerun, whole_job
from clusterq.slurm.accounting import AccountLimits
from clusterq.slurm.cluster import Cluster
from clusterq.workloads.remedy import Remedy

# More nodes are not among them, since a script may have their number written into its commands.
_BY_OPTIONS = ("again", "without-node", "more-time", "more-memory", "unlimited-memlock")


def remedy_for_script(
    found: Diagnosis, tracked: TrackedJob, cluster: Cluster | None, account_limits: AccountLimits | None
) -> Remedy | None:
    """Return the remedy, or raise ClusterqError if the job cannot be submitted again."""
    if found.remedy_name not in _BY_OPTIONS:
        return None
    job, request = tracked.job, ScriptRerun.of(whole_job(tracked), tracked.job.id).request
    # What Slurm gave a job that asked for nothing.
    given = {"resources.partition": job.partition, "resources.time": ""}
    if job.time_limit:
        given["resources.time"] = format_duration(job.time_limit)
    asked = import_resources(list(request.options.values())).values
    plan = validate(Plan, merge(nest(given), asked, {"body": "true"}), "The job's script")
    remedy = remedy_for(found, plan, cluster, account_limits)
    if not remedy or not all(key.startswith("resources.") for key in remedy.changes):
        return None
    if job.task:
        return replace(remedy, changes=remedy.changes | {"resources.array": request.value("array")})
    return remedy
