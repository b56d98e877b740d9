"""Calibrates and exports one layer at a time.

A layer is gathered from its shards, or streamed from disk, once, and each rank runs its batches through it.
The rest of the work on that layer (measuring weights, searching scales, packing, writing) needs no other
rank. So the ranks take turns to keep a layer, and when each has one, they all export theirs at once.
"""

import contextlib
import gc
import pkgutil
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from clusterq_ptq.algorithms.base import Algorithm
from clusterq_ptq.algorithms.inputs import Feed, Forward, Inputs, LastFeed
from clusterq_ptq.exporters.base import Exporter
from clusterq_ptq.job import Calibration, QuantizationJob, StoppedAfterSave
from clusterq_ptq.modelopt_private.experts import give_each_expert_a_quantizer
from clusterq_ptq.pipelines.idle_experts import IdleExperts, idle_on_all_ranks, not_watching, watching_experts
from clusterq_ptq.pipelines.saving import Progress, Saver
from clusterq_ptq.quantizers.insertion import named_quantizers
from clusterq_ptq.quantizers.zero_scales import replace_zero_maxima
from clusterq_ptq.runtime.memory import release_freed_memory
from clusterq_ptq.runtime.stash import PLACES
from clusterq_ptq.sources.layer_calls import Batch, LayerCalls
from clusterq_ptq.sources.reading import source_reader
from clusterq_ptq.sources.sharding import ShardedLayers
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.sources.streaming import StreamedLayers, UnsharedLayers, reading_rank
from clusterq_ptq.sources.walk import LayerSource, move, outside_on_host
from clusterq_ptq.spec.events import EventKind
from clusterq_ptq.spec.methods import METHODS
from clusterq_ptq.storage.checkpoint import numbered_files, write_index, write_tensors


@dataclass
class _Layer:
    """A decoder layer on its way through the pipeline, as one rank has it."""

    index: int
    algorithm: Algorithm
    is_finished: bool = False


