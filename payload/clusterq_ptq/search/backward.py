"""One pass forwards and one backwards through a model, a layer at a time, for the gradients that predict a KL.

If a small change `d` is added to some activation, the output's KL divergence is half the expected square of
`g . d`, where `g` is the gradient there of the log-likelihood of labels that the model itself would draw.
So one backward pass prices every change at once.

The layers' inputs wait on disk, so memory does not grow with the depth, and a stopped walk resumes.
"""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from clusterq_ptq.data.tokens import Tokens
from clusterq_ptq.job import QuantizationJob, StoppedAfterSave
from clusterq_ptq.runtime.cpu_products import fast_products
from clusterq_ptq.search.products import ProductLog
from clusterq_ptq.sources.layer_calls import Batch, LayerCalls
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.sources.walk import fetch_layers, outside_on_host
from clusterq_ptq.spec.chunks import LONGEST_WALKED_SAMPLE, WalkSize
from clusterq_ptq.spec.errors import is_machine_fault, is_out_of_memory, one_line
from clusterq_ptq.spec.events import EventKind
from clusterq_ptq.storage.checkpoint import Checkpoint, write_tensors
from clusterq_ptq.storage.files import write_json
from clusterq_ptq.storage.workspace import Save

# The logits of so many tokens are held in 32 bits at once.
_TOKENS_AT_ONCE = 256


class NoGradients(Exception):
    """The model cannot be run backwards. The message says why."""


@dataclass(frozen=True)
class Trace:
    """One sample's way through one layer."""

    batch: Batch  # Its hidden states are the layer's input.
    output: torch.Tensor
    gradient: torch.Tensor  # At the output.


