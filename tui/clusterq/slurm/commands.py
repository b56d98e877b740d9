"""Running Slurm's commands: always with a timeout, and deaf to the user's output settings."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from clusterq.base.errors import BadInput, ClusterqError, SlurmUnreachable

_DEFAULT_TIMEOUT = 10

_OUTPUT_SETTINGS = ("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SCANCEL_", "SLURM_JSON", "SLURM_YAML")
_UNREACHABLE = re.compile(
    r"Unable to contact slurm controller|Could not establish a configuration source|Socket timed out"
    r"|Unable to process configuration file|Zero Bytes were transmitted|Protocol authentication error"
    r"|Munge encode failed|Communication connection failure|Connection refused|Incompatible versions"
    r"|Unexpected message received|Insane message length|in standby mode",
    re.IGNORECASE,
)
_TRY_AGAIN = "Check `scontrol ping`, and try again when the controller answers."
_NO_SLURM = (
    "Run clusterq on a login node, or start a private Slurm here: "
    'clusterq sandbox up && eval "$(clusterq sandbox env)"'
)


class SlurmRefused(ClusterqError):
    """Slurm answered, and the answer was no."""


class SlurmAbsent(SlurmUnreachable):
    """No request can have been sent."""


def timeout_seconds() -> int:
    """Return how long one call may take."""
    given = os.environ.get("CLUSTERQ_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    if not re.fullmatch(r"[1-9][0-9]{0,4}", given):
        raise BadInput(f"CLUSTERQ_TIMEOUT is {given}.", "Set it to a whole number of seconds, such as 60.")
    return int(given)


def timed_out(program: str, seconds: float) -> SlurmUnreachable:
    fix = (
        "Check `scontrol ping`. If the controller is only slow, allow it more seconds with CLUSTERQ_TIMEOUT."
    )
    return SlurmUnreachable(f"Slurm did not answer {program} within {seconds:.0f} s.", fix)


def chosen_cluster() -> str | None:
    """Return the cluster that Slurm's commands are sent to, where one login node serves several."""
    return os.environ.get("SLURM_CLUSTERS") or None


def destination() -> tuple[str | None, ...]:
    """Return a cache key that differs wherever Slurm's commands would reach another controller."""
    return os.environ.get("SLURM_CONF"), chosen_cluster()


def choose_cluster(name: str) -> None:
    """Send Slurm's commands to this cluster for the rest of this process."""
    os.environ["SLURM_CLUSTERS"] = name


def run(
    *argv: str, environ: Mapping[str, str] | None = None, stdin: bytes = b""
) -> subprocess.CompletedProcess[str]:
    """Run one command. `environ` is for sbatch, which hands its environment on to the job."""
    require_slurm(argv[0])
    timeout = timeout_seconds()
    try:
        raw = subprocess.run(
            argv, input=stdin, capture_output=True, timeout=timeout, env=environ or _query_environ()
        )
    except subprocess.TimeoutExpired as error:
        raise timed_out(argv[0], timeout) from error
    # Job names are not always UTF-8.
    stdout, stderr = raw.stdout.decode(errors="replace"), raw.stderr.decode(errors="replace")
    if raw.returncode == 0:
        return subprocess.CompletedProcess(argv, 0, stdout, stderr)
    reason = _reason(stderr or stdout) or f"{argv[0]} ended with status {raw.returncode}"
    if "configuration source" in stderr:
        raise SlurmAbsent("Slurm is installed here, but no cluster is configured.", _NO_SLURM)
    if _UNREACHABLE.search(stderr + stdout):
        raise SlurmUnreachable(f"Slurm cannot be reached: {reason}.", _TRY_AGAIN)
    raise SlurmRefused(f"Slurm refused: {reason}.")


def sacct(*options: str) -> str:
    """Return what sacct prints. Unlike the other commands, it does not read SLURM_CLUSTERS."""
    if cluster := chosen_cluster():
        options = (*options, f"--clusters={cluster}")
    return run("sacct", *options).stdout


def require_slurm(program: str) -> None:
    if not shutil.which(program):
        raise SlurmAbsent(f"Slurm cannot be reached: {program} is not on PATH.", _NO_SLURM)
    # The commands would wait a minute for the file to appear.
    config = os.environ.get("SLURM_CONF")
    if config and not Path(config).exists():
        raise SlurmAbsent(
            f"Slurm cannot be reached: SLURM_CONF names {config}, which does not exist.",
            "Unset SLURM_CONF or, if it is the sandbox's, run `clusterq sandbox up`.",
        )


def _query_environ() -> dict[str, str]:
    environ = {name: value for name, value in os.environ.items() if not name.startswith(_OUTPUT_SETTINGS)}
    return environ | {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}


def _reason(output: str) -> str:
    """Return a command's complaints on one line, each once and without its prefix."""
    reasons = []
    for line in output.splitlines():
        reason = re.sub(r"^(\w+: )?(error|fatal): ", "", line).strip(" .")
        if reason:
            reasons.append(reason)
    return "; ".join(dict.fromkeys(reasons))
