"""Rounds a batch of weights column by column, and lets later columns make up for each one's error.

Every call works on all rows, all weights of the batch and all candidate scales at once. So the count of kernel
calls follows the columns alone.
"""

from dataclasses import dataclass

import torch

from clusterq_ptq.algorithms.solver.factoring import Factors
from clusterq_ptq.algorithms.solver.grids import E8M0, Grid, least_costly, search_scales
from clusterq_ptq.algorithms.solver.weights import Columns

_BLOCK = 128  # So many columns are taken together where no group of scales decides it.
_RUN = 16  # Within a run, errors are passed on one column at a time. Between runs, one product does it.
# The whole correction would also fit what the samples share and other text does not.
_CORRECTION = 0.65


@dataclass(frozen=True)
class Effort:
    # So many scales are tried for each group.
    candidates: int
    # Whether each of them is carried through the group's rounding, or judged by plain rounding beforehand.
    carries_candidates: bool = False
    # Whether every column and scale is chosen once more at the end, when all the others are known.
    revisits: bool = False


def round_columns(
    columns: Columns, factors: Factors, effort: Effort, pulls: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rounded weights as [batch, columns, rows], and their scales as [batch, groups, rows].

    With `pulls`, the weights are first corrected for what their outputs lack.
    """
    order = factors.order.unsqueeze(-1)
    wanted = _reordered(columns.values, order)
    if pulls is not None:
        wanted.add_(factors.correction(_reordered(pulls, order)), alpha=_CORRECTION)

    solution = _Solution(columns, wanted, factors, effort)
    for block in solution.blocks:
        solution.round_block(block)
    if effort.revisits:
        for block in solution.blocks:
            solution.revisit_block(block)
    rounded = wanted.sub_(solution.errors)
    return _reordered(rounded, order.argsort(1)), solution.scales


def _reordered(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    batch = torch.arange(len(order), device=values.device)[:, None]
    return values[..., batch, order.squeeze(-1), :]


class _Solution:
    """The weights in the order of rounding. `errors` is what is wanted less what it was rounded to."""

    def __init__(self, columns: Columns, wanted: torch.Tensor, factors: Factors, effort: Effort) -> None:
        self._grid = grid = columns.grid
        self._tensor_scales = columns.tensor_scales
        self._wanted, self._factors, self._effort = wanted, factors, effort
        self._group_of_column = (factors.order // grid.group_size).unsqueeze(-1)
        self._chooses_scales = grid.has_free_scales and not grid.is_whole_row
        self.errors = torch.empty_like(wanted)

        count, width, rows = wanted.shape
        if columns.fixed_scales is not None:
            self.scales = columns.fixed_scales
        elif grid.is_whole_row:
            self.scales = search_scales(grid, wanted, factors.costs, effort.candidates, None)
        else:
            self.scales = wanted.new_empty(count, width // grid.group_size, rows)
        step = grid.group_size if self._chooses_scales else _BLOCK
        self.blocks = [slice(start, start + step) for start in range(0, width, step)]

    def round_block(self, block: slice) -> None:
        upper, earlier = self._factors.upper, slice(block.start)
        wanted, coupling = self._wanted[:, block], upper[:, block, block]
        targets = torch.baddbmm(wanted, upper[:, earlier, block].mT, self.errors[:, earlier])
        if not self._chooses_scales:
            scales = self._scales_of(block)
            self.errors[:, block] = _round_in_turn(self._grid, wanted, targets, coupling, scales)
            return

        # The scale is chosen now, for the weights as the errors so far have moved them.
        costs, count = self._factors.costs[:, block], self._effort.candidates
        if self._effort.carries_candidates:
            errors, scales = self._carry_candidates(wanted, targets, coupling, costs)
        else:
            scales = search_scales(self._grid, targets, costs, count, self._tensor_scales)
            errors = _round_in_turn(self._grid, wanted, targets, coupling, scales)
        self.errors[:, block] = errors
        self._set_scales(block, scales)

    def _carry_candidates(
        self, wanted: torch.Tensor, targets: torch.Tensor, coupling: torch.Tensor, costs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Round the group with every candidate, as if each were more rows, and keep each row's best."""
        candidates = self._grid.candidates(targets, self._effort.candidates, self._tensor_scales)
        copies = candidates.shape[1]
        wanted, targets = wanted.repeat(1, 1, copies), targets.repeat(1, 1, copies)
        errors = _round_in_turn(self._grid, wanted, targets, coupling, candidates.flatten(1).unsqueeze(1))
        # The targets have moved on the way. What each lost in rounding is what the outputs lose.
        lost = targets.sub_(wanted).add_(errors)
        best = least_costly(candidates, lost, costs)
        errors = errors.unflatten(2, (copies, -1)).take_along_dim(best.unsqueeze(1), 2)
        return errors.squeeze(2), candidates.gather(1, best)

    def revisit_block(self, block: slice) -> None:
        """Give each column in turn the best value for all the others as they stand, and then refit the scale."""
        hessian, errors = self._factors.hessian[:, block], self.errors[:, block]
        own = hessian[:, :, block]
        diagonal = own.diagonal(dim1=1, dim2=2)
        scales = self._scales_of(block)
        rounded = self._wanted[:, block] - errors
        slope = hessian @ self.errors
        targets = torch.addcdiv(rounded, slope, diagonal.unsqueeze(2))
        changes = _round_in_turn(self._grid, rounded, targets, own / diagonal.unsqueeze(1), scales)
        errors += changes
        if not self._chooses_scales or self._grid.scale_type == E8M0:
            return

        # The error is a parabola in the scale, so the storable scale nearest to its lowest point is the best.
        codes = rounded.sub_(changes).div_(scales)
        slope.baddbmm_(own, changes)
        curvature = (own @ codes).mul_(codes).sum(1, keepdim=True)
        step = (slope.mul_(codes).sum(1, keepdim=True) / curvature).nan_to_num_(0, 0, 0)
        refitted = self._grid.storable(scales * (step / scales + 1).clamp_(0.5, 2), self._tensor_scales)
        errors.addcmul_(codes, scales - refitted)
        self._set_scales(block, refitted)

    def _scales_of(self, block: slice) -> torch.Tensor:
        if self.scales.shape[1] == 1:
            return self.scales
        groups = self._group_of_column[:, block]
        return self.scales.take_along_dim(groups[:, :1] if self._chooses_scales else groups, 1)

    def _set_scales(self, block: slice, scales: torch.Tensor) -> None:
        group = self._group_of_column[:, block.start, None]
        self.scales.scatter_(1, group.expand_as(scales), scales)


def _round_in_turn(
    grid: Grid, start: torch.Tensor, targets: torch.Tensor, coupling: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    """Round a block's targets in order, and return `start` less the rounded values.

    That difference in column j, times coupling[j, i], is first added to the target of each later column i.
    """
    differences = torch.empty_like(targets)
    coupling = coupling.mT.contiguous()
    by_column = [
        tensor.split(1, dim=1) for tensor in (start, targets, scales.expand_as(targets), differences)
    ]
    run_start = 0
    for index, (origin, target, scale, difference) in enumerate(zip(*by_column, strict=True)):
        if index % _RUN:
            target.baddbmm_(coupling[:, index : index + 1, run_start:index], differences[:, run_start:index])
        elif index:
            run_start, run = index, slice(index, index + _RUN)
            targets[:, run].baddbmm_(coupling[:, run, :index], differences[:, :index])
        torch.addcmul(origin, grid.codes(target, scale), scale, value=-1, out=difference)
    return differences
