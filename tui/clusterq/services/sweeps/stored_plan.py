"""A sweep's own plan, with its placeholders and lists, from which another sweep can start."""

from pathlib import Path

from clusterq.base.errors import BadInput
from clusterq.base.files import write_atomically
from clusterq.plan.draft import Draft
from clusterq.plan.merge import stack
from clusterq.plan.secrets import lift_secrets
from clusterq.plan.storage import Values, plan_values, read_values, to_toml
from clusterq.plan.sweep.expansion import SWEEP
from clusterq.plan.sweep.lists import read_table
from clusterq.runs.group import group_folder
from clusterq.runs.record import Run
from clusterq_ptq.spec import run_files

# These follow from where the sweep was submitted, and not from anything that the user wrote.
_OF_THE_PROMPT = {"launch": ("workdir",), "runtime": ("venv", "conda", "path", "base_path")}


def store_plan(folder: Path, values: Values, drafts: list[Draft]) -> None:
    plans = [plan_values(draft.plan) for draft in (drafts[0], drafts[-1])]
    settled: Values = {}
    for table, names in _OF_THE_PROMPT.items():
        for name in names:
            first, last = (plan.get(table, {}).get(name) for plan in plans)
            if first and first == last and f"{table}.{name}" not in drafts[0].defaulted:
                settled.setdefault(table, {})[name] = first
    stored = stack(values, settled)
    lifted, secrets = lift_secrets(stored)
    if secrets:
        stored["runtime"] |= {key: lifted["runtime"][key] for key in ("env", "pass_env")}
    write_atomically(folder / run_files.PLAN, to_toml(stored), private=True)


def plan_path_of(group_id: str) -> Path:
    folder = group_folder(group_id)
    if not folder:
        raise BadInput(f"The folder of the sweep {group_id} is gone.", "Submit a new sweep instead.")
    return folder / run_files.PLAN


def plan_around(runs: list[Run]) -> Values:
    """Return the sweep's plan with only the values that these runs have, as for more seeds of its best run."""
    values = read_values(plan_path_of(runs[0].group))
    lists = {}
    for name, given in read_table(values.get(SWEEP)).items():
        chosen = {run.params.get(name) for run in runs}
        lists[name] = [value for value in given if value in chosen]
    return values | {SWEEP: lists}
