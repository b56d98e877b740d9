"""What differs between runs: a sweep's parameters, the program's arguments, the plan's keys and the code."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.logs.reader import read_head
from clusterq.plan.merge import flatten
from clusterq.plan.secrets import HIDDEN, redact_variable
from clusterq.runs.amended_plan import amended, amended_values
from clusterq.runs.attempts import size_of
from clusterq.runs.code.record import read_code
from clusterq.runs.record import Run
from clusterq.runs.script_call import ScriptCall
from clusterq.runs.tracking import TrackedJob
from clusterq.services.compare import arguments
from clusterq_ptq.spec import run_files

COMMIT = "commit"

_SCRIPT_BYTES = 64 * 1024
# These say when a job ran or where its output went, and not what it did; or Slurm's record has them.
_NO_SETTINGS = re.compile(
    r"name|description|after|output_path|\w+\.export_dir"
    r"|resources\.(?:dependency|array|output|error|mail_\w+|nodes|gpus_per_node|partition)"
)
_DIRECTIVES_OF_NO_SETTING = re.compile(
    r"job_name|output|error|dependency|array|mail_\w+|nodes|partition|[JoedaNp]"
)
_DIRECTIVE = re.compile(r"^#SBATCH(.*)", re.MULTILINE)
_DIRECTIVE_TITLES = {"t": "time_limit", "time": "time_limit", "c": "cpus_per_task", "n": "ntasks"}
_TELLING_DEFAULTS = re.compile(r"resources\.gpu_type|runtime\..*|quantize\..*")
_TITLES = {"resources.time": "time_limit"}
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_PASSWORD = re.compile(r"(?i)pass(?:w(?:or)?d|phrase)|secret|api_?key|credential")
_SHORTEST_KEY = 12


class _Derived(str):
    """A default that follows from other keys. It only repeats their difference, unless another run states it."""


class _Settings(NamedTuple):
    """A run's settings by where they come from, in the order in which they are shown.

    None stands for a source that says nothing of this run, which is not the same as a flag that it lacks.
    """

    swept: dict[str, str]
    argument: dict[str, str] | None = None
    plan: dict[str, str] | None = None
    slurm: dict[str, str] | None = None
    code: dict[str, str] | None = None


# A source's name, and a setting's name in it.
_Key = tuple[str, str]


def as_number(text: str) -> float | None:
    """Return the number that a text is. One with a leading zero is an id."""
    number = float(text) if _NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def differences(jobs: Sequence[TrackedJob], first_attempts: Mapping[Path, Run]) -> list[dict[str, str]]:
    """Return each job's parameters, and those of its settings that differ among the jobs. Secrets are hidden."""
    groups = {tracked.run.group if tracked.run else "" for tracked in jobs}
    changed = _changed_in_sweep(jobs, first_attempts) if len(groups) == 1 and all(groups) else None
    if changed is None or changed:
        plans: dict[Path, _Settings] = {}
        settings = [_settings_of(tracked, plans) for tracked in jobs]
    else:
        settings = [_Settings(_swept(tracked)) for tracked in jobs]
    columns: dict[_Key, list[str | None]] = {}
    parameters = {name.replace("-", "_") for one in settings for name in one.swept}
    for source in _Settings._fields:
        of_runs: list[dict[str, str] | None] = [getattr(one, source) for one in settings]
        known = [values for values in of_runs if values is not None]
        for name in dict.fromkeys(name for values in known for name in values):
            differs = _differ([values.get(name) for values in known], may_be_unknown=source == "slurm")
            # A run outside the sweep may have the same setting as a flag.
            is_parameter = source == "swept" or (changed is None and name in parameters)
            if is_parameter or (differs and (changed is None or (source, name) in changed)):
                columns[source, name] = [values.get(name) if values else None for values in of_runs]
    # Code on the command line is long, so it is shown only if none of its arguments tells the difference.
    if sum(source == "argument" for source, _ in columns) > 1:
        columns.pop(("argument", arguments.CODE), None)
    shown: list[dict[str, str]] = [{} for _ in jobs]
    for title, cells in _titled(columns).items():
        for of_run, cell in zip(shown, cells, strict=True):
            if cell is not None:
                of_run[title] = _without_secret(title, str(cell))
    return shown


def _differ(values: list[str | None], *, may_be_unknown: bool) -> bool:
    given = [value for value in values if value is not None]
    if all(isinstance(value, _Derived) for value in given):
        return False
    return len(set(map(_canonical, given if may_be_unknown else values))) > 1


def _changed_in_sweep(jobs: Sequence[TrackedJob], first_attempts: Mapping[Path, Run]) -> set[_Key]:
    """Return the settings that an edit or a rerun has changed. All else follows from the sweep's parameters."""
    changed: set[_Key] = set()
    for tracked in jobs:
        assert tracked.run
        for key in amended(tracked.run, tracked.job.id).changes:
            changed |= {("plan", key), ("slurm", key.rpartition(".")[2].removesuffix("_per_node"))}
        if first := first_attempts.get(tracked.run.folder):
            before, after = _of_run(first, ""), _of_run(tracked.run, "")
            for source, old, new in zip(_Settings._fields, before, after, strict=True):
                changed.update((source, name) for name, _ in (old or {}).items() ^ (new or {}).items())
    return changed


