"""What the login node knows about quantization recipes, without ModelOpt.

`recipes.json` is generated from ModelOpt, and a test keeps the two in step.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.plan.recipe_file import read_recipe_file

DEFAULT_RECIPE = "general/ptq/nvfp4_default-kv_fp8_cast"
KV_CACHE_FORMATS = ("none", "fp8", "fp8_cast", "nvfp4", "nvfp4_cast")


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    format: str  # of the weights; several are joined with "+"
    method: str
    block_size: int | None  # the largest, where there are several
    weight_bits: float  # per quantized weight with its scales; the widest, where there are several
    shards: bool  # False: one process, on one node
    resumes: bool
    gpus: str  # those that can serve the result; any GPU can produce it
    all_layers: bool = True  # False: it leaves some kinds of linear layer alone


def catalogue() -> list[Recipe]:
    """Every recipe that can be named, short names first."""
    return list(_by_name().values())


def find_recipe(name: str) -> Recipe:
    """A recipe from the catalogue, or the description of a YAML file."""
    if name in _by_name():
        return _by_name()[name]
    if Path(name).is_file():
        return _describe_file(Path(name))
    if name.endswith((".yaml", ".yml")):
        raise BadInput(f"The recipe file {name} does not exist.", "Check the path.")
    by_last_part = [known for known in _by_name() if known.endswith(f"/{name}")]
    hint = f"Did you mean {by_last_part[0]}? " if by_last_part else did_you_mean(name, _by_name())
    raise BadInput(f"There is no recipe {name}.", f"{hint}`clusterq recipes` lists them.")


@cache
def _by_name() -> dict[str, Recipe]:
    entries = json.loads(files("clusterq.plan").joinpath("recipes.json").read_text())
    return {entry["name"]: _from_entry(entry) for entry in entries}


def _from_entry(entry: dict[str, Any]) -> Recipe:
    weights, activations = entry["weights"], entry["activations"]
    parts = [f"{'+'.join(weights).upper()} weights" if weights else "Unquantized, as a baseline"]
    if weights and not entry["all_layers"]:
        parts[0] += " in some layers"
    if activations:
        parts.append(f"{'+'.join(activations).upper()} activations")
    if entry["kv_cache"]:
        parts.append(f"{entry['kv_cache'].upper()} KV cache")
    return Recipe(
        name=entry["name"],
        description=", ".join(parts),
        format="+".join(weights) or "none",
        method=entry["method"],
        block_size=entry["block_size"],
        weight_bits=float(entry["weight_bits"]),
        shards=entry["shards"],
        resumes=entry["shards"],
        gpus=_serving_gpus(weights, [*activations, entry["kv_cache"]]),
        all_layers=entry["all_layers"],
    )


def _serving_gpus(weights: Sequence[str], at_run_time: Sequence[str | None]) -> str:
    """The oldest generation with arithmetic for the format. Packed weights alone are unpacked on the fly."""
    if {"nvfp4", "mxfp4", "mxfp8"} & set(at_run_time):
        return "Blackwell"
    if any(name.startswith(("iq", "q8")) for name in weights):
        return "any, with GGML kernels"
    if "fp8" in (*weights, *at_run_time):
        return "Ada or newer"
    return "Ampere or newer" if weights else "any"


def _describe_file(path: Path) -> Recipe:
    file = read_recipe_file(path)
    if file.alias_of in _by_name():
        return replace(_by_name()[file.alias_of], name=str(path))
    return Recipe(
        name=str(path),
        description="From a file",
        format="+".join(file.weights) or "unknown",
        method=file.method,
        block_size=file.block_size,
        weight_bits=file.weight_bits,
        shards=file.shards,
        resumes=file.shards,
        gpus=_serving_gpus(file.weights, file.weights) if file.weights else "unknown",
        all_layers=False,
    )
