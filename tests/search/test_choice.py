"""The choice of formats and the tries that follow it, on seeded costs and a model of how they mislead."""

import math
import random
import re
from itertools import pairwise, product

import pytest

from clusterq_ptq.search.choice import AIMS, Attempt, Budget, Chooser, Costs, assumed_costs, best_attempt
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.search_space import SearchSpace, search_space
from clusterq_ptq.spec.sizes import parse_size
from clusterq_ptq.spec.source.files import Tensor
from clusterq_ptq.spec.target import Target

NOISE = {"w4a16": 1, "w4a16_g64": 0.85, "w4a16_g32": 0.7, "nvfp4a16": 0.8, "w8a16": 0.01}


def problem(seed, depth=24, cache=None):
    draw = random.Random(seed)
    shapes = {}
    for layer in range(depth):
        shapes[f"model.layers.{layer}.self_attn.o_proj"] = 512, 512
        shapes[f"model.layers.{layer}.mlp.down_proj"] = 512, 2048
    tensors = {f"{name}.weight": Tensor(shape, 2 * shape[0] * shape[1]) for name, shape in shapes.items()}
    tensors["model.embed_tokens.weight"] = Tensor((1000, 512), 1024000)
    space = search_space(tensors, shapes, "LlamaForCausalLM", Target(), "compressed-tensors")
    groups = {}
    for group in space.groups:
        harm = draw.lognormvariate(0, 1) * 0.05 / depth
        groups[group.name] = {scheme.name: harm * NOISE[scheme.name] for scheme in group.schemes}
    return space, Costs(groups, cache)


def search(chooser, max_kl, real_kl, restarts=()):
    attempts, choice = [], chooser.first()
    while choice:
        kl = real_kl(choice.kl)
        attempts.append(Attempt(choice, choice.size, kl <= max_kl, kl, kl / max_kl))
        choice = chooser.next(attempts, {len(attempts) - 1: restarts})
    return attempts


def all_choices(space, costs):
    for names in product(*(group.sizes for group in space.groups)):
        pairs = list(zip(space.groups, names, strict=True))
        size = space.other_bytes + sum(group.sizes[name] for group, name in pairs)
        yield size, sum(costs.groups[group.name].get(name, 0) for group, name in pairs)


@pytest.mark.parametrize("seed", range(8))
def test_the_first_choice_is_the_smallest_within_the_kl_or_the_best_within_the_size(seed):
    space, costs = problem(seed, depth=2)
    choices = list(all_choices(space, costs))
    max_kl = max(kl for _, kl in choices) * random.Random(seed).uniform(0.05, 1)
    smallest = min(size for size, kl in choices if kl <= AIMS[0] * max_kl)
    assert Chooser(space, costs, Budget(max_kl, None)).first().size == smallest

    least = min(kl for size, kl in choices if size <= smallest + 10000)
    assert Chooser(space, costs, Budget(None, smallest + 10000)).first().kl == pytest.approx(least)


@pytest.mark.parametrize("floor", [0, 0.01])
@pytest.mark.parametrize("factor", [0.4, 0.8, 1, 1.3, 3])
def test_a_wrong_prediction_is_mended_in_a_few_tries_without_waste(factor, floor):
    for seed in range(3):
        space, costs = problem(seed)
        attempts = search(Chooser(space, costs, Budget(0.05, None)), 0.05, lambda kl: floor + factor * kl)
        best = attempts[best_attempt(attempts)]
        ideal = Chooser(space, costs, Budget((0.05 - floor) / factor / AIMS[0], None)).first()
        assert best.is_within
        assert best.size <= 1.05 * ideal.size
        assert len(attempts) <= (3 if floor else 2)


def test_a_budget_below_the_noise_ends_after_the_last_try_with_the_nearest():
    space, costs = problem(0)
    attempts = search(Chooser(space, costs, Budget(0.05, None)), 0.05, lambda kl: 0.06 + kl)
    assert len(attempts) == len(AIMS)
    assert attempts[best_attempt(attempts)].kl == min(attempt.kl for attempt in attempts)


