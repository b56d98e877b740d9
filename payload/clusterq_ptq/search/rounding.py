"""What plain rounding to a scheme changes in a weight, and in its inputs."""

from typing import cast

import torch
from torch import nn

from clusterq_ptq.number_formats import E4M3_MAX, NVFP4_RANGE, nvfp4_round_trip, round_e4m3
from clusterq_ptq.spec.schemes import Scaling, Scheme

# Rounding takes several copies in 32 bits, so a large weight goes in slices of about this many values.
_SLICE = 2**25


def weight_error(weight: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Return the rounded weight less the weight, which is [out, in] or a stack of those."""
    assert scheme.weights
    error = torch.empty_like(weight)
    step = max(1, _SLICE // weight[0].numel())
    if weight.dim() == 2:
        step += -step % (scheme.group_size or 1)  # A slice must not cut a block.
    for values, errors in zip(weight.split(step), error.split(step), strict=True):
        wide = values.float()
        largest = wide.abs().amax((-2, -1), keepdim=True)
        errors.copy_(_round_trip(wide, scheme, scheme.weights, largest) - wide)
    return error


def input_error(inputs: torch.Tensor, scheme: Scheme, largest: torch.Tensor) -> torch.Tensor:
    """Return the rounded inputs less the inputs. `largest` is the magnitude that a static scale has to hold."""
    assert scheme.inputs
    wide = inputs.float()
    return _round_trip(wide, scheme, scheme.inputs, largest.float()) - wide


def _round_trip(
    values: torch.Tensor, scheme: Scheme, scaling: Scaling, largest: torch.Tensor
) -> torch.Tensor:
    size = scheme.group_size or values.shape[-1]
    if scaling == Scaling.TENSOR_GROUP:
        return nvfp4_round_trip(values, largest.unsqueeze(-1) / NVFP4_RANGE, size)
    if scaling == Scaling.TENSOR:
        return _round_elements(values, largest, scheme)

    groups = values.unflatten(-1, (-1, size))
    maxima = groups.abs().amax(-1, keepdim=True)
    if scaling == Scaling.BLOCK:
        rows = values.shape[-2]
        padded = nn.functional.pad(maxima, (0, 0, 0, 0, 0, -rows % size))
        of_blocks = padded.unflatten(-3, (-1, size)).amax(-3)
        maxima = of_blocks.repeat_interleave(size, dim=-3)[..., :rows, :, :]
    return _round_elements(groups, maxima, scheme).flatten(-2)


def _round_elements(values: torch.Tensor, maxima: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    maxima = maxima.clamp(min=1e-20)
    if not isinstance(scheme.element, int):
        scale = maxima / E4M3_MAX
        return round_e4m3(values / scale) * scale
    half_range = 2 ** (scheme.bits - 1)
    scale = maxima / (half_range - 0.5)
    return cast(torch.Tensor, (values / scale).round_().clamp_(-half_range, half_range - 1).mul_(scale))
