"""The places at which ModelOpt's kernels can be replaced."""

import contextlib
from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch
from modelopt.torch.quantization import extensions, tensor_quant
from modelopt.torch.quantization.nn.modules import tensor_quantizer
from modelopt.torch.quantization.qtensor import NVFP4QTensor, nvfp4_tensor

compiled_dynamic_blocks: Callable[..., torch.Tensor] = tensor_quant.dynamic_block_quantize_op


@contextlib.contextmanager
def replace_nvfp4_packing(
    encode: Callable[..., torch.Tensor], block_maxima: Callable[..., torch.Tensor]
) -> Iterator[None]:
    with (
        patch.object(NVFP4QTensor, "_cast_fp4", staticmethod(encode)),
        patch.object(nvfp4_tensor, "reduce_block_amax", block_maxima),
    ):
        yield


@contextlib.contextmanager
def replace_block_kernels(
    dynamic: Callable[..., torch.Tensor], static: Callable[..., torch.Tensor]
) -> Iterator[None]:
    with (
        patch.object(tensor_quant, "dynamic_block_quantize_op", dynamic),
        patch.object(tensor_quantizer, "static_blockwise_fp4_fake_quant", static),
    ):
        yield


@contextlib.contextmanager
def without_compiled_extensions() -> Iterator[None]:
    """Make integers and FP8 take ModelOpt's own plain-torch code, as they do when a build has failed.

    Stacked NVFP4 experts would go straight to a Triton kernel, past `replace_block_kernels`.
    """
    with (
        patch.object(extensions.get_cuda_ext, "extension", None, create=True),
        patch.object(extensions.get_cuda_ext_fp8, "extension", None, create=True),
        patch.object(tensor_quant, "DISABLE_TRITON_KERNEL", True),
    ):
        yield
