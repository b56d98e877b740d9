"""Turns one calibrated part of a model at a time into compressed-tensors' tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from clusterq_ptq.exporters.compressed.layers import (
    Declared,
    Layer,
    declared_name,
    find_layers,
    schemes_by_name,
)
from clusterq_ptq.exporters.compressed.weights import Maxima, pack_weight, read_maxima
from clusterq_ptq.linears import conv1d_weights, transposed_stacks
from clusterq_ptq.modelopt_private.formats import has_constant_maximum
from clusterq_ptq.modelopt_private.loading import tied_weights
from clusterq_ptq.modelopt_private.source_names import is_reversible, unloaded_keys, with_source_names
from clusterq_ptq.number_formats import E4M3_MAX, NVFP4_RANGE
from clusterq_ptq.quantizers.insertion import cache_quantizers
from clusterq_ptq.spec import compressed, engines
from clusterq_ptq.spec.errors import JobError
from clusterq_ptq.spec.layers import first_neighbour
from clusterq_ptq.spec.schemes import COMPRESSED_TENSORS, Scaling, Scheme
from clusterq_ptq.storage.checkpoint import Tensors


class CompressedPacker:
    """Packs under the model's names and ModelOpt's leaves, which ModelOpt can turn into the source's names.

    `model` has the quantizers. `named` is the skeleton's model, which knows the source's names.
    """

    def __init__(self, model: Any, named: Any, source_keys: Collection[str], architecture: str) -> None:
        self._named = named
        self._tied = dict(tied_weights(model))
        self._conv1d_weights = conv1d_weights(named)
        self._transposed_stacks = transposed_stacks(named)
        # gpt-oss alternates the gate's rows with the up projection's, so it has no halves.
        self._has_halves = architecture != "GptOssForCausalLM"
        unloaded = unloaded_keys(named)
        loaded = (key for key in source_keys if key not in unloaded)
        source_has_them_apart = any(re.search(r"\.experts\.\d+\.", key) for key in loaded)
        # An engine would take a stack under the source's name to be turned as the source's is.
        self._splits_plain_experts = source_has_them_apart or not is_reversible(named)
        caches = [quantizer for quantizer in cache_quantizers(model).values() if quantizer.is_enabled]
        is_cast = all(map(has_constant_maximum, caches))
        takes_scales = engines.CACHE_SCALES not in engines.vllm_gaps(architecture, COMPRESSED_TENSORS)
        self._writes_cache_scales = bool(caches) and (takes_scales or not is_cast)
        self.declared = Declared(schemes_by_name(model, named, unloaded), bool(caches))

    def pack(self, part: nn.Module, prefix: str, probe: Callable[[], object]) -> Tensors:
        return self.pack_state(part, prefix, part.state_dict(prefix=prefix))

    def pack_state(self, part: nn.Module, prefix: str, state: Tensors) -> Tensors:
        """Return the tensors of `state`, which are some or all of the part's, as the export has them."""
        layers = [layer for layer in find_layers(part, prefix) if _key_of(layer, state)]
        tensors = self._plain_tensors(state, layers)
        weights = {layer.name: self._as_stack(layer, state) for layer in layers}
        maxima = _with_shared_tensor_scales(layers, weights)
        input_scales = _input_scales(layers)
        for layer in layers:
            packed = pack_weight(weights[layer.name], maxima[layer.name], layer.scheme)
            if layer.name in input_scales:
                packed["input_scale"] = input_scales[layer.name].cpu().repeat(len(packed["weight"]), 1)
            if layer.name in state:
                tensors |= self._experts_apart(layer.name, packed)
            else:
                tensors |= {f"{layer.name}.{leaf}": stack[0] for leaf, stack in packed.items()}
        for name in self._conv1d_weights & tensors.keys():
            # vLLM turns back what is called `weight`, and not what is called `weight_packed`.
            if tensors[name].dtype not in (torch.int32, torch.uint8):
                tensors[name] = tensors[name].T.contiguous()
        if self._writes_cache_scales:
            tensors |= _cache_scales(part, prefix, state)
        return _with_library_leaves(with_source_names(self._named, tensors), self.declared.schemes)

    def _plain_tensors(self, state: Tensors, layers: list[Layer]) -> Tensors:
        packed = {_key_of(layer, state) for layer in layers}
        tensors: Tensors = {}
        for name, tensor in state.items():
            if name in packed or "_quantizer" in name or self._tied.get(name) in state:
                continue
            if name in self._transposed_stacks and self._has_halves and self.declared.has_anything:
                # In this layout, transformers expects each of Llama 4's experts to stand alone.
                tensors |= self._experts_apart(name, {"weight": tensor.mT})
            elif self._splits_plain_experts and _is_stack_of_experts(name):
                tensors |= self._experts_apart(name, {"weight": tensor})
            else:
                tensors[name] = tensor
        return tensors

    def _as_stack(self, layer: Layer, state: Tensors) -> torch.Tensor:
        """Return a layer's weight as [experts, out, in]. A Linear counts as one expert."""
        if layer.name not in state:
            return state[f"{layer.name}.weight"][None]
        return state[layer.name].mT if layer.name in self._transposed_stacks else state[layer.name]

    def _experts_apart(self, name: str, stacks: Tensors) -> Tensors:
        """Name each expert's slices as a Linear's tensors, with the gate apart from the up projection."""
        group, _, leaf = name.rpartition(".")
        projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" and self._has_halves else (leaf,)
        tensors = {}
        for kind, stack in stacks.items():
            stack = stack.cpu()
            is_for_whole_tensor = stack.dim() == 2
            if is_for_whole_tensor:
                halves = [stack.clone() for _ in projections]
            else:
                halves = list(stack.chunk(len(projections), 1))
            for projection, half in zip(projections, halves, strict=True):
                for expert, tensor in enumerate(half.contiguous()):
                    tensors[f"{group}.{expert}.{projection}.{kind}"] = tensor
        return tensors


