"""Block formats in plain torch, in place of ModelOpt's CUDA kernels."""

import contextlib
from collections.abc import Iterator

import torch

from clusterq_ptq.modelopt_private.kernels import (
    compiled_dynamic_blocks,
    replace_block_kernels,
    without_compiled_extensions,
)
from clusterq_ptq.number_formats import (
    E2M1_MAX,
    NVFP4_RANGE,
    mx_round_trip,
    nvfp4_blocks_round_trip,
    nvfp4_round_trip,
)
from clusterq_ptq.spec.errors import JobRefused


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Round as ModelOpt does, without its kernels.

    It has no block formats on a CPU. On a GPU it would compile CUDA code inside the job, which needs nvcc and
    keeps every rank waiting, behind a lock file that a killed job leaves in the user's home.
    """
    with replace_block_kernels(_dynamic_blocks, _static_blocks), without_compiled_extensions():
        yield


def _dynamic_blocks(
    values: torch.Tensor,
    block_size: int,
    amax: torch.Tensor | None,
    bits: int,
    exponent_bits: int,
    scale_bits: int,
    scale_exponent_bits: int,
    *_: object,
) -> torch.Tensor:
    if (bits, exponent_bits, scale_exponent_bits) == (4, 2, 4) and amax is not None:
        return nvfp4_round_trip(values, amax.float().amax() / NVFP4_RANGE, block_size)
    if (bits, exponent_bits) in ((4, 2), (8, 4)) and scale_exponent_bits == 8:
        return mx_round_trip(values, bits, block_size)
    if values.is_cuda:
        formats = (bits, exponent_bits, scale_bits, scale_exponent_bits)
        return compiled_dynamic_blocks(values, block_size, amax, *formats)
    raise JobRefused("On a CPU the only block formats are NVFP4, MXFP4 and MXFP8. Run this recipe on a GPU.")


def _static_blocks(
    blocks: torch.Tensor,
    maxima: torch.Tensor,
    tensor_maximum: torch.Tensor | None,
    _quantize_scales: bool,
    largest_scale: float,
    dtype: torch.dtype,
    *_: object,
) -> torch.Tensor:
    tensor_maximum = maxima.amax() if tensor_maximum is None else tensor_maximum
    tensor_scale = tensor_maximum.float() / (E2M1_MAX * largest_scale)
    return nvfp4_blocks_round_trip(blocks.float(), maxima.float().view(-1, 1), tensor_scale).to(dtype)
