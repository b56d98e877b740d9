"""From what the user said to a complete plan and its script. Quick enough to run on every key press."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from clusterq.plan import defaults
from clusterq.plan.draft import Draft
from clusterq.plan.environments import active_environment_defaults, fallback_environment_defaults
from clusterq.plan.gpu_total import given_layout, layout_for
from clusterq.plan.merge import merge, nest, sbatch_variables, without
from clusterq.plan.model import Plan, Resources
from clusterq.plan.outputs import with_own_output
from clusterq.plan.paths import absolute_paths
from clusterq.plan.profile import Profile
from clusterq.plan.script.render import render
from clusterq.plan.secrets import lift_secrets
from clusterq.plan.storage import Values, plan_values, validate
from clusterq.slurm.cluster import Cluster
from clusterq.workloads.quantize.defaults import drop_unused_settings
from clusterq.workloads.table import workload_of


def make_draft(values: Values, profile: Profile, cluster: Cluster | None) -> Draft:
    """Complete a partial plan, or raise BadInput. Without a cluster, the defaults that depend on one are left out."""
    layered = merge(sbatch_variables(os.environ), profile.plan_values, values)
    merged, secrets = lift_secrets(drop_unused_settings(layered, values))
    plan = validate(Plan, merged, "The plan")
    paths = absolute_paths(plan)
    settled = merge(without(plan_values(plan), list(paths)), nest(paths))
    if plan.output_path:
        settled = with_own_output(settled, paths["output_path"])
    plan = validate(Plan, settled, "The plan")
    asked = plan.resources
    gpus_to_place = asked.gpus if asked.gpus and not given_layout(asked) else None
    plan, defaulted = _fill_defaults(plan, cluster or Cluster((), ()), profile)
    program = workload_of(plan).program(plan)
    return Draft(plan, program, render(plan, program), profile, defaulted, secrets, gpus_to_place)


def redraft(draft: Draft, plan: Plan) -> Draft:
    """Return the draft with a changed plan, and the script for that. No default is worked out anew."""
    program = workload_of(plan).program(plan)
    return replace(draft, plan=plan, program=program, script=render(plan, program))


def with_values(draft: Draft, values: Mapping[str, Any]) -> Draft:
    """Return the draft with these values for dotted keys."""
    before = plan_values(draft.plan)
    after = merge(before, nest(dict(values)))
    return draft if after == before else redraft(draft, validate(Plan, after, "The plan"))


def _in_a_shape(plan: Plan, cluster: Cluster, profile: Profile) -> tuple[Plan, defaults.Defaults]:
    """Return the plan with nodes and GPUs on each for its GPUs in all, and the partition that this takes."""
    site = validate(Resources, merge(profile.plan_values).get("resources", {}), "The profile")
    on_one_node = workload_of(plan).program(plan).is_single_process
    layout = layout_for(plan.resources, cluster, site.gpus_per_node, on_one_node=on_one_node)
    shape = {"resources": {"nodes": layout.nodes, "gpus_per_node": layout.gpus_per_node}}
    shaped = validate(Plan, merge(plan_values(plan), shape), "The plan")
    return shaped, {"resources.partition": layout.partition} if layout.partition else {}


def _fill_defaults(plan: Plan, cluster: Cluster, profile: Profile) -> tuple[Plan, list[str]]:
    """Return the complete plan, and the dotted keys that were filled, which a resubmit works out anew."""
    workload = workload_of(plan)
    filled: list[str] = []

    def fill(values: defaults.Defaults) -> None:
        nonlocal plan
        plan, keys = defaults.fill_unset(plan, values)
        filled.extend(keys)

    # Each step may use what the earlier ones filled.
    fill(workload.defaults(plan))
    if plan.resources.gpus is not None:
        plan, partition = _in_a_shape(plan, cluster, profile)
        fill(partition)
    fill(defaults.node_count(plan))
    if plan.body:
        # A body brings its own resources and environment.
        return plan, filled
    # The active environment is the user's choice. It does not count as filled, so a resubmit keeps it.
    active = active_environment_defaults(plan, as_at_the_prompt=workload.uses_active_environment)
    plan, _ = defaults.fill_unset(plan, active)
    fill(fallback_environment_defaults(plan))
    fill(defaults.gpu_count(plan, cluster, workload.program(plan)))
    fill(defaults.partition_with_gpus(plan, cluster))
    fill(workload.defaults_once_placed(plan, cluster))
    fill(defaults.share_of_node(plan, cluster))
    fill(defaults.time_limit(plan, cluster))
    fill(defaults.warning_time(plan))
    return plan, filled
