"""The workloads, by the key of a plan that chooses each."""

from clusterq.plan.model import Plan
from clusterq.workloads.base import Workload
from clusterq.workloads.comm_test import CommTestWorkload
from clusterq.workloads.command.workload import CommandWorkload
from clusterq.workloads.export_jobs import EvaluateWorkload, ServeWorkload
from clusterq.workloads.quantize.workload import QuantizeWorkload
from clusterq.workloads.servers import JupyterWorkload, TensorBoardWorkload
from clusterq.workloads.shell import ShellWorkload

_BY_KEY: dict[str, Workload] = {
    "quantize": QuantizeWorkload(),
    "comm_test": CommTestWorkload(),
    "serve": ServeWorkload(),
    "evaluate": EvaluateWorkload(),
    "jupyter": JupyterWorkload(),
    "tensorboard": TensorBoardWorkload(),
    "shell": ShellWorkload(),
    "command": CommandWorkload(),
    "body": Workload(),
}


def workload_of(plan: Plan) -> Workload:
    return _BY_KEY[plan.workload]
