"""SmoothQuant moves part of each input channel's range into the weights, so it needs each channel's maximum."""

import contextlib
from collections.abc import Iterator
from typing import Any

from modelopt.torch.quantization.utils import is_quantized_linear

from clusterq_ptq.algorithms.maximum import Maximum


class SmoothQuant(Maximum):
    @contextlib.contextmanager
    def observe(self) -> Iterator[None]:
        for linear in filter(is_quantized_linear, self.module.modules()):
            quantizer: Any = linear.input_quantizer
            if quantizer.is_enabled and quantizer.axis is None:
                quantizer.axis = -1
        with super().observe():
            yield
