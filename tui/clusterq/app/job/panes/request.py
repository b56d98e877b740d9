"""What a job asks for and runs, from its plan where it has one, and otherwise from Slurm's record."""

import shlex
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from clusterq.app.widgets.highlight import script_view
from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_user_bytes
from clusterq.base.units import counted, format_duration
from clusterq.plan.secrets import hide_credentials, redact, redact_variable
from clusterq.plan.storage import Values
from clusterq.runs.amended_plan import amended_values
from clusterq.runs.tracking import TrackedJob
from clusterq_ptq.spec import run_files

Facts = list[tuple[str, object]]

# Slurm's record has these as they are now, which may be after an edit.
_KNOWN_TO_SLURM = ("nodes", "partition", "time", "account", "qos")
_NOT_A_WORKLOAD = ("resources", "runtime", "launch", "requeue")


def plan_of(tracked: TrackedJob) -> Values:
    """Return the job's plan, which is empty if it has none that can be read."""
    try:
        return amended_values(tracked.run, tracked.job.id) if tracked.run else {}
    except ClusterqError:
        return {}


def script_start(tracked: TrackedJob, line_count: int) -> Text | None:
    """Return the first lines of the run directory's script, unwrapped."""
    if not tracked.run:
        return None
    try:
        script = read_user_bytes(tracked.run.folder / run_files.SCRIPT, "script").decode(errors="replace")
    except ClusterqError:
        return None
    text = script_view("\n".join(hide_credentials(script).splitlines()[:line_count]))
    text.no_wrap, text.overflow = True, "ellipsis"
    return text


def _section(values: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = values.get(name)
    return section if isinstance(section, dict) else {}


def _words(value: object) -> str:
    if isinstance(value, list):
        return redact(shlex.join(map(str, value)))
    if isinstance(value, bool):
        # A switch that is off is left out, like any empty value.
        return "on" if value else ""
    return redact(str(value))


def _settings(section: Mapping[str, Any], leave_out: tuple[str, ...] = ()) -> Facts:
    return [(key, _words(value)) for key, value in section.items() if key not in leave_out]


def request_facts(tracked: TrackedJob, plan: Values) -> Facts:
    job = tracked.job
    known: Facts = [
        ("nodes", job.nodes),
        ("gpus", job.gpus),
        ("partition", job.partition),
        ("time", format_duration(job.time_limit) if job.time_limit else ""),
        ("account", job.account),
        ("qos", job.qos),
    ]
    resources = _section(plan, "resources")
    merged = [(key, value or _words(resources.get(key, ""))) for key, value in known]
    return merged + _settings(resources, _KNOWN_TO_SLURM)


def command_facts(tracked: TrackedJob, plan: Values) -> Facts:
    if not plan:
        return [("script", redact(tracked.job.command)), ("submitted as", redact(tracked.job.submit_line))]
    found: Facts = [(key, _words(plan.get(key, ""))) for key in ("command", "body")]
    for name in plan:
        if name not in _NOT_A_WORKLOAD:
            found += _settings(_section(plan, name))
    return found + _settings(_section(plan, "launch"))


def environment_facts(plan: Values) -> Facts:
    """Return the software and the variables that the plan sets, with whatever may be a secret hidden."""
    runtime = _section(plan, "runtime")
    variables = _section(runtime, "env")
    found = _settings(runtime, ("env",))
    return found + [(name, redact_variable(name, str(value))) for name, value in variables.items()]


def restarts_in_words(tracked: TrackedJob, plan: Values) -> str:
    count, requeue = tracked.job.restarts, _section(plan, "requeue")
    words = f"requeued {counted(count, 'time')}" if count else "none"
    if requeue.get("enabled"):
        limit = f", at most {requeue['max_retries']} times" if "max_retries" in requeue else ""
        words += f"; it requeues itself{limit}"
    return words
