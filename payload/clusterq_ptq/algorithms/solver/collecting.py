"""Runs a rank's batches up to each stage of a part in turn, and sums the statistics of what reaches it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from clusterq_ptq.algorithms.inputs import Feed, Inputs, StopForward
from clusterq_ptq.algorithms.solver.experts import Experts, Routing
from clusterq_ptq.algorithms.solver.original_stream import OriginalStream
from clusterq_ptq.algorithms.solver.replay import Replay
from clusterq_ptq.algorithms.solver.routed_tokens import RoutedTokens
from clusterq_ptq.algorithms.solver.stages import Linears, Stage, Trace
from clusterq_ptq.algorithms.solver.statistics import Statistics, tensor_cores
from clusterq_ptq.algorithms.solver.weights import Weights


class Collector:
    """Each stage must be fitted before the next is asked for. With `original`, the statistics have an aim."""

    def __init__(
        self, trace: Trace, inputs: Inputs, original: OriginalStream | None, device: torch.device
    ) -> None:
        self.original = original
        self._stages, self._inputs, self._device = trace.stages, inputs, device
        self._replay = Replay(trace, inputs.stash)

    def linear_statistics(self, stage: Linears, weights: Weights) -> Statistics:
        if self.original and self.original.writes_to_stream(stage):
            return self._aiming_at_stream(stage, weights, self.original)
        aim_width = weights.columns if self.original else 0
        statistics = Statistics(1, weights.columns, self._device, aim_width)
        for feed, inputs in self._rounded_inputs(stage, weights):
            original_inputs = self.original.take_inputs(stage, feed) if self.original else None
            aim = None
            # A Linear that sees only some tokens may see others in the original model.
            if original_inputs is not None and original_inputs.shape == inputs.shape:
                aim = (original_inputs - inputs)[None]
            statistics.add(inputs[None], aim)
            statistics.tokens += len(inputs)
        return statistics

    def routed_tokens(self, stage: Experts) -> RoutedTokens:
        routed = RoutedTokens(stage.count, self._inputs.stash)
        routings: list[Routing] = []
        with stage.watch(routings.append):
            for feed in self._inputs.feeds:
                self._run_up_to(stage, feed)
                if routings:
                    original = self.original.take_inputs(stage, feed) if self.original else None
                    routed.add(routings.pop(), original)
        return routed

    def expert_statistics(
        self,
        stage: Experts,
        weights: Weights,
        routed: RoutedTokens,
        batch: list[int],
        original_first: torch.Tensor | None,
    ) -> Statistics:
        """Return the statistics of one projection. The original model is taken to route as this one does.

        `original_first` is the batch's first projection as it was before it was fitted.
        """
        first, is_second = stage.first, weights is stage.second
        aim_width = weights.columns if self.original else 0
        statistics = Statistics(len(batch), weights.columns, self._device, aim_width)
        if is_second:
            biases = first.stacked_biases(batch).float()
            matrices = first.stacked(batch).float().mT
            original_matrices = None if original_first is None else original_first.float().mT

        for tile in routed.tiles(batch, max(first.rows, first.columns)):
            inputs, original_inputs = _rounded(first, tile.inputs), tile.original_inputs
            if is_second:
                inputs = _rounded(weights, stage.second_inputs(inputs, matrices, biases).to(inputs.dtype))
                if original_matrices is not None:
                    original_inputs = stage.second_inputs(original_inputs, original_matrices, biases)
            aim = (original_inputs.float() - inputs) * tile.gates if self.original else None
            statistics.add(inputs * tile.gates, aim)
            statistics.tokens[: len(inputs)] += (tile.gates != 0).sum((1, 2))
        return statistics

    def hand_on(self) -> None:
        """Run the fitted part, and make its outputs the next layer's inputs."""
        for feed in self._inputs.feeds:
            output = self._replay.run(feed, len(self._stages))
            assert output is not None
            feed.hand_on(output, last_use=True)

    def _aiming_at_stream(self, stage: Linears, weights: Weights, original: OriginalStream) -> Statistics:
        statistics = Statistics(1, weights.columns, self._device, weights.rows, aims_at_outputs=True)
        matrix, biases = weights.stacked([0])[0].float(), weights.stacked_biases([0])[0]
        for feed, inputs in self._rounded_inputs(stage, weights):
            wanted, token_weights = original.wanted_outputs(stage, feed)
            with tensor_cores():
                missing = wanted.sub_(biases).addmm_(inputs, matrix.T, alpha=-1)
            inputs = inputs * token_weights
            statistics.add(inputs[None], missing.mul_(token_weights)[None])
            statistics.tokens += len(inputs)
        return statistics

    def _rounded_inputs(self, stage: Linears, weights: Weights) -> Iterator[tuple[Feed, torch.Tensor]]:
        """Yield each feed that reaches the stage, with its inputs as [tokens, columns] in FP32."""
        caught: list[torch.Tensor] = []

        def catch(_: nn.Module, args: tuple[Any, ...]) -> None:
            caught.append(args[0])
            raise StopForward

        for feed in self._inputs.feeds:
            with stage.entry.register_forward_pre_hook(catch):
                self._run_up_to(stage, feed)
            if caught:
                yield feed, weights.input_quantizer(caught.pop()).reshape(-1, weights.columns).float()

    def _run_up_to(self, stage: Stage, feed: Feed) -> None:
        done = self._stages.index(stage)
        previous = self._stages[done - 1] if done else None
        with self.original.following(previous, feed) if self.original else contextlib.nullcontext():
            self._replay.run(feed, done)


def _rounded(weights: Weights, inputs: torch.Tensor) -> torch.Tensor:
    rounded: torch.Tensor = weights.input_quantizer(inputs.flatten(0, 1))
    return rounded.view_as(inputs)
