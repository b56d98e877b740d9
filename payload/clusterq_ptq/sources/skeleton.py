"""A model without its weights, which are put in and taken out one layer at a time."""

import math
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn

from clusterq_ptq.modelopt_private.calibrating import reset_calibrators
from clusterq_ptq.modelopt_private.experts import give_each_expert_a_quantizer
from clusterq_ptq.modelopt_private.loading import build_empty_model, decoder_layers, tied_weights
from clusterq_ptq.modelopt_private.source_names import SourceNames
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.storage.checkpoint import Checkpoint, Tensors

Reader = Callable[[int], Tensors]  # It gives the weights of a part, as the model holds them.

_COPIES_A_STACK = 64  # The most transfers in which a stack of experts reaches the device.


class Skeleton:
    """Its parts are the decoder layers, by index, and then `outside`: embeddings, final norm and head."""

    def __init__(self, source: Checkpoint, device: torch.device, trust_remote_code: bool) -> None:
        self.device, self.source = device, source
        self.model = build_empty_model(source.folder, trust_remote_code)
        self.layers = decoder_layers(self.model) or _list_as_long_as_the_depth(self.model)
        self.outside = len(self.layers)
        names = {module: name for name, module in self.model.named_modules()}
        self.prefixes = [f"{names[layer]}." for layer in self.layers]
        self.names = SourceNames(self.model, source.folder, source.entries, source.label)
        _refuse_quantized_tensors(source, self.names.targets, self.model)

        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        state = self.model.state_dict()
        self._templates: list[Tensors] = [{} for _ in range(self.outside + 1)]
        for target in self.names.sources:
            template = torch.empty_like(state[target], device="meta")
            self._templates[self.part_of(target)][target] = template

    def part_of(self, name: str) -> int:
        for index, prefix in enumerate(self.prefixes):
            if name.startswith(prefix):
                return index
        return self.outside

    def templates(self, part: int) -> Tensors:
        """Return the names, shapes and types of a part's weights."""
        return self._templates[part]

    def keys(self, part: int) -> list[str]:
        """Return the checkpoint's names for a part's weights."""
        keys = []
        for name in self._templates[part]:
            keys += self.names.sources[name]
        return keys

    def part_bytes(self, part: int) -> int:
        return sum(template.nbytes for template in self._templates[part].values())

    @property
    def largest_layer_bytes(self) -> int:
        return max(map(self.part_bytes, range(self.outside)))

    def linear_keys(self) -> set[str]:
        """Return the checkpoint's names for the weights of Linear modules."""
        weights = {
            f"{name}.weight" for name, module in self.model.named_modules() if isinstance(module, nn.Linear)
        }
        return {key for key, target in self.names.targets.items() if target in weights}

    def assemble(self, name: str, template: torch.Tensor, get: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """Build one of the model's weights from the tensors that `get` gives for the checkpoint's names."""

        def converted(keys: Iterable[str], experts: int = 0) -> torch.Tensor:
            tensor = self.names.convert(name, {key: get(key) for key in keys})
            shape = (experts, *tensor.shape[1:]) if experts else tensor.shape
            if shape != template.shape:
                raise JobRefused(
                    f"{name} has shape {list(shape)}, but config.json calls for {list(template.shape)}. "
                    "Use the config.json that belongs to these weights."
                )
            return tensor

        if not (by_expert := self.names.keys_by_expert(name)):
            return converted(self.names.sources[name]).to(self.device, template.dtype)
        # A few at a time: stacking and then joining all the experts would hold three copies of them.
        stack = torch.empty_like(template, device=self.device)
        step = math.ceil(len(by_expert) / _COPIES_A_STACK)
        for start in range(0, len(by_expert), step):
            keys = chain.from_iterable(by_expert[start : start + step])
            stack[start : start + step] = converted(keys, len(by_expert))
        return stack

    def put(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            module = self.model.get_submodule(path)
            give_each_expert_a_quantizer(module)
            if isinstance(getattr(module, leaf), nn.Parameter):
                setattr(module, leaf, nn.Parameter(tensor, requires_grad=False))
            else:
                setattr(module, leaf, tensor)

    def put_outside(self, reader: Reader) -> None:
        """Put in the weights outside the layers. A checkpoint may hold either one of two that are tied."""
        loaded = reader(self.outside)
        self.put(loaded)
        for alias, original in tied_weights(self.model).items():
            if original in loaded and alias not in loaded:
                self._tie(alias, original)
            elif alias in loaded and original not in loaded:
                self._tie(original, alias)

    def _tie(self, absent: str, present: str) -> None:
        path, _, leaf = absent.rpartition(".")
        setattr(self.model.get_submodule(path), leaf, self.model.get_parameter(present))

    def empty(self, part: int) -> None:
        """Let go of a part's weights, in whatever form they now are. The layers go with `outside`."""
        root = self.model if part == self.outside else self.layers[part]
        for module in root.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(parameter.to("meta"), requires_grad=False))

    def retire(self, index: int) -> None:
        """Let go of a layer for good, with its scales."""
        reset_calibrators(self.layers[index])
        self.layers[index].to_empty(device="meta")


def _refuse_quantized_tensors(source: Checkpoint, targets: dict[str, str], model: nn.Module) -> None:
    """Loading would widen them without their scales, whatever config.json leaves unsaid."""
    wide = {name for name, p in model.named_parameters() if p.is_floating_point() and p.element_size() > 1}
    for key, target in targets.items():
        if target in wide and (dtype := source.entries[key].dtype) not in ("BF16", "F16", "F32", "F64"):
            raise JobRefused(
                f"The model in {source.label} is already quantized: {key} is stored as {dtype}. "
                "Start from its BF16 or FP16 checkpoint."
            )


def _list_as_long_as_the_depth(model: Any) -> nn.ModuleList:
    """Find the layers of a model that keeps them in an unusual place. The list is empty if there are none."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = (child for child in model.modules() if isinstance(child, nn.ModuleList) and len(child) == depth)
    # A vision tower or a list of experts may be as long, but is smaller.
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=nn.ModuleList())
