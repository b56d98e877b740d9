"""Checks that a model is one that the payload can read, and the folders that it reads for it."""

from collections.abc import Iterator
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.plan.model import Plan, Quantize
from clusterq.plan.paths import with_link_targets
from clusterq.workloads.quantize.model_facts import ModelFacts
from clusterq_ptq.spec.data.hub import PIN_PREFIX
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.source.files import LocalFolder
from clusterq_ptq.spec.source.parts import SourceParts, local_parts, split_pin


def folders_read(plan: Plan) -> list[str]:
    """Return the source's folders, also those that no option names: an adapter's base, or a checkpoint's parent."""
    assert plan.quantize
    try:
        parts = local_parts(plan.quantize, Path(plan.launch.workdir or ""))
    except JobRefused:  # The slow checks report it.
        return []
    folders = []
    for part in parts.places:
        if isinstance(part, LocalFolder):
            folders += with_link_targets(str(part.path))
    return folders


def describe_parts(job: Quantize, parts: SourceParts) -> Iterator[Finding]:
    """Say what was found without being named."""
    if parts.adapter and not job.adapter:
        yield Finding("source", "note", f"The adapter is merged into {parts.weights.label}.")
    if parts.described is not parts.weights:
        yield Finding("source", "note", f"config.json is taken from {parts.described.label}.")
    if parts.tokenizer is not parts.model and not job.tokenizer:
        yield Finding("source", "note", f"The tokenizer is taken from {parts.tokenizer.label}.")
    repositories = {part.label for part in parts.places}
    for pin in job.pin:
        # A resubmit with other data brings the pin of the data before.
        if split_pin(pin)[0] not in repositories and not pin.startswith(PIN_PREFIX):
            yield Finding(
                "source", "warning", f"--pin {pin} names nothing that the job reads.", "Check its id."
            )


def check_source(job: Quantize, facts: ModelFacts) -> Iterator[Finding]:
    native = Path(__file__).with_name("native_model_types.txt").read_text().split()
    if (
        "auto_map" in facts.config
        and facts.config.get("model_type") not in native
        and not job.trust_remote_code
    ):
        fix = "Read that code and, if you trust it, add --trust-remote-code."
        yield Finding(
            "remote-code", "error", f"{job.model} runs Python code of its own when it is loaded.", fix
        )
    if job.trust_remote_code and facts.missing_code:
        yield Finding("model", "error", facts.missing_code.cause, facts.missing_code.fix)
    if facts.quantized:
        yield Finding("quantized-model", "error", facts.quantized.cause, facts.quantized.fix)
