"""Packs a weight with the library's compressors, many experts at a time.

Every scheme is first put as scales for the groups of each row. A stack of experts is then one tall matrix, and
takes as many kernel calls as a Linear of its size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor

from clusterq_ptq.exporters.compressed.config import library_scheme
from clusterq_ptq.number_formats import E4M3_MAX, NVFP4_RANGE, nvfp4_block_scales
from clusterq_ptq.spec.chunks import COMPRESSED_AT_ONCE
from clusterq_ptq.spec.schemes import Scaling, Scheme
from clusterq_ptq.storage.checkpoint import Tensors


@dataclass(frozen=True)
class Maxima:
    """The largest magnitudes that a stack's scales are to cover."""

    # As [experts, *Scheme.scale_shape]. It is None if calibration measured only whole tensors.
    of_groups: torch.Tensor | None
    of_tensors: torch.Tensor  # As [experts, 1, 1].


def read_maxima(weight: torch.Tensor, quantizers: list[Any], scheme: Scheme) -> Maxima:
    """Return what calibration left in the quantizers of an [experts, out, in] weight."""
    experts, rows, columns = weight.shape
    share = experts // len(quantizers)
    found = []
    for index, quantizer in enumerate(quantizers):
        amax = quantizer.amax
        if amax is None:  # ModelOpt's own loop does not measure an expert that got no token.
            amax = _measure(weight[index * share : (index + 1) * share], quantizer, scheme)
        found.append(amax.flatten())
    maxima = torch.cat(found).to(weight.device, torch.float32)

    if len(maxima) == len(quantizers) and scheme.weights in (Scaling.TENSOR, Scaling.TENSOR_GROUP):
        return Maxima(None, maxima.repeat_interleave(share).view(-1, 1, 1))
    maxima = maxima.view(experts, *scheme.scale_shape(rows, columns))
    stated: list[Any] = [getattr(quantizer, "global_amax", None) for quantizer in quantizers]
    if any(value is None for value in stated):
        return Maxima(maxima, maxima.amax((1, 2), keepdim=True))
    of_tensors = torch.cat([value.flatten() for value in stated]).to(maxima)
    return Maxima(maxima, of_tensors.repeat_interleave(share).view(-1, 1, 1))


def _measure(weight: torch.Tensor, quantizer: Any, scheme: Scheme) -> torch.Tensor:
    is_dynamic_nvfp4 = scheme.weights == Scaling.TENSOR_GROUP and not quantizer.is_static_block_quant
    if scheme.weights == Scaling.TENSOR or is_dynamic_nvfp4:
        return weight.abs().amax()
    maxima = _group_maxima(weight, scheme)
    if scheme.weights == Scaling.BLOCK and scheme.group_size:
        maxima = torch.stack([block.amax(1) for block in torch.split(maxima, scheme.group_size, 1)], 1)
    return maxima


def _group_maxima(weight: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    return torch.unflatten(weight.abs(), -1, (-1, scheme.group_size or weight.shape[-1])).amax(-1)


def pack_weight(weight: torch.Tensor, maxima: Maxima, scheme: Scheme) -> Tensors:
    """Return an [experts, out, in] weight and its scales on the host, each with the experts as its first axis.

    They have ModelOpt's names: `weight`, `weight_scale` and, for NVFP4, `weight_scale_2`.
    """
    experts, rows, columns = weight.shape
    step = max(COMPRESSED_AT_ONCE // (rows * columns), 1)
    packed: Tensors = {}
    for first in range(0, experts, step):
        some = slice(first, first + step)
        of_groups = None if maxima.of_groups is None else maxima.of_groups[some]
        tensors = _pack_experts(weight[some], Maxima(of_groups, maxima.of_tensors[some]), scheme)
        for leaf, tensor in tensors.items():
            if leaf not in packed:
                packed[leaf] = torch.empty(experts, *tensor.shape[1:], dtype=tensor.dtype, device="cpu")
            packed[leaf][some].copy_(tensor)
    return packed


def _pack_experts(weight: torch.Tensor, maxima: Maxima, scheme: Scheme) -> Tensors:
    experts, rows, columns = weight.shape
    if scheme.weights == Scaling.TENSOR_GROUP:
        tensor_scale = _nonzero(maxima.of_tensors / NVFP4_RANGE)
        of_groups = _group_maxima(weight, scheme).float() if maxima.of_groups is None else maxima.of_groups
        block_scales = nvfp4_block_scales(of_groups, tensor_scale)
        scales = block_scales * tensor_scale
        stored = {
            "weight_scale": block_scales.to(torch.float8_e4m3fn),
            "weight_scale_2": tensor_scale.view(experts, 1),
        }
    else:
        largest = 2 ** (scheme.bits - 1) - 1 if isinstance(scheme.element, int) else E4M3_MAX
        exact = (maxima.of_tensors if maxima.of_groups is None else maxima.of_groups) / largest
        # The weights are rounded by the scale as it is stored.
        scales = _nonzero(exact.to(weight.dtype if scheme.scale_bytes == 2 else torch.float32))
        stored = {"weight_scale": scales.view(experts, 1) if maxima.of_groups is None else scales}
    if scheme.weights == Scaling.BLOCK and scheme.group_size:
        scales = scales.repeat_interleave(scheme.group_size, 1)[:, :rows]
    row_scales = scales.float().expand(experts, rows, -1).flatten(0, 1)

    by_rows = library_scheme(scheme, by_rows=True)
    compressor = BaseCompressor.get_value_from_registry(by_rows.format)
    step = max(COMPRESSED_AT_ONCE // columns, 1)
    matrix, pieces = weight.flatten(0, 1), []
    for values, scale in zip(matrix.split(step), row_scales.split(step), strict=True):
        compressed = compressor.compress({"weight": values.float(), "weight_scale": scale}, by_rows)
        pieces.append(compressed["weight_packed" if "weight_packed" in compressed else "weight"])
    return stored | {"weight": torch.cat(pieces).view(experts, rows, -1)}


def _nonzero(scales: torch.Tensor) -> torch.Tensor:
    """A group of zeros takes any scale but zero, which no engine could divide by."""
    return scales.masked_fill(scales == 0, torch.finfo(torch.float16).tiny)
