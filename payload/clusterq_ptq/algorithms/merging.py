"""Combines statistics that not every rank has, such as those of an expert that got no token there."""

import math

import torch
import torch.distributed as dist

from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.spec.errors import JobError
from clusterq_ptq.storage.checkpoint import Tensors


def merge_sums(ranks: Ranks, own: Tensors) -> Tensors:
    """Return the sum over the ranks for every name that any of them has. This is a collective."""
    return _merge(ranks, own, dist.ReduceOp.SUM)


def merge_maxima(ranks: Ranks, own: Tensors) -> Tensors:
    """Return the largest magnitudes over the ranks, with NaN as infinity. This is a collective."""
    return _merge(ranks, own, dist.ReduceOp.MAX)


def require_finite(statistics: Tensors, prefix: str) -> None:
    """Refuse merged statistics that hold NaN or infinity. Each is named by its layer and one more word."""
    values = [value.flatten() for value in statistics.values()]
    if not values or torch.cat(values).isfinite().all():
        return
    name = min(name for name, value in statistics.items() if not value.isfinite().all())
    raise JobError(
        f"The unquantized model gives NaN or infinity at {prefix}{name.rpartition('.')[0]}.",
        "Check the checkpoint; if its dtype is float16, try bfloat16 in config.json.",
        said_by_rank_zero=True,
    )


def _merge(ranks: Ranks, own: Tensors, operation: dist.ReduceOp.RedOpType) -> Tensors:
    """The ranks agree on the names and shapes, and then reduce one flat tensor, with zeros for what they lack."""
    if ranks.world_size == 1:
        return own
    layout: dict[str, tuple[torch.Size, torch.dtype]] = {}
    for layout_of_rank in ranks.gather({name: (value.shape, value.dtype) for name, value in own.items()}):
        layout |= layout_of_rank
    if not layout:
        return {}

    sizes = [math.prod(shape) for shape, _ in layout.values()]
    zeros = torch.zeros(max(sizes), device=ranks.device)
    pieces = []
    for name, size in zip(layout, sizes, strict=True):
        pieces.append(own[name].flatten() if name in own else zeros[:size])
    flat = torch.cat(pieces).float()
    if operation == dist.ReduceOp.MAX:
        flat.nan_to_num_(nan=math.inf, posinf=math.inf)  # A backend's maximum may pass over NaN.
    dist.all_reduce(flat, operation)

    dtypes = {dtype for _, dtype in layout.values()}
    by_dtype = {dtype: flat.to(dtype).split(sizes) for dtype in dtypes}
    merged = {}
    for index, (name, (shape, dtype)) in enumerate(layout.items()):
        merged[name] = by_dtype[dtype][index].view(shape)
    return merged
