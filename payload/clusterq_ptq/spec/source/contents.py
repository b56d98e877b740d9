"""What a source holds, and the plain model that it stands for: merged, dequantized and named as usual."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from clusterq_ptq.spec.source.adapter import Adapter, read_adapter
from clusterq_ptq.spec.source.adapter_fit import merged_tensors, vocabulary_size
from clusterq_ptq.spec.source.files import Tensor, declared_dtype, sized_tensor
from clusterq_ptq.spec.source.parts import SourceParts
from clusterq_ptq.spec.source.scaled import (
    ScaledWeight,
    find_scaled,
    plain_tensors,
    scaled_method,
    without_quantization,
)
from clusterq_ptq.spec.source.side_files import unloaded_weights
from clusterq_ptq.spec.source.state_dicts import Origin, find_origins
from clusterq_ptq.spec.source.weights import SAFETENSORS, StoredWeights, read_files, read_weights

# Older releases of transformers saved these models' causal masks, which grow with the square of the context.
_TYPES_WITH_MASKS = ("gpt2", "gpt_neo", "gpt_neox", "gptj")
_MASK = re.compile(r".*\.(attn|attention)\.(masked_)?bias")


@dataclass(frozen=True)
class Contents:
    """The fields are in the order of the steps from the files to the plain model."""

    stored: StoredWeights
    origins: dict[str, Origin]
    scaled: dict[str, ScaledWeight]
    adapter: Adapter | None
    config: dict[str, Any]
    # These serve the checks and the estimates. The job, which can build the model, may name a few otherwise.
    tensors: dict[str, Tensor]

    @property
    def is_renamed(self) -> bool:
        return self.origins.keys() != self.stored.tensors.keys()

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.size for tensor in self.stored.tensors.values())


def read_contents(parts: SourceParts) -> Contents:
    label, config = parts.weights.label, parts.described.config
    stored = read_weights(parts.weights)
    if scaled_method(config) and stored.kind == SAFETENSORS and (heads := unloaded_weights(parts.weights)):
        # A copy of an MTP head's file would keep a format that the export does not declare.
        stored = read_files(parts.weights, [*stored.files, *heads])
    origins = find_origins(label, stored.tensors, config)
    tensors = {name: origin.tensor for name, origin in origins.items()}
    scaled = find_scaled(label, tensors, config)
    tensors = plain_tensors(tensors, scaled)
    tensors = {name: tensor for name, tensor in tensors.items() if not is_unused_mask(name, config)}
    if scaled:
        config = without_quantization(config)
    if stored.kind != SAFETENSORS:
        tensors = _in_the_models_type(tensors, config)
        if config.get("tie_word_embeddings") and "model.embed_tokens.weight" in tensors:
            tensors.pop("lm_head.weight", None)  # A model's state lists a tied weight under both names.

    adapter = read_adapter(parts.adapter) if parts.adapter else None
    if adapter:
        tensors = merged_tensors(adapter, tensors, config)
        if size := vocabulary_size(adapter):
            config = with_setting(config, "vocab_size", size)
    return Contents(stored, origins, scaled, adapter, config, tensors)


def is_unused_mask(name: str, config: dict[str, Any]) -> bool:
    """transformers and the engines build these anew. A model's own code may still load them."""
    is_native = config.get("model_type") in _TYPES_WITH_MASKS and "auto_map" not in config
    return is_native and bool(_MASK.fullmatch(name))


def with_setting(config: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """Return the config with a setting of the language model changed, at each level that has it."""
    changed = copy.deepcopy(config)
    text = changed.get("text_config")
    if isinstance(text, dict):
        text[name] = value
    if name in changed or not isinstance(text, dict):
        changed[name] = value
    return changed


def _in_the_models_type(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """Training keeps master weights in FP32, also for a model that runs in 16 bits."""
    dtype = declared_dtype(config) or "BF16"
    narrowed = {}
    for name, tensor in tensors.items():
        narrowed[name] = sized_tensor(tensor.shape, dtype) if tensor.dtype == "F32" else tensor
    return narrowed
