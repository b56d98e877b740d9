"""The figures of the bundled workloads: a quantization's report, and an evaluation's scores."""

import sys
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_json
from clusterq.plan.secrets import redact
from clusterq.runs.record import Run
from clusterq.telemetry.goals import Goal
from clusterq_ptq.spec import run_files
from clusterq_ptq.spec.report import REJECTED, Report

SIZE, KL, AGREEMENT, PERPLEXITY = "size_bytes", "kl", "top1_agreement", "perplexity"
# These mean something only against the source and the text that they were measured on.
QUALITY = (KL, AGREEMENT, PERPLEXITY)
# A training run's kl is another thing, of which less need not be better.
GOALS_OF_A_REPORT: dict[str, Goal] = {KL: "min", AGREEMENT: "max", PERPLEXITY: "min", SIZE: "min"}


class Results(NamedTuple):
    figures: dict[str, float]
    # What a quantization's quality was measured on, in words. Only equal ones can be ranked together.
    basis: str = ""
    is_rejected: bool = False


def read_results(run: Run) -> Results:
    """Raise ClusterqError if the file is damaged."""
    is_evaluation = run.workload == "evaluate"
    try:
        return Results(_scores(run)) if is_evaluation else _of_report(run)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        path = run.folder / (run_files.EVALUATION if is_evaluation else run_files.REPORT)
        raise ClusterqError(f"{path} is damaged.", "Restore it or delete its folder.") from error


def _of_report(run: Run) -> Results:
    report = run.report() if run.workload == "quantize" else None
    if not report:
        return Results({})
    figures = {
        SIZE: report.export_bytes,
        KL: report.quality and report.quality.kl,
        AGREEMENT: report.quality and report.quality.top1_agreement,
        PERPLEXITY: report.perplexity and report.perplexity.after,
    }
    known = {name: value for name, value in figures.items() if isinstance(value, int | float)}
    if any(isinstance(value, int) and abs(value) > sys.maxsize for value in known.values()):
        raise OverflowError
    return Results(known, redact(_basis(report)), report.status == REJECTED)


def _basis(report: Report) -> str:
    measured = report.quality or report.perplexity
    if not measured:
        return ""
    source = report.model or "an unknown model"
    if report.source and report.source.revision:
        source += f"@{report.source.revision[:7]}"
    if report.source and report.source.adapter:
        source += f" with {report.source.adapter}"
    text = f"{measured.tokens or 0:,} tokens of {measured.dataset}"
    calibration = report.calibration
    # Without data of its own to be judged on, a run is judged on rows that its seed draws.
    if calibration and calibration.dataset == measured.dataset and calibration.seed is not None:
        text += f", drawn with seed {calibration.seed}"
    return f"{source} on {text}"


def _scores(run: Run) -> dict[str, float]:
    scores = {}
    for score in (read_json(run.folder / run_files.EVALUATION) or {}).get("scores", []):
        if score["export"] is not None:
            scores[f"{score['task']}/{score['metric']}"] = float(score["export"])
    return scores
