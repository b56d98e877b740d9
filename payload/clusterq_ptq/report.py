"""Filling in the report of a finished job. spec/report.py has its fields."""

import math
import platform
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from clusterq_ptq.fingerprint import installed_version, library_versions
from clusterq_ptq.job import Calibration, QuantizationJob
from clusterq_ptq.runtime.events import PhaseCost
from clusterq_ptq.sources.provenance import describe_source
from clusterq_ptq.spec.limit import limits_of, unchecked_warning
from clusterq_ptq.spec.methods import display_name
from clusterq_ptq.spec.report import (
    DECODED,
    PUBLISHED,
    REJECTED,
    STRUCTURAL,
    CalibrationReport,
    LayerReport,
    PerplexityReport,
    PhaseReport,
    QualityReport,
    Report,
    SearchReport,
    SensitivityReport,
    TensorReport,
    VerificationReport,
)
from clusterq_ptq.validation.advice import advise, how_to_accept
from clusterq_ptq.validation.findings import Findings, WeightError
from clusterq_ptq.validation.reader import ExportReader
from clusterq_ptq.validation.serving import Serving, judge_serving
from clusterq_ptq.validation.verdict import Validation
from clusterq_ptq.validation.verify import layer_of

_MOST_PROBLEMS = 100
_WORST_TENSORS = 5

Costs = Sequence[tuple[list[PhaseCost], int]]  # for each rank, its phases and its peak memory


def build_report(
    job: QuantizationJob,
    reader: ExportReader,
    calibration: Calibration,
    validation: Validation,
    costs: Costs,
    sensitivity: Sequence[SensitivityReport],
    search: SearchReport | None,
) -> Report:
    options, folder = job.options, job.workspace.checkpoint
    quantization = reader.declared_quantization()
    serving = Serving() if validation.rejection else judge_serving(job, reader)
    quality, advice = validation.quality, []
    if quality and quality.served and not validation.why_unchecked and not search:
        advice = advise(quality, limits_of(options), quantization.get("quant_algo"), sensitivity)
    report = Report(
        status=REJECTED if validation.rejection else PUBLISHED,
        rejection=_rejection(job, validation, advice),
        model=options.model,
        source=describe_source(job.source),
        recipe=options.recipe,
        method=display_name(job.recipe.method),
        weight_format=quantization.get("quant_algo"),
        kv_cache_format=quantization.get("kv_cache_quant_algo"),
        skip_layers=options.skip_layers,
        export_dir=str(options.export_dir),
        export_format=options.export_format,
        serve_command=serving.command,
        source_bytes=job.source.size_bytes,
        export_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        calibration=_calibration(job, calibration),
        verification=_verification(validation.findings) if validation.findings else None,
        perplexity=_perplexity(job, validation),
        quality=_quality(job, validation),
        limit_unchecked=validation.why_unchecked,
        sensitivity=list(sensitivity),
        search=search,
        advice=advice,
        answers=quality.answers if quality else [],
        world_size=job.ranks.world_size,
        device=options.device,
        device_name=torch.cuda.get_device_name() if options.device == "cuda" else platform.machine(),
        seconds=round(time.time() - job.events.started, 3),
        peak_memory_bytes=max(peak for _, peak in costs),
        phases=_phases(costs),
        versions=_versions(),
    )
    warnings = _warnings(calibration)
    if job.recipe.warning:
        warnings.append(job.recipe.warning)
    if serving.warning:
        warnings.append(serving.warning)
    if validation.why_unchecked and options.eval and not validation.rejection:
        warnings.append(unchecked_warning(validation.why_unchecked))
    return replace(report, warnings=[*warnings, *job.samples.warnings])


def _phases(costs: Costs) -> list[PhaseReport]:
    """Return each phase with rank 0's time, and the memory of the rank that needed most."""
    phases_by_rank = [phases for phases, _ in costs]
    reports = []
    for on_ranks in zip(*phases_by_rank, strict=True):
        first = on_ranks[0]
        peak = max(cost.peak_memory_bytes for cost in on_ranks)
        reports.append(PhaseReport(name=first.name, seconds=round(first.seconds, 3), peak_memory_bytes=peak))
    return reports


def _versions() -> dict[str, str | None]:
    return {
        "clusterq": installed_version("clusterq"),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **library_versions(),
    }


def _calibration(job: QuantizationJob, calibration: Calibration) -> CalibrationReport:
    options = job.options
    samples = []
    for batch in job.samples.batches:
        samples.extend(batch)
    idle_experts = None
    if calibration.idle_experts is not None:
        idle_experts = {name: experts for name, experts in calibration.idle_experts.items() if experts}
    return CalibrationReport(
        dataset=job.samples.drawn_from,
        seed=options.seed,
        samples=len(samples),
        distinct_samples=len(set(map(tuple, samples))),
        tokens=sum(map(len, samples)),
        seq_len=options.seq_len,
        batch_size=options.batch_size,
        loop="ordinary" if calibration.why_whole_model else "layer-major",
        loop_reason=calibration.why_whole_model,
        resumed_layers=calibration.resumed_layers,
        layer_placement=calibration.layer_placement,
        activation_placement=calibration.activation_placement,
        idle_experts=idle_experts,
        fallback_experts={name: experts for name, experts in calibration.fallback_experts.items() if experts},
    )