def test_a_near_miss_keeps_the_first_layers():
    space, costs = problem(1)
    first, second = search(Chooser(space, costs, Budget(0.05, None)), 0.05, lambda kl: 1.12 * kl, (12, 18))
    assert (first.is_within, second.is_within) == (False, True)
    assert second.choice.kept_try == 0
    assert second.choice.kept_layers >= 12
    for group in space.groups[: 2 * second.choice.kept_layers]:
        assert second.choice.formats[group.name] == first.choice.formats[group.name]


def test_budgets_that_exclude_each_other_are_refused_with_two_that_work():
    space, costs = problem(0)
    with pytest.raises(JobRefused, match="No export is within both") as refusal:
        Chooser(space, costs, Budget(0.01, space.smallest_size)).first()
    kl, size = re.search(r"--max-kl (\S+) or --max-size (\w+\.?\w*),", refusal.value.fix).groups()
    assert Chooser(space, costs, Budget(float(kl), space.smallest_size)).first().kl <= float(kl)
    assert Chooser(space, costs, Budget(0.01, parse_size(size))).first().kl <= 0.01


def test_layers_stay_unquantized_for_a_tight_kl_until_only_a_copy_would_be_left():
    space, costs = problem(0)
    formats = set(Chooser(space, costs, Budget(3e-4, None)).first().formats.values())
    assert formats == {"w8a16", "unquantized"}
    for max_kl in (1e-7, 0):
        with pytest.raises(JobRefused, match="next to nothing to quantize") as refusal:
            Chooser(space, costs, Budget(max_kl, None)).first()
        nearest = float(re.search(r"--max-kl (\S+) or more", refusal.value.fix)[1])
        assert Chooser(space, costs, Budget(nearest, None)).first().size < 2 * space.smallest_size


def test_a_size_that_holds_the_source_still_gets_eight_bits():
    space, costs = problem(0)
    assert set(Chooser(space, costs, Budget(None, 10**12)).first().formats.values()) == {"w8a16"}


@pytest.mark.parametrize(
    ("cache", "is_given", "is_quantized"), [(0.002, False, True), (0.02, False, False), (0.02, True, True)]
)
def test_the_cache_is_quantized_if_it_is_cheap_or_asked_for_and_counts_in_the_kl(
    cache, is_given, is_quantized
):
    space, costs = problem(0, cache=cache)
    choice = Chooser(space, costs, Budget(0.05, None, cache_is_given=is_given)).first()
    of_layers = sum(costs.groups[name].get(scheme, 0) for name, scheme in choice.formats.items())
    assert choice.quantizes_cache == is_quantized
    assert choice.kl == pytest.approx(of_layers + cache * is_quantized)
    assert choice.kl <= 0.05


def test_a_model_that_was_not_measured_is_refused_nothing_and_takes_no_unchecked_risk():
    space, _ = problem(0)
    for budget in (Budget(1e-9, None), Budget(0.05, None, is_checked=False)):
        assert set(Chooser(space, assumed_costs(space), budget).first().formats.values()) == {"w8a16"}
    attempts = search(Chooser(space, assumed_costs(space), Budget(0.05, None)), 0.05, lambda kl: kl / 10)
    assert attempts[best_attempt(attempts)].size == space.smallest_size


def test_the_frontier_falls_from_the_smallest_export():
    space, costs = problem(0)
    points = Chooser(space, costs, Budget(0.05, None)).frontier(quantizes_cache=False)
    assert points[0].weight == space.smallest_size
    assert all(a.weight < b.weight and a.cost > b.cost for a, b in pairwise(points))


