"""Submitting a checked sweep: all of its jobs, or none."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from clusterq.base.files import without_syncing
from clusterq.plan.draft import Draft
from clusterq.plan.links import Links
from clusterq.runs.all_or_none import all_or_none
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.group import Group, id_of_folder
from clusterq.runs.record import Run
from clusterq.runs.store import run_folder
from clusterq.runs.submit import submit_draft
from clusterq.runs.submit_array import Task, submit_array
from clusterq.services.chains.linking import relink
from clusterq.services.checked import CheckedSweep
from clusterq.services.export_folders import own_folder
from clusterq.services.sweeps.batches import divide, read_array_limits
from clusterq.services.sweeps.stored_plan import store_plan
from clusterq.slurm.commands import SlurmRefused

_OVER_A_SUBMIT_LIMIT = re.compile(r"MaxSubmit|GrpSubmit|job submit limit")


def submit_sweep(
    sweep: CheckedSweep,
    snapshot: Snapshot | None,
    sbatch_options: Sequence[str] = (),
    *,
    replaces: bool = False,
) -> list[Run]:
    """Return the new runs, in the sweep's order."""
    assert len(sweep.runs) == sweep.size
    with all_or_none() as submits, ExitStack() as export_folders:
        group_id = sweep.runs[0].member.group
        if not group_id:
            group = _make_group(sweep)
            submits.folders.append(group.folder)
            group_id = group.id
        tasks = []
        for (member, checked, earlier), linked in zip(sweep.runs, _relinked(sweep), strict=True):
            draft = export_folders.enter_context(own_folder(linked, earlier, replaces_earlier=replaces))
            memory_bytes = checked.memory.total if checked.memory else None
            tasks.append(Task(draft, member._replace(group=group_id), memory_bytes))
        snapshot = snapshot or Snapshot([task.draft for task in tasks])
        try:
            # Waiting for the disk after each of thousands of small files would take most of the time.
            with without_syncing():
                runs = _submit_tasks(tasks, sweep, sbatch_options, snapshot)
        except SlurmRefused as refusal:
            if not _OVER_A_SUBMIT_LIMIT.search(refusal.cause):
                raise
            fix = (
                f"Each of its {sweep.size:,} runs counts as a job, with any --max-running. Give fewer values."
            )
            raise SlurmRefused(refusal.cause, fix) from refusal
    return sorted(runs, key=lambda run: run.position)


def _relinked(sweep: CheckedSweep) -> Iterator[Draft]:
    """Yield the drafts with what they come after brought up to date. Slurm is asked once for those alike."""
    fresh: dict[str, Links] = {}
    for run in sweep.runs:
        draft = run.checked.draft
        key = repr(draft.links)
        if key in fresh:
            yield replace(draft, links=fresh[key])
            continue
        linked = relink(draft, run.checked.findings)
        if linked.plan == draft.plan:
            fresh[key] = linked.links
        yield linked


def _make_group(sweep: CheckedSweep) -> Group:
    name = _common_name([run.checked.draft.plan.name or "" for run in sweep.runs])
    with run_folder(sweep.runs[0].checked.draft.profile.runs_dir, name) as folder:
        parameters = list(sweep.runs[0].member.params)
        group = Group(
            folder,
            id_of_folder(folder),
            name,
            time.time(),
            sweep.size,
            parameters,
            sweep.plan_keys,
            sweep.max_running,
        )
        store_plan(folder, sweep.values or {}, [run.checked.draft for run in sweep.runs])
        group.save()
    return group


def _common_name(names: list[str]) -> str:
    """Return the words with which all the names begin, as ptq of ptq-qwen and ptq-llama."""
    words = []
    for alike in zip(*(re.split(r"(?=[-_. =])", name) for name in set(names)), strict=False):
        if len(set(alike)) > 1:
            break
        words.append(alike[0])
    # An id that began with a dash would pass for an option.
    return "".join(words).strip("-_. ") or "sweep"


def _submit_tasks(
    tasks: list[Task], sweep: CheckedSweep, sbatch_options: Sequence[str], snapshot: Snapshot
) -> list[Run]:
    limits = read_array_limits()
    runs: list[Run] = []
    ids: list[str] = []
    for batch in divide([task.draft for task in tasks], limits.tasks, sweep.max_running):
        own = [tasks[index] for index in batch.runs]
        draft, member, memory_bytes = own[0]
        before = [*sweep.waits_for, *(ids[index] for index in batch.after)]
        if not own[1:]:
            new = [submit_draft(draft, memory_bytes, sbatch_options, snapshot, member=member, behind=before)]
        else:
            # A task's number is its run's position, where the site allows so high a number.
            numbers = [task.member.position for task in own]
            if max(numbers) >= limits.numbers:
                numbers = list(range(len(own)))
            numbered = dict(zip(numbers, own, strict=True))
            new = submit_array(numbered, batch.throttle, sbatch_options, snapshot, behind=before)
        runs += new
        ids.append(new[0].parent_id)
    return runs
