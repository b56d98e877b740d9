"""A form's fields: one for every key of a plan, so that a new key is in the form without further work."""

import shlex
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from clusterq.base.errors import BadInput
from clusterq.plan.flags import PANELS
from clusterq.plan.model import Plan
from clusterq.plan.profile import PATH_KEYS
from clusterq.plan.storage import field_types
from clusterq.plan.sweep.expansion import MAX_RUNNING, SWEEP
from clusterq.plan.sweep.lists import as_flag, from_flags, read_table
from clusterq_ptq.spec.declaration import declared_options, declared_paths
from clusterq_ptq.spec.export_jobs import EvaluateSettings, ServeSettings
from clusterq_ptq.spec.options import CommTestSettings
from clusterq_ptq.spec.servers import JupyterSettings, TensorBoardSettings

Kind = Literal["text", "number", "switch", "choice", "words", "variables", "lines", "sweep"]

WORKLOAD = "workload"
REMOVED = '""'  # Typed to drop what the profile says.

# In the order shown. The rest follow, behind "more".
USUAL = {
    WORKLOAD: "Workload",
    "quantize.model": "Model",
    "quantize.serve_on": "Serve on",
    "quantize.max_kl": "Quality to lose",
    "quantize.recipe": "Recipe",
    "quantize.dataset": "Data set",
    "quantize.calib_size": "Samples",
    "quantize.device": "Device",
    "quantize.export_dir": "Export folder",
    "serve.model": "Export",
    "serve.flags": "vLLM options",
    "evaluate.model": "Export",
    "evaluate.source": "Source",
    "evaluate.tasks": "Tasks",
    "evaluate.device": "Device",
    "jupyter.folder": "Folder",
    "tensorboard.logdir": "Log folder",
    "command": "Command",
    "body": "Shell",
    "comm_test.device": "Device",
    "comm_test.timeout": "Timeout",
    SWEEP: "Sweep",
    MAX_RUNNING: "Max running",
    "name": "Job name",
    "resources.partition": "Partition",
    "resources.gpu_type": "GPU type",
    "resources.gpus": "GPUs in all",
    "resources.nodes": "Nodes",
    "resources.gpus_per_node": "GPUs per node",
    "resources.time": "Time limit",
    "resources.cpus_per_task": "CPUs per task",
    "resources.mem": "Memory",
    "resources.account": "Account",
    "resources.qos": "QOS",
    "runtime.venv": "Virtual env",
    "runtime.conda": "Conda env",
    "runtime.modules": "Modules",
    "runtime.image": "Image",
    "runtime.env": "Variables",
    "launch.launcher": "Launcher",
    "launch.launcher_flags": "Launcher options",
    "launch.workdir": "Working folder",
}
# The labels that their keys do not give, of the fields behind "more".
_LABELS = {
    "quantize.max_perplexity_increase": "Perplexity rise",
    "quantize.eval_dataset_config": "Eval data config",
    "quantize.eval_dataset_split": "Eval data split",
    "resources.ntasks_per_node": "Tasks per node",
    "launch.nproc_per_node": "Ranks per node",
    "launch.mpi": "MPI",
    "requeue.enabled": "Requeue",
}
_TABLES_WITHOUT_FLAGS = {
    "comm_test": CommTestSettings,
    "serve": ServeSettings,
    "evaluate": EvaluateSettings,
    "jupyter": JupyterSettings,
    "tensorboard": TensorBoardSettings,
}
_HELP_WITHOUT_A_FLAG = {
    WORKLOAD: "What the job runs.",
    "command": "Your program and its arguments, as in a shell. It is started once for each rank.",
    "body": "Shell that does its own launching. It goes under the directives as it stands.",
    "shell": "It marks the allocation of a `clusterq shell`.",
    SWEEP: "One run for each combination, as in lr=1e-4,3e-4 seed=1..3. A name fills {lr}, or is a key such as recipe.",
    MAX_RUNNING: "The most runs of the sweep at once.",
    "description": "A note on what the plan is for.",
    "resources.gpu_request": "How this site wants GPUs asked for.",
    "runtime.path": "Folders to put first on PATH.",
    "runtime.base_path": "Folders to put on PATH before the modules are loaded.",
    "runtime.pass_env": "Names of variables to pass on from your shell, such as tokens.",
    "launch.nsys_flags": "Options for nsys profile.",
    "launch.alert_profile": "The profile whose on_alert the job runs.",
    "requeue.hang_seconds": "How long a hung job stands still before it requeues itself.",
    "requeue.signal": "The signal that warns the ranks.",
    "requeue.warn_seconds": "How long before the time limit they are warned.",
}
_SECTIONS = ("resources", "runtime", "launch", "requeue")


