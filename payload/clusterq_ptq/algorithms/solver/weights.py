"""Reads weights and their scales from a model in batches, and writes the fitted ones back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from clusterq_ptq.algorithms.solver.grids import E8M0, Grid
from clusterq_ptq.modelopt_private.formats import first_stage
from clusterq_ptq.modelopt_private.scales import (
    copy_each,
    nvfp4_scale_divisor,
    shared_maximum,
    stacked_maxima,
)
from clusterq_ptq.spec.schemes import E4M3


@dataclass
class Columns:
    """A batch of weights as the solver takes them, in FP32."""

    grid: Grid
    values: torch.Tensor  # [batch, columns, rows]
    # These are [batch, groups, rows], for a grid whose scales are not free.
    fixed_scales: torch.Tensor | None = None
    # These are [batch, 1, rows], for NVFP4.
    tensor_scales: torch.Tensor | None = None


@dataclass
class Fitted:
    """A batch of rounded weights, laid out as the model has them."""

    values: torch.Tensor  # [batch, rows, columns], in the model's type
    scales: torch.Tensor  # [batch, rows, groups]

    def put(self, rows: slice, values: torch.Tensor, scales: torch.Tensor) -> None:
        """Take in some rows, laid out as the solver has them."""
        self.values[:, rows] = values.mT
        self.scales[:, rows] = scales.mT


class Projection:
    """One weight of each expert, such as `down_proj`. A plain Linear counts as a single expert."""

    def __init__(
        self,
        weights: torch.Tensor | list[torch.Tensor],
        quantizers: Sequence[Any],
        input_quantizer: Any,
        biases: Sequence[torch.Tensor] | None,
        signed_scales: bool,
    ) -> None:
        """`weights` are each [out, in]. There is a quantizer for each, or one for their whole stack."""
        self.weights: list[torch.Tensor] = [weight.data for weight in weights]
        self.quantizers = list(quantizers)
        self.input_quantizer = input_quantizer
        self.biases = biases
        self.rows, self.columns = self.weights[0].shape
        self._is_one_stack = len(self.quantizers) < len(self.weights)

        rounded = weights if isinstance(weights, torch.Tensor) and self._is_one_stack else self.weights[0]
        grids = {Grid.of(first_stage(each), rounded, signed_scales=signed_scales) for each in quantizers}
        self.grid = grids.pop() if len(grids) == 1 else None

    @classmethod
    def of_linears(cls, linears: Sequence[Any], signed_scales: bool) -> "Projection":
        biases = None if linears[0].bias is None else [linear.bias for linear in linears]
        weights = [linear.weight for linear in linears]
        quantizers = [linear.weight_quantizer for linear in linears]
        return cls(weights, quantizers, linears[0].input_quantizer, biases, signed_scales)

    def take_over_rounding(self) -> None:
        """Stop the calibrated quantizers from rounding, and make the scales that stay as they are storable."""
        assert self.grid
        for quantizer in self.quantizers:
            first_stage(quantizer).disable_quant()
        if self.grid.scale_type == E8M0:  # Such a quantizer keeps no maxima.
            return
        maxima = stacked_maxima([first_stage(quantizer) for quantizer in self.quantizers])
        if not self.grid.has_free_scales:
            maxima.copy_(self.grid.storable(maxima / self.grid.highest) * self.grid.highest)
        count = len(self.weights)
        if maxima.numel() > 1:
            self._maxima = maxima.view(count, -1)
        else:  # All the experts share one.
            self._maxima = maxima.view(1, 1).expand(count, 1)

    def stacked(self, experts: Sequence[int], rows: slice = slice(None)) -> torch.Tensor:
        return torch.stack([self.weights[expert][rows] for expert in experts])

    def fixed_scales(self, experts: Sequence[int]) -> torch.Tensor:
        """Return the scales as [experts, rows, groups]."""
        assert self.grid
        groups = self.columns // self.grid.group_size
        maxima = self._maxima[list(experts)].view(len(experts), -1, groups)
        block_rows = (first_stage(self.quantizers[0]).block_sizes or {}).get(-2)
        if block_rows:
            maxima = maxima.repeat_interleave(block_rows, dim=1)[:, : self.rows]
        return (maxima / self.grid.highest).expand(-1, self.rows, -1)

    def tensor_scales(self, experts: Sequence[int]) -> torch.Tensor:
        """Return NVFP4's outer scale as [experts, rows, 1]."""
        quantizers = [self.quantizers[0 if self._is_one_stack else expert] for expert in experts]
        maxima = torch.stack([quantizer.global_amax for quantizer in quantizers])
        return (maxima / nvfp4_scale_divisor(quantizers[0])).view(-1, 1, 1).expand(-1, self.rows, 1)

    def write(self, experts: Sequence[int], values: torch.Tensor, scales: torch.Tensor) -> None:
        assert self.grid
        copy_each([self.weights[expert] for expert in experts], values)
        if self.grid.has_free_scales and self.grid.scale_type != E8M0:
            self._maxima[list(experts)] = (scales * self.grid.highest).flatten(1)


