"""The options that a job had beyond its script's directives, told from Slurm's record of it."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from clusterq.base.units import number_ranges, parse_duration, parse_memory_mib
from clusterq.runs.tracking import TrackedJob
from clusterq.sbatch.options import SlurmOption
from clusterq.sbatch.request import Request
from clusterq.slurm.arrays import task_numbers
from clusterq.slurm.job_origin import Origin
from clusterq.slurm.jobs import Job
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.slurm.requests import JobRecord
from clusterq.slurm.scontrol import read_config

# Slurm forgets an array's tasks one by one, by default this long after each has ended.
_MIN_JOB_AGE = 300
_SAME_NAME = "partition qos account constraint exclude nodelist reservation time mem nodes dependency".split()
# What a record shows of a job that asked for nothing.
_UNASKED = {"nodes": "1", "cpus-per-task": "1", "ntasks": "1", "mem": "0", "nice": "0", "time": "UNLIMITED"}
# scontrol can change these, and a site seldom sets them itself.
_OFTEN_CHANGED = ("time", "exclude", "nodelist", "reservation", "constraint")
_GRES_PREFIX = re.compile(r"(?<![^,])gres[:/]")


def beyond_request(parts: list[TrackedJob], origin: Origin, known: Request, script: str) -> list[SlurmOption]:
    """Return the options that make the known request into the recorded one.

    With the submit line, that is only what scontrol has changed since. Without, it is all that the record tells.
    """
    job, record = parts[0].job, origin.record
    if not record:
        return []
    recorded = dict(_in_record(record, job, known))
    if origin.submit_line:
        recorded = {
            name: value for name, value in recorded.items() if name in known or name in _OFTEN_CHANGED
        }
    else:
        recorded |= _only_on_a_submit_line(record, job, known)
        recorded |= {"comment": origin.comment, "array": _array(parts, record, known)}
        if job.name != Path(script).name or "job-name" in known:
            recorded["job-name"] = job.name
    options = []
    for name, value in recorded.items():
        if name in known:
            differs = value is not None and not _is_same(name, value, known.value(name) or "", job)
        else:
            differs = value not in ("", _UNASKED.get(name, ""))
        if differs:
            options.append(SlurmOption(name, value))
    return options


def _in_record(record: JobRecord, job: Job, known: Request) -> Iterator[tuple[str, str | None]]:
    request, fields = record.request, record.fields
    for name in (*_SAME_NAME, "ntasks-per-node", "cpus-per-task"):
        value = request.get(name.replace("-", "_"), "")
        # Slurm drops the terms of a dependency as they are met, and shows no QOS or account without accounting.
        if value != "":
            yield name, str(value)
    yield "ntasks", str(record.fixed_tasks or known.value("ntasks") or "")
    per_cpu = "" if "mem-per-gpu" in known else fields.get("MinMemoryCPU", "")
    if per_cpu and ("mem-per-cpu" in known or "mem" in known or not _is_default_memory(per_cpu)):
        yield "mem-per-cpu", per_cpu
    per_node = _GRES_PREFIX.sub("", fields.get("TresPerNode", ""))
    if "gpus-per-node" in known:
        yield "gpus-per-node", _gpus_in(per_node)
    elif per_node:
        yield "gres", per_node
    for name, field in (("gpus", "TresPerJob"), ("gpus-per-task", "TresPerTask")):
        if gpus := _gpus_in(_GRES_PREFIX.sub("", fields.get(field, ""))):
            yield name, gpus


def _is_default_memory(per_cpu: str) -> bool:
    return parse_memory_mib(per_cpu) == parse_memory_mib(read_config().get("DefMemPerCPU", ""))


def _gpus_in(tres: str) -> str:
    """Return `[TYPE:]COUNT`. Newer releases write = before the count."""
    gpus = re.search(r"(?:^|,)gpu[:=]([^,]+)", tres)
    return gpus[1].replace("=", ":") if gpus else ""


def _only_on_a_submit_line(record: JobRecord, job: Job, known: Request) -> dict[str, str | None]:
    fields = record.fields
    found: dict[str, str | None] = {"nice": fields.get("Nice", "0")}
    for name, path in (("output", job.stdout), ("error", job.stderr)):
        is_default = re.fullmatch(rf"{re.escape(job.workdir)}/slurm-(%A_%a|%j|[\d_]+)\.out", path)
        if path and not is_default and not (name == "error" and path == job.stdout):
            found[name] = _as_pattern(path, job)
    if fields.get("OverSubscribe") in ("NO", "EXCLUSIVE") or fields.get("Exclusive") == "NODE":
        found["exclusive"] = None
    if fields.get("Requeue") == "0":
        found["no-requeue"] = None
    for name, field in (("mail-user", "MailUser"), ("mail-type", "MailType"), ("licenses", "Licenses")):
        if name not in known and fields.get(field, "(null)") not in ("(null)", "NONE"):
            found[name] = fields[field]
    return found


def _as_pattern(path: str, job: Job) -> str:
    """Some releases show a log's name with the ids filled in. The new job must not write over that file."""
    if job.task:
        path = re.sub(rf"(?<!\d){job.parent_id}([_-]){re.escape(job.task)}(?!\d)", r"%A\1%a", path)
    folder, slash, name = path.rpartition("/")
    return folder + slash + re.sub(rf"(?<!\d){job.raw_id}(?!\d)", "%j", name)


def _array(parts: list[TrackedJob], record: JobRecord, known: Request) -> str:
    tasks: set[int] = set()
    for part in parts:
        tasks |= task_numbers(part.job.task)
    written = known.value("array") or ""
    may_be_forgotten = time.time() - (parts[0].job.submitted or 0) > _MIN_JOB_AGE
    if tasks and may_be_forgotten and tasks <= task_numbers(written):
        return written
    throttle = record.fields.get("ArrayTaskThrottle", "0")
    if tasks and throttle != "0":
        return f"{number_ranges(tasks)}%{throttle}"
    return number_ranges(tasks)


def _is_same(name: str, recorded: str, written: str, job: Job) -> bool:
    """Tell whether a recorded value is only Slurm's spelling, or choice, of the written one."""
    if name == "time":
        # Slurm rounds up to minutes.
        return 0 <= (parse_duration(recorded) or 0) - (parse_duration(written) or 0) < 60
    if name.startswith("mem"):
        return parse_memory_mib(recorded) == parse_memory_mib(written)
    if name in ("exclude", "nodelist"):
        return set(expand_nodelist(recorded)) == set(expand_nodelist(written))
    if name in ("output", "error"):
        # Some releases show the name with the pattern filled in.
        is_expanded = "%" in written.replace("%j", "") and "%" not in recorded
        return is_expanded or recorded == str(Path(job.workdir, written))
    if name == "array":
        has_same_throttle = recorded.partition("%")[2] == written.partition("%")[2]
        return has_same_throttle and task_numbers(recorded) == task_numbers(written)
    if name == "partition":
        return set(recorded.split(",")) <= set(written.split(","))
    if name == "nodes" and "-" in written:
        return True
    if name == "gres":
        return recorded.replace("=", ":") in (written, f"{written}:1")
    return name == "dependency" or recorded.lower() == written.lower()
