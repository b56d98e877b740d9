"""AWQ: columns that meet large activations are scaled up before rounding, so that they are rounded more finely.

1. Find where the inverse of such scales can be folded into the model. Other weights get none.
2. Run this rank's batches, and sum the importance of each input channel over the ranks.
3. A channel's scale is its root mean square to a power. The ranks share the powers out, and the best is folded.
4. The rank that packs the layer gives each group the scale with the least error, weighted by that importance.

The export is a plain one: it holds nothing that an engine has to know of.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import nn

from clusterq_ptq.algorithms.folding.finding import find_folds
from clusterq_ptq.algorithms.folding.folds import Fold
from clusterq_ptq.algorithms.folding.matrices import Matrix
from clusterq_ptq.algorithms.importance import BORROWED_TOKENS, measure_importance
from clusterq_ptq.algorithms.inputs import Inputs
from clusterq_ptq.algorithms.mse import ERRORS_AT_ONCE, Mse, round_with_best_scales
from clusterq_ptq.algorithms.solver.experts import Experts
from clusterq_ptq.algorithms.solver.stages import has_weights_to_fit, trace_stages
from clusterq_ptq.algorithms.solver.weights import Columns, Projection, Weights
from clusterq_ptq.modelopt_private.calibrating import needs_activations
from clusterq_ptq.modelopt_private.formats import first_stage
from clusterq_ptq.recipe import Recipe
from clusterq_ptq.runtime.collectives import sum_across_ranks
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.spec.schemes import E2M1

# The first changes nothing, and wins a tie.
_POWERS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85)
# No scale is further than this from 1, which keeps float16 weights and activations in range.
_WIDEST_SCALE = 16
# A power is judged on a sample of each weight's rows, with a coarse search for their scales.
_SAMPLED_ROWS, _CANDIDATES = 256, 3
# The variance that rounding adds to an input: for INT8, over the square of the largest channel, whose peaks are
# about three times its root mean square; for NVFP4, over the mean square of the channel's group.
_INT8_NOISE, _NVFP4_NOISE = (3 / 127) ** 2 / 12, 0.009


@dataclass
class _Reader:
    projection: Projection
    importance: torch.Tensor  # [experts, columns]


class Awq(Mse):
    def __init__(self, module: nn.Module, prefix: str, recipe: Recipe, ranks: Ranks) -> None:
        super().__init__(module, prefix, recipe, ranks)
        # By input quantizer, since the weights may move between `calibrate` and `finish`.
        self._importance: dict[nn.Module, torch.Tensor] = {}

    @classmethod
    def needs_samples(cls, module: nn.Module, recipe: Recipe) -> bool:
        return has_weights_to_fit(module) or needs_activations(module)

    def calibrate(self, inputs: Inputs) -> None:
        self.fold_scales(inputs, hands_on=True)
        # The folds have changed what the quantizers of inputs and of the KV cache are given.
        if needs_activations(self.module):
            with self.observe():
                for feed in inputs.feeds:
                    feed.run()

    def fold_scales(self, inputs: Inputs, *, hands_on: bool) -> None:
        """Take the first three steps, which round nothing. This is a collective."""
        readers = self._measure(inputs, hands_on)

        def reader_of(matrix: Matrix) -> _Reader | None:
            return readers.get(matrix.weights[0].data_ptr())

        for fold in find_folds(self.module, inputs.probe, lambda matrix: reader_of(matrix) is not None):
            own_readers = list(filter(None, map(reader_of, fold.readers)))
            scales = self._best_scales(fold, own_readers)
            fold.apply(scales)
            for reader in own_readers:
                reader.importance /= scales.square()

    def importance(self, weights: Weights) -> torch.Tensor:
        measured = self._importance.get(weights.input_quantizer)
        return super().importance(weights) if measured is None else measured

    def _measure(self, inputs: Inputs, hands_on: bool) -> dict[int, _Reader]:
        """Return the projections whose scales can be chosen, by the address of their first weight."""
        trace = trace_stages(self.module, inputs.probe, self.recipe.allows_negative_scales)
        self.fallback_experts |= trace.plainly_rounded(self.prefix)

        readers = {}
        for measured in measure_importance(trace.stages, inputs, self.ranks, self.prefix, hands_on=hands_on):
            if isinstance(measured.stage, Experts):
                seldom_used = (measured.tokens < BORROWED_TOKENS).nonzero().flatten().tolist()
                if seldom_used:
                    self.fallback_experts[self.prefix + measured.stage.name] = seldom_used
            for projection in measured.weights.projections:
                if projection.grid and projection.grid.has_free_scales:
                    reader = _Reader(projection, measured.squares.clone())
                    readers[projection.weights[0].data_ptr()] = reader
                    self._importance[projection.input_quantizer] = reader.importance
        return readers

    def _best_scales(self, fold: Fold, readers: list[_Reader]) -> torch.Tensor:
        """Return the fold's scales, as [count, channels]. This is a collective."""
        log_rms = _centred_log_rms(fold, readers)
        powers = torch.tensor(_POWERS, device=log_rms.device)
        losses = log_rms.new_zeros(len(_POWERS), fold.count)
        own = self.ranks.share(range(len(_POWERS)))
        candidates = [_scales(log_rms, powers[number]) for number in own]
        for reader in readers:
            for number, loss in zip(own, _losses(reader, candidates), strict=True):
                losses[number] += loss if fold.count > 1 else loss.sum()
        sum_across_ranks(self.ranks, [losses])
        return _scales(log_rms, powers[losses.argmin(0)].unsqueeze(1))


