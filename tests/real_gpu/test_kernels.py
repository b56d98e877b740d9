"""Our plain-torch rounding against ModelOpt's compiled and Triton kernels. Building those needs nvcc."""

import pytest
import torch
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer

from clusterq_ptq.quantizers.plain_kernels import plain_kernels

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU"),
]


def blocks(size, scale_bits):
    return {-1: size, "type": "dynamic", "scale_bits": scale_bits}


FORMATS = {
    "int8": {"num_bits": 8, "axis": 0},
    "int4": {"num_bits": 4, "block_sizes": {-1: 128}},
    "fp8": {"num_bits": (4, 3), "axis": None},
    "nvfp4": {"num_bits": (2, 1), "block_sizes": blocks(16, (4, 3))},
    "mxfp4": {"num_bits": (2, 1), "block_sizes": blocks(32, (8, 0))},
    "mxfp8": {"num_bits": (4, 3), "block_sizes": blocks(32, (8, 0))},
}


@pytest.mark.parametrize("name", FORMATS)
def test_plain_rounding_gives_the_kernels_values(name):
    torch.manual_seed(0)
    values = torch.randn(1024, 1024, device="cuda") * torch.rand(1024, device="cuda")
    quantizer = TensorQuantizer(QuantizerAttributeConfig(**FORMATS[name]))
    with plain_kernels():
        ours = quantizer(values)
    theirs = quantizer(values)
    assert not torch.equal(theirs, values)
    # A value that lies half-way between two codes may go to either.
    differs = ~torch.isclose(ours, theirs, rtol=1e-5, atol=0)
    assert differs.float().mean() < 1e-4
