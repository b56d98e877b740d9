"""What each step of a job holds on the device while it works on one layer, in bytes.

The factors count the copies that the code makes, as measured on the stand-in for CUDA. When the code changes,
benchmarks/memory_estimate.py shows which of them no longer hold.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from clusterq_ptq.spec.chunks import (
    ATTRIBUTION_WALK,
    COMPRESSED_AT_ONCE,
    LOGITS_A_CHUNK,
    LONGEST_WALKED_SAMPLE,
    SEARCH_WALK,
    TILE_ELEMENTS,
    WIDEST_PRICED_BLOCK,
    experts_a_rank,
    held_out_batch_tokens,
    rows_at_a_time,
)
from clusterq_ptq.spec.model_sizes import LayerSizes, ModelSizes, Shape
from clusterq_ptq.spec.work import Work

_FP32 = 4
_HESSIAN_METHODS = ("gptq", "best", "local_hessian")
# transformers computes their attention's scores in full, where SDPA would need no room for them.
_EAGER_ATTENTION = ("gpt_oss", "bloom", "gptj")
# These are the bytes that packing takes for each weight in hand.
_MODELOPT_PACKING = {"fp8": 5, "nvfp4": 14, "mxfp4": 47, "int4": 8}
_OTHER_PACKING = 17
_DECODING = 16

_HELD_OUT_SAMPLES, _PROMPT_TOKENS = 32, 400
_BYTES_A_LOGIT = 20


@dataclass(frozen=True)
class Step:
    # This is on the device beside the layer's weights.
    scratch: float
    # These hidden states are in the stash meanwhile, and so may be elsewhere.
    stashed: float = 0


class LayerMemory:
    """The steps that a job takes on one kind of layer."""

    def __init__(self, sizes: ModelSizes, layer: LayerSizes, work: Work) -> None:
        self._sizes, self._layer, self._work = sizes, layer, work
        self.weights = layer.elements * sizes.element_bytes
        self._token = sizes.hidden * sizes.element_bytes
        self._stream = _stream_bytes(sizes, work)
        self._chosen = sizes.setting("num_experts_per_tok", "top_k_experts", "moe_topk") or 2
        self._widest_input = max((columns for _, columns in layer.dense + layer.expert), default=0)

    def calibration(self) -> Iterator[Step]:
        work = self._work
        forward = self._forward(work.batch_tokens)
        if work.method in _HESSIAN_METHODS:
            yield from self._solving(forward + work.batch_tokens * self._token)
        elif work.method == "awq":
            squares = _FP32 * self._widest_input
            yield Step(forward + work.batch_tokens * (self._token + squares), 2 * self._stream)
        elif work.method.startswith("awq_"):
            yield Step(forward + 17 * self._layer.largest_matrix, 3 * self._stream)
        elif work.needs_samples:
            # A batch that waits on the host has a copy on the device during its turn.
            yield Step(forward + work.batch_tokens * self._token, self._stream)

    def packing(self) -> Step:
        work, layer = self._work, self._layer
        matrix = math.prod(max(layer.expert, key=math.prod, default=(0,)))
        stack = layer.experts * matrix
        if work.is_compressed:
            in_hand = min(max(layer.largest_matrix, stack), COMPRESSED_AT_ONCE)
            factor = _OTHER_PACKING
        else:
            in_hand = max(layer.largest_matrix, min(stack, max(stack // 16, 2**21), 2**26))
            factor = max(
                (_MODELOPT_PACKING.get(name, _OTHER_PACKING) for name in work.weight_formats), default=0
            )
        # What has been packed of a large stack waits beside it.
        packed = max(stack - in_hand, 0)
        streams = 2 if work.method == "best" else 1
        scratch = max(factor * in_hand + packed, self._searching_scales()) + self._scales
        return Step(scratch, streams * self._stream)

    def validation(self) -> Iterator[Step]:
        work = self._work
        decoding = _DECODING * self._layer.largest_matrix
        if work.evaluates:
            tokens, stashed = _evaluation(self._sizes, work)
            yield Step(decoding, stashed)
            yield Step(max(self._forward(tokens), self._rounding_inputs(tokens)), stashed)
        elif work.verifies:
            yield Step(decoding - self.weights)

        if work.searches:
            yield self._pricing()
        elif work.evaluates:
            walked = _walked_tokens(work)
            yield Step(4 * walked * self._token + max(decoding, self._backward()))

    @property
    def _group_size(self) -> int:
        """Return how many weights share a scale that is fitted, or 0 if none is."""
        if "int4" in self._work.weight_formats:
            widths = [columns for _, columns in self._layer.dense + self._layer.expert]
            return max(math.gcd(128, *widths), 32)
        return 16 if "nvfp4" in self._work.weight_formats else 0

    @property
    def _scales(self) -> int:
        is_fitted = self._group_size and self._work.method != "max"
        return _FP32 * self._layer.elements // self._group_size if is_fitted else 0

    def _forward(self, tokens: int) -> float:
        """Return the most that a batch takes: in the MLP, the experts, the attention or the state-space scan."""
        sizes, layer = self._sizes, self._layer
        element, hidden = sizes.element_bytes, sizes.hidden
        # A norm works in 32 bits. A gated MLP holds its gate, its other projection and their product.
        for_a_token = [
            3 * _FP32 * hidden,
            3 * element * max((columns for _, columns in layer.dense), default=0),
        ]
        if layer.expert:
            width = layer.expert[-1][1]
            weighted = 2 * _FP32 if layer.has_wide_router else 2 * element
            in_experts = max((2 * element + weighted) * hidden, element * (hidden + 4 * width))
            for_a_token.append(self._chosen * (in_experts + 64))
        if layer.has_attention and sizes.config.get("model_type") in _EAGER_ATTENTION:
            for_a_token.append(8 * sizes.setting("num_attention_heads", "n_head") * self._work.seq_len)
        if layer.has_mamba:
            heads = sizes.setting("mamba_num_heads", "mamba_n_heads", "linear_num_value_heads")
            by_head = sizes.setting("ssm_state_size", "mamba_d_state", "linear_key_head_dim")
            by_head += sizes.setting("chunk_size", "mamba_chunk_size")
            for_a_token.append(22 * (self._widest_input + heads * by_head))
        return tokens * (max(for_a_token) + 2 * self._token)

    def _searching_scales(self) -> float:
        """Return what MSE and AWQ take to try every candidate for the scales of some rows."""
        layer, is_nvfp4 = self._layer, "nvfp4" in self._work.weight_formats
        if self._work.method == "modelopt_mse":
            return (36 if is_nvfp4 else 22) * layer.largest_matrix
        has_scales_to_search = self._group_size or "int8" in self._work.weight_formats
        if self._work.method not in ("mse", "awq") or not has_scales_to_search:
            return 0
        dense = max(map(math.prod, layer.dense), default=0)
        in_hand = min(max(dense, layer.experts * max(map(math.prod, layer.expert), default=0)), 2**22)
        copies = {0: 2, 16: 53}.get(self._group_size, 17)
        return _FP32 * copies * in_hand + self._sizes.element_bytes * max(dense, in_hand)

    def _rounding_inputs(self, tokens: int) -> float:
        if not self._work.rounds_inputs:
            return 0
        by_value = 11 if self._work.weight_formats <= {"fp8", "int8"} else 18.5
        widest = max((columns for _, columns in self._layer.dense), default=0)
        return tokens * (by_value * widest + 2 * self._token)

    def _backward(self) -> float:
        """Return one sample's graph with its gradients."""
        return 2.5 * self._forward(min(self._work.seq_len, LONGEST_WALKED_SAMPLE))

    def _pricing(self) -> Step:
        """The search keeps every product's inputs and both its gradients, and then rounds one weight at a time."""
        layer, element = self._layer, self._sizes.element_bytes
        tokens = _walked_tokens(self._work)
        widths = sum(rows + 2 * columns for rows, columns in layer.dense)
        widths += self._chosen * sum(rows + 2 * columns for rows, columns in layer.expert)
        logged = tokens * (element * widths + 4 * self._token)
        pooled_tokens = tokens * (self._chosen if layer.expert else 1)
        pooled = pooled_tokens * self._widest_input
        # The inputs are joined, and their residuals are worked out a block at a time.
        width = min(self._widest_input, WIDEST_PRICED_BLOCK)
        block, hessian = _FP32 * pooled_tokens * width, _FP32 * width**2
        residuals = 2 * element * pooled + max(3 * hessian + block, hessian + 3 * block)
        weight = max(layer.largest_matrix, layer.experts * max(map(math.prod, layer.expert), default=0))
        rounding = element * (weight + pooled) + 20 * min(weight, 2**25)
        return Step(logged + max(residuals, rounding, self._backward()))

    def _solving(self, forward: float) -> Iterator[Step]:
        """Yield the steps of the methods that sum a Hessian for each group of weights and then solve with it."""
        work, layer = self._work, self._layer
        corrects = work.method == "best"
        # Beside its streams, a method keeps what it must not compute again. Most of that goes with the attention.
        streams = (7.2, 5.3) if corrects else (1, 2)
        for shape in layer.dense:
            rows, columns = shape
            aim = 2 * columns * self._sizes.hidden if corrects else 0
            own_rows = min(math.ceil(rows / work.world_size), rows_at_a_time(columns))
            is_first = shape == layer.dense[0] and layer.has_attention
            stashed = self._stream * streams[0 if is_first else 1]
            summing = _FP32 * (columns**2 + aim + (3 if corrects else 1) * work.batch_tokens * columns)
            yield Step(self._scales + max(summing, forward + _FP32 * (columns**2 + aim)), stashed)
            yield Step(self._scales + self._one_solve(shape, own_rows, aim, results=1), stashed)

        if layer.expert:
            count = experts_a_rank(layer.experts, layer.expert, work.world_size)
            owners = min(work.world_size, layer.experts)
            originals = owners * self._sizes.element_bytes * math.prod(layer.expert[0]) if corrects else 0
            length = max(64, work.own_tokens * self._chosen // (2 * layer.experts))
            tile = min(TILE_ELEMENTS, count * length * max(map(max, layer.expert)))
            stashed = self._stream * (streams[1] + 1)
            for shape in layer.expert:
                aim = 2 * shape[1] ** 2 if corrects else 0
                solving = count * self._one_solve(shape, shape[0], aim, results=owners)
                summing = _FP32 * (count * (shape[1] ** 2 + aim) + 5 * tile)
                yield Step(self._scales + count * originals + max(solving, summing), stashed)

    def _one_solve(self, shape: Shape, own_rows: int, aim: int, results: int) -> float:
        """Return the most that factoring one Hessian and rounding a rank's rows with it take."""
        rows, columns = shape
        group = self._group_size or 128
        fitted = results * rows * columns * (self._sizes.element_bytes + _FP32 / group)
        if self._work.method == "local_hessian":
            in_group = {0: 0, 16: 80}.get(self._group_size, 49)
            return _FP32 * (columns**2 + own_rows * (columns + max(2 * columns, in_group * group))) + fitted
        if self._work.method == "best":
            # Every candidate for a scale is carried through its group, in three copies.
            in_group = 46 if self._group_size else 4
            for_a_row = max(9 * columns, 5 * columns + in_group * group)
        else:
            # Rounding to NVFP4 takes more copies of the candidates than rounding to integers.
            in_group = {0: 4, 16: 29}.get(self._group_size, 10)
            for_a_row = max(4 * columns, 3 * columns + in_group * group)
        factoring = _FP32 * (4 * columns**2 + aim)
        rounding = _FP32 * (3 * columns**2 + aim + own_rows * for_a_row) + fitted
        return max(factoring, rounding)


def outside_steps(sizes: ModelSizes, work: Work) -> Iterator[Step]:
    """Yield the steps that have the embeddings and the head on the device. `scratch` includes them."""
    token, vocabulary = sizes.hidden * sizes.element_bytes, sizes.setting("vocab_size")
    streams = 2 if work.method == "best" else 1
    yield Step(sizes.outside_bytes + work.batch_tokens * token, streams * _stream_bytes(sizes, work))
    if work.evaluates:
        tokens, stashed = _evaluation(sizes, work)
        logits = _BYTES_A_LOGIT * min(tokens * vocabulary, LOGITS_A_CHUNK)
        widened = _FP32 * sizes.hidden * min(tokens, LOGITS_A_CHUNK // max(vocabulary, 1))
        yield Step(sizes.outside_bytes + logits + widened + 3 * tokens * token, stashed)
    if work.evaluates or work.searches:
        # The backward walk starts from one sample's logits, with the last layer at hand.
        length = min(work.seq_len, LONGEST_WALKED_SAMPLE)
        logits = vocabulary * (4 * length + 12 * min(length, 256))
        walked = 2 * token * _walked_tokens(work)
        yield Step(sizes.outside_bytes + sizes.largest_layer_bytes + logits + walked)


def _stream_bytes(sizes: ModelSizes, work: Work) -> int:
    """Return the size of one set of a rank's hidden states."""
    return work.own_tokens * sizes.hidden * sizes.element_bytes if work.needs_samples else 0


def _evaluation(sizes: ModelSizes, work: Work) -> tuple[int, int]:
    """Return the tokens in a batch of held-out samples, and the bytes of a rank's hidden states."""
    held_out = _HELD_OUT_SAMPLES * work.seq_len
    batch = min(held_out_batch_tokens(work.batch_size, work.seq_len), held_out)
    own = batch * math.ceil(held_out / batch / work.world_size) + _PROMPT_TOKENS
    streams = 3 if work.rounds_kv_cache else 2
    return batch, streams * own * sizes.hidden * sizes.element_bytes


def _walked_tokens(work: Work) -> int:
    """Return a rank's tokens in the backward walk: the search's, or else the one that attributes the KL."""
    size, offered = (SEARCH_WALK, work.samples) if work.searches else (ATTRIBUTION_WALK, _HELD_OUT_SAMPLES)
    length = min(work.seq_len, LONGEST_WALKED_SAMPLE)
    samples = size.samples(offered, offered * work.seq_len, offered * length)
    return length * math.ceil(samples / work.world_size)
