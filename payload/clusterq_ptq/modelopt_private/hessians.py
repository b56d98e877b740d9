"""The Hessians that ModelOpt's GPTQ and local Hessian gather. It keeps them in objects of its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from modelopt.torch.quantization import model_calib
from modelopt.torch.quantization.utils.calib_utils import GPTQHelper
from torch import nn

from clusterq_ptq.storage.checkpoint import Tensors


def summing_gptq_hessians(
    add_up: Callable[[list[torch.Tensor]], None], device: torch.device
) -> contextlib.AbstractContextManager[Any]:
    """Have GPTQ pass each weight's Hessian and token count to `add_up`, which sums them in place."""

    def sync(helper: Any) -> None:
        # A helper holds the mean over its own tokens, and may hold it on the host.
        tokens = torch.tensor(helper.n_samples, device=device)
        total = helper.hessian.to(device) * helper.n_samples
        add_up([total, tokens])
        helper.n_samples = int(tokens)
        helper.hessian.copy_(total / max(helper.n_samples, 1))

    return patch.object(GPTQHelper, "sync_hessian_across_dp", sync)


class LocalHessians:
    """The blocks of each weight's Hessian. ModelOpt starts them when the weight first gets a token."""

    def __init__(self, part: nn.Module) -> None:
        self._names = {module: name for name, module in part.named_modules()}
        self._part = part
        self._accumulators: dict[str, Any] = {}
        # It adds a weight's inputs, and is there once the Hessians' pass has begun.
        self._capture: Any = None
        self._current = ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        register = model_calib._register_weight_input_hooks
        accumulator_class = model_calib._LocalHessianAccumulator

        def register_and_note(model: Any, names: Any, capture: Any, **options: Any) -> Any:
            def note(quantizer: Any, weight: torch.Tensor, inputs: torch.Tensor) -> None:
                self._current = self._names[quantizer]
                capture(quantizer, weight, inputs)

            self._capture = note
            return register(model, names, note, **options)

        def new_accumulator(*args: Any) -> Any:
            self._accumulators[self._current] = accumulator_class(*args)
            return self._accumulators[self._current]

        with (
            patch.object(model_calib, "_register_weight_input_hooks", register_and_note),
            patch.object(model_calib, "_LocalHessianAccumulator", new_accumulator),
        ):
            yield

    def sums(self) -> Tensors:
        """Return what this rank has, by `quantizer:kind`."""
        sums = {}
        for name, accumulator in self._accumulators.items():
            if (blocks := accumulator.hessian_per_block) is not None:
                sums[f"{name}:blocks"] = blocks
                sums[f"{name}:tokens"] = torch.tensor(float(accumulator.num_samples), device=blocks.device)
        return sums

    def set_sums(self, sums: Tensors) -> None:
        weights: Tensors = {}
        module: Any
        for module in self._part.modules():
            if hasattr(module, "iter_weights_for_calibration"):
                for weight, quantizer in module.iter_weights_for_calibration():
                    weights[self._names[quantizer]] = weight
        for name in {key.partition(":")[0] for key in sums}:
            if name not in self._accumulators:  # Only other ranks had tokens for it.
                weight = weights[name]
                self._capture(self._part.get_submodule(name), weight, weight.new_zeros(1, weight.shape[1]))
            self._accumulators[name].hessian_per_block = sums[f"{name}:blocks"]
            self._accumulators[name].num_samples = int(sums[f"{name}:tokens"])