class SequentialPipeline:
    def __init__(
        self, job: QuantizationJob, exporter: Exporter, skeleton: Skeleton, calls: LayerCalls
    ) -> None:
        self._job = job
        self._exporter = exporter
        self._skeleton = skeleton
        self._calls = calls

        self._method = METHODS[job.recipe.method]
        self._algorithm_class: type[Algorithm] = pkgutil.resolve_name(self._method.algorithm)
        self._algorithm_class.declare(skeleton.model, job.recipe)
        self._packer = exporter.new_packer(skeleton.model)
        self._needs_samples = self._algorithm_class.needs_samples(skeleton.model, job.recipe)

        self._layer_count = len(skeleton.layers)
        self._first_layer = min(job.resumed.layers_done, self._layer_count)
        # There is one file for each layer, and a last one for what lies outside the layers.
        self._files = numbered_files(job.workspace.checkpoint, self._layer_count + 1)
        self._saver = Saver(job, self._files, calls.probe)
        self._progress = Progress(dict(job.resumed.idle_experts))
        self._is_sharded = False

    def run(self) -> Calibration:
        job, events = self._job, self._job.events
        has_parts_left = job.resumed.layers_done < len(self._files)
        batch_numbers: list[int] = []
        if self._needs_samples and has_parts_left:
            batch_numbers = job.ranks.share(range(len(job.samples.batches)))
        layers_left = range(self._first_layer, self._layer_count)
        self._is_sharded = self._needs_samples and all(job.ranks.gather(job.placement.can_shard))
        steps_to_load = len(batch_numbers) + (len(layers_left) if self._is_sharded else 0)

        with contextlib.ExitStack() as during_layers:
            with events.phase("load", steps_to_load):
                self._embed_samples(batch_numbers)
                self._saver.restore(self._progress)
                during_layers.enter_context(outside_on_host(self._skeleton))
                layers = during_layers.enter_context(contextlib.closing(self._open_layers(layers_left)))
                self._note_placement()
            with events.phase("calibrate", self._layer_count, done=self._first_layer):
                if self._first_layer:
                    events.say(f"resuming after layer {self._first_layer} of {self._layer_count}")
                self._quantize_layers(layers)
                self._note_placement()
        with events.phase("export"):
            if has_parts_left:
                self._quantize_outside_layers()
                self._saver.save(len(self._files), self._progress)
            job.ranks.on_rank_zero(self._write_index_and_config)
        return Calibration(
            self._progress.idle_experts if self._needs_samples else None,
            resumed_layers=self._first_layer,
            layer_placement=events.layer_placement,
            activation_placement=events.activation_placement,
            fallback_experts=self._progress.fallback_experts,
        )

    def _embed_samples(self, batch_numbers: list[int]) -> None:
        job, progress = self._job, self._progress
        for number in batch_numbers:
            progress.batches[number] = self._calls.record(job.samples.batches[number], job.stash)
            if self._algorithm_class.needs_original_stream(job.recipe):
                progress.original_batches[number] = progress.batches[number].fork()
            job.events.advance()
        gc.collect()  # The passes that were cut short hold their embeddings in cycles.

    def _open_layers(self, order: range) -> LayerSource:
        skeleton, ranks = self._skeleton, self._job.ranks
        reader = source_reader(skeleton)
        if self._is_sharded:
            return ShardedLayers(skeleton, reader, ranks, order, self._job.events.advance)
        if self._needs_samples:
            return StreamedLayers(skeleton, reader, ranks, order)
        return UnsharedLayers(reader, ranks, order)

    def _note_placement(self) -> None:
        """Tell the log and the events where the layers are, and the activations of the rank with least room.

        This is a collective.
        """
        events = self._job.events
        layers = "sharded" if self._is_sharded else "streamed"
        activations = max(self._job.ranks.gather(self._job.stash.farthest_place), key=PLACES.index)
        if (layers, activations) != (events.layer_placement, events.activation_placement):
            events.layer_placement, events.activation_placement = layers, activations
            how = "sharded with FSDP2" if self._is_sharded else "streamed from disk"
            events.say(f"the layers are {how}, and the activations are kept on the {activations}")

    def _quantize_layers(self, layers: LayerSource) -> None:
        job, ranks = self._job, self._job.ranks
        kept: _Layer | None = None
        for index in range(self._first_layer, self._layer_count):
            algorithm = self._new_algorithm(self._skeleton.layers[index], self._skeleton.prefixes[index])
            layer = _Layer(index, algorithm)
            idle_experts = self._calibrate(layer, layers) if self._needs_samples else {}

            done = index + 1
            must_save, must_stop = self._confer(done, idle_experts, algorithm.fallback_experts)

            if reading_rank(index, ranks) == ranks.rank:
                kept = layer
            else:
                self._drop(layer, layers)

            is_end_of_round = done % ranks.world_size == 0 or done == self._layer_count
            if kept and (must_save or is_end_of_round):
                self._export(kept, layers)
                kept = None
            elif kept is layer and self._needs_samples and not self._is_sharded:
                # It waits on the host, so that the device holds one layer at a time.
                move(list(algorithm.module.parameters()), torch.device("cpu"))
            del layer, algorithm  # Their statistics must not stay in memory beside the next layer.
            release_freed_memory()

            job.events.advance(done)
            if must_save:
                self._saver.save(done, self._progress)
                job.events.emit(EventKind.SAVED)
            if must_stop:
                job.events.say(
                    f"saved after layer {done} of {self._layer_count}; run the same command to go on"
                )
                raise StoppedAfterSave

    def _new_algorithm(self, module: nn.Module, prefix: str) -> Algorithm:
        give_each_expert_a_quantizer(module)
        return self._algorithm_class(module, prefix, self._job.recipe, self._job.ranks)

    def _confer(self, done: int, idle: IdleExperts, fallbacks: dict[str, list[int]]) -> tuple[bool, bool]:
        """Merge what the ranks saw of a layer's experts, and agree whether to save and whether to stop.

        Their clocks and signals differ. This is a collective.
        """
        job, progress = self._job, self._progress
        messages = job.ranks.gather((idle, fallbacks, self._saver.is_due(), job.signals.stop_requested))
        idle_by_rank, fallbacks_by_rank, save_votes, stop_votes = zip(*messages, strict=True)
        progress.idle_experts |= idle_on_all_ranks(idle_by_rank)
        for of_rank in fallbacks_by_rank:
            for name, experts in of_rank.items():
                progress.fallback_experts[name] = sorted({*progress.fallback_experts.get(name, ()), *experts})
        must_stop = any(stop_votes)
        return must_stop or any(save_votes) or done in job.workspace.restart_layers, must_stop

    def _calibrate(self, layer: _Layer, layers: LayerSource) -> IdleExperts:
        """Run the algorithm, and leave the next layer's inputs in the batches. This is a collective."""
        self._skeleton.put(layers.fetch(layer.index))
        if self._calls.probe.shared_state:  # Later layers need what this one leaves there.
            _stop_measuring(layer.algorithm.module)
            self._calls.probe.through(layer.algorithm.module, layer.index)

        def forward(module: nn.Module, batch: Batch) -> torch.Tensor:
            return batch.through(module, layer.index)

        inputs = self._inputs(layer.algorithm.module, forward, Feed)
        idle_experts = _run_algorithm(layer.algorithm, inputs)
        if self._method.feeds_quantized_outputs:
            _finish(layer.algorithm)
            layer.is_finished = True
            for feed in inputs.feeds:
                if not feed.is_handed_on:
                    feed.pass_through()
        for feed in inputs.feeds:
            feed.close()
            if feed.original:
                feed.original.close()
        return idle_experts

    def _inputs(self, part: nn.Module, forward: Forward, feed_class: type[Feed]) -> Inputs:
        feeds = []
        for number, batch in self._progress.batches.items():
            original = None
            if original_batch := self._progress.original_batches.get(number):
                original = feed_class(original_batch, part, forward)
            feeds.append(feed_class(batch, part, forward, original))
        probe = LastFeed(self._calls.probe.fork(), part, not_watching()(forward))
        return Inputs(feeds, probe, self._job.stash)

    def _export(self, layer: _Layer, layers: LayerSource) -> None:
        module, prefix = layer.algorithm.module, layer.algorithm.prefix
        if self._needs_samples:
            move(list(module.parameters()), self._job.ranks.device)
        else:
            self._skeleton.put(layers.fetch(layer.index))
        if not layer.is_finished:
            _finish(layer.algorithm)
        probe = partial(self._calls.probe.through, module, layer.index)
        write_tensors(self._files[layer.index], self._packer.pack(module, prefix, probe))
        self._drop(layer, layers)

    def _drop(self, layer: _Layer, layers: LayerSource) -> None:
        self._skeleton.retire(layer.index)
        layers.release(layer.index)

    def _quantize_outside_layers(self) -> None:
        """Export the embeddings and the head, which some recipes quantize, and tensors that are never loaded."""
        job = self._job
        with self._calls.outside_layers() as (model, run_model):
            algorithm = self._new_algorithm(model, "")
            if self._needs_samples and algorithm.needs_samples(model, job.recipe):
                _run_algorithm(
                    algorithm, self._inputs(model, lambda _, batch: run_model(batch).logits, LastFeed)
                )
            self._progress.batches.clear()
            self._progress.original_batches.clear()
            # The rank after the one with the last layer is the likeliest to be idle.
            if job.ranks.rank == reading_rank(self._skeleton.outside, job.ranks):
                _finish(algorithm)
                tensors = self._packer.pack(model, "", partial(run_model, self._calls.probe))
                write_tensors(self._files[-1], tensors | job.source.read(self._skeleton.names.unplaced))

    def _write_index_and_config(self) -> None:
        write_index(self._job.workspace.checkpoint, self._files)
        self._exporter.write_config(self._packer.declared)


def _run_algorithm(algorithm: Algorithm, inputs: Inputs) -> IdleExperts:
    """Run the algorithm, and return the experts that got none of this rank's tokens."""
    _stop_measuring(algorithm.module)  # What is measured is for the algorithm to say.
    with watching_experts(algorithm.module, algorithm.prefix) as idle_experts:
        algorithm.calibrate(inputs)
    return idle_experts


def _stop_measuring(module: nn.Module) -> None:
    for quantizer in named_quantizers(module).values():
        quantizer.disable_calib()


def _finish(algorithm: Algorithm) -> None:
    algorithm.finish()
    replace_zero_maxima(algorithm.module)
