"""Rounds keys and values as an engine does when it stores them in the export's KV cache."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from modelopt.torch.quantization.nn import QuantModuleRegistry, TensorQuantizer
from torch import nn

from clusterq_ptq.number_formats import nvfp4_round_trip, round_e4m3
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.validation.export import Export

_RoundTrip = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _fp8_round_trip(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return round_e4m3(values / scale) * scale


# What keys and values go through, by `kv_cache_quant_algo`. These are all the formats that ModelOpt exports.
_FORMATS: dict[str, tuple[_RoundTrip, _RoundTrip]] = {
    "FP8": (_fp8_round_trip, _fp8_round_trip),
    "NVFP4": (nvfp4_round_trip, nvfp4_round_trip),
    "NVFP4_AFFINE": (nvfp4_round_trip, nvfp4_round_trip),
    "FP8_K_NVFP4_V": (_fp8_round_trip, nvfp4_round_trip),
}


class KvCache:
    """The formats and scales come from the files. ModelOpt only shows where keys and values pass.

    Its version of an attention module sends them through two quantizers, after the rotary embedding.
    Those are switched off here, and a hook on each does the rounding.
    """

    def __init__(self, skeleton: Skeleton, export: Export) -> None:
        self._export, self._device = export, skeleton.device
        self._rename = skeleton.names.export_renaming()
        self._hooks: dict[nn.Module, Callable[..., torch.Tensor]] = {}
        declared = export.config.get("kv_cache_quant_algo")
        if not declared:
            return
        for name, attention in attention_modules(skeleton.model).items():
            # Given one format, an engine uses it in every layer, even those that the recipe left out.
            quant_algo = self._quant_algo_of_layer(name) if declared == "MIXED_PRECISION" else declared
            if quant_algo:
                for_keys, for_values = _FORMATS[quant_algo]
                self._hooks[attention.get_submodule("k_bmm_quantizer")] = self._hook(name, "k", for_keys)
                self._hooks[attention.get_submodule("v_bmm_quantizer")] = self._hook(name, "v", for_values)

    @property
    def is_quantized(self) -> bool:
        return bool(self._hooks)

    @contextlib.contextmanager
    def rounding(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for quantizer, hook in self._hooks.items():
                stack.enter_context(quantizer.register_forward_hook(hook))
            yield

    def _quant_algo_of_layer(self, name: str) -> str | None:
        layers = self._export.config["kv_cache_quantized_layers"]
        entry = layers.get(name) or layers.get(self._rename(name))
        return str(entry["quant_algo"]) if entry else None

    def _hook(self, name: str, side: str, round_trip: _RoundTrip) -> Callable[..., torch.Tensor]:
        # The `_cast` formats export no scale, and an engine then takes 1.
        scale = self._read(f"{name}.{side}_proj.{side}_scale", default=1.0)
        bias = self._read(f"{name}.{side}_proj.{side}_bias", default=0.0)
        return partial(_round_states, round_trip, scale, bias)

    def _read(self, name: str, default: float) -> torch.Tensor:
        files = self._export.files
        for key in (self._rename(name), name):
            if key in files.entries:
                return files.read([key])[key].to(self._device, torch.float32, copy=True)
        return torch.tensor(default, device=self._device)


def _round_states(
    round_trip: _RoundTrip,
    scale: torch.Tensor,
    bias: torch.Tensor,
    _quantizer: nn.Module,
    _inputs: object,
    states: torch.Tensor,
) -> torch.Tensor:
    return (round_trip(states.float() - bias, scale) + bias).to(states.dtype)


def attention_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Convert the attention modules that ModelOpt came to know while it quantized, and return them by name."""
    converted = {}
    for name, module in list(model.named_modules()):
        if not type(module).__name__.endswith("Attention") or module not in QuantModuleRegistry:
            continue
        QuantModuleRegistry.convert(module)
        for child in module.modules():
            if isinstance(child, TensorQuantizer):
                child.disable()
        if hasattr(module, "k_bmm_quantizer"):
            converted[name] = module
    return converted
