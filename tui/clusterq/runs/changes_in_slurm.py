"""Noticing what was changed of a job behind clusterq's back, as by `scontrol update`.

A change is a difference from what Slurm last said of the job, first right after its submit. So the site's default
QOS, or a partition that its plugin chose, is never one. Nor is what Slurm settles when the job starts.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.base.units import format_duration, number_ranges, parse_duration
from clusterq.runs.amendments import Amendment, Changes, read_amendments, record_amendment
from clusterq.runs.record import Run
from clusterq.slurm.arrays import task_numbers
from clusterq.slurm.dependencies import parse_dependency
from clusterq.slurm.jobs import Job
from clusterq.slurm.requests import JobRecord, Request, read_records

# What the last listing said of each job. The app lists again and again, and reads a run's file only on a change.
_LAST_LISTED: dict[tuple[Path, str], Request] = {}


def record_submit(runs: Sequence[Run]) -> None:
    """Keep what Slurm made of the request of one job, which may be a sweep's array of several runs.

    The job is in the queue by now, so nothing here may fail.
    """
    with suppress(ClusterqError):
        for record in read_records(runs[0].parent_id)[:1]:
            request = dict(record.request)
            if record.has_started:
                request.pop("nodes", None)
            for run in runs:
                record_amendment(run, Amendment("submit", {}, request=request))


class KnownRequests:
    """What Slurm last said of each task of a run."""

    def __init__(self, run: Run) -> None:
        self.amendments = [(task_numbers(item.tasks), item) for item in read_amendments(run)]
        self._first: Request = {} if run.workload == "script" else {"nodes": run.nodes}
        if run.partition:
            self._first["partition"] = run.partition

    def concerning(self, task: int | None) -> list[Amendment]:
        return [item for tasks, item in self.amendments if not tasks or task in tasks]

    def after(self, amendments: Iterable[Amendment]) -> Request:
        request = dict(self._first)
        for amendment in amendments:
            request |= amendment.request
        return request

    def of(self, task: int | None) -> Request:
        return self.after(self.concerning(task))


def differences(known: Request, record: JobRecord) -> Changes:
    """Return what someone changed, by a plan's dotted keys."""
    changes = {}
    can_tell_new = "qos" in known and "JobId" in record.fields and not record.has_started
    for key, value in record.request.items():
        before = known.get(key)
        # A job that named no count of nodes, or only the memory for each CPU, has been given one.
        is_new = before is None and key in ("nodes", "mem") and can_tell_new
        if is_new or (before not in (None, value) and not _is_slurms_choice(key, before, record)):
            changes[f"resources.{key}"] = value
    return changes


def _is_slurms_choice(key: str, before: object, record: JobRecord) -> bool:
    value, earlier = record.request[key], str(before)
    if key == "dependency":
        # Slurm drops each term that is met.
        return set(parse_dependency(value).terms) <= set(parse_dependency(earlier).terms)
    if key in ("partition", "qos") and set(value.split(",")) == set(earlier.split(",")):
        return True
    if key == "nodes" and record.state in ("COMPLETING", "NODE_FAIL"):
        # Slurm counts only the nodes that the job has yet to leave, or those that are still up.
        return True
    if not record.has_started:
        return False
    if key in ("partition", "qos"):
        return value in earlier.split(",")
    if key == "time":
        # Backfill shortens a job that has --time-min.
        has_minimum = parse_duration(record.fields.get("TimeMin", ""))
        return bool(has_minimum) and (parse_duration(value) or 0) < (parse_duration(earlier) or float("inf"))
    # All of a node's memory becomes a number, and a reservation may draw a job to itself.
    return (key, earlier) in (("mem", "0"), ("reservation", ""))


def as_record(job: Job) -> JobRecord:
    """Return the part of a record that a listing has."""
    request: Request = {"partition": job.partition, "qos": job.qos, "account": job.account}
    if job.time_limit:
        request["time"] = format_duration(job.time_limit)
    if job.nodes:
        request["nodes"] = job.nodes
    return JobRecord(job.raw_id, job.task.strip("[]"), job.state, request, {"NodeList": job.nodelist})


def notice_changes(queued: Iterable[tuple[Run, Job]]) -> None:
    """Record any change that a listing hints at. The controller is asked only then, and once for a whole array."""
    known: dict[Path, KnownRequests] = {}
    changed: dict[Path, Run] = {}
    for run, job in queued:
        record = as_record(job)
        listed = record.request | {"gpus": job.gpus}
        if _LAST_LISTED.get((run.folder, job.id)) == listed or run.folder in changed or "+" in job.id:
            continue
        _LAST_LISTED[run.folder, job.id] = listed
        if run.folder not in known:
            known[run.folder] = KnownRequests(run)
        before = known[run.folder].of(min(task_numbers(job.task), default=None))
        asked_gpus = before.get("gpus_per_node", 0) * before.get("nodes", 0)
        if differences(before, record) or (job.state == "PENDING" and asked_gpus not in (0, job.gpus)):
            changed[run.folder] = run
    records_of = cache(read_records)
    for run in changed.values():
        with suppress(ClusterqError):
            record_changes(run, records_of(run.parent_id))


def records_of_run(run: Run, records: list[JobRecord]) -> list[JobRecord]:
    """Return a run's own among an array's records. A sweep's run is one task, and counts as a job by itself."""
    if not run.task:
        return records
    own = [record for record in records if record.has_task(int(run.task))]
    return [record._replace(tasks="") for record in own]


def record_changes(run: Run, records: list[JobRecord]) -> None:
    """Record how the records differ from what was known."""
    known = KnownRequests(run)
    # Tasks that were changed alike share one line.
    tasks_by_change = defaultdict[tuple[tuple[str, object], ...], set[int]](set)
    for record in records_of_run(run, records):
        if "HetJobId" in record.fields:
            continue
        tasks = task_numbers(record.tasks)
        if changes := differences(known.of(min(tasks, default=None)), record):
            tasks_by_change[tuple(changes.items())] |= tasks
    for items, tasks in tasks_by_change.items():
        request = {key.removeprefix("resources."): value for key, value in items}
        record_with_counts(run, Amendment("slurm", dict(items), tasks=number_ranges(tasks), request=request))


def record_with_counts(run: Run, amendment: Amendment) -> None:
    """Append the amendment, and bring up to date what a listing shows of the job once Slurm has forgotten it."""
    record_amendment(run, amendment)
    if amendment.tasks or amendment.request.keys().isdisjoint({"partition", "nodes", "gpus_per_node"}):
        return
    stored, request = Run.load(run.folder), amendment.request
    nodes = request.get("nodes", stored.nodes)
    gpus = nodes * request.get("gpus_per_node", stored.gpus // max(stored.nodes, 1))
    replace(stored, partition=request.get("partition", stored.partition), nodes=nodes, gpus=gpus).save()