def _verification(findings: Findings) -> VerificationReport:
    errors_by_layer = defaultdict(list)
    for error in sorted(findings.errors, key=lambda error: _natural_order(error.name)):
        errors_by_layer[layer_of(error.name)].append(error)
    layers = []
    for name, errors in errors_by_layer.items():
        layers.append(LayerReport(name=name, relative_error=_relative_error(errors)))

    tensors = []
    for error in findings.errors:
        relative = _relative_error([error])
        tensors.append(
            TensorReport(name=error.name, weight_format=error.weight_format, relative_error=relative)
        )
    tensors.sort(key=lambda tensor: (-tensor.relative_error, tensor.name))

    return VerificationReport(
        level=STRUCTURAL if findings.undecoded else DECODED,
        undecoded_formats=sorted(findings.undecoded),
        source_tensors=findings.tensors_checked,
        scales=findings.scales_checked,
        problems=sorted(findings.problems, key=_natural_order)[:_MOST_PROBLEMS],
        relative_error=_relative_error(findings.errors) if findings.errors else None,
        layers=layers,
        worst_tensors=tensors[:_WORST_TENSORS],
    )


def _rejection(job: QuantizationJob, validation: Validation, advice: list[str]) -> str | None:
    if not validation.above_limit:
        return validation.rejection
    assert validation.rejection
    assert validation.quality
    sentences = [validation.rejection, *advice]
    if (served := validation.quality.served) and served.is_finite:
        sentences.append(how_to_accept(served, limits_of(job.options)))
    return " ".join(sentences)


def _quality(job: QuantizationJob, validation: Validation) -> QualityReport | None:
    quality = validation.quality
    if not quality or not quality.served:
        return None
    served, of_cache, alone = quality.served, quality.kv_cache_kl, quality.with_weights_alone
    return QualityReport(
        kl=_rounded(served.kl.value),
        kl_stderr=_rounded(served.kl.stderr),
        top1_agreement=_rounded(served.top1_agreement.value),
        top1_agreement_stderr=_rounded(served.top1_agreement.stderr),
        max_kl=limits_of(job.options).kl,
        kv_cache_kl=_rounded(of_cache.value) if of_cache else None,
        kv_cache_kl_stderr=_rounded(of_cache.stderr) if of_cache else None,
        weights_alone_kl=_rounded(alone.kl.value) if alone else None,
        dataset=job.samples.held_out_from,
        is_chat=job.samples.held_out_is_chat,
        samples=len(job.samples.held_out),
        tokens=_predicted_tokens(job),
    )


def _perplexity(job: QuantizationJob, validation: Validation) -> PerplexityReport | None:
    if not (quality := validation.quality):
        return None
    of_source = PerplexityReport(
        before=_rounded(quality.source_perplexity.value, 4),
        before_stderr=_rounded(quality.source_perplexity.stderr, 4),
        dataset=job.samples.held_out_from,
        samples=len(job.samples.held_out),
        tokens=_predicted_tokens(job),
    )
    if not (served := quality.served):
        return of_source
    without_kv, alone = quality.without_kv_rounding, quality.with_weights_alone
    error = served.perplexity_ratio.stderr
    return replace(
        of_source,
        after=_rounded(served.perplexity.value, 4),
        after_stderr=_rounded(served.perplexity.stderr, 4),
        increase_percent=_rounded(served.rise_percent, 4),
        increase_percent_stderr=None if error is None else _rounded(100 * error, 4),
        limit_percent=None if validation.why_unchecked else limits_of(job.options).rise_percent,
        weights_only=not quality.rounds_inputs,
        kv_cache_rounded=without_kv is not None,
        without_kv_rounding=_rounded(without_kv.perplexity.value, 4) if without_kv else None,
        with_weights_alone=_rounded(alone.perplexity.value, 4) if alone else None,
    )


def _predicted_tokens(job: QuantizationJob) -> int:
    return sum(len(sample) - 1 for sample in job.samples.held_out)


def _warnings(calibration: Calibration) -> list[str]:
    warnings = []
    if idle := sum(map(len, (calibration.idle_experts or {}).values())):
        warnings.append(
            f"Experts that saw no token: {idle}. Their input scales come from other experts; "
            "raise --calib-size, or use more varied data."
        )
    if fallen_back := sum(map(len, calibration.fallback_experts.values())):
        warnings.append(
            f"Experts that saw too few tokens for the method, and were fitted in a simpler way: {fallen_back}. "
            "Raise --calib-size, or use more varied data."
        )
    if plain := [name for name, experts in calibration.fallback_experts.items() if not experts]:
        warnings.append(
            f"Layers whose inputs gave no usable Hessian, and that were fitted in a simpler way: {len(plain)}, "
            f"such as {plain[0]}. Raise --calib-size or --seq-len."
        )
    if textless := calibration.textless_layers:
        warnings.append(
            f"Layers that text does not reach, and that stay unquantized: {len(textless)}, such as {textless[0]}."
        )
    return warnings


def _relative_error(errors: list[WeightError]) -> float:
    """Return the norm of the difference over the norm of the source, with these weights taken as one."""
    squared_norm = math.fsum(error.squared_norm for error in errors)
    if not squared_norm:
        return 0.0
    squared_error = math.fsum(error.squared_error for error in errors)
    return round(math.sqrt(squared_error / squared_norm), 6)


def _rounded(value: float | None, places: int = 8) -> float | None:
    """Return None for what JSON cannot hold."""
    return round(value, places) if value is not None and math.isfinite(value) else None


def _natural_order(text: str) -> str:
    """Return a sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), text)