def _centred_log_rms(fold: Fold, readers: list[_Reader]) -> torch.Tensor:
    """Return the logarithm of each channel's root mean square, around zero, as [count, channels]."""
    if fold.count > 1:
        squares = readers[0].importance
    else:
        squares = torch.cat([reader.importance for reader in readers]).sum(0, keepdim=True)
    # The query heads that share a value head have to share its scales.
    sources, source_of_channel = fold.sources.unique(return_inverse=True)
    by_source = squares[:, fold.sources.argsort(stable=True)].unflatten(1, (len(sources), -1))
    log_rms = by_source.mean(2)[:, source_of_channel].log() / 2
    return cast(torch.Tensor, log_rms - log_rms.mean(1, keepdim=True))


def _scales(log_rms: torch.Tensor, power: torch.Tensor) -> torch.Tensor:
    return (log_rms * power).exp().clamp(1 / _WIDEST_SCALE, _WIDEST_SCALE)


def _losses(reader: _Reader, all_scales: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return, for each of the scales, the squared error that rounding leaves in each expert's output."""
    projection = reader.projection
    assert projection.grid
    stride = max(1, projection.rows // _SAMPLED_ROWS)
    sampled = [weight[::stride] for weight in projection.weights]
    step = max(1, ERRORS_AT_ONCE // (_CANDIDATES * sampled[0].numel()))
    parts: list[list[torch.Tensor]] = [[] for _ in all_scales]
    for start in range(0, len(sampled), step):
        batch = slice(start, start + step)
        weights = torch.stack(sampled[batch]).mT.float().contiguous()
        for losses, scales in zip(parts, all_scales, strict=True):
            scales = scales.expand_as(reader.importance)[batch]
            scaled = weights * scales.unsqueeze(2)
            importance = reader.importance[batch] / scales.square()
            rounded, _ = round_with_best_scales(Columns(projection.grid, scaled), importance, _CANDIDATES)
            errors = rounded.sub_(scaled).square_().sum(2) * importance
            if (noise := _input_noise(projection, importance)) is not None:
                errors += scaled.square_().sum(2) * noise
            losses.append(errors.sum(1) * (projection.rows / len(sampled[0])))
    return [torch.cat(losses) for losses in parts]


def _input_noise(projection: Projection, squares: torch.Tensor) -> torch.Tensor | None:
    """Estimate what rounding adds to each input channel's sum of squares, where a scale can change that."""
    quantizer = first_stage(projection.input_quantizer)
    if not quantizer.is_enabled:
        return None
    if quantizer.num_bits == 8:
        return _INT8_NOISE * squares.amax(1, keepdim=True)
    if quantizer.num_bits == E2M1:
        groups = squares.unflatten(1, (-1, quantizer.block_sizes[-1]))
        return cast(torch.Tensor, _NVFP4_NOISE * groups.mean(2, keepdim=True).expand_as(groups).flatten(1))
    return None
