"""Rounding to the small number formats, in plain torch, on any device."""

import torch

E2M1_MAX = 6.0
E4M3_MAX = 448.0
# The largest NVFP4 value, as a multiple of its tensor's scale.
NVFP4_RANGE = E2M1_MAX * E4M3_MAX
_INT8_MAX = 127.0
E4M3_SMALLEST = 2.0**-9
_FLOAT32_EXPONENT_BITS = 0x7F800000
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Return the four-bit code of the nearest value, ties to even. `values` is overwritten.

    Codes rise by one every 0.5 up to 2, every 1 up to 4, and every 2 beyond. That curve is the lowest
    of three straight lines, so a few elementwise operations replace a search through the boundaries.
    """
    negative = values < 0
    size = values.abs_()
    code = (size * 2).round_()
    line = size.round().add_(2)
    torch.minimum(code, line, out=code)
    torch.minimum(code, size.mul_(0.5).round_().add_(4), out=code)
    unsigned = code.clamp_(max=7).to(torch.int8).view(torch.uint8)
    return unsigned.add_(negative.view(torch.uint8), alpha=8)  # The sign is the fourth bit.


def decode_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """Unpack two columns from each byte, the even one from its low half.

    A table has both floats for each of the 256 bytes. Seen as one 64-bit word, they take a single lookup.
    """
    values = torch.tensor(E2M1_VALUES, device=packed.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    table = pairs.view(torch.int64).flatten()
    words = table.index_select(0, packed.view(torch.uint8).flatten().int())
    return words.view(torch.float32).view(len(packed), -1)


def round_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Round float32 values to the nearest of E2M1, ties to even.

    Its values lie 0.5 apart up to 2, 1 apart up to 4, and 2 apart beyond: half of the power of two below
    the value, which is what is left of a float32 when only its exponent's bits are kept.
    """
    size = values.abs()
    power_of_two = size.clamp(1, 4).view(torch.int32).bitwise_and_(_FLOAT32_EXPONENT_BITS).view(torch.float32)
    step = power_of_two.mul_(0.5)
    rounded = size.div_(step).round_().mul_(step)
    return rounded.clamp_(max=E2M1_MAX).copysign_(values)


def round_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()


def round_int8(values: torch.Tensor) -> torch.Tensor:
    return values.round().clamp_(-128, 127)


def dynamic_round_trip(
    values: torch.Tensor, *, is_float: bool, group_size: int | None = None
) -> torch.Tensor:
    """Round to FP8 or INT8, with a scale for each token or group that is taken from its own maximum."""
    largest, round_element = (E4M3_MAX, round_e4m3) if is_float else (_INT8_MAX, round_int8)
    groups = _blocks(values, group_size or values.shape[-1])
    scale = (groups.abs().amax(-1, keepdim=True) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    return _unblock(round_element(groups / scale) * scale, values)


def nvfp4_round_trip(values: torch.Tensor, tensor_scale: torch.Tensor, block_size: int = 16) -> torch.Tensor:
    blocks = _blocks(values, block_size)
    maxima = blocks.abs().amax(-1, keepdim=True)
    return _unblock(nvfp4_blocks_round_trip(blocks, maxima, tensor_scale), values)


def nvfp4_blocks_round_trip(
    blocks: torch.Tensor, maxima: torch.Tensor, tensor_scale: torch.Tensor
) -> torch.Tensor:
    """Return the blocks as NVFP4 would store them.

    Each block has an E4M3 scale, itself a multiple of one scale for the tensor.
    """
    tensor_scale = tensor_scale.clamp(min=torch.finfo(torch.float32).tiny)
    scale = nvfp4_block_scales(maxima, tensor_scale) * tensor_scale
    return round_e2m1(blocks / scale) * scale


def nvfp4_block_scales(maxima: torch.Tensor, tensor_scale: torch.Tensor) -> torch.Tensor:
    return round_e4m3((maxima / (E2M1_MAX * tensor_scale)).clamp(min=E4M3_SMALLEST))


def mx_round_trip(values: torch.Tensor, element_bits: int, block_size: int = 32) -> torch.Tensor:
    """Return the values as an MX format would store them.

    Each block is scaled by the smallest power of two that makes it fit.
    """
    largest, round_element = {4: (E2M1_MAX, round_e2m1), 8: (E4M3_MAX, round_e4m3)}[element_bits]
    blocks = _blocks(values, block_size)
    exact_scale = blocks.abs().amax(-1, keepdim=True) / largest
    scale = exact_scale.log2().ceil().clamp(min=-126).exp2()
    return _unblock(round_element(blocks / scale) * scale, values)


def _blocks(values: torch.Tensor, block_size: int) -> torch.Tensor:
    padded = values.float()
    if padding := -values.shape[-1] % block_size:
        padded = torch.nn.functional.pad(padded, (0, padding))
    return torch.unflatten(padded, -1, (-1, block_size))


def _unblock(blocks: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return blocks.flatten(-2)[..., : like.shape[-1]].to(like.dtype)
