"""From what the user asks for to the updates that do it, with every check. Slurm is only asked."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.base.findings import Finding, errors_in
from clusterq.base.units import counted, format_duration, parse_duration
from clusterq.plan.editable import EDITABLE
from clusterq.plan.flag_words import flag_words
from clusterq.plan.links import Links
from clusterq.plan.merge import flatten
from clusterq.plan.storage import Values
from clusterq.runs.amendments import Changes
from clusterq.runs.lookup import require_known_state
from clusterq.runs.tracking import TrackedJob
from clusterq.services.editing.after import new_after
from clusterq.services.editing.dependency import QueueOnce, check_dependency
from clusterq.services.editing.new_plan import has_plan, new_plan
from clusterq.services.editing.script_fit import check_script, check_warning_time
from clusterq.services.editing.targets import Target, find_targets
from clusterq.services.planning import Planner
from clusterq.slurm.requests import Request, updates_fully
from clusterq.workloads.checks import BAD_INPUT_RULES


@dataclass(frozen=True)
class Update:
    target: Target
    # What differs from the target's record, in Slurm's terms.
    wanted: Request
    # The same in the plan's terms, and those keys that only follow another.
    changes: Changes
    defaulted: list[str]
    # What it comes after, if that changes.
    links: Links | None


@dataclass
class Edit:
    # What the user named: a job, tasks of an array, or a sweep.
    job_id: str
    asked: Changes
    updates: list[Update] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Every part that was named, also those that have started or ended.
    parts: Sequence[TrackedJob] = ()
    is_forced: bool = False

    @property
    def exit_status(self) -> int:
        rules = {finding.rule for finding in errors_in(self.findings)}
        if rules & {*BAD_INPUT_RULES, "dependency"}:
            return BadInput.exit_status
        return 1 if rules else 0

    @property
    def changed(self) -> Request:
        return {name: value for update in self.updates for name, value in update.wanted.items()}

    @property
    def before(self) -> Request:
        return {
            name: update.target.record.request.get(name) for update in self.updates for name in update.wanted
        }

    def in_words(self) -> list[tuple[str, str]]:
        """Return each name that changes, with its old and its new value."""
        words = []
        for name in self.changed:
            updates = [update for update in self.updates if name in update.wanted]
            olds = [update.target.record.request.get(name) for update in updates]
            news = [update.wanted[name] for update in updates]
            words.append((name, f"{_listed(olds)} → {_listed(news)}"))
        return words


def _listed(values: list[object]) -> str:
    return " or ".join(dict.fromkeys("none" if value in ("", None) else str(value) for value in values))


def as_changes(values: Values) -> Changes:
    """Return a partial plan by dotted keys, or raise BadInput if it has one that cannot be changed in place."""
    asked = flatten(values)
    # Slurm keeps GPUs for each node in one way, however they were asked for.
    asked.pop("resources.gpu_request", None)
    if others := [key for key in asked if key not in EDITABLE]:
        raise BadInput(
            f"{others[0]} cannot be changed in place.", "`clusterq resubmit --replace` changes anything."
        )
    return asked


def prepare_edit(parts: Sequence[TrackedJob], job_id: str, asked: Changes, *, force: bool = False) -> Edit:
    if not asked:
        raise BadInput("There is nothing to change.", "Give a flag, such as -t 8:00:00, -p, -N or -d.")
    require_known_state(list(parts))
    edit, planner = Edit(job_id, asked, parts=parts, is_forced=force), Planner()
    queue = QueueOnce()
    for target in _targets_to_change(edit):
        _add_update(edit, target, planner, queue)
    edit.findings = list(dict.fromkeys(edit.findings))
    return edit


def _targets_to_change(edit: Edit) -> list[Target]:
    """Return those that wait. If none does, a running job can still be given another time limit."""
    targets = find_targets(edit.parts)
    waiting = [target for target in targets if target.record.state == "PENDING"]
    running = [target for target in targets if target.record.state in ("RUNNING", "SUSPENDED")]
    if waiting and running:
        count = sum(len(target.tasks) or 1 for target in running)
        message = f"Left as it is: {counted(count, 'task')} that already started."
        edit.findings.append(Finding("started", "note", message))
    if waiting or (running and set(edit.asked) == {"resources.time"}):
        return waiting or running
    first = edit.parts[0]
    again = ["clusterq", "resubmit", edit.job_id if first.has_its_id else first.reference]
    flags = flag_words(edit.asked)
    if running:
        fix = f"To start it over with the change: {shlex.join([*again, '--replace', *flags])}"
        raise BadInput(f"Job {edit.job_id} is running, so only its time limit can be changed.", fix)
    fix = f"To run it again with the change: {shlex.join([*again, *flags])}"
    raise BadInput(f"Job {edit.job_id} has ended, so it cannot be changed.", fix)


def _add_update(edit: Edit, target: Target, planner: Planner, queue: QueueOnce) -> None:
    asked = edit.asked
    plan = new_plan(target, {key: value for key, value in asked.items() if key != "after"}, planner)
    if after := new_after(target, asked):
        plan.wanted["dependency"] = after.dependency
        edit.findings += after.findings
    if not plan.wanted:
        return
    if target.record.state == "PENDING":
        edit.findings += plan.findings(planner)
        # Unlike a check, this is not to be forced. An unknown type is told first, since no new job would get it.
        if not errors_in(edit.findings) or edit.is_forced:
            _require_gpus_can_change(target, plan.wanted, asked)
        edit.findings += check_script(target, asked, plan)
        if limit := parse_duration(plan.wanted.get("time", "")):
            edit.findings += check_warning_time(target, asked, limit)
    else:
        edit.findings += _check_time_left(target, plan.wanted["time"])
    if "dependency" in plan.wanted:
        edit.findings += check_dependency(target, plan.wanted["dependency"], queue)
    changes_only_gpus = "gpus_per_node" in plan.wanted and plan.wanted.keys().isdisjoint(
        {"mem", "cpus_per_task"}
    )
    if changes_only_gpus and not has_plan(target):
        edit.findings.append(
            Finding("share", "note", "Its CPUs and memory stay as they are.", "-c and --mem change them.")
        )
    edit.updates.append(
        Update(target, plan.wanted, plan.changes, plan.defaulted, after.links if after else None)
    )


def _require_gpus_can_change(target: Target, wanted: Request, asked: Changes) -> None:
    drops_old = target.record.request["gpus_per_node"] and (
        "gpu_type" in wanted or wanted.get("gpus_per_node") == 0
    )
    if drops_old and not updates_fully():
        cause = (
            "This release of Slurm cannot change the type of a waiting job's GPUs, or take all of them away."
        )
        raise ClusterqError(cause, target.how_to_replace(asked))


def _check_time_left(target: Target, limit: str) -> list[Finding]:
    used, seconds = max(part.job.elapsed for part in target.parts), parse_duration(limit)
    if not seconds or seconds > used:
        return []
    message = f"Job {target.job_id} has run for {format_duration(used)}, so a limit of {limit} would end it at once."
    return [
        Finding("time-used", "error", message, "The limit counts from the job's start. Give a longer one.")
    ]
