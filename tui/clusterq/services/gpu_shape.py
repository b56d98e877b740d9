"""Choosing the shape of a job that asks only for a number of GPUs.

A draft has the fewest nodes that could hold them. Here, Slurm is asked whether another shape starts sooner.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding, errors_in
from clusterq.base.units import counted
from clusterq.plan.gpu_total import fewest_nodes, shows_gpus
from clusterq.plan.merge import nest, stack
from clusterq.plan.model import Resources
from clusterq.plan.placement import suitable_nodes
from clusterq.plan.storage import Values
from clusterq.preflight.shapes import Shape
from clusterq.services.checked import Checked
from clusterq.slurm.cluster import Cluster, gpu_types_of

# Lists the shapes for a plan's values, a number of GPUs, the partitions to try and a GPU type.
FindShapes = Callable[[Values, int | None, str | None, str | None], list[Shape]]

RULE = "gpu-shape"
_ABOUT_COUNTS = ("node-count", "gpu-count")
_MOST_COUNTS_TRIED = 64


def in_best_shape(
    values: Values,
    checked: Checked,
    cluster: Cluster | None,
    find_shapes: FindShapes,
    check: Callable[[Values], Checked],
) -> Checked:
    """Return the job checked in the shape that starts soonest, with a note that names the shape."""
    draft, resources = checked.draft, checked.draft.plan.resources
    if not draft.gpus_to_place or (errors_in(checked.findings) and not cluster):
        return checked
    if not cluster or not shows_gpus(resources, cluster):
        message = f"The size of the nodes is not known, so it takes {resources.shape_in_words}."
        return _with(checked, Finding(RULE, "warning", message, "Give --gpus-per-node if that is wrong."))

    best = _best_shape(values, checked, cluster, find_shapes)
    if best is None:
        checked = _with_counts_that_fit(checked, cluster)
        return checked if errors_in(checked.findings) else _with(checked, _as_drafted(resources, cluster))
    chosen: Values = {"resources.gpu_type": best.gpu_type} if best.gpu_type != resources.gpu_type else {}
    if best.partition not in [partition.name for partition in cluster.partitions_named(resources.partition)]:
        chosen["resources.partition"] = best.partition
    elif "resources.partition" in draft.defaulted:
        chosen["resources.partition"] = resources.partition
    layout = {"resources.nodes": best.nodes, "resources.gpus_per_node": best.gpus_per_node}
    checked = check(stack(values, nest(chosen | layout)))
    # What the user did not name is chosen anew by a resubmit with another number.
    checked = replace(checked, draft=replace(checked.draft, defaulted=[*checked.draft.defaulted, *chosen]))

    message = f"It takes {checked.draft.plan.resources.shape_in_words} in partition {best.partition}"
    message += ", which starts sooner than fewer nodes." if best.nodes > resources.nodes else "."
    fix = "" if best.free_now else "`clusterq fit` lists the shapes of every partition."
    if best.nodes > resources.nodes:
        fix = f"To wait for {counted(resources.nodes, 'node')} instead, use -N {resources.nodes}."
    return _with(checked, Finding(RULE, "note", message, fix))


def _best_shape(values: Values, checked: Checked, cluster: Cluster, find_shapes: FindShapes) -> Shape | None:
    """Keep to the draft's partition if it will do. Another may be free only because it is short or preemptible."""
    draft, plan = checked.draft, checked.draft.plan
    own = [partition.name for partition in cluster.partitions_named(plan.resources.partition)]
    is_named = plan.resources.partition and "resources.partition" not in draft.defaulted
    if is_named and not own:
        return None
    # Whoever counts the ranks of a node, or starts them from a shell, does not expect more nodes.
    counts_ranks = plan.launch.nproc_per_node or plan.resources.ntasks_per_node
    may_spread = not (plan.body or plan.shell or counts_ranks)
    for partitions in [",".join(own)] if is_named else [",".join(own), None]:
        # The checks have already reported inputs that cannot be read.
        with suppress(BadInput):
            shapes = find_shapes(values, draft.gpus_to_place, partitions, plan.resources.gpu_type)
            if shapes:
                return shapes[0] if may_spread else min(shapes, key=lambda shape: shape.nodes)
    return None


def _with_counts_that_fit(checked: Checked, cluster: Cluster) -> Checked:
    """Put one error about the number that the user gave in place of those about a shape that they did not."""
    draft = checked.draft
    total, resources = draft.gpus_to_place or 0, draft.plan.resources
    others = [finding for finding in checked.findings if finding.rule not in _ABOUT_COUNTS]
    if "resources.partition" in draft.defaulted:
        resources = resources.model_copy(update={"partition": None})

    def fits(count: int) -> bool:
        request = resources.model_copy(update={"gpus": count})
        return bool(fewest_nodes(request, cluster, on_one_node=draft.program.is_single_process))

    if others == checked.findings or fits(total) or not fits(1):
        return checked
    most = sum(node.total_gpus(resources.gpu_type) for node in cluster.nodes)
    fewer = range(min(total - 1, most), 0, -1)
    more = range(total + 1, most + 1)[:_MOST_COUNTS_TRIED]
    nearest = [next(filter(fits, counts), None) for counts in (fewer, more)]
    kind = f"{resources.gpu_type} GPU" if resources.gpu_type else "GPU"
    where = f"Partition {resources.partition} cannot" if resources.partition else "No partition can"
    how = "on one node, as this job needs" if draft.program.is_single_process else "with as many on each node"
    finding = Finding(
        "gpu-count",
        "error",
        f"{where} give exactly {counted(total, kind)} {how}.",
        f"Use --gpus {' or '.join(str(count) for count in nearest if count)}.",
    )
    return replace(checked, findings=[finding, *others])


def _as_drafted(resources: Resources, cluster: Cluster) -> Finding:
    """Name a shape that the search did not offer. It offers none that needs nodes of several kinds."""
    message = f"It takes {resources.shape_in_words}"
    types = sorted(gpu_types_of(suitable_nodes(cluster, resources)))
    if resources.gpu_type or resources.nodes == 1 or len(types) < 2:
        return Finding(RULE, "note", f"{message}.")
    message += f", which may be of different types: {', '.join(types)}."
    return Finding(RULE, "warning", message, "For one type, give --gpu-type.")


def _with(checked: Checked, finding: Finding) -> Checked:
    return replace(checked, findings=[*checked.findings, finding])
