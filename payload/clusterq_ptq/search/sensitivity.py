"""Predicts the KL that each group of layers would cost in each of its schemes, and that of the KV cache."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.number_formats import E2M1_MAX, E4M3_MAX, nvfp4_round_trip, round_e4m3
from clusterq_ptq.search.backward import BackwardWalk, NoGradients, some_of, squared_products
from clusterq_ptq.search.choice import Costs
from clusterq_ptq.search.compensation import residuals
from clusterq_ptq.search.products import Product, ProductLog, Tap
from clusterq_ptq.search.rounding import input_error, weight_error
from clusterq_ptq.sources.layer_calls import LayerCalls
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.chunks import SEARCH_WALK
from clusterq_ptq.spec.errors import JobError
from clusterq_ptq.spec.layers import fused_group
from clusterq_ptq.spec.methods import display_name
from clusterq_ptq.spec.schemes import Scheme
from clusterq_ptq.spec.search_space import Group, Matrix, SearchSpace
from clusterq_ptq.storage.workspace import Save
from clusterq_ptq.validation.kv_cache import attention_modules

_CACHE = "cache"

_Sums = dict[str, torch.Tensor]


@dataclass(frozen=True)
class _Gain:
    """What a method gains over plain rounding. The first try shows how far off that is for a model."""

    # Whether it makes up for each column's error, which is predicted from the inputs.
    compensates: bool = False
    # The factor on the KL beyond that, for INT4 and for other weights. Searching the scales lowers it, and so
    # does aiming at the original model's output. New text, which the compensation suits less, raises it.
    for_int4: float = 1
    for_others: float = 1


# By the value of --method.
_GAINS = {
    "mse": _Gain(False, 0.85, 0.85),
    "awq": _Gain(False, 0.6, 0.7),
    "local_hessian": _Gain(False, 0.5, 0.6),
    "gptq": _Gain(True, 1.1, 1.4),
    "best": _Gain(True, 0.75, 1),
}


def measure_costs(
    job: QuantizationJob,
    skeleton: Skeleton,
    calls: LayerCalls,
    space: SearchSpace,
    cache: str | None,
    save: Save,
) -> Costs:
    """Measure the groups, and the cache in this format. Groups that no text reaches are left out.

    This is a collective, which goes on from the save.
    """
    calibration = [sample for batch in job.samples.batches for sample in batch]
    samples = some_of(calibration, SEARCH_WALK)
    share_of_tokens = sum(map(len, samples)) / sum(map(len, calibration))
    pricer = _Pricer(job, skeleton, _GAINS.get(display_name(job.recipe.method), _Gain()), share_of_tokens)
    attentions = attention_modules(skeleton.model) if cache else {}

    walk = BackwardWalk(job, skeleton, calls, samples, save)
    for index in walk.layers():
        prefix = skeleton.prefixes[index]
        groups = [_part_in(group, prefix) for group in space.groups]
        names = [matrix.name for group in groups for matrix in group.matrices]
        log = ProductLog({name: skeleton.model.get_parameter(name) for name in names})
        own_attentions = [module for name, module in attentions.items() if name.startswith(prefix)]
        with _tapping_caches(own_attentions) as cached:
            walk.backpropagate(index, log)

        sums: _Sums = {}
        for group in groups:
            sums |= pricer.price(group, log)
        if cached and cache:
            sums[_CACHE] = _price_cache(cached, cache)
        walk.add_costs(sums)
        del log, cached  # They must not stay in memory beside the next layer.
        _require_finite(walk.costs, prefix)

    by_group = {}
    for group in space.groups:
        keys = {scheme.name: _key(group, scheme) for scheme in group.schemes}
        if all(key in walk.costs for key in keys.values()):
            by_group[group.name] = {name: walk.costs[key] for name, key in keys.items()}
    if not by_group:
        raise NoGradients("the model multiplies its weights in a way that cannot be followed")
    return Costs(by_group, walk.costs.get(_CACHE))


def _key(group: Group, scheme: Scheme) -> str:
    return f"{group.name} {scheme.name}"


def _part_in(group: Group, prefix: str) -> Group:
    matrices = tuple(matrix for matrix in group.matrices if matrix.name.startswith(prefix))
    return Group(group.name, matrices, group.sizes)


@dataclass(frozen=True)
class _Pricer:
    job: QuantizationJob
    skeleton: Skeleton
    gain: _Gain
    share_of_tokens: float

    def price(self, group: Group, log: ProductLog) -> _Sums:
        """Return this rank's sums for each of a group's schemes. This is a collective."""
        # Fused layers share their input, and a layer's experts have too few tokens each for a Hessian.
        pools = defaultdict(list)
        for matrix in group.matrices:
            leaf = matrix.layer.rpartition(".")[2]
            pools[fused_group(leaf), matrix.columns].append(matrix)

        terms: dict[str, list[torch.Tensor]] = defaultdict(list)
        for (_, width), matrices in pools.items():
            products = {matrix: _with_gradients(log.products[matrix.name]) for matrix in matrices}
            felt = self._felt_inputs([one for several in products.values() for one in several], width)
            for matrix, own_products in products.items():
                for scheme in group.schemes if own_products else ():
                    terms[_key(group, scheme)] += self._terms(matrix, scheme, own_products, felt)
        return {key: torch.stack(values).sum() for key, values in terms.items()}

    def _felt_inputs(self, products: list[Product], width: int) -> dict[int, torch.Tensor]:
        """Return what an error in the weight is multiplied with, by the identity of each product's inputs."""
        inputs = {id(product.inputs): product.inputs for product in products}
        if not self.gain.compensates:
            return inputs
        # A rank without tokens takes part in the collective all the same.
        rows = [values.reshape(-1, width) for values in inputs.values()]
        joined = torch.cat(rows) if rows else torch.empty(0, width, device=self.skeleton.device)
        left = residuals(joined, self.job.ranks, self.share_of_tokens)
        pieces = left.split([len(part) for part in rows]) if rows else ()
        return {key: piece.view(inputs[key].shape) for key, piece in zip(inputs, pieces, strict=True)}

    def _terms(
        self, matrix: Matrix, scheme: Scheme, products: list[Product], felt: dict[int, torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        weight = self.skeleton.model.get_parameter(matrix.name)
        if products[0].is_transposed:
            error = weight_error(weight.mT, scheme).mT.contiguous()
        else:
            error = weight_error(weight, scheme)
        if error.is_cpu:
            error = error.float()  # Many CPUs are several times slower in 16 bits.
        left = self.gain.for_int4 if scheme.element == 4 else self.gain.for_others
        for product in products:
            assert product.at_output.gradient is not None
            change = product.repeat(felt[id(product.inputs)].to(error.dtype), error)
            yield left * squared_products(product.at_output.gradient, change)

        if scheme.inputs:
            largest = torch.stack([product.inputs.abs().amax() for product in products]).amax()
            for product in products:
                assert product.at_input.gradient is not None
                yield squared_products(
                    product.at_input.gradient, input_error(product.inputs, scheme, largest)
                )


def _with_gradients(products: list[Product]) -> list[Product]:
    return [
        product for product in products if product.inputs.numel() and product.at_input.gradient is not None
    ]


@contextlib.contextmanager
def _tapping_caches(attentions: list[nn.Module]) -> Iterator[list[tuple[torch.Tensor, Tap]]]:
    """Collect the keys and the values as they would go into the cache, each with the tap of its gradient."""
    cached: list[tuple[torch.Tensor, Tap]] = []

    def note(_quantizer: nn.Module, _inputs: object, states: torch.Tensor) -> torch.Tensor:
        tap = Tap()
        cached.append((states.detach(), tap))
        return tap(states)

    with contextlib.ExitStack() as hooks:
        for attention in attentions:
            for name in ("k_bmm_quantizer", "v_bmm_quantizer"):
                hooks.enter_context(attention.get_submodule(name).register_forward_hook(note))
        yield cached


def _price_cache(cached: list[tuple[torch.Tensor, Tap]], cache: str) -> torch.Tensor:
    total = torch.zeros((), device=cached[0][0].device)
    for states, tap in cached:
        if tap.gradient is None:
            continue
        wide = states.float()
        # The `_cast` formats have no scale of their own.
        scale = torch.ones_like(total) if cache.endswith("_cast") else wide.abs().amax() / E4M3_MAX
        if cache.startswith("nvfp4"):
            rounded = nvfp4_round_trip(wide, scale if cache.endswith("_cast") else scale / E2M1_MAX)
        else:
            rounded = round_e4m3(wide / scale.clamp(min=1e-20)) * scale
        total += squared_products(tap.gradient, rounded - wide)
    return total


def _require_finite(costs: dict[str, float], prefix: str) -> None:
    if all(map(math.isfinite, costs.values())):
        return
    raise JobError(
        f"The unquantized model gives NaN or infinity in its output, or in the gradient at {prefix.rstrip('.')}.",
        "Check the checkpoint; if its dtype is float16, try bfloat16 in config.json.",
        said_by_rank_zero=True,
    )
