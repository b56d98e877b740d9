"""A quantization: what it runs, the order of its checks, and its remedies."""

from collections.abc import Iterator

from clusterq.base.findings import Finding
from clusterq.plan.defaults import Defaults
from clusterq.plan.draft import Draft
from clusterq.plan.model import Plan
from clusterq.plan.paths import inputs_to_mount, output_folders
from clusterq.plan.payload import payload_arguments
from clusterq.plan.program import Program
from clusterq.plan.script.packages import packages_root
from clusterq.preflight.files import check_workload_inputs
from clusterq.preflight.packages import check_payload_packages
from clusterq.slurm.cluster import Cluster
from clusterq.workloads.base import Inspection, Workload
from clusterq.workloads.quantize.awaited import inspect_what_exists
from clusterq.workloads.quantize.defaults import quantize_defaults, runs_in_one_process
from clusterq.workloads.quantize.export import check_export
from clusterq.workloads.quantize.options import check_options, check_recipe
from clusterq.workloads.quantize.serving import serving_gpu
from clusterq.workloads.quantize.source import folders_read
from clusterq.workloads.quantize.versions import check_versions
from clusterq.workloads.remedy import Remedy
from clusterq_ptq.spec.export_formats import layout_of
from clusterq_ptq.spec.schemes import COMPRESSED_TENSORS
from clusterq_ptq.spec.versions import MINIMUM_TORCH, MODULES, REQUIREMENTS

_ALLOCATOR_SETTING = "export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}"


class QuantizeWorkload(Workload):
    def defaults(self, plan: Plan) -> Defaults:
        return quantize_defaults(plan)

    def defaults_once_placed(self, plan: Plan, cluster: Cluster) -> Defaults:
        return serving_gpu(plan, cluster)

    def program(self, plan: Plan) -> Program:
        job, runtime = plan.quantize, plan.runtime
        assert job
        # Any other environment is used as it is.
        installs_requirements = runtime.image or runtime.modelopt_source or runtime.wheels
        return Program(
            payload_arguments(job),
            is_payload=True,
            device=job.device,
            is_single_process=runs_in_one_process(job),
            writes_report=True,
            exports=[_ALLOCATOR_SETTING],
            requirements=REQUIREMENTS if installs_requirements else (),
            minimum_torch=MINIMUM_TORCH,
            input_paths=[*inputs_to_mount(job), *folders_read(plan)] if runtime.image else (),
            output_folders=output_folders(job),
        )

    def check_request(self, draft: Draft) -> Iterator[Finding]:
        plan, job = draft.plan, draft.plan.quantize
        assert job
        yield from check_recipe(plan, job)
        yield from check_options(job)
        yield from check_workload_inputs(draft)
        yield from check_export(plan)
        yield from check_versions(draft)

    def check_software(self, draft: Draft) -> Iterator[Finding]:
        # A job that installs packages gets all of them but torch.
        installs_packages = packages_root(draft.plan, draft.program)
        job, modules = draft.plan.quantize, list(MODULES)
        if job and layout_of(job.export_format, job.recipe, job.engine) == COMPRESSED_TENSORS:
            modules.append("compressed_tensors")
        return check_payload_packages(draft.plan, ["torch"] if installs_packages else modules)

    def inspect(self, draft: Draft) -> Inspection:
        return inspect_what_exists(draft)

    def remedy(self, name: str, plan: Plan, cluster: Cluster | None) -> Remedy | None:
        job = plan.quantize
        assert job
        match name:
            case "no-eval":
                return Remedy("from its last save, without the evaluation", {"quantize.eval": False})
            case "no-verify":
                return Remedy(
                    "from its last save, unchecked", {"quantize.eval": False, "quantize.verify": False}
                )
            case "more-samples":
                return Remedy("with more samples", {"quantize.calib_size": job.calib_size * 4})
            case "more-time":
                return Remedy("to go on from its last save", {})
            case "smaller-batch" if job.batch_size > 1:
                return Remedy("with half the batch", {"quantize.batch_size": job.batch_size // 2})
            case "smaller-batch":
                return super().remedy("more-nodes", plan, cluster)
        return super().remedy(name, plan, cluster)
