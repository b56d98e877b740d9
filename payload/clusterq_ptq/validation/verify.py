"""Holds the tensors of the export against those of the source."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

import torch

from clusterq_ptq.recipe import Recipe
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.errors import is_machine_fault
from clusterq_ptq.storage.checkpoint import Tensors
from clusterq_ptq.validation.export import Export
from clusterq_ptq.validation.findings import Findings, WeightError
from clusterq_ptq.validation.matching import Matching

_LAYER = re.compile(r".*?\.\d+(?=\.)")
_SCALE = re.compile(r"_scale(_2)?$")
_FITTING_ROUNDS = 3
# A weight is rounded to 16 bits once for its rows' scales and once for its columns'.
_ROUNDING_OF_FOLDS = 0.02


def layer_of(name: str) -> str:
    """Return the name up to its first number, or its module if it has none."""
    match = _LAYER.match(name)
    return match[0] if match else name.rpartition(".")[0]


class Verifier:
    """Holds each tensor of the source against what the export has for it, a layer at a time."""

    def __init__(self, skeleton: Skeleton, export: Export, recipe: Recipe) -> None:
        self.findings = Findings()
        self._source = source = skeleton.source
        self._export, self._linears = export, skeleton.linear_keys()
        # AWQ moves a scale for each input channel from the weights into the norm before them.
        self._folds_scales = recipe.folds_scales or "awq" in recipe.method or "svdquant" in recipe.method
        # Ours also moves them into the rows of other weights, and scales the columns of routers.
        self._folds_into_rows = recipe.folds_scales
        self._quantizes_inputs = any("input_q" in pattern for pattern, _ in recipe.quantizers())
        self._matching = Matching(skeleton, export.files.entries)
        self._tied = _ties_embeddings(source.folder)
        self.layers: dict[str, list[str]] = defaultdict(list)
        for key in source.entries:
            self.layers[layer_of(key)].append(key)
        self._scales = defaultdict(list)
        for key in export.files.entries:
            if _SCALE.search(key) and key not in source.entries:
                self._scales[layer_of(key)].append(key)
                self.layers.setdefault(layer_of(key), [])

    def check_files(self) -> None:
        self.findings.check_side_files(self._source.folder, self._export.files.folder)
        self.findings.problems += self._export.file_problems()

    def check_layer(self, layer: str) -> None:
        scales = self._scales[layer]
        # The sign of an INT4 group's scale decides on which side the one level more lies.
        signed = {key for key in scales if self._export.quant_algo(key) == "W4A16"}
        self.findings.check_scales(self._export.files.read(scales), signed)
        keys = self.layers[layer]
        stored = self._matching.stored(self._export, keys)
        for key, original in self._source.read(keys).items():
            self.findings.tensors_checked += 1
            if parts := self._matching.parts[key]:
                for part, piece in zip(parts, self._matching.expected(key, original), strict=True):
                    if problem := self._check_tensor(part, piece, stored[part]):
                        self.findings.problems.append(f"{part} {problem}")
            elif not (self._tied and key.endswith("lm_head.weight")):
                self.findings.problems.append(f"{key} is missing")

    def _check_tensor(self, key: str, original: torch.Tensor, stored: Tensors) -> str | None:
        """Return the tensor's problem, if it has one. So do the three methods below."""
        if not self._export.is_packed(key) or stored["weight"].dtype == original.dtype:
            return self._check_unquantized(key, original, stored["weight"])
        quant_algo, decoder = self._export.quant_algo(key), self._export.decoder_of(key)
        if quant_algo is None:
            return f"is quantized, but {self._export.config_name} says that it is not"
        if decoder is None:
            self.findings.undecoded.add(quant_algo)
            return None
        missing = [leaf for leaf in decoder.scales if leaf not in stored]
        problem = self._check_missing(key, quant_algo, missing)
        return problem or self._check_decoded(key, quant_algo, original, stored)

    def _check_unquantized(self, key: str, original: torch.Tensor, weight: torch.Tensor) -> str | None:
        if key in self._linears and self._export.quant_algo(key):
            return f"is not quantized, but {self._export.config_name} says that it is"
        if weight.shape != original.shape:
            return f"has shape {list(weight.shape)}, not {list(original.shape)}"
        # Loading casts to the config's type, and a few weights are kept wider than the source has them.
        if torch.equal(weight, original.to(weight.dtype)):
            return None
        if self._folds_scales and (weight.dim() < 2 or key.endswith("bias")):
            return None if weight.isfinite().all() else "is not finite"
        if self._folds_into_rows and _differs_only_by_scales(weight.float(), original.float()):
            return None
        return "is not quantized, yet differs from the source or holds NaN"

    def _check_missing(self, key: str, quant_algo: str, scales: list[str]) -> str | None:
        # ModelOpt declares FP8 also where a recipe quantizes the weight alone. For an expert that is not to be
        # told from a lost scale, which servers turn into NaN.
        lacks_only_fp8_input_scale = quant_algo == "FP8" and scales == ["input_scale"]
        needs_input_scale = ".experts." in key and self._quantizes_inputs
        if lacks_only_fp8_input_scale and not needs_input_scale:
            return None
        return f"has no {scales[0]}" if scales else None

    def _check_decoded(
        self, key: str, quant_algo: str, original: torch.Tensor, stored: Tensors
    ) -> str | None:
        squared_error = squared_norm = 0.0
        try:
            for place, decoded in self._export.decode_in_pieces(key, stored):
                if decoded.shape != original[place].shape:
                    return f"decodes to shape {list(decoded.shape)}, not {list(original[place].shape)}"
                expected = original[place].to(decoded.device, torch.float32)
                squared_error += _squared_norm(self._unsmoothed(decoded, expected, stored).sub_(expected))
                squared_norm += _squared_norm(expected)
        except (RuntimeError, ValueError) as error:
            if is_machine_fault(error):
                raise
            return f"does not fit its scales as {quant_algo}"
        if not math.isfinite(squared_error):
            return "decodes to values that are not finite"
        self.findings.errors.append(WeightError(key, quant_algo, squared_error, squared_norm))
        return None

    def _unsmoothed(self, decoded: torch.Tensor, original: torch.Tensor, stored: Tensors) -> torch.Tensor:
        """Put back the scale for each input channel that was moved out of the weight, if one was."""
        if "pre_quant_scale" in stored:
            decoded *= stored["pre_quant_scale"].to(decoded.device)
        elif self._folds_scales:
            _undo_scales(decoded, original, of_rows_too=self._folds_into_rows)
        return decoded


