"""The options of the jobs that use a finished export: serving it, and evaluating it beside its source."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from clusterq_ptq.spec.declaration import InputPath, Option
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_folder import MODEL_CARD
from clusterq_ptq.spec.paths import model_is_path
from clusterq_ptq.spec.report import NOT_FOR_TRANSFORMERS
from clusterq_ptq.spec.servers import HOST_OPTION, LOOPBACK, PORT_OPTION
from clusterq_ptq.spec.source.files import MODELOPT_CONFIG


def _model_path(role: str) -> InputPath:
    return InputPath(role, missing_as=f"{role} folder", is_path=model_is_path, may_hold_links=True)


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    """Serve a model with vLLM on this node, behind a key."""

    model: Annotated[str, Option("The export's folder, or a hub id.", "MODEL", path=_model_path("model"))]
    trust_remote_code: Annotated[bool, Option("Allow the model's own Python code.")] = False
    host: Annotated[str, HOST_OPTION] = LOOPBACK
    port: Annotated[int | None, PORT_OPTION] = None
    flags: Annotated[list[str], Option("Other options of `vllm serve`.", "OPTION")] = field(
        default_factory=list
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings:
    """Run lm-eval's tasks on an export and on its source, and set the scores side by side."""

    model: Annotated[str, Option("The export's folder, or a hub id.", "MODEL", path=_model_path("model"))]
    source: Annotated[
        str | None, Option("The model to compare it with.", "MODEL", path=_model_path("source"))
    ] = None
    revision: Annotated[str | None, Option("The source's revision on the hub.", "COMMIT")] = None
    adapter: Annotated[
        str | None, Option("A LoRA adapter of the source.", "MODEL", path=_model_path("adapter"))
    ] = None
    adapter_revision: Annotated[str | None, Option("The adapter's revision on the hub.", "COMMIT")] = None
    tasks: Annotated[list[str], Option("lm-eval's tasks, such as gsm8k.", "NAME")] = field(
        default_factory=list
    )
    include_path: Annotated[
        str | None, Option("A folder with tasks of your own.", "FOLDER", path=InputPath("folder of tasks"))
    ] = None
    limit: Annotated[int | None, Option("The most examples of a task.", "N", minimum=1)] = None
    device: Annotated[str, Option("Where to compute.", choices=("cuda", "cpu"), is_pinned=True)] = "cuda"
    backend: Annotated[
        str | None, Option("What runs both models. Default: vllm, or hf on a CPU.", choices=("vllm", "hf"))
    ] = None
    trust_remote_code: Annotated[bool, Option("Allow the models' own Python code.")] = False
    flags: Annotated[list[str], Option("Other options of lm-eval, such as --num_fewshot=5.", "OPTION")] = (
        field(default_factory=list)
    )


def backend_of(settings: EvaluateSettings) -> str:
    return settings.backend or ("hf" if settings.device == "cpu" else "vllm")


def check_evaluation(settings: EvaluateSettings) -> None:
    """Refuse an evaluation that would fail, or would score a model that was loaded wrongly."""
    if not settings.tasks:
        raise JobRefused("No task is named.", "Name one, as in --set tasks=gsm8k.")
    if not settings.source and (settings.adapter or settings.revision):
        raise JobRefused("An adapter or a revision is given, but no source.", "Add --set source=MODEL.")
    if backend_of(settings) == "vllm" and settings.device == "cpu":
        raise JobRefused("vLLM needs a GPU.", "Leave out --device cpu, or add --set backend=hf.")
    if backend_of(settings) == "hf" and Path(settings.model, MODELOPT_CONFIG).exists():
        raise JobRefused(
            f"{settings.model} is in ModelOpt's layout, which transformers would load without its scales.",
            "Evaluate it with vLLM on a GPU, or quantize with --export-format compressed-tensors.",
        )
    card = Path(settings.model, MODEL_CARD)
    if backend_of(settings) == "hf" and card.is_file() and NOT_FOR_TRANSFORMERS.encode() in card.read_bytes():
        raise JobRefused(
            f"transformers would misread {settings.model}; its {MODEL_CARD} says why.",
            "Evaluate it with vLLM on a GPU.",
        )
    if (
        settings.source
        and Path(settings.source).is_dir()
        and not Path(settings.source, "config.json").exists()
    ):
        raise JobRefused(
            f"lm-eval cannot load the source {settings.source}, which has no config.json.",
            "Name a Hugging Face copy of it with --set source=FOLDER, or none with --set source=.",
        )
