"""Turns what was measured into a format for each group, and a miss into the next choice. It needs no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from clusterq_ptq.search import knapsack
from clusterq_ptq.search.knapsack import Item
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.schemes import UNQUANTIZED
from clusterq_ptq.spec.search_space import SearchSpace
from clusterq_ptq.spec.sizes import format_size

# The share of the budget that each try aims at. The second knows how far off the prediction is, and the
# later ones leave ever more room. There are no more tries than these.
AIMS = (0.9, 0.95, 0.88, 0.7)
# The aim of an export that nothing will measure.
_UNCHECKED_AIM = 0.7
# A prediction this far above the budget is not worth a try.
_HOPELESS = 1.5
# An export within the budget is made again only to save this share of its bytes, times the tries so far.
_WORTH_A_TRY = 0.015
# Keeping the first layers of an earlier try may cost this share of the bytes.
_WORTH_KEEPING = 0.01
# An export that transformers can read too may cost this share of the bytes or, within a size, of the KL.
_READABLE_BYTES, _READABLE_KL = 0.01, 0.05
# The KV cache is quantized if that costs at most this share of the KL. It then stays so up to twice that.
_CACHE_SHARE = 0.1
# With less than this share of the weights quantized, an export is no more than a copy of its source.
_LEAST_QUANTIZED = 0.1
_FRONTIER_POINTS = 32
# Of a whole model in four bits, where nothing is known of it.
_ASSUMED_KL = 0.1


@dataclass(frozen=True)
class Costs:
    """The KL that is predicted for each choice on its own."""

    groups: dict[str, dict[str, float]]  # By group, and then by quantized scheme.
    cache: float | None = None  # None: the KV cache is not to be quantized.
    is_measured: bool = True


@dataclass(frozen=True)
class Budget:
    max_kl: float | None
    max_size: int | None
    is_checked: bool = True
    # Whether the user chose the KV cache's format, so that its cost has to be borne.
    cache_is_given: bool = False


@dataclass(frozen=True)
class Choice:
    formats: dict[str, str]  # The name of each group's scheme.
    quantizes_cache: bool
    size: int
    kl: float
    # The number of an earlier try, and how many of its first layers are this choice's too.
    kept_try: int | None = None
    kept_layers: int = 0

    def is_same(self, other: "Choice") -> bool:
        return (self.formats, self.quantizes_cache) == (other.formats, other.quantizes_cache)


@dataclass(frozen=True)
class Attempt:
    """A choice, and what its files turned out to be."""

    choice: Choice
    size: int
    is_within: bool
    kl: float | None = None
    # The loss of quality over what is allowed, by the limit that it comes nearest to. None if none was checked.
    excess: float | None = None
    # The counts of its first layers from which another try can go on.
    restart_layers: list[int] = field(default_factory=list)


class Chooser:
    def __init__(self, space: SearchSpace, costs: Costs, budget: Budget) -> None:
        self._space, self._costs, self._budget = space, costs, budget

    def first(self) -> Choice:
        """Return the first choice, or refuse a budget that the measurements already rule out."""
        budget = self._budget
        if budget.max_kl is None:
            return self._best_within(budget.max_size)
        aim = AIMS[0] if budget.is_checked else _UNCHECKED_AIM
        choice = self._choose(aim * budget.max_kl, budget.max_size, _CACHE_SHARE)
        if not self._costs.is_measured:
            # Assumed costs refuse nothing, and risk four bits only where a check follows.
            finest = self._finest_within(budget.max_size)
            return choice if choice and budget.is_checked and choice.size <= finest.size else finest
        if choice is None or choice.kl > budget.max_kl * (_HOPELESS if budget.is_checked else 1):
            raise JobRefused(*self._nearest(aim))
        return choice

    def next(self, attempts: Sequence[Attempt], restarts: Mapping[int, Sequence[int]]) -> Choice | None:
        """Return what to try after these, or None if the search is over.

        `restarts` gives, by the number of a try, the counts of its first layers that another could keep.
        """
        if len(attempts) >= len(AIMS):
            return None
        last, best = attempts[-1], attempts[best_attempt(attempts)]
        max_size = self._budget.max_size
        if max_size is not None:
            max_size -= max(0, last.size - last.choice.size)
            if max_size < self._space.smallest_size:
                return None

        choice: Choice | None
        if self._budget.max_kl is None or last.excess is None:
            # Only a size that was predicted too low can be mended.
            is_too_large = self._budget.max_size is not None and last.size > self._budget.max_size
            choice = self._best_within(max_size) if is_too_large else None
        else:
            kl = _kl_to_aim_at(attempts)
            share = 2 * _CACHE_SHARE if last.choice.quantizes_cache else 0
            choice = self._choose(kl, max_size, share)
            if choice and choice.kl <= kl:
                choice = self._keeping_layers(choice, kl, max_size, attempts, restarts)

        if choice is None or any(choice.is_same(attempt.choice) for attempt in attempts):
            return None
        if best.is_within:
            is_worth_it = choice.size <= best.choice.size * (1 - _WORTH_A_TRY * len(attempts))
            return choice if is_worth_it else None
        return choice

    def _nearest(self, aim: float) -> tuple[str, str]:
        """Return why the budget cannot be met, and the nearest that can."""
        max_kl, max_size = self._budget.max_kl, self._budget.max_size
        assert max_kl is not None
        within_kl = self._choose(aim * max_kl, None, 0)
        if within_kl and max_size is not None:
            kl = self._best_within(max_size, cache_share=0).kl
            return (
                f"No export is within both --max-kl {max_kl:g} and --max-size {format_size(max_size)}: "
                f"that size costs a KL of about {kl:.2g}, and that KL takes about {format_size(within_kl.size)}.",
                f"Pass --max-kl {_rounded_up(kl / aim)} or --max-size {format_size(within_kl.size)}, "
                "or only one of the two.",
            )

        finest = self._finest_within(max_size)
        cause = f"--max-kl {max_kl:g} leaves next to nothing to quantize"
        fix = f"Pass --max-kl {_rounded_up(finest.kl / aim)} or more."
        if self._budget.cache_is_given and self._costs.cache:
            cause += f", with a KV cache that costs about {self._costs.cache:.2g} alone"
            fix = f"{fix[:-1]}, or leave --kv-cache out."
        return (
            f"{cause}: the nearest export with every group quantized has a KL of about "
            f"{finest.kl:.2g}, in {format_size(finest.size)}.",
            fix,
        )

    def frontier(self, quantizes_cache: bool) -> list[Item]:
        """Return sizes with their least KL, from the smallest export to the first that quantizes too little."""
        points = []
        cache_kl = self._cache_kl(quantizes_cache)
        for size, kl in knapsack.frontier(self._items({})):
            points.append(Item(self._space.other_bytes + size, cache_kl + kl))
        finest = self._finest().size
        wanted = [point for point in points if point.weight <= finest]
        beyond = points[len(wanted) :]
        return _thinned(wanted, _FRONTIER_POINTS) + _thinned(beyond, _FRONTIER_POINTS // 4)

    def _choose(self, kl: float, max_size: int | None, cache_share: float) -> Choice | None:
        """Return the smallest choice within the KL or, if that is too large, the best within the size."""
        quantizes_cache = self._takes_cache(cache_share * kl)
        choice = self._smallest_within(kl, quantizes_cache, {})
        if choice is None:
            return None
        if max_size is not None and choice.size > max_size:
            return self._best_within(max_size, cache_share=0)

        largest = min(choice.size * (1 + _READABLE_BYTES), max_size or math.inf)
        readable = []
        for experts in self._space.readable_experts():
            other = self._smallest_within(kl, quantizes_cache, experts)
            if other and other.size <= largest:
                readable.append(other)
        return min(readable, key=lambda other: other.size, default=choice)

    def _smallest_within(self, kl: float, quantizes_cache: bool, fixed: Mapping[str, str]) -> Choice | None:
        by_kl = []
        for items in self._items(fixed):
            by_kl.append([Item(weight=cost, cost=size) for size, cost in items])
        picks = knapsack.solve(by_kl, kl - self._cache_kl(quantizes_cache))
        if picks is None:
            return None
        choice = self._choice(self._formats(picks, fixed), quantizes_cache)
        return choice if self._quantized_share(choice) >= _LEAST_QUANTIZED else None

    def _best_within(self, max_size: int | None, cache_share: float = _CACHE_SHARE) -> Choice:
        """Return the choice with the least KL. A size that would hold the source still gets a quantization."""
        assert max_size is not None
        choice = self._least_kl(max_size, {})
        assert choice, "The size was checked before the measurements."
        readable = []
        for experts in self._space.readable_experts():
            other = self._least_kl(max_size, experts)
            if other and other.kl <= choice.kl * (1 + _READABLE_KL):
                readable.append(other)
        choice = min(readable, key=lambda other: other.kl, default=choice)
        if self._quantized_share(choice) < _LEAST_QUANTIZED and self._finest().size <= max_size:
            choice = self._choice(self._finest().formats, quantizes_cache=False)
        return self._choice(choice.formats, self._takes_cache(cache_share * choice.kl))

    def _least_kl(self, max_size: int, fixed: Mapping[str, str]) -> Choice | None:
        picks = knapsack.solve(self._items(fixed), max_size - self._space.other_bytes)
        return None if picks is None else self._choice(self._formats(picks, fixed), quantizes_cache=False)

    def _finest(self) -> Choice:
        """Return the choice with the least KL that quantizes every group."""
        formats = {}
        for group in self._space.groups:
            costs = self._costs.groups[group.name]
            formats[group.name] = min(costs, key=costs.__getitem__)
        return self._choice(formats, self._takes_cache(0))

    def _finest_within(self, max_size: int | None) -> Choice:
        finest = self._finest()
        if max_size is None or finest.size <= max_size:
            return finest
        return self._best_within(max_size, cache_share=0)

    def _keeping_layers(
        self,
        free: Choice,
        kl: float,
        max_size: int | None,
        attempts: Sequence[Attempt],
        restarts: Mapping[int, Sequence[int]],
    ) -> Choice:
        """Return a choice that is nearly as small, and that keeps as many layers of an earlier try as can be."""
        largest = min(free.size * (1 + _WORTH_KEEPING), max_size or math.inf)
        points = [(layers, number) for number, counts in restarts.items() for layers in counts]
        # Experts that transformers can read stay so.
        ways = self._space.readable_experts()
        experts = next((way for way in ways if way.items() <= free.formats.items()), {})
        for layers, number in sorted(points, reverse=True):
            earlier = attempts[number].choice
            if earlier.quantizes_cache != free.quantizes_cache:
                continue
            names = [group.name for group in self._space.groups if group.layer_number < layers]
            kept = {name: earlier.formats[name] for name in names}
            if any(experts.get(name, scheme) != scheme for name, scheme in kept.items()):
                continue
            choice = self._smallest_within(kl, free.quantizes_cache, experts | kept)
            if choice and choice.size <= largest:
                return replace(choice, kept_try=number, kept_layers=layers)
        return free

    def _takes_cache(self, allowed_kl: float) -> bool:
        if self._costs.cache is None:
            return False
        return self._budget.cache_is_given or self._costs.cache < allowed_kl

    def _cache_kl(self, quantizes_cache: bool) -> float:
        return (self._costs.cache or 0) if quantizes_cache else 0

    def _options(self, fixed: Mapping[str, str]) -> list[list[str]]:
        return [
            [fixed[group.name]] if group.name in fixed else list(group.sizes) for group in self._space.groups
        ]

    def _items(self, fixed: Mapping[str, str]) -> list[list[Item]]:
        """Return each group's options, with the bytes as their weight and the KL as their cost."""
        items = []
        for group, names in zip(self._space.groups, self._options(fixed), strict=True):
            costs = self._costs.groups[group.name]
            items.append([Item(group.sizes[name], costs.get(name, 0)) for name in names])
        return items

    def _formats(self, picks: Sequence[int], fixed: Mapping[str, str]) -> dict[str, str]:
        formats = {}
        for group, names, pick in zip(self._space.groups, self._options(fixed), picks, strict=True):
            formats[group.name] = names[pick]
        return formats

    def _choice(self, formats: dict[str, str], quantizes_cache: bool) -> Choice:
        size, kl = knapsack.total(self._items(formats), [0] * len(formats))
        return Choice(
            formats,
            quantizes_cache,
            self._space.other_bytes + int(size),
            kl + self._cache_kl(quantizes_cache),
        )

    def _quantized_share(self, choice: Choice) -> float:
        quantized = whole = 0
        for group in self._space.groups:
            whole += group.sizes[UNQUANTIZED.name]
            if choice.formats[group.name] != UNQUANTIZED.name:
                quantized += group.sizes[UNQUANTIZED.name]
        return quantized / whole


