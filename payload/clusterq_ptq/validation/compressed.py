"""Reads an export in compressed-tensors' layout, by its config and its tensors, and without that library."""

import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from clusterq_ptq.number_formats import dynamic_round_trip
from clusterq_ptq.storage.checkpoint import Checkpoint, Tensors
from clusterq_ptq.validation.decode import DECODERS, Decoder, scaled
from clusterq_ptq.validation.export import Export

_CONFIG = "config.json"
# The library's leaves, and ModelOpt's for the same things.
_LEAVES = {
    "weight_packed": "weight",
    "weight_global_scale": "weight_scale_2",
    "input_global_scale": "input_scale",
    "k_scale": "k_proj.k_scale",
    "v_scale": "v_proj.v_scale",
}
# By the weights' type, bits and strategy, and the inputs' strategy.
_FORMATS = {
    ("int", 4, "group", None): "W4A16",
    ("int", 8, "channel", None): "W8A16",
    ("int", 8, "channel", "token"): "W8A8",
    ("float", 8, "tensor", "tensor"): "FP8",
    ("float", 8, "channel", "token"): "FP8_DYNAMIC",
    ("float", 8, "block", "group"): "FP8_BLOCK",
    ("float", 4, "tensor_group", "tensor_group"): "NVFP4",
    ("float", 4, "tensor_group", None): "NVFP4A16",
}


def _packed_integers(bits: int, stored: Tensors) -> torch.Tensor:
    """A word holds a row's neighbours from its lowest bits up, each raised by half of its range."""
    octets = stored["weight"].contiguous().view(torch.uint8)
    codes = torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1) if bits == 4 else octets
    return scaled(codes.float().sub_(2 ** (bits - 1)), stored["weight_scale"])


def _int8_by_token(values: torch.Tensor, _: Tensors) -> torch.Tensor:
    return dynamic_round_trip(values, is_float=False)


COMPRESSED_DECODERS = {
    "W4A16": Decoder(partial(_packed_integers, 4), None, ("weight_scale",)),
    "W8A16": Decoder(partial(_packed_integers, 8), None, ("weight_scale",)),
    "W8A8": Decoder(DECODERS["W8A16"].decode, _int8_by_token, ("weight_scale",)),
    "FP8": DECODERS["FP8"],
    "FP8_DYNAMIC": DECODERS["FP8_PER_CHANNEL_PER_TOKEN"],
    "FP8_BLOCK": DECODERS["FP8_PB_WO"],
    "NVFP4": DECODERS["NVFP4"],
    "NVFP4A16": DECODERS["W4A16_NVFP4"],
}


class RenamedCheckpoint(Checkpoint):
    """Gives the tensors under ModelOpt's leaves, so that the rest of the validation knows one set of names."""

    def __init__(self, folder: Path) -> None:
        self.as_stored = stored = Checkpoint(folder)
        self.folder, self.files = folder, stored.files
        self.stored_names = {}
        for key in stored.entries:
            module, _, leaf = key.rpartition(".")
            if leaf != "weight_shape":
                self.stored_names[f"{module}.{_LEAVES[leaf]}" if leaf in _LEAVES else key] = key
        self.entries = {key: stored.entries[name] for key, name in self.stored_names.items()}

    def read(self, keys: Iterable[str]) -> Tensors:
        names = {key: self.stored_names[key] for key in keys}
        stored = self.as_stored.read(names.values())
        tensors = {}
        for key, name in names.items():
            # The library divides by a global scale, where ModelOpt multiplies.
            tensors[key] = 1 / stored[name] if name.endswith("_global_scale") else stored[name]
        return tensors


class _Names:
    """A list of the config. An entry is a name, a pattern after `re:`, or the class Linear."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._whole = set(entries)
        patterns = [f"(?:{entry[3:]})" for entry in self._whole if entry.startswith("re:")]
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def __contains__(self, module: str) -> bool:
        return module in self._whole or "Linear" in self._whole or bool(self._pattern.match(module))


class CompressedExport(Export):
    def __init__(self, files: RenamedCheckpoint, declared: dict[str, Any], device: torch.device) -> None:
        super().__init__(files, {}, _CONFIG, device)
        self._renamed = files
        self._ignored = _Names(declared.get("ignore", ()))
        groups = declared.get("config_groups", {}).values()
        self._groups = [(_Names(group["targets"]), _entry(group)) for group in groups]
        if declared:
            self.config = self._summary(declared)

    def _summary(self, declared: dict[str, Any]) -> dict[str, Any]:
        """Return what the config declares, under ModelOpt's keys."""
        formats = {entry["quant_algo"] for _, entry in self._groups}
        cache = "FP8" if declared.get("kv_cache_scheme") else None
        if len(formats) < 2:
            return {"quant_algo": min(formats, default=None), "kv_cache_quant_algo": cache}
        layers = {}
        for key in self.files.entries:
            if key.endswith(".weight_scale") and (entry := self.declared_format(key)):
                layers[re.sub(r"(?<=\.experts)\..*", "", key.rpartition(".")[0])] = entry
        return {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": cache, "quantized_layers": layers}

    def _declared_format(self, key: str) -> dict[str, Any]:
        module = key.rpartition(".")[0]
        if module in self._ignored:
            return {}
        return next((entry for targets, entry in self._groups if module in targets), {})

    def decoder_of(self, key: str) -> Decoder | None:
        return COMPRESSED_DECODERS.get(self.quant_algo(key) or "")

    def keeps_conv1d_transposed(self, key: str) -> bool:
        return self._renamed.stored_names[key] == key

    def file_problems(self) -> list[str]:
        as_stored = Export(self._renamed.as_stored, self.config, _CONFIG, self._device)
        return [*as_stored.file_problems(), *self._shape_problems()]

    def _shape_problems(self) -> list[str]:
        """The engines take a packed weight's shape from the model, but transformers takes it from here."""
        stored = self._renamed.as_stored
        shapes = stored.read(key for key in stored.entries if key.endswith(".weight_shape"))
        problems = []
        for key, entry in stored.entries.items():
            if not key.endswith(".weight_packed") or entry.dtype != "I32":
                continue
            name = key.removesuffix("packed") + "shape"
            per_word = 8 if self.quant_algo(key) == "W4A16" else 4
            if name not in shapes or shapes[name].tolist() != [entry.shape[0], entry.shape[1] * per_word]:
                problems.append(f"{name} is missing, or is not the weight's shape")
        return problems


def _entry(group: dict[str, Any]) -> dict[str, Any]:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind = weights["type"], weights["num_bits"], weights["strategy"], inputs.get("strategy")
    size = weights.get("group_size") or (weights.get("block_structure") or [None])[0]
    return {"quant_algo": _FORMATS.get(kind, "unknown"), "group_size": size}


def open_compressed_export(folder: Path, device: torch.device) -> CompressedExport:
    declared = json.loads((folder / _CONFIG).read_bytes()).get("quantization_config", {})
    return CompressedExport(RenamedCheckpoint(folder), declared, device)
