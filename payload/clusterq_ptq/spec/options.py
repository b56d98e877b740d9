"""The options of a quantization and of the comm test. Each is declared here, once, with its rules."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from clusterq_ptq.spec import limit
from clusterq_ptq.spec.data.named import AUTO
from clusterq_ptq.spec.declaration import (
    InputPath,
    Option,
    OutputPath,
    declared_paths,
    input_values,
    parse_arguments,
)
from clusterq_ptq.spec.engines import ENGINES
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_folder import check_is_spared
from clusterq_ptq.spec.export_formats import EXPORT_FORMATS, check_layout, layout_of
from clusterq_ptq.spec.gpus import named_gpu
from clusterq_ptq.spec.methods import METHOD_FLAGS
from clusterq_ptq.spec.paths import dataset_is_path, model_is_path, recipe_is_path
from clusterq_ptq.spec.recipes import DEFAULT_RECIPE
from clusterq_ptq.spec.sizes import parse_size
from clusterq_ptq.spec.source.parts import split_pin
from clusterq_ptq.spec.source.trainer import source_name

KV_CACHE_FORMATS = ("none", "fp8", "fp8_cast", "nvfp4", "nvfp4_cast")
_DEVICES = ("cuda", "cpu")
_MODEL = InputPath("model", missing_as="model folder", is_path=model_is_path, may_hold_links=True)
_ADAPTER = InputPath("adapter", missing_as="adapter folder", is_path=model_is_path, may_hold_links=True)
_TOKENIZER = InputPath("tokenizer", missing_as="tokenizer folder", is_path=model_is_path, may_hold_links=True)
_RECIPE = InputPath("recipe", is_path=recipe_is_path, needs_siblings=True)
_DATASET = InputPath("data set", missing_as="data file", is_path=dataset_is_path)


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings:
    """The options that are also keys of a plan's `[quantize]` table, and flags of `clusterq submit`."""

    model: Annotated[str, Option("A hub id or a folder.", "MODEL", path=_MODEL)]
    adapter: Annotated[
        str | None, Option("A LoRA adapter to merge into the model.", "ADAPTER", path=_ADAPTER)
    ] = None
    tokenizer: Annotated[
        str | None,
        Option("Where the tokenizer is, and config.json if the weights lack it.", "MODEL", path=_TOKENIZER),
    ] = None
    revision: Annotated[
        str | None, Option("A hub model's branch, tag or commit. Default: the newest at submit.", "REVISION")
    ] = None
    pin: Annotated[
        list[str],
        Option("The revision of an adapter, base, tokenizer or datasets/ID on the hub.", "ID@REVISION"),
    ] = field(default_factory=list)
    recipe: Annotated[
        str, Option("From `clusterq recipes`, or a YAML file.", "RECIPE", path=_RECIPE, is_pinned=True)
    ] = DEFAULT_RECIPE
    method: Annotated[
        str | None,
        Option(
            "How the recipe's formats are fitted. Default: the recipe's own.", choices=tuple(METHOD_FLAGS)
        ),
    ] = None
    max_kl: Annotated[
        float | None,
        Option("The most KL divergence from the source. Default for auto: 0.05, unless --max-size.", "NATS"),
    ] = None
    max_size: Annotated[str | None, Option("The most bytes of weights, such as 40GB.", "SIZE")] = None
    dataset: Annotated[
        str,
        Option(
            "A file, a hub id, builtin, or auto: chats for an instruction-tuned model, else news.",
            "DATA",
            path=_DATASET,
            is_pinned=True,
        ),
    ] = AUTO
    dataset_config: Annotated[str | None, Option("A hub data set's configuration.", "NAME")] = None
    dataset_split: Annotated[str | None, Option("A hub data set's split. Default: train.", "NAME")] = None
    text_column: Annotated[
        str | None, Option("The column with the text or the chats. Default: found by its name.", "NAME")
    ] = None
    eval_dataset: Annotated[
        str | None,
        Option(
            "What the export is judged on. Default: held-out rows of the data set.", "DATA", path=_DATASET
        ),
    ] = None
    eval_dataset_config: Annotated[str | None, Option("Its configuration on the hub.", "NAME")] = None
    eval_dataset_split: Annotated[
        str | None, Option("Its split on the hub. Default: test, validation or train.", "NAME")
    ] = None
    eval_text_column: Annotated[
        str | None, Option("Its column with the text or the chats. Default: as for the data set.", "NAME")
    ] = None
    code_page: Annotated[
        str | None,
        Option("Of a table or text file that is not Unicode, such as cp1252. Default: detected.", "NAME"),
    ] = None
    calib_size: Annotated[int, Option("Calibration samples.", "N", minimum=1, is_pinned=True)] = 512
    seq_len: Annotated[int, Option("The most tokens in a sample.", "N", minimum=2, is_pinned=True)] = 512
    batch_size: Annotated[int, Option("Samples in a batch.", "N", minimum=1, is_pinned=True)] = 4
    seed: Annotated[int, Option("Which samples are drawn.", "N", minimum=-(2**63), maximum=2**63 - 1)] = 0
    export_dir: Annotated[
        str | None,
        Option(
            "Default: a folder here, named after the model.", "FOLDER", path=OutputPath(), is_incidental=True
        ),
    ] = None
    overwrite: Annotated[bool, Option("Replace an earlier export in that folder.", is_incidental=True)] = (
        False
    )
    device: Annotated[str, Option("Where to compute.", choices=_DEVICES, is_pinned=True)] = "cuda"
    trust_remote_code: Annotated[bool, Option("Allow the model's own Python code.")] = False
    eval: Annotated[bool, Option("Whether quality is measured and limited. Default: it is.")] = True
    verify: Annotated[bool, Option("Whether the export is read back and checked. Default: it is.")] = True
    save_every: Annotated[float, Option("How often to save for a resume.", "SECONDS", is_incidental=True)] = (
        300
    )
    kv_cache: Annotated[
        str | None,
        Option(
            f"The KV cache's format: {', '.join(KV_CACHE_FORMATS)}. Default: the recipe's.",
            "FORMAT",
            choices=KV_CACHE_FORMATS,
        ),
    ] = None
    skip_layers: Annotated[list[str], Option("Layers to leave unquantized.", "PATTERN")] = field(
        default_factory=list
    )
    max_perplexity_increase: Annotated[
        float | None,
        Option(
            f"Reject an export whose perplexity rises more. Default: {limit.DEFAULT_LIMIT_PERCENT}, unless --max-kl.",
            "PERCENT",
        ),
    ] = None
    serve_on: Annotated[
        str | None, Option("The GPU that will serve it, such as a100. Default: the job's own.", "GPU")
    ] = None
    engine: Annotated[
        str | None, Option("What will serve the export. Default: vllm.", choices=tuple(ENGINES))
    ] = None
    export_format: Annotated[
        str | None,
        Option(
            "The checkpoint's layout. Default: by the recipe and the engine.", choices=tuple(EXPORT_FORMATS)
        ),
    ] = None
    decoder_type: Annotated[
        str | None, Option("For trtllm, such as llama. Default: from the model's class.", "TYPE")
    ] = None
    inference_tp: Annotated[
        int, Option("For trtllm, the GPUs that will serve the model.", "N", minimum=1)
    ] = 1