def _undo_scales(scaled: torch.Tensor, original: torch.Tensor, *, of_rows_too: bool) -> None:
    """Folded scales are not in the files, so each column and row gets the one that fits best, by least squares."""
    dims = (-2, -1) * _FITTING_ROUNDS if of_rows_too else (-2,)
    for dim in dims:
        squares = scaled.square().sum(dim, keepdim=True).clamp(min=1e-30)
        scaled *= (scaled * original).sum(dim, keepdim=True) / squares


def _differs_only_by_scales(weight: torch.Tensor, original: torch.Tensor) -> bool:
    unscaled = weight.clone()
    _undo_scales(unscaled, original, of_rows_too=True)
    return bool(torch.dist(unscaled, original) <= _ROUNDING_OF_FOLDS * original.norm())


def _squared_norm(matrix: torch.Tensor) -> float:
    """Sum the squares row by row, which needs no second copy of the matrix."""
    return float(torch.linalg.vector_norm(matrix, dim=1).square().sum())


def _ties_embeddings(folder: Path) -> bool:
    config = json.loads((folder / "config.json").read_bytes())
    # A config leaves the key out when it has transformers' old default, which is to tie.
    in_text_config = config.get("text_config", {}).get("tie_word_embeddings", True)
    return bool(config.get("tie_word_embeddings", in_text_config))
