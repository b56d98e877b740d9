"""The `quantization_config` of a compressed-tensors export.

transformers, vLLM and SGLang each hold its lists against names of their own. They wrap the same layers in
other prefixes, and the engines join some. So each layer is listed by a pattern that takes any such prefix.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from typing import Any

from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

from clusterq_ptq.exporters.compressed.layers import Declared
from clusterq_ptq.spec.engines import VLLM_RENAMES
from clusterq_ptq.spec.schemes import UNQUANTIZED, Scaling, Scheme

_WRAPPERS = r"((model|language_model|transformer|backbone|gpt_neox)\.)*"
# Not every class of an engine says which layers it joins, and then it looks for the joined name.
_JOINED_NAMES = {".q_proj": ".qkv_proj", ".gate_proj": ".gate_up_proj"}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@cache
def library_scheme(scheme: Scheme, *, by_rows: bool = False) -> QuantizationScheme:
    """Return a scheme in the library's terms. With `by_rows`, no scale spans more than one row."""
    element = {"num_bits": scheme.bits, "type": "int" if isinstance(scheme.element, int) else "float"}
    scaling = scheme.weights
    if by_rows:
        scaling = Scaling.GROUP if scheme.group_size else Scaling.CHANNEL
    weights = _arguments(element, scaling, scheme.group_size, dynamic=False)
    inputs = None
    if scheme.inputs and not by_rows:
        # "local" means that the groups are scaled as they come, and the tensor as calibrated.
        dynamic = "local" if scheme.inputs == Scaling.TENSOR_GROUP else not scheme.has_input_scale
        inputs = _arguments(element, scheme.inputs, scheme.group_size, dynamic=dynamic)
    return QuantizationScheme(targets=[], weights=weights, input_activations=inputs, format=_format(scheme))


def _arguments(
    element: dict[str, Any], scaling: Scaling | None, size: int | None, *, dynamic: bool | str
) -> QuantizationArgs:
    settings = element | {"strategy": str(scaling), "symmetric": True, "dynamic": dynamic}
    if scaling == Scaling.BLOCK:
        settings["block_structure"] = [size, size]
    elif size:
        settings["group_size"] = size
    if scaling == Scaling.TENSOR_GROUP:
        settings["scale_dtype"] = "torch.float8_e4m3fn"
    return QuantizationArgs(**settings)


def _format(scheme: Scheme) -> str:
    if scheme.weights == Scaling.TENSOR_GROUP:
        return "nvfp4-pack-quantized"
    if not isinstance(scheme.element, int):
        return "float-quantized"
    return "int-quantized" if scheme.inputs else "pack-quantized"


def quantization_config(declared: Declared, architecture: str) -> dict[str, Any] | None:
    if not declared.has_anything:
        return None
    names_by_scheme = _names_by_scheme(declared, architecture)
    plain = names_by_scheme.pop(UNQUANTIZED, set())
    quantized = set().union(*names_by_scheme.values())

    groups: dict[str, QuantizationScheme] = {}
    # transformers reads all experts by the first group that names any.
    for scheme in sorted(names_by_scheme, key=lambda scheme: -_count_experts(names_by_scheme[scheme])):
        names = names_by_scheme[scheme]
        if len(names_by_scheme) == 1:
            # To an engine, the head is no Linear.
            targets = ["Linear", *_patterns(name for name in names if "." not in name)]
        else:
            targets = _patterns(names)
        groups[f"group_{len(groups)}"] = library_scheme(scheme).model_copy(update={"targets": targets})
    formats = {group.format for group in groups.values()} or {"dense"}

    cache_scheme = None
    if declared.has_quantized_cache:
        cache_scheme = _arguments({"num_bits": 8, "type": "float"}, Scaling.TENSOR, None, dynamic=False)
    # An engine maps whole names to its own, which serves the architectures with wrappers that are not known here.
    whole_names = sorted(name for name, scheme in declared.schemes.items() if scheme == UNQUANTIZED)
    config = QuantizationConfig(
        quant_method="compressed-tensors",
        quantization_status="compressed",
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        config_groups=groups,
        ignore=[*whole_names, *_patterns(_widest_plain_modules(plain, quantized))],
        kv_cache_scheme=cache_scheme,
    )
    # The engines have older releases of the library, which refuse the keys that were added since.
    written: dict[str, Any] = config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return written | {"version": version("compressed-tensors")}


def _names_by_scheme(declared: Declared, architecture: str) -> dict[Scheme, set[str]]:
    """Return the layers of each scheme, under all their names but without their wrappers."""
    renames = _JOINED_NAMES | VLLM_RENAMES.get(architecture, {})
    names_by_scheme: dict[Scheme, set[str]] = defaultdict(set)
    for name, scheme in declared.schemes.items():
        names = {name}
        for ours, theirs in renames.items():
            names |= {known.replace(ours, theirs) for known in names}
        names_by_scheme[scheme] |= {re.sub(f"^{_WRAPPERS}", "", known) for known in names}
    return dict(names_by_scheme)


def _count_experts(names: Iterable[str]) -> int:
    return sum(name.endswith(".experts") for name in names)


def _widest_plain_modules(plain: Iterable[str], quantized: Iterable[str]) -> set[str]:
    """Return the outermost modules without a quantized layer, such as a vision tower, whose insides engines rename."""
    mixed = set()
    for name in quantized:
        mixed.update(_path_to(name))
    widest = set()
    for name in plain:
        for module in _path_to(name):
            if module not in mixed:
                widest.add(module)
                break
    return widest


def _path_to(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[: count + 1]) for count in range(len(words))]


def _patterns(names: Iterable[str]) -> list[str]:
    """Return patterns for these modules and all that is in them: one for those that differ only in their layer."""
    numbers_by_shape: dict[tuple[str, ...], list[int]] = {}
    for name in names:
        numbers = numbers_by_shape.setdefault(tuple(_LAYER_NUMBER.split(name, maxsplit=1)), [])
        numbers += map(int, _LAYER_NUMBER.findall(name)[:1])
    patterns = []
    for around, numbers in sorted(numbers_by_shape.items()):
        any_number = "(" + "|".join(map(str, sorted(numbers))) + ")"
        patterns.append(rf"re:{_WRAPPERS}{any_number.join(map(re.escape, around))}(\.|$)")
    return patterns
