"""The search space of the job's own model."""

from dataclasses import replace

from clusterq_ptq.exporters.base import new_exporter
from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.model_recipes import quantizable_layers
from clusterq_ptq.quantizers.fused_layers import quantized_layers
from clusterq_ptq.quantizers.insertion import quantize_skeleton
from clusterq_ptq.sources.side_files import unloaded_weights
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.engines import architecture_of
from clusterq_ptq.spec.layers import fused_group
from clusterq_ptq.spec.search_space import SearchSpace, check_is_smaller, search_space
from clusterq_ptq.spec.source.files import Tensor
from clusterq_ptq.spec.target import Target


def space_of(job: QuantizationJob, skeleton: Skeleton, target: Target) -> SearchSpace:
    """Return what can be chosen, and refuse what no choice would mend. The skeleton has no weights yet."""
    exporter = new_exporter(job)
    exporter.check_source()
    # Quantizers show what ModelOpt can reach, and what --skip-layers leaves once fused layers have followed.
    # Their format only stands in for those to be chosen, so it need not be one that the export can hold.
    with_quantizers = job.new_skeleton()
    quantize_skeleton(job, with_quantizers, check_exportable=lambda _: None)
    model = with_quantizers.model
    open_groups = set()
    for layer in quantized_layers(model):
        if model.get_submodule(layer.weights[0]).is_enabled:
            open_groups.add(fused_group(layer.name))
    shapes = {}
    for name, shape in quantizable_layers(skeleton).items():
        if fused_group(name) in open_groups:
            shapes[name] = shape

    architecture = architecture_of(exporter.source_config())
    space = search_space(_tensors(skeleton), shapes, architecture, target, job.options.export_format)
    folder = job.source.folder
    copied = sum((folder / name).stat().st_size for name in unloaded_weights(folder))
    check_is_smaller(space, job.options, job.source.contents.stored_bytes)
    return replace(space, other_bytes=space.other_bytes + copied)


def _tensors(skeleton: Skeleton) -> dict[str, Tensor]:
    """Return what an export without any quantization would hold."""
    tensors = {}
    for part in range(skeleton.outside + 1):
        for name, template in skeleton.templates(part).items():
            tensors[name] = Tensor(tuple(template.shape), template.nbytes)
    for alias, original in getattr(skeleton.model, "all_tied_weights_keys", {}).items():
        if original in tensors:
            tensors.pop(alias, None)
    # These are passed on as they are. Reading only maps them.
    for key, unplaced in skeleton.source.read(skeleton.names.unplaced).items():
        tensors[key] = Tensor(tuple(unplaced.shape), unplaced.nbytes)
    return tensors
