"""Packing one part of a model at a time, as ModelOpt's export packs the whole."""

import contextlib
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from modelopt.torch.export import quant_utils, unified_export_hf
from modelopt.torch.export.layer_utils import sync_moe_gate_up_amax
from modelopt.torch.export.model_utils import TiedWeightMap
from modelopt.torch.export.registry import ExportContext
from modelopt.torch.models.step3p5.modeling_ptq import _reconstruct_fused_moe_linear
from torch import nn

from clusterq_ptq.linears import conv1d_weights, turn_conv1d_weights
from clusterq_ptq.modelopt_private.expert_packing import pack_experts
from clusterq_ptq.modelopt_private.experts import stacks_in
from clusterq_ptq.modelopt_private.source_names import with_source_names
from clusterq_ptq.number_formats import E4M3_MAX
from clusterq_ptq.storage.checkpoint import Tensors


class ModelOptPacker:
    """Takes the steps of `export_hf_checkpoint`, for one part of a model at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        dtype = unified_export_hf._resolve_export_dtype(model, None)
        self._context = ExportContext(model=model, dtype=dtype, model_type=model.config.model_type)
        self._conv1d_weights = conv1d_weights(model)
        # Taken now, while every layer still has its quantizers.
        self._quant_config = quant_utils.get_quant_config(model)
        self._kv_format = quant_utils._get_kv_cache_postprocess_config(self._quant_config["quantization"])
        self.declared = unified_export_hf._revert_quant_config_names_best_effort(model, self._quant_config)

    def pack(self, part: nn.Module, prefix: str, probe: Callable[[], object]) -> Tensors:
        """Return the part's tensors as the export names and stores them. `probe` runs a few tokens through it."""
        context = self._context
        unified_export_hf._prepare_moe_inputs(part, context.dtype, False, context.model_type)
        # Servers fuse linears that read the same input, such as q, k and v, so those must share scales.
        with _hiding_expert_quantizers(part):
            sharing, _ = unified_export_hf.collect_shared_input_modules(part, probe)
            unified_export_hf._fuse_shared_input_modules(part, sharing)
        experts = pack_experts(part, prefix, context.dtype)
        sync_moe_gate_up_amax(part, context.model_type)
        for name, module in part.named_modules(prefix=prefix.rstrip(".")):
            unified_export_hf._dispatch_export_handler(name, module, context)
        _reconstruct_fused_moe_linear(part)
        tensors = quant_utils.postprocess_state_dict(
            part.state_dict(prefix=prefix) | experts,
            E4M3_MAX,  # ModelOpt's own export divides the cache's maxima by this.
            self._kv_format,
            tied_map=TiedWeightMap(self._model),
        )
        return with_source_names(self._model, turn_conv1d_weights(tensors, self._conv1d_weights))


@contextlib.contextmanager
def _hiding_expert_quantizers(part: nn.Module) -> Iterator[None]:
    """ModelOpt saves, switches off and restores every quantizer for a probe. One will do for a whole stack."""
    with contextlib.ExitStack() as hidden:
        for stack in stacks_in(part):
            hidden.enter_context(stack.with_quantizers([stack.quantizers[0]] * len(stack.quantizers)))
        yield


def export_whole(model: Any, folder: Path, conv1d: Container[str]) -> dict[str, Any] | None:
    """Run ModelOpt's own export. Rank 0 returns the content of hf_quant_config.json, and does not write it."""
    declared: list[dict[str, Any] | None] = []
    pack = unified_export_hf._export_transformers_checkpoint

    def pack_and_turn(*args: Any, **kwargs: Any) -> tuple[Tensors, dict[str, Any]]:
        tensors, config = pack(*args, **kwargs)
        return turn_conv1d_weights(tensors, conv1d), config

    def keep_config(_: Any, config: dict[str, Any] | None, __: Path) -> None:
        declared.append(config)

    with (
        patch.object(unified_export_hf, "_export_transformers_checkpoint", pack_and_turn),
        patch.object(unified_export_hf, "_write_hf_export_config", keep_config),
    ):
        unified_export_hf.export_hf_checkpoint(model, export_dir=folder)
    return declared[0] if declared else None