def some_of(samples: Sequence[Tokens], size: WalkSize) -> list[Tokens]:
    """Return enough samples for a walk, evenly spread over these, which may be sorted by length."""
    cut = [sample[:LONGEST_WALKED_SAMPLE] for sample in samples]
    count = size.samples(len(cut), sum(map(len, samples)), sum(map(len, cut)))
    return [cut[number * len(cut) // count] for number in range(count)]


def squared_products(gradient: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """Return the KL that a change in one sample adds, summed over its tokens. Channels are the last dimension.

    The square of the whole sum would be right on average, but is a single draw. Of its pairs of terms, this
    keeps those of one token and those of one channel. The others are mostly noise.
    """
    terms = (gradient.float() * change.float()).flatten(0, -2)
    by_token, by_channel = terms.sum(1).square().sum(), terms.sum(0).square().sum()
    return (by_token + by_channel - terms.square_().sum()) / 2


class BackwardWalk:
    """All its methods are collectives. With a save to start from, it also saves, and stops when asked to."""

    def __init__(
        self,
        job: QuantizationJob,
        skeleton: Skeleton,
        calls: LayerCalls,
        samples: Sequence[Tokens],
        resumed: Save | None = None,
    ) -> None:
        self._job, self._skeleton, self._calls = job, skeleton, calls
        self._resumed = resumed
        self._saved_at = time.monotonic()
        self._tokens = sum(map(len, samples))
        self._depth = len(skeleton.layers)
        self._batches = {}
        for number in job.ranks.share(range(len(samples))):
            self._batches[number] = calls.record([samples[number]])
        self._gradients: dict[int, torch.Tensor] = {}
        # The files of all ranks, by what they hold, such as `inputs-3`.
        self._files: dict[str, list[Path]] = {}
        # The KL a token of each change that has been measured, by the caller's name for it.
        self.costs: dict[str, float] = {}

    def layers(self) -> Iterator[int]:
        """Yield each layer's index, last first, while it has its weights. The caller must `backpropagate` it."""
        first_step = self._restore()
        order = [*range(self._depth), *reversed(range(self._depth))][first_step:]
        with contextlib.ExitStack() as head_away:
            head_away.enter_context(outside_on_host(self._skeleton))
            walk = fetch_layers(self._skeleton, self._job.ranks, order)
            for step, (index, weights) in enumerate(walk, first_step):
                if step == self._depth:
                    head_away.close()
                    self._start_gradients()
                    head_away.enter_context(outside_on_host(self._skeleton))
                self._skeleton.put(weights)
                weights.clear()  # The caller may want to empty the layer, and put another in its place.
                if step < self._depth:
                    self._forward(index)
                else:
                    yield index
                    self._forget(f"inputs-{index}")
                self._skeleton.empty(index)
                self._job.events.advance(step + 1)
                self._save_if_due(step + 1)

    def backpropagate(self, index: int, log: ProductLog | None = None) -> list[Trace]:
        """Run this rank's samples through the layer again, under the log, and move the gradients to its input."""
        self._read_hidden(f"inputs-{index}")
        traces = []
        with self._needing_gradients():
            for number, batch in self._batches.items():
                gradient = self._gradients[number]
                with (
                    torch.enable_grad(),
                    fast_products(self._skeleton.device),
                    log or contextlib.nullcontext(),
                ):
                    inputs = batch.hidden.detach().requires_grad_()
                    output = run_layer(self._skeleton, index, batch, inputs)
                (self._gradients[number],) = torch.autograd.grad(output, inputs, gradient)
                traces.append(Trace(batch, output.detach(), gradient))
        return traces

    def add_costs(self, sums: dict[str, torch.Tensor]) -> None:
        """Add this rank's results of `squared_products` to those of the others, and all of them to `costs`."""
        values = torch.stack(list(sums.values())).tolist() if sums else []
        totals: Counter[str] = Counter()
        for of_rank in self._job.ranks.gather(dict(zip(sums, values, strict=True))):
            totals.update(of_rank)
        for name, total in totals.items():
            self.costs[name] = self.costs.get(name, 0) + max(total, 0) / self._tokens

    def _forward(self, index: int) -> None:
        with fast_products(self._skeleton.device):
            for batch in self._batches.values():
                batch.hidden = batch.through(self._skeleton.layers[index], index)
        self._write_hidden(f"inputs-{index + 1}")

    def _start_gradients(self) -> None:
        with self._calls.outside_layers() as (_, run), self._needing_gradients():
            for number, batch in self._batches.items():
                with torch.enable_grad(), fast_products(self._skeleton.device):
                    hidden = batch.hidden.detach().requires_grad_()
                    logits = run(Batch(batch.tokens, hidden, batch.arguments)).logits
                direction = _random_direction(logits.detach()[0], number)
                (self._gradients[number],) = torch.autograd.grad(logits, hidden, direction[None])
        self._forget(f"inputs-{self._depth}")

    @contextlib.contextmanager
    def _needing_gradients(self) -> Iterator[None]:
        """Raise NoGradients on every rank if autograd fails on any, as for a kernel that has no backward."""
        reason = None
        try:
            yield
        except RuntimeError as error:
            # A walk that only serves the report must not cost the export, even for want of memory.
            is_bearable = self._resumed is None and is_out_of_memory(error)
            if is_machine_fault(error) and not is_bearable:
                raise
            reason = f"the backward pass fails ({one_line(error, 120)})"
        for reason_of_rank in self._job.ranks.gather(reason):
            if reason_of_rank:
                raise NoGradients(reason_of_rank)

    def _write_hidden(self, kind: str) -> None:
        self._write(kind, {number: batch.hidden for number, batch in self._batches.items()})

    def _read_hidden(self, kind: str) -> None:
        for number, hidden in self._read(kind).items():
            self._batches[number].hidden = hidden

    def _write(self, kind: str, tensors: dict[int, torch.Tensor]) -> None:
        """They are kept by the sample's number, so that any number of ranks can pick them up."""
        ranks = self._job.ranks
        own_file = None
        if tensors:
            own_file = self._job.workspace.activations / f"{kind}.rank-{ranks.rank}.safetensors"
            write_tensors(own_file, {str(number): tensor for number, tensor in tensors.items()})
        self._files[kind] = [path for path in ranks.gather(own_file) if path]

    def _read(self, kind: str) -> dict[int, torch.Tensor]:
        stored = Checkpoint(self._job.workspace.activations, self._files[kind]).read(map(str, self._batches))
        return {int(number): tensor.to(self._skeleton.device, copy=True) for number, tensor in stored.items()}

    def _forget(self, kind: str) -> None:
        """Leave files out of the next save. The workspace removes them then, or when the job ends."""
        del self._files[kind]

    def _restore(self) -> int:
        """Go back to the last save, if there is one, and return how many steps are done."""
        if not self._resumed or not self._resumed.layers_done:
            self._write_hidden("inputs-0")
            return 0
        done = self._resumed.layers_done
        for name in self._resumed.files:
            path = self._job.workspace.folder / name
            self._files.setdefault(path.name.partition(".")[0], []).append(path)
        self.costs = json.loads(self._files.pop(f"costs-{done}")[0].read_bytes())
        if done <= self._depth:
            self._read_hidden(f"inputs-{done}")
        else:
            self._gradients = self._read(f"gradients-{done}")
            self._forget(f"gradients-{done}")
        self._job.events.say(f"resuming the measurements after step {done} of {2 * self._depth}")
        return done

    def _save_if_due(self, done: int) -> None:
        job = self._job
        if self._resumed is None:
            return
        is_due = time.monotonic() - self._saved_at >= job.options.save_every
        save_votes, stop_votes = zip(*job.ranks.gather((is_due, job.signals.stop_requested)), strict=True)
        if not any(save_votes) and not any(stop_votes):
            return

        self._write(f"gradients-{done}", self._gradients)
        costs_file = job.workspace.activations / f"costs-{done}.json"
        files = [costs_file]
        for paths in self._files.values():
            files += paths
        self._forget(f"gradients-{done}")
        job.ranks.on_rank_zero(lambda: write_json(costs_file, self.costs))
        job.ranks.on_rank_zero(lambda: job.workspace.commit(done, {}, files))
        job.events.emit(EventKind.SAVED)
        self._saved_at = time.monotonic()
        if any(stop_votes):
            job.events.say(f"saved after step {done} of {2 * self._depth}; run the same command to go on")
            raise StoppedAfterSave


def run_layer(skeleton: Skeleton, index: int, batch: Batch, inputs: torch.Tensor) -> torch.Tensor:
    """Return a layer's output for a copy of these inputs, since a layer may add its result to them in place."""
    return Batch(batch.tokens, inputs.clone(), batch.arguments).through(skeleton.layers[index], index)


def _random_direction(logits: torch.Tensor, seed: int) -> torch.Tensor:
    """Return a gradient for [tokens, vocabulary] logits that varies as that of a drawn label does.

    Both have the covariance diag(p) - pp'. A label is mostly the likely token and rarely a surprise, so it
    takes many more tokens to average out than random signs on the square roots of p do.
    """
    tokens, vocabulary = logits.shape
    generator = torch.Generator().manual_seed(seed)
    signs = (2.0 * torch.randint(2, (2 * tokens + vocabulary,), generator=generator) - 1).to(logits.device)
    # Each token takes a window of the signs, and one sign of its own to set it apart from the other tokens.
    own_signs, windows = signs[:tokens, None], signs[tokens:].unfold(0, vocabulary, 1)

    direction = torch.empty_like(logits)
    for start in range(0, tokens, _TOKENS_AT_ONCE):
        rows = slice(start, min(start + _TOKENS_AT_ONCE, tokens))
        probabilities = logits[rows].float().softmax(-1)
        noise = probabilities.sqrt().mul_(windows[rows])
        direction[rows] = noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True))).mul_(own_signs[rows])
    return direction
