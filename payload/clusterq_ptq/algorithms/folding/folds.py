"""The two places that can take the inverse of a scale on some weights' columns: a norm, and another weight's rows."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from clusterq_ptq.algorithms.folding.matrices import Matrix
from clusterq_ptq.modelopt_private.scales import copy_each

_ELEMENTS_AT_ONCE = 2**26


class Fold(ABC):
    """Multiplies the columns of its readers by a scale for each channel, and divides their input by the same."""

    def __init__(self, readers: list[Matrix], sources: torch.Tensor, count: int) -> None:
        self.readers = readers
        # For each channel, the norm's entry or the row that it comes from. Channels with one source share a scale.
        self.sources = sources
        # Each of so many experts has scales of its own.
        self.count = count

    def apply(self, scales: torch.Tensor) -> None:
        """Fold scales of the shape [count, channels]."""
        scales = self._divide_input(scales)
        for reader in self.readers:
            _multiply(reader.weights, scales.expand(len(reader.weights), -1).unsqueeze(1))

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Return all that `apply` changes."""
        return [weight for reader in self.readers for weight in reader.weights] + self._source_tensors()

    @property
    @abstractmethod
    def source_modules(self) -> list[nn.Module]:
        """Return the modules whose output the fold changes."""

    def make_exact(self) -> None:  # noqa: B027
        """Change the source so that folding powers of two rounds nothing. This is for a trial."""

    @abstractmethod
    def _source_tensors(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def _divide_input(self, scales: torch.Tensor) -> torch.Tensor:
        """Divide the source's output, and return what it was really divided by."""


class NormFold(Fold):
    """The norm multiplies by `offset + weight`. Gemma's offset is 1."""

    def __init__(self, readers: list[Matrix], norm: Any, offset: int) -> None:
        super().__init__(readers, torch.arange(len(norm.weight), device=norm.weight.device), 1)
        self._norm = norm
        self._offset = offset

    @property
    def source_modules(self) -> list[nn.Module]:
        return [self._norm]

    def make_exact(self) -> None:
        if self._offset:
            self._norm.weight.zero_()

    def _source_tensors(self) -> list[torch.Tensor]:
        tensors = (self._norm.weight, getattr(self._norm, "bias", None))
        return [tensor.data for tensor in tensors if torch.is_tensor(tensor)]

    def _divide_input(self, scales: torch.Tensor) -> torch.Tensor:
        weight, *biases = self._source_tensors()
        gain = weight.float() + self._offset
        weight.copy_(gain / scales[0] - self._offset)
        # The new gain is rounded to 16 bits. The readers take the ratio that came of it, so that no error is left.
        new_gain = weight.float() + self._offset
        ratios = torch.where(new_gain == 0, scales[0], gain / new_gain)
        for bias in biases:
            bias.copy_(bias / ratios)
        return ratios.unsqueeze(0)


class RowFold(Fold):
    """Each channel grows with a row of another weight, to some power: 1 for `up_proj`, or 2 after a squared ReLU."""

    def __init__(self, reader: Matrix, source: Matrix, rows: torch.Tensor, power: int) -> None:
        super().__init__([reader], rows, len(reader.weights))
        self._source = source
        self._power = power

    @property
    def source_modules(self) -> list[nn.Module]:
        # A stack of experts is both the source and the reader, so its output stays as it is.
        return [] if self._source.modules == self.readers[0].modules else self._source.modules

    def _source_tensors(self) -> list[torch.Tensor]:
        return self._source.weights + self._source.biases

    def _divide_input(self, scales: torch.Tensor) -> torch.Tensor:
        factors = scales.new_ones(self.count, self._source.rows)
        factors[:, self.sources] = scales.pow(-1 / self._power)
        _multiply(self._source.weights, factors.unsqueeze(2))
        _multiply(self._source.biases, factors)
        return scales


def _multiply(tensors: list[torch.Tensor], factors: torch.Tensor) -> None:
    """Multiply each expert's tensor by its factors, which stay in FP32."""
    if not tensors:
        return
    step = max(1, _ELEMENTS_AT_ONCE // tensors[0].numel())
    for start in range(0, len(tensors), step):
        batch = slice(start, start + step)
        copy_each(tensors[batch], torch.stack(tensors[batch]).mul_(factors[batch]))
