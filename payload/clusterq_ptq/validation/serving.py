"""Whether the chosen engine loads the export, judged from its files, and the command that serves it."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.spec import engines, loading
from clusterq_ptq.spec.export_formats import find_export_format
from clusterq_ptq.spec.layers import stays_plain_in_engines
from clusterq_ptq.spec.options import Options
from clusterq_ptq.spec.schemes import COMPRESSED_TENSORS
from clusterq_ptq.spec.target import Target
from clusterq_ptq.validation.export import Export
from clusterq_ptq.validation.in_transformers import why_not_transformers
from clusterq_ptq.validation.reader import ExportReader


@dataclass(frozen=True)
class Serving:
    command: str | None = None
    warning: str | None = None  # why there is no command, or what may keep it from working


def judge_serving(job: QuantizationJob, reader: ExportReader) -> Serving:
    options = job.options
    target = job.target if loading.is_meant_for_serving(options) else Target()
    if not find_export_format(options.export_format).is_for_engines:
        return Serving()
    export = reader.open_export()
    config = json.loads((job.workspace.checkpoint / "config.json").read_bytes())
    formats = _formats(export, options.export_format)
    features = set()
    if any(key.endswith(".k_scale") for key in export.files.entries):
        features.add(engines.CACHE_SCALES)
    if any(key.endswith("lm_head.weight") for key in formats):
        features.add(engines.QUANTIZED_HEAD)
    contents = loading.Contents(
        options.export_format,
        frozenset(formats.values()),
        frozenset(name for key, name in formats.items() if ".experts." in key),
        engines.architecture_of(config),
        frozenset(features),
        export.config.get("kv_cache_quant_algo"),
    )

    obstacle = loading.find_obstacle(contents, target)
    reason = obstacle.reason if obstacle else None
    if not obstacle or obstacle.outlook == loading.Outlook.LIKELY:
        unusual = sorted(filter(stays_plain_in_engines, formats))
        if not unusual:
            command = shlex.join(_command(target.engine, options, contents, config))
            cautions = [reason]
            if contents.layout == COMPRESSED_TENSORS and formats:
                cautions.append(why_not_transformers(export, job.new_skeleton().model))
            return Serving(command, " ".join(filter(None, cautions)) or None)
        layer = unusual[0].removesuffix(".weight")
        reason = (
            f"{target.engine} is not known to load {layer} quantized. --skip-layers would leave it as it is."
        )
    return Serving(warning=f"There is no command to serve this export: {reason}")


def _command(engine: str, options: Options, contents: loading.Contents, config: dict[str, Any]) -> list[str]:
    """Return the engine's command. Each finds the weights' formats in the checkpoint's config."""
    folder, is_trusted = str(options.export_dir), options.trust_remote_code
    if engine == engines.TRTLLM:
        return ["trtllm-serve", folder, *(["--trust_remote_code"] if is_trusted else [])]
    if engine == engines.SGLANG:
        command = ["python", "-m", "sglang.launch_server", "--model-path", folder]
        if contents.kv_cache == "FP8":
            # It does not read that from compressed-tensors' config.
            command.append("--kv-cache-dtype=fp8_e4m3")
    else:
        command = ["vllm", "serve", folder]
    if is_trusted:
        command.append("--trust-remote-code")
    if "MXFP8" in contents.formats and config.get("dtype", config.get("torch_dtype")) != "bfloat16":
        command.append("--dtype=bfloat16")  # the only type that its kernels take
    return command


def _formats(export: Export, layout: str) -> dict[str, str]:
    """Return the format of each quantized weight, as the table of engines names it."""
    formats = {}
    for key in export.files.entries:
        scales = export.scale_keys(key)
        is_quantized = "weight_scale" in scales or (key.endswith(".weight") and export.is_packed(key))
        if not is_quantized or not (entry := export.declared_format(key)):
            continue
        if layout == COMPRESSED_TENSORS:
            formats[key] = entry["quant_algo"].lower()
        else:
            formats[key] = engines.format_name(entry, has_input_scale="input_scale" in scales)
    return formats
