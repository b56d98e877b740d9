"""How the user, and nobody else, reaches a job's server: its port, its key, and the ssh tunnel.

Loopback is open to everyone on the node, so each server asks for the key. That is in no command line and no log.
"""

import getpass
import json
import os
import secrets
import shlex
import socket
from pathlib import Path

from clusterq_ptq.spec import run_files
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.servers import LOOPBACK
from clusterq_ptq.use.environment import run_folder


def listen(host: str, port: int | None) -> socket.socket:
    """Return a socket that listens on that port, or on a free one."""
    try:
        return socket.create_server((host, port or 0))
    except OSError as error:
        where = f"{host}, port {port}" if port else host
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise JobRefused(
            f"Cannot listen on {where}: {reason}.", "Leave out the plan's port and host."
        ) from error


def free_port(host: str, port: int | None) -> int:
    """Return a port for a server that opens its own socket."""
    with listen(host, port) as probe:
        return int(probe.getsockname()[1])


def key() -> str:
    """Return the key, which only the user can read. A requeued job keeps it, so that clients go on working."""
    descriptor = os.open(_key_file(), os.O_RDWR | os.O_CREAT, 0o600)
    with os.fdopen(descriptor, "r+") as file:
        text = file.read().strip()
        if not text:
            text = secrets.token_hex(20)
            file.write(f"{text}\n")
    return text


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def announce(headline: str, host: str, port: int, port_at_home: int, path: str = "/") -> None:
    """Say in the log how to reach the server, and record the same for the app."""
    user = os.environ.get("SLURM_JOB_USER") or getpass.getuser()
    login = f"{user}@{os.environ.get('SLURM_SUBMIT_HOST', 'LOGIN_NODE')}"
    if host in (LOOPBACK, "localhost"):
        tunnel = f"ssh -N -L {port_at_home}:{LOOPBACK}:{port} -J {login} {user}@{node_name()}"
    else:
        tunnel = f"ssh -N -L {port_at_home}:{node_name() if host == '0.0.0.0' else host}:{port} {login}"
    address = f"http://localhost:{port_at_home}{path}"
    record = {
        "format": 1,
        "restarts": int(os.environ.get("SLURM_RESTART_COUNT", "0")),
        "host": node_name(),
        "port": port,
        "tunnel": tunnel,
        "address": address,
    }
    draft = run_folder() / f".{run_files.SERVER}"
    draft.write_text(json.dumps(record, indent=2) + "\n")
    draft.replace(run_folder() / run_files.SERVER)
    print(
        f"clusterq: {headline}\n"
        f"clusterq: on your own machine: {tunnel}\n"
        f"clusterq: the address is then {address}\n"
        f"clusterq: every request needs the key: cat {shlex.quote(str(_key_file()))}",
        flush=True,
    )


def _key_file() -> Path:
    return run_folder() / run_files.API_KEY
