"""Checking every run of a sweep, at little more than the cost of one.

Runs that differ only in text, such as the program's arguments, have one shape. Each shape gets the whole check.
The other runs of that shape take its completed plan, with their own text put in.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding, errors_in
from clusterq.base.text import params_in_words
from clusterq.plan.merge import value_at
from clusterq.plan.model import Plan
from clusterq.plan.secrets import is_credential
from clusterq.plan.storage import Values, plan_values, validate
from clusterq.plan.sweep.expansion import Sweep
from clusterq.plan.sweep.outputs import check_outputs, move_apart
from clusterq.plan.texts import KeyPath, readers_of, with_text
from clusterq.runs.group import Member
from clusterq.runs.record import Run
from clusterq.services.checked import Checked, CheckedRun, CheckedSweep
from clusterq.services.export_folders import with_likely_folders_apart
from clusterq.workloads.draft import redraft

# No default and no verdict of Slurm's follows from these.
_TEXT_KEYS = (("name",), ("description",), ("body",), ("resources", "output"), ("resources", "error"))
_VARIABLES_THAT_ARE_CHECKED = ("PATH", "PYTHONPATH", "MASTER_ADDR", "MASTER_PORT")
_BEFORE_THE_PROGRAM = re.compile(r"-|(.*/)?(python[\d.]*|bash|sh)$")
_FINDINGS_OF_A_RULE = 10
_VARIABLE = re.compile(r"\$\{?([A-Z_][A-Z0-9_]+)")


class PlannedRun(NamedTuple):
    # Its group is empty until the sweep is submitted.
    member: Member
    values: Values
    # The attempt that it repeats.
    earlier: Run | None = None


Check = Callable[[PlannedRun], Checked]


def check_sweep(values: Values, check: Check, check_locally: Check, *, thorough: bool) -> Checked:
    """Return the first run as checked, with the whole sweep and the findings about all of its runs."""
    blank, planned, findings = _plan(values)
    if errors_in(findings) and not thorough:
        return check_runs(planned[:1], check_locally, blank, findings)
    return check_runs(planned, check, blank, findings)


def check_sweep_locally(values: Values, check_locally: Check) -> Checked:
    """Check the sweep itself and its first run. This is quick enough for every key press."""
    blank, planned, findings = _plan(values)
    return check_runs(planned[:1], check_locally, blank, findings)


def _plan(values: Values) -> tuple[CheckedSweep, list[PlannedRun], list[Finding]]:
    sweep = Sweep.of(values)
    combinations, notes = move_apart(list(sweep.combinations()))
    findings = sweep.findings()
    if not errors_in(findings):
        findings += [*check_outputs(combinations), *notes, *_check_dollars(sweep)]
    planned = []
    for position, combination in enumerate(combinations):
        planned.append(PlannedRun(Member("", position, combination.params), combination.values))
    blank = CheckedSweep([], sweep.size, sweep.plan_keys, sweep.max_running, sweep.as_values())
    return blank, planned, findings


def _check_dollars(sweep: Sweep) -> Iterator[Finding]:
    for name, values in sweep.lists.items():
        variables = (match[1] for value in values for match in _VARIABLE.finditer(value))
        for variable in islice(filter(os.environ.__contains__, variables), 1):
            message = f"A value of the sweep's {name} holds ${variable}, and the job gets that very text."
            yield Finding("sweep", "warning", message, "If the variable is meant, write its value out.")


def check_runs(
    planned: list[PlannedRun], check: Check, blank: CheckedSweep, findings: list[Finding]
) -> Checked:
    by_shape: dict[str, Checked | None] = {}
    runs: list[CheckedRun] = []
    for run in planned:
        try:
            runs.append(CheckedRun(run.member, _check_run(run, check, by_shape), run.earlier))
        except BadInput as error:
            if not runs and _is_refused_alike(planned[-1], check, error):
                raise
            raise BadInput(f"With {params_in_words(run.member.params)}: {error.cause}", error.fix) from None
    drafts = with_likely_folders_apart([run.checked.draft for run in runs])
    runs = [
        own._replace(checked=replace(own.checked, draft=draft))
        for own, draft in zip(runs, drafts, strict=True)
    ]
    # A placeholder that names no parameter is also one that is still in each run's plan.
    told = {finding.rule for finding in errors_in(findings)}
    findings = findings + [finding for finding in _merged(runs) if finding.rule not in told]
    return replace(runs[0].checked, findings=findings, sweep=replace(blank, runs=runs))


def _is_refused_alike(other: PlannedRun, check: Check, error: BadInput) -> bool:
    """Tell whether the mistake is in the plan itself, as it is if a run with other values has it too."""
    try:
        check(other)
    except BadInput as second:
        return second.cause == error.cause
    return False


def _check_run(run: PlannedRun, check: Check, by_shape: dict[str, Checked | None]) -> Checked:
    values = run.values
    texts = _texts(values)
    # A bundled workload's own settings decide its defaults, its memory and its folder.
    if not values.get("command") and not values.get("body"):
        return check(run)
    shape = _shape(values, texts)
    if shape not in by_shape:
        checked = check(run)
        found = _texts(plan_values(checked.draft.plan))
        # Where the check itself changes a text, as by making a path absolute, each run needs its own.
        by_shape[shape] = checked if all(found.get(path) == text for path, text in texts.items()) else None
        return checked
    example = by_shape[shape]
    if not example:
        return check(run)
    plan = validate(Plan, _with_texts(plan_values(example.draft.plan), texts), "The plan")
    return replace(example, draft=redraft(example.draft, plan))


def _texts(values: Values) -> dict[KeyPath, Any]:
    """Return what may differ between runs of one shape."""
    texts: dict[KeyPath, Any] = {}
    for path in _TEXT_KEYS:
        text = value_at(values, ".".join(path))
        if text and isinstance(text, str):
            texts[path] = text
    if values.get("command") and isinstance(values["command"], list):
        texts["command",] = [str(word) for word in values["command"]]
    variables = value_at(values, "runtime.env")
    for name, value in variables.items() if isinstance(variables, dict) else ():
        if name not in _VARIABLES_THAT_ARE_CHECKED and not is_credential(name, str(value)):
            texts["runtime", "env", name] = str(value)
    return texts


def _with_texts(values: Values, texts: dict[KeyPath, Any]) -> Values:
    for path, text in texts.items():
        values = with_text(values, path, text)
    return values


def _shape(values: Values, texts: dict[KeyPath, Any]) -> str:
    """Return the run without its texts. The program itself counts, since it is looked for and names the job."""
    command = texts.get(("command",), [])
    program = []
    for word, reader in zip(command, readers_of(command), strict=True):
        if reader != "plain":
            break
        program.append(word)
        if not _BEFORE_THE_PROGRAM.match(word):
            break
    # It may also stand behind a launcher, as in `uv run train.py`.
    scripts = [word for word in command if word.endswith((".py", ".sh"))]
    return repr((program, scripts[:1], _with_texts(values, dict.fromkeys(texts))))


def _merged(runs: list[CheckedRun]) -> Iterator[Finding]:
    """Yield each finding once. One that is not about all the runs says which parameters bring it about."""
    affected = defaultdict[Finding, list[dict[str, str]]](list)
    for run in runs:
        for finding in dict.fromkeys(run.checked.findings):
            affected[finding].append(run.member.params)
    told = Counter[tuple[str, str]]()
    for finding, params in affected.items():
        told[finding.rule, finding.severity] += 1
        if told[finding.rule, finding.severity] > _FINDINGS_OF_A_RULE:
            continue
        if len(params) == len(runs):
            yield finding
            continue
        yield replace(finding, message=f"With {_in_common(params)}: {finding.message}")


def _in_common(runs: list[dict[str, str]]) -> str:
    """Name the parameters that these runs share or, if they share none, the first of them."""
    first, *others = runs
    common = {name: value for name, value in first.items() if all(own[name] == value for own in others)}
    return params_in_words(common) if common else f"{params_in_words(first)} and {len(others)} more"
