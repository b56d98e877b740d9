"""What a quantization needs of GPUs, the host and time. docs/figures.md gives the memory estimate's error."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from clusterq.base.findings import Finding
from clusterq.base.units import MIB, counted, format_bytes, format_duration, parse_duration
from clusterq.plan.defaults import Defaults, memory_caps
from clusterq.plan.model import Plan, Quantize
from clusterq.plan.placement import gpus_for, suitable_nodes
from clusterq.plan.recipes import find_recipe
from clusterq.preflight.memory import MemoryEstimate, gpu_memory_of
from clusterq.slurm.cluster import Cluster, Node
from clusterq.workloads.quantize.defaults import runs_in_one_process
from clusterq.workloads.quantize.duration import calibration_seconds, job_seconds
from clusterq.workloads.quantize.model_facts import ModelFacts
from clusterq_ptq.spec.memory import (
    IMPORTS_BYTES,
    USABLE_SHARE,
    MemoryPlan,
    plan_memory,
    plan_whole_model,
    usable_host_bytes,
)
from clusterq_ptq.spec.methods import METHOD_FLAGS, streams_shared_state
from clusterq_ptq.spec.model_sizes import ModelSizes, measure_model
from clusterq_ptq.spec.work import Work

LAYER = re.compile(r".*?\b(?:layers|h|blocks)\.\d+\.")

_MOST_GPUS = 256
_HOUR = 3600
# A job that resumes gains little from a longer limit, and waits longer for it.
_LONGEST_DEFAULT_SECONDS = 48 * _HOUR


@dataclass(frozen=True)
class ModelNeeds:
    """The `MemoryNeeds` of a quantization, from its model's headers."""

    model: str
    facts: ModelFacts
    cluster: Cluster = field(default_factory=lambda: Cluster((), ()))
    site_gib: Mapping[str, float] = field(default_factory=dict)
    # The facts are another model's, which stands in for one that is not made yet.
    is_guess: bool = False

    def at_site(self, cluster: Cluster, site_gib: Mapping[str, float]) -> "ModelNeeds":
        return replace(self, cluster=cluster, site_gib=site_gib)

    def applies_to(self, plan: Plan) -> bool:
        return plan.quantize is not None and plan.quantize.model == self.model

    def estimate(self, plan: Plan) -> MemoryEstimate:
        job, held = _job_of(plan), self._plan_for_largest_gpu(plan)
        total = held.peak
        if job.device == "cpu":
            total += IMPORTS_BYTES["cpu"] + held.beside_on_cpu
        return MemoryEstimate(total, held.shard, held.activations_on_device)

    def gpu_counts(self, plan: Plan, gpu_bytes: int) -> list[int]:
        job, usable = _job_of(plan), USABLE_SHARE * gpu_bytes

        def holds_model(gpus: int) -> bool:
            held = self._plan(job, gpus, usable)
            return bool(held.shard) and held.least <= usable

        for_weights_alone = math.ceil(self._sizes.layers_bytes / usable) or 1
        holding = next(filter(holds_model, range(for_weights_alone, _MOST_GPUS + 1)), None)
        if self._needs_whole_model(job):
            return [holding] if holding else []
        alone = self._plan(job, 1, usable)
        if alone.least > usable:
            return []
        # One GPU streams any model. More are offered for one that it could not also hold.
        is_small = self._sizes.layers_bytes + alone.peak <= usable
        return [1] if is_small else sorted({1, holding or for_weights_alone})

    def wanted_resources(self, plan: Plan) -> Defaults:
        if _job_of(plan).device == "cpu":
            return {}
        return self._wanted_time(plan) | self._wanted_host_memory(plan)

    def check_fit(self, plan: Plan) -> Iterator[Finding]:
        nodes = suitable_nodes(self.cluster, plan.resources)
        if _job_of(plan).device == "cuda" and nodes:
            yield from self._check_gpus(plan, nodes)
            yield from self._check_host(plan)

    @cached_property
    def _sizes(self) -> ModelSizes:
        shapes = {name: tensor.shape for name, tensor in self.facts.tensors.items()}
        return measure_model(self.facts.config, shapes)

    def _needs_whole_model(self, job: Quantize) -> bool:
        if runs_in_one_process(job) or not self._sizes.layers:
            return True
        name = find_recipe(job.recipe, job.method).method
        method = METHOD_FLAGS.get(name, name)
        return bool(self._sizes.setting("num_kv_shared_layers")) and not streams_shared_state(method)

    def _plan(self, job: Quantize, gpus: int, usable: float) -> MemoryPlan:
        if self._needs_whole_model(job):
            return plan_whole_model(self._sizes, _work_of(job, gpus))
        return plan_memory(self._sizes, _work_of(job, gpus), usable)

    def _plan_for_largest_gpu(self, plan: Plan) -> MemoryPlan:
        """A job keeps more on a larger GPU, and most on one whose size is not known."""
        job = _job_of(plan)
        if job.device == "cpu":
            host = usable_host_bytes(_host_bytes(plan) or math.inf, _ranks_per_node(plan), "cpu")
            usable = host - self._plan(job, plan.world_size, 0).beside_on_cpu
            return self._plan(job, plan.world_size, usable)
        return self._plan(job, _gpus_of(plan), USABLE_SHARE * max(self._gpu_sizes(plan), default=math.inf))

    def _gpu_sizes(self, plan: Plan) -> list[int]:
        sizes = []
        for node in suitable_nodes(self.cluster, plan.resources):
            if size := gpu_memory_of(node, plan.resources.gpu_type, self.site_gib):
                sizes.append(size)
        return sizes

    def _check_gpus(self, plan: Plan, nodes: list[Node]) -> Iterator[Finding]:
        held, sizes = self._plan_for_largest_gpu(plan), self._gpu_sizes(plan)
        needed = held.least / USABLE_SHARE
        needs = f"Each GPU needs at least {format_bytes(needed)}"
        if not sizes:
            fix = "Add it to [gpu_memory] in the profile."
            yield Finding("gpu-memory", "note", f"{needs}; their size is not known.", fix)
        elif needed > max(sizes):
            # The weights are certain. The rest is an estimate, and no ground to refuse a job.
            is_certain = held.least_weights > max(sizes) and not self.is_guess
            message = f"{needs}, and has {format_bytes(max(sizes))}."
            fix = self._how_to_fit(plan, nodes, max(sizes))
            yield Finding("gpu-memory", "error" if is_certain else "warning", message, fix)
        elif needed > min(sizes):
            message = f"{needs}, and some of this partition's have {format_bytes(min(sizes))}."
            yield Finding("gpu-memory", "warning", message, "Choose the larger ones with --gpu-type.")

    def _how_to_fit(self, plan: Plan, nodes: list[Node], gpu_bytes: int) -> str:
        job = _job_of(plan)
        if not self._needs_whole_model(job):
            return "More GPUs would not help. Choose larger ones, a smaller --batch-size, or --method max."
        counts = self.gpu_counts(plan, gpu_bytes)
        per_node = max(gpus_for(node, plan.resources) for node in nodes) or 1
        if not counts or (runs_in_one_process(job) and counts[0] > per_node):
            return "Choose larger GPUs, a recipe that shards, or a smaller --batch-size."
        count = math.ceil(counts[0] / per_node)
        return (
            f"It fits on {counted(count, 'node')}: -N {count} --gpus-per-node {math.ceil(counts[0] / count)}."
        )

    def _host_mib(self, plan: Plan, *, with_activations: bool) -> int:
        held = self._plan_for_largest_gpu(plan)
        for_one_rank = IMPORTS_BYTES["cuda"] + held.on_host
        if with_activations:
            for_one_rank += held.activations - held.activations_on_device
        return math.ceil(for_one_rank * _ranks_per_node(plan) / USABLE_SHARE / MIB)

    def _check_host(self, plan: Plan) -> Iterator[Finding]:
        # Activations that do not fit go to disk, so they are not needed.
        needed, asked = self._host_mib(plan, with_activations=False) * MIB, _host_bytes(plan)
        if asked and asked < needed:
            message = (
                f"Each node needs about {format_bytes(needed)} of memory, and gets {format_bytes(asked)}."
            )
            yield Finding("host-memory", "warning", message, "Raise --mem, or use fewer GPUs on each node.")

    def _wanted_host_memory(self, plan: Plan) -> Defaults:
        nodes, asked = suitable_nodes(self.cluster, plan.resources), _host_bytes(plan)
        if not (nodes and asked):
            return {}
        caps = memory_caps(self.cluster.partitions_named(plan.resources.partition), plan.cpus_per_node)
        largest_node = max(node.memory_mib for node in nodes)
        wanted = min(self._host_mib(plan, with_activations=True), largest_node, *caps)
        return {"resources.mem": f"{wanted}M"} if wanted * MIB > asked else {}

    def _wanted_time(self, plan: Plan) -> Defaults:
        sizes, work = self._sizes, _work_of(_job_of(plan), plan.world_size)
        limit = parse_duration(plan.resources.time or "")
        if not limit:
            return {}
        caps = [
            partition.max_seconds for partition in self.cluster.partitions_named(plan.resources.partition)
        ]
        whole_hours = _HOUR * math.ceil(job_seconds(sizes, work) / _HOUR)
        seconds = min(whole_hours, _LONGEST_DEFAULT_SECONDS, *filter(None, caps))
        wanted: Defaults = {"resources.time": format_duration(seconds)} if seconds > limit else {}
        # A warned job saves at the end of its layer, so the warning must come that much earlier.
        two_layers = 2 * calibration_seconds(sizes, work) / (len(sizes.layers) or 1)
        warning = int(min(two_layers, limit / 4))
        if warning > (plan.requeue.warn_seconds or 0):
            wanted["requeue.warn_seconds"] = warning
        return wanted


def _job_of(plan: Plan) -> Quantize:
    assert plan.quantize
    return plan.quantize


def _work_of(job: Quantize, world_size: int) -> Work:
    recipe = find_recipe(job.recipe, job.method)
    return Work.of(job, recipe.method, recipe.weight_formats, world_size)


def _gpus_of(plan: Plan) -> int:
    """A lone process that holds the whole model spreads it over its node's GPUs."""
    if runs_in_one_process(_job_of(plan)):
        return plan.resources.gpus_per_node or 1
    return plan.world_size


def _ranks_per_node(plan: Plan) -> int:
    return max(plan.world_size // plan.resources.nodes, 1)


def _host_bytes(plan: Plan) -> int:
    """Return the memory that the plan asks for on each node. Zero is all of it, or the site's default."""
    return plan.resources.mem_mib * MIB
