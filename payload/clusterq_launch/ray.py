"""One node of a Ray cluster that lives as long as its driver.

The first node starts the head, waits for the others, and runs the program once. The others join, and leave when the
head's port closes. The driver's status is the job's.
"""

from __future__ import annotations

import importlib.metadata
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from clusterq_launch import ray_address
from clusterq_launch.labelled import run_labelled
from clusterq_launch.task import Task, name_process, own_command, say

_FIRST_WITH_TOKENS = (2, 52)
_POLL_SECONDS = 0.5
# After a failure srun kills the other nodes' tasks, which first have to clear up.
_LEAVE_SECONDS = 3


def main(arguments: list[str]) -> None:
    task = Task.from_arguments(arguments)
    name_process("clusterq-launch")
    _require_authentication()
    head = ray_address.of_head(task), task.head_port
    os.environ["RAY_ADDRESS"] = ray_address.with_port(*head)
    if ray_address.is_one_machine(task):
        os.environ[ray_address.SPANS_MACHINES] = "0"
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)

    if task.node > 0:
        # srun ends with the highest status of its tasks, which should be the head's.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # If the head never comes, its task fails, and srun ends this one.
    while task.node > 0 and not _is_open(head):
        time.sleep(_POLL_SECONDS)
    # The keeper ends Ray's processes once its input closes, which it does however this process ends.
    keeper = subprocess.Popen(
        [*own_command("ray_keeper", "-B"), *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    with keeper:
        assert keeper.stdout
        if not keeper.stdout.readline():
            sys.exit(1)
        status = _drive(task) if task.node == 0 else _work(head)
    if status and task.node == 0 and task.nodes > 1:
        time.sleep(_LEAVE_SECONDS)
    sys.exit(status)


def _require_authentication() -> None:
    """Refuse a Ray that would ignore the token, and so run code for anyone who can reach the node."""
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        sys.exit("ModuleNotFoundError: No module named 'ray'")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < _FIRST_WITH_TOKENS and os.environ.get("RAY_AUTH_MODE") == "token":
        sys.exit(f"clusterq: Ray {version} has no token authentication")


def _drive(task: Task) -> int:
    if subprocess.run([*own_command("ray_nodes", "-B"), str(task.nodes)]).returncode:
        say("Ray did not start on every node")
        return 1
    del os.environ["MASTER_PORT"]
    return run_labelled(0, task.program, os.environ)


def _work(head: tuple[str, int]) -> int:
    # In a preemption every task gets SIGTERM, and the driver may still be saving.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while _is_open(head) is not False:
        time.sleep(_POLL_SECONDS)
    return 0


def _is_open(head: tuple[str, int]) -> bool | None:
    """Return whether the head's port is open, or None if the network does not tell."""
    with suppress(OSError):
        try:
            socket.create_connection(head, timeout=5).close()
        except ConnectionRefusedError:
            return False
        return True
    return None
