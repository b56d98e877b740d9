"""The workloads that run a web server for their user: Jupyter and TensorBoard."""

import os
from collections.abc import Iterator

from clusterq.base.findings import Finding
from clusterq.plan.defaults import Defaults, memory_caps
from clusterq.plan.draft import Draft
from clusterq.plan.environments import prefix_of
from clusterq.plan.model import Jupyter, Plan, TensorBoard
from clusterq.plan.paths import inputs_to_mount, local_inputs
from clusterq.plan.payload import payload_arguments
from clusterq.plan.placement import suitable_nodes
from clusterq.plan.program import Program
from clusterq.preflight.files import check_readable
from clusterq.preflight.packages import check_packages
from clusterq.slurm.cluster import Cluster
from clusterq.workloads.base import Workload
from clusterq.workloads.one_process import check_one_process, one_process_defaults
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.servers import MINIMUM_PYTHON, check_jupyter_flags, check_tensorboard_flags
from clusterq_ptq.spec.versions import is_older

# Without GPUs there is no share of a node to go by, and Slurm's own default may be 1 GB.
_MEMORY_WITHOUT_GPUS_MIB = 8192


class _ServerWorkload(Workload):
    uses_active_environment = True
    # The module that it imports, which is also its name on PyPI.
    package: str

    def defaults(self, plan: Plan) -> Defaults:
        return {"name": plan.workload} | one_process_defaults(plan)

    def defaults_once_placed(self, plan: Plan, cluster: Cluster) -> Defaults:
        resources = plan.resources
        if resources.gpus_per_node or resources.exclusive or resources.has_directive("--mem-per-cpu"):
            return {}
        limits = [node.memory_mib // 4 for node in suitable_nodes(cluster, resources)]
        if not limits or not min(limits):
            return {}
        limits += memory_caps(cluster.partitions_named(resources.partition), resources.cpus_per_task or 1)
        return {"resources.mem": f"{min(_MEMORY_WITHOUT_GPUS_MIB, *limits)}M"}

    def program(self, plan: Plan) -> Program:
        job = _job_of(plan)
        return Program(
            payload_arguments(job),
            is_payload=True,
            is_single_process=True,
            input_paths=inputs_to_mount(job) if plan.runtime.image else (),
        )

    def check_request(self, draft: Draft) -> Iterator[Finding]:
        job = _job_of(draft.plan)
        yield from check_one_process(draft.plan)
        try:
            self._check_flags(job.flags)
        except JobRefused as refusal:
            yield Finding("server-option", "error", refusal.cause, refusal.fix)
        for rule, path in local_inputs(job):
            if os.path.isfile(path):
                yield Finding(
                    "missing-path", "error", f"{path} is no folder.", "Name the folder that holds it."
                )
            else:
                yield from self._check_folder(rule.role, path)

    def _check_flags(self, flags: list[str]) -> None:
        raise NotImplementedError

    def _check_folder(self, role: str, path: str) -> Iterator[Finding]:
        return check_readable({role: path})

    def check_software(self, draft: Draft) -> Iterator[Finding]:
        plan, prefix = draft.plan, prefix_of(draft.plan.runtime)
        other = "choose an environment with --venv, --conda or --image."
        folders = list(prefix.glob("lib/python3.*/site-packages")) if prefix else []
        versions = [folder.parent.name.removeprefix("python") for folder in folders]
        if versions and all(is_older(version, MINIMUM_PYTHON) for version in versions):
            message = f"{prefix} has Python {versions[0]}, and the job needs {MINIMUM_PYTHON} or newer."
            yield Finding("missing-packages", "error", message, other.capitalize())
        elif not any(item.lower().startswith(self.package) for item in plan.runtime.packages):
            fix = f"Run `pip install {self.package}` there, add --package {self.package}, or {other}"
            yield from check_packages(plan, [self.package], fix)


class JupyterWorkload(_ServerWorkload):
    package = "jupyterlab"

    def _check_flags(self, flags: list[str]) -> None:
        check_jupyter_flags(flags)


class TensorBoardWorkload(_ServerWorkload):
    package = "tensorboard"

    def defaults(self, plan: Plan) -> Defaults:
        resources = plan.resources
        wants_gpus = resources.gpus or resources.gpu_type
        return super().defaults(plan) | ({} if wants_gpus else {"resources.gpus_per_node": 0})

    def _check_flags(self, flags: list[str]) -> None:
        check_tensorboard_flags(flags)

    def _check_folder(self, role: str, path: str) -> Iterator[Finding]:
        if os.path.lexists(path):
            yield from super()._check_folder(role, path)
        else:
            # A training job that still waits will make it.
            fix = "Check the path. TensorBoard shows it once it appears."
            yield Finding("missing-path", "warning", f"The {role} {path} does not exist.", fix)


def _job_of(plan: Plan) -> Jupyter | TensorBoard:
    job = plan.jupyter or plan.tensorboard
    assert job
    return job
