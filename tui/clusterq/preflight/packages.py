"""Checks that the job's environment holds the Python packages that its workload names."""

import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.plan.environments import in_container, is_own, prefix_of, why_unusable
from clusterq.plan.model import Plan

_ADDS_PACKAGES = re.compile(r"editable|finder|addsitedir|sys\.path|easy.install")


def check_payload_packages(plan: Plan, modules: Sequence[str]) -> Iterator[Finding]:
    """Look for the modules that a part of the payload imports, and for the launcher's."""
    needed = list(modules)
    if plan.launcher.package and plan.launcher.package not in needed:
        needed.append(plan.launcher.package)
    fix = "Install clusterq with its [ptq] extra, or choose a runtime with --venv, --conda or --image."
    if (prefix := prefix_of(plan.runtime)) and not is_own(prefix):
        fix = "Install clusterq with its [ptq] extra into that environment, or choose one that has these."
    return check_packages(plan, needed, fix)


def check_packages(plan: Plan, modules: Sequence[str], fix: str) -> Iterator[Finding]:
    runtime, prefix = plan.runtime, prefix_of(plan.runtime)
    # An environment that is not there has a finding of its own.
    if not prefix or in_container(plan) or why_unusable(runtime):
        return
    missing = [name for name in modules if not _has_module(prefix, name)]
    if not missing:
        return
    # Set-up shell, a module, system packages or an editable install can supply what is not seen from here.
    may_be_elsewhere = runtime.setup or runtime.modules or runtime.packages or "PYTHONPATH" in runtime.env
    is_unsure = may_be_elsewhere or (not is_own(prefix) and _sees_other_packages(prefix))
    where = "clusterq's own environment" if is_own(prefix) else prefix
    message = f"The job needs {', '.join(missing)}, which {where} lacks."
    yield Finding("missing-packages", "warning" if is_unsure else "error", message, fix)


def _has_module(prefix: Path, name: str) -> bool:
    if is_own(prefix):
        return bool(importlib.util.find_spec(name))
    return any(os.path.isdir(folder / name) for folder in site_folders(prefix))


def site_folders(prefix: Path) -> list[Path]:
    """Return where an environment's Python finds packages: PYTHONPATH, its own folder, and what .pth files add."""
    folders = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    for own in prefix.glob("lib/python*/site-packages"):
        folders.append(own)
        for line in _path_file_lines(own):
            if not line.startswith("import"):
                folders.append(own / line)
    return folders


def _path_file_lines(folder: Path) -> Iterator[str]:
    for path_file in folder.glob("*.pth"):
        with suppress(OSError):
            lines = path_file.read_text(errors="replace").splitlines()
            yield from (line.strip() for line in lines if line.strip() and not line.startswith("#"))


def _sees_other_packages(prefix: Path) -> bool:
    for folder in prefix.glob("lib/python*/site-packages"):
        for line in _path_file_lines(folder):
            # A .pth file may hold code. Most only sets up a library, but some adds packages.
            if line.startswith("import") and _ADDS_PACKAGES.search(line):
                return True
    settings = prefix / "pyvenv.cfg"
    return settings.is_file() and "system-site-packages = true" in settings.read_text(errors="replace")
