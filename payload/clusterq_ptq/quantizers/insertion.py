"""Puts a recipe's quantizers into a model, and refuses what would only fail hours later."""

from collections.abc import Callable
from typing import Any

import modelopt.torch.quantization as mtq
from modelopt.torch.quantization.nn import QuantModule, TensorQuantizer
from modelopt.torch.utils.distributed import ParallelState
from torch import nn

from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.linears import replace_falcon_linears
from clusterq_ptq.modelopt_private.experts import one_quantizer_a_stack
from clusterq_ptq.modelopt_private.formats import first_stage
from clusterq_ptq.modelopt_private.loading import tied_weights
from clusterq_ptq.modelopt_private.rules import rules_only_where_they_can_match
from clusterq_ptq.quantizers.fused_layers import share_formats
from clusterq_ptq.quantizers.row_scales import scale_rows_of_stacks, take_inputs_of_any_shape
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.errors import JobRefused, is_machine_fault, one_line
from clusterq_ptq.spec.layers import matching_names, nothing_left, unmatched_pattern
from clusterq_ptq.spec.schemes import COMPRESSED_TENSORS


def insert_quantizers(job: QuantizationJob, model: nn.Module, skeleton: Skeleton) -> list[str]:
    """Insert the quantizers, and return the layers that took another format from those they are fused with.

    Stacked experts share one quantizer until `give_each_expert_a_quantizer`, which `Skeleton.put` calls.
    """
    replace_falcon_linears(model)
    patterns = [rule["quantizer_name"] for rule in job.recipe.config["quant_cfg"]]
    try:
        with one_quantizer_a_stack(model, patterns), rules_only_where_they_can_match():
            mtq.quantize(model, {**job.recipe.config, "algorithm": None})
        widened = share_formats(model, _skipped_layers(job, skeleton) | _tied_head(model))
        if job.options.export_format == COMPRESSED_TENSORS:
            scale_rows_of_stacks(model)
        take_inputs_of_any_shape(model)
        return widened
    except (ValueError, RuntimeError, NotImplementedError) as error:
        if is_machine_fault(error):
            raise
        if named_quantizers(model):
            _check_something_is_left(job, model)
        raise JobRefused(
            f"The recipe {job.recipe.name} does not fit this model: {one_line(error)}. Choose another recipe."
        ) from error


def quantize_skeleton(
    job: QuantizationJob, skeleton: Skeleton, check_exportable: Callable[[nn.Module], None]
) -> None:
    """Insert the quantizers before any weight is loaded, and check the recipe and the patterns against them."""
    model = skeleton.model
    widened = insert_quantizers(job, model, skeleton)
    quantizers = named_quantizers(model)
    for pattern in job.options.skip_layers:
        if not matching_names(pattern, [*quantizers, *skeleton.source.entries]):
            raise unmatched_pattern(pattern, skeleton.source.entries)
    _check_something_is_left(job, model)
    if job.recipe.name != "none" and not quantizes_anything(model):
        raise JobRefused(
            f"The recipe {job.recipe.name} quantizes nothing in this model. Choose another recipe."
        )
    check_exportable(model)
    if widened:
        job.events.say(
            f"layers that take the wider format of one that engines fuse with them: {len(widened)}, "
            f"such as {widened[0]}"
        )

    for name, module in model.named_modules():
        if isinstance(module, QuantModule):
            # The algorithm combines the ranks' statistics once a layer. ModelOpt would, once a quantizer.
            module.parallel_state = ParallelState(data_parallel_group=-1)
            _check_block_sizes(name, module)


def named_quantizers(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_modules() if isinstance(child, TensorQuantizer)}


def cache_quantizers(part: nn.Module) -> dict[str, Any]:
    """Return the quantizers of keys and values, switched on or not."""
    suffixes = ("k_bmm_quantizer", "v_bmm_quantizer")
    return {name: module for name, module in part.named_modules() if name.endswith(suffixes)}


def quantizes_anything(module: nn.Module) -> bool:
    return any(quantizer.is_enabled for quantizer in named_quantizers(module).values())


def _skipped_layers(job: QuantizationJob, skeleton: Skeleton) -> set[str]:
    """Return the layers that `--skip-layers` names as the checkpoint does, such as one expert of a stack."""
    targets = skeleton.names.targets
    layers: set[str] = set()
    for pattern in job.options.skip_layers:
        layers.update(targets[key].removesuffix(".weight") for key in matching_names(pattern, targets))
    return layers


def _tied_head(model: Any) -> set[str]:
    """Return the head and the embedding if they are one tensor, which an engine needs unquantized to look up."""
    for alias, original in tied_weights(model).items():
        names = {alias.removesuffix(".weight"), original.removesuffix(".weight")}
        if isinstance(model.get_submodule(original.rpartition(".")[0]), nn.Embedding):
            return names
    return set()


def _check_something_is_left(job: QuantizationJob, model: nn.Module) -> None:
    wants_weights = any("weight_q" in pattern for pattern, _ in job.recipe.quantizers())
    weights = [quantizer for name, quantizer in named_quantizers(model).items() if "weight_q" in name]
    if job.options.skip_layers and wants_weights and not any(quantizer.is_enabled for quantizer in weights):
        raise nothing_left(job.recipe.name)


def _check_block_sizes(name: str, module: Any) -> None:
    for weight, quantizer in module.iter_weights_for_calibration():
        first = first_stage(quantizer)
        if not first.is_enabled or not first.block_sizes:
            continue
        block = first.block_sizes.get(-1)
        if block and weight.dim() == 2 and weight.shape[-1] % block:
            raise JobRefused(
                f"{name} is {weight.shape[-1]} wide, which the recipe's block size of {block} does not divide. "
                "Use a YAML recipe with a smaller block, another format, or --skip-layers."
            )
