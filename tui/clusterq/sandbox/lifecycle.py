"""Starting and stopping the sandbox."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from clusterq.base.errors import BadInput, SlurmUnreachable
from clusterq.base.folders import state_dir
from clusterq.sandbox import reaper
from clusterq.sandbox.install import WRAPPERS_MARK, find_slurm
from clusterq.sandbox.layout import CONTROLLER, NODES, Layout, require_plain_path
from clusterq.sandbox.loopback import free_ports, loopback_binding
from clusterq.sandbox.processes import Processes
from clusterq.slurm.jobs import current_user

_START_SECONDS = 60
_DRAIN_SECONDS = 15


def default_folder() -> Path:
    # Login nodes share a home, and each has its own processes.
    return Path(
        os.environ.get("CLUSTERQ_SANDBOX") or state_dir() / f"sandbox-{socket.gethostname()}"
    ).absolute()


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes = Processes(folder)

    def environ(self) -> dict[str, str]:
        """What points Slurm's commands, and so clusterq, at this sandbox."""
        own = str(self.folder / "bin")
        path = os.pathsep.join([own, *(folder for folder in os.get_exec_path() if folder != own)])
        return {"SLURM_CONF": str(self.folder / f"{CONTROLLER}.conf"), "PATH": path}

    def is_up(self) -> bool:
        return len(self.processes.daemons()) >= 2 * (len(NODES) + 1)

    def up(self, say: Callable[[str], None]) -> None:
        require_plain_path(self.folder)
        with self._lock():
            if self.is_up():
                return
            self._stop()
            slurm = find_slurm(say)
            address, preload = loopback_binding(say)
            self.folder.mkdir(mode=0o700)
            # Only this user can reach the sockets, so nobody else can get a credential and run jobs.
            self._sockets().mkdir(mode=0o700)
            ports = free_ports(address, len(NODES) + 1)
            layout = Layout(self.folder, self._sockets(), slurm, address, ports, slurm.environ | preload)
            try:
                layout.write()
                self._start(layout)
                self._wait_for_nodes()
            except BaseException:
                self.processes.end_all()
                raise

    def down(self) -> None:
        with self._lock():
            self._stop()

    def _lock(self) -> FileLock:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(f"{self.folder}.lock")

    def _sockets(self) -> Path:
        # A socket's path holds 107 bytes at most, which a home folder can exceed.
        name = hashlib.sha256(bytes(self.folder)).hexdigest()[:12]
        short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 40 else "/tmp"
        return self.folder / "sockets" if len(bytes(self.folder)) < 56 else Path(short, f"clusterq-{name}")

    def _start(self, layout: Layout) -> None:
        programs = layout.slurm.programs
        for daemon in (CONTROLLER, *(node for node, _, _ in NODES)):
            files = {
                "key-file": self.folder / "munge.key",
                "socket": layout.munge_socket(daemon),
                "pid-file": self.folder / f"run/munged-{daemon}.pid",
                "log-file": self.folder / f"log/munged-{daemon}.log",
                "seed-file": self.folder / f"state/munged-{daemon}.seed",
            }
            # --force: munged wants its socket open to every user, and here it must not be.
            options = ["--force", *(f"--{name}={path}" for name, path in files.items())]
            self._run_daemon(layout, daemon, programs["munged"], options)
        self._run_daemon(layout, CONTROLLER, programs["slurmctld"], [])
        stepd = ["-d", str(programs["slurmstepd"])] if "slurmstepd" in programs else []
        for node, _, _ in NODES:
            self._run_daemon(layout, node, programs["slurmd"], ["-N", node, *stepd])

    def _run_daemon(self, layout: Layout, daemon: str, program: Path, options: list[str]) -> None:
        # Nothing else of the caller's environment: it may name a site's cluster, or hold tokens.
        environ = {"PATH": os.defpath, "SLURM_CONF": str(layout.config_path(daemon))}
        under_reaper = [sys.executable, "-I", "-S", reaper.__file__, json.dumps(environ | layout.environ)]
        log = self.folder / "log/start.log"
        with log.open("ab") as output:
            result = subprocess.run(
                [*under_reaper, program, *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_START_SECONDS,
                preexec_fn=self.processes.join,
            )
        if result.returncode:
            raise SlurmUnreachable(f"The sandbox's {program.name} did not start.", f"See {log}.")

    def _wait_for_nodes(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._ask("sinfo", "--noheader", "--partition=all", "--states=idle", "--format=%D") != str(
            len(NODES)
        ):
            if time.monotonic() > deadline:
                raise SlurmUnreachable("The sandbox's nodes did not come up.", f"See {self.folder / 'log'}.")
            time.sleep(0.1)

    def _ask(self, command: str, *arguments: str) -> str:
        try:
            argv = [str(self.folder / "bin" / command), *arguments]
            return subprocess.run(argv, env={}, capture_output=True, text=True, timeout=3).stdout.strip()
        except (OSError, subprocess.TimeoutExpired):
            return ""

    def _stop(self) -> None:
        if self.processes.daemons():
            # Jobs that are cancelled first get to record how they ended.
            self._ask("scancel", f"--user={current_user()}")
            deadline = time.monotonic() + _DRAIN_SECONDS
            while self._ask("squeue", "--noheader", "--format=%i") and time.monotonic() < deadline:
                time.sleep(0.2)
        self.processes.end_all()
        if (
            self.folder.exists()
            and any(self.folder.iterdir())
            and not (self.folder / "bin" / WRAPPERS_MARK).exists()
        ):
            raise BadInput(
                f"{self.folder} holds files and is no sandbox.", "Set CLUSTERQ_SANDBOX to a new folder."
            )
        shutil.rmtree(self._sockets(), ignore_errors=True)
        shutil.rmtree(self.folder, ignore_errors=True)
