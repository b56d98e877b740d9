"""Takes all ranks through a model's layers together, with one layer's weights in memory at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import nn

from clusterq_ptq.runtime.memory import release_freed_memory
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.sources.reading import PartReader, source_reader
from clusterq_ptq.sources.sharding import ShardedLayers
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.sources.streaming import StreamedLayers, read_on_one_rank
from clusterq_ptq.storage.checkpoint import Tensors


class LayerSource(Protocol):
    def fetch(self, index: int) -> Tensors:
        """Return a layer's whole weights, which stay valid until `release`. This is a collective."""

    def release(self, index: int) -> None: ...

    def close(self) -> None: ...


def open_layers(
    skeleton: Skeleton, ranks: Ranks, order: Sequence[int], reader: PartReader
) -> contextlib.closing[LayerSource]:
    """Return a source of layers that will be fetched in this order. This is a collective.

    Layers that come more than once are sharded if they leave half the memory free, and so read only once.
    """
    layers = set(order)
    if ranks.world_size > 1 and len(layers) < len(order):
        shard_bytes = sum(skeleton.part_bytes(index) for index in layers) / ranks.world_size
        if all(ranks.gather(2 * (shard_bytes + skeleton.largest_layer_bytes) <= ranks.spare_memory())):
            return contextlib.closing(ShardedLayers(skeleton, reader, ranks, order))
    return contextlib.closing(StreamedLayers(skeleton, reader, ranks, order))


def fetch_layers(skeleton: Skeleton, ranks: Ranks, order: Sequence[int]) -> Iterator[tuple[int, Tensors]]:
    """Yield each layer's index and weights, which are valid until the next step. This is a collective."""
    with open_layers(skeleton, ranks, order, source_reader(skeleton)) as source:
        for index in order:
            weights = source.fetch(index)
            yield index, weights
            weights.clear()  # The caller's loop still holds them while the next layer is fetched.
            source.release(index)
            release_freed_memory()


def put_outside(skeleton: Skeleton, ranks: Ranks) -> None:
    """Put in the embeddings, the final norm and the head, which one rank reads. This is a collective."""
    skeleton.put_outside(partial(read_on_one_rank, skeleton, ranks, source_reader(skeleton)))


@contextlib.contextmanager
def outside_on_host(skeleton: Skeleton) -> Iterator[None]:
    """Keep the embeddings and the head off the device while only layers run. No layer may have weights yet."""
    parameters = [parameter for parameter in skeleton.model.parameters() if not parameter.is_meta]
    move(parameters, torch.device("cpu"))
    yield
    move(parameters, skeleton.device)


def move(parameters: Sequence[nn.Parameter], device: torch.device) -> None:
    """Move weights in place, so that those that are tied stay so."""
    for parameter in parameters:
        parameter.data = parameter.data.to(device)
