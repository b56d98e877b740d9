"""Precedence: partial plans laid over one another, the later one winning."""

import copy
from collections.abc import Mapping
from typing import Any

from clusterq.plan.model import WORKLOADS, Evaluate, Serve
from clusterq.plan.storage import Values

# A site's mounts and directives still apply when a plan brings its own. An empty list clears them.
_ADDED_TO = {"mounts", "pass_env", "directives", "srun_flags"}
# Choosing one of a group drops the others that a lower layer chose.
_EXCLUSIVE = (WORKLOADS, ("image", "conda", "venv", "path"))
_SHAPE = ("nodes", "gpus_per_node")
_SBATCH_DEFAULTS = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_TIMELIMIT": "time",
}


def merge(*layers: Values) -> Values:
    """Lay each layer over those before it. An empty string removes what a lower layer set."""
    merged: Values = {}
    for layer in layers:
        _lay_over(merged, layer)
    return merged


def stack(*layers: Values) -> Values:
    """Merge layers that will yet be laid over others, and so keep their removals."""
    stacked: Values = {}
    for layer in layers:
        _lay_over(stacked, layer, keep_removals=True)
    return stacked


def _lay_over(lower: Values, upper: Values, keep_removals: bool = False) -> None:
    """Change `lower` in place. Tables are merged key by key, a few lists are added to, and the rest is replaced."""
    upper = _with_keys_for_the_workload(lower, _with_flags_for_the_workload(lower, upper))
    _drop_other_choices(lower, upper)
    _drop_other_gpu_count(lower, upper)
    if upper.get("launcher") and lower.get("launcher", upper["launcher"]) != upper["launcher"]:
        # One launcher's options mean nothing to another.
        lower.pop("launcher_flags", None)
    for key, value in _with_gpu_type_apart(upper).items():
        if value == [""] and key != "command":
            # A flag that repeats clears its list with an empty word.
            value = []
        below = lower.get(key)
        if isinstance(value, dict):
            table = below if isinstance(below, dict) else {}
            if key == "env":
                # A variable may be set to an empty string.
                table = {**table, **value}
            else:
                _lay_over(table, value, keep_removals)
            lower[key] = table
        elif key in _ADDED_TO and value and isinstance(value, list) and isinstance(below, list):
            lower[key] = below + [item for item in value if item not in below]
        elif value == "" and not keep_removals:
            lower.pop(key, None)
        else:
            lower[key] = copy.copy(value)


def _with_flags_for_the_workload(lower: Values, upper: Values) -> Values:
    """Let `--model`, `--device` and their like, which set a quantization's keys, apply to a job that uses an export."""
    given = upper.get("quantize")
    for name, table in (("serve", Serve), ("evaluate", Evaluate)):
        own = upper.get(name, {})
        if lower.get(name) and isinstance(given, dict) and isinstance(own, dict):
            moved = {key: value for key, value in given.items() if key in table.model_fields}
            rest = {key: value for key, value in given.items() if key not in moved}
            return upper | {"quantize": rest, name: moved | own}
    return upper


def _with_keys_for_the_workload(lower: Values, upper: Values) -> Values:
    """Let `--set port=N` and its like, which set a serve job's keys, apply to another job that has them."""
    given = upper.get("serve")
    if not isinstance(given, dict) or "model" in given:
        return upper
    for name in ("jupyter", "tensorboard", "evaluate"):
        own = upper.get(name, {})
        if (own or lower.get(name)) and isinstance(own, dict):
            return {key: value for key, value in upper.items() if key != "serve"} | {name: given | own}
    return upper


def _drop_other_choices(lower: Values, upper: Values) -> None:
    for group in _EXCLUSIVE:
        if not any(_chooses(upper, key) for key in group):
            continue
        for key in set(group) - set(upper):
            if key == "path" or _chooses(lower, key):
                lower.pop(key, None)


def _with_gpu_type_apart(layer: Values) -> Values:
    """Split sbatch's spelling of GPUs, as in h100:8, into a type and a count."""
    for key in ("gpus_per_node", "gpus"):
        count = layer.get(key)
        if isinstance(count, str) and ":" in count and not count.endswith(":"):
            gpu_type, _, number = count.rpartition(":")
            layer = {**layer, "gpu_type": layer.get("gpu_type") or gpu_type, key: number}
    return layer


def _drop_other_gpu_count(lower: Values, upper: Values) -> None:
    """A number of GPUs in all replaces a lower layer's shape, and a whole shape replaces its number."""
    given = {key for key in ("gpus", *_SHAPE) if upper.get(key, "") != ""}
    if "gpus" in given:
        for key in _SHAPE:
            lower.pop(key, None)
    elif given == set(_SHAPE):
        lower.pop("gpus", None)


def _chooses(layer: Values, key: str) -> bool:
    """Tell whether a layer chooses this member of an exclusive group."""
    value = layer.get(key)
    if key == "quantize" and isinstance(value, dict):
        # `--device` alone does not make a job a quantization.
        return bool(value.get("model"))
    # `path` goes with any environment.
    return key != "path" and bool(value)


def nest(dotted: Mapping[str, Any]) -> Values:
    """Turn {"resources.nodes": 2} into {"resources": {"nodes": 2}}."""
    nested: Values = {}
    for key, value in dotted.items():
        *tables, last = key.split(".")
        table = nested
        for name in tables:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[last] = value
    return nested


def flatten(values: Values, prefix: str = "") -> Values:
    """Undo `nest`."""
    dotted: Values = {}
    for key, value in values.items():
        if isinstance(value, dict):
            dotted |= flatten(value, f"{prefix}{key}.")
        else:
            dotted[prefix + key] = value
    return dotted


def value_at(values: Values, dotted_key: str) -> Any:
    """Return None if it is not set. The values need not be a valid plan."""
    found: Any = values
    for name in dotted_key.split("."):
        found = found.get(name) if isinstance(found, dict) else None
    return found


def without(values: Values, dotted_keys: list[str]) -> Values:
    return merge(values, nest(dict.fromkeys(dotted_keys, "")))


def sbatch_variables(environ: Mapping[str, str]) -> Values:
    """Return the SBATCH_ variables as a partial plan.

    sbatch would let these override the script. Here they are the user's defaults.
    """
    return nest(
        {f"resources.{key}": environ[name] for name, key in _SBATCH_DEFAULTS.items() if environ.get(name)}
    )
