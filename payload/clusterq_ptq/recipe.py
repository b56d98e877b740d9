"""Turns a recipe's name or file into a ModelOpt configuration."""

import contextlib
import copy
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from modelopt.recipe import ModelOptPTQRecipe, load_recipe
from modelopt.recipe.presets import KV_QUANT_CFG_CHOICES, QUANT_CFG_CHOICES

from clusterq_ptq.spec import methods
from clusterq_ptq.spec.errors import JobRefused, one_line
from clusterq_ptq.spec.layers import skip_rule
from clusterq_ptq.spec.recipe_yaml import dump_recipe_yaml, load_recipe_yaml
from clusterq_ptq.spec.recipes import (
    AUTO,
    NO_QUANTIZATION,
    PRESET_ALIASES,
    RECIPE_ALIASES,
    SCHEME_METHODS,
    SHORT_NAMES,
    number_format,
    unknown_recipe,
)
from clusterq_ptq.spec.schemes import SCHEMES

ALL_OFF = {"quantizer_name": "*", "enable": False}
# Beside those of ModelOpt's own list: GPT-NeoX's head, other routers, audio towers and every convolution.
_EXCLUDED_NAMES = ("embed_out.*", "*.gate.*", "*shared_expert_gate.*", "*audio*")
_EXCLUDED_CLASSES = ("nn.Conv1d", "nn.Conv2d", "nn.Conv3d")
_NOT_FOR_WEIGHTS = re.compile(r"(input|output|_bmm|softmax)_quantizer")


