"""Finds a model's quantized layers, and refuses those that compressed-tensors' layout cannot hold."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from clusterq_ptq.linears import transposed_stacks
from clusterq_ptq.modelopt_private.source_names import with_source_names
from clusterq_ptq.quantizers.fused_layers import quantized_layers
from clusterq_ptq.quantizers.insertion import cache_quantizers
from clusterq_ptq.quantizers.layer_schemes import layer_scheme
from clusterq_ptq.recipe import Recipe
from clusterq_ptq.spec import compressed
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.schemes import E4M3, UNQUANTIZED, Scheme
from clusterq_ptq.spec.target import Target


@dataclass(frozen=True)
class Layer:
    """A Linear, or one projection of a stack of experts."""

    name: str
    scheme: Scheme
    weight_quantizers: list[Any]  # One for each expert of a stack, unless they share one.
    input_quantizer: Any


@dataclass(frozen=True)
class Declared:
    """What the config has to say. Each layer is listed under the model's name for it, and the export's."""

    schemes: dict[str, Scheme]
    has_quantized_cache: bool

    @property
    def has_anything(self) -> bool:
        return self.has_quantized_cache or set(self.schemes.values()) != {UNQUANTIZED}


def find_layers(part: nn.Module, prefix: str = "") -> list[Layer]:
    layers = []
    for found in quantized_layers(part):
        weights = [part.get_submodule(name) for name in found.weights]
        inputs = found.input_in(part)
        scheme = layer_scheme(weights[0], inputs)
        if scheme is None:
            raise compressed.unheld(f"the format of {prefix}{found.name}")
        if scheme != UNQUANTIZED:
            layers.append(Layer(prefix + found.name, scheme, weights, inputs))
    return layers


def declared_name(layer: str) -> str:
    """Return the name under which the config lists a layer. A layer's experts are listed as one."""
    return re.sub(r"\.experts\..*", ".experts", layer)


def schemes_by_name(model: nn.Module, named: nn.Module, unloaded: Iterable[str]) -> dict[str, Scheme]:
    """Return the scheme of each matrix but the embeddings, under the model's name and under the export's."""
    quantized = {layer.name: layer.scheme for layer in find_layers(model)}
    schemes = {}
    for module_name, module in model.named_modules():
        for name, weight in module.named_parameters(module_name, recurse=False):
            if weight.dim() > 1 and not name.endswith("bias") and not isinstance(module, nn.Embedding):
                layer = name.removesuffix(".weight")
                schemes[declared_name(layer)] = quantized.get(layer, UNQUANTIZED)

    # A renaming may split a tensor. So a small one stands in for each, filled with its number to tell it by.
    in_order = list(schemes.values())
    stand_ins = {}
    for number, layer in enumerate(schemes):
        name = f"{layer}.0.down_proj" if layer.endswith(".experts") else layer
        stand_ins[f"{name}.weight"] = torch.full((12, 12), number, device="cpu")
    for name, stand_in in with_source_names(named, stand_ins).items():
        schemes[declared_name(name.removesuffix(".weight"))] = in_order[int(stand_in[0, 0])]
    for key in unloaded:
        if key.endswith(".weight"):
            schemes.setdefault(declared_name(key.removesuffix(".weight")), UNQUANTIZED)
    return schemes


def _holder(model: nn.Module, layer: Layer) -> Any:
    """Return the layer's module or, for a stack of experts, its parameter."""
    parent, _, leaf = layer.name.rpartition(".")
    return getattr(model.get_submodule(parent), leaf)


def check_shapes(model: nn.Module, target: Target) -> None:
    """Refuse a layer that the engine's kernel does not take. Short recipes avoid those, but a file may not."""
    transposed = transposed_stacks(model)
    for layer in find_layers(model):
        holder = _holder(model, layer)
        rows, columns = getattr(holder, "weight", holder).shape[-2:]
        if layer.name in transposed:
            rows, columns = columns, rows
        if layer.name.endswith(".experts.gate_up_proj"):
            rows //= 2
        if needed := target.why_shape_misfits(layer.scheme, layer.name, rows, columns):
            raise JobRefused(
                f"{layer.name} has {columns} inputs and {rows} outputs, and {layer.scheme.name} "
                f"needs {needed} in {target.engine}.",
                "Give it another format, or leave it out with --skip-layers.",
            )


def check_model(model: nn.Module, recipe: Recipe) -> None:
    compressed.check_method(recipe.method)
    for layer in find_layers(model):
        holder = _holder(model, layer)
        is_stack = isinstance(holder, nn.Parameter) and holder.dim() == 3
        # ModelOpt takes Step 3.5's stacks apart under names that no engine knows.
        is_linear = isinstance(holder, nn.Linear) and not re.search(r"_proj\.experts\.\d+$", layer.name)
        if not (is_stack or is_linear):
            raise compressed.unheld(f"{layer.name} quantized", "Leave it out with --skip-layers")
    for quantizer in cache_quantizers(model).values():
        is_plain_fp8 = quantizer.num_bits == E4M3 and quantizer.axis is None
        if quantizer.is_enabled and (not is_plain_fp8 or quantizer.block_sizes or quantizer.bias):
            raise compressed.unheld_cache()
