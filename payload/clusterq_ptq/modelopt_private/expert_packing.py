"""Packs many experts of a stack at once, into the bytes that ModelOpt packs one expert at a time.

Where scales belong to rows or to blocks, the experts are packed by ModelOpt as one tall matrix. Where an expert
has a scale of its own, its arithmetic is given a column of those scales. The results go to the host in one piece,
and are only there cut into the experts' tensors.
"""

from collections import defaultdict
from typing import Any

import torch
from modelopt.torch.export import moe_utils, quant_format, quant_utils, unified_export_hf
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torch import nn

from clusterq_ptq.modelopt_private.experts import Stack, stacks_of, take_state
from clusterq_ptq.storage.checkpoint import Tensors

_NVFP4 = (quant_format.QUANTIZATION_NVFP4, quant_format.QUANTIZATION_W4A16_NVFP4)
_WITHOUT_TENSOR_SCALE = (
    quant_format.QUANTIZATION_FP8_PC_PT,
    quant_format.QUANTIZATION_INT8_SQ,
    quant_format.QUANTIZATION_INT8_WO,
    quant_format.QUANTIZATION_INT4_AWQ,
    quant_format.QUANTIZATION_MXFP4,
    quant_format.QUANTIZATION_MXFP8,
)
# Packing takes some 13 bytes for each weight. A sixteenth of a stack at a time keeps that below half of the stack.
_CHUNKS = 16
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 2**21, 2**26


def pack_experts(part: nn.Module, prefix: str, dtype: torch.dtype) -> Tensors:
    """Return the tensors of the part's stacked experts, and take those out of the part. The rest is left in it."""
    tensors = {}
    for name, module in list(part.named_modules(prefix=prefix.rstrip("."))):
        stacks = stacks_of(module)
        if not stacks or not all(map(_can_pack_together, stacks)):
            continue
        for stack in stacks:
            for key, tensor in _pack_stack(stack, dtype).items():
                tensors[f"{name}.{key}"] = tensor
        moe_utils._delete_fused_moe_source_attrs(module)
    return tensors


def _can_pack_together(stack: Stack) -> bool:
    if not stack.is_uniform():
        return False
    first = stack.quantizers[0]
    if not first.is_mx_format and "_amax" not in first._buffers:
        return False
    format_name = quant_utils.get_quantization_format(_as_linear(stack, stack.weight[0], first))
    if format_name == quant_format.QUANTIZATION_FP8:
        return bool(first._amax.dim() == 0)
    return format_name in (*_NVFP4, *_WITHOUT_TENSOR_SCALE)


def _as_linear(stack: Stack, weight: torch.Tensor, quantizer: Any) -> Any:
    linear = nn.Module()
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.weight_quantizer = quantizer
    linear.input_quantizer = stack.input_quantizer
    return linear


def _pack_stack(stack: Stack, dtype: torch.dtype) -> Tensors:
    weight, quantizers = stack.weight, list(stack.quantizers)
    weights_a_chunk = min(max(weight.numel() // _CHUNKS, _FEWEST_WEIGHTS), _MOST_WEIGHTS)
    step = max(weights_a_chunk // weight[0].numel(), 1)
    chunks: dict[str, list[torch.Tensor]] = defaultdict(list)
    for start in range(0, len(weight), step):
        chunk = slice(start, start + step)
        for suffix, packed in _pack_chunk(stack, weight[chunk], quantizers[chunk], dtype).items():
            chunks[suffix] += packed.cpu().unbind()
    if (input_scale := _input_scale(stack, dtype)) is not None:
        chunks["input_scale"] = [input_scale.cpu()] * len(weight)

    is_gated = stack.experts._is_gated and stack.projection != "down_proj"
    projections = ("gate_proj", "up_proj") if is_gated else (stack.projection,)
    tensors = {}
    for suffix, by_expert in chunks.items():
        for number, tensor in enumerate(by_expert):
            if suffix == "input_scale" or tensor.dim() == 0:
                # safetensors refuses one tensor with two names.
                pieces = [tensor.clone() for _ in projections]
            else:
                pieces = list(tensor.chunk(len(projections)))
            for projection, piece in zip(projections, pieces, strict=True):
                tensors[f"{number}.{projection}.{suffix}"] = piece
    return tensors


def _input_scale(stack: Stack, dtype: torch.dtype) -> torch.Tensor | None:
    """Return the scale that all the experts share. ModelOpt makes it while it packs any one of them."""
    linear = _as_linear(stack, stack.weight[0], stack.quantizers[0])
    unified_export_hf._export_quantized_weight(linear, dtype)
    return getattr(linear, "input_scale", None)


def _pack_chunk(stack: Stack, weight: torch.Tensor, quantizers: list[Any], dtype: torch.dtype) -> Tensors:
    """Return the experts' packed weights and scales, with the experts along the first dimension of each."""
    joined = _joined(quantizers)
    format_name = quant_utils.get_quantization_format(_as_linear(stack, weight[0], quantizers[0]))
    weight = weight.to(dtype)
    if format_name in _NVFP4:
        return _pack_nvfp4(weight, joined, format_name)
    if format_name == quant_format.QUANTIZATION_FP8:
        scales = joined._amax.float() / joined.maxbound
        return {"weight": (weight / scales).to(torch.float8_e4m3fn), "weight_scale": scales.flatten()}
    return _pack_as_one_matrix(stack, weight, joined, dtype)


def _joined(quantizers: list[Any]) -> Any:
    """Return a quantizer that holds the maxima of all. Those for a whole expert broadcast over its weights."""
    joined = object.__new__(type(quantizers[0]))
    take_state(joined, quantizers[0])
    for name in ("_amax", "_global_amax"):
        if joined._buffers.get(name) is not None:
            maxima = torch.stack([quantizer._buffers[name] for quantizer in quantizers])
            joined._buffers[name] = maxima.view(len(quantizers), -1, 1)
    return joined


def _pack_nvfp4(weight: torch.Tensor, joined: Any, format_name: str) -> Tensors:
    block_scales, expert_scales = NVFP4QTensor.get_weights_scaling_factor_from_quantizer(joined, weight)
    block_size = joined.block_sizes[-1]
    codes = quant_utils.to_quantized_weight(weight, block_scales, format_name, expert_scales, block_size)
    return {"weight": codes, "weight_scale": block_scales, "weight_scale_2": expert_scales.flatten()}


def _pack_as_one_matrix(stack: Stack, weight: torch.Tensor, joined: Any, dtype: torch.dtype) -> Tensors:
    matrix = weight.flatten(0, 1)
    if not joined.is_mx_format:
        joined._buffers["_amax"] = joined._amax.view(-1, 1)
    if hasattr(joined, "_amax_shape_for_export"):
        joined._amax_shape_for_export = (len(matrix), -1)
    linear = _as_linear(stack, matrix, joined)
    unified_export_hf._export_quantized_weight(linear, dtype)
    packed = {"weight": linear.weight.data, "weight_scale": linear.weight_scale}
    return {suffix: torch.unflatten(tensor, 0, (len(weight), -1)) for suffix, tensor in packed.items()}
