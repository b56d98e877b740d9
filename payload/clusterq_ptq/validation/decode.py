"""Decodes each of ModelOpt's formats as a server would, and rounds its inputs.

ModelOpt has no part in that, but for the GGML formats, which need its codebooks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from clusterq_ptq.number_formats import (
    decode_e2m1,
    dynamic_round_trip,
    mx_round_trip,
    nvfp4_round_trip,
    round_e4m3,
    round_int8,
)
from clusterq_ptq.storage.checkpoint import Tensors

InputRounding = Callable[[torch.Tensor, Tensors], torch.Tensor]

# SVDQuant keeps a part of a weight, the product of these two, in 16 bits.
LOW_RANK_LEAVES = ("weight_quantizer._svdquant_lora_b", "weight_quantizer._svdquant_lora_a")
FP8_SQUARE = 128  # the side of the only blocks of FP8_PB_WO that engines take
_GGML_FORMATS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q8_0")


def _int4(packed: torch.Tensor) -> torch.Tensor:
    """Unpack two rows from each byte, the even one from its low half."""
    signed = packed.view(torch.int8)
    return torch.stack([(signed << 4) >> 4, signed >> 4], dim=1).flatten(0, 1).float()


def scaled(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Multiply by one scale for the tensor, for each row, or for each block of a row."""
    scale_rows = len(values) if scale.numel() > 1 else 1
    scale = scale.float().reshape(scale_rows, -1, 1)
    blocks = torch.unflatten(values, 1, (scale.shape[1], -1))
    return blocks.mul_(scale).flatten(1)


def _nvfp4(stored: Tensors) -> torch.Tensor:
    return scaled(decode_e2m1(stored["weight"]), stored["weight_scale"].float() * stored["weight_scale_2"])


def _plain(stored: Tensors) -> torch.Tensor:
    return scaled(stored["weight"].float(), stored["weight_scale"])


def _packed_int4(stored: Tensors) -> torch.Tensor:
    return scaled(_int4(stored["weight"]), stored["weight_scale"])


def _mx(stored: Tensors) -> torch.Tensor:
    values = (
        decode_e2m1(stored["weight"]) if stored["weight"].dtype == torch.uint8 else stored["weight"].float()
    )
    return scaled(values, (stored["weight_scale"].float() - 127).exp2())


def fp8_squares(side: int, stored: Tensors) -> torch.Tensor:
    weight = stored["weight"].float()
    rows, columns = weight.shape
    scale = stored["weight_scale"].reshape(math.ceil(rows / side), -1).repeat_interleave(side, 0)[:rows]
    return weight.mul_(scale.repeat_interleave(side, 1)[:, :columns])


def _svdquant(stored: Tensors) -> torch.Tensor:
    left, right = (stored[leaf].float() for leaf in LOW_RANK_LEAVES)
    return _nvfp4(stored).addmm_(left, right)


def _ggml(name: str, stored: Tensors) -> torch.Tensor:
    from modelopt.torch.quantization.ggml import GGML_FORMAT_REGISTRY

    ggml = GGML_FORMAT_REGISTRY[name.lower()]
    rows, blocks, _ = stored["weight"].shape
    shape = torch.tensor([rows, blocks * ggml.block_size], device="cpu")
    weight: torch.Tensor = ggml.dequantize(stored["weight"], shape, dtype=torch.float32)
    return weight


def _dynamic_fp8(group_size: int | None, values: torch.Tensor, _: Tensors) -> torch.Tensor:
    return dynamic_round_trip(values, is_float=True, group_size=group_size)


def _nvfp4_input(values: torch.Tensor, scales: Tensors) -> torch.Tensor:
    return nvfp4_round_trip(values, scales["input_scale"])


def _static(round_to: Callable[[torch.Tensor], torch.Tensor]) -> InputRounding:
    """Return the rounding of inputs by the one scale that calibration found."""

    def round_input(values: torch.Tensor, scales: Tensors) -> torch.Tensor:
        scale = scales["input_scale"]
        return (round_to(values.float() / scale) * scale).to(values.dtype)

    return round_input


@dataclass(frozen=True)
class Decoder:
    decode: Callable[[Tensors], torch.Tensor]
    round_input: InputRounding | None
    scales: tuple[str, ...]  # those that a server cannot do without
    # In stacked experts, ModelOpt runs this format's blocks along the input. The others' run along the output.
    packs_stacks_by_input: bool = False

    def decode_stack(self, stored: Tensors) -> torch.Tensor:
        """Llama 4 and gpt-oss hold a layer's experts, and their block scales, as one [experts, in, out]."""
        experts = len(stored["weight"])
        rows = {}
        for leaf, tensor in stored.items():
            if tensor.dim() == 3:
                tensor = (tensor.mT if self.packs_stacks_by_input else tensor).flatten(0, 1)
            rows[leaf] = tensor
        if rows["weight_scale"].dim() == 1:  # one for each expert
            rows["weight_scale"] = rows["weight_scale"].repeat_interleave(len(rows["weight"]) // experts)
        stack = torch.unflatten(self.decode(rows), 0, (experts, -1))
        return stack.mT if self.packs_stacks_by_input else stack


_WEIGHT, _BOTH = ("weight_scale",), ("weight_scale", "input_scale")
# By `quant_algo`, as hf_quant_config.json spells it.
DECODERS = {
    "NVFP4": Decoder(_nvfp4, _nvfp4_input, (*_BOTH, "weight_scale_2"), packs_stacks_by_input=True),
    "NVFP4_AWQ": Decoder(_nvfp4, _nvfp4_input, (*_BOTH, "weight_scale_2"), packs_stacks_by_input=True),
    "NVFP4_SVD": Decoder(_svdquant, _nvfp4_input, (*_BOTH, "weight_scale_2", *LOW_RANK_LEAVES)),
    "W4A16_NVFP4": Decoder(_nvfp4, None, (*_WEIGHT, "weight_scale_2"), packs_stacks_by_input=True),
    "W4A8_NVFP4_FP8": Decoder(_nvfp4, _static(round_e4m3), (*_BOTH, "weight_scale_2")),
    "FP8": Decoder(_plain, _static(round_e4m3), _BOTH),
    "FP8_PER_CHANNEL_PER_TOKEN": Decoder(_plain, partial(_dynamic_fp8, None), _WEIGHT),
    # Despite the name, vLLM rounds its inputs too.
    "FP8_PB_WO": Decoder(
        partial(fp8_squares, FP8_SQUARE),
        partial(_dynamic_fp8, FP8_SQUARE),
        _WEIGHT,
        packs_stacks_by_input=True,
    ),
    "W8A8_SQ_PER_CHANNEL": Decoder(_plain, _static(round_int8), _BOTH),
    "W8A16": Decoder(_plain, None, _WEIGHT),
    "W4A16_AWQ": Decoder(_packed_int4, None, _WEIGHT),
    "W4A8_AWQ": Decoder(_packed_int4, _static(round_e4m3), (*_BOTH, "weight_scale_2")),
    "MXFP4": Decoder(_mx, lambda x, _: mx_round_trip(x, 4), _WEIGHT),
    "W4A16_MXFP4": Decoder(_mx, None, _WEIGHT),
    "MXFP8": Decoder(_mx, lambda x, _: mx_round_trip(x, 8), _WEIGHT),
    "W4A8_MXFP4_FP8": Decoder(_mx, _static(round_e4m3), _BOTH),
    **{name: Decoder(partial(_ggml, name), None, ()) for name in _GGML_FORMATS},
}
