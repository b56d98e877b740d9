"""ModelOpt's own GPTQ and local Hessian, a layer at a time and across ranks, for the recipes that name them.

ModelOpt runs the method on one part, in up to two passes over this rank's batches: one for the activations'
maxima, and one for the Hessians, in which activations are rounded and weights are not. Both are combined across
the ranks, and every rank then solves the whole part. One rank gives the bytes of ModelOpt's own loop.
"""

import contextlib
from functools import partial
from typing import Any

from torch import nn

from clusterq_ptq.algorithms.base import Algorithm
from clusterq_ptq.algorithms.inputs import Feed, Inputs
from clusterq_ptq.algorithms.maximum import merge_observed_maxima
from clusterq_ptq.algorithms.merging import merge_sums
from clusterq_ptq.modelopt_private.calibrating import finish_calibration, needs_activations
from clusterq_ptq.modelopt_private.hessians import LocalHessians, summing_gptq_hessians
from clusterq_ptq.quantizers.insertion import quantizes_anything
from clusterq_ptq.recipe import Recipe
from clusterq_ptq.runtime.collectives import sum_across_ranks
from clusterq_ptq.spec.methods import asks_for_quantized_outputs


class ModelOptHessian(Algorithm):
    @classmethod
    def needs_samples(cls, module: nn.Module, recipe: Recipe) -> bool:
        return quantizes_anything(module)

    @classmethod
    def needs_original_stream(cls, recipe: Recipe) -> bool:
        return not asks_for_quantized_outputs(recipe.method_settings[0])

    def calibrate(self, inputs: Inputs) -> None:
        for feed in inputs.feeds:
            if feed.original:
                output = feed.original.run()
                assert output is not None
                feed.original.hand_on(output)

        local_hessians = LocalHessians(self.module)
        is_for_maxima = iter([True, False] if needs_activations(self.module) else [False])

        def run_pass(_: nn.Module) -> None:
            if next(is_for_maxima):
                for feed in inputs.feeds:
                    (feed.original or feed).run()
                merge_observed_maxima(self.module, self.prefix, self.ranks)
                return
            for feed in inputs.feeds:
                self._run_for_hessians(feed)
            if self.ranks.world_size > 1:
                local_hessians.set_sums(merge_sums(self.ranks, local_hessians.sums()))

        with self._summing(local_hessians):
            finish_calibration(self.module, self.recipe.method_settings[0], run_pass)

    def finish(self) -> None:
        """Do nothing, since ModelOpt's method has left the part as it will be exported."""

    def _run_for_hessians(self, feed: Feed) -> None:
        if not feed.original:
            feed.run()
        elif (self.recipe.method_settings[0].get("layerwise") or {}).get("enable"):
            feed.original.run()
        else:
            # On the whole model, this pass sees what the layers before gave in this same pass.
            feed.pass_through()

    def _summing(self, local_hessians: LocalHessians) -> contextlib.AbstractContextManager[Any]:
        if self.ranks.world_size == 1:
            return contextlib.nullcontext()
        if self.recipe.method == "gptq":
            return summing_gptq_hessians(partial(sum_across_ranks, self.ranks), self.ranks.device)
        return local_hessians.watching()
