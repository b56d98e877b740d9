"""What GPTQ, local Hessian and `best` share: taking a part's stages in turn, across the ranks.

1. Measure the activations' and the weights' maxima, as the method `max` does.
2. For each stage, run this rank's batches up to it, and sum the Hessian of its rounded inputs over the ranks.
3. Share out its rows, or its experts. Each rank solves its own, and sends the result to the others.

From step 2 on the weights hold their rounded values, and their quantizers rest until `finish`.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import nn

from clusterq_ptq.algorithms.inputs import Inputs
from clusterq_ptq.algorithms.maximum import Maximum
from clusterq_ptq.algorithms.merging import require_finite
from clusterq_ptq.algorithms.solver.collecting import Collector
from clusterq_ptq.algorithms.solver.experts import Experts
from clusterq_ptq.algorithms.solver.grids import Grid
from clusterq_ptq.algorithms.solver.original_stream import OriginalStream
from clusterq_ptq.algorithms.solver.routed_tokens import RoutedTokens
from clusterq_ptq.algorithms.solver.stages import Linears, Stage, has_weights_to_fit, trace_stages
from clusterq_ptq.algorithms.solver.statistics import Statistics
from clusterq_ptq.algorithms.solver.weights import Columns, Fitted, Weights
from clusterq_ptq.modelopt_private.calibrating import needs_activations
from clusterq_ptq.modelopt_private.scales import keep_nvfp4_block_scales
from clusterq_ptq.quantizers.insertion import named_quantizers
from clusterq_ptq.recipe import Recipe
from clusterq_ptq.runtime.collectives import broadcast, sum_across_ranks
from clusterq_ptq.runtime.cpu_products import fast_products
from clusterq_ptq.spec.chunks import experts_a_rank, rows_at_a_time

# It takes some rows of a batch of weights and says which they are. It returns their rounded values and scales.
Solve = Callable[[Columns, slice], tuple[torch.Tensor, torch.Tensor]]


class HessianMethod(Maximum):
    _stages: Sequence[Stage] | None = None

    @abstractmethod
    def solver(self, statistics: Statistics, grid: Grid) -> tuple[Solve, torch.Tensor]:
        """Return the solver for a batch of weights, and which of them have to do without their Hessian."""

    @classmethod
    def declare(cls, model: nn.Module, recipe: Recipe) -> None:
        for name, quantizer in named_quantizers(model).items():
            if "weight_quantizer" in name:
                keep_nvfp4_block_scales(quantizer)

    @classmethod
    def needs_samples(cls, module: nn.Module, recipe: Recipe) -> bool:
        return has_weights_to_fit(module) or needs_activations(module)

    def calibrate(self, inputs: Inputs) -> None:
        with fast_products(self.ranks.device):
            trace = trace_stages(self.module, inputs.probe, self.recipe.allows_negative_scales)
            original = None
            if self.needs_original_stream(self.recipe):
                original = OriginalStream(trace.stages, inputs, self.ranks)
        self._stages = trace.stages
        self.fallback_experts |= trace.plainly_rounded(self.prefix)

        self._measure_maxima(inputs, original)
        for stage in trace.stages:
            for weights in stage.all_weights:
                weights.take_over_rounding()
        collector = Collector(trace, inputs, original, self.ranks.device)
        for stage in trace.stages:
            if isinstance(stage, Linears):
                self._fit_linears(stage, collector)
            else:
                self._fit_experts(stage, collector)
        collector.hand_on()

    def finish(self) -> None:
        if self._stages is None:  # No samples were run, since the part has nothing to fit.
            self.scale_by_maxima()
        for stage in self._stages or ():
            for weights in stage.all_weights:
                weights.give_back_rounding()
        self._stages = ()  # They point at the weights, which packing is about to replace.

    def _measure_maxima(self, inputs: Inputs, original: OriginalStream | None) -> None:
        with self.observe(), fast_products(self.ranks.device):
            for feed in inputs.feeds:
                if original:
                    original.record(feed)
                elif needs_activations(self.module):
                    feed.run()
        self.scale_by_maxima()

    def _fit_linears(self, stage: Linears, collector: Collector) -> None:
        (weights,) = stage.all_weights
        assert weights.grid
        statistics = collector.linear_statistics(stage, weights)
        self._combine(stage, statistics)
        solve, has_fallen_back = self.solver(statistics, weights.grid)
        del statistics  # Its Hessian may take gigabytes, and the solver keeps what it needs.
        if has_fallen_back.item():
            self.fallback_experts[self.prefix + stage.name] = []

        # Rows do not depend on one another, so every rank takes a share of them.
        fitted = weights.new_fitted(1)
        share = math.ceil(weights.rows / self.ranks.world_size)
        shares = [range(weights.rows)[start : start + share] for start in range(0, weights.rows, share)]
        if self.ranks.rank < len(shares):
            _solve_rows(solve, weights, [0], shares[self.ranks.rank], fitted)
        for owner, rows in enumerate(shares):
            own = slice(rows.start, rows.stop)
            broadcast(self.ranks, (fitted.values[0, own], fitted.scales[0, own]), owner)
        weights.write([0], fitted)

    def _fit_experts(self, stage: Experts, collector: Collector) -> None:
        """Fit the experts in rounds, in each of which every rank solves one batch of them."""
        routed = collector.routed_tokens(stage)
        counts = torch.tensor(routed.counts(), device=self.ranks.device)
        sum_across_ranks(self.ranks, [counts])
        busiest_first = counts.argsort(descending=True, stable=True).tolist()

        shapes = [(weights.rows, weights.columns) for weights in stage.all_weights]
        world_size = self.ranks.world_size
        size = experts_a_rank(stage.count, shapes, world_size)
        batches = [busiest_first[start : start + size] for start in range(0, stage.count, size)]
        fell_back: set[int] = set()
        for start in range(0, len(batches), world_size):
            fell_back |= self._fit_round(stage, collector, routed, batches[start : start + world_size])

        fell_back = set().union(*self.ranks.gather(fell_back))
        if fell_back:
            self.fallback_experts[self.prefix + stage.name] = sorted(fell_back)

    def _fit_round(
        self, stage: Experts, collector: Collector, routed: RoutedTokens, batches: list[list[int]]
    ) -> set[int]:
        """Fit both projections of a batch for each rank. Return those of this rank's that fell back."""
        originals = [stage.first.stacked(batch) if collector.original else None for batch in batches]
        fell_back: set[int] = set()
        for weights in stage.all_weights:
            if not weights.grid:
                continue
            own = None
            for owner, batch in enumerate(batches):
                statistics = collector.expert_statistics(stage, weights, routed, batch, originals[owner])
                self._combine(stage, statistics)
                if owner == self.ranks.rank:
                    own = statistics
                del statistics

            results = [weights.new_fitted(len(batch)) for batch in batches]
            if own:
                batch = batches[self.ranks.rank]
                solve, has_fallen_back = self.solver(own, weights.grid)
                _solve_rows(solve, weights, batch, range(weights.rows), results[self.ranks.rank])
                fell_back.update(batch[index] for index in has_fallen_back.nonzero().flatten().tolist())
                del solve
            for owner, (batch, fitted) in enumerate(zip(batches, results, strict=True)):
                broadcast(self.ranks, (fitted.values, fitted.scales), owner)
                weights.write(batch, fitted)
        return fell_back

    def _combine(self, stage: Stage, statistics: Statistics) -> None:
        statistics.combine(self.ranks)
        require_finite({f"{stage.name}.inputs": statistics.hessian.diagonal(dim1=1, dim2=2)}, self.prefix)


def _solve_rows(solve: Solve, weights: Weights, experts: list[int], rows: range, fitted: Fitted) -> None:
    step = rows_at_a_time(weights.columns)
    for start in rows[::step]:
        part = slice(start, min(start + step, rows.stop))
        fitted.put(part, *solve(weights.read(experts, part), part))