def assumed_costs(space: SearchSpace) -> Costs:
    """Return costs for a model that cannot be measured. The first try corrects their scale.

    Every group counts the same, whatever its size, and the schemes differ as their rounding errors do.
    """
    groups = {}
    for group in space.groups:
        costs = {}
        for scheme in group.schemes:
            # A float spends bits on its exponent, and smaller groups have finer scales.
            bits = scheme.bits if scheme.bits == 4 or isinstance(scheme.element, int) else 6
            noise = 4.0 ** (4 - bits) * ((scheme.group_size or 512) / 128) ** 0.2
            costs[scheme.name] = _ASSUMED_KL * noise * (2 if scheme.inputs else 1) / len(space.groups)
        groups[group.name] = costs
    return Costs(groups, is_measured=False)


def best_attempt(attempts: Sequence[Attempt]) -> int:
    """Return the number of the smallest try within the budget, or else of the one that came nearest."""
    numbers = range(len(attempts))
    within = [number for number in numbers if attempts[number].is_within]
    if within:
        return min(within, key=lambda number: attempts[number].size)
    return min(reversed(numbers), key=lambda number: attempts[number].excess or math.inf)


def _kl_to_aim_at(attempts: Sequence[Attempt]) -> float:
    """Return the predicted KL whose export should come out just within the limit.

    One try says by what factor the prediction is off. Two also say how the measure grows with the prediction:
    more slowly, where 16-bit arithmetic alone causes some of the KL.
    """
    points = []
    for attempt in attempts:
        if attempt.excess is not None:
            points.append((math.log(max(attempt.excess, 1e-12)), math.log(max(attempt.choice.kl, 1e-12))))
    points.sort(key=lambda point: abs(point[0]))
    (excess, predicted), *others = points
    slope = 1.0
    if others and others[0][1] != predicted:
        slope = min(max((others[0][0] - excess) / (others[0][1] - predicted), 0.5), 1.5)
    # With an export within the budget to fall back on, a miss loses nothing.
    aim = max(AIMS) if any(attempt.is_within for attempt in attempts) else AIMS[len(attempts)]
    return math.exp(predicted + (math.log(aim) - excess) / slope)


def _thinned(points: list[Item], most: int) -> list[Item]:
    if len(points) <= most:
        return points
    return [points[round(step * (len(points) - 1) / (most - 1))] for step in range(most)]


def _rounded_up(value: float) -> str:
    """Return a KL in two digits, and no less than it is."""
    if value <= 0:
        return "0"
    unit = 10 ** (math.floor(math.log10(value)) - 1)
    return f"{math.ceil(value / unit) * unit:.2g}"
