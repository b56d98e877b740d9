"""Gives one format to the layers that an engine fuses, whatever the recipe and `--skip-layers` say."""

import copy
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from clusterq_ptq.modelopt_private.formats import first_stage, layer_format
from clusterq_ptq.spec.layers import fused_group

# As in `q_proj.weight_quantizer`, or in `experts.down_proj_weight_quantizers.7` for a stack of experts.
_QUANTIZER = re.compile(r"(?P<layer>.+)[._](?P<role>weight|input)_quantizer(s\.\d+)?")
_UNQUANTIZED_BITS = 16


@dataclass
class LayerQuantizers:
    """A weight's quantizers, by their names in the model. A stack of experts has one for each expert."""

    name: str
    weights: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)

    def input_in(self, model: nn.Module) -> Any:
        """Return the quantizer of the layer's input, or None if it has none."""
        return model.get_submodule(self.inputs[0]) if self.inputs else None


@dataclass(frozen=True)
class _Member:
    """One weight of a fused group, with its two quantizers."""

    layer: LayerQuantizers
    weight: Any
    inputs: Any


def quantized_layers(model: nn.Module) -> list[LayerQuantizers]:
    layers: dict[str, LayerQuantizers] = {}
    for name, _ in model.named_modules():
        if match := _QUANTIZER.fullmatch(name):
            layer = layers.setdefault(match["layer"], LayerQuantizers(match["layer"]))
            if match["role"] == "weight":
                layer.weights.append(name)
            else:
                layer.inputs.append(name)
    return [layer for layer in layers.values() if layer.weights]


def share_formats(model: nn.Module, unquantized: Container[str]) -> list[str]:
    """Give each fused group its widest member's format, and return the layers that changed for that.

    The layers named in `unquantized` are switched off first, and so take their groups with them.
    """
    groups = defaultdict(list)
    for layer in quantized_layers(model):
        if layer.name in unquantized:
            _switch_off(model, layer)
        groups[fused_group(layer.name)].append(layer)
    changed = []
    for group in groups.values():
        changed += _widen(model, group)
    return changed


def _switch_off(model: Any, layer: LayerQuantizers) -> None:
    for name in (*layer.weights, *layer.inputs):
        model.get_submodule(name).disable()


def _widen(model: Any, group: list[LayerQuantizers]) -> list[str]:
    """Give a group the format of its widest member, and return the names of the layers that changed."""
    members = []
    for layer in group:
        for name in layer.weights:
            members.append(_Member(layer, model.get_submodule(name), layer.input_in(model)))
    if len(members) == 1:
        return []
    # The weights' width decides, and between equals that of the inputs.
    widest = max(members, key=lambda member: (_bits(member.weight), _bits(member.inputs)))
    wanted = _format(widest)
    differing = {member.layer.name: member.layer for member in members if _format(member) != wanted}
    for layer in differing.values():
        for name in layer.weights:
            model.set_submodule(name, copy.deepcopy(widest.weight))
        if widest.inputs:
            for name in layer.inputs:
                model.set_submodule(name, copy.deepcopy(widest.inputs))
    return list(differing)


def _format(member: _Member) -> tuple[dict[str, Any], int] | None:
    """ModelOpt calls a layer FP8 whether or not its inputs are quantized, so their width counts too."""
    if not member.weight.is_enabled:
        return None
    return layer_format(member.weight, member.inputs), _bits(member.inputs)


def _bits(quantizer: Any) -> int:
    if quantizer is None or not quantizer.is_enabled:
        return _UNQUANTIZED_BITS
    bits = first_stage(quantizer).num_bits
    if isinstance(bits, str):  # a GGML type, such as iq2_xs or q8_0
        return int(re.findall(r"\d+", bits)[0])
    if isinstance(bits, int):
        return bits
    # A float is given as the bits of its exponent and mantissa, without the sign.
    return int(sum(bits)) + 1
