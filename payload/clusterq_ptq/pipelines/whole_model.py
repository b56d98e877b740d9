"""Hands the whole model to ModelOpt, which runs batch after batch through it.

This suits any model, and any method that ModelOpt has, but it cannot resume. Users know it as the ordinary loop.
"""

from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.utils.distributed import DistributionPlan, set_distribution_plan
from modelopt.torch.utils.plugins.model_load_utils import parallel_load_and_prepare_fsdp2
from torch.distributed.device_mesh import init_device_mesh

from clusterq_ptq.exporters.base import Exporter
from clusterq_ptq.job import Calibration, QuantizationJob
from clusterq_ptq.linears import conv1d_weights
from clusterq_ptq.modelopt_private.calibrating import modelopt_has_method
from clusterq_ptq.modelopt_private.experts import give_each_expert_a_quantizer
from clusterq_ptq.modelopt_private.loading import decoder_layers, mended_sharded_loader
from clusterq_ptq.pipelines.idle_experts import IdleExperts, idle_on_all_ranks, watching_experts
from clusterq_ptq.quantizers.insertion import insert_quantizers
from clusterq_ptq.quantizers.zero_scales import replace_zero_maxima
from clusterq_ptq.sources.pretrained import load_pretrained
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.errors import ErrorCode, JobError, JobRefused
from clusterq_ptq.spec.methods import METHODS

_SHARE_FOR_WEIGHTS = 0.8  # The rest of a GPU's memory is for activations and the method's own statistics.


def run_whole_model(job: QuantizationJob, exporter: Exporter, reason: str) -> Calibration:
    """Load, calibrate and export the model. `reason` says why it is not taken a layer at a time."""
    events, ranks = job.events, job.ranks
    skeleton = job.new_skeleton()
    _check_modelopt_has_methods(job, reason)
    if ranks.world_size > 1:
        _check_modelopt_can_shard(job, skeleton, reason)
    events.say(f"using ModelOpt's ordinary loop, which cannot resume: {reason}")
    with events.phase("load"):
        model = _load_sharded(job, skeleton) if ranks.world_size > 1 else _load_whole(job, skeleton)

    # FSDP2 hangs unless all ranks run equally many batches, so a rank may repeat one.
    batches = ranks.equal_share(job.samples.batches)
    idle_by_pass: list[IdleExperts] = []

    def forward_loop(_: torch.nn.Module) -> None:
        with watching_experts(model) as idle_in_this_pass:
            for number, rows in enumerate(batches):
                model(input_ids=torch.tensor(rows, device=ranks.device), use_cache=False)
                if not idle_by_pass:
                    events.advance(number)
        idle_by_pass.append(idle_in_this_pass)

    with events.phase("calibrate", len(batches)):
        insert_quantizers(job, model, skeleton)
        give_each_expert_a_quantizer(model)
        mtq.calibrate(model, job.recipe.modelopt_algorithm, forward_loop)
        replace_zero_maxima(model)
    with events.phase("export"):
        exporter.write_whole_model(model, skeleton)
        ranks.barrier()

    # For each group of experts, the first pass that reached it counts.
    own_idle_experts: IdleExperts = {}
    for idle_in_pass in reversed(idle_by_pass):
        own_idle_experts |= idle_in_pass
    idle_experts = idle_on_all_ranks(ranks.gather(own_idle_experts))
    return Calibration(idle_experts if idle_by_pass else None, why_whole_model=reason)


def _check_modelopt_has_methods(job: QuantizationJob, reason: str) -> None:
    if job.recipe.modelopt_algorithm != job.recipe.config.get("algorithm"):
        job.events.say(f"ModelOpt's ordinary loop fits the weights with its {job.recipe.modelopt_algorithm}")
        return
    for settings in job.recipe.method_settings:
        method = settings.get("method")
        if not modelopt_has_method(method):
            raise JobRefused(
                f"ModelOpt has no method {method}, and this job needs its ordinary loop: {reason}.",
                "Choose a recipe with another method.",
            )


def _check_modelopt_can_shard(job: QuantizationJob, skeleton: Skeleton, reason: str) -> None:
    if not METHODS[job.recipe.method].modelopt_shards:
        raise JobRefused(
            f"ModelOpt's ordinary loop cannot shard the method {job.recipe.method}, "
            f"and this job needs that loop: {reason}.",
            "Use one process.",
        )
    if not decoder_layers(skeleton.model):
        raise JobRefused(
            "ModelOpt cannot shard this model, since it does not find its layers.", "Use one process."
        )
    if conv1d_weights(skeleton.model):
        raise JobRefused("ModelOpt's own loop cannot shard Conv1D layers.", "Use one process.")


def _load_sharded(job: QuantizationJob, skeleton: Skeleton) -> Any:
    ranks = job.ranks
    mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
    with mended_sharded_loader(skeleton.names.convert_all, mesh):
        model = parallel_load_and_prepare_fsdp2(
            str(job.source.folder),
            ranks.device,
            ranks.rank,
            ranks.world_size,
            job.options.trust_remote_code,
            broadcast_chunk_size=1,  # The default puts eight whole layers on every GPU.
        )
    set_distribution_plan(model, DistributionPlan(ranks.world_size, dense="fsdp"))
    return model


def _load_whole(job: QuantizationJob, skeleton: Skeleton) -> Any:
    """Load the model, spread over all the GPUs that this process sees."""
    gpus = job.ranks.gpus
    if gpus:
        torch.cuda.empty_cache()  # The driver counts as taken what torch has kept of earlier models.
    max_memory = {}
    for gpu in gpus:
        free_bytes, _ = torch.cuda.mem_get_info(gpu)
        max_memory[gpu] = int(free_bytes * _SHARE_FOR_WEIGHTS)
    model = load_pretrained(
        job.source,
        skeleton,
        device_map="auto" if gpus else None,
        max_memory=max_memory or None,
    )
    if gpus and not all(parameter.is_cuda for parameter in model.parameters()):
        raise JobError(
            "The model does not fit this node's GPUs.",
            "Use more GPUs, or a recipe that shards.",
            code=ErrorCode.GPU_OUT_OF_MEMORY,
        )
    return model.eval()
