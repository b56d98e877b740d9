"""Which of a plan's values are paths. They are made absolute once; after that, a leading `/` marks them."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from clusterq.plan.model import Bundled, Plan, Runtime
from clusterq.plan.outputs import absolute
from clusterq.plan.payload import settings_of
from clusterq_ptq.spec.declaration import InputPath, OutputPath, declared_paths, input_values
from clusterq_ptq.spec.paths import is_written_as_path

_IMAGE_SUFFIXES = (".sqsh", ".sqfs", ".squashfs", ".sif")


def is_local(value: str | None) -> bool:
    return value is not None and value.startswith("/")


def absolute_paths(plan: Plan) -> dict[str, Any]:
    """Return dotted keys with their absolute values. Relative paths start at the job's working folder."""
    workdir = absolute(plan.launch.workdir or ".", Path.cwd())
    base = Path(workdir)
    resolved = _runtime_paths(plan.runtime, base)
    resolved["launch.workdir"] = workdir
    if plan.output_path:
        resolved["output_path"] = absolute(plan.output_path, base)
    if job := plan.bundled:
        for name, declared in declared_paths(settings_of(job)).items():
            given = getattr(job, name)
            settled = declared.map_values(partial(_absolute_if_path, declared.option.path, base), given)
            if settled != given:
                resolved[f"{plan.workload}.{name}"] = settled
    for key, log in (("output", plan.resources.output), ("error", plan.resources.error)):
        # sbatch would take it for a folder of that name.
        if log and log.startswith("~"):
            home, slash, pattern = log.partition("/")
            resolved[f"resources.{key}"] = os.path.expanduser(home).replace("%", "%%") + slash + pattern
    return resolved


def local_inputs(job: Bundled) -> Iterator[tuple[InputPath, str]]:
    """Yield each path that the job reads, with the rule that its option declares."""
    for rule, value in input_values(settings_of(job), job):
        if is_local(value):
            yield rule, value


def named_inputs(plan: Plan) -> dict[str, str]:
    """Return, by dotted key, each input of a bundled workload that is a path or could be one."""
    job, named = plan.bundled, {}
    for name, declared in declared_paths(settings_of(job)).items() if job else ():
        value = getattr(job, name)
        # A recipe is read to make the script, so it has to be there at the submit.
        is_input = isinstance(declared.option.path, InputPath) and name != "recipe"
        if is_input and isinstance(value, str) and value != declared.default:
            named[f"{plan.workload}.{name}"] = value
    return named


def inputs_to_mount(job: Bundled) -> list[str]:
    """Return the paths that a container has to see, for the job to read its inputs."""
    paths = []
    for rule, path in local_inputs(job):
        if rule.may_hold_links:
            paths += with_link_targets(path)
        else:
            paths.append(str(Path(path).parent) if rule.needs_siblings else path)
    return paths


def with_link_targets(folder: str) -> list[str]:
    """Return the folder, and those into which the links in it lead."""
    paths = [folder]
    if os.path.isdir(folder):
        paths += [str(entry.resolve().parent) for entry in Path(folder).glob("*") if entry.is_symlink()]
    return paths


def output_folders(job: Bundled) -> list[str]:
    """Return the folders that the job writes in. An output is built beside its path, and then renamed."""
    folders = []
    for declared in declared_paths(settings_of(job)).values():
        if isinstance(declared.option.path, OutputPath):
            folders += [str(Path(path).parent) for path in declared.values_in(job)]
    return folders


def absolute_log(pattern: str, workdir: str) -> str:
    """Return a log pattern joined to the working folder.

    Slurm joins the two and then fills in the result, so a `%` in the folder's name has to be doubled.
    """
    return pattern if is_local(pattern) else f"{workdir.rstrip('/').replace('%', '%%')}/{pattern}"


def _runtime_paths(runtime: Runtime, base: Path) -> dict[str, Any]:
    keys = ["venv", "wheels", "modelopt_source", "cache"]
    if runtime.conda and "/" in runtime.conda:
        keys.append("conda")
    if runtime.image and _image_is_path(runtime.image, base):
        keys.append("image")
    resolved: dict[str, Any] = {}
    for key in keys:
        if value := getattr(runtime, key):
            resolved[f"runtime.{key}"] = absolute(value, base)
    if runtime.path:
        resolved["runtime.path"] = [absolute(folder, base) for folder in runtime.path]
    if runtime.base_path:
        resolved["runtime.base_path"] = [absolute(folder, base) for folder in runtime.base_path]
    if runtime.mounts:
        resolved["runtime.mounts"] = [_absolute_mount(mount, base) for mount in runtime.mounts]
    return resolved


def _image_is_path(image: str, base: Path) -> bool:
    if "://" in image:
        return False
    return (
        is_written_as_path(image) or image.lower().endswith(_IMAGE_SUFFIXES) or os.path.lexists(base / image)
    )


def _absolute_if_path(rule: InputPath | OutputPath | None, base: Path, value: str) -> str:
    if isinstance(rule, InputPath) and rule.is_path and not rule.is_path(value, base):
        return value
    return absolute(value, base)


def _absolute_mount(mount: str, base: Path) -> str:
    source, colon, rest = mount.partition(":")
    return absolute(source, base) + colon + rest
