"""What a job asks for, as `scontrol show job` has it, and changing that in place."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from clusterq.base.units import format_duration, parse_duration
from clusterq.slurm import commands, scontrol
from clusterq.slurm.arrays import task_ranges
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.dependencies import parse_dependency
from clusterq.slurm.gres import count_gpus, requested_type

# By the names of a plan's resources, such as `time`. A key is missing where Slurm has yet to choose.
Request = dict[str, Any]

# Each of these texts has one name in the record, and one in an update.
_TEXTS = {
    "partition": "Partition",
    "qos": "QOS",
    "account": "Account",
    "constraint": "Features",
    "exclude": "ExcNodeList",
    "nodelist": "ReqNodeList",
    "reservation": "Reservation",
}
_COUNTS = ("nodes", "ntasks_per_node", "cpus_per_task")
# What users write there could pass for a field.
_FREE_TEXT = re.compile(r"\b(?:JobName|Command|SubmitLine|WorkDir|Std\w+|\w*Comment|Extra)=.*")
# For a new partition the controller looks up the job's association. Without accounting it finds none, and returns
# whatever errno its thread last had, before it has changed anything. On 26.05 that is EAGAIN about six times in seven.
_TRIES_TO_MOVE = 60
_GRES_PREFIX = re.compile(r"^gres[:/]")


class JobRecord(NamedTuple):
    raw_id: str
    # Of an array: the tasks that share this record, as in 3 or 4-9.
    tasks: str
    state: str
    request: Request
    fields: dict[str, str]

    @property
    def has_started(self) -> bool:
        return _text(self.fields, "NodeList") != ""

    def has_task(self, number: int) -> bool:
        if self.tasks.isdecimal():
            return int(self.tasks) == number
        return any(number in span for span in task_ranges(self.tasks))

    @property
    def counts_gpus_otherwise(self) -> bool:
        """Tell whether it asks for GPUs for the whole job, a task or a socket, and not for each node."""
        return any("gpu" in self.fields.get(f"TresPer{unit}", "") for unit in ("Job", "Task", "Socket"))

    @property
    def fixed_tasks(self) -> int | None:
        """Return the number of tasks if --ntasks gave it, so that it does not follow the nodes."""
        tasks, nodes = _count(self.fields.get("NumTasks", "")), _count(self.fields.get("NumNodes", ""))
        return tasks if tasks != nodes * self.request.get("ntasks_per_node", 1) and tasks else None


def read_records(job_id: str) -> list[JobRecord]:
    """Return the records of a job, or of all of an array's tasks. There are none once Slurm has forgotten it."""
    try:
        return parse_records(commands.run("scontrol", "show", "job", job_id).stdout)
    except SlurmRefused as refusal:
        if "Invalid job id" in refusal.cause:
            return []
        raise


def parse_records(text: str) -> list[JobRecord]:
    found = []
    for fields in scontrol.records(_FREE_TEXT.sub("", text), "JobId"):
        if "JobState" in fields:
            tasks = fields.get("ArrayTaskId", "").partition("%")[0]
            found.append(JobRecord(fields["JobId"], tasks, fields["JobState"], _request(fields), fields))
    return found


def _text(fields: dict[str, str], name: str) -> str:
    value = fields.get(name, "")
    return "" if value == "(null)" else value


def _count(text: str) -> int:
    """Return the number that the text begins with, or 0."""
    match = re.match(r"\d{1,9}", text, re.ASCII)
    return int(match[0]) if match else 0


def _request(fields: dict[str, str]) -> Request:
    request: Request = {key: _text(fields, name) for key, name in _TEXTS.items()}
    limit = fields.get("TimeLimit", "")
    if seconds := parse_duration(limit):
        request["time"] = format_duration(seconds)
    elif limit == "UNLIMITED":
        request["time"] = limit
    # While a job waits, a count that was asked for reads 2-2. A bare number is then only Slurm's guess.
    least, _, most = fields.get("NumNodes", "").partition("-")
    if _count(least) and (least == most or _text(fields, "NodeList")):
        request["nodes"] = _count(least)
    for key, name in (("ntasks_per_node", "NtasksPerN:B:S:C"), ("cpus_per_task", "CPUs/Task")):
        if count := _count(fields.get(name, "")):
            request[key] = count
    if size := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([MGT]?)", fields.get("MinMemoryNode", "")):
        request["mem"] = memory_in_words(int(float(size[1]) * 1024 ** "MGT".index(size[2] or "M")))
    gres = _text(fields, "TresPerNode")
    request |= {"gpus_per_node": count_gpus(gres), "gpu_type": requested_type(gres) or ""}
    request["dependency"] = str(parse_dependency(_text(fields, "Dependency")))
    return request


