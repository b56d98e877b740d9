"""Every use of a name that ModelOpt does not publish.

They are known to hold for the releases in `SUPPORTED`. The tests compare our exports with ModelOpt's own,
tensor for tensor: run them, the slow ones too, before widening the range here and in pyproject.toml.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import modelopt
import torch
from modelopt.torch.export import quant_aware_conversion, quant_utils, unified_export_hf
from modelopt.torch.export.layer_utils import sync_moe_gate_up_amax
from modelopt.torch.export.model_utils import TiedWeightMap
from modelopt.torch.export.registry import ExportContext
from modelopt.torch.models.step3p5.modeling_ptq import _reconstruct_fused_moe_linear
from modelopt.torch.quantization import calib, mode, model_calib, tensor_quant
from modelopt.torch.quantization.nn.modules import tensor_quantizer
from modelopt.torch.quantization.qtensor import NVFP4QTensor, nvfp4_tensor
from modelopt.torch.quantization.utils.layerwise_calib import LayerActivationCollector
from modelopt.torch.utils import fsdp2_utils
from modelopt.torch.utils.plugins import hf_checkpoint_utils, model_load_utils
from packaging.specifiers import SpecifierSet
from torch import nn

from clusterq_ptq.errors import BadInput, JobError, one_line

SUPPORTED = SpecifierSet(">=0.49,<0.50")

Tensors = dict[str, torch.Tensor]


def check_version() -> None:
    if not SUPPORTED.contains(modelopt.__version__, prereleases=True):
        raise JobError(
            f"ModelOpt {modelopt.__version__} is not supported. Install 'nvidia-modelopt{SUPPORTED}'."
        )


# Loading


def build_empty_model(folder: Path, trust_remote_code: bool) -> Any:
    try:
        model = model_load_utils.build_meta_causal_lm(str(folder), trust_remote_code, None)
    except (ValueError, OSError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise BadInput(
                "The model comes with its own code. Read it, then pass --trust-remote-code."
            ) from error
        raise BadInput(
            f"transformers cannot build a causal language model from {folder}: {one_line(error)}."
        ) from error
    return model.requires_grad_(False)


def decoder_layers(model: nn.Module) -> Any:
    """The model's own list of layers; None if ModelOpt does not know where it is."""
    return LayerActivationCollector.get_decoder_layers(model)


@contextlib.contextmanager
def linears_stay_in_the_root_unit() -> Iterator[None]:
    """A lone Linear that ModelOpt makes an FSDP2 unit is exported unpacked, yet declared as quantized."""
    find_units = fsdp2_utils._auxiliary_modules

    def without_linears(*args: Any) -> list[nn.Module]:
        return [unit for unit in find_units(*args) if not isinstance(unit, nn.Linear)]

    with patch.object(fsdp2_utils, "_auxiliary_modules", without_linears):
        yield


class SourceNames:
    """How a checkpoint's tensors are renamed and fused on their way into the model."""

    def __init__(self, model: Any, folder: Path, keys: Iterable[str]) -> None:
        self._plan = model_load_utils._conversion_plan(model)
        known = model.state_dict().keys()
        self.targets: dict[str, str] = {}
        self.unplaced: list[str] = []  # such as an MTP head, which transformers does not build
        used: set[int] = set()
        for key in keys:
            target, _, steps = (
                model_load_utils._resolve_target(self._plan, key) if self._plan else (key, None, [])
            )
            if target in known:
                self.targets[key] = target
                used.update(map(id, steps))
            else:
                self.unplaced.append(key)
        try:
            model_load_utils._check_every_param_sourced(model, set(self.targets.values()))
        except RuntimeError as error:
            raise BadInput(f"The checkpoint in {folder} is incomplete: {one_line(error)}.") from error
        # The export reads these, to undo the renaming and to list what stays unquantized.
        model._weight_conversions = (
            [c for c in self._plan["conversions"] if id(c) in used] if self._plan else []
        )
        model_load_utils.record_unplaced_source_keys(model, str(folder), self.unplaced)
        model._modelopt_carried_over_names = sorted(
            {*self.unplaced, *unified_export_hf.off_index_tensor_names(model)}
        )

    def convert(self, tensors: Tensors) -> Tensors:
        return dict(model_load_utils._convert_keys(self._plan, tensors)) if self._plan else tensors


# Calibrating


def needs_activations(module: nn.Module) -> bool:
    return bool(model_calib._needs_activation_forward_for_max_calib(module))


def start_observing(module: nn.Module) -> None:
    """Quantizers measure what passes through them, and leave it unchanged."""
    model_calib.enable_stats_collection(module)


