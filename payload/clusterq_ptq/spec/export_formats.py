"""The export formats, and all that is known of each without torch."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterq_ptq.spec import compressed, trtllm
from clusterq_ptq.spec.engines import ENGINES
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.recipe_yaml import MOST_CHARACTERS
from clusterq_ptq.spec.recipes import AUTO
from clusterq_ptq.spec.schemes import COMPRESSED_RECIPES, COMPRESSED_TENSORS, MODELOPT_LAYOUT, SCHEMES


def _accept(*_: object) -> None:
    """Refuse nothing."""


@dataclass(frozen=True)
class ExportFormat:
    title: str
    # The class that writes it, as MODULE:CLASS. It needs torch, so only the job imports it.
    exporter: str
    # Set if it cannot be written a layer at a time.
    why_one_process: str | None = None
    # Set if its weights cannot be read back. Only its structure is then verified, and it has no perplexity.
    why_not_decoded: str | None = None
    # Unset if it is only the input from which an engine is built.
    is_for_engines: bool = True
    # Whether a group of INT4 weights may have a negative scale.
    holds_negative_scales: bool = False
    # The options that have a meaning for this format alone.
    own_options: tuple[str, ...] = ()
    # These two raise JobRefused, before the queue and again in the job. The first takes the job's options.
    # The second takes them too, and then the model's config and the names of its tensors.
    check_options: Callable[[Any], None] = _accept
    check_model: Callable[[Any, Mapping[str, Any], Iterable[str]], None] = _accept


# A recipe file that has this line is written in that layout. ModelOpt allows no such key.
LAYOUT_COMMENT = f"# export-format: {COMPRESSED_TENSORS}"

# These models' experts share one quantizer, and ModelOpt cannot pack such a stack in these recipes' formats.
_WITH_SHARED_STACKS = ("gpt_oss", "llama4", "llama4_text")
_NOT_IN_SHARED_STACKS = (
    *("int4_awq", "w4a8_awq", "int8_sq", "w4a16", "w8a16"),
    *("general/ptq/int4_blockwise_weight_only", "general/ptq/q8_0"),
)


def unpackable_experts(model_type: str, recipe: str) -> JobRefused:
    return JobRefused(
        f"ModelOpt cannot pack the experts of a {model_type} model for {recipe}.",
        "Use --recipe nvfp4 or fp8, or w4a16 or w8a16 in compressed-tensors.",
    )


def _check_shared_stacks(options: Any, config: Mapping[str, Any], tensors: Iterable[str]) -> None:
    """Refuse what the recipe's name tells. The job goes by its quantizers, so it also judges files and patterns."""
    if config.get("model_type") not in _WITH_SHARED_STACKS or options.skip_layers:
        return
    layout = layout_of(options.export_format, options.recipe, options.engine)
    if layout == MODELOPT_LAYOUT and options.recipe in _NOT_IN_SHARED_STACKS:
        raise unpackable_experts(config["model_type"], options.recipe)


# By the value of --export-format.
EXPORT_FORMATS = {
    MODELOPT_LAYOUT: ExportFormat(
        "Hugging Face", "clusterq_ptq.exporters.hf:HfExporter", check_model=_check_shared_stacks
    ),
    COMPRESSED_TENSORS: ExportFormat(
        "compressed-tensors",
        "clusterq_ptq.exporters.compressed.exporter:CompressedTensorsExporter",
        holds_negative_scales=True,
    ),
    "trtllm": ExportFormat(
        "TensorRT-LLM",
        "clusterq_ptq.exporters.trtllm:TrtllmExporter",
        why_one_process="ModelOpt writes TensorRT-LLM checkpoints from a whole model",
        why_not_decoded="only TensorRT-LLM can run an export of --export-format trtllm",
        is_for_engines=False,
        own_options=("decoder_type", "inference_tp"),
        check_options=trtllm.check_options,
        check_model=trtllm.check_model,
    ),
}


def find_export_format(name: str | None) -> ExportFormat:
    """Return the format of that name. A plan may have None, whose two layouts have the same limits."""
    return EXPORT_FORMATS[name or MODELOPT_LAYOUT]


def layout_of(export_format: str | None, recipe: str, engine: str | None) -> str:
    """Return the layout that the user named, or else the one that suits the recipe and the engine."""
    if export_format:
        return export_format
    if engine != "trtllm" and is_compressed_recipe(recipe):
        return COMPRESSED_TENSORS
    return MODELOPT_LAYOUT


def check_layout(options: Any) -> None:
    """Raise JobRefused if the layout cannot hold the recipe's scheme, or is not the chosen engine's."""
    layout = layout_of(options.export_format, options.recipe, options.engine)
    if layout == "trtllm" and options.engine not in (None, "trtllm"):
        raise JobRefused(
            f"{ENGINES[options.engine]} does not load --export-format trtllm.", "Leave out --export-format."
        )
    if layout == COMPRESSED_TENSORS:
        compressed.check_formats((), options.kv_cache)
    is_held = options.recipe not in COMPRESSED_RECIPES or MODELOPT_LAYOUT in SCHEMES[options.recipe].layouts
    if layout != COMPRESSED_TENSORS and not is_held:
        raise JobRefused(
            f"Only compressed-tensors holds {options.recipe}, and vLLM and SGLang load that.",
            "Leave out --export-format and --engine trtllm, or use --recipe fp8_dynamic or w8a16.",
        )


def is_compressed_recipe(recipe: str) -> bool:
    """Say whether a recipe is made for compressed-tensors. ModelOpt's own recipes keep its layout."""
    if recipe in (*COMPRESSED_RECIPES, AUTO):
        return True
    try:
        if not Path(recipe).is_file():
            return False
        with Path(recipe).open("rb") as file:
            lines = file.read(MOST_CHARACTERS).removeprefix(BOM_UTF8).splitlines()
        return LAYOUT_COMMENT.encode() in map(bytes.strip, lines)
    except OSError:  # The reading of the recipe will say what is wrong.
        return False
