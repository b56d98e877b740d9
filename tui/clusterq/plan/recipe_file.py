"""What can be told of a recipe's YAML file. Only ModelOpt can follow its imports, so doubt means one process."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from clusterq.base.errors import BadInput
from clusterq_ptq.spec import engines, errors, methods
from clusterq_ptq.spec.export_formats import is_compressed_recipe
from clusterq_ptq.spec.recipe_yaml import MOST_CHARACTERS, load_recipe_yaml, parse_bits
from clusterq_ptq.spec.recipes import number_format
from clusterq_ptq.spec.schemes import scheme_of


class _WeightFormat(NamedTuple):
    usual_block_size: int | None
    bits: float  # per weight, with the scales


# The name of a method that stands in another file.
_IMPORTED = "unknown"
_FORMATS = {
    "nvfp4": _WeightFormat(16, 4.5),
    "mxfp4": _WeightFormat(32, 4.25),
    "mxfp8": _WeightFormat(32, 8.25),
    "int4": _WeightFormat(128, 4.25),
    "int8": _WeightFormat(None, 8.0),
    "fp8": _WeightFormat(None, 8.0),
}


class RecipeFile(NamedTuple):
    # The recipe that it imports whole, if it does nothing else.
    alias_of: str
    weights: list[str]
    method: str
    block_size: int | None
    weight_bits: float
    shards: bool
    # Whether its quantizers would shard with another method.
    quantizers_shard: bool
    layer_formats: list[str]


def read_recipe_file(path: Path) -> RecipeFile:
    document = _load(path)
    imports, quantize = _table(document, "imports"), _table(document, "quantize")
    imported = [Path(str(target)).name for target in imports.values()]
    tables = list(_tables(quantize))
    method = _method(quantize)
    if _IMPORTED not in method:
        try:
            methods.check_known(method, str(path))
        except errors.JobRefused as error:
            raise BadInput(error.cause, error.fix) from error
    blocks = _block_size_by_format(imported, tables)
    is_affine = any("affine" in name for name in imported)
    needs_one_process = is_affine or methods.why_one_process(method, tables)
    quantizer_tables = list(_tables(quantize.get("quant_cfg")))
    layer_formats = [_layer_format(name, block, method) for name, block in blocks.items()]
    if is_compressed_recipe(str(path)):
        layer_formats = _scheme_families(tables) or layer_formats
    alias_of = ""
    if "quantize" not in document:
        # The whole file is an import of another recipe.
        alias_of = str(imports.get(str(document["$import"]), ""))
    return RecipeFile(
        alias_of=alias_of,
        weights=sorted(blocks),
        method=methods.display_name(method),
        block_size=max(filter(None, blocks.values()), default=None),
        weight_bits=max((_FORMATS[name].bits for name in blocks), default=16.0),
        shards=not needs_one_process,
        quantizers_shard=not (is_affine or methods.why_one_process("max", quantizer_tables)),
        layer_formats=sorted(layer_formats),
    )


def imports_of(path: Path) -> list[str]:
    """Return the names or paths of what a recipe, or a part of one, imports."""
    try:
        document = load_recipe_yaml(path)
    except errors.JobRefused:  # The recipe's own checks say what is wrong with it.
        return []
    return list(map(str, _table(document, "imports").values())) if isinstance(document, dict) else []


def _scheme_families(tables: list[dict[Any, Any]]) -> list[str]:
    """Return the schemes of the rules that are spelled out. A rule for inputs goes with that for the same layers."""
    settings = {}
    for rule in tables:
        given = _table(rule, "cfg")
        is_well_formed = "num_bits" in given and isinstance(given.get("block_sizes") or {}, dict)
        if is_well_formed and rule.get("enable") is not False:
            settings[str(rule.get("quantizer_name"))] = parse_bits(given)
    families = set()
    for pattern, weight in settings.items():
        if "weight_q" in pattern:
            scheme = scheme_of(weight, settings.get(pattern.replace("weight_q", "input_q")))
            families.add(scheme.family if scheme else number_format(weight).upper())
    return list(families)


def _block_size_by_format(imported: list[str], tables: list[dict[Any, Any]]) -> dict[str, int | None]:
    """Return the weights' formats: those in the imported files' names, and those that a rule spells out."""
    blocks = {}
    for file_name in imported:
        if file_name.startswith("kv_"):
            continue
        for word in re.split("[_-]", file_name):
            if word in _FORMATS:
                blocks[word] = _FORMATS[word].usual_block_size
    for table in tables:
        if inline := _inline_format(table):
            name, block = inline
            blocks[name] = block
    return blocks


def _layer_format(name: str, block: int | None, method: str) -> str:
    """Return the likeliest format of the export. The job judges the files themselves."""
    algorithm = {"int4": "W4A16_AWQ", "int8": "W8A8_SQ_PER_CHANNEL"}.get(name, name.upper())
    if name == "int8" and method != "smoothquant":
        algorithm = "W8A16"
    elif name == "fp8" and block:
        algorithm = "FP8_PB_WO"
    elif name == "nvfp4" and method in ("awq_lite", "awq_full"):
        algorithm = "NVFP4_AWQ"
    return engines.format_name({"quant_algo": algorithm, "group_size": block}, has_input_scale=True)


@lru_cache(maxsize=2)
def _parsed(path: Path, version: int | None) -> Any:
    """Parse each version of a file once. Many checks ask, and a rule for each layer takes a second to parse."""
    return load_recipe_yaml(path)


def _load(path: Path) -> dict[Any, Any]:
    try:
        document = _parsed(path, _version(path))
    except errors.JobRefused as error:
        raise BadInput(error.cause, error.fix) from error
    if not isinstance(document, dict) or not ("quantize" in document or "$import" in document):
        raise BadInput(
            f"{path} is not a quantization recipe: it has no `quantize` section.",
            "docs/recipes.md shows one.",
        )
    return document


def _version(path: Path) -> int | None:
    """Return a hash of as much as a recipe may hold, or None if the reader will have to say what is wrong."""
    try:
        with path.open("rb") as file:
            return hash(file.read(MOST_CHARACTERS + 1))
    except OSError:
        return None


def _table(parent: dict[Any, Any], key: str) -> dict[Any, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _method(quantize: dict[Any, Any]) -> str:
    """Return the name of the calibration method. Several stages are joined with `+`."""
    default = "max" if "quant_cfg" in quantize else _IMPORTED
    algorithm = quantize.get("algorithm", default)
    stages = algorithm if isinstance(algorithm, list) else [algorithm]
    names = []
    for stage in stages:
        name = stage.get("method", _IMPORTED) if isinstance(stage, dict) else stage
        names.append(str(name or "none"))
    return "+".join(names)


def _tables(node: object) -> Iterator[dict[Any, Any]]:
    """Yield every table in the node, at any depth."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _tables(child)


def _inline_format(rule: dict[Any, Any]) -> tuple[str, int | None] | None:
    """Return the format and block size of a rule that spells out a weight quantizer."""
    settings = rule.get("cfg")
    if "weight" not in str(rule.get("quantizer_name")) or not isinstance(settings, dict):
        return None
    blocks = _table(settings, "block_sizes")
    name = number_format(settings)
    if name not in _FORMATS:
        return None
    block = blocks.get(-1)
    return name, block if isinstance(block, int) else None
