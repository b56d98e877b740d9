"""What ModelOpt's export would fail on only after calibration, told from a model without its weights."""

from typing import Any

from torch import nn

from clusterq_ptq.linears import transposed_stacks
from clusterq_ptq.modelopt_private.formats import first_format, first_stage, unlisted_expert_blocks
from clusterq_ptq.quantizers.fused_layers import quantized_layers
from clusterq_ptq.quantizers.insertion import cache_quantizers
from clusterq_ptq.recipe import Recipe
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_formats import unpackable_experts

# These leave a scale for each input channel, which the export then averages over a layer's experts.
_SCALE_INPUTS = {"awq_lite", "awq_full", "svdquant"}


def check_packing(model: Any, recipe: Recipe, *, is_loaded_whole: bool) -> None:
    _check_cache(model, recipe)
    _check_weights(model, recipe)
    if _averages_over_experts(model, recipe, is_loaded_whole) and (blocks := unlisted_expert_blocks(model)):
        raise JobRefused(
            f"ModelOpt cannot export the recipe {recipe.name} for a model with experts in {blocks[0]}.",
            "Use --recipe w4a16 or nvfp4a16 in compressed-tensors. Both take --method awq.",
        )


def _check_cache(model: nn.Module, recipe: Recipe) -> None:
    for quantizer in cache_quantizers(model).values():
        if quantizer.is_enabled and isinstance(quantizer.num_bits, int):
            raise JobRefused(
                f"The recipe {recipe.name} has an integer KV cache, which ModelOpt cannot export.",
                "Replace it with --kv-cache fp8 or none.",
            )


def _check_weights(model: Any, recipe: Recipe) -> None:
    shared_stacks = transposed_stacks(model)
    for layer in quantized_layers(model):
        quantizer = first_stage(model.get_submodule(layer.weights[0]))
        is_float = isinstance(quantizer.num_bits, tuple)  # Its bits of exponent and of mantissa.
        if not quantizer.is_enabled or is_float:
            continue
        if layer.name in shared_stacks:
            raise unpackable_experts(model.config.model_type, recipe.name)
        if quantizer.num_bits == 8 and quantizer.block_sizes:
            raise JobRefused(
                f"The recipe {recipe.name} gives {layer.name} INT8 in blocks, which ModelOpt cannot export.",
                "Use --recipe w8a16 or mxfp8.",
            )


def _averages_over_experts(model: nn.Module, recipe: Recipe, is_loaded_whole: bool) -> bool:
    """ModelOpt goes by the name of the first layer's format. It names INT4 after AWQ, whatever the method."""
    name, methods = first_format(model), set(recipe.method.split("+"))
    if "awq" in name:
        return is_loaded_whole or "awq_clip" in methods or bool(methods & _SCALE_INPUTS)
    return "nvfp4" in name and bool(methods & _SCALE_INPUTS)
