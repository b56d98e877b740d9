"""Site profiles: what every job on a cluster has in common."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from clusterq.base.errors import BadInput, did_you_mean
from clusterq.base.folders import config_dirs
from clusterq.plan.merge import merge
from clusterq.plan.model import Launch, Quantize, Requeue, Resources, Runtime, Section
from clusterq.plan.storage import Values, read_values, validate
from clusterq.plan.values import Line, Text
from clusterq_ptq.spec.declaration import declared_paths
from clusterq_ptq.spec.options import QuantizeSettings

DEFAULT_SITE = "default"

PATH_KEYS = {
    "runtime": (
        "conda",
        "venv",
        "path",
        "base_path",
        "image",
        "mounts",
        "wheels",
        "modelopt_source",
        "cache",
    ),
    "quantize": tuple(declared_paths(QuantizeSettings)),
    "launch": ("workdir",),
    "resources": ("output", "error"),
}


class _QuantizeDefaults(Quantize):
    model: Line = "unset"


class _ProfileFile(Section):
    extends: Line | None = None
    runs_dir: Line | None = None
    on_alert: Text | None = None
    gpu_memory: dict[str, PositiveFloat] = {}
    resources: Resources = Resources()
    runtime: Runtime = Runtime()
    launch: Launch = Launch()
    requeue: Requeue = Requeue()
    quantize: _QuantizeDefaults | None = None


@dataclass(frozen=True)
class Profile:
    path: Path | None = None
    runs_dir: Path | None = None
    gpu_memory_gib: dict[str, float] = field(default_factory=dict)
    plan_values: Values = field(default_factory=dict)
    # A shell command.
    on_alert: str = ""


def user_profile_path(site: str) -> Path:
    return Path(site) if _is_path(site) else config_dirs()[0] / "sites" / f"{site}.toml"


def known_sites() -> dict[str, Path]:
    """Return the profiles by name. A user's profile hides the machine's of the same name."""
    sites = {}
    for folder in reversed(config_dirs()):
        for path in folder.glob("sites/*.toml"):
            sites[path.stem] = path
    return sites


def load_profile(site: str | None = None) -> Profile:
    """Return the profile that `site` names, by its name or its path.

    `site` defaults to $CLUSTERQ_SITE, and then to the profile named default, if there is one.
    """
    site = site or os.environ.get("CLUSTERQ_SITE")
    if not site and DEFAULT_SITE not in known_sites():
        return Profile()
    path = _locate(site or DEFAULT_SITE, Path.cwd())
    values = _read_with_parents(path, seen=())
    runs_dir, gpu_memory = values.pop("runs_dir", None), values.pop("gpu_memory", {})
    runs_path = _runs_folder(*runs_dir) if runs_dir else None
    for name, keys in PATH_KEYS.items():
        table = values.get(name, {})
        for key in keys:
            if key in table:
                table[key] = _expand(table[key], path)
    gpu_memory_gib = {name: float(size) for name, size in gpu_memory.items()}
    on_alert = values.pop("on_alert", "")
    if on_alert:
        values.setdefault("launch", {})["alert_profile"] = str(path.absolute())
    return Profile(path, runs_path, gpu_memory_gib, values, on_alert)


def _runs_folder(runs_dir: str, profile: Path) -> Path:
    """Return the folder for runs as an absolute path.

    A relative one starts at the profile that names it, so that it is the same from every folder.
    """
    return Path(os.path.normpath(profile.absolute().parent / os.path.expanduser(_expand(runs_dir, profile))))


def _is_path(site: str) -> bool:
    return "/" in site or site.endswith(".toml")


def _locate(site: str, base: Path) -> Path:
    if _is_path(site):
        return base / os.path.expanduser(site)
    sites = known_sites()
    if site not in sites:
        raise BadInput(
            f"There is no site profile named {site}.",
            f"{did_you_mean(site, sites)}Give a path, or write one with `clusterq init --site {site}`.",
        )
    return sites[site]


def _read_with_parents(path: Path, seen: tuple[Path, ...]) -> Values:
    if path.resolve() in seen:
        raise BadInput(f"The profile {path} extends itself.", "Give `extends` the path of the other file.")
    values = read_values(path, "profile")
    validate(_ProfileFile, merge(values), f"The profile {path}")
    if values.get("runs_dir"):
        # It is resolved only if no profile that extends this one replaces it.
        values["runs_dir"] = (values["runs_dir"], path)
    if parent := values.pop("extends", None):
        return merge(
            _read_with_parents(_locate(_expand(parent, path), path.parent), (*seen, path.resolve())), values
        )
    return merge(values)


def _expand(value: Any, profile: Path) -> Any:
    """Expand variables, since a team's profile needs paths such as /scratch/$USER."""
    if isinstance(value, list):
        return [_expand(item, profile) for item in value]

    def look_up(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name not in os.environ:
            raise BadInput(
                f"The profile {profile} uses ${name}, which is not set.", "Set it, or write the path out."
            )
        return os.environ[name]

    return re.sub(r"\$(?:\{(\w+)}|(\w+))", look_up, str(value))
