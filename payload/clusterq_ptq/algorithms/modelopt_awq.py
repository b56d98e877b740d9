"""ModelOpt's own AWQ (awq_lite, awq_clip and awq_full), a layer at a time and across ranks.

ModelOpt runs the method on one part. After each of its passes over this rank's batches, the sums and maxima that
it has gathered are combined across the ranks. Its search goes sample by sample, so the ranks split that too.

On the whole model, ModelOpt's second pass sees other hidden states than its first: the KV cache and stacked experts
round by then. A stream is kept for the first pass and one for the last, so one rank gives ModelOpt's bytes.
"""

from collections.abc import Callable

from torch import nn

from clusterq_ptq.algorithms.base import Algorithm
from clusterq_ptq.algorithms.inputs import Feed, Inputs
from clusterq_ptq.algorithms.maximum import merge_observed_maxima
from clusterq_ptq.algorithms.merging import merge_maxima, merge_sums
from clusterq_ptq.modelopt_private import awq
from clusterq_ptq.modelopt_private.calibrating import finish_calibration
from clusterq_ptq.quantizers.insertion import quantizes_anything
from clusterq_ptq.recipe import Recipe

_PASSES = {"awq_clip": 1, "awq_lite": 2, "awq_full": 3}


class ModelOptAwq(Algorithm):
    _run_probe: Callable[[], object] | None = None

    @classmethod
    def declare(cls, model: nn.Module, recipe: Recipe) -> None:
        if recipe.method != "awq_clip":
            awq.declare_input_scales(model)

    @classmethod
    def needs_samples(cls, module: nn.Module, recipe: Recipe) -> bool:
        return quantizes_anything(module)

    @classmethod
    def needs_original_stream(cls, recipe: Recipe) -> bool:
        return _PASSES[recipe.method] > 1

    def calibrate(self, inputs: Inputs) -> None:
        passes = _PASSES[self.recipe.method]
        numbers = iter(range(1, passes + 1))

        def run_pass(_: nn.Module) -> None:
            number = next(numbers)
            for feed in inputs.feeds:
                _run(feed, number, passes)
            self._combine(is_first_pass=number == 1)

        finish_calibration(self.module, self.recipe.method_settings[0], run_pass)
        self._run_probe = inputs.probe.run

    def finish(self) -> None:
        if self._run_probe:
            awq.fold_into_norms(self.module, self._run_probe)

    def _combine(self, is_first_pass: bool) -> None:
        if self.ranks.world_size == 1:
            return
        sums = awq.search_sums(self.module, is_first_pass)
        awq.set_search_sums(self.module, merge_sums(self.ranks, sums))
        awq.set_input_maxima(self.module, merge_maxima(self.ranks, awq.input_maxima(self.module)))
        merge_observed_maxima(self.module, self.prefix, self.ranks)


def _run(feed: Feed, pass_number: int, passes: int) -> None:
    if pass_number == passes:
        feed.pass_through()
        return
    assert feed.original
    output = feed.original.run()
    if pass_number == 1:
        assert output is not None
        feed.original.hand_on(output)
