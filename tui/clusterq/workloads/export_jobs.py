"""The workloads that use a finished export: serving it, and evaluating it beside its source."""

import os
from collections.abc import Iterator
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.plan.defaults import Defaults, short_name
from clusterq.plan.draft import Draft
from clusterq.plan.model import Evaluate, Plan, Serve
from clusterq.plan.paths import inputs_to_mount, is_local
from clusterq.plan.payload import payload_arguments
from clusterq.plan.program import Program
from clusterq.preflight.files import check_workload_inputs
from clusterq.preflight.packages import check_packages
from clusterq.workloads.base import Workload
from clusterq.workloads.one_process import check_one_process, one_process_defaults
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_jobs import backend_of, check_evaluation

_OTHER_RUNTIME = "Activate an environment that has it, or choose one with --venv, --conda or --image."


class _ExportWorkload(Workload):
    """One process on one node, which spreads the model over that node's GPUs by itself."""

    uses_active_environment = True

    def defaults(self, plan: Plan) -> Defaults:
        name = f"{plan.workload}-{short_name(_job_of(plan).model)}"
        return {"name": name} | one_process_defaults(plan)

    def program(self, plan: Plan) -> Program:
        job = _job_of(plan)
        return Program(
            payload_arguments(job),
            is_payload=True,
            device=plan.evaluate.device if plan.evaluate else "cuda",
            is_single_process=True,
            input_paths=inputs_to_mount(job) if plan.runtime.image else (),
        )

    def check_request(self, draft: Draft) -> Iterator[Finding]:
        plan, job = draft.plan, _job_of(draft.plan)
        yield from check_one_process(plan)
        # A job that this one waits for may yet make its inputs.
        if plan.resources.dependency:
            return
        yield from check_workload_inputs(draft)
        model = Path(job.model)
        is_made = is_local(job.model) and model.exists() and not draft.awaits(job.model)
        if is_made and not (model / "config.json").exists():
            message = f"{model} is no model: it has no config.json."
            yield Finding("model", "error", message, "Name a finished quantization with --from JOB.")


class ServeWorkload(_ExportWorkload):
    def check_software(self, draft: Draft) -> Iterator[Finding]:
        return check_packages(draft.plan, ["vllm"], _OTHER_RUNTIME)


class EvaluateWorkload(_ExportWorkload):
    def check_request(self, draft: Draft) -> Iterator[Finding]:
        yield from super().check_request(draft)
        job = draft.plan.evaluate
        assert job
        # What lies in an awaited folder today says nothing.
        unmade = {key: os.devnull for key in ("model", "source") if draft.awaits(getattr(job, key))}
        try:
            check_evaluation(job.model_copy(update=unmade))
        except JobRefused as refusal:
            yield Finding("evaluate", "error", refusal.cause, refusal.fix)

    def check_software(self, draft: Draft) -> Iterator[Finding]:
        job = draft.plan.evaluate
        assert job
        if backend_of(job) == "vllm":
            fix = f"{_OTHER_RUNTIME} With --set backend=hf, transformers takes vLLM's place."
            return check_packages(draft.plan, ["lm_eval", "vllm"], fix)
        modules = ["lm_eval", "transformers", "accelerate"]
        if job.adapter:
            modules.append("peft")
        return check_packages(draft.plan, modules, _OTHER_RUNTIME)


def _job_of(plan: Plan) -> Serve | Evaluate:
    job = plan.serve or plan.evaluate
    assert job
    return job
