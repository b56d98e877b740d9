"""The slow checks of a quantization, which read the model's headers and the data, here or on the hub."""

from pathlib import Path

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding, errors_in
from clusterq.base.units import format_bytes
from clusterq.plan.draft import Draft
from clusterq.workloads.base import Inspection
from clusterq.workloads.quantize import data, hub, model_checks, options, source
from clusterq.workloads.quantize.hub_data import HubData
from clusterq.workloads.quantize.memory import ModelNeeds
from clusterq.workloads.quantize.model_facts import read_facts
from clusterq.workloads.quantize.repositories import Repositories
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.source.parts import find_parts

_FETCH = "Download it first, on the login node, with `clusterq fetch {}`."
# Below this, a download does not hold the GPUs for long.
_LARGE_DOWNLOAD = 5 * 1024**3


def inspect_inputs(draft: Draft) -> Inspection:
    job, runtime = draft.plan.quantize, draft.plan.runtime
    assert job
    if refused := errors_in(options.check_options(job)):
        return Inspection(refused)
    token = draft.secrets.get("HF_TOKEN")
    findings, needs, facts, pins = [], None, None, {}
    repositories = Repositories(runtime, token)
    try:
        parts = find_parts(job, Path(draft.plan.launch.workdir or ""), repositories.open)
        facts = read_facts(parts)
    except (BadInput, JobRefused) as error:
        findings.append(Finding("model", "error", error.cause, error.fix))
    except hub.HubUnreachable as error:
        fix = "The job will fail unless its nodes can download the model."
        return Inspection([Finding("hub", "warning", f"{error.cause} {job.model} was not checked.", fix)])
    else:
        pins = {"quantize.revision": parts.revised.commit or "", "quantize.pin": parts.pins}
        findings += [*repositories.notes, *source.describe_parts(job, parts)]
        needs = ModelNeeds(job.model, facts)
        if facts.download_bytes > _LARGE_DOWNLOAD:
            message = f"The job would download {format_bytes(facts.download_bytes)} while it holds its GPUs."
            findings.append(Finding("download", "warning", message, _FETCH.format(parts.weights.label)))
        findings += source.check_source(job, facts)
        findings += model_checks.check_model(job, facts)
    findings += data.check_data(job)
    hub_data = HubData(job, runtime, token)
    findings += hub_data.check(facts)
    if pins:
        pins["quantize.pin"] = [*parts.pins, *hub_data.pins]
    return Inspection(findings, needs, pins)
