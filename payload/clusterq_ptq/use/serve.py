"""`python -m clusterq_ptq.use.serve`: says how to reach the server, and then becomes vLLM."""

import os
import sys
from pathlib import Path

from clusterq_ptq.spec.declaration import parse_arguments
from clusterq_ptq.spec.export_jobs import ServeSettings
from clusterq_ptq.use import access
from clusterq_ptq.use.environment import exit_status_of, gpu_count, program_environment
from clusterq_ptq.use.key_guard import KEY_VARIABLE, KeyGuard

_PORT_AT_HOME = 8000


def serve() -> None:
    settings = ServeSettings(**parse_arguments(ServeSettings, f"python -m {__package__}.serve", None))
    port = access.free_port(settings.host, settings.port)
    environment = program_environment() | {KEY_VARIABLE: access.key()}
    headline = f"serving {_name(settings)} on {access.node_name()}, port {port}, once vLLM has started."
    access.announce(headline, settings.host, port, _PORT_AT_HOME, "/v1")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *vllm_arguments(settings, port)]
    os.execve(sys.executable, command, environment)


def vllm_arguments(settings: ServeSettings, port: int) -> list[str]:
    """Return what follows `vllm`. The user's own flags come last, and so win."""
    arguments = [
        "serve",
        settings.model,
        f"--served-model-name={_name(settings)}",
        f"--host={settings.host}",
        f"--port={port}",
        f"--tensor-parallel-size={gpu_count()}",
        f"--middleware={KeyGuard.__module__}.{KeyGuard.__name__}",
    ]
    if settings.trust_remote_code:
        arguments.append("--trust-remote-code")
    return arguments + settings.flags


def _name(settings: ServeSettings) -> str:
    return Path(settings.model).name


if __name__ == "__main__":
    sys.exit(exit_status_of(serve))
