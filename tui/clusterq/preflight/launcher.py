"""Checks of the launcher's own options and configuration."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from clusterq.base.errors import did_you_mean
from clusterq.base.findings import Finding, Severity
from clusterq.plan.environments import in_container, prefix_of
from clusterq.plan.launchers.accelerate import ACCELERATE
from clusterq.plan.launchers.base import flag_name
from clusterq.plan.launchers.ray import RAY
from clusterq.plan.model import Plan
from clusterq.preflight.packages import check_packages, site_folders

_RULE = "launcher"
_FILE_FLAGS = ("config-file", "deepspeed-config-file")
_MAX_CONFIG_BYTES = 256 * 1024
_FIRST_RAY_WITH_TOKENS = (2, 52)
_OF_THE_PROGRAM = ("m", "module", "no-python", "run-path")


def check_launcher(plan: Plan) -> Iterator[Finding]:
    if plan.body:
        return
    yield from _check_flags(plan)
    if plan.launcher is ACCELERATE:
        yield from _check_accelerate(plan)
    if plan.launcher is RAY:
        yield from _check_ray(plan)


def launcher_files(plan: Plan) -> dict[str, Path]:
    """Return the files that the launcher's options name, by the option."""
    files = {}
    for flag in plan.launch.launcher_flags:
        if flag_name(flag) in _FILE_FLAGS:
            files[flag_name(flag)] = Path(plan.launch.workdir or "", flag.partition("=")[2])
    return files


def _check_flags(plan: Plan) -> Iterator[Finding]:
    launcher = plan.launcher
    declared = _declared_options(plan) if plan.launch.launcher_flags else set()
    for flag in plan.launch.launcher_flags:
        option, name = flag.partition("=")[0], flag_name(flag)
        if not launcher.starts_ranks:
            message = f"{launcher.name} starts the ranks, so no other launcher would get {option}."
            fix = "Name the launcher with --launcher, or give an option of srun's with --srun-flag."
        elif name in launcher.settled_flags.split():
            message = f"clusterq sets {launcher.name}'s {option} from the job."
            fix = "Leave it out. -N, --gpus-per-node and --nproc-per-node size the job."
            if name in _OF_THE_PROGRAM:
                fix = "Leave it out, and write the command as it would run alone, such as `-m package.train`."
        elif launcher.known_flags and option not in launcher.known_flags.split():
            message = f"{launcher.name} has no option {option} for one node."
            fix = f"Put the program's options after the program. It has {launcher.known_flags}."
        elif declared and option.startswith("--") and not any(known.startswith(name) for known in declared):
            message = f"{launcher.name} has no option {option}."
            similar = did_you_mean(f"--{name}", [f"--{known}" for known in declared])
            fix = f"{similar}The program's own options go after the program."
        else:
            continue
        yield Finding(_RULE, "error", message, fix)


def _declared_options(plan: Plan) -> set[str]:
    """Return the names of the launcher's options in the job's environment, or none if that cannot be seen."""
    runtime, prefix = plan.runtime, prefix_of(plan.runtime)
    if not prefix or in_container(plan) or runtime.packages or runtime.setup or runtime.modules:
        return set()
    for folder in site_folders(prefix):
        with suppress(OSError):
            source = "".join(
                (folder / name).read_text(errors="replace") for name in plan.launcher.option_files
            )
            return set(map(flag_name, re.findall(r"""["'/](--[\w-]+)""", source)))
    return set()


