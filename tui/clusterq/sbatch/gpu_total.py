"""`--gpus` for a script that is submitted unchanged: the options that give it so many GPUs in all."""

from collections.abc import Callable

from clusterq.base.errors import BadInput
from clusterq.plan.gpu_total import Layout, given_layout, layout_for
from clusterq.plan.merge import merge, without
from clusterq.plan.model import Plan
from clusterq.plan.storage import Values, validate
from clusterq.sbatch.request import Request
from clusterq.slurm.cluster import Cluster


def with_shape(flags: Values, request: Request, read_cluster: Callable[[], Cluster]) -> Values:
    """Return the flags with nodes and GPUs on each in place of the total. `request` is the script's own."""
    if "gpus-per-task" in request or "gpus-per-socket" in request or "ntasks-per-gpu" in request:
        raise BadInput(
            "The script counts its GPUs by tasks or sockets, so --gpus cannot set them.",
            "Change its nodes with -N, or edit the script.",
        )
    asked = validate(Plan, merge({"body": "true", "resources": flags["resources"]}), "The plan").resources
    total = asked.gpus or 0
    as_written = request.value("gpus-per-node") or request.gres_gpus or request.value("gpus") or ""
    gpu_type = asked.gpu_type or as_written.rpartition(":")[0] or None

    layout = given_layout(asked)
    per_node = request.gpus_per_node
    if not layout and per_node and total % per_node == 0:
        # Its body may count on the GPUs of a node, so only the nodes change where that is enough.
        layout = Layout(total // per_node, per_node)
    if not layout:
        cluster = read_cluster()
        default = next((partition.name for partition in cluster.partitions_named(None)), None)
        partition = asked.partition or request.value("partition") or default
        place = {"gpu_type": gpu_type, "partition": partition}
        place["constraint"] = asked.constraint or request.value("constraint")
        layout = layout_for(asked.model_copy(update=place), cluster, per_node, on_one_node=False)

    shape: Values = {"nodes": layout.nodes, "gpus_per_node": layout.gpus_per_node, "gpu_type": gpu_type or ""}
    return merge(without(flags, ["resources.gpus"]), {"resources": shape})
