"""Perplexity on held-out text: of the source, and of the exported files as a server would run them."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from clusterq_ptq.job import Job
from clusterq_ptq.proof.decode import Export
from clusterq_ptq.proof.matching import match_tensors
from clusterq_ptq.weights.checkpoint import Tensors
from clusterq_ptq.weights.sharding import layers_for_all_ranks
from clusterq_ptq.weights.skeleton import Reader, Skeleton

_Rounding = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Perplexity:
    before: float
    after: float | None  # None: the format cannot be decoded
    weights_only: bool  # no activation was rounded for `after`
    tokens: int


def measure_perplexity(job: Job) -> Perplexity:
    """A collective."""
    export = Export(job.workspace.checkpoint, job.ranks.device)
    parts = match_tensors(job.source, export.files.entries)
    packed = {key: names for key, names in parts.items() if names and export.is_packed(names[0])}
    decodable = all(export.format_of(name) for names in packed.values() for name in names)
    size, samples = job.options.batch_size, job.samples.held_out
    batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    tokens = sum(len(sample) - 1 for sample in samples)

    with job.events.phase("evaluate", len(job.ranks.equal_share(batches)) * (2 if decodable else 1)):
        before = _perplexity(job, job.new_skeleton(), job.source.read, {}, batches)
        if not decodable:
            return Perplexity(before, None, False, tokens)
        skeleton = job.new_skeleton()
        # Stacked experts have one input scale between them, so any of them can speak for the stack.
        speakers = {target: packed[key][0] for key, target in skeleton.names.targets.items() if key in packed}
        roundings = {
            target: _input_rounding(export, key, job.ranks.device) for target, key in speakers.items()
        }
        reader = partial(_read_decoded, job, export, parts)
        after = _perplexity(job, skeleton, reader, roundings, batches)
    rounds_inputs = any(map(export.input_rounding, speakers.values()))
    return Perplexity(before, after, not rounds_inputs, tokens)


def _read_decoded(job: Job, export: Export, parts: dict[str, list[str]], keys: Iterable[str]) -> Tensors:
    """The export's weights, under the names and in the shapes of the source."""
    keys = list(keys)
    stored = export.stored(name for key in keys for name in parts[key])
    # A tied head is stored once, as the embedding, which no recipe packs while it is tied.
    tensors = job.source.read(key for key in keys if not parts[key])
    for key in keys:
        if pieces := [export.decode(name, stored[name]) for name in parts[key]]:
            whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            narrow = export.is_packed(parts[key][0]) and job.source.entries[key].dtype == "BF16"
            tensors[key] = (whole.bfloat16() if narrow else whole).view(job.source.entries[key].shape)
    return tensors


def _input_rounding(export: Export, key: str, device: torch.device) -> _Rounding:
    rounding = export.input_rounding(key)
    wanted = {leaf: name for leaf, name in export.scale_keys(key).items() if not leaf.startswith("weight")}
    on_disk = export.files.read(wanted.values())
    scales = {leaf: on_disk[name].to(device, copy=True) for leaf, name in wanted.items()}

    def round_input(values: torch.Tensor) -> torch.Tensor:
        if "pre_quant_scale" in scales:
            values = values * scales["pre_quant_scale"].to(values.dtype)
        return rounding(values, scales) if rounding else values

    return round_input


class _RoundedInputs(TorchFunctionMode):
    """Rounds the input of every product with a quantized weight, be it a Linear's or a slice of stacked experts."""

    def __init__(self, model: nn.Module, roundings: dict[str, _Rounding]) -> None:
        super().__init__()
        self._model, self._roundings = model, roundings
        self._by_storage: dict[int, _Rounding] = {}

    def watch(self, names: Iterable[str]) -> None:
        for name in self._roundings.keys() & names:
            self._by_storage[self._address(name)] = self._roundings[name]

    def forget(self, names: Iterable[str]) -> None:
        for name in self._roundings.keys() & names:
            del self._by_storage[self._address(name)]

    def _address(self, name: str) -> int:
        return self._model.get_parameter(name).untyped_storage().data_ptr()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and (
            rounding := self._by_storage.get(args[1].untyped_storage().data_ptr())
        ):
            args = (rounding(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


class _WideProducts(TorchFunctionMode):
    """Many CPUs multiply 16-bit matrices several times slower than 32-bit ones.

    The sums come in another order, so calibration, which has to match ModelOpt bit for bit, does without.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not kwargs:
            wide: list[Any] = [part if part is None else part.float() for part in args]
            return func(*wide).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def _perplexity(
    job: Job,
    skeleton: Skeleton,
    reader: Reader,
    roundings: dict[str, _Rounding],
    batches: list[list[list[int]]],
) -> float:
    model, ranks = skeleton.model, job.ranks
    model.set_experts_implementation("eager")  # one plain product an expert, which the rounding can see
    skeleton.put_outside(reader)
    layers = layers_for_all_ranks(skeleton, reader, ranks, 0, lambda: None)
    rounded = _RoundedInputs(model, roundings)
    rounded.watch(skeleton.templates(skeleton.outside))

    def bring_in(index: int, *_: object) -> None:
        skeleton.put(layers.fetch(index, last_use=False))
        rounded.watch(skeleton.templates(index))

    def put_away(index: int, *_: object) -> None:
        rounded.forget(skeleton.templates(index))
        skeleton.empty(index)
        layers.release(index)

    losses = {}
    with contextlib.ExitStack() as stack:
        for index, layer in enumerate(skeleton.layers):
            stack.enter_context(layer.register_forward_pre_hook(partial(bring_in, index)))
            stack.enter_context(layer.register_forward_hook(partial(put_away, index)))
        if ranks.device.type == "cpu":
            stack.enter_context(_WideProducts())
        for number in ranks.equal_share(range(len(batches))):
            with rounded if roundings else contextlib.nullcontext():
                losses[number] = _summed_loss(model, batches[number], ranks.device)
            job.events.advance()
    layers.close()

    # By batch number, so that a repeated batch counts once.
    total = math.fsum({n: loss for part in ranks.gather(losses) for n, loss in part.items()}.values())
    mean = total / sum(len(sample) - 1 for batch in batches for sample in batch)
    return math.exp(mean) if mean < 700 else math.inf


def _summed_loss(model: Any, samples: list[list[int]], device: torch.device) -> float:
    # Padding on the right is harmless here: no token looks ahead, and no scale is being measured.
    rows = [torch.tensor(sample, device=device) for sample in samples]
    logits = model(input_ids=nn.utils.rnn.pad_sequence(rows, batch_first=True), use_cache=False).logits
    return sum(
        nn.functional.cross_entropy(scores[: len(row) - 1].float(), row[1:], reduction="sum").item()
        for row, scores in zip(rows, logits, strict=True)
    )
