"""Keeping the outputs of a sweep's runs apart.

Logs and export folders are clusterq's to place, so they are moved apart. What a program does with its own
arguments is not, so a shared one is refused.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from clusterq.base.findings import Finding
from clusterq.base.text import params_in_words
from clusterq.plan.merge import nest, stack, value_at
from clusterq.plan.outputs import absolute, is_within
from clusterq.plan.storage import Values
from clusterq.plan.sweep.expansion import RUN, Combination
from clusterq.plan.sweep.output_arguments import Output, outputs_of
from clusterq.plan.sweep.placeholders import fill_in
from clusterq.plan.texts import LOG_KEYS, with_text

OUTPUT_RULE = "same-output"

_EXPORT_KEY = "quantize.export_dir"


def _text_at(values: Values, key: str) -> str:
    return str(value_at(values, key) or "")


def move_apart(runs: list[Combination]) -> tuple[list[Combination], list[Finding]]:
    """Return the runs with logs and export folders of their own, and notes on what was moved."""
    notes = []
    for key in LOG_KEYS:
        if _first_clash(_log_file(key, run) for run in runs):
            runs = [_with(run, key, _with_job_id(_text_at(run.values, key))) for run in runs]
            message = f"Each run gets a log of its own: {_text_at(runs[0].values, key)}."
            notes.append(Finding(OUTPUT_RULE, "note", message))
    # The program is told of `output_path` only through its placeholder.
    is_output_filled = "{output}" in str(runs[0].values) or _text_at(runs[0].values, "quantize.model")
    for key in (_EXPORT_KEY, "output_path") if is_output_filled else (_EXPORT_KEY,):
        if _first_clash(_text_at(run.values, key) for run in runs):
            runs = [_with(run, key, f"{_text_at(run.values, key).rstrip('/')}/{run.label}") for run in runs]
            message = f"Each run writes into a folder of its own, such as {_text_at(runs[0].values, key)}."
            notes.append(Finding(OUTPUT_RULE, "note", message))
    return runs, notes


def with_logs_of(site: Values, values: Values) -> Values:
    """Put a site's log patterns into the plan, so that they too are moved apart."""
    logs = {key: _text_at(site, key) for key in LOG_KEYS if _text_at(site, key)}
    return stack(nest(logs), values) if logs else values


def _with(run: Combination, key: str, text: str) -> Combination:
    return run._replace(values=with_text(run.values, tuple(key.split(".")), text))


def _log_file(key: str, run: Combination) -> str:
    """Return what decides the log's file, or nothing if the job's id does."""
    values = run.values
    pattern = _text_at(values, key)
    letters = set(re.findall(r"%\d*(.)", pattern))
    if letters & {"j", "J"} or {"A", "a"} <= letters or pattern.startswith("/dev/"):
        return ""
    path = pattern.replace("%x", _text_at(values, "name"))
    return pattern and str(PurePath(_text_at(values, "launch.workdir"), path))


def _with_job_id(pattern: str) -> str:
    suffix = PurePath(pattern).suffix
    return pattern and f"{pattern.removesuffix(suffix)}-%j{suffix}"


def _first_clash(places: Iterable[str]) -> str:
    """Return a place that two runs have in common, if there is one."""
    seen = set()
    for place in map(os.path.normpath, filter(None, places)):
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
    if clash := _first_clash(_text_at(run.values, "runtime.env.MASTER_PORT") for run in runs):
        message = f"Runs that share a node would all meet at MASTER_PORT {clash}."
        yield Finding(OUTPUT_RULE, "error", message, "Leave it out: each run gets a free port of its own.")


def _outputs(run: Combination) -> list[Output]:
    """Return what the run writes. `output_path` counts unless the program is given a place inside it."""
    outputs = outputs_of(run.values, run.label)
    if declared := _text_at(run.values, "output_path"):
        place = absolute(declared, absolute(_text_at(run.values, "launch.workdir"), str(Path.cwd())))
        if not any(is_within(output.place, place) for output in outputs):
            outputs.append(Output("output_path", declared, place))
    return outputs


def _same_output(output: Output, one: Combination, other: Combination) -> Finding:
    option, path, _, settings_file = output
    apart = f"{{{RUN}}}"
    if RUN in one.params:
        # A parameter has taken the label's placeholder.
        apart = "-".join(f"{{{name}}}" for name in one.params)
    suffix = PurePath(path).suffix
    own = f"{path.removesuffix(suffix)}-{apart}{suffix}" if suffix else f"{path.rstrip('/')}/{apart}"
    example = fill_in(own, {RUN: one.label} | one.params)
    both = f"{params_in_words(one.params)} and with {params_in_words(other.params)}"
    where = f" in {settings_file}" if settings_file else ""
    message = f"The runs with {both} both have {option} {path}{where}, and would overwrite each other."
    how = f"On the command line, set {option} to" if settings_file else "Write"
    fix = (
        f"{how} {own}, which gives {example}. "
        "If the program only reads it, or keeps its runs apart itself, add --force."
    )
    return Finding(OUTPUT_RULE, "error", message, fix)
