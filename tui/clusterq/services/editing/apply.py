"""Sending an edit to Slurm, whole or not at all.

Slurm applies an update a setting at a time, and keeps those before the one that it refuses. So the job is read back,
and if anything is amiss, all that was changed is put back. The job is never held meanwhile: a hold would take from it
the priority that it has gained by waiting.
"""

import re
from collections.abc import Collection

from clusterq.base.errors import ClusterqError, Interrupted, SlurmUnreachable
from clusterq.base.findings import Finding
from clusterq.base.units import number_ranges
from clusterq.runs.amendments import Amendment, record_amendment
from clusterq.runs.changes_in_slurm import record_with_counts
from clusterq.services.chains.handover import record_new_after
from clusterq.services.editing.new_plan import is_same
from clusterq.services.editing.prepare import Edit, Update
from clusterq.services.editing.targets import Target
from clusterq.slurm.arrays import id_of_tasks, task_numbers
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.jobs import current_user
from clusterq.slurm.requests import JobRecord, Request, read_records, update_job, update_settings

_TOO_LATE = re.compile("no longer pending|already finished")


def apply_edit(edit: Edit) -> list[Finding]:
    """Make the updates and record them. Return what there is to tell beyond that."""
    tried: list[Update] = []
    changed: list[list[JobRecord]] = []
    try:
        for update in edit.updates:
            tried.append(update)
            changed.append(_send(edit, update))
        if edit.updates and not any(changed):
            raise _has_started(edit)
    except SlurmUnreachable as error:
        fix = (
            f"See whether it was made with `scontrol show job {tried[-1].target.job_id}`, or run this again."
        )
        raise SlurmUnreachable(f"{error.cause} The change may have been made all the same.", fix) from error
    except SlurmRefused as refusal:
        raise SlurmRefused(f"{refusal.cause} {_put_back(tried)}", refusal.fix) from refusal
    except KeyboardInterrupt:
        raise Interrupted(f"The edit was interrupted. {_put_back(tried)}") from None
    notes = []
    for update, records in zip(edit.updates, changed, strict=True):
        notes += _record(edit, update, records)
    return notes


def _send(edit: Edit, update: Update) -> list[JobRecord]:
    """Return the records that have the change. Those that started before it came are not among them."""
    target = update.target
    refusal = _update(target, target.record.request | update.wanted, update.wanted)
    records = _read_back(update)
    untouched = [record for record in records if _not_taken(update, record)]
    # Of a job that started just before, Slurm refuses the whole update.
    overtaken = [record for record in untouched if record.state != target.record.state]
    if refusal and "dependency" in update.wanted:
        overtaken += [record for record in records if record.state != "PENDING" and record not in overtaken]
    if refusal and not (overtaken and _TOO_LATE.search(refusal.cause)):
        raise _in_plain_words(edit, update, refusal)
    for record in untouched:
        if record not in overtaken:
            names = " and ".join(_not_taken(update, record))
            cause = f"Slurm left the {names} of job {target.job_id} as it was, which this site does not let you change."
            if names in ("qos", "account") and not record.request[names]:
                cause = f"This cluster keeps no accounts, so a job has no {names}."
                raise SlurmRefused(cause, f"Leave out --{names}.")
            raise SlurmRefused(cause, target.how_to_replace(edit.asked))
    return [record for record in records if record not in overtaken]


def _update(target: Target, request: Request, names: Collection[str]) -> SlurmRefused | None:
    """Return Slurm's refusal, if there is one. A task that has started does not keep the others from the change."""
    too_late = None
    for job_id in target.ids_to_update(names):
        try:
            update_job(job_id, update_settings(target.record, request, names))
        except SlurmRefused as refusal:
            if not _TOO_LATE.search(refusal.cause):
                return refusal
            too_late = refusal
    return too_late


def _read_back(update: Update) -> list[JobRecord]:
    return update.target.own(read_records(update.target.tracked.job.parent_id))


