"""Packing one part of a model at a time, as ModelOpt's export packs the whole."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelopt.torch.export import quant_aware_conversion, quant_utils, unified_export_hf
from modelopt.torch.export.layer_utils import sync_moe_gate_up_amax
from modelopt.torch.export.model_utils import TiedWeightMap
from modelopt.torch.export.registry import ExportContext
from modelopt.torch.models.step3p5.modeling_ptq import _reconstruct_fused_moe_linear
from modelopt.torch.utils.plugins import hf_checkpoint_utils
from torch import nn

from clusterq_ptq.modelopt_private.source_names import is_reversible
from clusterq_ptq.weights.checkpoint import Tensors


class Packer:
    """The steps of `export_hf_checkpoint`, for one part of a model at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        dtype = unified_export_hf._resolve_export_dtype(model, None)
        self._context = ExportContext(model=model, dtype=dtype, model_type=model.config.model_type)
        self._reversible = is_reversible(model)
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
        if not self._reversible:
            return dict(tensors)
        return dict(
            quant_aware_conversion.revert_weight_conversion_quant_aware(
                self._model, tensors, unmatched_merges=[]
            )
        )

    def write_configs(self, source: Path, folder: Path) -> None:
        """As in its own export, ModelOpt also copies what it can of the source's other files."""
        unified_export_hf.save_non_weight_artifacts(self._model, folder)
        unified_export_hf._write_hf_export_config(self._model, self._hub_config, folder)
        hf_checkpoint_utils.copy_off_index_safetensors(source, folder)
