"""Starts Ray on this node with what Slurm gave the job, and at the end leaves nothing of it.

`ray stop` would end every Ray of this user on the node. Instead this process adopts whatever Ray starts, and kills
just those. It prints one line when Ray is up, and stops it when its input closes.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from clusterq_launch import ray_address
from clusterq_launch.task import PROGRAMS_SIGNALS, Task, name_process, own_command, say

_PR_SET_CHILD_SUBREAPER = 36
_MIB = 2**20
# A socket's path has 107 bytes, of which Ray's own folders and names take up to 67.
_MAX_FOLDER_BYTES = 40
_OBJECT_STORE_SHARE = 0.3
_MIN_OBJECT_STORE_BYTES = 80 * _MIB
_MAX_OBJECT_STORE_BYTES = 200 * 10**9
_HEAD_ONLY = ("include-dashboard", "dashboard-host", "dashboard-port", "system-config")
_KEPT_LOGS = ("raylet.*", "gcs_server.*", "*agent.log", "worker-*.err")
_MAX_KEPT_LOGS = 40
_KEPT_BYTES = 128 * 1024
_KILL_SECONDS = 20


def main(arguments: list[str]) -> None:
    task = Task.from_arguments(arguments)
    name_process("clusterq-ray")
    # It is the head's port, and of no use to a process group among the workers.
    del os.environ["MASTER_PORT"]
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in PROGRAMS_SIGNALS:
        signal.signal(number, lambda *_: None)
    # Ray's processes inherit this, and so outlive a warning that is sent to the whole job.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    with ExitStack() as cleanup:
        folder = _private_folder(cleanup)
        cleanup.callback(_keep_logs, folder, task)
        cleanup.callback(_kill_descendants)
        if _start(task, folder):
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            os.write(1, b"up\n")
            sys.stdin.read()


def _start(task: Task, folder: Path) -> bool:
    # It prints a page of advice, which would be wrong here. Its daemons would keep a pipe open.
    with (folder / "start.log").open("w+", errors="replace") as log:
        command = [*own_command("ray_start", "-B"), *start_options(task, folder)]
        started = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if started.returncode:
            log.seek(0)
            sys.stderr.write(log.read())
            say(f"Ray did not start on {os.environ['SLURMD_NODENAME']}")
    return started.returncode == 0


def start_options(task: Task, folder: Path) -> list[str]:
    """Return the options of `ray start`. The user's come last, and so win."""
    cpus = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"])
    options = [
        f"--temp-dir={folder}",
        f"--node-name={os.environ['SLURMD_NODENAME']}",
        f"--num-cpus={cpus}",
        f"--num-gpus={task.count}",
        *_memory_options(task, cpus),
        # The kernel chooses each port. Ray's own choices are the same for every job on the node.
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
    ]
    if address := ray_address.of_this_node(task):
        options.append(f"--node-ip-address={address}")
    if task.node > 0:
        return [*options, f"--address={os.environ['RAY_ADDRESS']}", *task.flags_without(*_HEAD_ONLY)]
    options += ["--head", f"--port={task.head_port}", "--include-dashboard=false"]
    # With grpc, Ray would serve its remote clients on one fixed port. Without, it refuses this option.
    if importlib.util.find_spec("grpc"):
        options.append("--ray-client-server-port=0")
    return [*options, *task.flags]


def _memory_options(task: Task, cpus: int) -> list[str]:
    """Divide the job's memory between objects and tasks. Ray itself would count the whole node's."""
    counts = {"SLURM_MEM_PER_NODE": 1, "SLURM_MEM_PER_CPU": cpus, "SLURM_MEM_PER_GPU": task.count}
    granted = max(int(os.environ.get(name) or 0) * count for name, count in counts.items()) * _MIB
    if granted <= _MIB:  # A site that does not schedule memory gives every job 1 MiB.
        return []
    granted = min(granted, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    shared_memory = shutil.disk_usage("/dev/shm").free
    share = min(granted * _OBJECT_STORE_SHARE, shared_memory * 0.9, _MAX_OBJECT_STORE_BYTES)
    objects = int(task.value_of("object-store-memory") or max(share, _MIN_OBJECT_STORE_BYTES))
    return [f"--object-store-memory={objects}", f"--memory={max(granted - objects, _MIB)}"]


def _private_folder(cleanup: ExitStack) -> Path:
    """Make this job's folder for Ray's sockets, logs and spilled objects."""
    parent = os.environ.get("RAY_TMPDIR")
    if parent:
        Path(parent).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir=parent)).absolute()
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    if len(os.fsencode(folder)) <= _MAX_FOLDER_BYTES:
        return folder
    link = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"), "tmp")
    cleanup.callback(shutil.rmtree, link.parent, ignore_errors=True)
    link.symlink_to(folder)
    return link


def _kill_descendants() -> None:
    """Kill this process's children until it has none. Their own children become its children as they die."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    deadline = time.monotonic() + _KILL_SECONDS
    while (children := _living_children()) and time.monotonic() < deadline:
        for pid in children:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _living_children() -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            # A process whose main thread has ended shows as a zombie, while its other threads still hold children.
            is_gone = state == b"Z" and len(list((process / "task").iterdir())) == 1
            if int(parent) == os.getpid() and not is_gone:
                children.append(int(process.name))
    return children


def _keep_logs(folder: Path, task: Task) -> None:
    """Copy the ends of the logs that tell why Ray or a worker died, since the node's folder goes."""
    target = task.log_folder / f"ray-{os.environ['SLURM_JOB_ID']}-{os.environ['SLURMD_NODENAME']}"
    with suppress(OSError):
        target.mkdir(parents=True, exist_ok=True)
        logs = []
        for pattern in _KEPT_LOGS:
            matches = folder.glob(f"session_2*/logs/{pattern}")
            logs += sorted(matches, key=os.path.getmtime, reverse=True)
        for log in list(filter(os.path.getsize, logs))[:_MAX_KEPT_LOGS]:
            with log.open("rb") as file:
                file.seek(max(log.stat().st_size - _KEPT_BYTES, 0))
                (target / log.name).write_bytes(file.read())
