"""The exported files as a model that can run: its decoded weights, and the rounding of their inputs."""

from functools import partial

import torch

from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.storage.checkpoint import Tensors
from clusterq_ptq.validation.arithmetic import Rounding
from clusterq_ptq.validation.decode import LOW_RANK_LEAVES
from clusterq_ptq.validation.export import Export
from clusterq_ptq.validation.matching import Matching


class ExportedModel:
    def __init__(self, skeleton: Skeleton, export: Export) -> None:
        self._skeleton, self._export = skeleton, export
        self._matching = Matching(skeleton, export.files.entries)
        self._parts = self._matching.parts
        self._packed: set[str] = set()  # The source's keys for the weights that the export has quantized.
        self.is_decodable = True
        for key, names in self._parts.items():
            # What the model does not load may look packed, as Pythia's masks of bytes do.
            if names and key in skeleton.names.targets and export.is_packed(names[0]):
                self._packed.add(key)
                self.is_decodable &= all(export.decoder_of(name) for name in names)
        # For each quantized weight of the model, this is the exported weight whose input scale it takes.
        # Stacked experts have one input scale between them, so any of them will do.
        self._scale_source: dict[str, str] = {}
        for key, target in skeleton.names.targets.items():
            if key in self._packed:
                self._scale_source[target] = self._parts[key][0]
        self.rounds_inputs = any(map(export.input_rounding, self._scale_source.values()))

    def roundings(self, *, inputs: bool = True) -> dict[str, Rounding]:
        """Return what is done to each weight's input, by the model's name for the weight.

        With `inputs` off they are not rounded, but still scaled where the weight was smoothed.
        """
        device = self._skeleton.device
        return {
            target: _input_rounding(self._export, key, device, inputs)
            for target, key in self._scale_source.items()
        }

    def keys(self, part: int) -> list[str]:
        """Return the export's names for a part's weights and their scales."""
        keys = []
        for key in self._skeleton.keys(part):
            for name in self._parts[key]:
                keys += [name, *self._export.scale_keys(name).values()]
        return keys

    def read(self, part: int) -> Tensors:
        """Return a part's decoded weights, as the model holds them."""
        skeleton, names = self._skeleton, self._skeleton.names
        stored = self._matching.stored(self._export, skeleton.keys(part))
        weights = {}
        for target, template in skeleton.templates(part).items():
            decode = partial(self._decode, stored, template.dtype)
            key = names.sources[target][0]
            if names.is_whole(key) and self._parts[key]:  # the export holds it as the model does
                weights[target] = decode(key, template.shape).to(template.dtype)
            else:
                weights[target] = skeleton.assemble(target, template, decode)
        return weights

    def _decode(
        self, stored: dict[str, Tensors], dtype: torch.dtype, key: str, shape: tuple[int, ...] | None = None
    ) -> torch.Tensor:
        source, parts = self._skeleton.source, self._parts[key]
        if not parts:  # a tied head is stored once, as the embedding, which no recipe packs while it is tied
            return source.read([key])[key].to(self._skeleton.device)
        shape = shape or source.entries[key].shape
        if key in self._packed and source.entries[key].dtype == "BF16":
            dtype = torch.bfloat16
        if len(parts) == 1 and key not in self._packed:
            return self._export.decode(parts[0], stored[parts[0]]).to(dtype).view(shape)
        if len(parts) == 1:
            weight = torch.empty(shape, dtype=dtype, device=self._skeleton.device)
            for place, values in self._export.decode_in_pieces(parts[0], stored[parts[0]]):
                weight[place] = values.reshape_as(weight[place])
            return weight
        # Decoding gives 32 bits, so only one expert at a time is held that way.
        is_turned = self._matching.is_turned(key)
        if is_turned:
            shape = (shape[0], shape[2], shape[1])
        stack = torch.empty(shape, dtype=dtype, device=self._skeleton.device)
        for name, rows in zip(parts, stack.flatten(0, 1).chunk(len(parts)), strict=True):
            rows.copy_(self._export.decode(name, stored[name]))
        return stack.mT.contiguous() if is_turned else stack


def _input_rounding(export: Export, key: str, device: torch.device, rounds: bool) -> Rounding:
    rounding = export.input_rounding(key) if rounds else None
    wanted = {
        leaf: name for leaf, name in export.scale_keys(key).items() if not leaf.startswith("weight_scale")
    }
    on_disk = export.files.read(wanted.values())
    scales = {leaf: on_disk[name].to(device, copy=True) for leaf, name in wanted.items()}

    def round_input(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if "pre_quant_scale" in scales:
            values = values * scales["pre_quant_scale"].to(values.dtype)
        rounded = rounding(values, scales) if rounding else values
        if not scales.keys() >= set(LOW_RANK_LEAVES):
            return rounded, None
        # The decoded weight includes its low-rank part, whose input a server does not round.
        left, right = (scales[leaf].to(values.dtype) for leaf in LOW_RANK_LEAVES)
        return rounded, (values - rounded) @ right.T @ left.T

    return round_input
