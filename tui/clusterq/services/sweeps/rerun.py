"""Running some of a sweep's runs again. Each new run takes the old one's position in the group."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.findings import Finding
from clusterq.base.units import counted, number_ranges
from clusterq.plan.arguments import ArgumentChanges
from clusterq.plan.storage import Values
from clusterq.plan.sweep.expansion import MAX_RUNNING, RUN, Combination, label_of, read_limit
from clusterq.plan.sweep.outputs import check_outputs, move_apart
from clusterq.plan.sweep.placeholders import filled
from clusterq.runs.changes_in_slurm import record_changes
from clusterq.runs.code.record import read_code
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.group import Member, find_group
from clusterq.runs.lookup import require_known_state, track_group
from clusterq.runs.record import Run
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob
from clusterq.services import job_control
from clusterq.services.arguments import with_changes
from clusterq.services.chains.handover import hand_over
from clusterq.services.checked import Checked, CheckedSweep
from clusterq.services.planning import Planner, rerun, values_of_run
from clusterq.services.sweeps.checking import PlannedRun, check_runs
from clusterq.services.sweeps.membership import Varied
from clusterq.services.sweeps.submitting import submit_sweep
from clusterq.slurm.arrays import task_numbers
from clusterq.slurm.requests import read_records
from clusterq_ptq.spec import run_files


@dataclass(frozen=True)
class SweepRerun:
    checked: Checked
    # The old attempts that still wait or run, and that give way.
    replaced: list[TrackedJob]
    # The code that the new runs get, if not today's.
    snapshot: Snapshot | None = None

    def submit(self) -> tuple[list[Run], list[Finding]]:
        """Return the new runs, and what became of other jobs."""
        sweep = self.checked.sweep
        assert sweep
        runs = submit_sweep(sweep, self.snapshot, replaces=bool(self.replaced))
        assert sweep.runs[0].earlier
        told = hand_over(sweep.runs[0].earlier, runs[0])
        if self.replaced:
            job_control.apply("cancel", [old.job for old in self.replaced])
            told.append(Finding("replace", "note", f"Cancelled {counted(len(self.replaced), 'old run')}."))
        return runs, told


def check_rerun(
    chosen: list[TrackedJob],
    changes: Values,
    site: str | None = None,
    arguments: ArgumentChanges | None = None,
    *,
    only_failed: bool,
    replaces: bool = False,
    same_code: bool = False,
    thorough: bool = False,
) -> SweepRerun | None:
    """Plan and check the rerun of these runs of one sweep. Return None if there is nothing to run again."""
    require_known_state(chosen)
    positions = {item.run.position for item in chosen if item.run}
    group_id = next(item.run.group for item in chosen if item.run)
    # It is the latest attempts that count: a run that has been rerun since has not failed.
    latest = track_group(group_id)
    record_outcomes(latest)
    old = [item for item in latest if item.run and item.run.position in positions]
    old = [item for item in old if item.job.has_failed or not only_failed]
    if not old:
        return None
    group = find_group(group_id)
    plan_keys = group.plan_keys if group else {}
    changes = dict(changes)
    limit = read_limit(changes.pop(MAX_RUNNING, None)) or (group.max_running if group else None)

    planner, planned, findings = _plan_again(old, changes, arguments, site, Varied.of(group_id))
    active = [item for item in old if not item.job.has_ended]
    replaced = active if replaces else []
    if active and not replaces:
        message = f"{counted(len(active), 'run')} of these still wait or run, such as {active[0].job.id}."
        findings.append(
            Finding("second-copy", "warning", message, "With --replace, the new runs take their places.")
        )
    blank = CheckedSweep([], len(planned), plan_keys, limit, waits_for=tuple(_on_nodes(replaced)))
    others = [item for item in latest if not item.job.has_ended and item not in replaced]
    within_limit = _within_limit(blank, others)
    if within_limit.waits_for != blank.waits_for:
        message = (
            f"To keep to the limit, they start after the {counted(len(others), 'run')} still in the queue."
        )
        findings.append(Finding("sweep", "note", message))
    snapshot = code_of([item.run for item in old if item.run]) if same_code else None
    checked = check_runs(planned, partial(planner.check_run, thorough=thorough), within_limit, findings)
    return SweepRerun(planner.with_room_checked(checked), replaced, snapshot)


def code_of(runs: list[Run]) -> Snapshot:
    """Return the frozen code that these runs have in common, or raise BadInput."""
    copies = {(run.folder / run_files.CODE).resolve(): run for run in runs}
    records = [read_code(run.folder) for run in copies.values()]
    if len({record and record.digest for record in records}) > 1:
        first, last = runs[0].job_id, list(copies.values())[-1].job_id
        raise BadInput(
            f"These runs did not all have the same code: job {first} and job {last} have copies of their own.",
            "Name those of one submit, as in 12_[3-5], or leave out --same-code.",
        )
    return Snapshot.of_run(runs[0].folder, runs[0].job_id or "")


def _plan_again(
    old: list[TrackedJob],
    changes: Values,
    arguments: ArgumentChanges | None,
    site: str | None,
    varied: Varied,
) -> tuple[Planner, list[PlannedRun], list[Finding]]:
    """Return each run's plan with the changes, in which placeholders stand for its own parameters."""
    runs = [item.run for item in old if item.run]
    _catch_up(old)
    combinations, notes = [], []
    for run in runs:
        label = label_of(run.params)
        fills = {RUN: label} | run.params
        planner, values, told = rerun(run, filled(changes, fills), site, is_caught_up=True)
        if arguments:
            values, changed = with_changes(values, ArgumentChanges(**filled(asdict(arguments), fills)))
            told += changed
        before = values_of_run(run) if changes or arguments else values
        if name := varied.overridden(run.params, before, values):
            raise BadInput(
                f"That change would override {name}, which the sweep varies.",
                f"For a new sweep with other values, add --sweep {name}=A,B. Or resubmit one run by its id.",
            )
        combinations.append(Combination(run.params, label, values))
        notes.append(told)
    findings = notes[0]
    if changes or arguments:
        combinations, moved = move_apart(combinations)
        findings += [*check_outputs(combinations), *moved]
    planned = []
    for run, combination in zip(runs, combinations, strict=True):
        planned.append(PlannedRun(Member(run.group, run.position, run.params), combination.values, run))
    return planner, planned, findings


