"""The methods that need only the largest activation at each quantizer: max, and ModelOpt's MSE.

1. Observe: each rank notes the largest magnitude that reaches each activation quantizer.
2. Merge: the ranks take the largest of theirs, which is the same however the batches are shared out.
3. Finish: ModelOpt measures the weights and runs the recipe's method, with no more samples.
"""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from clusterq_ptq.algorithms.base import Algorithm
from clusterq_ptq.algorithms.inputs import Inputs
from clusterq_ptq.algorithms.merging import merge_maxima, require_finite
from clusterq_ptq.modelopt_private.calibrating import (
    collect_with,
    finish_calibration,
    needs_activations,
    observed_maximum,
    set_observed_maximum,
    start_observing,
)
from clusterq_ptq.quantizers.insertion import named_quantizers
from clusterq_ptq.quantizers.zero_scales import replace_zero_maxima
from clusterq_ptq.recipe import Recipe
from clusterq_ptq.runtime.ranks import Ranks

_WEIGHT_QUANTIZER = re.compile(r"weight_quantizers?(\.|$)")
_MOST_PENDING = 64


class Maximum(Algorithm):
    @classmethod
    def needs_samples(cls, module: nn.Module, recipe: Recipe) -> bool:
        return recipe.method != "none" and needs_activations(module)

    def calibrate(self, inputs: Inputs) -> None:
        with self.observe():
            for feed in inputs.feeds:
                feed.pass_through()

    @contextlib.contextmanager
    def observe(self) -> Iterator[None]:
        """Measure the activations of what is run meanwhile, and merge the ranks' maxima. This is a collective."""
        start_observing(self.module)
        for name, quantizer in named_quantizers(self.module).items():
            if _WEIGHT_QUANTIZER.search(name):
                quantizer.disable_calib()  # Weights are the same for every batch, so `finish` measures them.

        extremes = _Extremes()
        collectors = []
        with contextlib.ExitStack() as stack:
            for quantizer in _activation_quantizers(self.module).values():
                collector = _Collector(quantizer, extremes)
                collectors.append(collector)
                stack.enter_context(collect_with(quantizer, collector))
            yield
        for collector in collectors:
            collector.flush()
        merge_observed_maxima(self.module, self.prefix, self.ranks)

    def finish(self) -> None:
        finish_calibration(self.module, self.recipe.method_settings[0])

    def scale_by_maxima(self) -> None:
        """Give the part the scales of the method `max`, from which the other methods start."""
        finish_calibration(self.module, {"method": "max"})
        replace_zero_maxima(self.module)


def merge_observed_maxima(part: nn.Module, prefix: str, ranks: Ranks) -> None:
    """Give each activation quantizer the largest maximum that any rank observed. This is a collective."""
    quantizers = _activation_quantizers(part)
    own_maxima = {}
    for name, quantizer in quantizers.items():
        maximum = observed_maximum(quantizer)
        if maximum is not None:
            own_maxima[name] = maximum
    maxima = merge_maxima(ranks, own_maxima)
    require_finite(maxima, prefix)
    for name, maximum in maxima.items():
        set_observed_maximum(quantizers[name], maximum)


def _activation_quantizers(part: nn.Module) -> dict[str, Any]:
    quantizers = {}
    for name, quantizer in named_quantizers(part).items():
        if quantizer.is_enabled and not _WEIGHT_QUANTIZER.search(name):
            quantizers[name] = quantizer
    return quantizers


class _Extremes:
    """Measures a tensor once for all the linears that read it, such as q, k and v.

    ModelOpt's own calibrator reads it twice for each of them, and then waits three times for the GPU to
    rule out NaN. Here that is ruled out once a layer.
    """

    def __init__(self) -> None:
        self._tensor: weakref.ref[torch.Tensor] | None = None
        self._version = 0  # torch counts the changes that are made to a tensor in place.
        self._least_and_greatest: tuple[torch.Tensor, ...] = ()

    def __call__(self, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        is_same_tensor = self._tensor is not None and self._tensor() is values
        if not is_same_tensor or self._version != values._version:
            self._least_and_greatest = values.aminmax()
            self._tensor = weakref.ref(values)
            self._version = values._version
        return self._least_and_greatest


class _Collector:
    """Gathers one quantizer's extremes, and folds many at a time. So an expert's input costs one kernel call."""

    def __init__(self, quantizer: Any, extremes: _Extremes) -> None:
        self._quantizer = quantizer
        self._extremes = extremes
        self._pending: list[torch.Tensor] = []

    def __call__(self, values: torch.Tensor) -> None:
        self._pending += self._extremes(values)
        if len(self._pending) >= _MOST_PENDING:
            self._pending = [self._largest()]

    def flush(self) -> None:
        if self._pending:
            set_observed_maximum(self._quantizer, self._largest())

    def _largest(self) -> torch.Tensor:
        return torch.stack(self._pending).abs_().amax()
