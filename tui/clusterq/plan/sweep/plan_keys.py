"""Which parameters of a sweep set a key of the plan, as `recipe` and `nodes` do."""

from functools import cache
from typing import Any, get_origin

from clusterq.base.errors import BadInput
from clusterq.plan.flags import PANELS
from clusterq.plan.model import WORKLOADS, Plan
from clusterq.plan.storage import Values, field_types
from clusterq.plan.sweep.placeholders import placeholders_in
from clusterq.plan.texts import Place

ENV_PREFIX = "runtime.env."
# What a program is given. A parameter that fills one of these is the program's, though a key may have its name.
_READ_BY_PROGRAM = ("command", "body", "runtime.env", "runtime.setup")
# But a program that is told one of these is told the job's shape.
_SHAPE_KEYS = (
    "resources.nodes",
    "resources.gpus",
    "resources.gpus_per_node",
    "resources.gpu_type",
    "resources.ntasks_per_node",
    "resources.cpus_per_task",
    "launch.nproc_per_node",
)


@cache
def _types() -> dict[str, Any]:
    """Return the keys that hold one value or a list of words. Tables and the command cannot be swept whole."""
    types = field_types(Plan)
    tables = {key.rpartition(".")[0] for key in types}
    return {key: kind for key, kind in types.items() if key not in {*tables, "command", "runtime.env"}}


def key_named(name: str, values: Values) -> str | None:
    """Return the dotted key that a name stands for in this plan: the key itself, its last part, or its flag."""
    if name.startswith(("env.", ENV_PREFIX)):
        return ENV_PREFIX + name.rpartition(".")[2]
    plain = name.replace("-", "_")
    if plain in _types():
        return plain
    workload = next((key for key in WORKLOADS if key != "quantize" and values.get(key)), "quantize")
    candidates = [key for key in _types() if key.rpartition(".")[2] == plain]
    for panel in PANELS.values():
        for flag in panel:
            if f"--{name.replace('_', '-')}" in flag.spellings.replace("/", " ").split()[:1]:
                candidates.append(flag.key)
    for key in candidates:
        if key.startswith(f"{workload}."):
            return key
    return next(
        (key for key in candidates if key in _types() and key.partition(".")[0] not in WORKLOADS), None
    )


def plan_keys_of(names: list[str], values: Values, places: list[Place]) -> dict[str, str]:
    """Return the dotted key of each parameter that sets one."""
    keys: dict[str, str] = {}
    for name in names:
        key = key_named(name, values)
        if not key:
            continue
        filled = [place.key for place in places if name in _names_in(place)]
        # As in --model models/{model}, or -N {n}.
        if key in filled:
            continue
        is_programs = any(other.startswith(_READ_BY_PROGRAM) for other in filled)
        if is_programs and "." not in name and key not in _SHAPE_KEYS:
            continue
        for other, taken in keys.items():
            if taken == key:
                raise BadInput(f"The sweep's {other} and {name} both set {key}.", "Keep one of them.")
        keys[name] = key
    return keys


def _names_in(place: Place) -> set[str]:
    return {match["name"] for match in placeholders_in(place)}


def as_value(key: str, text: str) -> Any:
    return [text] if get_origin(_types().get(key)) is list else text


def key_names() -> set[str]:
    """Return the short names of the keys, for a suggestion."""
    return {key.rpartition(".")[2] for key in _types()}
