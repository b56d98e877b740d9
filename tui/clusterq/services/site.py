"""Writing a site profile from what the cluster shows."""

import os
import re
import shutil
from pathlib import Path

import tomlkit

from clusterq.base.errors import BadInput
from clusterq.base.files import FORMAT, write_atomically
from clusterq.base.folders import config_dirs
from clusterq.base.units import GIB
from clusterq.plan.profile import user_profile_path
from clusterq.preflight.memory import gpu_memory
from clusterq.slurm import sbatch, scontrol
from clusterq.slurm.accounting import read_account_limits
from clusterq.slurm.cluster import Cluster, Node, Partition, gpu_types_of
from clusterq.slurm.gres import UNTYPED
from clusterq.slurm.jobs import current_user
from clusterq.slurm.reader import read_cluster


def write_profile(site: str, *, overwrite: bool) -> Path:
    path = user_profile_path(site)
    if path.exists() and not overwrite:
        raise BadInput(f"The profile {path} exists.", "Edit it, or replace it with --force.")
    shared = _shared_profile(site)
    text = _laid_over(shared) if shared and shared != path else detect_profile()
    # It is where a webhook's address or a token is added later.
    write_atomically(path, text, private=True)
    return path


def _shared_profile(site: str) -> Path | None:
    """Return the machine's own profile of that name, if it has one."""
    for folder in config_dirs()[1:]:
        path = folder / "sites" / f"{site}.toml"
        if path.is_file():
            return path
    return None


def _laid_over(shared: Path) -> str:
    """Return a profile that extends the machine's of the same name, which knows better than any guess."""
    # Every guessed setting is commented out, and `extends` goes in after the first paragraph.
    guesses = re.sub(r"(?m)^(?!format|[#\[]|$)", "# ", detect_profile())
    extends = _setting("extends", str(shared), "")
    return guesses.replace("\n\n", f"\n{extends}\n\n", 1)


def detect_profile() -> str:
    cluster, config = read_cluster(), scontrol.read_config()
    name = config.get("ClusterName", "")
    account_limits = read_account_limits(current_user(), name)
    partition = _gpu_partition(cluster)
    nodes: list[Node] = []
    partition_name = account = qos = None
    if partition:
        nodes = cluster.nodes_in([partition])
        partition_name = partition.name
    if partition and account_limits:
        association = account_limits.association(None, partition.name)
        if association:
            account, qos = association.account, association.default_qos
    runs_dir, cache = None, os.environ.get("HF_HOME")
    scratch = os.environ.get("SCRATCH")
    if scratch:
        runs_dir = f"{scratch}/clusterq-runs"
    if scratch and not cache:
        cache = f"{scratch}/huggingface"
    # Unset, a .sif file goes to Apptainer and any other image to pyxis.
    engine = "apptainer" if shutil.which("apptainer") and not sbatch.has_pyxis() else None
    lines = [
        f"# What every job on {name} has in common. Plans and flags override it.",
        f"format = {FORMAT}",
        "",
        "# Every node must see this folder.",
        _setting("runs_dir", runs_dir, "/scratch/$USER/clusterq-runs"),
        "",
        "[resources]",
        _setting("partition", partition_name, "gpu"),
        _setting("account", account, "my-project"),
        _setting("qos", qos, "normal"),
        "# One of gpus-per-node, gres, constraint and none.",
        _setting("gpu_request", _gpu_request(nodes, config), "gres"),
        "",
        "[runtime]",
        _setting("container", engine, "apptainer"),
        _setting("cache", cache, "/scratch/$USER/huggingface"),
        "# Where the nodes cannot reach the hub; `clusterq fetch` then downloads for them.",
        "# offline = true",
        "",
        "# NCCL, UCX and PMIx settings cannot be seen from a login node. Take them from the site's manual.",
        "[runtime.env]",
        "",
        "# In GiB, for the memory estimate. These are read from the names; a type may come in a smaller size.",
        "[gpu_memory]",
    ]
    for gpu_type in sorted(gpu_types_of(cluster.nodes) - {UNTYPED}):
        size = gpu_memory([gpu_type], {})
        gib = round(size / GIB, 1) if size else None
        lines.append(_setting(gpu_type, gib, 80))
    return "\n".join(lines) + "\n"


def _setting(key: str, detected: object, example: object) -> str:
    """Return a line of TOML with the detected value or, without one, a comment with the example."""
    if detected:
        return tomlkit.dumps({key: detected}).strip()
    return "# " + tomlkit.dumps({key: example}).strip()


def _gpu_partition(cluster: Cluster) -> Partition | None:
    """Choose the default partition if it has GPUs, else the one with the most."""

    def merit(partition: Partition) -> tuple[bool, bool, int]:
        gpus = sum(node.total_gpus() for node in cluster.nodes_in([partition]))
        return gpus > 0, partition.is_default, gpus

    working = [partition for partition in cluster.partitions if partition.state == "UP"]
    return max(working, key=merit, default=None)


def _gpu_request(nodes: list[Node], config: dict[str, str]) -> str | None:
    with_gpus = [node for node in nodes if node.gpus]
    if not with_gpus:
        return "none" if nodes else None
    untyped = gpu_types_of(with_gpus) == {UNTYPED}
    if untyped and any(gpu_memory(["", *node.features], {}) for node in with_gpus):
        return "constraint"
    # --gpus-per-node exists only under this selector.
    return "gpus-per-node" if config.get("SelectType") == "select/cons_tres" else "gres"
