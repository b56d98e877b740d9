"""Writes a job's export as compressed-tensors."""

from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from clusterq_ptq.exporters.base import HuggingFaceExporter, Packer
from clusterq_ptq.exporters.compressed.config import quantization_config
from clusterq_ptq.exporters.compressed.layers import Declared, check_model, check_shapes, find_layers
from clusterq_ptq.exporters.compressed.packer import CompressedPacker
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.engines import architecture_of
from clusterq_ptq.storage.checkpoint import numbered_files, write_index, write_tensors
from clusterq_ptq.validation.compressed import open_compressed_export
from clusterq_ptq.validation.export import Export


class CompressedTensorsExporter(HuggingFaceExporter):
    def check_quantizers(self, model: nn.Module) -> None:
        check_model(model, self.job.recipe)
        self.check_loading(model, {layer.name: layer.scheme.family for layer in find_layers(model)})
        check_shapes(model, self.job.target)

    def new_packer(self, model: nn.Module) -> Packer:
        return CompressedPacker(model, model, self.job.source.entries, self._architecture())

    def write_config(self, declared: Declared) -> None:
        self.write_model_config(quantization_config(declared, self._architecture()))

    def write_whole_model(self, model: nn.Module, skeleton: Skeleton) -> None:
        """Gather a part at a time, if the model is sharded. The ranks take turns to pack and write one."""
        job, ranks = self.job, self.job.ranks
        packer = CompressedPacker(model, skeleton.model, job.source.entries, self._architecture())
        files = numbered_files(self.folder, skeleton.outside + 1)
        parts: list[dict[str, Any]] = [{} for _ in files]
        for name, tensor in model.state_dict().items():
            parts[skeleton.part_of(name)][name] = tensor

        for part, state in enumerate(parts):
            whole = {}
            for name, tensor in state.items():
                whole[name] = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if part % ranks.world_size != ranks.rank:
                continue
            prefix = "" if part == skeleton.outside else skeleton.prefixes[part]
            tensors = packer.pack_state(model.get_submodule(prefix.rstrip(".")), prefix, whole)
            if part == skeleton.outside:
                tensors |= job.source.read(skeleton.names.unplaced)
            write_tensors(files[part], tensors)
        ranks.barrier()
        ranks.on_rank_zero(lambda: write_index(self.folder, files))
        ranks.on_rank_zero(lambda: self.write_config(packer.declared))

    def declared_quantization(self) -> dict[str, Any]:
        return self.open_export().config

    def open_export(self) -> Export:
        return open_compressed_export(self.folder, self.job.ranks.device)

    def _architecture(self) -> str:
        return architecture_of(self.source_config())
