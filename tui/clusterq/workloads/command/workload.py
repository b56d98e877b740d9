"""A command of the user's: its name, its checks, and how to halve its batch."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress

from clusterq.base.findings import Finding
from clusterq.plan.defaults import Defaults, short_name
from clusterq.plan.draft import Draft
from clusterq.plan.environments import search_path
from clusterq.plan.launchers.ray import RAY
from clusterq.plan.model import Plan, Runtime
from clusterq.plan.program import Program
from clusterq.preflight.launcher import launcher_files
from clusterq.preflight.packages import check_packages
from clusterq.slurm.cluster import Cluster
from clusterq.workloads.base import Workload
from clusterq.workloads.command.executable import check_program, python_file
from clusterq.workloads.command.nested import check_nested_launcher
from clusterq.workloads.remedy import Remedy

_OPTION_OR_INTERPRETER = re.compile(r"-|(.*/)?(python[\d.]*|bash|sh)$")
_BATCH_OPTION = re.compile(r"--(?:(?:per[-_]device[-_])?train|micro)?[-_]?batch[-_]size(?P<value>=.*)?")
_IMPORT = re.compile(rb"^(?:import|from) (\w+)", re.MULTILINE)
_HEAD_BYTES = 64 * 1024


class CommandWorkload(Workload):
    uses_active_environment = True

    def defaults(self, plan: Plan) -> Defaults:
        return {"name": _job_name(plan.command)}

    def program(self, plan: Plan) -> Program:
        return Program(plan.command, input_paths=[str(path) for path in launcher_files(plan).values()])

    def check_request(self, draft: Draft) -> Iterator[Finding]:
        yield from check_nested_launcher(draft.plan)
        yield from _check_ray_program(draft.plan)

    def check_software(self, draft: Draft) -> Iterator[Finding]:
        yield from check_program(draft.plan)
        yield from _check_packages(draft.plan)

    def remedy(self, name: str, plan: Plan, cluster: Cluster | None) -> Remedy | None:
        if name == "smaller-batch":
            return _half_the_batch(plan.command)
        return super().remedy(name, plan, cluster)


def _job_name(command: list[str]) -> str:
    is_inline_code = "-c" in command[:2]
    if not is_inline_code:
        for word in command:
            if not _OPTION_OR_INTERPRETER.match(word):
                return short_name(word.removesuffix(".py"))
    return "job"


def _check_packages(plan: Plan) -> Iterator[Finding]:
    """Look for the launcher's package, and for torch if the command's script imports it."""
    launcher = plan.launcher
    fix = "Activate an environment that has it, or choose one with --venv, --conda or --image."
    needed = []
    if launcher.has_helper and launcher.package:
        # The helper imports it in the job's own Python, so a tool elsewhere on PATH is of no use.
        needed.append(launcher.package)
        fix += f" `--package {launcher.package}` installs it as the job starts."
    imports_torch = _imports(plan, "torch")
    if (imports_torch or launcher.package == "torch") and not _is_inherited("torchrun", plan.runtime):
        needed.append("torch")
        if not imports_torch:
            fix = "Choose a runtime with --venv, --conda or --image, or use --launcher srun."
    return check_packages(plan, needed, fix)


def _check_ray_program(plan: Plan) -> Iterator[Finding]:
    has_copies = plan.launcher.starts_ranks and plan.launcher is not RAY and plan.world_size > 1
    if has_copies and _imports(plan, "ray"):
        message = (
            f"The program imports ray, and each of its {plan.world_size} copies would start a Ray of its own."
        )
        fix = "With --launcher ray it runs once, on one Ray cluster over all the job's nodes."
        yield Finding("nested-launcher", "warning", message, fix)


def _is_inherited(tool: str, runtime: Runtime) -> bool:
    """Tell whether a job that activates no environment finds this tool on its PATH."""
    if runtime.venv or runtime.conda:
        return False
    return bool(shutil.which(tool, path=os.pathsep.join(search_path(runtime))))


def _imports(plan: Plan, package: str) -> bool:
    script = python_file(plan)
    if not script or not os.path.isfile(script):
        return False
    with suppress(OSError), script.open("rb") as file:
        return package.encode() in _IMPORT.findall(file.read(_HEAD_BYTES))
    return False


def _half_the_batch(command: list[str]) -> Remedy | None:
    # The size is in the option's own word, as in --batch-size=8, or in the next one.
    places = []
    for index, word in enumerate(command):
        if match := _BATCH_OPTION.fullmatch(word):
            places.append(index if match["value"] else index + 1)
    # Only where a command has one such option is it clear which to halve.
    if len(places) != 1 or places[0] == len(command):
        return None
    (place,) = places
    option, equals, size = command[place].rpartition("=")
    if not re.fullmatch(r"[0-9]{1,9}", size) or int(size) < 2:
        return None
    words = list(command)
    words[place] = f"{option}{equals}{int(size) // 2}"
    return Remedy("with half the batch", {"command": words})
