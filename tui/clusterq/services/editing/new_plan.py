"""A job's plan with an edit laid over it, and the request that Slurm then has to have."""

import math
from dataclasses import dataclass

from clusterq.base.findings import Finding, errors_in
from clusterq.base.units import format_duration, parse_duration, parse_memory_mib
from clusterq.plan.draft import Draft
from clusterq.plan.merge import merge, nest, without
from clusterq.plan.model import Plan
from clusterq.plan.placement import suitable_nodes
from clusterq.plan.script.directives import gpu_options
from clusterq.plan.storage import Values
from clusterq.preflight import wording
from clusterq.preflight.checks import check_cluster
from clusterq.preflight.memory import MemoryNeeds
from clusterq.runs.amended_plan import amended, amended_values
from clusterq.runs.amendments import Changes
from clusterq.services.editing.targets import Target
from clusterq.services.planning import Planner
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.slurm.requests import Request, memory_in_words
from clusterq.workloads import checks
from clusterq.workloads.draft import with_values
from clusterq.workloads.table import workload_of

# A change to one of these leaves every other value as it is.
_STANDS_ALONE = {
    "resources.time",
    "resources.mem",
    "resources.dependency",
    "resources.exclude",
    "resources.reservation",
}
# Where clusterq chose these at the submit, it chooses them anew.
_FOLLOWERS = ("resources.cpus_per_task", "resources.mem", "resources.time")
_SLURM_CHOOSES = ("partition", "qos", "account")
_GPU_KEYS = {"gpus_per_node", "gpu_type", "constraint"}


@dataclass(frozen=True)
class NewPlan:
    before: Draft
    after: Draft
    # In the plan's terms, for the run directory, and those keys among them that the user did not give.
    changes: Changes
    defaulted: list[str]
    # In Slurm's terms. Only what differs is there.
    wanted: Request
    needs: MemoryNeeds | None

    def findings(self, planner: Planner) -> list[Finding]:
        """Run the checks of a submit. What was so before the edit is no reason against it."""
        found = _findings(self.after, planner, self.needs)
        if not found:
            return []
        old = _findings(self.before, planner, self.needs)
        told = [finding for finding in found if finding not in old]
        for finding in errors_in(found):
            if finding in old and finding.rule not in (*checks.BAD_INPUT_RULES, "sbatch"):
                told.append(Finding(finding.rule, "warning", finding.message, finding.fix))
        return told


def _findings(draft: Draft, planner: Planner, needs: MemoryNeeds | None) -> list[Finding]:
    # These two are checked apart, and sbatch would count the array against the user's limit a second time.
    plan = with_values(draft, {"resources.dependency": "", "resources.array": ""}).plan
    found = check_cluster(plan, planner.connect(), planner.account_limits)
    found += workload_of(plan).check_request(draft)
    found += wording.check_launch(plan)
    return [*found, *needs.check_fit(plan)] if needs else found


def has_plan(target: Target) -> bool:
    run = target.tracked.run
    return bool(run and run.plan_path.exists())


def new_plan(target: Target, asked: Changes, planner: Planner) -> NewPlan:
    values, defaulted = _as_it_stands(target)
    asked = _with_own_shape(asked, target.record.request)
    # A draft's defaults keep within the account's limits only once those have been read.
    cluster, _ = planner.connect(), planner.account_limits
    before, needs = planner.draft(values), None
    if asked.keys() <= _STANDS_ALONE:
        after = planner.draft(merge(values, nest(asked)))
    else:
        needs = workload_of(before.plan).inspect(before).needs
        needs = needs.at_site(cluster, planner.profile.gpu_memory_gib) if needs else None
        after = _reshaped(values, asked, set(defaulted) - asked.keys(), planner, needs)
    # Slurm cannot take a value back, so one that would have no default stays.
    old, drafted = _resources(before), _resources(after)
    after = with_values(after, {key: old[key] for key in _FOLLOWERS if drafted[key] == ""})
    if not after.plan.resources.partition and (default := cluster.partitions_named(None)):
        after = with_values(after, {"resources.partition": default[0].name})

    changes = {key: value for key, value in _resources(after).items() if key in asked or value != old[key]}
    changes.pop("resources.gpus", None)
    implied = [key for key in changes if key not in asked and key in (*_FOLLOWERS, "resources.partition")]
    return NewPlan(
        before, after, changes, implied, _wanted(changes, after.plan, target.record.request), needs
    )