def _catch_up(old: list[TrackedJob]) -> None:
    """Record what was changed of these jobs by scontrol, with one call for each array."""
    records_of = cache(read_records)
    for item in old:
        with suppress(ClusterqError):
            if item.run and item.source == "squeue":
                record_changes(item.run, records_of(item.job.parent_id))


def _on_nodes(parts: list[TrackedJob]) -> Iterator[str]:
    """Yield the ids of the jobs that may still write their outputs for a while after a cancel."""
    return (item.job.id for item in parts if item.job.state != "PENDING")


def _within_limit(sweep: CheckedSweep, active: list[TrackedJob]) -> CheckedSweep:
    """Count the sweep's other runs against its limit: take the places that they leave, or else go after them."""
    if not sweep.max_running or not active:
        return sweep
    free = sweep.max_running - len(active)
    # An array keeps its limit to its end, so a few free places would hold many runs back for long.
    if free >= min(sweep.size, sweep.max_running / 2):
        return replace(sweep, max_running=free)
    arrays = dict.fromkeys(item.job.parent_id for item in active)
    return replace(sweep, waits_for=(*sweep.waits_for, *arrays))


def failed_tasks(parts: list[TrackedJob]) -> str:
    """Return the id of an ordinary array's tasks that did not complete, as in 12_[3,5], or raise BadInput."""
    failed = [part for part in parts if part.job.has_failed]
    if not failed:
        raise BadInput(
            f"Nothing of job {parts[0].job.parent_id} has failed.", "Without --failed, all of it runs again."
        )
    numbers = set[int]().union(*(task_numbers(part.job.task) for part in failed))
    parent_id = failed[0].job.parent_id
    return f"{parent_id}_[{number_ranges(numbers)}]" if numbers else parent_id
