"""The short names of recipes, and the error for a name that is no recipe."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from clusterq_ptq.spec.errors import JobRefused, did_you_mean
from clusterq_ptq.spec.schemes import COMPRESSED_RECIPES

# The search for the smallest export within a budget, and its method unless --method is given.
AUTO = "auto"
AUTO_METHOD = "best"
# The recipe that quantizes nothing, for a baseline.
NO_QUANTIZATION = "none"
# Short names for ModelOpt's recipe files.
RECIPE_ALIASES = {
    "nvfp4": "general/ptq/nvfp4_default-kv_fp8_cast",
    "fp8": "general/ptq/fp8_default-kv_fp8_cast",
}
# Short names for ModelOpt's presets, which have no recipe file.
PRESET_ALIASES = {
    "int8_sq": "int8_smoothquant",
    "int4_awq": "int4_awq",
    "w4a8_awq": "w4a8_awq_beta",
    "mxfp4": "mxfp4",
    "mxfp8": "mxfp8",
}
# The --method of each recipe that gives one scheme to the whole model: the one that leaves the least KL.
SCHEME_METHODS = dict.fromkeys(COMPRESSED_RECIPES, "best")
SHORT_NAMES = (*RECIPE_ALIASES, *PRESET_ALIASES, *COMPRESSED_RECIPES, NO_QUANTIZATION)
DEFAULT_RECIPE = AUTO
RECIPE_SUFFIXES = (".yaml", ".yml")
# A format's name is a prefix for its scales' type, and then its elements' type. Both go by their digits.
_SCALE_PREFIXES = {"43": "nv", "80": "mx"}
_ELEMENT_TYPES = {"4": "int4", "8": "int8", "21": "fp4", "43": "fp8"}


def number_format(settings: Mapping[Any, Any]) -> str:
    """Return the name of a quantizer's format, such as nvfp4. A GGML type or an unusual width goes by its bits."""
    bits, blocks = settings.get("num_bits"), settings.get("block_sizes")
    if isinstance(bits, str) and "_" in bits:  # such as q8_0
        return bits
    if _digits(bits) not in _ELEMENT_TYPES:
        return f"{bits}-bit"
    scale_bits = blocks.get("scale_bits") if isinstance(blocks, dict) else None
    return _SCALE_PREFIXES.get(_digits(scale_bits), "") + _ELEMENT_TYPES[_digits(bits)]


def _digits(bits: object) -> str:
    """Return the digits of a number of bits, which is written as 4, [2, 1] or e2m1."""
    return re.sub(r"\D", "", str(bits))


def unknown_recipe(name: str, known: Collection[str]) -> JobRefused:
    """Return the error for a name that is neither among the known recipes nor a file."""
    if name.endswith(RECIPE_SUFFIXES):
        return JobRefused(f"The recipe file {name} does not exist.", "Check the path.")
    with_that_last_part = [other for other in known if other.endswith(f"/{name}")]
    hint = f"Did you mean {with_that_last_part[0]}? " if with_that_last_part else did_you_mean(name, known)
    return JobRefused(f"There is no recipe {name}.", f"{hint}`clusterq recipes` lists them.")
