"""A sweep's combinations, each as a plain plan. The last parameter changes fastest."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.base.findings import Finding
from clusterq.plan.merge import nest, stack, value_at
from clusterq.plan.storage import Values
from clusterq.plan.sweep.lists import MAX_RUNS, read_table, too_many_runs
from clusterq.plan.sweep.placeholders import filled_text, placeholders_in, places_with_braces
from clusterq.plan.sweep.plan_keys import as_value, key_named, key_names, plan_keys_of
from clusterq.plan.texts import Place, with_text

SWEEP, MAX_RUNNING = "sweep", "max_running"
# The placeholder for a text that differs from run to run, and suits a file's name.
RUN = "run"

_LONGEST_LABEL = 100
_AFTER_AN_OPTION = re.compile(r"(?:^|\s)--?[\w.-]+[= ]\Z")


class Combination(NamedTuple):
    params: dict[str, str]
    label: str
    values: Values


def is_sweep(values: Values) -> bool:
    if values.get(SWEEP) not in (None, "", {}):
        return True
    if values.get(MAX_RUNNING) not in (None, ""):
        raise BadInput(
            "--max-running limits a sweep's runs, and there is no sweep.",
            "Add --sweep. An array's limit is written as in --array 0-99%4.",
        )
    return False


def first_run(values: Values) -> Values:
    """Return the plan of a sweep's first run, or the values themselves if they have no sweep."""
    return next(Sweep.of(values).combinations()).values if is_sweep(values) else values


def read_limit(given: object) -> int | None:
    if given in (None, ""):
        return None
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(given)):
        raise BadInput(
            f"{MAX_RUNNING} is {given}, and must be a whole number from 1.", "Leave it out for no limit."
        )
    return int(str(given))


@dataclass(frozen=True)
class Sweep:
    # The plan, with its placeholders and without the sweep.
    template: Values
    lists: dict[str, list[str]]
    plan_keys: dict[str, str]
    places: list[Place]
    max_running: int | None

    @classmethod
    def of(cls, values: Values) -> Self:
        """Take the sweep out of a partial plan, or raise BadInput."""
        template = {key: value for key, value in values.items() if key not in (SWEEP, MAX_RUNNING)}
        lists, places = read_table(values[SWEEP]), places_with_braces(template)
        plan_keys = plan_keys_of(list(lists), template, places)
        sweep = cls(template, lists, plan_keys, places, read_limit(values.get(MAX_RUNNING)))
        if sweep.size > MAX_RUNS:
            raise too_many_runs(sweep.size)
        if value_at(template, "resources.array") or "resources.array" in plan_keys.values():
            raise BadInput(
                "A sweep makes its own arrays, so it takes no --array.",
                "Sweep the index too, as in --sweep shard=0..7, and limit the runs with --max-running.",
            )
        return sweep

    def as_values(self) -> Values:
        limit = {MAX_RUNNING: self.max_running} if self.max_running else {}
        return self.template | limit | {SWEEP: self.lists}

    @property
    def size(self) -> int:
        return math.prod(map(len, self.lists.values()))

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """Return the parameter that each placeholder means. {nodes} does for resources.nodes too."""
        short = {name.rpartition(".")[2]: name for name in self.plan_keys}
        return short | {name: name for name in self.lists}

    def combinations(self) -> Iterator[Combination]:
        labels = Labels()
        for position, chosen in enumerate(product(*self.lists.values())):
            params = dict(zip(self.lists, chosen, strict=True))
            label = labels.add(position, params)
            yield Combination(params, label, self._values(params, label))

    def _values(self, params: dict[str, str], label: str) -> Values:
        fills = {RUN: label} | {spelling: params[name] for spelling, name in self._spellings.items()}
        values = self.template
        for place in self.places:
            values = with_text(values, place.path, filled_text(place, fills))
        if not self.plan_keys:
            return values
        return stack(values, nest({key: as_value(key, params[name]) for name, key in self.plan_keys.items()}))

    def findings(self) -> list[Finding]:
        """Return what is wrong with the parameters and placeholders."""
        return [*self._unknown_placeholders(), *self._unused_parameters(), *self._doubtful_parameters()]

    def _unknown_placeholders(self) -> Iterator[Finding]:
        told = {RUN, *self._spellings}
        if self.template.get("output_path"):
            told.add("output")
        for place in self.places:
            for match in placeholders_in(place):
                name = match["name"]
                # Code has braces of its own, so there only an option's value counts.
                if name in told or (
                    place.is_code and not _AFTER_AN_OPTION.search(place.text[: match.start()])
                ):
                    continue
                told.add(name)
                fix = f"{did_you_mean(name, self.lists)}Add --sweep {name}=A,B, or write {{{{{name}}}}} for the text."
                message = f"{place.key} holds {match[0]}, which names no parameter of the sweep."
                yield Finding("placeholder", "error", message, fix)

    def _unused_parameters(self) -> Iterator[Finding]:
        used = set(self.plan_keys)
        for place in self.places:
            used.update(self._spellings.get(match["name"], "") for match in placeholders_in(place))
        for name in self.lists:
            if name in used:
                continue
            fix = f"Put {{{name}}} where its value belongs, as in -- train.py --{name} {{{name}}}"
            if f"${{{name}}}" in str(self.template) or f"${name}" in str(self.template):
                fix = f"Write {{{name}}} without the $, or set the variable with --env {name}={{{name}}}"
            elif name not in key_names() and (hint := did_you_mean(name, key_names())):
                fix = f"{hint}Or: {fix[0].lower()}{fix[1:]}"
            message = (
                f"The sweep's {name} is used nowhere and is no key of this plan, so it would change nothing."
            )
            yield Finding("placeholder", "error", message, fix)

    def _doubtful_parameters(self) -> Iterator[Finding]:
        for name, values in self.lists.items():
            if len(values) == 1 and re.fullmatch(r"\[.*,.*]|\{[^:]*,[^:]*}", values[0]):
                message = f"The sweep's {name} has one value, {values[0]}, since brackets keep their commas."
                yield Finding("sweep", "warning", message, "For several, leave the brackets out.")
            key = key_named(name, self.template) or ""
            is_filled = any(place.key == key for place in self.places)
            if key.startswith("resources.") and name not in self.plan_keys and not is_filled:
                message = f"The sweep's {name} goes to the program, and leaves the job's {key} as it is."
                yield Finding("sweep", "note", message, f"To sweep that too, name the parameter {key}.")


class Labels:
    """Gives each run a short label of its own. The runs are added in the sweep's order."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def add(self, position: int, params: Mapping[str, str]) -> str:
        label = label_of(params)
        if len(label) > _LONGEST_LABEL:
            label = f"{label[: _LONGEST_LABEL - 20]}_{position}"
        # Some file systems ignore case.
        while label.lower() in self._taken:
            label += f"_{position}"
        self._taken.add(label.lower())
        return label


def label_of(params: Mapping[str, str]) -> str:
    """Return a text such as lr-1e-4_seed-2, which needs no quotes and has no `=` for Hydra to stumble on."""
    words = []
    for name, value in params.items():
        plain = re.sub(r"[^\w.+-]+", "-", value, flags=re.ASCII)
        words.append(f"{name.rpartition('.')[2]}-{plain.lstrip('-') if plain != value else value}")
    return "_".join(words)
