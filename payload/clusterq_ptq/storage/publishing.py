"""The last steps of a job: the export moves, and its report appears. A kill between the two is recovered."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from clusterq_ptq.model_card import model_card
from clusterq_ptq.spec.export_folder import MODEL_CARD, signed
from clusterq_ptq.spec.options import Options
from clusterq_ptq.spec.paths import is_hub_id
from clusterq_ptq.spec.receipt import Receipt, deciding_settings, read_receipt, stamp
from clusterq_ptq.spec.report import Report
from clusterq_ptq.spec.run_files import REPORT
from clusterq_ptq.spec.source.files import CONFIG
from clusterq_ptq.storage.files import files_under, flush_to_disk, write_json
from clusterq_ptq.storage.workspace import Workspace, is_requeued

_PENDING_REPORT = ".report.json"
# Slurm may requeue a job between its report and its exit, when the workspace is gone already.
_RECEIPT_FOR_A_REQUEUE = ".receipt.json"


def publish(options: Options, workspace: Workspace, report: Report) -> Receipt:
    """Move the checkpoint to the export folder or, if the report rejects it, to a folder beside that."""
    destination = workspace.unused_name("rejected") if report.rejection else options.export_dir
    checkpoint = workspace.checkpoint
    _hide_local_folders(checkpoint / CONFIG)
    (checkpoint / MODEL_CARD).write_bytes(signed(model_card(report).encode()))
    flush_to_disk(checkpoint / MODEL_CARD)
    stamps = {str(path.relative_to(checkpoint)): stamp(path) for path in files_under(checkpoint)}
    as_json = asdict(replace(report, export_dir=str(destination)))
    receipt = Receipt(
        workspace.job_folder.name, deciding_settings(options), str(destination), stamps, as_json
    )
    # Written in full before the export moves, so that a full disk cannot leave an export without its report.
    _stage_report(options, receipt)
    write_json(workspace.receipt, asdict(receipt))
    if report.rejection:
        workspace.set_aside(destination)
    else:
        workspace.publish()
    _show_report(options, workspace)
    return receipt


def earlier_receipt(options: Options, workspace: Workspace) -> Receipt | None:
    """Return the receipt of an attempt with the same settings whose files were moved."""
    paths = [workspace.receipt]
    if is_requeued():
        paths.append(options.run_dir / _RECEIPT_FOR_A_REQUEUE)
    for receipt in filter(None, map(read_receipt, paths)):
        if receipt.settings == deciding_settings(options):
            return receipt
    return None


def finish_publishing(options: Options, workspace: Workspace, receipt: Receipt) -> None:
    _stage_report(options, receipt)
    _show_report(options, workspace)


def _hide_local_folders(config: Path) -> None:
    """transformers 4 wrote into a config, and into its parts, where each was loaded from. An export may be shared."""

    def with_last_part(table: dict[str, Any]) -> dict[str, Any]:
        place = table.get("_name_or_path")
        if isinstance(place, str) and not is_hub_id(place):
            return table | {"_name_or_path": Path(place).name}
        return table

    content = config.read_bytes()
    public = json.loads(content, object_hook=with_last_part)
    if public != json.loads(content):
        config.write_text(json.dumps(public, indent=2) + "\n")
        flush_to_disk(config)


def _stage_report(options: Options, receipt: Receipt) -> None:
    write_json(options.run_dir / _PENDING_REPORT, receipt.report)
    if "SLURM_JOB_ID" in os.environ:
        write_json(options.run_dir / _RECEIPT_FOR_A_REQUEUE, asdict(receipt))


def _show_report(options: Options, workspace: Workspace) -> None:
    (options.run_dir / _PENDING_REPORT).replace(options.run_dir / REPORT)
    workspace.receipt.unlink(missing_ok=True)
