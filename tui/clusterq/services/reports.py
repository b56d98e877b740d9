"""Finding a report: by its job, in the folder that the payload wrote when it ran alone, or by its export."""

import re
from contextlib import suppress
from pathlib import Path

from clusterq.base.errors import BadInput, ClusterqError
from clusterq.runs.events import EventReader
from clusterq.runs.names import means_job
from clusterq.runs.record import is_run_folder
from clusterq.runs.report import StoredReport
from clusterq.runs.store import iter_runs
from clusterq.runs.tracking import TrackedJob
from clusterq.services.jobs import find_and_record, read_report
from clusterq.slurm.jobs import JOB_ID
from clusterq_ptq.spec.run_files import EVENTS, REPORT

_REJECTED = re.compile(r"\.rejected(-\d+)?$")


def find_report(reference: str) -> tuple[StoredReport, TrackedJob | None]:
    """Return the report, and its job if the reference names one. Other folders need no Slurm."""
    path = Path(reference)
    folder = path.parent if path.name == REPORT and path.is_file() else path
    if JOB_ID.fullmatch(reference) or not folder.is_dir():
        return _of_job(reference)
    if is_run_folder(folder):
        return _of_job(str(folder.absolute()))
    if report := StoredReport.read(folder):
        return report, None
    if (folder / EVENTS).is_dir():
        raise _no_report_yet(folder)
    if not any(folder.glob("*.safetensors")) and means_job(reference):
        return _of_job(reference)
    return _of_export(folder), None


def _of_job(reference: str) -> tuple[StoredReport, TrackedJob]:
    tracked = find_and_record(reference)[0]
    return read_report(tracked), tracked


def _of_export(folder: Path) -> StoredReport:
    """Return the newest report that describes these files. A later job may have replaced an earlier one's."""
    export = folder.resolve()
    beside = export.with_name(_REJECTED.sub("", export.name) + ".run") if export.name else export
    size = sum(path.stat().st_size for path in export.glob("*.safetensors") if path.exists())
    found = []
    for run_folder in [beside, *(run.folder for run in iter_runs() if run.workload == "quantize")]:
        with suppress(ClusterqError, OSError):  # Another job's report may be damaged.
            report = StoredReport.read(run_folder)
            if not report or not report.export_dir or report.export_bytes != size:
                continue
            # An export may have been moved together with the folder beside it.
            described = Path(report.export_dir)
            if described == export or (run_folder == beside and described.name == export.name):
                found.append(((run_folder / REPORT).stat().st_mtime, report))
    if not found:
        raise BadInput(
            f"{folder} is neither a run directory nor an export whose report is known.",
            f"Give the job's id, or the folder that holds its {REPORT}.",
        )
    return max(found, key=lambda dated: dated[0])[1]


def _no_report_yet(run_folder: Path) -> ClusterqError:
    for rank in EventReader(run_folder).poll():
        if rank.error:
            return ClusterqError(f"The run in {run_folder} failed without a report.", rank.error)
    return ClusterqError(
        f"The run in {run_folder} has not finished; its report comes at the end.",
        "If it was stopped, run the same command again.",
    )
