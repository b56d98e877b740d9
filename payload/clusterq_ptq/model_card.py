"""The export's README.md, in the hub's format for a model card.

An export may be shared, so the card names only what is public: of a local path it gives the last part alone.
"""

import os
import re
import shlex
from collections import Counter
from pathlib import PurePath

import yaml

from clusterq_ptq.spec.paths import is_hub_id
from clusterq_ptq.spec.report import (
    NOT_FOR_TRANSFORMERS,
    CalibrationReport,
    PerplexityReport,
    QualityReport,
    Report,
    SourceReport,
    with_error,
)

_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|#&]")


def model_card(report: Report) -> str:
    title = f"# {_text(_public_name(report.model or 'Model'))}, quantized"
    sections = [_metadata(report), title]
    if report.rejection:
        sections.append("**This export failed its checks, and was not published.**")
    sections += [_table(("", ""), _facts(report)), "## Quality", _quality(report)]
    if command := _serve_command(report):
        sections += ["## Serve it", f"```sh\n{command}\n```"]
    sections += [_text(warning) for warning in report.warnings if warning.startswith(NOT_FOR_TRANSFORMERS)]
    return "\n\n".join(sections) + "\n\n"


def _metadata(report: Report) -> str:
    source = report.source or SourceReport()
    fields: dict[str, object] = {}
    for key in ("license", "license_name", "license_link"):
        if value := getattr(source, key):
            fields[key] = value
    base = source.base_model or report.model
    if source.adapter and _is_on_hub(source.adapter):
        fields |= {"base_model": [source.adapter], "base_model_relation": "quantized"}
    elif base and _is_on_hub(base):
        # The hub lists a model's quantizations as that same model, which it is not with an adapter merged.
        relation = "finetune" if source.adapter else "quantized"
        fields |= {"base_model": [base], "base_model_relation": relation}
    fields["tags"] = ["quantized", "clusterq"]
    return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"


def _facts(report: Report) -> list[tuple[str, ...]]:
    source = report.source or SourceReport()
    facts = {
        "Source": _public_name(source.base_model or report.model or ""),
        "Revision": source.revision,
        "Merged adapter": _public_name(source.adapter or ""),
        "Adapter's revision": source.adapter_revision,
        "Licence": source.license_name or source.license or "That of the source, whose card names none",
        "Recipe": _recipe(report),
        "Method": report.method,
        "Weights": _weight_formats(report),
        "KV cache": report.kv_cache_format or "unquantized",
        "Left unquantized": ", ".join(report.skip_layers),
        "Layout": report.export_format,
        "Made for": " on ".join(filter(None, (report.engine, report.serve_on))),
        "Size": _size(report),
        "Calibration data": _calibration(report.calibration or CalibrationReport()),
        "Made with": ", ".join(f"{name} {version}" for name, version in report.versions.items() if version),
    }
    return [(label, value) for label, value in facts.items() if value]


def _recipe(report: Report) -> str:
    recipe = report.recipe or ""
    # ModelOpt's own recipes have slashes in their names, but no suffix.
    if PurePath(recipe).is_absolute() or PurePath(recipe).suffix.lower() in (".yaml", ".yml"):
        recipe = PurePath(recipe).name
    if report.search and report.search.recipe_file:
        recipe += f"; its choice is in {PurePath(report.search.recipe_file).name}"
    return recipe


def _weight_formats(report: Report) -> str:
    groups = Counter(group.format or "unquantized" for group in report.sensitivity)
    if len(groups) < 2:
        return report.weight_format or "unquantized"
    counts = ", ".join(f"{count} {name}" for name, count in groups.most_common())
    return f"{groups.total()} groups of layers: {counts}"


def _size(report: Report) -> str | None:
    if not (report.source_bytes and report.export_bytes):
        return None
    return (
        f"{report.export_bytes / 1e6:,.1f} MB, {report.export_bytes / report.source_bytes:.0%} of the source"
    )


def _calibration(calibration: CalibrationReport) -> str | None:
    if not calibration.samples:
        return None
    dataset = _public_name(calibration.dataset or "text")
    return f"{calibration.samples} samples of {dataset}, of up to {calibration.seq_len} tokens"


def _quality(report: Report) -> str:
    quality, perplexity = report.quality or QualityReport(), report.perplexity or PerplexityReport()
    rows: list[tuple[str, ...]] = []
    if quality.kl is not None:
        rows.append(("KL to the source, nats a token", with_error(quality.kl, quality.kl_stderr, ".4f")))
    if quality.top1_agreement is not None:
        rows.append(
            ("Top-1 agreement", with_error(quality.top1_agreement, quality.top1_agreement_stderr, ".1%"))
        )
    if perplexity.before is not None and perplexity.after is not None:
        rows.append(
            ("Perplexity of the source", with_error(perplexity.before, perplexity.before_stderr, ".2f"))
        )
        rows.append(
            ("Perplexity of this export", with_error(perplexity.after, perplexity.after_stderr, ".2f"))
        )
    if not rows:
        return "It was not measured."
    dataset = _text(_public_name(quality.dataset or perplexity.dataset or "text"))
    tokens = quality.tokens or perplexity.tokens or 0
    method = (
        f"Measured from these files, on {tokens:,} held-out tokens of {dataset}. ± is one standard error."
    )
    return f"{_table(('', ''), rows)}\n\n{method}"


def _serve_command(report: Report) -> str | None:
    """Return the report's command as it is run in the export's folder, wherever that has gone."""
    if not report.serve_command:
        return None
    words = ["." if word == report.export_dir else word for word in shlex.split(report.serve_command)]
    return f"# In this folder:\n{shlex.join(words)}"


def _is_on_hub(name: str) -> bool:
    return is_hub_id(name) and not os.path.lexists(name)


def _public_name(name: str) -> str:
    return name if _is_on_hub(name) else PurePath(name).name


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(header)} |", "|" + "---|" * len(header)]
    for row in rows:
        lines.append(f"| {' | '.join(map(_text, row))} |")
    return "\n".join(lines)


def _text(value: str) -> str:
    """Return the value so that Markdown shows it as it is. An underscore inside a word needs no escape."""
    one_line = " ".join(value.split())
    return re.sub(r"(?<=\w)\\_(?=\w)", "_", _MARKDOWN_SIGNS.sub(r"\\\g<0>", one_line))
