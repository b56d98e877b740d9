"""The sums over tokens from which a weight is fitted. They add up across batches and across ranks."""

import contextlib
import math
from collections.abc import Iterator

import torch

from clusterq_ptq.runtime.collectives import sum_across_ranks
from clusterq_ptq.runtime.ranks import Ranks

_STRIPS, _NARROWEST_STRIP = 6, 128
_LARGEST_TOKEN = 8  # times the geometric mean of the tokens' sizes


class Statistics:
    """The Hessian X'X of each weight in a batch and, for a method that corrects them, X' times an aim.

    The aim is what the weight's outputs lack, if `aims_at_outputs`. Otherwise it is what its inputs lack of the
    original model's, which is the narrower of the two for most weights. It is summed apart for the even and the
    odd tokens, so that what they agree on can be told from noise.
    """

    def __init__(
        self, count: int, width: int, device: torch.device, aim_width: int = 0, aims_at_outputs: bool = False
    ) -> None:
        self.hessian = torch.zeros(count, width, width, device=device)
        self.aim = torch.zeros(2, count, width, aim_width, device=device) if aim_width else None
        self.aims_at_outputs = aims_at_outputs
        self.tokens = torch.zeros(count, device=device)
        step = max(_NARROWEST_STRIP, math.ceil(width / _STRIPS))
        self._strips = [slice(start, start + step) for start in range(0, width, step)]

    def add(self, inputs: torch.Tensor, aim: torch.Tensor | None = None) -> None:
        """Add [count, tokens, width] inputs in FP32. With a smaller count, they belong to the first weights."""
        count = len(inputs)
        token_weights = _taming_outliers(inputs)
        inputs = inputs * token_weights
        with tensor_cores():
            # The Hessian is symmetric, so each strip of its rows starts at the diagonal.
            for strip in self._strips:
                onwards = slice(strip.start, None)
                self.hessian[:count, strip, onwards].baddbmm_(inputs[..., strip].mT, inputs[..., onwards])
            if self.aim is not None and aim is not None:
                aim = aim * token_weights
                for half, sums in enumerate(self.aim):
                    sums[:count].baddbmm_(inputs[:, half::2].mT, aim[:, half::2])

    def combine(self, ranks: Ranks) -> None:
        """Sum the ranks' statistics, and fill in the Hessian's lower half. This is a collective."""
        sums = [self.hessian, self.tokens] if self.aim is None else [self.hessian, self.tokens, self.aim]
        sum_across_ranks(ranks, sums)
        for strip in self._strips:
            self.hessian[:, strip.stop :, strip] = self.hessian[:, strip, strip.stop :].mT

    def pull(self, weights: torch.Tensor, rows: slice) -> torch.Tensor:
        """Return X' times what these rows' outputs lack, for each half. `weights` is [count, columns, rows]."""
        assert self.aim is not None
        return self.aim[..., rows] if self.aims_at_outputs else self.aim @ weights


def _taming_outliers(inputs: torch.Tensor) -> torch.Tensor:
    """Return a weight for each token that cuts the largest down to a few times the usual size.

    A model may give its first token activations a thousand times the others'. Unchecked, the solver would
    spoil every other token's output to get that one right.
    """
    sizes = inputs.norm(dim=2, keepdim=True)
    is_real = sizes > 0
    logarithms = torch.where(is_real, sizes.log(), 0)
    usual = (logarithms.sum(1, keepdim=True) / is_real.sum(1, keepdim=True)).exp()
    return torch.where(is_real, _LARGEST_TOKEN * usual / sizes, 1).clamp_(max=1)


@contextlib.contextmanager
def tensor_cores() -> Iterator[None]:
    """Allow TF32, which holds a 16-bit activation exactly and is many times faster on a GPU."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