@dataclass(frozen=True)
class Field:
    key: str
    label: str
    section: str
    kind: Kind = "text"
    options: tuple[str, ...] = ()
    help: str = ""
    holds_paths: bool = False
    # Which row of a long value this is, in the list.
    line: int = 0

    def as_text(self, value: Any) -> str:
        if value is None:
            return ""
        if value in ("", []):
            return REMOVED
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, dict) and self.kind == "sweep":
            return shlex.join(as_flag(name, values) for name, values in read_table(value).items())
        if isinstance(value, dict):
            return shlex.join(f"{name}={item}" for name, item in value.items())
        return shlex.join(map(str, value)) if isinstance(value, list) else str(value)

    def parse(self, text: str) -> Any:
        """Numbers stay text, as flags do, for the plan's own rules to judge."""
        if text == REMOVED:
            return [] if self.kind == "words" else ""
        if self.kind == "switch":
            return text == "yes"
        if self.kind not in ("words", "variables", "sweep"):
            return text if self.kind == "lines" else text.strip()
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise BadInput(
                f"{self.key} has a quote or a backslash that is left open.", "Close it."
            ) from error
        if self.kind == "words":
            return words
        if self.kind == "sweep":
            return from_flags(words)
        if not all("=" in word for word in words):
            raise BadInput(f"{self.key} holds a word without =.", "Write NAME=VALUE, with spaces between.")
        return dict(word.split("=", 1) for word in words)


@cache
def plan_fields() -> dict[str, Field]:
    helps = {flag.key: flag.help for panel in PANELS.values() for flag in panel} | _HELP_WITHOUT_A_FLAG
    paths = {"command", "runtime.env"}
    for table, names in PATH_KEYS.items():
        paths.update(f"{table}.{name}" for name in names)
    for table, settings in _TABLES_WITHOUT_FLAGS.items():
        paths.update(f"{table}.{name}" for name in declared_paths(settings))
        for name, declared in declared_options(settings).items():
            helps[f"{table}.{name}"] = declared.option.help
    types = {key: kind for key, kind in field_types(Plan).items() if not _is_table(kind)}
    # These two are no keys of any one run's plan.
    types |= {SWEEP: dict, MAX_RUNNING: int}
    fields = [Field(WORKLOAD, USUAL[WORKLOAD], "Job", "choice", help=helps[WORKLOAD])]
    usual_keys = [key for key in USUAL if key in types]
    other_keys = [key for key in types if key not in USUAL]
    for key in usual_keys + other_keys:
        table, _, name = key.rpartition(".")
        section = table.title() if table in _SECTIONS else "Job"
        kind, options = _kind_of(key, types[key])
        label = USUAL.get(key) or _LABELS.get(key) or _label(name)
        fields.append(Field(key, label, section, kind, options, helps.get(key, ""), key in paths))
    order = ["Job", *(name.title() for name in _SECTIONS)]
    fields.sort(key=lambda field: order.index(field.section))
    return {field.key: field for field in fields}


def _label(name: str) -> str:
    words = name.replace("_", " ").capitalize()
    return words.replace("Gpu", "GPU").replace("Kv", "KV")


def _is_table(kind: Any) -> bool:
    parts = (kind, *get_args(kind))
    return any(
        get_origin(part) is None and isinstance(part, type) and issubclass(part, BaseModel) for part in parts
    )


def _kind_of(key: str, kind: Any) -> tuple[Kind, tuple[str, ...]]:
    if key in ("body", "runtime.setup"):
        return "lines", ()
    if key == SWEEP:
        return "sweep", ()
    if get_origin(kind) in (list, dict):
        return "words" if get_origin(kind) is list else "variables", ()
    for part in (kind, *get_args(kind)):
        if part is bool:
            return "switch", ()
        if get_origin(part) is Literal:
            return "choice", get_args(part)
        if {int, float} & {part, *get_args(part)[:1]}:
            return "number", ()
    return "text", ()
