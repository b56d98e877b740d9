"""A plan with stages, taken apart into one partial plan for each.

The keys outside `[stages]` are shared. A stage comes after the one above it unless its `after` says otherwise,
and always after those whose output it names, as in `{train.output}`.
"""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.plan.flag_values import parse_assignment
from clusterq.plan.merge import flatten, stack
from clusterq.plan.model import WORKLOADS, Evaluate, Plan, Serve
from clusterq.plan.outputs import OWN_OUTPUT, map_texts, placed_texts
from clusterq.plan.storage import Values, field_types
from clusterq.plan.sweep.expansion import SWEEP
from clusterq.plan.texts import Place
from clusterq.plan.values import as_references

KEY = "stages"
MOST_STAGES = 100

_NAME = re.compile(r"[A-Za-z][\w-]{0,39}", re.ASCII)
_REFERENCE = re.compile(r"(?<![$\{])\{([A-Za-z][\w-]*)\.(\w+)}", re.ASCII)
_HOW_TO_WRITE = "Head each stage with its name, as in [stages.train]."
_USE_AN_EXPORT = {"serve": Serve, "evaluate": Evaluate}


class Stage(NamedTuple):
    name: str
    # Its `after` holds only jobs from outside the chain.
    values: Values
    # The stages that it waits for, and those of them whose output it names.
    after: list[str]
    reads: list[str]

    @property
    def names_own_output(self) -> bool:
        return any(OWN_OUTPUT.search(place.text) for place in placed_texts(self.values))


def has_stages(values: Values) -> bool:
    return KEY in values or "stage" in values


def split_stages(values: Values, flags: Values | None = None) -> list[Stage]:
    """Return the stages in an order in which they can be submitted, or raise BadInput.

    `flags` are laid over every stage that they suit. Under a stage's name, they hold that stage's own.
    """
    shared = dict(values)
    tables = _tables(shared)
    flags, own_flags = _flags_by_stage(flags or {}, tables)
    prefix = flags.pop("name", None) or shared.pop("name", None)
    outside = as_references(flags.pop("after", shared.pop("after", [])))
    for layer in (shared, flags):
        if "output_path" in layer:
            raise BadInput("Stages cannot share one output_path.", "Give it in the stage that writes there.")
        if SWEEP in layer:
            raise BadInput(
                "A sweep is of one stage, not of a whole chain.",
                "Give it in that stage, as in sweep.lr = [1e-4, 3e-4]. Later stages wait for all of its runs.",
            )
    workloads = {name: _workload(name, table, shared) for name, table in tables.items()}
    _require_a_taker(flags, workloads)

    stages: dict[str, Stage] = {}
    for name, table in tables.items():
        named = {"name": f"{prefix}-{name}" if prefix else name}
        written = stack(_suited(shared, workloads[name]), named, table)
        flagged = stack(written, _suited(flags, workloads[name]))
        if lost := set(_reads(name, written, tables)) - set(_reads(name, flagged, tables)):
            raise BadInput(
                f"With these flags, stage {name} would not use the output of stage {min(lost)}.",
                f"Flags apply to every stage. Change one stage with --set {name}.KEY=VALUE, or edit the plan.",
            )
        own = stack(flagged, own_flags.get(name, {}))
        reads = _reads(name, own, tables)
        after, jobs = _after(name, own.pop("after", list(stages)[-1:]), tables)
        after = list(dict.fromkeys([*after, *reads]))
        if not after:
            jobs += outside
        stages[name] = Stage(name, (own | {"after": jobs}) if jobs else own, after, reads)
    return _in_order(stages)


def with_outputs(values: Values, outputs: Mapping[str, str]) -> Values:
    """Return the values with each `{STAGE.output}` filled in."""

    def fill(place: Place) -> str:
        def path_of(reference: re.Match[str]) -> str:
            is_ours = reference[1] in outputs and reference[2] == "output"
            return place.written(outputs[reference[1]], reference.start()) if is_ours else reference[0]

        return _REFERENCE.sub(path_of, place.text)

    return map_texts(values, fill)


def _tables(shared: Values) -> dict[str, Values]:
    """Take the stages' tables out of the plan's values. They may also be a list in which each has its `name`."""
    if "stage" in shared:
        raise BadInput("The plan has an unknown key, stage.", f"Did you mean stages? {_HOW_TO_WRITE}")
    given = shared.pop(KEY)
    if isinstance(given, list) and all(isinstance(table, dict) and "name" in table for table in given):
        pairs = [(table["name"], {key: table[key] for key in table if key != "name"}) for table in given]
    elif isinstance(given, dict):
        pairs = list(given.items())
    else:
        raise BadInput("The plan's stages are not tables with names.", _HOW_TO_WRITE)
    if not 0 < len(pairs) <= MOST_STAGES:
        raise BadInput(f"The plan has {len(pairs)} stages.", f"Give it from 1 to {MOST_STAGES}.")
    tables: dict[str, Values] = {}
    for name, table in pairs:
        if not isinstance(table, dict):
            raise BadInput(f"stages.{name} is no stage.", f"{_HOW_TO_WRITE} Shared keys go above the first.")
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name == "last":
            fix = "Start it with a letter, and use up to 40 letters, digits, - and _. `last` is taken."
            raise BadInput(f"{name!r} cannot be a stage's name.", fix)
        if name in tables:
            raise BadInput(f"Two stages are named {name}.", "Give each its own name.")
        if "output" in table:
            fix = "Did you mean output_path? The log is resources.output."
            raise BadInput(f"Stage {name} has an unknown key, output.", fix)
        if KEY in table:
            raise BadInput(f"Stage {name} has stages of its own.", "List them all at the top.")
        tables[name] = table
    return tables


