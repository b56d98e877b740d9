"""Plain weights from block-scaled FP8 and from MXFP4."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from clusterq_ptq.number_formats import decode_e2m1
from clusterq_ptq.sources.readers import Weights, torch_dtype
from clusterq_ptq.spec.source.files import Tensor
from clusterq_ptq.spec.source.scaled import FP8, MXFP4, ScaledWeight, plain_tensors
from clusterq_ptq.storage.checkpoint import Tensors

# A matrix is decoded in bands of about this many values, which stay in the processor's cache as FP32.
_BAND_VALUES = 2**19


class Dequantized:
    def __init__(self, stored: Weights, scaled: dict[str, ScaledWeight]) -> None:
        self._stored, self._scaled = stored, scaled
        described = {key: Tensor(entry.shape, 0, entry.dtype) for key, entry in stored.entries.items()}
        self.entries = {}
        for name, tensor in plain_tensors(described, scaled).items():
            entry = stored.entries[scaled[name].values if name in scaled else name]
            self.entries[name] = replace(entry, shape=tensor.shape, dtype=tensor.dtype)

    def read(self, keys: Iterable[str]) -> Tensors:
        names, wanted = list(keys), []
        for name in names:
            weight = self._scaled.get(name)
            wanted += [weight.values, weight.scales] if weight else [name]
        stored = self._stored.read(wanted)
        tensors = {}
        for name in names:
            if weight := self._scaled.get(name):
                tensors[name] = _dequantize(weight, stored.pop(weight.values), stored.pop(weight.scales))
            else:
                tensors[name] = stored[name]
        return tensors


def _dequantize(weight: ScaledWeight, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    plain = torch.empty(weight.tensor.shape, dtype=torch_dtype(weight.tensor.dtype))
    # All are taken as stacks of [out, in].
    matrices = plain.view(-1, *plain.shape[-2:])
    if weight.encoding == MXFP4:
        matrices = matrices.mT
    count, rows, _ = matrices.shape
    values = values.view(count, rows, -1)
    scales = scales.view(count, math.ceil(rows / weight.block[0]), -1)
    for matrix, its_values, its_scales in zip(matrices, values, scales, strict=True):
        _decode_matrix(weight, its_values, its_scales, matrix)
    return plain


def _decode_matrix(
    weight: ScaledWeight, values: torch.Tensor, scales: torch.Tensor, out: torch.Tensor
) -> None:
    """Multiply in FP32 and round once, as the labs' own converters do."""
    (rows, columns), (block_rows, block_columns) = out.shape, weight.block
    if scales.dtype == torch.uint8:  # Such a byte is the exponent of a power of two.
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float()
    decode = _from_fp8 if weight.encoding == FP8 else decode_e2m1
    band_rows = max(_BAND_VALUES // columns, 1)
    whole_blocks, ragged = divmod(columns, block_columns)
    for start in range(0, rows, band_rows):
        stop = min(start + band_rows, rows)
        band, row_scales = decode(values[start:stop]), scales[torch.arange(start, stop) // block_rows]
        blocks = torch.unflatten(band[:, : columns - ragged], 1, (whole_blocks, block_columns))
        blocks *= row_scales[:, :whole_blocks, None]
        if ragged:
            band[:, -ragged:] *= row_scales[:, -1:]
        out[start:stop] = band


def _from_fp8(values: torch.Tensor) -> torch.Tensor:
    """Looking each byte up is several times faster on a processor than torch's conversion."""
    table = torch.arange(256, dtype=torch.uint8).view(values.dtype).float()
    return table.index_select(0, values.view(torch.uint8).flatten().int()).view(values.shape)
