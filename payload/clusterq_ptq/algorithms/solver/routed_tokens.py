"""Keeps the tokens that were sent to a layer's experts, and deals them out to any batch of those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from clusterq_ptq.algorithms.solver.experts import Routing
from clusterq_ptq.runtime.stash import Stash
from clusterq_ptq.spec.chunks import TILE_ELEMENTS

_SLAB_ELEMENTS = 2**27  # Batches are joined up to this size, so that each product has many tokens.
_SHORTEST_TILE = 64


@dataclass
class Tile:
    """Equally many tokens for each of the first experts of a batch. Those that fill gaps have a gate of zero."""

    inputs: torch.Tensor  # [experts, tokens, width]
    original_inputs: torch.Tensor
    gates: torch.Tensor  # [experts, tokens, 1]


class RoutedTokens:
    def __init__(self, expert_count: int, stash: Stash) -> None:
        self._expert_count, self._stash = expert_count, stash
        self._slabs: list[_Slab] = []
        self._pending: list[tuple[Routing, torch.Tensor | None]] = []

    def add(self, routing: Routing, original_inputs: torch.Tensor | None = None) -> None:
        """Take in a batch, with what the original model has for the same tokens if that is known."""
        self._pending.append((routing, original_inputs))
        if sum(pending.inputs.numel() for pending, _ in self._pending) >= _SLAB_ELEMENTS:
            self._flush()

    def counts(self) -> list[int]:
        """Return how many of this rank's tokens each expert got."""
        self._flush()
        return [sum(slab.counts[expert] for slab in self._slabs) for expert in range(self._expert_count)]

    def tiles(self, experts: Sequence[int], widest: int) -> Iterator[Tile]:
        """Yield all the tokens of these experts. Little is padded if the busiest come first."""
        self._flush()
        for slab in self._slabs:
            yield from slab.tiles(experts, max(1, TILE_ELEMENTS // (len(experts) * widest)))

    def _flush(self) -> None:
        if self._pending:
            self._slabs.append(_Slab(self._pending, self._expert_count, self._stash))
            self._pending = []


class _Slab:
    """Several batches' tokens, with their places listed expert by expert."""

    def __init__(
        self, batches: list[tuple[Routing, torch.Tensor | None]], expert_count: int, stash: Stash
    ) -> None:
        tokens, offset = [], 0
        for routing, _ in batches:
            tokens.append(routing.tokens + offset)
            offset += len(routing.inputs)
        experts, order = torch.cat([routing.experts for routing, _ in batches]).sort(stable=True)
        self._tokens = torch.cat(tokens)[order]
        self._gates = torch.cat([routing.gates for routing, _ in batches])[order]
        # A router may mark a dropped token with the count of experts itself.
        self._bounds = torch.searchsorted(experts, torch.arange(expert_count + 1, device=experts.device))
        self.counts: list[int] = self._bounds.diff().tolist()

        self._inputs = stash.put(torch.cat([routing.inputs for routing, _ in batches]))
        originals = [original for _, original in batches if original is not None]
        self._original_inputs = stash.put(torch.cat(originals)) if originals else None

    def tiles(self, experts: Sequence[int], longest: int) -> Iterator[Tile]:
        counts = [self.counts[expert] for expert in experts]
        if not any(counts):
            return
        inputs = self._inputs.get()
        original_inputs = self._original_inputs.get() if self._original_inputs else None
        numbers = torch.tensor(experts, device=inputs.device)
        starts, ends = self._bounds[numbers, None], self._bounds[numbers + 1, None]
        length = min(longest, max(_SHORTEST_TILE, sum(counts) // (2 * len(counts))))

        for first in range(0, max(counts), length):
            busy = 1 + max(index for index, count in enumerate(counts) if count > first)
            stop = min(first + length, max(counts))
            places = starts[:busy] + torch.arange(first, stop, device=inputs.device)
            is_real = places < ends[:busy]
            places *= is_real
            tokens = self._tokens[places]
            own = inputs[tokens]
            original = own if original_inputs is None else original_inputs[tokens]
            yield Tile(own, original, (self._gates[places] * is_real).unsqueeze(-1))