def _not_taken(update: Update, record: JobRecord) -> list[str]:
    """Return the keys that still have their old values. A dependency does not tell: one that is met is dropped."""
    before = update.target.record.request
    names = [name for name in update.wanted if name != "dependency"]
    return [name for name in names if is_same(name, record.request.get(name), before.get(name))]


def _has_started(edit: Edit) -> SlurmRefused:
    fix = edit.updates[0].target.how_to_replace(edit.asked)
    return SlurmRefused(f"Job {edit.job_id} started or ended before the change reached Slurm.", fix)


def _in_plain_words(edit: Edit, update: Update, refusal: SlurmRefused) -> SlurmRefused:
    target, fix = update.target, update.target.how_to_replace(edit.asked)
    job_id, job = target.job_id, target.tracked.job
    if job.user != current_user() and ("denied" in refusal.cause or "Invalid user" in refusal.cause):
        return SlurmRefused(f"Job {job_id} is {job.user}'s, and only they or an operator can change it.")
    if "denied" in refusal.cause and "time" in update.wanted:
        which = "a job that waits" if target.record.state == "PENDING" else "a running job"
        line = f"scontrol update JobId={job_id} TimeLimit={update.wanted['time']}"
        return SlurmRefused(
            f"Only an operator can give {which} that much more time.", f"Ask one for `{line}`. Or: {fix}"
        )
    if "temporarily unavailable" in refusal.cause and update.wanted.keys() & {"partition", "account"}:
        return SlurmRefused(
            "This release of Slurm cannot move a job that has no association in its accounting.", fix
        )
    return SlurmRefused(f"Cannot change job {job_id}. {refusal.cause}", fix)


def _put_back(updates: list[Update]) -> str:
    """Undo what Slurm took of these updates, and return a sentence on how that went."""
    stuck = set()
    for update in updates:
        target = update.target
        try:
            if names := _differing(update):
                _update(target, target.record.request, names)
                stuck |= {f"{name} of job {target.job_id}" for name in _differing(update)}
        except SlurmUnreachable:
            return f"Slurm then stopped answering, so job {target.job_id} may keep a part of the change."
    if stuck:
        return f"Slurm kept a part, and would not put it back: the {', the '.join(sorted(stuck))}."
    return "Nothing was changed."


def _differing(update: Update) -> set[str]:
    before, names = update.target.record, set()
    for record in _read_back(update):
        if record.state == before.state or not _not_taken(update, record):
            for name in update.wanted:
                if not is_same(name, record.request.get(name), before.request.get(name)):
                    names.add(name)
    return names


def _record(edit: Edit, update: Update, records: list[JobRecord]) -> list[Finding]:
    target, notes = update.target, []
    tasks = set[int]().union(*(task_numbers(record.tasks) for record in records)) & target.tasks
    if not records or tasks != target.tasks:
        late = target.job_id
        if tasks:
            late = id_of_tasks(target.tracked.job.parent_id, target.tasks - tasks)
        notes.append(Finding("started", "warning", f"Job {late} started meanwhile, with the old request."))
    if not records:
        return notes
    taken = {name: records[0].request.get(name, value) for name, value in update.wanted.items()}
    for name, value in taken.items():
        # Slurm drops a dependency that is met, and settles other values when the job starts.
        is_comparable = name != "dependency" and not records[0].has_started
        if is_comparable and not is_same(name, value, update.wanted[name]):
            notes.append(
                Finding("adjusted", "warning", f"Slurm made the {name} {value}, not {update.wanted[name]}.")
            )
    try:
        if update.links:
            record_new_after(target.job_id, target.runs, update.links)
        for run in target.runs:
            if run.task and int(run.task) not in tasks:
                continue
            if run.array and "_" not in edit.job_id:
                # The user meant the whole array, so a resubmit gives the change to the tasks that had started too.
                record_amendment(run, Amendment("edit", update.changes, update.defaulted))
            own_tasks = number_ranges(tasks) if run.array else ""
            record_with_counts(run, Amendment("edit", update.changes, update.defaulted, own_tasks, taken))
    except ClusterqError as error:
        message = f"A resubmit may not know of this change. {error.cause}"
        notes.append(Finding("not-recorded", "warning", message, error.fix))
    return notes
