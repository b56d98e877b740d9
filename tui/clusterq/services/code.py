"""What code a job had, for both faces."""

from dataclasses import asdict, dataclass
from typing import Any

from clusterq.base.errors import ClusterqError
from clusterq.base.findings import Finding
from clusterq.plan.model import Plan
from clusterq.plan.script.frozen_code import is_frozen
from clusterq.runs.code.packages import Packages, packages_of
from clusterq.runs.code.record import CodeRecord, read_code
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq_ptq.spec import run_files


@dataclass(frozen=True)
class JobCode:
    record: CodeRecord
    diff: str
    packages: Packages
    changed_files: list[str]

    @property
    def changed_packages(self) -> dict[str, tuple[str, str]]:
        """Return the packages that the job found otherwise than the submit, with both versions."""
        before, after = self.record.packages, self.packages.versions
        if not before or self.packages.environment != self.record.environment:
            return {}
        changed = {}
        for name in sorted(before):
            if before[name] != after.get(name):
                changed[name] = (before[name], after.get(name, ""))
        return changed

    def as_json(self) -> dict[str, Any]:
        record = self.record
        stored = asdict(record)
        del stored["run_dir"], stored["trees"]
        return stored | {
            "frozen": record.frozen,
            "copy": str(record.folder) if record.folder else None,
            "trees": list(record.trees.values()),
            "diff": self.diff,
            "changed_files": self.changed_files,
            "environment": self.packages.environment,
            "packages": self.packages.versions,
            "packages_seen_by": "job" if self.packages.seen_by_job else "submit",
        }


def code_of(tracked: TrackedJob) -> JobCode:
    job_id, run = tracked.job.id, tracked.run
    if run is None:
        raise ClusterqError(
            f"Job {job_id} was not submitted by clusterq, so nothing recorded its code.",
            "`clusterq submit` freezes and records it, for a script too.",
        )
    record = read_code(run.folder)
    if record is None:
        path = run.folder / run_files.CODE_RECORD
        state = "is damaged" if path.exists() else "does not exist"
        raise ClusterqError(
            f"Job {job_id} has no record of its code: {path} {state}.",
            "A job that is submitted anew gets one.",
        )
    return JobCode(record, record.diff(), packages_of(record), record.changed_files())


def code_findings(run: Run) -> list[Finding]:
    """Return what a submit has to tell about the copy that it made."""
    record = read_code(run.folder)
    return [Finding("frozen-code", "note", note) for note in record.notes] if record else []


def describe_code(plan: Plan, snapshot: Snapshot | None) -> str:
    """Say which code a job that is about to be submitted will run. That is nothing for one that runs none."""
    if snapshot and snapshot.earlier_job:
        return f"the same as job {snapshot.earlier_job}'s"
    if is_frozen(plan):
        return "frozen as it is now"
    return "not frozen" if plan.command or plan.body else ""