@dataclass(frozen=True, kw_only=True)
class _CommandLine(QuantizeSettings):
    """Quantize a Hugging Face model with ModelOpt, across any number of ranks."""

    run_dir: Annotated[
        str | None,
        Option("Gets events/ and report.json. Default: EXPORT_DIR.run.", "FOLDER", path=OutputPath()),
    ] = None
    loop: Annotated[
        str, Option("ordinary always takes ModelOpt's own loop.", choices=("auto", "ordinary"))
    ] = "auto"


@dataclass(frozen=True, kw_only=True)
class Options(_CommandLine):
    """A job's options, with its folders and its layout settled."""

    export_dir: Path  # type: ignore[assignment]
    run_dir: Path  # type: ignore[assignment]
    export_format: str
    export_dir_is_default: bool = False


@dataclass(frozen=True, kw_only=True)
class CommTestSettings:
    """Check that every rank meets and all-reduces, over gloo and NCCL, and measure the bandwidth."""

    device: Annotated[
        str, Option("cuda tests NCCL and gloo, and cpu only gloo.", choices=_DEVICES, is_pinned=True)
    ] = "cuda"
    timeout: Annotated[
        int, Option("Seconds to wait for every rank.", "SECONDS", minimum=1, maximum=10**6, is_pinned=True)
    ] = 90