def _flags_by_stage(flags: Values, tables: Mapping[str, Values]) -> tuple[Values, dict[str, Values]]:
    """Split the flags into those for all stages, and those given as --set [stages.]STAGE.KEY=VALUE."""
    for_all = dict(flags)
    given = for_all.pop(KEY, {})
    if not isinstance(given, dict):
        raise BadInput("--set stages names no stage.", "Write it as in --set stages.train.time=2h.")
    given = dict(given)
    known = field_types(Plan)
    for name in tables.keys() & for_all.keys():
        if name not in known:
            given[name] = for_all.pop(name)
        elif isinstance(for_all[name], dict) and name in WORKLOADS:
            # Of a stage that is named after its workload, quantize.recipe is the table's and quantize.time its own.
            table = for_all[name]
            for_all[name] = {key: item for key, item in table.items() if f"{name}.{key}" in known}
            of_stage = {key: item for key, item in table.items() if key not in for_all[name]}
            given[name] = given.get(name, {}) | of_stage
    own: dict[str, Values] = {}
    for name, table in given.items():
        if name not in tables or not isinstance(table, dict):
            fix = f"{did_you_mean(name, tables)}Write it as in --set stages.{next(iter(tables))}.time=2h."
            raise BadInput(f"--set stages.{name} names no key of a stage.", fix)
        own[name] = stack(*(parse_assignment(f"{key}={text}") for key, text in flatten(table).items()))
    return for_all, own


def _workload(name: str, table: Values, shared: Values) -> str:
    for layer in (table, shared):
        for key in WORKLOADS:
            if layer.get(key):
                return key
    unknown = [key for key in table if key not in Plan.model_fields]
    hint = did_you_mean(unknown[0], WORKLOADS) if unknown else ""
    fix = f"{hint}Give it a command, a body, quantize.model, evaluate.model or serve.model."
    raise BadInput(f"Stage {name} has nothing to run.", fix)


def _suited(layer: Values, workload: str) -> Values:
    """Return a shared layer without what it says to other kinds of job. `--device` also suits an evaluation."""
    suited = {key: value for key, value in layer.items() if key not in WORKLOADS or key == workload}
    settings, own = layer.get("quantize"), suited.get(workload, {})
    if workload in _USE_AN_EXPORT and isinstance(settings, dict) and isinstance(own, dict):
        taken = _USE_AN_EXPORT[workload].model_fields.keys()
        common = {"device", "trust_remote_code"} & settings.keys() & taken
        suited[workload] = {key: settings[key] for key in common} | own
    return suited


def _require_a_taker(flags: Values, workloads: Mapping[str, str]) -> None:
    """Refuse flags that no stage would take, and a command that several would."""
    commands = [name for name, workload in workloads.items() if workload == "command"]
    if flags.get("command") and len(commands) != 1:
        raise BadInput(
            f"The command after -- is for a plan's only stage with a command, and this has {len(commands)}.",
            "Write it in the plan.",
        )
    for key in WORKLOADS:
        if not flags.get(key):
            continue
        if not any(_suited({key: flags[key]}, kind).get(kind) for kind in workloads.values()):
            raise BadInput(
                f"Some flags are for a stage with {key}, and the plan has none.", "Leave them out."
            )


def _reads(name: str, values: Values, tables: Mapping[str, Values]) -> list[str]:
    reads = []
    for place in placed_texts(values):
        for reference in _REFERENCE.finditer(place.text):
            stage, field = reference.groups()
            hint = did_you_mean(stage, tables)
            if stage in tables and field == "output":
                reads.append(stage)
            elif stage in tables and (not place.is_code or did_you_mean(field, ["output"])):
                raise BadInput(f"Stage {name} names {reference[0]}.", f"Write {{{stage}.output}}.")
            # Code may have such braces of its own, as in f"{args.output}".
            elif field == "output" and (hint or not place.is_code):
                fix = f"{hint}The stages are {', '.join(tables)}."
                raise BadInput(f"Stage {name} names {reference[0]}, and there is no stage {stage}.", fix)
    if name in reads:
        raise BadInput(f"Stage {name} names {{{name}.output}}, which is its own.", "Write {output}.")
    return list(dict.fromkeys(reads))


def _after(name: str, given: Any, tables: Mapping[str, Values]) -> tuple[list[str], list[str]]:
    """Return the stages that a stage's `after` names, and the jobs, which it names by id or run directory."""
    references = as_references(given)
    if not isinstance(references, list) or not all(isinstance(item, str) for item in references):
        raise BadInput(f"Stage {name}: after must be names of stages.", 'Write it as in after = ["train"].')
    stages, jobs = [], []
    for reference in references:
        if reference in tables:
            stages.append(reference)
        elif reference[0].isdecimal() or "/" in reference:
            jobs.append(reference)
        else:
            fix = f"{did_you_mean(reference, tables)}The stages are {', '.join(tables)}."
            raise BadInput(f"Stage {name} comes after {reference}, and there is no such stage.", fix)
    return stages, jobs


def _in_order(stages: dict[str, Stage]) -> list[Stage]:
    """Return the stages as they are written, except that each follows those that it waits for."""
    try:
        TopologicalSorter({name: stage.after for name, stage in stages.items()}).prepare()
    except CycleError as error:
        circle = " waits for ".join(reversed(error.args[1]))
        fix = "A stage without `after` comes after the one above it. Reorder them, or give the first after = []."
        raise BadInput(f"The stages wait for one another: {circle}.", fix) from None
    ordered: dict[str, Stage] = {}

    def place(name: str) -> None:
        if name not in ordered:
            for earlier in stages[name].after:
                place(earlier)
            ordered[name] = stages[name]

    for name in stages:
        place(name)
    return list(ordered.values())
