"""The calibration methods that run a layer at a time, so that they shard and resume.

A recipe may name any other method that ModelOpt has. ModelOpt then runs it on the whole model, in one process.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from clusterq_ptq.spec.errors import JobRefused, did_you_mean

# The formats of weights whose scales can be chosen. An MX scale follows from its block's largest value.
WITH_FREE_SCALES = frozenset({"int4", "int8", "fp8", "nvfp4"})
# Those that the solver can round by itself. GGML's types are not among them.
WITH_KNOWN_GRIDS = WITH_FREE_SCALES | {"mxfp4", "mxfp8"}


@dataclass(frozen=True)
class Method:
    # The class that implements it, as MODULE:CLASS. It needs torch, so only the job imports it.
    algorithm: str
    # Whether a layer is calibrated on what the quantized layers before it give, and not the original ones.
    feeds_quantized_outputs: bool = False
    # Whether ModelOpt's own version is right under FSDP2, where a rank may repeat a batch.
    # That version runs for a model that cannot be taken a layer at a time.
    modelopt_shards: bool = False
    # Its name for --method. Without one, only a recipe can ask for it.
    flag: str | None = None
    # The formats of weights that --method can fit with it, or None for all. Others get plain rounding.
    formats: frozenset[str] | None = None
    # Whether it chooses each block's scale. NVFP4's are then kept, and not derived from the weights again.
    fits_scales: bool = False
    # ModelOpt's nearest method, which its own loop runs in place of one that it lacks.
    nearest_in_modelopt: str | None = None


# By the name that a recipe gives as its `algorithm`. ModelOpt's names keep ModelOpt's arithmetic, so a method
# of ours that would share such a name starts with `clusterq_`.
METHODS = {
    "none": Method("clusterq_ptq.algorithms.maximum:Maximum", modelopt_shards=True),
    "max": Method("clusterq_ptq.algorithms.maximum:Maximum", modelopt_shards=True, flag="max"),
    "mse": Method("clusterq_ptq.algorithms.maximum:Maximum", modelopt_shards=True),
    "clusterq_mse": Method(
        "clusterq_ptq.algorithms.mse:Mse",
        flag="mse",
        formats=WITH_FREE_SCALES,
        fits_scales=True,
        nearest_in_modelopt="mse",
    ),
    "awq": Method(
        "clusterq_ptq.algorithms.awq:Awq",
        flag="awq",
        formats=WITH_FREE_SCALES,
        fits_scales=True,
        nearest_in_modelopt="mse",
    ),
    "smoothquant": Method("clusterq_ptq.algorithms.smoothquant:SmoothQuant", modelopt_shards=True),
    "clusterq_gptq": Method(
        "clusterq_ptq.algorithms.gptq:Gptq",
        feeds_quantized_outputs=True,
        flag="gptq",
        formats=WITH_KNOWN_GRIDS,
        fits_scales=True,
        nearest_in_modelopt="mse",
    ),
    "best": Method(
        "clusterq_ptq.algorithms.best:Best",
        feeds_quantized_outputs=True,
        flag="best",
        formats=WITH_KNOWN_GRIDS,
        fits_scales=True,
        nearest_in_modelopt="mse",
    ),
    "clusterq_local_hessian": Method(
        "clusterq_ptq.algorithms.local_hessian:LocalHessian",
        feeds_quantized_outputs=True,
        flag="local_hessian",
        formats=WITH_KNOWN_GRIDS,
        fits_scales=True,
        nearest_in_modelopt="mse",
    ),
    "gptq": Method("clusterq_ptq.algorithms.modelopt_hessian:ModelOptHessian", feeds_quantized_outputs=True),
    "local_hessian": Method(
        "clusterq_ptq.algorithms.modelopt_hessian:ModelOptHessian", feeds_quantized_outputs=True
    ),
    "awq_lite": Method("clusterq_ptq.algorithms.modelopt_awq:ModelOptAwq"),
    "awq_clip": Method("clusterq_ptq.algorithms.modelopt_awq:ModelOptAwq"),
    "awq_full": Method("clusterq_ptq.algorithms.modelopt_awq:ModelOptAwq"),
}
_ONLY_IN_MODELOPT = ("imatrix", "lsq", "nvfp4_act_headroom", "svdquant")
# For each value of --method, its key in METHODS.
METHOD_FLAGS = {method.flag: name for name, method in METHODS.items() if method.flag}


def check_known(method: str, recipe: str) -> None:
    """ModelOpt reads any word as a recipe's `algorithm`, and fails only once the model is loaded."""
    known = [*METHODS, *_ONLY_IN_MODELOPT]
    for stage in method.split("+"):
        if stage not in known:
            fix = f"{did_you_mean(stage.lower(), known)}docs/recipes.md lists them."
            raise JobRefused(f"The recipe {recipe} has the unknown algorithm {stage!r}.", fix)


def display_name(method: str) -> str:
    """Return what the report and the list of recipes call a recipe's method."""
    row = METHODS.get(method)
    return row.flag if row and row.flag else method


def streams_shared_state(method: str) -> bool:
    """Return whether layers that share state are taken one at a time, since ModelOpt's loop lacks the method."""
    return method in METHODS and METHODS[method].nearest_in_modelopt is not None


def check_method_suits(flag: str, recipe: str, weight_formats: Collection[str]) -> None:
    """Refuse a --method that could fit none of the recipe's weights."""
    if _suits(flag, weight_formats):
        return
    if not weight_formats:
        raise JobRefused(
            f"--method {flag} fits weights, and the recipe {recipe} quantizes none.",
            "Leave --method out, or choose another recipe.",
        )
    suited = [other for other in METHOD_FLAGS if _suits(other, weight_formats)]
    names = " or ".join(sorted(weight_formats)).upper()
    raise JobRefused(
        f"--method {flag} cannot fit the {names} weights of the recipe {recipe}.",
        f"Leave --method out, or use {' or '.join(suited)}.",
    )


def _suits(flag: str, weight_formats: Collection[str]) -> bool:
    formats = METHODS[METHOD_FLAGS[flag]].formats
    return formats is None or not formats.isdisjoint(weight_formats)


def why_one_process(method: str, tables: Collection[Mapping[Any, Any]]) -> str | None:
    """Return why a recipe can be neither sharded nor resumed, or None if it can be both.

    `tables` holds the settings of the recipe's method and of its quantizers.
    """
    if method not in METHODS:
        return f"its method, {method}, needs all samples in one place"
    if any(map(asks_for_quantized_outputs, tables)) and not METHODS[method].feeds_quantized_outputs:
        return "it feeds each layer the quantized output of the one before"
    if any(table.get("moe_calib_experts_ratio") for table in tables):
        return "it reroutes tokens among experts"
    if any(table.get("bias") or table.get("calibrator", "max") != "max" for table in tables):
        return "it collects means or histograms, which ModelOpt does not merge across ranks"
    return None


def asks_for_quantized_outputs(table: Mapping[Any, Any]) -> bool:
    layerwise = table.get("layerwise")
    if not isinstance(layerwise, dict) or not layerwise.get("enable"):
        return False
    return bool(layerwise.get("get_qdq_activations_from_prev_layer", True))
