"""Python environments: the one that is active in the user's shell, and the one that a plan runs in."""

import importlib.util
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from clusterq.plan.defaults import Defaults
from clusterq.plan.launchers import DEFAULT_LAUNCHER
from clusterq.plan.launchers.srun import SRUN
from clusterq.plan.model import Plan, Runtime
from clusterq.plan.paths import is_local


def active_prefix() -> Path | None:
    """Return the active venv or conda environment. With both active, it is the one that comes first on PATH."""
    prefixes = []
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        value = os.environ.get(variable, "")
        if is_local(value) and os.path.isdir(value):
            prefixes.append(Path(value))
    for folder in os.get_exec_path():
        if Path(folder).parent in prefixes:
            return Path(folder).parent
    return prefixes[0] if prefixes else None


def active_environment_defaults(plan: Plan, *, as_at_the_prompt: bool) -> Defaults:
    """Write the shell's active environment into a plan that would use it, so that it runs alike from any shell.

    `as_at_the_prompt` is for the user's own programs. Others use that environment only beside modules.
    """
    active, runtime, launch = active_prefix(), plan.runtime, plan.launch
    if not active or runtime.names_environment:
        return {}
    if runtime.modules:
        return _defaults_beside_modules(runtime, active, as_at_the_prompt)
    if not as_at_the_prompt:
        return {}
    defaults = _runtime_for(active)
    has_launcher = os.path.lexists(active / "bin" / DEFAULT_LAUNCHER.name)
    may_get_launcher = runtime.setup or launch.srun_flags or launch.launcher_flags
    if not (has_launcher or may_get_launcher or launch.nproc_per_node):
        # srun gives each rank the same variables, and needs nothing of the environment.
        defaults["launch.launcher"] = SRUN.name
    return defaults


def _defaults_beside_modules(runtime: Runtime, active: Path, as_at_the_prompt: bool) -> Defaults:
    """Put the active environment in front of the modules or behind them, since one of them may bring a Python.

    An environment that the user activated for the work goes in front. But conda's base is active in every shell,
    and clusterq's own may be active only to run clusterq. Those go behind, unless the shell shows otherwise.
    """
    if runtime.base_path:
        return {}
    is_conda_base = os.path.isdir(active / "condabin")
    is_for_the_work = as_at_the_prompt and not is_own(active) and not is_conda_base
    if is_for_the_work or _is_in_front_of(runtime.modules, active):
        return _runtime_for(active)
    return {"runtime.base_path": [str(active / "bin")]}


def _is_in_front_of(modules: list[str], prefix: Path) -> bool:
    """Tell whether the shell has these modules loaded, and still runs this environment's Python."""
    loaded = os.environ.get("LOADEDMODULES", "").split(":")
    for module in modules:
        # `python` stands for any version, such as python/3.12.
        if not any(f"{name}/".startswith(f"{module}/") for name in loaded):
            return False
    return shutil.which("python3") == str(prefix / "bin/python3")


def fallback_environment_defaults(plan: Plan) -> Defaults:
    """Give a job that has no environment the one that runs clusterq."""
    if plan.runtime.is_chosen:
        return {}
    # Installed by pipx or uv, clusterq has an environment to itself, and the active one is the user's.
    active = active_prefix()
    if active and _is_tool_install() and not importlib.util.find_spec("torch"):
        return {"runtime.path": [str(active / "bin")]}
    return {"runtime.path": [str(Path(sys.executable).parent)]}


def _is_tool_install() -> bool:
    return any(Path(sys.prefix, marker).exists() for marker in ("pipx_metadata.json", "uv-receipt.toml"))


def _runtime_for(prefix: Path) -> Defaults:
    """Return the plan's key that brings a job into this environment from any shell."""
    if not is_own(prefix):
        if _activates(prefix):
            return {"runtime.venv": str(prefix)}
        if os.path.isdir(prefix / "conda-meta") and conda_program():
            return {"runtime.conda": str(prefix)}
    return {"runtime.path": [str(prefix / "bin")]}


