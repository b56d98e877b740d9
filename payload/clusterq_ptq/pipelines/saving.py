"""Saves at layer boundaries. Finished layers are already in their final files, so only activations are added."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.pipelines.idle_experts import IdleExperts
from clusterq_ptq.sources.layer_calls import Batch
from clusterq_ptq.storage.checkpoint import Checkpoint, Tensors, write_tensors
from clusterq_ptq.storage.files import flush_to_disk, write_json

# A file is put together in host memory, which may not hold all the activations.
_FILE_BYTES = 2**28
_SHARED_STATE = ".shared"  # Such a file is named LAYERS_DONE.BATCH.shared.


@dataclass
class Progress:
    """All that one rank carries from one layer to the next."""

    idle_experts: IdleExperts
    fallback_experts: dict[str, list[int]] = field(default_factory=dict)
    # These are this rank's batches, by their numbers among all.
    batches: dict[int, Batch] = field(default_factory=dict)
    # These are the same batches in the original model, for an algorithm that wants both streams.
    original_batches: dict[int, Batch] = field(default_factory=dict)

    def batches_by_name(self) -> dict[str, Batch]:
        """Name them by the batch's number, not the rank's, so that any number of ranks can pick them up."""
        named = {str(number): batch for number, batch in self.batches.items()}
        return named | {f"original-{number}": batch for number, batch in self.original_batches.items()}


class Saver:
    def __init__(self, job: QuantizationJob, weight_files: list[Path], probe: Batch) -> None:
        self._job = job
        self._weight_files = weight_files
        self._probe = probe
        self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._job.options.save_every

    def save(self, layers_done: int, progress: Progress) -> None:
        """Write the next layer's inputs, and make this the last save. This is a collective."""
        ranks, workspace = self._job.ranks, self._job.workspace
        files = self._weight_files[:layers_done]
        own_files = self._write_activations(layers_done, progress)
        own_files += self._write_shared_state(layers_done, progress)
        for files_of_rank in ranks.gather(own_files):
            files += files_of_rank

        def commit() -> None:
            if progress.fallback_experts:
                files.append(workspace.activations / f"fallbacks-{layers_done}.json")
                write_json(files[-1], progress.fallback_experts)
            workspace.commit(layers_done, progress.idle_experts, files)

        ranks.on_rank_zero(commit)
        self._saved_at = time.monotonic()

    def restore(self, progress: Progress) -> None:
        """Bring back the hidden states, the shared state and the fallbacks of the last save, if there is one."""
        workspace = self._job.workspace
        saved_files = [workspace.folder / name for name in self._job.resumed.files]
        activation_files = []
        for path in saved_files:
            if path.match("fallbacks-*.json"):
                progress.fallback_experts = json.loads(path.read_bytes())
            elif path.suffix == _SHARED_STATE:
                self._read_shared_state(path, progress)
            elif path.parent == workspace.activations:
                activation_files.append(path)
        if activation_files:
            saved = Checkpoint(workspace.activations, activation_files)
            for name, batch in progress.batches_by_name().items():
                batch.hidden = saved.read([name])[name].clone()

    def _write_activations(self, layers_done: int, progress: Progress) -> list[Path]:
        stem = f"layer-{layers_done}-rank-{self._job.ranks.rank}"
        files: list[Path] = []
        waiting: Tensors = {}
        waiting_bytes = 0
        batches = progress.batches_by_name()
        for count, (name, batch) in enumerate(batches.items(), 1):
            waiting[name] = batch.stashed.where_it_is()
            waiting_bytes += waiting[name].nbytes
            if waiting_bytes >= _FILE_BYTES or count == len(batches):
                files.append(self._job.workspace.activations / f"{stem}-{len(files)}.safetensors")
                write_tensors(files[-1], waiting)
                waiting, waiting_bytes = {}, 0
        return files

    def _write_shared_state(self, layers_done: int, progress: Progress) -> list[Path]:
        if not self._probe.shared_state or layers_done == len(self._weight_files):
            return []
        batches = progress.batches_by_name()
        if self._job.ranks.rank == 0:
            batches["probe"] = self._probe
        files = []
        for name, batch in batches.items():
            files.append(self._job.workspace.activations / f"{layers_done}.{name}{_SHARED_STATE}")
            torch.save([dict(state) for state in batch.shared_state], files[-1])
            flush_to_disk(files[-1])
        return files

    def _read_shared_state(self, path: Path, progress: Progress) -> None:
        batches = progress.batches_by_name() | {"probe": self._probe}
        if batch := batches.get(path.stem.partition(".")[2]):  # Otherwise it is another rank's.
            saved = torch.load(path, map_location=self._job.ranks.device, weights_only=True)
            for state, content in zip(batch.shared_state, saved, strict=True):
                state.update(content)
