"""Checks of `--recipe auto` and of `--max-size` against the model, by the code that the job runs."""

from collections.abc import Iterator, Mapping

from clusterq.base.findings import Finding
from clusterq.plan.model import Quantize
from clusterq.workloads.quantize.model_facts import ModelFacts, Tensor
from clusterq_ptq.spec.engines import architecture_of
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_formats import layout_of
from clusterq_ptq.spec.search_space import check_is_smaller, check_space, search_space
from clusterq_ptq.spec.sizes import format_size, parse_size
from clusterq_ptq.spec.target import target_of
from clusterq_ptq.spec.widths import Shapes

_RULE = "budget"
# With tied embeddings, a checkpoint may hold the head too, and an export does not.
_HEADS = ("lm_head.weight", "embed_out.weight")


def check_search(job: Quantize, facts: ModelFacts, weights: Mapping[str, Tensor]) -> Iterator[Finding]:
    """Refuse a size that no choice of formats meets. `weights` are those to quantize, as [out, in] or stacks."""
    if not weights:
        return  # The model's names are unusual, and only the job can find its layers.
    tensors = dict(facts.tensors)
    if facts.config.get("tie_word_embeddings"):
        for name in _HEADS:
            tensors.pop(name, None)
    target = target_of(job)
    layout = layout_of(job.export_format, job.recipe, job.engine)
    space = search_space(tensors, _shapes(weights, facts), architecture_of(facts.config), target, layout)
    try:
        check_space(space, job, target)
        check_is_smaller(space, job, facts.stored_bytes or facts.size)
    except JobRefused as error:
        # Without --serve-on the job goes by its own GPU, which may run formats that not all others do.
        is_certain = target.gpu is not None or job.device == "cpu" or bool(space.groups)
        yield Finding(_RULE, "error" if is_certain else "warning", error.cause, error.fix)
        return
    if space.warning:
        message = f"{space.warning} It will take at least {format_size(space.smallest_size)}."
        yield Finding(_RULE, "warning", message, "Another --engine may load them quantized.")


def check_size(job: Quantize, estimate: int) -> Iterator[Finding]:
    """Warn of a named recipe whose export seems to be above --max-size. Only its files will tell."""
    if job.max_size and estimate > parse_size(job.max_size):
        message = (
            f"The recipe {job.recipe} gives about {format_size(estimate)}, "
            f"and an export above --max-size {job.max_size} is not published."
        )
        yield Finding(_RULE, "warning", message, "Raise --max-size, or let --recipe auto choose.")


def _shapes(weights: Mapping[str, Tensor], facts: ModelFacts) -> Shapes:
    hidden = facts.setting("hidden_size")
    shapes = {}
    for name, tensor in weights.items():
        rows, columns = tensor.shape[-2:]
        # Some models stack their experts as [in, out]. The first takes the hidden size, and the second gives it.
        is_second = "down_proj" in name or "output_linear" in name
        if len(tensor.shape) == 3 and (rows if is_second else columns) != hidden:
            rows, columns = columns, rows
        shapes[name.removesuffix(".weight")] = rows, columns
    return shapes