def _reshaped(
    values: Values, asked: Changes, free_keys: set[str], planner: Planner, needs: MemoryNeeds | None
) -> Draft:
    """Draft the job in its new shape. `free_keys` are those that the user has never chosen."""
    values = merge(without(values, [key for key in _FOLLOWERS if key in free_keys]), nest(asked))
    draft = planner.draft(values, needs)
    if "resources.partition" in free_keys and not suitable_nodes(planner.connect(), draft.plan.resources):
        return planner.draft(without(values, ["resources.partition"]), needs)
    return draft


def _wanted(changes: Changes, plan: Plan, present: Request) -> Request:
    """Return what Slurm has to be told for these changes of the plan."""
    names = {key.removeprefix("resources.") for key in changes}
    if names & _GPU_KEYS:
        names |= {*_GPU_KEYS, "ntasks_per_node"}
    wanted = {}
    for name, value in _request_of(plan).items():
        if name in names and not is_same(name, value, present.get(name)):
            wanted[name] = value
    return wanted


def _with_own_shape(asked: Changes, request: Request) -> Changes:
    """Keep the job's nodes if it is asked for as many GPUs in all as it has."""
    nodes = request.get("nodes", 1)
    is_as_many = str(asked.get("resources.gpus")) == str(nodes * request["gpus_per_node"])
    if is_as_many and asked.keys().isdisjoint(
        {"resources.nodes", "resources.gpus_per_node", "resources.partition", "resources.gpu_type"}
    ):
        return asked | {"resources.nodes": nodes}
    return asked


def _as_it_stands(target: Target) -> tuple[Values, list[str]]:
    """Return the whole plan, and the keys that the user never chose. A job without one is a body with its request."""
    request, run = target.record.request, target.tracked.run
    if not run or not has_plan(target):
        return merge({"body": "true", "resources": request}), []
    values, defaulted = amended_values(run, target.job_id), amended(run, target.job_id).defaulted
    resources = values.setdefault("resources", {})
    for name in _SLURM_CHOOSES:
        if not resources.get(name):
            defaulted.append(f"resources.{name}")
        if request[name]:
            resources[name] = request[name]
    # Slurm keeps the old warning whatever the plan says, so that is checked apart.
    return without(values, ["requeue.warn_seconds"]), defaulted


def _resources(draft: Draft) -> Changes:
    values = draft.plan.resources.model_dump(exclude={"directives", "exclusive"})
    return {f"resources.{name}": "" if value is None else value for name, value in values.items()}


def _request_of(plan: Plan) -> Request:
    """Return the request as Slurm would show it."""
    resources, options = plan.resources, gpu_options(plan.resources)
    texts = (*_SLURM_CHOOSES, "exclude", "nodelist", "reservation", "dependency")
    request: Request = {name: getattr(resources, name) or "" for name in texts}
    gpus = (options.get("gpus-per-node") or options.get("gres") or "0").removeprefix("gpu:")
    gpu_type, _, count = gpus.rpartition(":")
    request |= {"nodes": resources.nodes, "gpus_per_node": int(count), "gpu_type": gpu_type}
    request["constraint"] = options["constraint"] or ""
    if tasks := resources.ntasks_per_node if plan.body else plan.tasks_per_node:
        request["ntasks_per_node"] = tasks
    if resources.cpus_per_task:
        request["cpus_per_task"] = resources.cpus_per_task
    if resources.mem:
        request["mem"] = memory_in_words(parse_memory_mib(resources.mem) or 0)
    if resources.time:
        minutes = math.ceil((parse_duration(resources.time) or 0) / 60)
        request["time"] = format_duration(60 * minutes) if minutes else "UNLIMITED"
    return request


def is_same(name: str, one: object, other: object) -> bool:
    if name in ("exclude", "nodelist"):
        return set(expand_nodelist(str(one))) == set(expand_nodelist(str(other)))
    if name in _SLURM_CHOOSES:
        return set(str(one).lower().split(",")) == set(str(other).lower().split(","))
    return one == other