def _check_accelerate(plan: Plan) -> Iterator[Finding]:
    files = launcher_files(plan)
    for path in files.values():
        if not os.path.isfile(path):
            may_come = plan.runtime.setup or plan.waits_for_jobs or in_container(plan)
            severity: Severity = "warning" if may_come else "error"
            fix = "Check the path. A relative one starts at the job's working folder."
            yield Finding(_RULE, severity, f"accelerate's config {path} is not a file.", fix)
    config: dict[str, Any] = {}
    path = files.get("config-file") or _default_config(plan)
    if os.path.isfile(path):
        try:
            config = _read_config(path)
        except ValueError as error:
            message = f"accelerate's config {path} cannot be read: {error}."
            yield Finding(_RULE, "error", message, "Mend it, or make a new one with `accelerate config`.")
            return
    kind = config.get("distributed_type")
    if kind == "XLA" or config.get("compute_environment") == "AMAZON_SAGEMAKER":
        message = f"accelerate's config {path} is for TPUs or SageMaker."
        yield Finding(_RULE, "error", message, "Name another with --launcher-flag=--config_file=FILE.")
    if kind == "DEEPSPEED" or "use-deepspeed" in map(flag_name, plan.launch.launcher_flags):
        fix = "accelerate is told to use it. Install it, or choose another config or environment."
        yield from check_packages(plan, ["deepspeed"], fix)
    yield from _check_mesh(plan, config, path)


def _default_config(plan: Plan) -> Path:
    environ = {**os.environ, **plan.runtime.env}
    home = environ.get("HF_HOME") or f"{environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    return Path(os.path.expanduser(home), "accelerate/default_config.yaml")


def _read_config(path: Path) -> dict[str, Any]:
    """Return a config in YAML or JSON, or raise ValueError."""
    import json

    import yaml

    try:
        with path.open("rb") as file:
            text = file.read(_MAX_CONFIG_BYTES).decode()
        config = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(" ".join(str(error).split())[:200]) from error
    if not isinstance(config, dict):
        raise ValueError("it holds no keys")
    if config.keys() & {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}:
        raise ValueError("it is DeepSpeed's, which goes in --deepspeed_config_file")
    return config


def _check_mesh(plan: Plan, config: dict[str, Any], path: Path) -> Iterator[Finding]:
    """The sizes of parallelism_config are part of how the model trains, so they cannot follow the job."""
    mesh = config.get("parallelism_config")
    is_changed = any(flag_name(flag).startswith("parallelism") for flag in plan.launch.launcher_flags)
    if not isinstance(mesh, dict) or is_changed or plan.resources.exclusive:
        return
    sizes = [size for key, size in mesh.items() if str(key).endswith("_size") and isinstance(size, int)]
    ranks = math.prod(sizes)
    if config.get("distributed_type") == "FSDP" and ranks > 1 and ranks != plan.world_size:
        message = f"The parallelism_config of {path} is for {ranks} ranks, and the job has {plan.world_size}."
        yield Finding(_RULE, "error", message, "Change its sizes, or -N and --gpus-per-node.")


def _check_ray(plan: Plan) -> Iterator[Finding]:
    if plan.bundled:
        message = f"A job of the kind {plan.workload} is no Ray program."
        yield Finding(_RULE, "error", message, "Leave out --launcher, or choose torchrun.")
    if plan.runtime.env.get("RAY_AUTH_MODE", "token") != "token":
        message = "Without Ray's token, any user of the cluster can run code as you while the job lasts."
        yield Finding(_RULE, "warning", message, "Leave out RAY_AUTH_MODE.")
    elif version := _ray_without_tokens(plan):
        message = (
            f"Ray {version} has no token authentication, so any user of the cluster could run code as you."
        )
        fix = "Install Ray 2.52 or later. To run it all the same, give --env RAY_AUTH_MODE=disabled."
        yield Finding(_RULE, "error", message, fix)


def _ray_without_tokens(plan: Plan) -> str | None:
    prefix = prefix_of(plan.runtime)
    if not prefix or in_container(plan) or plan.runtime.packages:
        return None
    for folder in site_folders(prefix):
        for record in folder.glob("ray-*.dist-info"):
            version = record.stem.removeprefix("ray-")
            release = tuple(map(int, re.findall(r"\d+", version)[:2]))
            return version if release < _FIRST_RAY_WITH_TOKENS else None
    return None
