"""Inspecting a quantization of which earlier jobs will make some inputs. The rest are checked, and size the job."""

from dataclasses import replace
from typing import Any

from clusterq.base.findings import Finding, errors_in
from clusterq.plan.draft import Draft
from clusterq.workloads.base import Inspection
from clusterq.workloads.quantize.inspection import inspect_inputs
from clusterq.workloads.quantize.memory import ModelNeeds
from clusterq_ptq.spec.data.named import BUILTIN

_WITHOUT: dict[str, dict[str, Any]] = {
    "adapter": {"adapter": None},
    "tokenizer": {"tokenizer": None},
    "dataset": {"dataset": BUILTIN, "dataset_config": None, "dataset_split": None, "text_column": None},
    "eval_dataset": {"eval_dataset": None},
}
_AGAIN = "An earlier job may yet mend that. It is checked again when this one starts."


def inspect_what_exists(draft: Draft) -> Inspection:
    job = draft.plan.quantize
    assert job
    awaited = [key for key in ("model", *_WITHOUT) if draft.links.awaits(getattr(job, key))]
    if not awaited:
        return inspect_inputs(draft)
    unmade = [key for key in awaited if getattr(job, key) not in draft.links.doubtful]
    found = _inspect_without(draft, unmade)
    if unmade == awaited or not errors_in(found.findings):
        return found._replace(pins={}) if "model" in awaited else found
    # An input that exists may be one that an earlier job is still writing. Only the others' errors stand.
    certain = _inspect_without(draft, awaited)
    doubts = [finding for finding in errors_in(found.findings) if finding not in certain.findings]
    warnings = [replace(finding, severity="warning", fix=_AGAIN) for finding in doubts]
    return certain._replace(findings=warnings + certain.findings)


def _inspect_without(draft: Draft, keys: list[str]) -> Inspection:
    changes: dict[str, Any] = {}
    for key in keys:
        changes |= _WITHOUT.get(key, {})
    if "model" in keys:
        return _sized_by_stand_in(draft, changes)
    found = inspect_inputs(_with_settings(draft, changes))
    if "tokenizer" in keys:
        # The model may lack a tokenizer, or a config, that is yet to come.
        return found._replace(findings=[finding for finding in found.findings if finding.rule != "model"])
    return found


def _sized_by_stand_in(draft: Draft, changes: dict[str, Any]) -> Inspection:
    """Size the job by the model that the earlier job starts from. It is a guess, so nothing is refused by it."""
    job, stand_in = draft.plan.quantize, draft.links.stand_in
    assert job
    changes = changes | {"model": stand_in or job.model, "revision": None, "pin": []}
    found = inspect_inputs(_with_settings(draft, changes))
    findings = [finding for finding in found.findings if finding.rule == "dataset"]
    if stand_in and isinstance(found.needs, ModelNeeds):
        findings.append(Finding("source", "note", f"Until its model exists, it is sized by {stand_in}."))
        return Inspection(findings, replace(found.needs, model=job.model, is_guess=True))
    message = "Its model's size is not known yet, so it gets the usual time and memory."
    return Inspection([*findings, Finding("source", "note", message)])


def _with_settings(draft: Draft, changes: dict[str, Any]) -> Draft:
    assert draft.plan.quantize
    job = draft.plan.quantize.model_copy(update=changes)
    return replace(draft, plan=draft.plan.model_copy(update={"quantize": job}))
