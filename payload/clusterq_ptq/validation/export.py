"""Reads an exported checkpoint as a server would: by its config and its tensors."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import translate
from functools import cache, partial
from typing import Any

import torch

from clusterq_ptq.storage.checkpoint import INDEX, Checkpoint, Tensors
from clusterq_ptq.validation.decode import (
    DECODERS,
    FP8_SQUARE,
    LOW_RANK_LEAVES,
    Decoder,
    InputRounding,
    fp8_squares,
)

_SCALE_LEAVES = ("weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", *LOW_RANK_LEAVES)
_PACKED_DTYPES = ("U8", "I8", "F8_E4M3")
# Stacked experts are decoded in pieces of about this many weights, since decoding gives 32 bits.
_WEIGHTS_A_PIECE = 2**26


class Export:
    """An export's tensors, with what its config declares of them. This class reads ModelOpt's layout."""

    def __init__(
        self, files: Checkpoint, config: dict[str, Any], config_name: str, device: torch.device
    ) -> None:
        self.files = files
        self.config = config  # The declared formats, under ModelOpt's keys. It is empty if there are none.
        self.config_name = config_name  # The file that declares them.
        self._device = device
        excluded = self.config.get("exclude_modules") or []
        self._excluded = re.compile("|".join(map(translate, excluded)) or "(?!)")
        self.declared_format = cache(self._declared_format)

    def file_problems(self) -> list[str]:
        """Return what is wrong with the index and with config.json."""
        problems = []
        index, config = self.files.folder / INDEX, self.files.folder / "config.json"
        if index.exists():
            listed = json.loads(index.read_bytes())["weight_map"]
            held = {key: entry.file.name for key, entry in self.files.entries.items()}
            if listed != held:
                problems.append(f"{INDEX} does not list the tensors that the files hold")
        if self.config and config.exists() and "quantization_config" not in json.loads(config.read_bytes()):
            problems.append("config.json has no quantization_config")
        return problems

    def is_packed(self, key: str) -> bool:
        entries = self.files.entries
        return entries[key].dtype in _PACKED_DTYPES or f"{key}_scale" in entries

    def keeps_conv1d_transposed(self, key: str) -> bool:
        """Say whether this weight, if it is a Conv1D's, is stored as [in, out]."""
        return True

    def _declared_format(self, key: str) -> dict[str, Any]:
        """Return what the config declares for a weight, with `quant_algo`. It is empty for an unquantized one."""
        module = key.rpartition(".")[0]
        if self.config.get("quant_algo") != "MIXED_PRECISION":
            is_quantized = self.config.get("quant_algo") and not self._excluded.match(module)
            return self.config if is_quantized else {}
        while module and module not in self.config["quantized_layers"]:  # experts are listed as one group
            module = module.rpartition(".")[0]
        return dict(self.config["quantized_layers"][module]) if module else {}

    def quant_algo(self, key: str) -> str | None:
        return self.declared_format(key).get("quant_algo")

    def decoder_of(self, key: str) -> Decoder | None:
        """Return how to decode a packed weight, or None if it cannot be decoded."""
        quant_algo = self.quant_algo(key) or ""
        side = self.declared_format(key).get("group_size")
        if quant_algo == "FP8_PB_WO" and side and side != FP8_SQUARE:
            return replace(DECODERS[quant_algo], decode=partial(fp8_squares, side), round_input=None)
        return DECODERS.get(quant_algo)

    def input_rounding(self, key: str) -> InputRounding | None:
        """Return what a server does to this weight's input, if anything."""
        decoder = self.decoder_of(key)
        if not decoder or ("input_scale" in decoder.scales and "input_scale" not in self.scale_keys(key)):
            return None
        return decoder.round_input

    def scale_keys(self, key: str) -> dict[str, str]:
        stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
        return {leaf: stem + leaf for leaf in _SCALE_LEAVES if stem + leaf in self.files.entries}

    def stored(self, keys: Iterable[str]) -> dict[str, Tensors]:
        """Read each weight with its scales, which are named by the last part of their keys."""
        groups = {}
        all_keys: list[str] = []
        for key in keys:
            groups[key] = {"weight": key}
            if self.is_packed(key):
                groups[key] |= self.scale_keys(key)
            all_keys += groups[key].values()
        tensors = self.files.read(all_keys)
        stored = {}
        for key, group in groups.items():
            stored[key] = {leaf: tensors[name] for leaf, name in group.items()}
        return stored

    def decode(self, key: str, stored: Tensors) -> torch.Tensor:
        """Return the values by which a server multiplies. For a smoothed weight, the input's scaling is not undone."""
        if not self.is_packed(key):
            return stored["weight"].to(self._device)
        decoder = self.decoder_of(key)
        assert decoder, f"{key} cannot be decoded"
        tensors = {leaf: tensor.to(self._device) for leaf, tensor in stored.items()}
        return decoder.decode(tensors) if key.endswith(".weight") else decoder.decode_stack(tensors)

    def decode_in_pieces(self, key: str, stored: Tensors) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield a weight's values with their place in it. Only quantized, stacked experts come in several pieces."""
        weight = stored["weight"]
        if key.endswith(".weight") or not self.is_packed(key):
            yield slice(None), self.decode(key, stored)
            return
        experts = len(weight)
        step = max(1, _WEIGHTS_A_PIECE // weight[0].numel())
        for start in range(0, experts, step):
            # The last piece is open-ended, so that a stack with too few experts does not fit its place.
            place = slice(start, start + step if start + step < experts else None)
            piece = {leaf: tensor[place] if tensor.dim() else tensor for leaf, tensor in stored.items()}
            yield place, self.decode(key, piece)