def read_command_line(argv: Sequence[str] | None) -> _CommandLine:
    """Apply every rule that the words alone decide. The login node runs this on the job's command line."""
    given = _CommandLine(**parse_arguments(_CommandLine, "torchrun -m clusterq_ptq", argv))
    _check_options_of_other_formats(given)
    for pin in given.pin:
        split_pin(pin)
    if given.max_size:
        parse_size(given.max_size)
    if given.serve_on:
        named_gpu(given.serve_on)
    check_layout(given)
    _check_eval_dataset_options(given)
    if given.code_page:
        _check_code_page(given.code_page)
    reason = limit.why_options_forbid(given.eval, given.export_format)
    if reason and (flag := limit.given_limit(given)):
        raise limit.refusal(flag, reason)
    return given


def _check_options_of_other_formats(given: QuantizeSettings) -> None:
    for name, export_format in EXPORT_FORMATS.items():
        if name == given.export_format:
            continue
        for option in export_format.own_options:
            default = getattr(QuantizeSettings, option)
            if getattr(given, option) not in (default, ""):
                flags = " and ".join(f"--{own.replace('_', '-')}" for own in export_format.own_options)
                raise JobRefused(f"{flags} are for {export_format.title}.", f"Add --export-format {name}.")


def _check_eval_dataset_options(given: QuantizeSettings) -> None:
    if not given.eval_dataset and (
        given.eval_dataset_config or given.eval_dataset_split or given.eval_text_column
    ):
        raise JobRefused(
            "--eval-dataset-config, --eval-dataset-split and --eval-text-column are for --eval-dataset.",
            "Give that too, or drop them.",
        )


def _check_code_page(name: str) -> None:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise JobRefused(
            f"There is no code page {name}.", "Give Python's name for it, such as cp1252."
        ) from None


def parse_options(argv: Sequence[str] | None = None) -> Options:
    """Return the job's options, with `~` expanded and the default folders filled in."""
    values = dict(vars(read_command_line(argv)))
    for name, declared in declared_paths(_CommandLine).items():
        values[name] = declared.map_values(os.path.expanduser, values[name])
    values["export_format"] = layout_of(values["export_format"], values["recipe"], values["engine"])
    default_export = f"{source_name(values['model'], values['adapter'])}-{Path(values['recipe']).stem}"
    if values["method"]:
        default_export += f"-{values['method']}"
    values["export_dir_is_default"] = not values["export_dir"]
    # Through a symlink, the hidden folder must be beside the real one: a rename cannot cross file systems.
    values["export_dir"] = Path(values["export_dir"] or default_export).resolve()
    values["run_dir"] = Path(values["run_dir"] or f"{values['export_dir']}.run").resolve()
    options = Options(**values)
    _check_export_spares_inputs(options)
    return options


def parse_comm_test_options(argv: Sequence[str] | None = None) -> CommTestSettings:
    return CommTestSettings(**parse_arguments(CommTestSettings, "torchrun -m clusterq_ptq.comm_test", argv))


def _check_export_spares_inputs(options: Options) -> None:
    check_is_spared(options.export_dir, options.run_dir, "run directory")
    check_is_spared(options.export_dir, Path.cwd(), "current folder")
    for rule, value in input_values(_CommandLine, options):
        if Path(value).exists():
            check_is_spared(options.export_dir, Path(value), rule.role)
