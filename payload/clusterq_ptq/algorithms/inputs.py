"""The samples as an algorithm gets them: batches that are ready to go through one part of the model."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from clusterq_ptq.runtime.stash import Stash, Stashed
from clusterq_ptq.sources.layer_calls import Batch

# It takes a part and a batch, and returns the part's output.
Forward = Callable[[nn.Module, Batch], torch.Tensor]


class StopForward(Exception):
    """A hook raises this to end a run that has shown it all it needs."""


class Feed:
    """One batch of one stream of hidden states, at the input of a part."""

    def __init__(
        self, batch: Batch, part: nn.Module, forward: Forward, original: "Feed | None" = None
    ) -> None:
        # The same batch in the original model's stream, if the algorithm asked for that.
        self.original = original
        self.is_handed_on = False
        self._batch = batch
        self._part = part
        self._forward = forward
        self._output: Stashed | None = None

    @property
    def tokens(self) -> torch.Tensor:
        return self._batch.tokens

    @property
    def hidden(self) -> torch.Tensor:
        return self._batch.hidden

    def run(self, *, hidden: torch.Tensor | None = None) -> torch.Tensor | None:
        """Run the part, and return its output. That is None after a `StopForward`.

        `hidden` takes the place of the feed's own hidden states, and must have their shape.
        """
        hidden = self.hidden if hidden is None else hidden
        # A layer may add its result to its input in place.
        copy = Batch(self.tokens, hidden.clone(), self._batch.arguments)
        with contextlib.suppress(StopForward):
            return self._forward(self._part, copy)
        return None

    def hand_on(self, output: torch.Tensor, *, last_use: bool = False) -> None:
        """Make this the next layer's input. With `last_use` the feed is not run again, and its input is freed."""
        self.is_handed_on = True
        if last_use:
            self._batch.hidden = output
        else:
            self._output = self._batch.keep(output)

    def pass_through(self) -> None:
        """Run the part for the last time, and hand its output on."""
        self.hand_on(self._forward(self._part, self._batch), last_use=True)

    def close(self) -> None:
        """Leave the next layer's input in the batch. The pipeline does this."""
        assert self.is_handed_on, "an algorithm must hand on the original model's outputs"
        if self._output:
            self._batch.stashed, self._output = self._output, None


class LastFeed(Feed):
    """A batch at the head. Its outputs are the logits, which nothing follows."""

    def hand_on(self, output: torch.Tensor, *, last_use: bool = False) -> None:
        self.is_handed_on = True


@dataclass(frozen=True)
class Inputs:
    # These are this rank's batches. There may be none.
    feeds: list[Feed]
    # Every rank has these two tokens, to learn how the part is built. They must not enter any statistics.
    probe: Feed
    # This is the place for whatever the algorithm keeps for each batch.
    stash: Stash
