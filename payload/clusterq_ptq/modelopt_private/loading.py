"""Building a model without weights, and naming a checkpoint's tensors as the model does."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from modelopt.torch.export import unified_export_hf
from modelopt.torch.quantization.utils.layerwise_calib import LayerActivationCollector
from modelopt.torch.utils import fsdp2_utils
from modelopt.torch.utils.plugins import model_load_utils
from torch import nn

from clusterq_ptq.errors import BadInput, one_line
from clusterq_ptq.weights.checkpoint import Tensors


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
