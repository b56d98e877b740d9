"""Handing a quantization's export to a job that serves or evaluates it."""

import shlex
from typing import Any

from clusterq.base.errors import BadInput
from clusterq.plan.storage import Values, read_values
from clusterq.runs.chain_links import attempts_at, origin_of
from clusterq.runs.record import Run
from clusterq.runs.report import StoredReport
from clusterq.services.jobs import find_and_record, read_report
from clusterq_ptq.spec.report import REJECTED, SourceReport

# What a report adds to an evaluation.
SOURCE_KEYS = ["evaluate.source", "evaluate.revision", "evaluate.adapter", "evaluate.adapter_revision"]


def values_from_job(job: str, start: Values) -> Values:
    """Return what the job adds to `start`, which is a plan that serves or evaluates.

    Of a quantization that has not finished, that is its folder and the wait for it. Its report gives the rest later.
    """
    if not start.get("serve") and not start.get("evaluate"):
        raise BadInput("--from names an export to serve or evaluate.", "Add --template serve or evaluate.")
    tracked = find_and_record(job)[0]
    if tracked.run and tracked.job.state != "COMPLETED" and not tracked.run.group:
        # One that was resubmitted stands for its latest attempt.
        attempts = attempts_at(origin_of(tracked.run))
        if len(attempts) > 1:
            tracked = find_and_record(str(attempts[-1].folder))[0]
    run = tracked.run
    if run and run.workload == "quantize" and not tracked.job.has_ended:
        settings = _settings_of(run)
        export = {
            "model": settings["export_dir"],
            "trust_remote_code": settings.get("trust_remote_code", False),
        }
        return {"serve" if start.get("serve") else "evaluate": export, "after": [tracked.job.id]}
    read_report(tracked)
    assert run
    return values_from_report(run, start)


def values_from_report(run: Run, start: Values) -> Values:
    report = run.report()
    if not report:
        raise BadInput(f"Job {run.job_id} has left no report.", f"See `clusterq why {run.job_id}`.")
    is_trusted = _settings_of(run).get("trust_remote_code", False)
    export = {"model": report.export_dir, "trust_remote_code": is_trusted}
    if not start.get("serve"):
        return {"evaluate": export | _source_of(report)}
    needed, given = _flags_of_vllm(report), start["serve"].get("flags", [])
    return {"serve": export | {"flags": given if given[: len(needed)] == needed else needed + given}}


def _settings_of(quantization: Run) -> Values:
    settings = read_values(quantization.plan_path).get("quantize")
    if not isinstance(settings, dict) or "export_dir" not in settings:
        raise BadInput(f"{quantization.plan_path} is damaged.", "Name the export with --model instead.")
    return settings


def _flags_of_vllm(report: StoredReport) -> list[str]:
    """Return what the report's command has beyond the folder."""
    if report.status == REJECTED:
        raise BadInput(
            f"That export was not published. {report.rejection}",
            f"To serve it all the same, give --model {shlex.quote(report.export_dir or '')}.",
        )
    words = shlex.split(report.serve_command or "")
    if words[:2] != ["vllm", "serve"]:
        raise BadInput("That export was not made for vLLM.", "`clusterq report` says what loads it.")
    return [word for word in words[3:] if word != "--trust-remote-code"]


def _source_of(report: StoredReport) -> dict[str, Any]:
    source = report.source or SourceReport()
    values = {
        "source": source.base_model or report.model,
        "revision": source.revision,
        "adapter": source.adapter,
        "adapter_revision": source.adapter_revision,
    }
    return {key: value for key, value in values.items() if value}