def _swept(tracked: TrackedJob) -> dict[str, str]:
    run = tracked.run
    if run and run.group:
        return {str(name): str(value) for name, value in run.params.items()}
    return {"task": tracked.job.task} if tracked.job.task else {}


def _settings_of(tracked: TrackedJob, of_runs: dict[Path, _Settings]) -> _Settings:
    job, run = tracked.job, tracked.run
    if run and run.folder not in of_runs:
        of_runs[run.folder] = _of_run(run, job.id if run.task else "")
    settings = of_runs[run.folder] if run else _Settings({})
    if not run and (command := job.command.split() or _after_sbatch(job.submit_line)):
        settings = settings._replace(argument=arguments.of_command(command))
    return settings._replace(swept=_swept(tracked), slurm=_request(*size_of(tracked), job.partition))


def _request(nodes: int, gpus: int, partition: str) -> dict[str, str]:
    """Leave out what is not known, such as the default partition of a job that Slurm has forgotten."""
    request = {"nodes": str(nodes or ""), "gpus": str(gpus), "partition": partition}
    return {name: value for name, value in request.items() if value}


def _after_sbatch(submit_line: str) -> list[str]:
    """Return the script and its arguments, from a command line that accounting keeps without its quotes."""
    words = submit_line.replace("--wrap=", "--wrap ").split()[1:]
    for index, word in enumerate(words):
        if word == "--wrap":
            return words[index + 1 :]
        if word.endswith((".sh", ".sbatch", ".slurm", ".bash", ".py")):
            return words[index:]
    return []


def _of_run(run: Run, job_id: str) -> _Settings:
    code = read_code(run.folder)
    settings = _Settings(
        {},
        slurm=_request(run.nodes, run.gpus, run.partition),
        code={COMMIT: code.label} if code and code.label else None,
    )
    if run.workload == "script":
        return settings._replace(argument=_of_script(run))
    with suppress(ClusterqError):
        values = amended_values(run, job_id)
        command, body = values.pop("command", None), values.pop("body", None)
        if isinstance(command, list):
            settings = settings._replace(argument=arguments.of_command(list(map(str, command))))
        elif isinstance(body, str):
            settings = settings._replace(argument=arguments.of_shell(body))
        defaulted = set(map(str, amended(run, job_id).defaulted))
        plan = {}
        for key, value in flatten(values).items():
            is_derived = key in defaulted and not _TELLING_DEFAULTS.fullmatch(key)
            if not _NO_SETTINGS.fullmatch(key):
                plan[key] = _Derived(_as_text(value)) if is_derived else _as_text(value)
        return settings._replace(plan=plan)
    return settings


def _of_script(run: Run) -> dict[str, str]:
    """Return the settings of a user's own script. sbatch's options override its directives."""
    call = ScriptCall.load(run.folder) or ScriptCall(run.script, run.workdir)
    script = read_head(run.folder / run_files.SCRIPT, _SCRIPT_BYTES).decode(errors="replace")
    named = arguments.of_shell(script, call.arguments)
    for line in [*_DIRECTIVE.findall(script), shlex.join(call.options)]:
        for name, value in arguments.of_shell(line).items():
            if not _DIRECTIVES_OF_NO_SETTING.fullmatch(name):
                named[_DIRECTIVE_TITLES.get(name, name)] = value
    return {arguments.PROGRAM: Path(call.script).name or "--wrap"} | named


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return shlex.join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _canonical(text: str | None) -> float | str | None:
    """Make 1e-4 equal to 0.0001. A long whole number, such as a seed, has more digits than a float."""
    number = as_number(text) if text else None
    return number if number is not None and abs(number) < 2**53 else text


def _titled(columns: dict[_Key, list[str | None]]) -> dict[str, list[str | None]]:
    """Give each column its shortest title, and merge those that say the same, as a parameter and its flag do."""
    last_words = Counter(name.rpartition(".")[2] for source, name in columns if source == "plan")
    titled: dict[str, list[str | None]] = {}
    for (source, name), cells in columns.items():
        title = _TITLES.get(name, name.rpartition(".")[2]) if source == "plan" else name
        if source == "plan" and last_words[title] > 1:
            title = name
        twin = next((other for other in titled if other.replace("-", "_") == title), None)
        if twin and all(map(_agree, titled[twin], cells)):
            titled[twin] = [new if old is None else old for old, new in zip(titled[twin], cells, strict=True)]
        elif twin:
            titled[name if source == "plan" and name != title else f"{source}.{name}"] = cells
        else:
            titled[title] = cells
    # Paths are long, and mostly say only where a run's output went.
    return dict(sorted(titled.items(), key=lambda column: all("/" in (cell or "/") for cell in column[1])))


def _agree(first: str | None, second: str | None) -> bool:
    return first is None or second is None or _canonical(first) == _canonical(second)


@lru_cache(maxsize=4096)
def _without_secret(name: str, value: str) -> str:
    if _PASSWORD.search(name):
        return HIDDEN
    # A name such as sort_key or eos_token has a short word for its value.
    if len(value) < _SHORTEST_KEY and not name.isupper():
        return value
    return redact_variable(name, value)
