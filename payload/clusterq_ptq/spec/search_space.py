"""What `--recipe auto` can choose: the groups of layers, the schemes that each may take, and their bytes.

The job builds this from the model's weights, and the login node from the checkpoint's headers.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from clusterq_ptq.spec.compressed import EXPERTS_IN_TRANSFORMERS
from clusterq_ptq.spec.engines import QUANTIZED_EXPERTS, TRTLLM, VLLM, vllm_gaps
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_formats import find_export_format
from clusterq_ptq.spec.gpus import GENERATIONS
from clusterq_ptq.spec.layers import fused_group
from clusterq_ptq.spec.schemes import MODELOPT_LAYOUT, SCHEMES, UNQUANTIZED, Scaling, Scheme
from clusterq_ptq.spec.sizes import format_size, parse_size
from clusterq_ptq.spec.source.files import Tensor
from clusterq_ptq.spec.target import Target
from clusterq_ptq.spec.widths import Shapes, fit_widths

_LAYER_NUMBER = re.compile(r"\.(\d+)\.")
# The second of each pair is as large as the first or a hair smaller, and rounds more coarsely.
_COARSER = (("w8a16", "w8a8"), ("nvfp4a16", "nvfp4"), ("fp8_dynamic", "fp8"), ("fp8_dynamic", "fp8_block"))
# Room for what a safetensors header says of a tensor: its name, type, shape and place.
_HEADER_BYTES = 160


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer, or a stack of `count` experts' weights."""

    name: str
    rows: int
    columns: int
    count: int
    source_bytes: int

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def projections(self) -> int:
        """Return how many weights the export makes of one expert's, whose gate and up it holds apart."""
        return 2 if self.count > 1 and "gate_up" in self.name else 1

    def size(self, scheme: Scheme) -> int:
        """Return its bytes in the export, with their entries in the header."""
        pieces = self.count * self.projections
        if scheme is UNQUANTIZED:
            return self.source_bytes + pieces * _HEADER_BYTES
        packed = pieces * scheme.size(self.rows // self.projections, self.columns)
        return packed + pieces * _HEADER_BYTES * (4 if scheme.has_input_scale else 3)


@dataclass(frozen=True)
class Group:
    """Layers that have to share a format."""

    name: str
    matrices: tuple[Matrix, ...]
    sizes: Mapping[str, int]  # By the name of each scheme that it may take. Unquantized is always one.

    @property
    def layer_number(self) -> int:
        match = _LAYER_NUMBER.search(self.matrices[0].name)
        return int(match[1]) if match else 0

    @property
    def schemes(self) -> list[Scheme]:
        """Return the quantized schemes that it may take."""
        return [SCHEMES[name] for name in self.sizes if name != UNQUANTIZED.name]


@dataclass(frozen=True)
class SearchSpace:
    groups: tuple[Group, ...]
    other_bytes: int  # Of all that stays as it is, such as the embeddings.
    # Says why much of the model cannot be quantized for this engine.
    warning: str | None = None

    @property
    def smallest_size(self) -> int:
        return self.other_bytes + sum(min(group.sizes.values()) for group in self.groups)

    def readable_experts(self) -> list[dict[str, str]]:
        """Return each way to give all experts one scheme that transformers reads. A dense model has none."""
        experts = [group for group in self.groups if group.name.endswith(".experts")]
        if not experts:
            return []
        ways = []
        for name, scheme in SCHEMES.items():
            if scheme.family in EXPERTS_IN_TRANSFORMERS and all(name in group.sizes for group in experts):
                ways.append({group.name: name for group in experts})
        return ways

    def without(self, names: Iterable[str]) -> "SearchSpace":
        """Return the space in which these groups stay unquantized."""
        names = set(names)
        kept = sum(group.sizes[UNQUANTIZED.name] for group in self.groups if group.name in names)
        groups = tuple(group for group in self.groups if group.name not in names)
        return replace(self, groups=groups, other_bytes=self.other_bytes + kept)


def search_space(
    tensors: Mapping[str, Tensor], shapes: Shapes, architecture: str, target: Target, layout: str
) -> SearchSpace:
    """Return the choices for an export of these tensors, of which `shapes` names the layers to quantize."""
    mixes = not find_export_format(layout).why_one_process
    if not mixes:
        # TensorRT-LLM's own layout has one format for the model, which ModelOpt names as in its own.
        target, layout = replace(target, engine=TRTLLM), MODELOPT_LAYOUT
    schemes = target.fast_schemes(layout, architecture)

    warning = None
    has_experts = any(".experts" in layer for layer in shapes)
    if has_experts and target.engine == VLLM and QUANTIZED_EXPERTS in vllm_gaps(architecture, layout):
        warning = (
            f"{VLLM} does not load {architecture} with {QUANTIZED_EXPERTS}, so they are exported in 16 bits."
        )
        shapes = {layer: shape for layer, shape in shapes.items() if ".experts" not in layer}

    other_bytes = 0
    fused = defaultdict(list)
    for name, tensor in tensors.items():
        if shape := shapes.get(name.removesuffix(".weight")):
            matrix = Matrix(name, *shape, tensor.elements // math.prod(shape), tensor.size)
            fused[fused_group(matrix.layer) if mixes else "layers"].append(matrix)
        else:
            other_bytes += tensor.size + _HEADER_BYTES

    parameters = sum(tensor.elements for tensor in tensors.values())
    groups = []
    for name, matrices in fused.items():
        sizes = {}
        for scheme in (*_candidates(schemes, matrices, parameters, target, layout), UNQUANTIZED):
            sizes[scheme.name] = sum(matrix.size(scheme) for matrix in matrices)
        groups.append(Group(name, tuple(matrices), sizes))
    space = SearchSpace(tuple(groups), other_bytes, warning)
    return space.without(group.name for group in groups if not group.schemes)


def cache_to_measure(options: Any, target: Target) -> str | None:
    """Return the KV cache's format that the user gave or, if none was, the one that the search may choose."""
    if options.kv_cache:
        return None if options.kv_cache == "none" else str(options.kv_cache)
    # Before Ada, attention has to widen an FP8 cache as it reads it.
    return "fp8_cast" if min(target.capabilities) >= GENERATIONS["Ada"] else None


def check_space(space: SearchSpace, options: Any, target: Target) -> None:
    """Refuse a search that has nothing to choose, or whose smallest export is above --max-size."""
    if not space.groups:
        fix = "Choose another --serve-on, --engine or --export-format, or name a --recipe."
        if options.skip_layers:
            fix = "Skip less: a skipped layer takes with it those that engines fuse with it."
        raise JobRefused(
            f"--recipe auto finds no layer to quantize in a format that {target} runs fast.", fix
        )
    if options.max_size and space.smallest_size > parse_size(options.max_size):
        smallest = format_size(space.smallest_size)
        raise JobRefused(
            f"No export is within --max-size {options.max_size}: the smallest for {target} is {smallest}, "
            f"of which {format_size(space.other_bytes)} stay unquantized, such as the embeddings.",
            f"Pass --max-size {smallest} or more.",
        )


def check_is_smaller(space: SearchSpace, options: Any, stored_bytes: int) -> None:
    """Refuse to undo a source's own quantization, such as gpt-oss's MXFP4, unless --max-size allows that much."""
    if space.warning and space.smallest_size > stored_bytes and not options.max_size:
        smallest = format_size(space.smallest_size)
        raise JobRefused(
            f"The export would take {smallest} or more, and its source takes {format_size(stored_bytes)}. "
            f"{space.warning}",
            f"Serve the source as it is, try another --engine, or accept that with --max-size {smallest}.",
        )


def _candidates(
    schemes: list[Scheme], matrices: list[Matrix], parameters: int, target: Target, layout: str
) -> list[Scheme]:
    """Return the schemes that the engine takes for all these layers, less those that another one beats."""
    # A layer's experts are many, and alike.
    kinds = {(matrix.layer.rpartition(".")[2], matrix.rows, matrix.columns): matrix for matrix in matrices}
    shapes = {}
    for matrix in kinds.values():
        shapes[matrix.layer] = matrix.rows // matrix.projections, matrix.columns
    # A large model is served on several GPUs, and no group of weights may straddle two of them.
    largest_group = fit_widths("w4a16", shapes, parameters, target).scheme.group_size or 0

    taken = {}
    for scheme in schemes:
        is_too_coarse = scheme.weights == Scaling.GROUP and (scheme.group_size or 0) > largest_group
        if not is_too_coarse and all(target.takes(scheme, name, *shapes[name], layout) for name in shapes):
            taken[scheme.name] = scheme
    for finer, coarser in _COARSER:
        if finer in taken:
            taken.pop(coarser, None)
    return list(taken.values())
