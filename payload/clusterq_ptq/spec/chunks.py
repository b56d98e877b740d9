"""How much a job takes at a time. The job and the estimate of its memory both read it here.

It follows from the shapes alone, and not from what is free, so that a resumed run gives the same bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_FP32 = 4
_MIB = 2**20

# The weights that are packed in one call. compressed-tensors holds about five copies of them, in 32 bits.
COMPRESSED_AT_ONCE = 2**25
# No more logits than this are made at once. About five tensors of that size are alive together.
LOGITS_A_CHUNK = 2**24
# A backward walk cuts its samples to this length.
LONGEST_WALKED_SAMPLE = 1024
_MOST_WALKED_SAMPLES = 64
# The search takes wider inputs than this in blocks, each with a Hessian of its own.
WIDEST_PRICED_BLOCK = 4096

# The rest is for the solver of GPTQ.
# The Hessian, its reordered copy, its factor, and one of them while it is being reversed. Then what
# `best` aims at, for two halves of the tokens.
_HESSIAN_COPIES = 6
# The weights, their reordered copy, their errors, and the correction's steps for both halves.
_WEIGHT_COPIES = 9
# A row has this many columns' worth of work space, for four copies of a group with each of its candidates.
_GROUP_COPIES = 4 * 14
_GROUP_COLUMNS = 128
_ROWS_BYTES = 4096 * _MIB
_LEAST_EXPERT_BYTES, _MOST_EXPERT_BYTES = 64 * _MIB, 4096 * _MIB
# The tokens of a batch of experts are taken in tiles of so many values.
TILE_ELEMENTS = 2**25


@dataclass(frozen=True)
class WalkSize:
    """A backward walk takes a quarter of the tokens that it is offered, within these bounds."""

    fewest_tokens: int
    most_tokens: int

    def samples(self, offered: int, tokens: int, tokens_once_cut: int) -> int:
        """Return how many of the offered samples it takes."""
        wanted = min(max(tokens / 4, self.fewest_tokens), self.most_tokens)
        return min(math.ceil(offered * wanted / tokens_once_cut), offered, _MOST_WALKED_SAMPLES)


SEARCH_WALK = WalkSize(1024, 8192)
ATTRIBUTION_WALK = WalkSize(512, 4096)


def held_out_batch_tokens(batch_size: int, seq_len: int) -> int:
    return max(batch_size * seq_len, 512)


def rows_at_a_time(columns: int) -> int:
    return max(1, _ROWS_BYTES // _row_bytes(columns))


def experts_at_a_time(count: int, shapes: Sequence[tuple[int, ...]]) -> int:
    """Return the size of a batch of experts. `shapes` has the [out, in] of an expert's projections."""
    stored_bytes = 2 * count * sum(rows * columns for rows, columns in shapes)
    budget = min(max(stored_bytes, _LEAST_EXPERT_BYTES), _MOST_EXPERT_BYTES)
    return min(count, max(1, budget // max(_solving_bytes(*shape) for shape in shapes)))


def experts_a_rank(count: int, shapes: Sequence[tuple[int, ...]], world_size: int) -> int:
    """Return the size of a batch of experts when the ranks each solve one, in as few and as even rounds as can be."""
    rounds = math.ceil(count / (experts_at_a_time(count, shapes) * world_size))
    return math.ceil(count / (rounds * world_size))


def _solving_bytes(rows: int, columns: int) -> int:
    """Return the most that solving one weight takes, beside the weight itself."""
    hessians = _HESSIAN_COPIES * _FP32 * columns**2
    return hessians + min(rows, rows_at_a_time(columns)) * _row_bytes(columns)


def _row_bytes(columns: int) -> int:
    return _FP32 * (_WEIGHT_COPIES * columns + _GROUP_COPIES * min(columns, _GROUP_COLUMNS))