def _activates(prefix: Path) -> bool:
    """Return whether the activation script leads to this environment.

    The activation script of a venv that was copied or moved still leads to the old place.
    """
    with suppress(OSError):
        return os.fsencode(prefix) in (prefix / "bin/activate").read_bytes()
    return False


def is_own(prefix: Path) -> bool:
    """Tell whether this is the environment that runs clusterq."""
    return prefix / "bin" == Path(sys.executable).parent


def is_environment(folder: str | Path) -> bool:
    return any(os.path.lexists(f"{folder}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))


def conda_program() -> list[str] | None:
    """Return the command with which the job's script activates a conda environment, up to its name."""
    if conda := shutil.which(os.environ.get("CONDA_EXE") or "conda"):
        return [conda, "shell.bash", "activate"]
    if mamba := shutil.which(os.environ.get("MAMBA_EXE") or "micromamba"):
        return [mamba, "shell", "activate", "--shell", "bash"]
    return None


def conda_environments() -> list[Path]:
    """Return the folders of those that conda has registered for the user."""
    with suppress(OSError):
        listing = (Path.home() / ".conda/environments.txt").read_text(errors="replace")
        return [Path(line) for line in listing.splitlines() if os.path.isdir(line)]
    return []


def prefix_of(runtime: Runtime) -> Path | None:
    """Return the folder of the environment that a plan runs in, if the plan tells it."""
    if runtime.image:
        return None
    if runtime.venv or runtime.conda:
        named = runtime.venv or runtime.conda or ""
        return Path(named) if is_local(named) else None
    if runtime.path and Path(runtime.path[0]).name == "bin":
        prefix = Path(runtime.path[0]).parent
        if is_environment(prefix) or is_own(prefix):
            return prefix
    return None


def search_path(runtime: Runtime) -> list[str]:
    """Return the job's PATH, without what modules or set-up shell add."""
    if "PATH" in runtime.env:
        return runtime.env["PATH"].split(os.pathsep)
    prefix = prefix_of(runtime)
    activated = [str(prefix / "bin")] if prefix else []
    return [*runtime.path, *activated, *runtime.base_path, *os.get_exec_path()]


def describe_environment(plan: Plan) -> str:
    """Name the job's software, as in `conda /envs/train with modules cuda/12`."""
    runtime, prefix = plan.runtime, prefix_of(plan.runtime)
    if runtime.image:
        name = "" if plan.body else f"image {runtime.image}"
    elif runtime.venv:
        name = f"venv {runtime.venv}"
    elif runtime.conda:
        name = f"conda {runtime.conda}"
    elif prefix and is_own(prefix):
        name = f"clusterq's own environment {prefix}"
    elif runtime.path:
        name = f"environment {prefix or runtime.path[0]}"
    elif runtime.base_path:
        name = f"environment {runtime.base_path[0].removesuffix('/bin')}"
    else:
        # The job inherits PATH, and nothing of the plan's is put in front of it but modules.
        active = active_prefix()
        name = f"environment {active}" if active else ""
    if not runtime.modules:
        return name
    modules = f"modules {' '.join(runtime.modules)}"
    return f"{name} with {modules}" if name else modules


def in_container(plan: Plan) -> bool:
    """Tell whether the ranks run in an image, the plan's own or one that a flag of srun names."""
    if plan.runtime.image:
        return True
    return any(flag.startswith(("--container", "--environment")) for flag in plan.launch.srun_flags)


def why_unusable(runtime: Runtime) -> str | None:
    """Say why the venv or conda folder that a plan names cannot be activated."""
    if runtime.venv and not os.access(f"{runtime.venv}/bin/activate", os.R_OK):
        return f"{runtime.venv} is no virtual environment: it has no bin/activate."
    if is_local(runtime.conda) and not os.access(f"{runtime.conda}/conda-meta", os.R_OK):
        return f"{runtime.conda} is no conda environment."
    return None
