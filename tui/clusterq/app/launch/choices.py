"""What a form offers for a field: recipes, and what the cluster has."""

from collections.abc import Iterator

from clusterq.app.launch.fields import WORKLOAD, Field
from clusterq.app.widgets.choice import Choice
from clusterq.plan.merge import nest
from clusterq.plan.recipes import catalogue
from clusterq.plan.storage import Values
from clusterq.services.gpus import GpuSummary, PartitionGpus
from clusterq.slurm.accounting import AccountLimits
from clusterq.slurm.gres import UNTYPED
from clusterq.views.gpus import limits_in_words, time_limit_in_words
from clusterq_ptq.spec.gpus import find_gpu
from clusterq_ptq.spec.options import KV_CACHE_FORMATS

WORKLOAD_NAMES = {
    "quantize": ("Quantize a model", "With ModelOpt, sharded over the job's GPUs"),
    "command": ("Run a command", "Any program, started once for each rank"),
    "serve": ("Serve an export", "With vLLM on one node, behind a key"),
    "evaluate": ("Evaluate an export", "With lm-eval, beside its source"),
    "jupyter": ("Run Jupyter", "JupyterLab on one node, behind a key"),
    "tensorboard": ("Run TensorBoard", "Without a GPU, behind a key"),
    "comm_test": ("Test communication", "Checks that every rank meets and all-reduces"),
    "body": ("Run my own shell", "A script's body that does its own launching"),
    "shell": ("Hold a shell's nodes", "Only `clusterq shell` starts this"),
}
_KL_BUDGETS = {
    "0.01": "Hardly any: most layers keep 8 bits",
    "0.02": "Very little",
    "0.05": "A little: the default",
    "0.1": "Noticeable, for the smallest export",
}
_ABOUT_KL = "The most KL divergence from the source, in nats a token. 0.05 is about 5% more perplexity."
_COMMON_GPUS = ("a100", "l40s", "h100", "b200")


def choices_for(
    field: Field, partition: str, summary: GpuSummary | None, account_limits: AccountLimits | None
) -> list[Choice]:
    """Return what to offer: nothing, for a field that is only typed. `partition` is the plan's, if it names any."""
    if field.key == WORKLOAD:
        return [Choice(name, *words) for name, words in WORKLOAD_NAMES.items() if name != "shell"]
    rows = summary.partitions if summary else []
    associations = account_limits.associations if account_limits else ()
    names: list[str] = list(field.options)
    match field.key:
        case "quantize.recipe":
            return list(_recipes())
        case "quantize.serve_on":
            return list(_serving_gpus(rows))
        case "quantize.max_kl":
            return [Choice(kl, kl, words, _ABOUT_KL) for kl, words in _KL_BUDGETS.items()]
        case "resources.partition":
            return list(_partitions(rows))
        case "resources.gpu_type":
            return list(_gpu_types(rows, partition))
        case "quantize.kv_cache":
            names = list(KV_CACHE_FORMATS)
        case "resources.account":
            names = sorted({item.account for item in associations})
        case "resources.qos":
            names = sorted({name for item in associations for name in item.qos})
        case "resources.constraint" if summary:
            names = sorted({name for node in summary.cluster.nodes for name in node.features})
    return [Choice(name, name) for name in names]


def room_for(key: str, partition: str, gpu_type: str, summary: GpuSummary | None) -> str:
    """Say what the cluster has of a resource that is typed as a number."""
    if summary is None:
        return ""
    rows = [
        row for row in summary.partitions if _is_chosen(row, partition) and gpu_type in ("", row.gpu_type)
    ]
    nodes = {node.name: node for row in rows for node in row.counts.nodes}.values()
    if not nodes:
        return ""
    match key:
        case "resources.nodes":
            return f"There are {len(nodes)} here, {sum(node.is_wholly_free for node in nodes)} wholly free."
        case "resources.gpus_per_node":
            most = max(node.total_gpus(gpu_type or None) for node in nodes)
            free = max(node.free_gpus(gpu_type or None) for node in nodes)
            return f"A node here has up to {most}, and up to {free} free."
        case "resources.cpus_per_task":
            return f"A node here has up to {max(node.cpus for node in nodes)}."
        case "resources.mem":
            return f"A node here has up to {max(node.memory_mib for node in nodes)}M."
        case "resources.time":
            return f"The limit here: {time_limit_in_words(rows[0].partition)}."
    return ""


def values_for(row: PartitionGpus) -> Values:
    gpu_type = "" if row.gpu_type in (None, UNTYPED) else row.gpu_type
    return nest({"resources.partition": row.partition.name, "resources.gpu_type": gpu_type})


def _is_chosen(row: PartitionGpus, partition: str) -> bool:
    return row.partition.name in partition.split(",") if partition else row.partition.is_default


def _recipes() -> Iterator[Choice]:
    for recipe in catalogue():
        runs = "Shards over nodes, and resumes." if recipe.shards else "Runs in one process on one node."
        about = f"{recipe.description}. Calibration: {recipe.method}. {runs} Served by {recipe.served_by}."
        yield Choice(recipe.name, recipe.name.removeprefix("general/ptq/"), recipe.description, about)


def _serving_gpus(rows: list[PartitionGpus]) -> Iterator[Choice]:
    here = dict.fromkeys(row.gpu_type for row in rows if row.gpu_type and find_gpu(row.gpu_type))
    for name in here | dict.fromkeys(_COMMON_GPUS):
        yield Choice(name, name, "on this cluster" if name in here else "")


def _partitions(rows: list[PartitionGpus]) -> Iterator[Choice]:
    for partition in dict.fromkeys(row.partition for row in rows):
        own = [row for row in rows if row.partition == partition and row.gpu_type]
        free = ", ".join(f"{row.counts.free_of_total} {row.gpu_type}" for row in own)
        limits = f"Time limit: {time_limit_in_words(partition)}"
        if other_limits := limits_in_words(partition):
            limits += f"; {other_limits}"
        yield Choice(partition.name, partition.name, f"{free} free" if free else "no GPUs", limits)


def _gpu_types(rows: list[PartitionGpus], partition: str) -> Iterator[Choice]:
    typed = [row for row in rows if row.gpu_type not in (None, UNTYPED)]
    best: dict[str, PartitionGpus] = {}
    for row in sorted(typed, key=lambda row: not _is_chosen(row, partition)):
        best.setdefault(str(row.gpu_type), row)
    for name, row in best.items():
        yield Choice(name, name, f"{row.counts.free_of_total} free in {row.partition.name}")
