"""Checks of the paths that a plan reads and writes."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from clusterq.base.findings import Finding
from clusterq.plan.draft import Draft
from clusterq.plan.model import Plan
from clusterq.plan.paths import absolute_log, is_local, local_inputs
from clusterq.slurm.jobs import current_user
from clusterq.slurm.log_pattern import log_folder

_NODE_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run", "/local", "/raid")
_LOCAL_FILE_SYSTEMS = ("tmpfs", "ext4", "xfs", "btrfs", "overlay")
_SHARED_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "wekafs", "ceph", "panfs", "virtiofs")


def check_inputs(draft: Draft) -> Iterator[Finding]:
    plan, runtime = draft.plan, draft.plan.runtime
    return check_readable(
        {
            "working folder": plan.launch.workdir,
            "image": None if draft.awaits(runtime.image) else runtime.image,
            "wheel folder": None if draft.awaits(runtime.wheels) else runtime.wheels,
            "ModelOpt checkout": runtime.modelopt_source,
        }
    )


def check_workload_inputs(draft: Draft) -> Iterator[Finding]:
    """Check the paths that a bundled workload reads, less those that an earlier job may yet write."""
    assert draft.plan.bundled
    for rule, path in local_inputs(draft.plan.bundled):
        if not draft.awaits(path):
            yield from check_readable({rule.missing_as or rule.role: path})


def check_readable(inputs: Mapping[str, str | None]) -> Iterator[Finding]:
    """Check the local paths among these values. Each key says what its path is, for the message."""
    for what, path in inputs.items():
        if path and is_local(path) and not os.access(path, os.R_OK):
            problem = "cannot be read" if os.path.lexists(path) else "does not exist"
            yield Finding("missing-path", "error", f"The {what} {path} {problem}.", "Check the path.")


def check_log_paths(plan: Plan, runs_dir: Path) -> Iterator[Finding]:
    """Yield findings about log paths that Slurm may not open, or that are already in use.

    Slurm ends a job whose log it cannot open before it can write a word.
    """
    if "\\" in str(runs_dir):
        message = f"Slurm cannot write a log under {runs_dir}, because of its backslash."
        yield Finding("log-path", "error", message, "Set runs_dir in the site profile.")
    workdir = plan.launch.workdir or ""
    for pattern in filter(None, (plan.resources.output, plan.resources.error)):
        path = Path(workdir, pattern)
        folder = log_folder(absolute_log(pattern, workdir), workdir, plan.name or "", current_user())
        if "\\" in str(path.parent) or not folder:
            message = f"Slurm rewrites the folder of {path}, and before 23.02 does not make it."
            yield Finding("log-path", "warning", message, "Keep %j and its like to the file's own name.")
        elif os.path.isfile(path):
            message = f"The log {path} exists, so this job's lines will follow another's."
            yield Finding("log-path", "warning", message, "Put %j in its name.")


def check_shared(what: str, folder: Path, fix: str) -> Iterator[Finding]:
    """Warn of a folder that looks to be on the login node's own disk, which the compute nodes do not see."""
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    kind = ""
    for path in (real, *real.parents):
        if str(path) in mounts:
            kind = mounts[str(path)]
            break
    if kind in _SHARED_FILE_SYSTEMS:
        return
    has_shared = any(other in _SHARED_FILE_SYSTEMS for other in mounts.values())
    if any(map(real.is_relative_to, _NODE_LOCAL_FOLDERS)) or (has_shared and kind in _LOCAL_FILE_SYSTEMS):
        message = f"The {what} {folder} looks local to this machine, so the nodes may not see it."
        yield Finding("node-local", "warning", message, fix)


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
