"""Keeping the outputs of a sweep's runs apart.

Logs and export folders are clusterq's to place, so they are moved apart. What a program does with its own
arguments is not, so a shared one is refused.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePath

from clusterq.base.findings import Finding
from clusterq.base.text import params_in_words
from clusterq.plan.merge import nest, stack
from clusterq.plan.outputs import absolute, is_within
from clusterq.plan.storage import Values
from clusterq.plan.sweep.expansion import RUN, Combination
from clusterq.plan.sweep.output_arguments import Output, outputs_of
from clusterq.plan.sweep.placeholders import LOG_KEYS, Place, with_text

OUTPUT_RULE = "same-output"

_EXPORT_KEY = "quantize.export_dir"


def value_at(values: Values, key: str) -> str:
    table, _, name = key.rpartition(".")
    inner = values.get(table) if table else values
    return str(inner.get(name) or "") if isinstance(inner, dict) else ""


def move_apart(runs: list[Combination]) -> tuple[list[Combination], list[Finding]]:
    """Return the runs with logs and export folders of their own, and notes on what was moved."""
    notes = []
    for key in LOG_KEYS:
        if _first_clash(runs, partial(_log_file, key)):
            runs = [_with(run, key, _with_job_id(value_at(run.values, key))) for run in runs]
            message = f"Each run gets a log of its own: {value_at(runs[0].values, key)}."
            notes.append(Finding(OUTPUT_RULE, "note", message))
    # The program is told of `output_path` only through its placeholder.
    is_output_filled = "{output}" in str(runs[0].values) or value_at(runs[0].values, "quantize.model")
    for key in (_EXPORT_KEY, "output_path") if is_output_filled else (_EXPORT_KEY,):
        if _first_clash(runs, partial(_folder, key)):
            runs = [_with(run, key, f"{_folder(key, run).rstrip('/')}/{run.label}") for run in runs]
            message = f"Each run writes into a folder of its own, such as {_folder(key, runs[0])}."
            notes.append(Finding(OUTPUT_RULE, "note", message))
    return runs, notes


def with_logs_of(site: Values, values: Values) -> Values:
    """Put a site's log patterns into the plan, so that they too are moved apart."""
    logs = {key: value_at(site, key) for key in LOG_KEYS if value_at(site, key)}
    return stack(nest(logs), values) if logs else values


def _with(run: Combination, key: str, text: str) -> Combination:
    return run._replace(values=with_text(run.values, tuple(key.split(".")), text))


def _folder(key: str, run: Combination) -> str:
    return value_at(run.values, key)


def _log_file(key: str, run: Combination) -> str:
    """Return what decides the log's file, or nothing if the job's id does."""
    values = run.values
    pattern = value_at(values, key)
    letters = set(re.findall(r"%\d*(.)", pattern))
    if letters & {"j", "J"} or {"A", "a"} <= letters or pattern.startswith("/dev/"):
        return ""
    path = pattern.replace("%x", value_at(values, "name"))
    return pattern and str(PurePath(value_at(values, "launch.workdir"), path))


def _with_job_id(pattern: str) -> str:
    suffix = PurePath(pattern).suffix
    return pattern and f"{pattern.removesuffix(suffix)}-%j{suffix}"


def _first_clash(runs: list[Combination], place_of: Callable[[Combination], str]) -> str:
    """Return a place that two runs have in common, if there is one."""
    seen = set()
    for place in map(os.path.normpath, filter(None, map(place_of, runs))):
        if place in seen:
            return place
        seen.add(place)
    return ""


def check_outputs(runs: list[Combination]) -> Iterator[Finding]:
    """Yield an error for each output that the user's own arguments give to two runs."""
    owners: dict[str, Combination] = {}
    told = set()
    # The runs differ in their values, and not in their options.
    for run in runs if _outputs(runs[0]) else ():
        for output in _outputs(run):
            owner = owners.setdefault(output.place, run)
            if owner is not run and output.option not in told:
                told.add(output.option)
                yield _same_output(output, owner, run)
    if clash := _first_clash(runs, _fixed_port):
        message = f"Runs that share a node would all meet at MASTER_PORT {clash}."
        yield Finding(OUTPUT_RULE, "error", message, "Leave it out: each run gets a free port of its own.")


def _fixed_port(run: Combination) -> str:
    runtime = run.values.get("runtime")
    return value_at(runtime, "env.MASTER_PORT") if isinstance(runtime, dict) else ""


def _outputs(run: Combination) -> list[Output]:
    """Return what the run writes. `output_path` counts unless the program is given a place inside it."""
    outputs = outputs_of(run.values)
    if declared := value_at(run.values, "output_path"):
        place = absolute(declared, absolute(value_at(run.values, "launch.workdir"), str(Path.cwd())))
        if not any(is_within(output.place, place) for output in outputs):
            outputs.append(Output("output_path", declared, place))
    return outputs


def _same_output(output: Output, one: Combination, other: Combination) -> Finding:
    option, path, _ = output
    apart = f"{{{RUN}}}"
    if RUN in one.params:
        # A parameter has taken the label's placeholder.
        apart = "-".join(f"{{{name}}}" for name in one.params)
    suffix = PurePath(path).suffix
    own = f"{path.removesuffix(suffix)}-{apart}{suffix}" if suffix else f"{path.rstrip('/')}/{apart}"
    example = Place((), own, "plain").filled({RUN: one.label} | one.params)
    both = f"{params_in_words(one.params)} and with {params_in_words(other.params)}"
    message = f"The runs with {both} both have {option} {path}, and would overwrite each other."
    fix = (
        f"Write {own}, which gives {example}. "
        "If the program only reads it, or keeps its runs apart itself, add --force."
    )
    return Finding(OUTPUT_RULE, "error", message, fix)
