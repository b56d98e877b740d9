"""What to ask for next time, after a job has completed."""

import shlex
from contextlib import suppress
from typing import Any

from clusterq.base.errors import ClusterqError
from clusterq.explain.diagnosis import Diagnosis
from clusterq.explain.remedies import remedy_for
from clusterq.explain.sizing import smaller_request
from clusterq.plan.merge import merge, nest
from clusterq.plan.model import Plan
from clusterq.plan.storage import validate
from clusterq.runs.amended_plan import amended, amended_values
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob, from_files
from clusterq.sbatch.importer.resources import import_resources
from clusterq.sbatch.script import Script
from clusterq.sbatch.source import read_source
from clusterq.services.planning import Planner
from clusterq.telemetry.efficiency import Efficiency, efficiency_of
from clusterq.telemetry.resources_reader import ResourcesReader
from clusterq.workloads.remedy import Remedy
from clusterq_ptq.spec import run_files

_NEARLY_ALL = 0.9
_MAX_ARRAY_TASKS = 1000
_FLAGS = {"resources.time": "time", "resources.mem": "mem", "resources.cpus_per_task": "cpus-per-task"}


def advice_for(tracked: TrackedJob, efficiency: Efficiency) -> Remedy | None:
    """Return a request that fits the job better. Only a run that completed shows what the whole work needs."""
    if not tracked.run or tracked.job.state != "COMPLETED":
        return None
    # An array's tasks share one request.
    others = [task for task in from_files(tracked.run) if tracked.job.task and task.job.id != tracked.job.id]
    if len(others) > _MAX_ARRAY_TASKS or any(task.job.state != "COMPLETED" for task in others):
        return None
    runs = [efficiency, *filter(None, map(efficiency_of, others))]
    if len(runs) <= len(others):
        return None
    try:
        plan = _plan_of(tracked.run, tracked.job.id)
    except ClusterqError:
        return None
    was_restarted = any(task.job.restarts for task in (tracked, *others))
    was_restarted |= any(node.restarts for node in ResourcesReader.of_job(tracked).latest().nodes)
    less = smaller_request(plan, runs, was_restarted=was_restarted)
    more = _more_where_it_was_close(plan, runs)
    return Remedy("with a request that fits its use", less | more) if less or more else None


def _plan_of(run: Run, job_id: str) -> Plan:
    """Return the plan with its defaults. A script submitted unchanged is a body under its directives."""
    if run.plan_path.exists():
        return validate(Plan, amended_values(run, job_id), "The run's plan")
    script = Script(read_source(run.folder / run_files.SCRIPT))
    values = import_resources(list(script.request.options.values())).values
    commands = [line for line in script.lines if not line.startswith("#")]
    body = {"body": "\n".join(["true", *commands]), "resources": {"nodes": run.nodes}}
    return validate(Plan, merge(values, body, nest(amended(run, job_id).changes)), "The run's script")


def advice_line(tracked: TrackedJob, advice: Remedy) -> str:
    """Return the command line that runs the job again with the advice."""
    assert tracked.run
    flags = [f"--{_FLAGS[key]}={value}" for key, value in advice.changes.items()]
    named = tracked.whole_id if tracked.has_its_id else tracked.reference
    return shlex.join(["clusterq", "resubmit", named, *flags])


def _more_where_it_was_close(plan: Plan, runs: list[Efficiency]) -> dict[str, Any]:
    wanted = []
    if any((run.time_fraction or 0) > _NEARLY_ALL for run in runs):
        wanted.append("more-time")
    if any((run.memory_fraction or 0) > _NEARLY_ALL for run in runs):
        wanted.append("more-memory")
    changes: dict[str, Any] = {}
    planner = Planner()
    # Only the cluster knows whether there is more to be had.
    with suppress(ClusterqError):
        for name in wanted:
            found = Diagnosis(None, "", remedy_name=name)
            if remedy := remedy_for(found, plan, planner.connect(), planner.account_limits):
                changes |= {key: value for key, value in remedy.changes.items() if key in _FLAGS}
    return changes