def measure_with(
    quantizer: Any, measure: Callable[[torch.Tensor], torch.Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """Has a quantizer with one maximum for the whole tensor get it from `measure`. Others are left alone."""
    calibrator = quantizer._calibrator
    if quantizer.axis is not None or quantizer.is_static_block_quant or calibrator is None:
        return contextlib.nullcontext()

    def collect(values: torch.Tensor) -> None:
        so_far, now = calibrator._calib_amax, measure(values)
        calibrator._calib_amax = now if so_far is None else torch.maximum(so_far, now)

    return patch.object(calibrator, "collect", collect)


def observed_maximum(quantizer: Any) -> torch.Tensor | None:
    return getattr(quantizer._calibrator, "_calib_amax", None)


def set_observed_maximum(quantizer: Any, maximum: torch.Tensor) -> None:
    quantizer._calibrator._calib_amax = maximum


def finish_calibration(module: nn.Module, stage: dict[str, Any]) -> None:
    """Run a recipe's method on a module whose activations have been observed already."""
    ((name, settings),) = mode.get_modelike_from_algo_cfg(stage)
    descriptor = mode.CalibrateModeRegistry[name]
    arguments = descriptor.config_class(**settings).model_dump()
    for consumed in ("method", "layerwise", "moe_calib_experts_ratio"):
        arguments.pop(consumed, None)
    if calibrate := type(descriptor)._calib_func:
        calibrate(module, forward_loop=lambda _: None, **arguments)
    reset_calibrators(module)


def reset_calibrators(module: nn.Module) -> None:
    """Their tensors are no buffers, so they would stay on the device.

    That of MSE also points back at its quantizer. Packing copies the pair for each expert, and only the
    garbage collector could free those cycles, so it has to go before that.
    """
    for child in module.modules():
        if isinstance(child, tensor_quantizer.TensorQuantizer):
            child._calibrator = calib.MaxCalibrator(child.num_bits, child.axis, child.unsigned)


# Exporting


class Packer:
    """The steps of `export_hf_checkpoint`, for one part of a model at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        dtype = unified_export_hf._resolve_export_dtype(model, None)
        self._context = ExportContext(model=model, dtype=dtype, model_type=model.config.model_type)
        # Taken now, while every layer still has its quantizers.
        self._quant_config = quant_utils.get_quant_config(model)
        self._kv_format = quant_utils._get_kv_cache_postprocess_config(self._quant_config["quantization"])
        self._hub_config = unified_export_hf._revert_quant_config_names_best_effort(model, self._quant_config)

    def pack(self, part: nn.Module, prefix: str, probe: Callable[[], object]) -> Tensors:
        """The part's tensors as the export names and stores them. `probe` runs a few tokens through it."""
        context = self._context
        unified_export_hf._prepare_moe_inputs(part, context.dtype, False, context.model_type)
        # Servers fuse linears that read the same input, such as q, k and v, so those must share scales.
        sharing, _ = unified_export_hf.collect_shared_input_modules(part, probe)
        unified_export_hf._fuse_shared_input_modules(part, sharing)
        sync_moe_gate_up_amax(part, context.model_type)
        for name, module in part.named_modules(prefix=prefix.rstrip(".")):
            unified_export_hf._dispatch_export_handler(name, module, context)
        _reconstruct_fused_moe_linear(part)
        tensors = quant_utils.postprocess_state_dict(
            part.state_dict(prefix=prefix), 448, self._kv_format, tied_map=TiedWeightMap(self._model)
        )
        return dict(
            quant_aware_conversion.revert_weight_conversion_quant_aware(
                self._model, tensors, unmatched_merges=[]
            )
        )

    def write_side_files(self, source: Path, folder: Path) -> None:
        """The configs, the tokenizer, and whatever else the source holds beside its weights."""
        unified_export_hf.save_non_weight_artifacts(self._model, folder)
        unified_export_hf._write_hf_export_config(self._model, self._hub_config, folder)
        hf_checkpoint_utils.copy_off_index_safetensors(source, folder)


# Kernels


@contextlib.contextmanager
def replace_nvfp4_packing(
    encode: Callable[..., torch.Tensor], block_maxima: Callable[..., torch.Tensor]
) -> Iterator[None]:
    with (
        patch.object(NVFP4QTensor, "_cast_fp4", staticmethod(encode)),
        patch.object(nvfp4_tensor, "reduce_block_amax", block_maxima),
    ):
        yield


@contextlib.contextmanager
def replace_block_kernels(
    dynamic: Callable[..., torch.Tensor], static: Callable[..., torch.Tensor]
) -> Iterator[None]:
    with (
        patch.object(tensor_quant, "dynamic_block_quantize_op", dynamic),
        patch.object(tensor_quantizer, "static_blockwise_fp4_fake_quant", static),
    ):
        yield