@dataclass(frozen=True)
class Recipe:
    name: str
    config: dict[str, Any]
    # What the user should know of how it was fitted to the model.
    warning: str | None = None
    # Whether the export can hold a negative scale for a group of INT4 weights.
    allows_negative_scales: bool = False

    @property
    def method_settings(self) -> list[dict[str, Any]]:
        """Return a table for each method in ModelOpt's `algorithm`, which is None, a name, a table or a list."""
        algorithm = self.config.get("algorithm")
        entries = algorithm if isinstance(algorithm, list) else [algorithm]
        tables = []
        for entry in entries:
            tables.append(entry if isinstance(entry, dict) else {"method": entry})
        return tables

    @property
    def method(self) -> str:
        return "+".join(settings.get("method") or "none" for settings in self.method_settings)

    def quantizers(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the pattern and the settings of every rule that turns a quantizer on."""
        for rule in self.config["quant_cfg"]:
            if not rule.get("cfg") or rule.get("enable") is False:
                continue
            # A list is a chain of quantizers, such as INT4 and then FP8.
            chain = rule["cfg"] if isinstance(rule["cfg"], list) else [rule["cfg"]]
            for settings in chain:
                yield rule["quantizer_name"], settings

    @property
    def weight_formats(self) -> set[str]:
        """Return the names of the formats that the recipe gives to weights."""
        formats = set()
        for pattern, settings in self.quantizers():
            if not _NOT_FOR_WEIGHTS.search(pattern):
                formats.add(number_format(settings))
        return formats

    @property
    def folds_scales(self) -> bool:
        """Say whether our AWQ changes norms, routers and the rows of weights, which `best` asks for INT8 inputs."""
        formats = {number_format(settings) for pattern, settings in self.quantizers() if "input_q" in pattern}
        return self.method == "awq" or (self.method == "best" and "int8" in formats)

    def with_method(self, flag: str) -> "Recipe":
        """Return the same formats, fitted by the method that has this name for --method."""
        methods.check_method_suits(flag, self.name, self.weight_formats)
        name = methods.METHOD_FLAGS[flag]
        recipe = replace(self, config=copy.deepcopy(self.config) | {"algorithm": name})
        if methods.METHODS[name].fits_scales:
            for rule in recipe.config["quant_cfg"]:
                _keep_block_scales(rule)
        return recipe

    @property
    def modelopt_algorithm(self) -> Any:
        """Return the `algorithm` for ModelOpt's own loop, which lacks the methods that are ours."""
        method = methods.METHODS.get(self.method)
        if method and method.nearest_in_modelopt:
            return method.nearest_in_modelopt
        return self.config.get("algorithm")

    def skipping(self, patterns: Sequence[str]) -> "Recipe":
        rules = [{"quantizer_name": skip_rule(pattern), "enable": False} for pattern in patterns]
        return replace(self, config=self.config | {"quant_cfg": [*self.config["quant_cfg"], *rules]})

    def with_kv_cache(self, kv_cache: str | None) -> "Recipe":
        """Return the recipe with this value of --kv-cache in place of its own choice."""
        if kv_cache is None:
            return self
        rules = [*self.config["quant_cfg"], {"quantizer_name": "*[kv]_bmm_quantizer", "enable": False}]
        config = self.config | {"quant_cfg": rules}
        if kv_cache != "none":
            rules += [{**rule, "enable": True} for rule in KV_QUANT_CFG_CHOICES[kv_cache]["quant_cfg"]]
            # Without a method nothing is measured, and the cache's scales would be missing.
            config["algorithm"] = config.get("algorithm") or "max"
        return replace(self, config=config)

    def to_yaml(self, description: str, first_line: str = "") -> str:
        """Return a file that --recipe takes. `first_line` is a comment, such as the one that names a layout."""
        return dump_recipe_yaml(self.config, description, first_line)

    @property
    def why_one_process(self) -> str | None:
        """Return why this recipe can be neither sharded nor resumed, or None if it can be both."""
        quantizer_settings = [settings for _, settings in self.quantizers()]
        cause = methods.why_one_process(self.method, [*self.method_settings, *quantizer_settings])
        return f"for the recipe {self.name}, {cause}" if cause else None


def _keep_block_scales(rule: dict[str, Any]) -> None:
    """Make a rule for NVFP4 weights static. A dynamic quantizer derives each block's scale whenever it rounds."""
    settings = rule.get("cfg")
    is_for_weights = "weight_quantizer" in rule["quantizer_name"]
    if is_for_weights and isinstance(settings, dict) and number_format(settings) == "nvfp4":
        # A rule for inputs may share this table.
        rule["cfg"] = settings | {"block_sizes": settings["block_sizes"] | {"type": "static"}}


def resolve_recipe(
    name: str, kv_cache: str | None = None, skip_layers: Sequence[str] = (), method: str | None = None
) -> Recipe:
    recipe = Recipe(name, copy.deepcopy(_load_config(name))).with_kv_cache(kv_cache).skipping(skip_layers)
    methods.check_known(recipe.method, name)
    for settings in recipe.method_settings:
        # Some recipes name a folder under /tmp for ModelOpt's own partial output. Ours goes elsewhere.
        for key in ("export_dir", "checkpoint_dir"):
            (settings.get("layerwise") or {}).pop(key, None)
    method = method or SCHEME_METHODS.get(name)
    return recipe.with_method(method) if method else recipe


def exclusions() -> list[dict[str, Any]]:
    """Return the rules that leave out what engines keep unquantized: heads, routers, towers and convolutions."""
    rules = []
    for rule in QUANT_CFG_CHOICES["fp8"]["quant_cfg"]:
        if rule.get("enable") is False and (rule["quantizer_name"] != "*" or rule.get("parent_class")):
            rules.append(dict(rule))
    rules += [{"quantizer_name": name, "enable": False} for name in _EXCLUDED_NAMES]
    rules += [{"parent_class": name, **ALL_OFF} for name in _EXCLUDED_CLASSES]
    return rules


def builtin_recipe_names() -> list[str]:
    """Return the names of the files in ModelOpt's `ptq` folders. A few are fragments, and not recipes."""
    root = Path(str(files("modelopt_recipes").joinpath("general"))).parent
    names = []
    for tier in ("general", "model_type", "models"):
        for path in sorted((root / tier).glob("**/ptq/*.yaml")):
            names.append(str(path.relative_to(root).with_suffix("")))
    return names


def _load_config(name: str) -> dict[str, Any]:
    if name == NO_QUANTIZATION:
        return {"quant_cfg": [ALL_OFF], "algorithm": None}
    if name in SCHEME_METHODS:
        return {"quant_cfg": [ALL_OFF, *SCHEMES[name].rules(), *exclusions()], "algorithm": None}
    if name in PRESET_ALIASES:
        return dict(QUANT_CFG_CHOICES[PRESET_ALIASES[name]])
    source = RECIPE_ALIASES.get(name, name)
    known = builtin_recipe_names()
    if source not in known and not Path(source).is_file():
        raise unknown_recipe(name, [AUTO, *SHORT_NAMES, *known])
    if source not in known:
        load_recipe_yaml(Path(source))  # It refuses what would hang ModelOpt's reader.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            loaded = load_recipe(source)
    except Exception as error:  # YAML, pydantic and ModelOpt each raise their own.
        raise JobRefused(
            f"ModelOpt cannot read the recipe {name}: {one_line(error)}. Fix the file."
        ) from error
    if not isinstance(loaded, ModelOptPTQRecipe):
        raise JobRefused(
            f"{name} is not a post-training quantization recipe. `clusterq recipes` lists those."
        )
    return dict(loaded.quantize.model_dump())
