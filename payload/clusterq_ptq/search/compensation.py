"""Predicts what is left of a rounding error once GPTQ has made up for it, without running GPTQ.

GPTQ rounds a weight's columns one at a time, and moves each column's error onto those that are still to
come, as far as their inputs can stand in for its own. So an error only meets the part of its input that the
later inputs do not predict: the residual of a regression. A Cholesky factor of the inputs' Hessian gives all
those residuals at once. Multiplied with the error of plain rounding, they give the error of GPTQ.
"""

import math

import torch

from clusterq_ptq.runtime.collectives import sum_across_ranks
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.spec.chunks import WIDEST_PRICED_BLOCK

# Of the Hessian's median diagonal entry, and of each entry itself.
_DAMPING, _OWN_DAMPING = 0.1, 1e-3
_MOST_LEVERAGE = 0.95


def residuals(inputs: torch.Tensor, ranks: Ranks, share_of_tokens: float) -> torch.Tensor:
    """Return the residuals of this rank's [tokens, width] inputs. This is a collective.

    `share_of_tokens` is how many tokens all the ranks have here, against those that GPTQ will get.
    """
    result = torch.empty_like(inputs)
    blocks = math.ceil(inputs.shape[1] / WIDEST_PRICED_BLOCK)
    for block, out in zip(inputs.tensor_split(blocks, 1), result.tensor_split(blocks, 1), strict=True):
        _write_residuals(block, out, ranks, share_of_tokens)
    return result


def _write_residuals(block: torch.Tensor, out: torch.Tensor, ranks: Ranks, share_of_tokens: float) -> None:
    """No more than three FP32 copies of the block, or of its Hessian, are alive at once."""
    values = block.float()
    hessian = values.T @ values
    sum_across_ranks(ranks, [hessian])
    diagonal = hessian.diagonal()
    diagonal.mul_(1 + _OWN_DAMPING).add_(_DAMPING * diagonal.median() + 1e-20)
    # GPTQ takes the largest inputs first, so here, where each is predicted from those before it, they are last.
    order = diagonal.argsort()
    factor = torch.linalg.cholesky_ex(hessian[order][:, order]).L
    del hessian, diagonal
    whitened = torch.linalg.solve_triangular(factor.T, values[:, order], upper=True, left=False)
    del values

    # A regression flatters the tokens that it was fitted on, each by its leverage. Undoing that once
    # gives the residual of new text under this fit, and half as much gives that under a perfect one.
    squares = whitened.square()
    leverage = squares.cumsum(1).sub_(squares).clamp_(max=_MOST_LEVERAGE)
    del squares
    flattery = leverage.neg_().add_(1).pow_((1 + share_of_tokens) / 2)
    out[:, order] = whitened.mul_(factor.diagonal()).div_(flattery).to(out.dtype)