def sparse_problem(harm_of_first_layer):
    shapes, tensors = {}, {}
    for layer in range(24):
        for name, shape in [("self_attn.o_proj", (512, 512)), ("mlp.experts.down_proj", (16, 512, 512))]:
            shapes[f"model.layers.{layer}.{name}"] = shape[-2:]
            tensors[f"model.layers.{layer}.{name}"] = Tensor(shape, 2 * math.prod(shape))
    space = search_space(tensors, shapes, "Qwen3MoeForCausalLM", Target(), "compressed-tensors")
    groups = {}
    for group in space.groups:
        harm = harm_of_first_layer if group.name == "model.layers.0.mlp.experts" else 0.001
        groups[group.name] = {scheme.name: harm * NOISE[scheme.name] for scheme in group.schemes}
    return space, Costs(groups)


def schemes_of_experts(choice):
    return {scheme for name, scheme in choice.formats.items() if name.endswith(".experts")}


def test_experts_share_a_scheme_that_transformers_reads_unless_that_costs_much(monkeypatch):
    space, costs = sparse_problem(0.01)
    budgets = Budget(0.052, None), Budget(None, int(1.01 * space.smallest_size))
    by_kl, by_size = (Chooser(space, costs, budget).first() for budget in budgets)
    assert schemes_of_experts(by_kl) == schemes_of_experts(by_size) == {"w4a16"}

    attempts = search(Chooser(space, costs, budgets[0]), 0.052, lambda kl: 1.13 * kl, restarts=(12, 18))
    assert [schemes_of_experts(attempt.choice) for attempt in attempts] == [{"w4a16"}] * 2

    touchy = Chooser(*sparse_problem(1), budgets[0]).first()
    assert {"w4a16", "w8a16"} <= schemes_of_experts(touchy)

    monkeypatch.setattr(SearchSpace, "readable_experts", lambda _: [])
    free_by_kl, free_by_size = (Chooser(space, costs, budget).first() for budget in budgets)
    assert len(schemes_of_experts(free_by_kl)) > 1 < len(schemes_of_experts(free_by_size))
    assert by_kl.size <= 1.01 * free_by_kl.size
    assert by_size.kl <= 1.05 * free_by_size.kl


@pytest.mark.parametrize("seed", range(150))
def test_any_budget_is_refused_or_ends_with_its_smallest_passing_try(seed):
    draw = random.Random(seed)
    space, costs = problem(seed, draw.randint(1, 6), cache=draw.choice([None, 0, 0.001, 0.2]))
    for group in draw.sample(space.groups, draw.randint(0, 2)):
        # A layer that no token reaches costs nothing, and one with outliers far more than the rest.
        factor = draw.choice([0, 1e-9, 1e4])
        costs.groups[group.name] = {name: kl * factor for name, kl in costs.groups[group.name].items()}
    max_kl = 10 ** draw.uniform(-5, 0)
    max_size = draw.choice([None, int(space.smallest_size * draw.uniform(1, 4))])
    chooser = Chooser(space, costs, Budget(max_kl, max_size, cache_is_given=draw.random() < 0.2))
    try:
        chooser.first()
    except JobRefused as refusal:
        if "--max-kl" in refusal.fix:
            return
        raise

    floor, factor = draw.choice([0, max_kl / 2, max_kl * 2]), 10 ** draw.uniform(-1, 1)
    attempts = search(
        chooser, max_kl, lambda kl: floor + factor * kl * draw.uniform(0.8, 1.2), restarts=[1, 2]
    )
    assert len(attempts) <= len(AIMS)
    for attempt in attempts:
        choice = attempt.choice
        assert choice.size == space.other_bytes + sum(g.sizes[choice.formats[g.name]] for g in space.groups)
        assert choice.size <= (max_size or math.inf)
        assert sum(choice.is_same(other.choice) for other in attempts) == 1
        for group in space.groups:
            if group.layer_number < choice.kept_layers:
                assert choice.formats[group.name] == attempts[choice.kept_try].choice.formats[group.name]
    if passing := [attempt.size for attempt in attempts if attempt.is_within]:
        assert attempts[best_attempt(attempts)].size == min(passing)
