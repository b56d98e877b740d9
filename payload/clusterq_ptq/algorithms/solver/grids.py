"""The values that a weight may take in each number format, and the scales that are worth trying.

Weights lie as [..., columns, rows] here, so that one column is contiguous, and scales as [..., groups, rows].
"""

from dataclasses import dataclass
from typing import Any

import torch

from clusterq_ptq.modelopt_private.scales import is_dynamic
from clusterq_ptq.number_formats import E2M1_MAX, E4M3_MAX, E4M3_SMALLEST, round_e2m1, round_e4m3
from clusterq_ptq.spec.schemes import E2M1, E4M3, Element

E8M0 = (8, 0)
_FLOAT_LIMITS = {E2M1: E2M1_MAX, E4M3: E4M3_MAX}
_SMALLEST_SCALE = 2.0**-24  # float16's least
_NVFP4_GROUP = 16
# The scales to try, as multiples of the one that just fits a group. E2M1's values lie closer together
# below 4 than above, so a larger scale often suits it better.
_INTEGER_RANGE, _WHOLE_ROW_RANGE, _NVFP4_RANGE = (1.04, 0.74), (1.0, 0.6), (0.85, 1.6)
_FP8_RANGE = (1.0, 1.9)  # Its values repeat in each octave, so the scale only shifts them.
_OVERHANG = 0.3  # An integer's largest value may lie this many steps beyond the last code.


