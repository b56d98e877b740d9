"""Checks that the job's software is there, as far as the login node can see."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.plan.draft import Draft
from clusterq.plan.environments import conda_program, why_unusable
from clusterq.plan.model import Plan
from clusterq.plan.paths import is_local
from clusterq.plan.program import Program
from clusterq.plan.script.container import derived_mounts
from clusterq.slurm.sbatch import has_pyxis, mpi_plugins

_REGISTRY_IMAGE = re.compile(
    r"(\w[\w+-]*://)?([^@\s/]+@)?([\w.:-]+#)?\w[\w./:-]*(@sha256:[0-9a-f]{64})?", re.ASCII
)


def check_environment(draft: Draft) -> Iterator[Finding]:
    plan, runtime = draft.plan, draft.plan.runtime
    if not draft.awaits(runtime.venv or runtime.conda) and (problem := why_unusable(runtime)):
        yield Finding("missing-path", "error", problem, "Check the path.")
    if runtime.conda and not runtime.modules and not conda_program():
        fix = "Put it on PATH, or load it with --module."
        yield Finding("runtime-missing", "error", "Neither conda nor micromamba is on PATH.", fix)
    if runtime.modules and not (os.environ.get("MODULEPATH") or any(Path("/etc/profile.d").glob("*mod*.sh"))):
        message = "This machine has no `module` command."
        yield Finding("runtime-missing", "error", message, "Use --venv, --conda or --image instead.")
    may_bring_nsys = runtime.is_chosen and "runtime.path" not in draft.defaulted
    if plan.launch.nsys and not may_bring_nsys and not shutil.which("nsys"):
        yield Finding("runtime-missing", "warning", "nsys is not on PATH.", "Load it with --module.")
    for name in runtime.pass_env:
        if name not in os.environ and name not in draft.secrets:
            yield Finding(
                "unset-variable", "warning", f"{name} is passed on, but is not set.", f"Export {name}."
            )


def check_container(plan: Plan, program: Program, runs_dir: Path) -> Iterator[Finding]:
    runtime = plan.runtime
    if not runtime.image:
        if runtime.mounts:
            yield Finding("mount", "note", "Without an image, mounts have no effect.")
        return
    if plan.body:
        fix = "Name the image in the body's own srun."
        yield Finding(
            "unused-image", "warning", "A body does its own launching, so the image is not used.", fix
        )
        return
    if not is_local(runtime.image) and not _REGISTRY_IMAGE.fullmatch(runtime.image):
        fix = "Write it as nvcr.io#nvidia/pytorch:26.02-py3, or give the path of a .sqsh or .sif file."
        yield Finding("image", "error", f"{runtime.image} is not the name of an image.", fix)
    if runtime.engine == "apptainer" and not runtime.modules and not shutil.which("apptainer"):
        fix = "Load it with --module. If only the compute nodes have it, add --force."
        yield Finding("runtime-missing", "error", "apptainer is not on PATH.", fix)
    yield from _check_mounts(plan, [*derived_mounts(plan, program), str(runs_dir), runtime.cache or ""])


def _check_mounts(plan: Plan, own_paths: list[str]) -> Iterator[Finding]:
    for path in own_paths:
        if "," in path or ":" in path:
            message = f"{path} cannot be mounted: a list of mounts has no way to hold a comma or colon."
            yield Finding("mount", "error", message, "Rename it, or reach it through a link.")
    for mount in plan.runtime.mounts:
        source, *rest = mount.split(":")
        if "," in mount or len(rest) > 2 or (rest and not rest[0].startswith("/")):
            fix = "Write SOURCE, SOURCE:/DESTINATION or SOURCE:/DESTINATION:ro, one for each --mount."
            yield Finding("mount", "error", f"{mount} is not a mount.", fix)
        elif not os.path.lexists(source):
            fix = "Create it. If only the compute nodes have it, add --force."
            message = f"The mount source {source} does not exist."
            if plan.waits_for_jobs:
                yield Finding("missing-path", "warning", message, "Make sure that an earlier job makes it.")
            else:
                yield Finding("missing-path", "error", message, fix)


def check_pyxis(plan: Plan) -> Iterator[Finding]:
    if plan.runtime.engine == "pyxis" and not plan.body and not has_pyxis():
        fix = "Use --container-engine apptainer, or --venv, --conda or --module."
        yield Finding(
            "runtime-missing", "error", "This cluster's srun has no pyxis to run the image with.", fix
        )


def check_mpi(plan: Plan) -> Iterator[Finding]:
    """Warn of an MPI plugin that this machine's srun does not list.

    This is only a warning, since the nodes may have plugins that the login node lacks.
    """
    if plan.launch.mpi and (known := mpi_plugins()) and plan.launch.mpi not in known:
        message = f"This machine's srun has no MPI plugin {plan.launch.mpi}."
        yield Finding("mpi", "warning", message, f"Choose one with --mpi: {', '.join(known)}.")
