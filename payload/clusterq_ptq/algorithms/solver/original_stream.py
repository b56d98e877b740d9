"""What the original model has at each stage, so that a stage can aim at it and make up for the error so far.

Most stages aim at their original outputs. One that adds its output to the residual stream aims at the original
stream, and so also takes back what earlier stages and layers have put wrong there.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from clusterq_ptq.algorithms.inputs import Feed, Inputs
from clusterq_ptq.algorithms.solver.stages import Linears, Stage
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.runtime.stash import Stashed

_PUSH = 1024  # times the size of the layer's output
_LARGEST_PUSH = {torch.float16: 8192.0}
# A push has reached the stream if so much of it comes out, and no more than this share of the change is not its.
_LEAST_GAIN, _MOST_STRAY = 0.02, 0.1
_MOST_TOKEN_WEIGHT = 8  # times the median token's


@dataclass
class _Record:
    """One batch in the original model."""

    # For a stage that writes to the stream this is its output. For others it is its input.
    seen: dict[Stage, Stashed] = field(default_factory=dict)
    token_weights: dict[Stage, torch.Tensor] = field(default_factory=dict)
    # The original stream less the quantized one, as far as the fitted stages reach.
    gap: Stashed | None = None


class OriginalStream:
    def __init__(self, stages: list[Stage], inputs: Inputs, ranks: Ranks) -> None:
        """This is a collective. The quantizers must neither round nor measure."""
        self._stages, self._stash = stages, inputs.stash
        self._records: dict[Feed, _Record] = {}
        # The shapes of the statistics follow from these, so all ranks take the same ones.
        gains = ranks.gather(_residual_gains(stages, inputs.probe))[0]
        self._gains = {stage: gain for stage, gain in zip(stages, gains, strict=True) if gain}

    def writes_to_stream(self, stage: Stage) -> bool:
        return stage in self._gains

    def record(self, feed: Feed) -> None:
        """Run a batch's original stream through the part, before any weight has changed, and hand it on."""
        assert feed.original
        record = self._records[feed] = _Record()
        if self._gains:
            stream = _by_token(feed.original.hidden).to(torch.float32, copy=True)
            record.gap = self._stash.put(_by_token(feed.original.hidden - feed.hidden))

        def on_input(stage: Stage, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if stage not in record.seen:
                inputs, *_others = (*args, *kwargs.values())
                record.seen[stage] = self._stash.put(_by_token(inputs).clone())

        def on_output(stage: Stage, _: nn.Module, __: object, output: torch.Tensor) -> None:
            record.seen[stage] = self._stash.put(_by_token(output).clone())
            stream.add_(_by_token(output), alpha=self._gains[stage])
            # A norm follows, so an error counts by its share of the token's stream. This also keeps the few
            # tokens with enormous activations from ruling the fit.
            sizes = stream.norm(dim=1, keepdim=True)
            median = sizes.flatten().sort().values[len(sizes) // 2]
            least = sizes.mean().minimum(median) / _MOST_TOKEN_WEIGHT
            record.token_weights[stage] = sizes.maximum(least).reciprocal_().nan_to_num_(posinf=0)

        with contextlib.ExitStack() as hooks:
            for stage in self._stages:
                if stage.entry and stage in self._gains:
                    hooks.enter_context(stage.entry.register_forward_hook(partial(on_output, stage)))
                elif stage.entry:
                    hook = partial(on_input, stage)
                    hooks.enter_context(stage.entry.register_forward_pre_hook(hook, with_kwargs=True))
            feed.original.pass_through()

    def take_inputs(self, stage: Stage, feed: Feed) -> torch.Tensor | None:
        """Return a stage's original inputs as [tokens, width], and forget them."""
        stashed = self._records[feed].seen.pop(stage, None)
        return stashed.get() if stashed else None

    def wanted_outputs(self, stage: Stage, feed: Feed) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the outputs that would close the gap in the stream, and how much each token counts."""
        record = self._records[feed]
        assert record.gap
        wanted = torch.add(record.seen[stage].get().float(), record.gap.get(), alpha=1 / self._gains[stage])
        return wanted, record.token_weights[stage]

    @contextlib.contextmanager
    def following(self, fitted: Stage | None, feed: Feed) -> Iterator[None]:
        """Return a context for a batch's first run after a stage was fitted, which shows the gap that is left."""
        if fitted is None or fitted.entry is None or fitted not in self._gains:
            yield
            return

        def on_output(_: nn.Module, __: object, output: torch.Tensor) -> None:
            wanted, _weights = self.wanted_outputs(fitted, feed)
            gap = wanted.sub_(_by_token(output)).mul_(self._gains[fitted])
            self._records[feed].gap = self._stash.put(gap.to(output.dtype))

        with fitted.entry.register_forward_hook(on_output):
            yield
        self._records[feed].seen.pop(fitted, None)


def _by_token(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1, values.shape[-1])


def _residual_gains(stages: list[Stage], probe: Feed) -> list[float]:
    """Return for each stage what its output is multiplied by on its way into the stream, or 0 if it goes elsewhere.

    A large push is added to the output. If that is added to the stream, the push comes out of the layer as it
    went in, since whatever reads the stream later has a norm in front. Otherwise a norm or a product changes it.
    """
    shape = probe.hidden.shape
    gains = [0.0] * len(stages)
    baseline = None
    for index, stage in enumerate(stages):
        if not isinstance(stage, Linears) or [each.rows for each in stage.projections] != [shape[-1]]:
            continue
        baseline = probe.run() if baseline is None else baseline
        if baseline is not None and baseline.shape == shape:
            gains[index] = _gain(stage.entry, probe, baseline)
    return gains


def _gain(linear: nn.Module, probe: Feed, baseline: torch.Tensor) -> float:
    rms = baseline.float().square().mean().sqrt().item()
    size = min(_PUSH * rms, _LARGEST_PUSH.get(baseline.dtype, 1e30))
    # It looks random, and is the same on every device.
    push = (torch.arange(baseline.numel(), device=baseline.device).square() % 1009).float().sin() * size
    calls = []

    def add_push(_: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        calls.append(output.numel())
        if output.numel() != len(push):
            return output
        return output + push.view_as(output).to(output.dtype)

    with linear.register_forward_hook(add_push):
        pushed = probe.run()
    if pushed is None or calls != [len(push)]:
        return 0.0
    change = (pushed.float() - baseline.float()).flatten()
    gain = change @ push / (push @ push)
    stray = (change - gain * push).norm() / change.norm()
    return round(gain.item(), 2) if gain > _LEAST_GAIN and stray < _MOST_STRAY else 0.0
