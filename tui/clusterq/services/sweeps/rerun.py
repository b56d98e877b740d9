"""Running some of a sweep's runs again. Each new run takes the old one's position in the group."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.findings import Finding
from clusterq.base.units import counted
from clusterq.plan.arguments import ArgumentChanges
from clusterq.plan.storage import Values
from clusterq.plan.sweep.expansion import MAX_RUNNING, RUN, Combination, Labels, read_limit
from clusterq.plan.sweep.outputs import check_outputs, move_apart
from clusterq.plan.sweep.placeholders import filled
from clusterq.runs.all_or_none import with_handover
from clusterq.runs.changes_in_slurm import record_changes
from clusterq.runs.code.record import read_code
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.group import Member, runs_of
from clusterq.runs.lookup import require_known_state, track_group
from clusterq.runs.record import Run
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob
from clusterq.services import job_control
from clusterq.services.arguments import with_changes
from clusterq.services.chains.handover import hand_over
from clusterq.services.checked import Checked, CheckedSweep
from clusterq.services.plan_of_run import rerun, values_of_run
from clusterq.services.planning import Planner
from clusterq.services.sweeps.checking import PlannedRun, check_runs
from clusterq.services.sweeps.limit import limit_of, turn_for
from clusterq.services.sweeps.membership import Varied
from clusterq.services.sweeps.more_time import MoreTime, more_time_for
from clusterq.services.sweeps.submitting import submit_sweep
from clusterq.slurm.arrays import id_of_tasks, task_numbers
from clusterq.slurm.requests import read_records
from clusterq_ptq.spec import run_files


@dataclass(frozen=True)
class SweepRerun:
    checked: Checked
    # The old attempts that still wait or run, and that give way.
    replaced: list[TrackedJob]
    # The code that the new runs get, if not today's.
    snapshot: Snapshot | None = None
    # The limit that those need which ran out of time, if they get no other.
    more_time: MoreTime | None = None

    @with_handover()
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
    attempts = track_group(group_id, every_attempt=True)
    record_outcomes(attempts)
    # It is the latest attempts that count: a run that has been rerun since has not failed.
    latest = {item.run.position: item for item in attempts if item.run}
    old = [item for position, item in latest.items() if position in positions]
    old = [item for item in old if item.job.has_failed or not only_failed]
    if not old:
        return None
    changes = dict(changes)
    limit = read_limit(changes.pop(MAX_RUNNING, None)) or limit_of(group_id)

    varied = Varied.of(group_id)
    planner, planned, findings = _plan_again(old, changes, arguments, site, varied)
    active = [item for item in old if not item.job.has_ended]
    replaced = active if replaces else []
    if active and not replaces:
        message = f"{counted(len(active), 'run')} of these still wait or run, such as {active[0].job.id}."
        findings.append(
            Finding("second-copy", "warning", message, "With --replace, the new runs take their places.")
        )
    more_time = None if "time" in changes.get("resources", {}) else more_time_for(old)
    if more_time:
        findings.append(more_time.finding)
    behind = tuple(_on_nodes(replaced))
    if limit:
        turn = turn_for(len(planned), limit, attempts, {item.run.folder for item in replaced if item.run})
        limit, behind = turn.places, behind + turn.behind
        if turn.behind:
            message = f"To keep to the limit, they start after job {turn.behind[-1]} and those before it."
            findings.append(Finding("sweep", "note", message))
    blank = CheckedSweep([], len(planned), varied.plan_keys, limit, waits_for=behind)
    snapshot = code_of([item.run for item in old if item.run]) if same_code else None
    checked = check_runs(planned, partial(planner.check_run, thorough=thorough), blank, findings)
    return SweepRerun(planner.with_room_checked(checked), replaced, snapshot, more_time)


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
    labels = labels_in(runs[0].group)
    unchanged, combinations, notes = [], [], []
    for run in runs:
        label = labels[run.position]
        own_changes, own_arguments = filled_for(run, label, changes, arguments or ArgumentChanges())
        planner, values, told = rerun(run, own_changes, site, is_caught_up=True)
        values, changed = with_changes(values, own_arguments)
        before = values_of_run(run) if changes or arguments else values
        if name := varied.overridden(run.params, before, values):
            raise BadInput(
                f"That change would override {name}, which the sweep varies.",
                f"For a new sweep with other values, add --sweep {name}=A,B. Or resubmit one run by its id.",
            )
        unchanged.append(Combination(run.params, label, before))
        combinations.append(Combination(run.params, label, values))
        notes.append(told + changed)
    findings = notes[0]
    if changes or arguments:
        combinations, moved = move_apart(combinations)
        # What the runs shared before was let through with --force.
        accepted = list(check_outputs(unchanged))
        findings += [finding for finding in check_outputs(combinations) if finding not in accepted] + moved
    planned = []
    for run, combination in zip(runs, combinations, strict=True):
        planned.append(PlannedRun(Member(run.group, run.position, run.params), combination.values, run))
    return planner, planned, findings


def labels_in(group_id: str) -> dict[int, str]:
    """Return what {run} stands for at each position."""
    labels = Labels()
    return {run.position: labels.add(run.position, run.params) for run in runs_of(group_id)}


def filled_for(
    run: Run, label: str, changes: Values, arguments: ArgumentChanges
) -> tuple[Values, ArgumentChanges]:
    """Return the changes to a sweep's run with its own values in their placeholders."""
    short = {name.rpartition(".")[2]: value for name, value in run.params.items()}
    fills = short | {RUN: label} | run.params
    return filled(changes, fills), ArgumentChanges(**filled(asdict(arguments), fills))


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


def failed_tasks(parts: list[TrackedJob]) -> str:
    """Return the id of an ordinary array's tasks that did not complete, as in 12_[3,5], or raise BadInput."""
    failed = [part for part in parts if part.job.has_failed]
    if not failed:
        raise BadInput(
            f"Nothing of job {parts[0].job.parent_id} has failed.", "Without --failed, all of it runs again."
        )
    numbers = set[int]().union(*(task_numbers(part.job.task) for part in failed))
    return id_of_tasks(failed[0].job.parent_id, numbers)
