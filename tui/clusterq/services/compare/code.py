"""What changed in the code from one run to another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clusterq.base.text import some_of
from clusterq.logs.reader import read_head
from clusterq.plan.secrets import redact
from clusterq.runs.code import kinds
from clusterq.runs.code.diff import diff_code, diff_file
from clusterq.runs.code.packages import packages_of
from clusterq.runs.code.record import CodeRecord, read_code
from clusterq.runs.tracking import TrackedJob
from clusterq_ptq.spec import run_files

_SCRIPT_BYTES = 1024**2
_NAMED_PACKAGES = 40
_NAMED_OUTPUTS = 5


class CodeChange(NamedTuple):
    # Sentences on the commits and the packages, and on what is not known.
    summary: list[str]
    patch: str = ""


def code_changes(jobs: Sequence[TrackedJob]) -> Iterator[tuple[TrackedJob, CodeChange]]:
    """Compare the first job with one job of each other version of the code, as a sweep has few."""
    versions = {_version(jobs[0])}
    for other in jobs[1:]:
        version = _version(other)
        is_only_answer = other is jobs[-1] and len(versions) == 1
        if version not in versions or is_only_answer:
            versions.add(version)
            yield other, code_change(jobs[0], other)


def _version(tracked: TrackedJob) -> object:
    run = tracked.run
    record = read_code(run.folder) if run else None
    if not run or not record or run.workload == "script":
        return run and (run.group or run.folder)
    return record.commit, record.digest, record.environment


def code_change(old: TrackedJob, new: TrackedJob) -> CodeChange:
    records = [read_code(tracked.run.folder) if tracked.run else None for tracked in (old, new)]
    summary = [_described(tracked, record) for tracked, record in zip((old, new), records, strict=True)]
    before, after = records
    outputs: list[str] = []

    def is_wanted(path: str) -> bool:
        if _is_output(path):
            outputs.append(path)
        return not _is_output(path)

    patch = diff_code(before, after, is_wanted) if before and after else None
    if patch is None and before and after and before.commit and after.commit:
        if before.commit == after.commit and not (before.dirty or after.dirty):
            patch = ""
        elif before.commit != after.commit:
            summary.append(
                f"For the committed changes, run: git diff {before.commit[:12]} {after.commit[:12]}"
            )
    script_patch = _script_patch(old, new, patch or "")
    if patch == "" and not script_patch:
        summary.append("Their code is the same.")
    if outputs:
        summary.append(
            f"Logs, results and data that differ are left out: {some_of(outputs, _NAMED_OUTPUTS)}."
        )
    if before and after:
        summary += _package_changes(before, after)
    return CodeChange(summary, redact((patch or "") + script_patch))


def _is_output(path: str) -> bool:
    """Tell whether a file looks like an earlier job's output, which a later run's copy takes along."""
    is_read = kinds.kind_of(path, is_tracked=True, option=None, is_program=False) is not None
    return not kinds.is_code(path) and (not is_read or bool(kinds.output_folder_of(path)))


def _described(tracked: TrackedJob, record: CodeRecord | None) -> str:
    job = f"Job {tracked.job.id}"
    if not tracked.run:
        return f"{job} was not submitted by clusterq, so its code is not known."
    if not record:
        return f"{job} has no record of its code."
    words = f"commit {record.commit[:12]}" if record.commit else "code from outside git"
    if not record.root:
        words = "none of your files"
    if record.branch:
        words += f" of {record.branch}"
    if record.dirty:
        words += ", with uncommitted changes"
    if record.root and not (record.folder and record.folder.is_dir()):
        words += ", and has no copy of it"
    return f"{job} ran {words}."


def _script_patch(old: TrackedJob, new: TrackedJob, patch: str) -> str:
    """Return the change between two scripts that were submitted unchanged, unless the patch has it already."""
    if not (old.run and new.run and old.run.workload == new.run.workload == "script"):
        return ""
    name = new.run.script.rpartition("/")[2]
    if old.run.script == new.run.script and f"/{name}\n" in patch:
        return ""
    before, after = (read_head(run.folder / run_files.SCRIPT, _SCRIPT_BYTES) for run in (old.run, new.run))
    return diff_file(name, before, after)


def _package_changes(before: CodeRecord, after: CodeRecord) -> list[str]:
    old, new = packages_of(before).versions, packages_of(after).versions
    if not old or not new:
        return []
    changes = []
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            changes.append(f"{name} {old.get(name, 'absent')} → {new.get(name, 'absent')}")
    return [redact(f"Packages: {some_of(changes, _NAMED_PACKAGES)}.")] if changes else []
