"""What was typed after the flags, as a partial plan."""

from contextlib import suppress
from typing import Any, get_origin

from clusterq.base.errors import BadInput
from clusterq.base.toml import parse_toml
from clusterq.base.units import slurm_duration
from clusterq.plan.merge import nest, stack
from clusterq.plan.model import Plan
from clusterq.plan.storage import Values, field_types


class FlagValues(dict[str, Any]):
    """The flags of one job, in which one workload's drop another's."""

    def __init__(self, values: Values) -> None:
        super().__init__(values)
        # A plan with stages takes them all.
        self.for_every_workload: Values = {}


def flags_as_values(flags: dict[str, Any]) -> FlagValues:
    """Return the flags as nested values. `flags` has the plan's dotted keys, and `set` and `gres`."""
    given = {key: value for key, value in flags.items() if value not in (None, [])}
    assignments = [parse_assignment(assignment) for assignment in given.pop("set", [])]
    variables = given.pop("runtime.env", [])
    if variables:
        given["runtime.env"] = {}
    # NAME=VALUE sets a variable, and a bare NAME passes on the shell's own.
    passed_on = []
    for variable in variables:
        name, equals, value = variable.partition("=")
        if equals:
            given["runtime.env"][name] = value
        else:
            passed_on.append(name)
    if passed_on:
        given["runtime.pass_env"] = passed_on
    if "resources.time" in given:
        # Here too, since a script's flags go to sbatch without passing through a plan.
        given["resources.time"] = slurm_duration(given["resources.time"])
    if gres := given.pop("gres", None):
        _take_gres(gres, given)
    # With `--set evaluate.tasks=x` beneath them, `--model` and its like are that job's and no quantization's.
    of_export_jobs = [values for values in assignments if values.keys() & {"serve", "evaluate"}]
    values = FlagValues(stack(*of_export_jobs, nest(given), *assignments))
    for layer in (nest(given), *assignments):
        for key, value in layer.items():
            below = {key: values.for_every_workload[key]} if key in values.for_every_workload else {}
            values.for_every_workload |= stack(below, {key: value})
    return values


def _take_gres(gres: str, given: dict[str, Any]) -> None:
    others = []
    for item in gres.split(","):
        name, _, asked = item.partition(":")
        if name == "gpu":
            # Without a count, as in `gpu` or `gpu:h100`, it means one.
            has_count = asked.rpartition(":")[2].isdecimal()
            counted = asked if has_count else f"{asked}:1".lstrip(":")
            given |= {"resources.gpu_request": "gres", "resources.gpus_per_node": counted}
        else:
            others.append(item)
    if others:
        given["resources.directives"] = [*given.get("resources.directives", []), f"--gres={','.join(others)}"]


def parse_assignment(assignment: str) -> Values:
    """Read one `--set key=value`. The table may be left out where only one has that key."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise BadInput(f"--set {key} has no value.", "Write it as in --set resources.mem=64G.")
    fields = field_types(Plan)
    if key not in fields:
        name = key.replace("-", "_")
        candidates = [known for known in fields if known.rpartition(".")[2] == name]
        if f"quantize.{name}" in candidates:
            key = f"quantize.{name}"  # As with the flag, another workload that has this key takes it over.
        elif f"serve.{name}" in candidates:
            key = f"serve.{name}"  # And so with the keys that all servers have.
        elif len(candidates) == 1:
            key = candidates[0]
    if text and get_origin(fields.get(key)) in (list, dict):
        with suppress(ValueError):
            if text.startswith(("[", "{")):
                return nest({key: parse_toml(f"value = {text}")["value"]})
        return nest({key: [text]})
    return nest({key: text})
