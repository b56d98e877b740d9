"""MSE: each group of weights takes the scale that leaves the least squared error, and is rounded plainly.

The search needs no samples, and so runs on the one rank that packs the layer. Activations get their maxima.
"""

import re
from collections import defaultdict

import torch
from torch import nn

from clusterq_ptq.algorithms.maximum import Maximum
from clusterq_ptq.algorithms.solver.experts import StackedExperts, is_stack
from clusterq_ptq.algorithms.solver.grids import search_scales
from clusterq_ptq.algorithms.solver.weights import Columns, Projection, Weights
from clusterq_ptq.spec.layers import fused_group

_CANDIDATES = 16
# A search holds one error for each candidate of each weight, in FP32.
ERRORS_AT_ONCE = 2**26


class Mse(Maximum):
    def finish(self) -> None:
        self.scale_by_maxima()
        for weights in _fused_weights(self.module, self.recipe.allows_negative_scales):
            if weights.grid and weights.grid.has_free_scales:
                weights.take_over_rounding()
                _fit(weights, self.importance(weights))
                weights.give_back_rounding()

    def importance(self, weights: Weights) -> torch.Tensor:
        """Return how much the square of each column's error counts, as [experts, columns]."""
        return torch.ones(weights.count, weights.columns, device=self.ranks.device)


def round_with_best_scales(
    columns: Columns, importance: torch.Tensor, candidates: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rounded [batch, columns, rows] and their [batch, groups, rows] scales."""
    grid = columns.grid
    batch, width, rows = columns.values.shape
    # Groups do not depend on one another, so each counts as a weight of its own.
    groups = columns.values.view(-1, grid.group_size, rows)
    tensor_scales = columns.tensor_scales
    if tensor_scales is not None:
        tensor_scales = tensor_scales.repeat_interleave(width // grid.group_size, dim=0)
    scales = search_scales(grid, groups, importance.reshape(len(groups), -1), candidates, tensor_scales)
    return grid.codes(groups, scales).mul_(scales).view(batch, width, rows), scales.view(batch, -1, rows)


def _fit(weights: Weights, importance: torch.Tensor) -> None:
    rows_at_once = max(1, ERRORS_AT_ONCE // (_CANDIDATES * weights.columns))
    experts_at_once = max(1, rows_at_once // weights.rows)
    for first in range(0, len(importance), experts_at_once):
        batch_importance = importance[first : first + experts_at_once]
        experts = range(first, first + len(batch_importance))
        fitted = weights.new_fitted(len(experts))
        for start in range(0, weights.rows, rows_at_once):
            rows = slice(start, start + rows_at_once)
            columns = weights.read(experts, rows)
            fitted.put(rows, *round_with_best_scales(columns, batch_importance, _CANDIDATES))
        weights.write(experts, fitted)


def _fused_weights(part: nn.Module, signed_scales: bool) -> list[Weights]:
    """Return the part's weights as engines fuse them, with like experts in one batch. Nothing is run."""
    all_weights = []
    alike = defaultdict(list)
    for name, module in part.named_modules():
        if is_stack(module):
            stack = StackedExperts(name, module, is_given_choices=False, signed_scales=signed_scales)
            all_weights += stack.all_weights
        elif isinstance(module, nn.Linear) and hasattr(module, "weight_quantizer"):
            any_expert = re.sub(r"experts\.\d+", "expert", name)
            alike[any_expert, module.weight.shape].append(module)

    fused = defaultdict(list)
    for (name, _), linears in alike.items():
        projection = Projection.of_linears(linears, signed_scales)
        fused[fused_group(name), projection.grid, projection.columns, len(linears)].append(projection)
    return all_weights + [Weights(projections) for projections in fused.values()]
