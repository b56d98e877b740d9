"""Submitting, and asking when a job would start."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from clusterq.base.errors import SlurmUnreachable
from clusterq.slurm import commands
from clusterq.slurm.commands import SlurmRefused

_HOW_TO_CONNECT = ("SLURM_CLUSTERS", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
_AGENT_FOLDERS = ("/clusterq_agent/hook", "/clusterq_agent/shell/bin")
_FROZEN_CODE_FOLDERS = ("/code/.clusterq", "/edited/bin")


def isolated_environ() -> dict[str, str]:
    """Return the environment, less what would override the script or leak in from a surrounding job."""
    environ = {}
    for name, value in os.environ.items():
        if name in _HOW_TO_CONNECT or not name.startswith(("SBATCH_", "SLURM_", "SRUN_")):
            environ[name] = value
    if environ.get("BASH_ENV", "").startswith("$CLUSTERQ_CODE/"):
        environ["BASH_ENV"] = environ.get("CLUSTERQ_CODE_BASH_ENV", "")
    environ = {name: value for name, value in environ.items() if not name.startswith("CLUSTERQ_CODE")}
    # A chain of jobs that submit their successors would gather one such entry from each.
    return _without_folders(environ, (*_AGENT_FOLDERS, *_FROZEN_CODE_FOLDERS))


def without_agent(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without the folders that a job's agent has put on the search paths."""
    return _without_folders(inherited, _AGENT_FOLDERS)


def _without_folders(inherited: Mapping[str, str], endings: tuple[str, ...]) -> dict[str, str]:
    environ = dict(inherited)
    for name in ("PATH", "PYTHONPATH"):
        entries = environ.get(name, "").split(":")
        kept = [entry for entry in entries if not entry.endswith(endings)]
        if not kept:
            del environ[name]
        elif kept != entries:
            environ[name] = ":".join(kept)
    return environ


def environ_as_typed() -> dict[str, str]:
    """Return what sbatch would get if typed by hand, less what would leak in from a surrounding job."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    own = {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}
    return isolated_environ() | own


class Accepted(NamedTuple):
    job_id: str
    # Named only where the request chose among clusters.
    cluster: str | None


def submit(arguments: Sequence[str], environ: Mapping[str, str]) -> Accepted:
    """Submit a job. `arguments` are sbatch's options, the script, and the script's own arguments."""
    environ = {name: value for name, value in environ.items() if name != "SBATCH_WAIT"}
    output = commands.run("sbatch", "--parsable", *arguments, environ=environ).stdout
    # Site plugins print their own lines around it.
    if match := re.search(r"^(\d+)(?:;(.*))?$", output, re.MULTILINE):
        return Accepted(match[1], match[2])
    raise SlurmUnreachable(f"sbatch printed no job id: {output.strip()!r}.")


def estimate_start(
    directives: Sequence[str], options: Sequence[str] = (), environ: Mapping[str, str] | None = None
) -> int | None:
    """Ask when a job with these #SBATCH lines would start. Raise SlurmRefused if it would not."""
    script = "\n".join(["#!/bin/bash", *directives, "true\n"]).encode()
    environ = {**(environ or isolated_environ()), "SLURM_TIME_FORMAT": "standard"}
    output = commands.run("sbatch", "--test-only", *options, stdin=script, environ=environ).stderr
    match = re.search(r"to start at (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)", output)
    return int(datetime.fromisoformat(match[1]).timestamp()) if match else None


def has_pyxis() -> bool:
    return "--container-image" in commands.run("srun", "--help").stdout


def mpi_plugins() -> list[str]:
    """List what srun's --mpi takes, or nothing if srun does not say."""
    try:
        listing = commands.run("srun", "--mpi=list")
    except SlurmRefused:
        return []
    # Old releases write it to stderr, with a prefix on each line.
    names = re.findall(r"(?m)^(?:srun: |\t)(\w+)$|\b(pmix_v\d+)", listing.stdout + listing.stderr)
    return [plain or version for plain, version in names]
