"""What the workloads have in common that are one process on one node."""

from collections.abc import Iterator

from clusterq.base.findings import Finding
from clusterq.plan.defaults import Defaults
from clusterq.plan.launchers.srun import SRUN
from clusterq.plan.model import Plan


def one_process_defaults(plan: Plan) -> Defaults:
    if not plan.launch.nproc_per_node and "launcher" not in plan.launch.model_fields_set:
        return {"launch.launcher": SRUN.name, "resources.ntasks_per_node": 1}
    return one_rank_on_each_node(plan)


def one_rank_on_each_node(plan: Plan) -> Defaults:
    return {} if plan.launcher.runs_program_once else {plan.ranks_per_node_key: 1}


def check_one_process(plan: Plan) -> Iterator[Finding]:
    if plan.world_size > 1:
        message = f"A job of this kind is one process, and the plan starts {plan.world_size}."
        yield Finding("one-process", "error", message, "Ask for one node; all its GPUs are used.")
