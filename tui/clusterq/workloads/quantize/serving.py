"""Says before the queue whether the engine will load the export on the serving GPU, and which GPU that is."""

from collections.abc import Iterator
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.plan.defaults import Defaults
from clusterq.plan.model import Plan, Quantize
from clusterq.plan.placement import suitable_nodes
from clusterq.plan.recipes import find_recipe
from clusterq.slurm.cluster import Cluster
from clusterq.workloads.quantize.model_facts import ModelFacts
from clusterq_ptq.spec import compressed, engines, layers, loading
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_formats import find_export_format, layout_of
from clusterq_ptq.spec.gpus import find_gpu
from clusterq_ptq.spec.recipes import AUTO
from clusterq_ptq.spec.schemes import COMPRESSED_RECIPES, COMPRESSED_TENSORS, SCHEMES, family_of
from clusterq_ptq.spec.target import format_in, target_of

_RULE = "serving"
_SEVERITIES = ("note", "warning", "error")


def serving_gpu(plan: Plan, cluster: Cluster) -> Defaults:
    """Return the job's own type of GPU as the default of --serve-on, if every node that it may get has that kind."""
    job, resources = plan.quantize, plan.resources
    if not job or not loading.is_meant_for_serving(job):
        return {}
    if resources.gpu_type and find_gpu(resources.gpu_type):
        return {"quantize.serve_on": resources.gpu_type}
    if not resources.gpus_per_node:
        return {}
    found = []
    for node in suitable_nodes(cluster, resources):
        for gpus in node.gpus_of(resources.gpu_type):
            # Some sites name the type only among a node's features.
            known = filter(None, map(find_gpu, [gpus.type or "", *node.features]))
            found.append(next(known, None))
    capabilities = {gpu and gpu.capability for gpu in found}
    return {"quantize.serve_on": found[0].name} if len(capabilities) == 1 and found[0] else {}


def check_formats(job: Quantize) -> Iterator[Finding]:
    """Report what the recipe decides."""
    if finding := _judge(job, None):
        yield finding


def check_architecture(job: Quantize, facts: ModelFacts) -> Iterator[Finding]:
    """Report what the model decides, unless `check_formats` has already said as much."""
    finding, of_recipe = _judge(job, facts), _judge(job, None)
    said = _SEVERITIES.index(of_recipe.severity) if of_recipe else -1
    if finding and _SEVERITIES.index(finding.severity) > said:
        yield finding


def _judge(job: Quantize, facts: ModelFacts | None) -> Finding | None:
    is_valid = not job.serve_on or find_gpu(job.serve_on)  # `check_options` reports an unknown one.
    if not is_valid or not find_export_format(job.export_format).is_for_engines:
        return None
    target = target_of(job)
    try:
        contents = _contents(job, facts)
        loading.check_loading(job, contents, target)
    except JobRefused as error:
        return Finding(_RULE, "error", error.cause, error.fix)
    obstacle = loading.find_obstacle(contents, target)
    if obstacle is None:
        return None
    if obstacle.outlook == loading.Outlook.LIKELY and (not facts or facts.config.get("architectures")):
        return Finding(_RULE, "note", obstacle.reason)
    if facts and obstacle.outlook != loading.Outlook.FAILS:
        advice = "The report will give no command to serve it."
        return Finding(_RULE, "note", obstacle.reason, advice) if facts.config.get("architectures") else None
    return Finding(_RULE, "warning", obstacle.reason, loading.nearest(contents, target))


def _contents(job: Quantize, facts: ModelFacts | None) -> loading.Contents:
    """Return what the export will hold, as far as the recipe tells."""
    layout = layout_of(job.export_format, job.recipe, job.engine)
    recipe = find_recipe(job.recipe, job.method)
    features = set(recipe.features)
    if job.kv_cache:
        features.discard(engines.CACHE_SCALES)
    if job.kv_cache in ("fp8", "nvfp4"):
        features.add(engines.CACHE_SCALES)

    if job.recipe == AUTO:
        formats = set()  # The search keeps to those that load.
    elif job.recipe in COMPRESSED_RECIPES:
        formats = set(filter(None, [format_in(layout, SCHEMES[job.recipe])]))
    elif layout == COMPRESSED_TENSORS:
        # Only the job can follow all of a file's imports.
        if not Path(job.recipe).is_file():
            compressed.check_formats(recipe.layer_formats, job.kv_cache or recipe.kv_cache)
            compressed.check_method(recipe.method)
        formats = set(filter(None, map(family_of, recipe.layer_formats)))
    else:
        formats = set(recipe.layer_formats)

    in_experts = formats if facts and recipe.all_layers and _quantizes_experts(job, facts) else ()
    architecture = engines.architecture_of(facts.config) if facts else None
    return loading.Contents(
        layout, frozenset(formats), frozenset(in_experts), architecture, frozenset(features)
    )


def _quantizes_experts(job: Quantize, facts: ModelFacts) -> bool:
    skipped: set[str] = set()
    for pattern in job.skip_layers:
        skipped.update(map(layers.fused_group, layers.matching_names(pattern, facts.tensors)))
    for name in facts.tensors:
        is_expert = ".experts." in name or ".block_sparse_moe.input_linear." in name
        if is_expert and not layers.stays_plain_in_engines(name) and layers.fused_group(name) not in skipped:
            return True
    return False
