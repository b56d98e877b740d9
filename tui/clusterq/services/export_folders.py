"""Giving each quantization a folder of its own to publish into.

The default is NAME, then NAME-2 and so on. A submit takes one by making it, which only one of several submits can do.
A rerun of a job that did not finish goes back to that job's folder, beside which its save lies.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clusterq.base.errors import ClusterqError, Interrupted, SlurmUnreachable
from clusterq.base.findings import Finding
from clusterq.base.numbered import take_folder, unused_folders
from clusterq.plan.draft import Draft
from clusterq.plan.storage import read_values
from clusterq.preflight.files import check_shared
from clusterq.runs.all_or_none import current_submits
from clusterq.runs.record import Run
from clusterq.runs.tracking import cluster_name
from clusterq.services.jobs import read_listing
from clusterq.workloads.draft import redraft
from clusterq.workloads.quantize.defaults import default_export_dir
from clusterq_ptq.spec.export_folder import workspace_of
from clusterq_ptq.spec.receipt import lacks_only_its_report

_KEY = "quantize.export_dir"


def export_dir_of(run: Run | None) -> Path | None:
    if run and run.workload == "quantize":
        with suppress(ClusterqError, KeyError):
            return Path(read_values(run.plan_path)["quantize"]["export_dir"])
    return None


def with_likely_folder(draft: Draft, earlier: Run | None) -> Draft:
    """Give the draft the default folder that it would get at this moment. Only the disk is read."""
    if _KEY not in draft.defaulted:
        return draft
    folder = _folder_to_reuse(draft, earlier) or next(_unused_folders(draft))
    return _with_folder(draft, folder)


def with_likely_folders_apart(drafts: list[Draft]) -> list[Draft]:
    """Number the default folders of a sweep's runs, as their submit will."""
    taken: set[Path] = set()
    apart = []
    for draft in drafts:
        job = draft.plan.quantize
        if job and job.export_dir and _KEY in draft.defaulted:
            folder = Path(job.export_dir)
            if folder in taken:
                folder = next(other for other in _unused_folders(draft) if other not in taken)
            taken.add(folder)
            draft = _with_folder(draft, folder)
        apart.append(draft)
    return apart


def check_folder_is_shared(draft: Draft) -> Iterator[Finding]:
    job = draft.plan.quantize
    if job and job.export_dir and cluster_name() != "sandbox":
        yield from check_shared("export folder", Path(job.export_dir), "Choose a shared --export-dir.")


def check_folder_is_free(draft: Draft, earlier: Run | None) -> Iterator[Finding]:
    """Yield a finding if another job may yet publish into the export folder.

    Of two jobs with one folder, the later to finish would fail, after all its work.
    """
    job = draft.plan.quantize
    # A job that waits for another may be meant to carry on in its folder.
    if not job or not job.export_dir or _KEY in draft.defaulted or draft.plan.resources.dependency:
        return
    if job_id := _folders_in_use(but_for=earlier).get(os.path.realpath(job.export_dir)):
        message = f"Job {job_id} is in the queue, and exports to {job.export_dir} too."
        yield Finding("export-dir", "error", message, "Choose another --export-dir, or cancel that job.")


@contextmanager
def own_folder(draft: Draft, earlier: Run | None, *, replaces_earlier: bool) -> Iterator[Draft]:
    """Take a default folder for a submit, and give it back if nothing was submitted."""
    if _KEY not in draft.defaulted:
        yield draft
        return
    submits = current_submits()
    # The earlier runs of a sweep have their folders, and are not in the queue yet.
    taken = submits.export_folders if submits else set()
    if not taken and not replaces_earlier:
        # Slurm is asked once for the whole submit.
        taken.update(_folders_in_use(but_for=None))
    in_use = taken | _folders_in_use(but_for=earlier).keys() if replaces_earlier else taken
    reused = _folder_to_reuse(draft, earlier)
    if reused and os.path.realpath(reused) not in in_use and (os.path.isdir(reused) or _make(reused)):
        taken.add(os.path.realpath(reused))
        yield _with_folder(draft, reused)
        return
    for folder in _unused_folders(draft):
        if os.path.realpath(folder) not in in_use and _make(folder):
            break
    taken.add(os.path.realpath(folder))
    if submits:
        submits.undo.append(folder.rmdir)
    try:
        yield _with_folder(draft, folder)
    except (SlurmUnreachable, Interrupted):
        # The job may have been accepted all the same.
        raise
    except ClusterqError:
        with suppress(OSError):
            folder.rmdir()
        raise


def _folder_to_reuse(draft: Draft, earlier: Run | None) -> Path | None:
    job, plain, before = draft.plan.quantize, default_export_dir(draft.plan), export_dir_of(earlier)
    assert job
    # Another model, recipe or working folder makes another name, and could not use the save.
    if before and re.fullmatch(rf"{re.escape(str(plain))}(-\d+)?", str(before)):
        if job.overwrite or _is_empty(before) or lacks_only_its_report(before, job):
            return before
        return None
    return plain if job.overwrite else None


def _unused_folders(draft: Draft) -> Iterator[Path]:
    for folder in unused_folders(default_export_dir(draft.plan)):
        if not os.path.lexists(workspace_of(folder)):
            yield folder


def _folders_in_use(but_for: Run | None) -> dict[str, str]:
    """Return the real path of each folder that a job of the user's may yet publish into, with the job's id."""
    folders = {}
    for tracked in read_listing(days=None):
        job, run = tracked.job, tracked.run
        is_active = tracked.source == "squeue" and not job.has_ended and job.state != "COMPLETING"
        is_excepted = run and but_for and run.folder.name == but_for.folder.name
        if not is_active or is_excepted:
            continue
        folder = export_dir_of(run)
        if folder:
            folders[os.path.realpath(folder)] = job.id
    return folders


def _make(folder: Path) -> bool:
    return take_folder(folder, "export folder", "Choose another with --export-dir. Nothing was submitted.")


def _is_empty(folder: Path) -> bool:
    try:
        return not any(folder.iterdir())
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _with_folder(draft: Draft, folder: Path) -> Draft:
    job = draft.plan.quantize
    if not job or job.export_dir == str(folder):
        return draft
    plan = draft.plan.model_copy(update={"quantize": job.model_copy(update={"export_dir": str(folder)})})
    return redraft(draft, plan)
