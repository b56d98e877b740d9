"""Takes samples through a side's layers, up to the input of its head."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from clusterq_ptq.data.tokens import Tokens
from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.runtime.memory import release_freed_memory
from clusterq_ptq.runtime.stash import Stashed
from clusterq_ptq.sources.layer_calls import Batch, LayerCalls, NotSequential
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.chunks import held_out_batch_tokens
from clusterq_ptq.validation.arithmetic import Arithmetic
from clusterq_ptq.validation.head import Head
from clusterq_ptq.validation.sides import Side, layers_on_demand

# What the head is given for each of this rank's batches, by the batch's number.
FinalStates = dict[int, Stashed]

# A model that has to run whole is read again for each batch, so its batches are this many times as large.
_WHOLE_MODEL_BATCHES = 10


class Runner(ABC):
    """`batches` holds the numbers of each batch's samples. It does not depend on the number of ranks."""

    def __init__(
        self, job: QuantizationJob, skeleton: Skeleton, samples: list[Tokens], enlarged: int
    ) -> None:
        self.samples, self.head = samples, Head(skeleton.model)
        self._job, self._skeleton = job, skeleton
        most_tokens = enlarged * held_out_batch_tokens(job.options.batch_size, job.options.seq_len)
        self.batches: list[list[int]] = []
        waiting = sorted(range(len(samples)), key=lambda number: -len(samples[number]))
        while waiting:
            size = max(1, most_tokens // len(samples[waiting[0]]))
            self.batches.append(waiting[:size])
            waiting = waiting[size:]

    @abstractmethod
    def run(self, sides: list[Side]) -> dict[Arithmetic, FinalStates]:
        """Run each side with each of its arithmetics. This is a collective, and a step of the phase a layer."""

    @abstractmethod
    def without_layers(self) -> contextlib.AbstractContextManager[Callable[[], Any]]:
        """Yield a call of the model that gets to its head, though its layers have no weights."""

    def _padded(self, batch: int) -> list[Tokens]:
        # Padding on the right is harmless here: no token looks ahead, and no scale is being measured.
        rows = [self.samples[number] for number in self.batches[batch]]
        return [row + [0] * (len(rows[0]) - len(row)) for row in rows]


def runner_for(job: QuantizationJob, skeleton: Skeleton, samples: list[Tokens], side: Side) -> Runner:
    """Return the runner that suits the model. This is a collective."""
    with side.outside_in():
        try:
            return _LayerByLayer(job, skeleton, samples, LayerCalls(skeleton, job.ranks))
        except NotSequential:
            return _WholeModel(job, skeleton, samples)


class _LayerByLayer(Runner):
    """Each side's layer is read once, and the device holds one of them at a time."""

    def __init__(
        self, job: QuantizationJob, skeleton: Skeleton, samples: list[Tokens], calls: LayerCalls
    ) -> None:
        super().__init__(job, skeleton, samples, enlarged=1)
        self._calls = calls

    def run(self, sides: list[Side]) -> dict[Arithmetic, FinalStates]:
        skeleton = self._skeleton
        streams: dict[Arithmetic, dict[int, Batch]] = {}
        for side in sides:
            with side.outside_in():
                streams |= {arithmetic: self._embed(arithmetic) for arithmetic in side.arithmetics}

        with contextlib.ExitStack() as stack:
            fetches = [stack.enter_context(side.layers()) for side in sides]
            for index, layer in enumerate(skeleton.layers):
                for side, fetch in zip(sides, fetches, strict=True):
                    skeleton.put(fetch(index))
                    for arithmetic in side.arithmetics:
                        with arithmetic.running(index):
                            for batch in streams[arithmetic].values():
                                batch.hidden = batch.through(layer, index)
                    skeleton.empty(index)
                release_freed_memory()
                self._job.events.advance()

        states = {}
        for side in sides:
            with side.outside_in():
                for arithmetic in side.arithmetics:
                    states[arithmetic] = self._finish(arithmetic, streams.pop(arithmetic))
        return states

    def _embed(self, arithmetic: Arithmetic) -> dict[int, Batch]:
        mine = self._job.ranks.share(range(len(self.batches)))
        with arithmetic.running(self._skeleton.outside):
            return {number: self._calls.record(self._padded(number), self._job.stash) for number in mine}

    def _finish(self, arithmetic: Arithmetic, batches: dict[int, Batch]) -> FinalStates:
        states = {}
        with self._calls.outside_layers() as (_, run), arithmetic.running(self._skeleton.outside):
            for number in list(batches):
                states[number] = self._job.stash.put(self.head.input_in(partial(run, batches.pop(number))))
        return states

    @contextlib.contextmanager
    def without_layers(self) -> Iterator[Callable[[], Any]]:
        with self._calls.outside_layers() as (_, run):
            yield partial(run, self._calls.probe)


class _WholeModel(Runner):
    """Runs a model whose layers are not a plain chain."""

    def __init__(self, job: QuantizationJob, skeleton: Skeleton, samples: list[Tokens]) -> None:
        super().__init__(job, skeleton, samples, enlarged=_WHOLE_MODEL_BATCHES)
        self._layer_output: Any = None

    def run(self, sides: list[Side]) -> dict[Arithmetic, FinalStates]:
        job, skeleton = self._job, self._skeleton
        # Every fetch is a collective, so all ranks run equally many batches.
        mine = job.ranks.equal_share(range(len(self.batches)))
        first_step = job.events.done
        passes, done = len(mine) * sum(len(side.arithmetics) for side in sides), 0
        states: dict[Arithmetic, FinalStates] = {}
        for side in sides:
            with side.outside_in():
                for arithmetic in side.arithmetics:
                    states[arithmetic] = {}
                    for number in mine:
                        states[arithmetic][number] = job.stash.put(self._forward(side, arithmetic, number))
                        done += 1
                        job.events.advance(first_step + len(skeleton.layers) * done // passes)
        return states

    def _forward(self, side: Side, arithmetic: Arithmetic, batch: int) -> torch.Tensor:
        skeleton = self._skeleton
        tokens = torch.tensor(self._padded(batch), device=skeleton.device)

        def remember(_layer: object, _inputs: object, output: Any) -> None:
            self._layer_output = output

        with (
            side.layers() as fetch,
            layers_on_demand(skeleton, fetch, arithmetic),
            contextlib.ExitStack() as hooks,
        ):
            for layer in skeleton.layers:
                hooks.enter_context(layer.register_forward_hook(remember))
            return self.head.input_in(partial(skeleton.model, input_ids=tokens, use_cache=False))

    @contextlib.contextmanager
    def without_layers(self) -> Iterator[Callable[[], Any]]:
        """Let every layer return what a real one has returned, which is of a form that the model takes."""
        skeleton = self._skeleton
        tokens = torch.ones(1, 2, dtype=torch.long, device=skeleton.device)
        for layer in skeleton.layers:
            layer.forward = lambda *_, **__: self._layer_output
        yield partial(skeleton.model, input_ids=tokens, use_cache=False)
        for layer in skeleton.layers:
            del layer.forward