class Weights:
    """The projections that read one input. They are solved as one weight, with their rows side by side."""

    def __init__(self, projections: list[Projection]) -> None:
        self.projections = projections
        self.input_quantizer = projections[0].input_quantizer
        self.count = len(projections[0].weights)  # of experts
        self.columns = projections[0].columns
        self.rows = sum(projection.rows for projection in projections)
        grids = {projection.grid for projection in projections}
        self.grid = grids.pop() if len(grids) == 1 else None

    def take_over_rounding(self) -> None:
        """Give the projections one scale for the tensor, as the export will, since engines fuse them."""
        if not self.grid:
            return
        if len(self.projections) > 1:
            for quantizers in zip(*(projection.quantizers for projection in self.projections), strict=True):
                shared_maximum([first_stage(quantizer) for quantizer in quantizers])
        for projection in self.projections:
            projection.take_over_rounding()

    def give_back_rounding(self) -> None:
        """The quantizers round the fitted weights to themselves. They cannot do that with a negative scale."""
        if self.grid and not self.grid.has_signed_scales:
            for projection in self.projections:
                for quantizer in projection.quantizers:
                    first_stage(quantizer).enable_quant()

    def stacked(self, experts: Sequence[int]) -> torch.Tensor:
        """Return a copy of the weights as [experts, rows, columns]."""
        return torch.cat([projection.stacked(experts) for projection in self.projections], 1)

    def stacked_biases(self, experts: Sequence[int]) -> torch.Tensor:
        """Return the biases as [experts, 1, rows], with zeros where there are none."""
        parts = []
        for projection in self.projections:
            if projection.biases is None:
                parts.append(projection.weights[0].new_zeros(len(experts), projection.rows))
            else:
                parts.append(torch.stack([projection.biases[expert] for expert in experts]))
        return torch.cat(parts, 1).unsqueeze(1)

    def read(self, experts: Sequence[int], rows: slice) -> Columns:
        """Return some rows. Only those are copied, since the whole weight may take gigabytes."""
        assert self.grid
        pieces, offset = [], 0
        for projection in self.projections:
            pieces.append((projection, slice(max(rows.start - offset, 0), max(rows.stop - offset, 0))))
            offset += projection.rows

        def turned(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat(parts, 1).mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

        columns = Columns(self.grid, turned([each.stacked(experts, own) for each, own in pieces]))
        if not self.grid.has_free_scales:
            columns.fixed_scales = turned([each.fixed_scales(experts)[:, own] for each, own in pieces])
        elif self.grid.scale_type == E4M3:
            columns.tensor_scales = turned([each.tensor_scales(experts)[:, own] for each, own in pieces])
        return columns

    def new_fitted(self, count: int) -> Fitted:
        """Return room for the result of so many experts."""
        assert self.grid
        like = self.projections[0].weights[0]
        groups = self.columns // self.grid.group_size
        values = like.new_empty(count, self.rows, self.columns)
        return Fitted(values, like.new_empty(count, self.rows, groups, dtype=torch.float32))

    def write(self, experts: Sequence[int], fitted: Fitted) -> None:
        sizes = [projection.rows for projection in self.projections]
        parts = zip(
            self.projections, fitted.values.split(sizes, 1), fitted.scales.split(sizes, 1), strict=True
        )
        for projection, values, scales in parts:
            projection.write(experts, values, scales)
