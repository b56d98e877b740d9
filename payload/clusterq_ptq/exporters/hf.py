"""ModelOpt's layout for Hugging Face: safetensors, the source's own config.json, and hf_quant_config.json."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from torch import nn

from clusterq_ptq.exporters.base import HuggingFaceExporter, Packer, read_quantization
from clusterq_ptq.exporters.hf_limits import check_packing
from clusterq_ptq.linears import conv1d_weights
from clusterq_ptq.modelopt_private.exporting import ModelOptPacker, export_whole
from clusterq_ptq.modelopt_private.formats import layer_format
from clusterq_ptq.quantizers.fused_layers import quantized_layers
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.engines import VLLM_RENAMES, architecture_of, format_name
from clusterq_ptq.spec.loading import is_meant_for_serving
from clusterq_ptq.storage.checkpoint import Checkpoint
from clusterq_ptq.storage.files import write_json
from clusterq_ptq.validation.export import Export

_QUANT_CONFIG = "hf_quant_config.json"


class HfExporter(HuggingFaceExporter):
    def check_quantizers(self, model: nn.Module) -> None:
        recipe = self.job.recipe
        is_loaded_whole = self.job.options.loop == "ordinary" or bool(recipe.why_one_process)
        check_packing(model, recipe, is_loaded_whole=is_loaded_whole)
        if is_meant_for_serving(self.job.options):
            self.check_loading(model, _layer_formats(model))

    def new_packer(self, model: nn.Module) -> Packer:
        return ModelOptPacker(model)

    def write_config(self, declared: dict[str, Any] | None) -> None:
        """Write both config files. `declared` is the content that ModelOpt would give hf_quant_config.json."""
        declared = declared or {}
        quantization = declared.get("quantization", {})
        if quantization.get("quant_algo"):
            quantization = _without_excluded_parents(quantization, Checkpoint(self.folder).entries)
            quantization = _with_vllm_names(quantization, architecture_of(self.source_config()))
        block = None
        if quantization.get("quant_algo") or quantization.get("kv_cache_quant_algo"):
            write_json(self.folder / _QUANT_CONFIG, declared | {"quantization": quantization})
            block = _quantization_config(declared, quantization)
        self.write_model_config(block)

    def write_whole_model(self, model: nn.Module, skeleton: Skeleton) -> None:
        declared = export_whole(model, self.folder, conv1d_weights(skeleton.model))
        self.job.ranks.on_rank_zero(lambda: self.write_config(declared))

    def declared_quantization(self) -> dict[str, Any]:
        return read_quantization(self.folder / _QUANT_CONFIG)

    def open_export(self) -> Export:
        return open_hf_export(self.folder, self.job.ranks.device)


def open_hf_export(folder: Path, device: torch.device) -> Export:
    return Export(Checkpoint(folder), read_quantization(folder / _QUANT_CONFIG), _QUANT_CONFIG, device)


def _layer_formats(model: nn.Module) -> dict[str, str]:
    formats = {}
    for layer in quantized_layers(model):
        inputs = layer.input_in(model)
        if entry := layer_format(model.get_submodule(layer.weights[0]), inputs):
            formats[layer.name] = format_name(entry, has_input_scale=bool(inputs and inputs.is_enabled))
    return formats


def _quantization_config(declared: dict[str, Any], quantization: dict[str, Any]) -> dict[str, Any]:
    """Return the block of that name in config.json."""
    if not quantization["quant_algo"]:
        # vLLM reads a cache's scales only under a format for weights. So one is named, and applies to nothing.
        cache = quantization["kv_cache_quant_algo"]
        quantization = {"quant_algo": "FP8", "exclude_modules": ["*"], "kv_cache_quant_algo": cache}
    return dict(convert_hf_quant_config_format(declared | {"quantization": quantization}))


def _without_excluded_parents(quantization: dict[str, Any], tensors: Iterable[str]) -> dict[str, Any]:
    """Drop excluded modules that hold quantized ones, all of which vLLM would take for unquantized.

    ModelOpt lists any module with a tensor that transformers does not load, such as GPT-2's `h.0.attn.bias`.
    """
    parents: set[str] = set()
    for name in tensors:
        if not name.endswith(".weight_scale"):
            continue
        path = name.split(".")[:-2]
        # A checkpoint may lack the first part of the model's names.
        for start in range(len(path)):
            parents.add(".".join(path[start:]))
    excluded = [name for name in quantization["exclude_modules"] if name not in parents]
    return quantization | {"exclude_modules": excluded}


def _with_vllm_names(quantization: dict[str, Any], architecture: str) -> dict[str, Any]:
    """List each layer under vLLM's name too. It would take an unquantized one that it misses for quantized."""
    excluded = set(quantization["exclude_modules"])
    layers = dict(quantization.get("quantized_layers", {}))
    for ours, theirs in VLLM_RENAMES.get(architecture, {}).items():
        excluded |= {name.replace(ours, theirs) for name in excluded}
        layers |= {name.replace(ours, theirs): entry for name, entry in layers.items()}
    extended = quantization | {"exclude_modules": sorted(excluded)}
    if layers:
        extended["quantized_layers"] = layers
    return extended
