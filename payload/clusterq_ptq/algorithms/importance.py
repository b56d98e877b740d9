"""The diagonal of each weight's Hessian: the sum of squares of each input channel, over the original model's tokens.

The errors of plain rounding are all but independent of one another, so the rest of the Hessian averages out of what
they do to the output. The diagonal costs no product, and a few megabytes for a layer of 512 experts.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from clusterq_ptq.algorithms.inputs import Inputs
from clusterq_ptq.algorithms.merging import require_finite
from clusterq_ptq.algorithms.solver.experts import Experts, Routing
from clusterq_ptq.algorithms.solver.routed_tokens import RoutedTokens
from clusterq_ptq.algorithms.solver.stages import Linears, Stage
from clusterq_ptq.algorithms.solver.weights import Weights
from clusterq_ptq.runtime.collectives import sum_across_ranks
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.spec.chunks import experts_at_a_time

# Each weight is given this many tokens of the average kind, so that a channel that few samples leave quiet still
# counts. An expert with fewer of its own goes mostly by those.
BORROWED_TOKENS = 16


@dataclass
class Importance:
    stage: Stage
    weights: Weights
    squares: torch.Tensor  # [experts, columns]
    tokens: torch.Tensor  # [experts]


def measure_importance(
    stages: Sequence[Stage], inputs: Inputs, ranks: Ranks, prefix: str, *, hands_on: bool
) -> list[Importance]:
    """Run the feeds, which can be run again even if their outputs are handed on. This is a collective."""
    measured: list[Importance] = []
    with contextlib.ExitStack() as hooks:
        for stage in stages:
            own = [_zeros(stage, weights, ranks.device) for weights in stage.all_weights]
            measured += own
            if isinstance(stage, Experts):
                _add_experts(stage, own, inputs)
        # The runs for the experts are over, so the Linears count each token once.
        for importance in measured:
            if isinstance(importance.stage, Linears):
                hook = partial(_add, importance)
                hooks.enter_context(importance.stage.entry.register_forward_pre_hook(hook))
        for feed in inputs.feeds:
            output = feed.run()
            if hands_on and output is not None:
                feed.hand_on(output)

    for importance in measured:
        sum_across_ranks(ranks, [importance.squares, importance.tokens])
    by_name = {f"{each.stage.name}.{number}": each.squares for number, each in enumerate(measured)}
    require_finite(by_name, prefix)
    for importance in measured:
        _borrow_tokens(importance)
    return measured


def _zeros(stage: Stage, weights: Weights, device: torch.device) -> Importance:
    squares = torch.zeros(weights.count, weights.columns, device=device)
    return Importance(stage, weights, squares, torch.zeros(weights.count, device=device))


def _add(importance: Importance, _: nn.Module, args: tuple[Any, ...]) -> None:
    tokens = args[0].reshape(-1, importance.weights.columns)
    importance.squares += tokens.float().square().sum(0)
    importance.tokens += len(tokens)


def _add_experts(stage: Experts, importances: list[Importance], inputs: Inputs) -> None:
    """Weigh each token by its gate, which also multiplies the expert's error."""
    routed = RoutedTokens(stage.count, inputs.stash)
    routings: list[Routing] = []
    with stage.watch(routings.append):
        for feed in inputs.feeds:
            feed.run()
            if routings:
                routed.add(routings.pop())

    first = stage.first
    counts = routed.counts()
    busiest_first = sorted(range(stage.count), key=counts.__getitem__, reverse=True)
    step = experts_at_a_time(stage.count, [(first.rows, first.columns)])
    for start in range(0, stage.count, step):
        batch = busiest_first[start : start + step]
        numbers = torch.tensor(batch, device=importances[0].squares.device)
        matrices, biases = first.stacked(batch).float().mT, first.stacked_biases(batch).float()
        for tile in routed.tiles(batch, max(first.rows, first.columns)):
            busy = len(tile.inputs)
            given = [tile.inputs.float()]
            if stage.second:
                given.append(stage.second_inputs(given[0], matrices, biases))
            for importance, values in zip(importances, given, strict=True):
                importance.squares[numbers[:busy]] += (values * tile.gates).square_().sum(1)
                importance.tokens[numbers[:busy]] += (tile.gates != 0).sum((1, 2))


def _borrow_tokens(importance: Importance) -> None:
    """Add average tokens. The experts share the channels of their input, but not those of their second weight."""
    stage, squares = importance.stage, importance.squares
    average = squares.sum(0) / importance.tokens.sum().clamp(min=1)
    is_shared = isinstance(stage, Experts) and importance.weights is stage.first
    squares += BORROWED_TOKENS * (average if is_shared else average.median())
    squares.clamp_(min=torch.finfo(squares.dtype).tiny)
