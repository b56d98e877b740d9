"""What a form can start from: nothing, a template, a past run, a plan file or an sbatch script."""

import os
import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clusterq.app.launch.form import PlanForm
from clusterq.app.launch.unsent import unsent_path
from clusterq.app.widgets.choice import Choice
from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.files import read_user_text
from clusterq.base.findings import Finding
from clusterq.base.units import counted
from clusterq.plan.model import WORKLOADS
from clusterq.plan.profile import load_profile
from clusterq.plan.secrets import redact
from clusterq.plan.stages import has_stages
from clusterq.plan.storage import Values, read_values
from clusterq.plan.template_catalogue import read_template, template_path, template_paths
from clusterq.runs.record import Run
from clusterq.runs.store import iter_runs
from clusterq.services.plan_of_run import rerun
from clusterq.services.planning import Planner
from clusterq.services.sweeps.stored_plan import plan_path_of

_PAST_RUNS = 30
_RUNS_UNDER_THE_FORM = 8


class FormStart(NamedTuple):
    form: PlanForm
    planner: Planner
    origin: str
    notes: list[Finding]
    # Of a plan with stages, which no one form holds: its text, and the file that it came from.
    stages_text: str = ""
    stages_file: str = ""


def start_from(point: str) -> FormStart:
    """`point` is the value of one of `starting_points`, or `file:` and a path."""
    kind, _, which = point.partition(":")
    if kind == "run":
        return start_from_run(Run.load(Path(which)), {})
    planner = Planner(load_profile())
    if kind == "template" and has_stages(read_template(which)):
        return FormStart(PlanForm(), planner, which, [], template_path(which).read_text())
    if kind != "file":
        return FormStart(PlanForm.of(read_template(which) if which else {}), planner, which, [])
    if not which:
        raise BadInput("No file is named.", "Give the path of a plan or a script.")
    path = Path(os.path.expanduser(which))
    from clusterq.sbatch.source import is_script
    from clusterq.services.scripts import import_script

    if not is_script(path) and has_stages(read_values(path)):
        file = "" if path == unsent_path() else which
        return FormStart(PlanForm(), planner, path.name, [], read_user_text(path, "plan"), file)
    if not is_script(path):
        return FormStart(PlanForm.of(read_values(path)), planner, path.name, [])
    values, remarks = import_script(path)
    return FormStart(
        PlanForm.of(values), planner, path.name, [Finding("import", "note", text) for text in remarks]
    )


def start_from_run(run: Run, changes: Values) -> FormStart:
    planner, values, notes = rerun(run, changes)
    return FormStart(PlanForm.of(values), planner, f"job {run.job_id} again", notes)


def start_from_sweep(group_id: str) -> FormStart:
    """Start a new sweep from an earlier one's plan, with its placeholders and lists."""
    form = PlanForm.of(read_values(plan_path_of(group_id)))
    return FormStart(form, Planner(load_profile()), f"sweep {group_id} again", [])


def recent_runs(count: int = _PAST_RUNS) -> list[Run]:
    """Return the runs that can be launched again, the last one first. A sweep counts once."""
    runs: dict[object, Run] = {}
    for run in iter_runs():
        # Folders of one second come in any order, so the list is not cut inside one.
        if len(runs) >= count and run.created < min(other.created for other in runs.values()) - 1:
            break
        if run.job_id and run.workload != "shell":
            runs.setdefault(run.group or run.folder, run)
    return sorted(runs.values(), key=lambda run: run.created, reverse=True)[:count]


def last_run() -> Run:
    for run in recent_runs(1):
        return run
    raise BadInput("You have submitted no job through clusterq yet.", "Fill in the form, or take a template.")


def kind_of_last_job() -> str | None:
    """Return the workload of the user's last job. For a script of their own, it is shell."""
    for run in recent_runs(1):
        return run.workload if run.workload in WORKLOADS else "body"
    return None


def starting_points(past_runs: int = _PAST_RUNS) -> list[Choice]:
    """List what a form can start from, which reads the disk. Each value is `kind:which`."""
    points = [Choice("empty:", "An empty plan", "Only what the profile says")]
    if unsent_path().exists():
        points.append(
            Choice(
                f"file:{unsent_path()}",
                "The last unsent plan",
                "As it was when the form was replaced or closed",
            )
        )
    for name in template_paths():
        points.append(Choice(f"template:{name}", name, str(read_template(name).get("description", ""))))
    return points + [_as_choice(run) for run in recent_runs(past_runs)]


def likely_starts() -> list[Choice]:
    """List the starts that stand under the form: the last few runs, and then the rest."""
    points = starting_points(_RUNS_UNDER_THE_FORM)[1:]
    return sorted(points, key=lambda point: not point.value.startswith("run:"))


def _as_choice(run: Run) -> Choice:
    when = time.strftime("%b %d %H:%M", time.localtime(run.created))
    size = f"{counted(run.nodes, 'node')}, {counted(run.gpus, 'GPU')}"
    label = f"sweep {run.group}" if run.group else f"job {run.job_id} {run.name}"
    return Choice(f"run:{run.folder}", label, f"{when}, {size}  {_what_it_ran(run)}")


def _what_it_ran(run: Run) -> str:
    if not run.plan_path.exists():
        return Path(run.script).name
    with suppress(ClusterqError, TypeError, AttributeError):
        values = read_values(run.plan_path)
        if run.workload == "command":
            return redact(shlex.join(values.get("command", [])))
        return str(values.get(run.workload, {}).get("model", ""))
    return ""
