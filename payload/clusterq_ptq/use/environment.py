"""What these jobs read from their environment, and what they hand on to the program that they start."""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path

from clusterq_ptq.spec.errors import ERROR_PREFIX, JobError, JobRefused

# The program starts ranks of its own, and must not take itself for one of ours.
_RANK_VARIABLES = "RANK LOCAL_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
# vLLM's workers would otherwise meet on the node's network address, where anyone could reach them.
_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def run_folder() -> Path:
    return Path(os.environ.get("CLUSTERQ_RUN_DIR", ".")).absolute()


def gpu_count() -> int:
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 1))


def program_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
    return inherited | _ON_LOOPBACK


def take_program_environment() -> None:
    """Give that environment to this process, which runs the program itself."""
    environment = program_environment()
    os.environ.clear()
    os.environ.update(environment)


def require_module(name: str) -> None:
    """Refuse an environment without this module. The login node cannot look into an image or a module's Python."""
    if not importlib.util.find_spec(name):
        raise JobRefused(f"{sys.executable} lacks {name}.", f"Install it there, or add --package {name}.")


def exit_status_of(job: Callable[[], None]) -> int:
    try:
        job()
    except JobError as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        return error.exit_status
    return 0