def _key_of(layer: Layer, state: Tensors) -> str | None:
    """Return the name of the layer's weight, if it is among these tensors."""
    return next((key for key in (layer.name, f"{layer.name}.weight") if key in state), None)


def _is_stack_of_experts(name: str) -> bool:
    return name.endswith((".experts.gate_up_proj", ".experts.up_proj", ".experts.down_proj"))


def _with_shared_tensor_scales(layers: list[Layer], weights: Tensors) -> dict[str, Maxima]:
    """Return each layer's maxima. Layers that an engine joins get one for the whole tensor between them."""
    maxima = {}
    largest: Tensors = {}
    for layer in layers:
        maxima[layer.name] = own = read_maxima(weights[layer.name], layer.weight_quantizers, layer.scheme)
        group = first_neighbour(layer.name)
        largest[group] = torch.maximum(largest.get(group, own.of_tensors), own.of_tensors)
    return {name: replace(own, of_tensors=largest[first_neighbour(name)]) for name, own in maxima.items()}


def _input_scales(layers: list[Layer]) -> Tensors:
    """Return the calibrated scales. Joined layers share one, and so do experts, some of which may be idle."""
    groups = defaultdict(list)
    for layer in layers:
        if layer.input_quantizer is not None and layer.input_quantizer.pre_quant_scale is not None:
            raise compressed.unheld(f"the scales by which the input of {layer.name} is smoothed")
        if layer.scheme.has_input_scale:
            groups[re.sub(r"\.experts\.\d+\.", ".experts.", first_neighbour(layer.name))].append(layer)
    scales: Tensors = {}
    for group in groups.values():
        measured = [layer.input_quantizer.amax for layer in group if layer.input_quantizer.amax is not None]
        if not measured:
            raise JobError(
                f"No sample reached {group[0].name}, so its input has no scale.",
                "Leave it out with --skip-layers, or choose a recipe without calibrated inputs.",
            )
        largest = NVFP4_RANGE if group[0].scheme.inputs == Scaling.TENSOR_GROUP else E4M3_MAX
        scale = torch.cat([amax.flatten() for amax in measured]).float().amax() / largest
        scales |= dict.fromkeys((layer.name for layer in group), scale)
    return scales


def _cache_scales(part: nn.Module, prefix: str, state: Tensors) -> Tensors:
    """The config declares one cache for all layers, so a layer that was not calibrated gets a scale of 1."""
    modules_in_state = {name.rsplit(".", 2)[0] for name in state}
    scales = {}
    for own_name, quantizer in cache_quantizers(part).items():
        name = prefix + own_name.removesuffix("bmm_quantizer") + "scale"
        if name.rpartition(".")[0] in modules_in_state:
            amax = quantizer.amax if quantizer.is_enabled else None
            scales[name] = torch.ones(1, device="cpu") if amax is None else amax.float().view(1) / E4M3_MAX
    return scales


def _with_library_leaves(tensors: Tensors, schemes: dict[str, Scheme]) -> Tensors:
    """Rename ModelOpt's leaves, on the host. The library stores the reciprocals of NVFP4's tensor scales."""
    renamed = {}
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        is_nvfp4 = f"{layer}.weight_scale_2" in tensors
        if is_nvfp4 and leaf in ("weight_scale_2", "input_scale"):
            renamed[f"{layer}.{leaf.partition('_')[0]}_global_scale"] = 1 / tensor
        elif is_nvfp4 and leaf == "weight":
            renamed[f"{layer}.weight_packed"] = tensor
        elif leaf == "weight" and tensor.dtype == torch.int32:
            scheme = schemes[declared_name(layer)]
            renamed[f"{layer}.weight_packed"] = tensor
            shape = len(tensor), tensor.shape[1] * 32 // scheme.bits
            renamed[f"{layer}.weight_shape"] = torch.tensor(shape, device="cpu")
        else:
            renamed[name] = tensor
    return renamed
