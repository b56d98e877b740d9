"""What transformers misreads in a compressed-tensors export. It does so without an error for some of them."""

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import MergeModulelist

from clusterq_ptq.linears import conv1d_weights
from clusterq_ptq.spec.compressed import EXPERTS_IN_TRANSFORMERS
from clusterq_ptq.spec.layers import stays_plain_in_engines
from clusterq_ptq.spec.report import NOT_FOR_TRANSFORMERS
from clusterq_ptq.validation.export import Export

_ONE_EXPERT = re.compile(r"\.experts\.\d+\..*weight$")
_CAUTION = f"{NOT_FOR_TRANSFORMERS}, which"


def why_not_transformers(export: Export, model: Any) -> str | None:
    """Return a warning if transformers would not run the export as an engine does. `model` needs no weights."""
    if conv1d_weights(model):
        return f"{_CAUTION} cannot unpack Conv1D layers."
    of_experts = set()
    for key in export.files.entries:
        if _ONE_EXPERT.search(key) and not stays_plain_in_engines(key):
            entry = export.declared_format(key)
            of_experts.add((entry.get("quant_algo", "").lower(), entry.get("group_size")))
    if not of_experts or not _stacks_experts(model):
        return None
    if not _gathers_experts(model):
        return f"{_CAUTION} reads this model's experts only as stacks, and those have no packed form."
    if len(of_experts) > 1 or any(name not in EXPERTS_IN_TRANSFORMERS for name, _ in of_experts):
        names = ", ".join(EXPERTS_IN_TRANSFORMERS)
        return f"{_CAUTION} reads experts only if all of them are in one of {names}."
    return None


def _stacks_experts(model: Any) -> bool:
    """Experts that are Linears take any scheme. In this layout, transformers makes Linears of Llama 4's."""
    has_stacks = any(name.endswith(".experts.down_proj") for name, _ in model.named_parameters())
    return has_stacks and not model.config.model_type.startswith("llama4")


def _gathers_experts(model: Any) -> bool:
    for conversion in get_model_conversion_mapping(model):
        if any(isinstance(step, MergeModulelist) for step in getattr(conversion, "operations", ())):
            return True
    return False