def memory_in_words(mib: int) -> str:
    return f"{mib}M" if mib else "0"


def update_settings(record: JobRecord, wanted: Request, keys: Collection[str]) -> list[str]:
    """Return the words with which `scontrol update` gives a job the wanted value for each of these keys."""
    settings = [f"{name}={wanted[key]}" for key, name in _TEXTS.items() if key in keys]
    if "time" in keys:
        settings.append(f"TimeLimit={wanted.get('time', 'UNLIMITED')}")
    if "nodes" in keys:
        nodes = wanted.get("nodes")
        settings.append(
            f"NumNodes={nodes}-{nodes}" if nodes else f"NumNodes={record.fields.get('NumNodes', 1)}"
        )
    if "dependency" in keys:
        settings.append(f"Dependency={wanted['dependency']}")
    if "mem" in keys and "mem" in wanted:
        settings.append(f"MinMemoryNode={wanted['mem'].removesuffix('M')}")
    elif "mem" in keys:
        settings.append(f"MinMemoryCPU={record.fields.get('MinMemoryCPU', '0')}")
    if "gpus_per_node" in keys or "gpu_type" in keys:
        settings.append(f"Gres={_gres(record, wanted)}")
    if any(key in keys for key in _COUNTS):
        settings += _counts(record, wanted)
    elif record.state == "PENDING" and set(keys) != {"time"}:
        # Slurm takes this only from a job that waits, and before the rest. A job that has just started is thus
        # left wholly as it is.
        settings.append(f"MinCPUsNode={record.fields.get('MinCPUsNode', 1)}")
    return settings


def _gres(record: JobRecord, wanted: Request) -> str:
    """Return all that the job needs on each node, since an update replaces the whole list."""
    entries = [_GRES_PREFIX.sub("", entry) for entry in _text(record.fields, "TresPerNode").split(",")]
    others = [entry for entry in entries if entry and re.split("[:=]", entry)[0] != "gpu"]
    gpus = ":".join(filter(None, ["gpu", wanted["gpu_type"], str(wanted["gpus_per_node"])]))
    return ",".join([gpus, *others])


def _counts(record: JobRecord, wanted: Request) -> list[str]:
    """Return every count of nodes, tasks and CPUs. Slurm works out none of them anew when another shrinks."""
    nodes = wanted.get("nodes") or _count(record.fields.get("NumNodes", "")) or 1
    per_node, cpus = wanted.get("ntasks_per_node"), wanted.get("cpus_per_task", 1)
    tasks = record.fixed_tasks or nodes * (per_node or 1)
    settings = [f"NumTasks={tasks}", f"NumCPUs={tasks * cpus}", f"MinCPUsNode={(per_node or 1) * cpus}"]
    settings.append(f"CPUsPerTask={cpus}")
    if per_node:
        settings.append(f"TasksPerNode={per_node}")
    return settings


def updates_fully() -> bool:
    """Tell whether this Slurm renews SLURM_NTASKS after an update, and replaces a request for GPUs.

    22.05 lays the new GPUs over the old, so that a job needs both types and never starts. 24.11 is the
    oldest release that was seen to do both right.
    """
    return scontrol.release() >= (24, 11)


def moves_jobs() -> bool:
    """Tell whether a new partition can be counted on. Without accounting, 26.05 takes it only by chance."""
    return scontrol.release() < (25, 0) or scontrol.keeps_accounts()


def update_job(job_id: str, settings: list[str]) -> None:
    """Send one update. If Slurm refuses one setting, it may have taken others."""
    is_move = any(setting.startswith(("Partition=", "Account=")) for setting in settings)
    for tries_left in reversed(range(_TRIES_TO_MOVE if is_move else 1)):
        try:
            commands.run("scontrol", "update", f"JobId={job_id}", *settings)
            return
        except SlurmRefused as refusal:
            if not tries_left or "temporarily unavailable" not in refusal.cause:
                raise
