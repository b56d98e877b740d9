"""Which exported tensors stand for which tensor of the source."""

from collections.abc import Container, Sequence

import torch

from clusterq_ptq.linears import transposed_stacks
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.storage.checkpoint import Tensors
from clusterq_ptq.validation.export import Export


class Matching:
    def __init__(self, skeleton: Skeleton, exported: Container[str]) -> None:
        self._names = names = skeleton.names
        rename = names.export_renaming()
        self._transposed_stacks = transposed_stacks(skeleton.model)
        # For each source tensor: one, or several for stacked experts, or none if it is gone.
        self.parts: dict[str, list[str]] = {}
        for key, entry in skeleton.source.entries.items():
            if key in exported:
                self.parts[key] = [key]
                continue
            # The export may split a stack into its experts, use the model's name for a tensor, or do both.
            candidates = [_experts_apart(key, entry.shape), _experts_apart(key, entry.shape, halved=False)]
            if names.is_whole(key):
                target = names.targets[key]
                candidates.append([rename(target)])
                candidates.append([rename(name) for name in _experts_apart(target, entry.shape)])
            self.parts[key] = _first_exported(candidates, exported)

    def stored(self, export: Export, keys: Sequence[str]) -> dict[str, Tensors]:
        """Read the exported parts of these source tensors with their scales, each weight as [out, in]."""
        stored = export.stored(part for key in keys for part in self.parts[key])
        for key in keys:
            if self._names.targets.get(key) in self._names.transposed:
                for part in self.parts[key]:
                    if export.keeps_conv1d_transposed(part):
                        stored[part]["weight"] = stored[part]["weight"].T.contiguous()
        return stored

    def is_turned(self, key: str) -> bool:
        """Say whether the export has as [out, in] the experts that the model holds as [experts, in, out]."""
        return len(self.parts[key]) > 1 and self._names.targets.get(key) in self._transposed_stacks

    def expected(self, key: str, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return a source tensor, turned and cut as the export holds it."""
        if self._names.is_whole(key):
            tensor = self._names.convert(self._names.targets[key], {key: tensor})
        parts = self.parts[key]
        if self.is_turned(key):
            tensor = tensor.mT
        if len(parts) > 1:
            return list(tensor.flatten(0, 1).chunk(len(parts)))
        return [tensor]


def _first_exported(candidates: list[list[str]], exported: Container[str]) -> list[str]:
    for parts in candidates:
        if parts and all(part in exported for part in parts):
            return parts
    return []


def _experts_apart(name: str, shape: tuple[int, ...], *, halved: bool = True) -> list[str]:
    """Return the names of a stack's weights once each expert stands alone. Any other tensor has none."""
    if len(shape) != 3:
        return []
    group, _, leaf = name.rpartition(".")
    projections = ["gate_proj", "up_proj"] if halved and leaf == "gate_up_proj" else [leaf]
    names = []
    for expert in range(shape[0]):
        for projection in projections:
            names.append(f"{group}.{expert}.{projection}.weight")
    return names
