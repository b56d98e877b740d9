"""Keeping the outputs of a sweep's runs apart.

Logs and export folders are clusterq's to place, so they are moved apart. What a program does with its own
arguments is not, so those are only checked.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePath

from clusterq.base.findings import Finding
from clusterq.base.text import params_in_words
from clusterq.plan.storage import Values
from clusterq.plan.sweep.expansion import RUN, Combination
from clusterq.plan.sweep.placeholders import LOG_KEYS, with_text

OUTPUT_RULE = "same-output"

_EXPORT_KEY = "quantize.export_dir"
# Trainers write files of fixed names into these.
_CHECKPOINTS = (
    r"(?:output|out|save|ckpt|checkpoints?|work|run|exp|default_root|dump)_?(?:dir|path|folder)|save"
)
# A program may as well append to these, or name its files after its parameters.
_OTHER_OUTPUTS = (
    r"o|out|output|(?:output|out|results?|log|logging|tensorboard)_?(?:dir|path|folder|file)|results?"
)
_OPTION = re.compile(r"""(?:^|\s)(?:--?([\w.-]+)[= ]|\+*([\w.]+)=)\s*("[^"]*"|'[^']*'|[^\s;|&]+)""")
# A variable may hold the job's id, or the run's parameters.
_FILLED_LATER = re.compile(r"\$|\{output}")
_NO_PATH = re.compile(r"(?i)-.*|true|false|none|null|no|yes|[\d.]*\d|/dev/.*|")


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


def _first_clash(
    runs: list[Combination], place_of: Callable[[Combination], str]
) -> tuple[str, Combination, Combination] | None:
    """Return a place that two runs have in common, with those two."""
    owners: dict[str, Combination] = {}
    for run in runs:
        if place := place_of(run):
            owner = owners.setdefault(os.path.normpath(place), run)
            if owner is not run:
                return place, owner, run
    return None


def check_outputs(runs: list[Combination]) -> Iterator[Finding]:
    """Yield a finding for each output that the user's own arguments give to two runs."""
    outputs = {run.label: _outputs(run.values) for run in runs}
    for option in outputs[runs[0].label]:

        def place_of(run: Combination, option: str = option) -> str:
            path = outputs[run.label].get(option)
            return str(PurePath(value_at(run.values, "launch.workdir"), path)) if path else ""

        if clash := _first_clash(runs, place_of):
            yield _same_output(option, outputs[clash[1].label][option], *clash[1:])
    if clash := _first_clash(runs, _fixed_port):
        message = f"Runs that share a node would all meet at MASTER_PORT {clash[0]}."
        yield Finding(OUTPUT_RULE, "error", message, "Leave it out: each run gets a free port of its own.")


def _fixed_port(run: Combination) -> str:
    runtime = run.values.get("runtime")
    return value_at(runtime, "env.MASTER_PORT") if isinstance(runtime, dict) else ""


def _outputs(values: Values) -> dict[str, str]:
    """Return the paths that the plan and its program's options name as outputs, by option."""
    command = values.get("command")
    words = [str(word) for word in command] if isinstance(command, list) else []
    # A word with spaces is code if it holds options itself, and otherwise one value.
    text = " ".join(word if " -" in word else word.replace(" ", "\0") for word in words)
    found = {}
    for match in _OPTION.finditer(f"{text} {values.get('body') or ''}"):
        option, path = match[1] or match[2], match[3].strip("\"'").replace("\0", " ")
        is_output = re.fullmatch(f"{_CHECKPOINTS}|{_OTHER_OUTPUTS}", _last_word(option))
        if is_output and not _NO_PATH.fullmatch(path) and not _FILLED_LATER.search(path):
            found[match[0][: match.start(3) - match.start()].strip(" \n\t=")] = path
    if declared := value_at(values, "output_path"):
        found["output_path"] = declared
    return found


def _last_word(option: str) -> str:
    return option.lstrip("-+").rpartition(".")[2].replace("-", "_").lower()


def _same_output(option: str, path: str, one: Combination, other: Combination) -> Finding:
    suffix = PurePath(path).suffix
    own = f"{path.removesuffix(suffix)}-{{{RUN}}}{suffix}" if suffix else f"{path.rstrip('/')}/{{{RUN}}}"
    both = f"{params_in_words(one.params)} and with {params_in_words(other.params)}"
    message = f"The runs with {both} both have {option} {path}"
    fix = f"Write {own}, which gives {own.replace(f'{{{RUN}}}', one.label)}."
    if re.fullmatch(_CHECKPOINTS, _last_word(option)):
        fix += " If the program keeps them apart itself, add --force."
        return Finding(OUTPUT_RULE, "error", f"{message}, and would overwrite each other.", fix)
    return Finding(OUTPUT_RULE, "warning", f"{message}, and may overwrite each other.", fix)
