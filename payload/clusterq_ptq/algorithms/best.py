"""GPTQ with all that measures better, at about twice its time.

1. A stage aims at what the original model gives, and so makes up for the error of everything before it,
   rounded activations included.
2. Every candidate for a group's scale is carried through the group's rounding, and the best outcome is kept.
3. At the end each column and each scale is chosen once more.
4. A layer with INT8 inputs first gets the scales of AWQ.
"""

import torch
from torch import nn

from clusterq_ptq.algorithms.awq import Awq
from clusterq_ptq.algorithms.hessian_method import HessianMethod, Solve
from clusterq_ptq.algorithms.inputs import Inputs
from clusterq_ptq.algorithms.solver.factoring import factor
from clusterq_ptq.algorithms.solver.grids import Grid
from clusterq_ptq.algorithms.solver.rounding import Effort, round_columns
from clusterq_ptq.algorithms.solver.statistics import Statistics
from clusterq_ptq.algorithms.solver.weights import Columns
from clusterq_ptq.quantizers.insertion import named_quantizers
from clusterq_ptq.recipe import Recipe

_EFFORT = Effort(candidates=14, carries_candidates=True, revisits=True)


class Best(HessianMethod):
    @classmethod
    def needs_original_stream(cls, recipe: Recipe) -> bool:
        return True

    def calibrate(self, inputs: Inputs) -> None:
        # In INT8 a few outlier channels set the step for a whole token, and no choice of weights makes up for that.
        if _has_integer_inputs(self.module):
            Awq(self.module, self.prefix, self.recipe, self.ranks).fold_scales(inputs, hands_on=False)
        super().calibrate(inputs)

    def solver(self, statistics: Statistics, grid: Grid) -> tuple[Solve, torch.Tensor]:
        factors = factor(statistics, grid)

        def solve(columns: Columns, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
            return round_columns(columns, factors, _EFFORT, statistics.pull(columns.values, rows))

        return solve, factors.fell_back


def _has_integer_inputs(part: nn.Module) -> bool:
    for name, quantizer in named_quantizers(part).items():
        if name.endswith("input_quantizer") and quantizer.is_enabled and quantizer.num_bits == 8:
            return True
    return False
