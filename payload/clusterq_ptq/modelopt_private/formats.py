"""The format in which ModelOpt would export a layer, told from its quantizers."""

from typing import Any

from modelopt.torch.export import layer_utils, quant_utils
from torch import nn


def first_stage(quantizer: Any) -> Any:
    """Return the quantizer that decides the stored codes, of a chain such as INT4 and then FP8."""
    return quantizer[0] if isinstance(quantizer, nn.Sequential) else quantizer


def layer_format(weight_quantizer: Any, input_quantizer: Any) -> dict[str, Any]:
    """Return the layer's entry for hf_quant_config.json, with `quant_algo`. It is empty if unquantized."""
    name = quant_utils._get_quantization_from_quantizers(nn.Module(), weight_quantizer, input_quantizer)
    if name is None:
        return {}
    block = (first_stage(weight_quantizer).block_sizes or {}).get(-1, 0)
    entry = quant_utils.process_layer_quant_config(
        {"layer.quantization": name, "layer.awq_block_size": block}
    )
    return {key: entry[key] for key in ("quant_algo", "group_size") if key in entry}


def first_format(model: nn.Module) -> str:
    """Return ModelOpt's name for the format of the first quantized weight. It is empty if there is none."""
    return str(quant_utils.get_quantization_format(model) or "")


def unlisted_expert_blocks(model: Any) -> list[str]:
    """Return the classes of the model's MoE blocks whose experts ModelOpt's export refuses to list."""
    model_type, classes = model.config.model_type, set()
    for module in model.modules():
        if layer_utils.is_moe(module, model_type):
            try:
                layer_utils.get_experts_list(module, model_type)
            except NotImplementedError:
                classes.add(type(module).__name__.removeprefix("Quant"))
    return sorted(classes)


def quantizer_settings(quantizer: Any) -> dict[str, Any]:
    """Return the `cfg` that gave a quantizer its format."""
    # At its first call, a quantizer for each token turns its block sizes into an axis.
    blocks = quantizer.block_sizes or getattr(quantizer, "_consumed_block_sizes", None)
    # The rows of a stack of experts are counted along two axes.
    axis = 0 if quantizer.axis == (0, 1) else quantizer.axis
    kind = "dynamic" if quantizer._dynamic else "static"
    return {"num_bits": quantizer.num_bits, "axis": axis, "block_sizes": blocks, "type": kind}


def has_constant_maximum(quantizer: Any) -> bool:
    """Say whether a quantizer only casts, with a scale of 1."""
    return bool(quantizer._use_constant_amax)


def is_rounding(quantizer: Any) -> bool:
    """Say whether a quantizer rounds what passes through it. While it calibrates, it does not."""
    return bool(quantizer.is_enabled and quantizer._if_quant)