@dataclass(frozen=True)
class Grid:
    element: Element
    lowest: float
    highest: float
    # So many neighbours in a row share a scale.
    group_size: int
    is_whole_row: bool
    # E4M3 or E8M0, or None for a scale in the model's own type.
    scale_type: Element | None
    dtype: torch.dtype
    # If not, a scale is shared between rows, and follows from their largest value.
    has_free_scales: bool
    # Integers have one more code below zero than above. A negative scale gives it to the other side.
    has_signed_scales: bool = False

    @classmethod
    def of(cls, quantizer: Any, weight: torch.Tensor, *, signed_scales: bool = False) -> "Grid | None":
        """Return the grid of a quantizer for [..., out, in] weights. None means that only it knows how to round."""
        if not quantizer.is_enabled or quantizer.backend or quantizer.rotate_is_enabled or quantizer.unsigned:
            return None
        element, blocks = quantizer.num_bits, quantizer.block_sizes or {}
        width = weight.shape[-1]
        group_size = blocks.get(-1) or width
        if width % group_size or not _has_known_scales(quantizer, weight):
            return None

        if isinstance(element, int):
            highest = 2.0 ** (element - 1) - 1
            lowest = -highest if quantizer.narrow_range else -highest - 1
        elif element in _FLOAT_LIMITS:
            lowest, highest = -_FLOAT_LIMITS[element], _FLOAT_LIMITS[element]
        else:
            return None

        if blocks:
            is_by_row = -1 in blocks and not blocks.get(-2)
        else:
            is_by_row = _scaled_axes(quantizer, weight) == set(range(weight.dim() - 1))
        is_grouped_int4 = element == 4 and bool(blocks) and is_by_row
        return cls(
            element=element,
            lowest=lowest,
            highest=highest,
            group_size=group_size,
            is_whole_row=not blocks.get(-1),
            scale_type=blocks.get("scale_bits"),
            dtype=weight.dtype,
            has_free_scales=is_by_row,
            has_signed_scales=signed_scales and is_grouped_int4 and lowest < -highest,
        )

    def codes(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Return the multiple of its scale that each value is rounded to."""
        multiples = values / scales
        if self.element == E2M1:
            return round_e2m1(multiples)
        if self.element == E4M3:
            return round_e4m3(multiples)
        return multiples.round_().clamp_(self.lowest, self.highest)

    def storable(self, scales: torch.Tensor, tensor_scales: torch.Tensor | None = None) -> torch.Tensor:
        """Return the nearest scales that an export can hold. NVFP4's are multiples of `tensor_scales`."""
        if self.scale_type == E8M0:
            return scales.clamp(min=_SMALLEST_SCALE).log2_().round_().exp2_()
        if tensor_scales is not None:
            return round_e4m3((scales / tensor_scales).clamp_(min=E4M3_SMALLEST)).mul_(tensor_scales)
        sizes = scales.abs().clamp_(min=_SMALLEST_SCALE).to(self.dtype).float()
        return sizes.copysign_(scales) if self.has_signed_scales else sizes

    def candidates(self, group: torch.Tensor, count: int, tensor_scales: torch.Tensor | None) -> torch.Tensor:
        """Return scales for a group of columns, as [..., candidates, rows]."""
        above, below = group.amax(-2, keepdim=True), group.amin(-2, keepdim=True).neg_()
        if self.scale_type == E8M0:
            # The export takes the scale from the rounded weights. That can only be finer, and so holds them.
            fitting = (torch.maximum(above, below) / self.highest).clamp_(min=_SMALLEST_SCALE)
            fitting = fitting.log2_().ceil_().exp2_()
            return torch.cat([fitting, fitting / 2], -2)

        if not isinstance(self.element, int):
            fitting = torch.maximum(above, below) / self.highest
            first, last = _NVFP4_RANGE if self.element == E2M1 else _FP8_RANGE
        else:
            short, long = self.highest + _OVERHANG, _OVERHANG - self.lowest
            fitting = torch.maximum(above / short, below / long)
            if self.has_signed_scales:
                mirrored = torch.maximum(above / long, below / short)
                fitting = torch.where(mirrored < fitting, -mirrored, fitting)
            first, last = _WHOLE_ROW_RANGE if self.is_whole_row else _INTEGER_RANGE
        multiples = torch.linspace(first, last, count, device=group.device)
        return self.storable(fitting * multiples[:, None], tensor_scales)

    def errors(self, group: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
        """Return what plain rounding with each candidate leaves, as [..., columns, candidates, rows]."""
        values, scales = group.unsqueeze(-2), candidates.unsqueeze(-3)
        codes = self.codes(values, scales)
        return torch.addcmul(values, codes, scales, value=-1, out=codes)


def least_costly(candidates: torch.Tensor, errors: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """Return the index of each row's best candidate, as [batch, 1, rows]. `errors` is overwritten.

    `importance` is [batch, columns], and weighs the square of each column's error.
    """
    costs = importance.unsqueeze(1) @ errors.square_().flatten(2)
    return costs.view_as(candidates).min(1, keepdim=True).indices


def search_scales(
    grid: Grid, group: torch.Tensor, importance: torch.Tensor, count: int, tensor_scales: torch.Tensor | None
) -> torch.Tensor:
    """Return the best of `count` scales for plainly rounding [batch, columns, rows], as [batch, 1, rows]."""
    candidates = grid.candidates(group, count, tensor_scales)
    if not grid.is_whole_row:
        return candidates.gather(1, least_costly(candidates, grid.errors(group, candidates), importance))

    # All candidates at once would take that many copies of the whole weight.
    costs = []
    for candidate in candidates.split(1, dim=1):
        costs.append(importance.unsqueeze(1) @ grid.errors(group, candidate).square_().flatten(2))
    return candidates.gather(1, torch.cat(costs, 1).min(1, keepdim=True).indices)


def _scaled_axes(quantizer: Any, weight: torch.Tensor) -> set[int]:
    axes = [quantizer.axis] if isinstance(quantizer.axis, int) else quantizer.axis or []
    return {axis % weight.dim() for axis in axes}


def _has_known_scales(quantizer: Any, weight: torch.Tensor) -> bool:
    blocks = quantizer.block_sizes or {}
    if not blocks:
        leading_axes = [set(range(count)) for count in range(weight.dim())]
        return not is_dynamic(quantizer) and _scaled_axes(quantizer, weight) in leading_axes
    if any(isinstance(axis, int) and axis not in (-1, -2) for axis in blocks):
        return False
    if blocks.get("scale_bits") == E8M0:
        return not isinstance(quantizer.num_bits, int)
    if blocks.get("type") == "dynamic" or is_dynamic(quantizer):
        return False
    if blocks.get("scale_bits") == E4M3:
        return quantizer.num_bits == E2M1 and blocks.get(-1) == _NVFP4_GROUP
    return blocks.get("scale_bits") is None and quantizer.num_bits != E2M1 and bool(blocks.get(-1))
