"""Runs the checks that were asked for, and decides whether the export may be published."""

import math
from dataclasses import dataclass, replace

from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.spec import limit
from clusterq_ptq.spec.export_formats import find_export_format
from clusterq_ptq.storage.checkpoint import UnreadableCheckpoint
from clusterq_ptq.validation.advice import explain_excess
from clusterq_ptq.validation.estimates import Estimate
from clusterq_ptq.validation.findings import Findings
from clusterq_ptq.validation.quality import Measurement, Quality, SourceOutputs
from clusterq_ptq.validation.read_back import ExportIsDamaged, ReadBack
from clusterq_ptq.validation.reader import ExportReader

_BROKEN_SOURCE = (
    "The source model's own perplexity is not finite, so the export cannot be judged. Look for NaN in the "
    "source's weights. If it is float16, it may overflow: start from a bfloat16 copy."
)
_TOO_LARGE = "the model's layers were not found, and it does not fit one GPU whole"
_UNDECODED = "some of the export's weights cannot be decoded"


@dataclass(frozen=True)
class Validation:
    findings: Findings | None
    quality: Quality | None = None
    rejection: str | None = None
    why_unchecked: str | None = None  # what kept the limits from being checked
    above_limit: bool = False  # The files are sound, and the rejection is for their quality.

    @property
    def kl(self) -> Estimate | None:
        """Return the export's KL divergence from the source, in nats a token, if it was measured."""
        return self.quality.served.kl if self.quality and self.quality.served else None


def validate(job: QuantizationJob, reader: ExportReader, earlier: Validation | None) -> Validation:
    """Verify the files, and hold their quality against the limits. This is a collective.

    Given the validation of an earlier export of this job, the source is not run again.
    """
    options = job.options
    forbidden = limit.why_options_forbid(options.eval, options.export_format)
    quality = None
    if forbidden and (not options.verify or find_export_format(options.export_format).why_not_decoded):
        findings = _check_structure(job, reader)
    else:
        try:
            read_back = ReadBack(job, reader)
        except UnreadableCheckpoint as error:
            return _failed(Findings([error.args[0]]))
        measures = not forbidden and bool(job.samples.held_out) and _can_run(job, read_back)
        read_back.verify_files(will_run=measures and read_back.exported.is_decodable)
        if measures:
            known = earlier.quality if earlier else None
            quality = _measure(job, read_back, known.source_outputs if known else None)
        findings = read_back.findings()

    if findings and findings.problems:
        return _failed(findings)
    if forbidden:
        return _unchecked(job, findings, None, forbidden)
    if not quality:
        return _unforeseen(findings, None, _TOO_LARGE if job.samples.held_out else limit.NO_HELD_OUT_TEXT)
    if not math.isfinite(quality.source_perplexity.value):
        return Validation(
            findings, quality, _BROKEN_SOURCE, "the source model's own perplexity is not finite"
        )
    if not quality.served:
        # A search chooses only formats that are decoded, so nobody was told that its budget would be waived.
        if limit.is_search(options):
            return _unforeseen(findings, quality, _UNDECODED)
        return _unchecked(job, findings, quality, _UNDECODED)
    excess = explain_excess(quality, limit.limits_of(options))
    return Validation(findings, quality, excess, above_limit=bool(excess))


def _check_structure(job: QuantizationJob, reader: ExportReader) -> Findings | None:
    if not job.options.verify:
        return None
    with job.events.phase("verify"):
        return reader.check_structure()


def _can_run(job: QuantizationJob, read_back: ReadBack) -> bool:
    if read_back.skeleton.layers:
        return True
    # Without layers to walk through, the source and the export are both on the device whole.
    return all(job.ranks.gather(2 * job.source.size_bytes <= job.ranks.spare_memory()))


def _measure(job: QuantizationJob, read_back: ReadBack, earlier: SourceOutputs | None) -> Quality | None:
    """Return None if the export turns out to be damaged."""
    try:
        read_back.stop_if_damaged()
        measurement = Measurement(job, read_back)
        quality = measurement.measure(earlier)
    except ExportIsDamaged:
        return None
    # A search changes formats by itself, so it needs no advice on them.
    if not quality.rounds_inputs or limit.is_search(job.options):
        return quality
    least_rounded = quality.without_kv_rounding or quality.served
    assert least_rounded
    if least_rounded.is_within(limit.limits_of(job.options)):
        return quality
    job.events.say("above the limit: measuring again with only the weights rounded")
    return replace(quality, with_weights_alone=measurement.with_weights_alone(quality.source_outputs))


def _failed(findings: Findings) -> Validation:
    first, *others = findings.problems
    more = f", and {len(others)} more in the report" if others else ""
    rejection = f"The export failed verification: {first}{more}."
    return Validation(findings, rejection=rejection, why_unchecked="the export failed verification")


def _unchecked(
    job: QuantizationJob, findings: Findings | None, quality: Quality | None, reason: str
) -> Validation:
    """The default limit is waived, as the user was told before the queue. One that the user gave is never waived."""
    if limit.given_limit(job.options):
        return _unforeseen(findings, quality, reason)
    return Validation(findings, quality, why_unchecked=reason)


def _unforeseen(findings: Findings | None, quality: Quality | None, reason: str) -> Validation:
    """The user counts on the limit, so an export that was not measured is not published."""
    rejection = (
        f"The export's quality cannot be measured, so its limit cannot be checked: {reason}. "
        "Judge the kept files another way; they are complete."
    )
    return Validation(findings, quality, rejection, reason)
