"""The sandbox's cluster, and the files that describe it to Slurm."""

import os
import secrets
import shlex
from dataclasses import dataclass
from pathlib import Path

from clusterq.base.errors import SlurmUnreachable
from clusterq.sandbox.install import CLIENTS, WRAPPERS_MARK, Installation
from clusterq.sandbox.loopback import INTERFACES, confine_python
from clusterq.sandbox.processes import Processes
from clusterq.slurm.jobs import current_user

CONTROLLER = "slurm"
# Name, GPU type and count.
NODES = (("h100-1", "h100", 2), ("h100-2", "h100", 2), ("a100-1", "a100", 4))

_SYSTEM_PATH = "PATH=/usr/bin:/bin"
# A step inherits these from its batch script, which may have put something in front since.
_PREPEND_FOLDER = """\
prepend() {
    case $2 in
        "$folder"*) ;;
        *) printf 'export %s=%s\\n' "$1" "$folder${2:+$3$2}" ;;
    esac
}
prepend PYTHONPATH "$PYTHONPATH" :
prepend APPTAINER_BIND "$APPTAINER_BIND" ,
[ -z "$APPTAINERENV_PYTHONPATH" ] || prepend APPTAINERENV_PYTHONPATH "$APPTAINERENV_PYTHONPATH" :"""


@dataclass(frozen=True)
class Layout:
    folder: Path
    sockets: Path
    slurm: Installation
    address: str
    ports: list[int]
    # What every Slurm program needs in its environment.
    environ: dict[str, str]

    def config_path(self, daemon: str) -> Path:
        return self.folder / f"{daemon}.conf"

    def munge_socket(self, daemon: str) -> Path:
        return self.sockets / f"{daemon}.munge"

    def write(self) -> None:
        for name in ("bin", "dev", "log", "run", "state"):
            (self.folder / name).mkdir()
        for node, _, _ in NODES:
            (self.sockets / node).mkdir()
        (self.folder / "bin" / WRAPPERS_MARK).touch()
        key = self.folder / "munge.key"
        key.touch(mode=0o600)
        key.write_bytes(secrets.token_bytes(128))
        shared = self._shared_config()
        # Nodes that shared one munged would take each other's job credential for a replay.
        for daemon in (CONTROLLER, *(node for node, _, _ in NODES)):
            self.config_path(daemon).write_text(f"{shared}AuthInfo=socket={self.munge_socket(daemon)}\n")
        self._write_placeholder_gpus()
        (self.folder / "cgroup.conf").write_text(f"CgroupPlugin={self._cgroup_plugin()}\n")
        (self.folder / "plugstack.conf").touch()
        self._write_task_hooks()
        self._write_wrappers()

    def _shared_config(self) -> str:
        folder = self.folder
        settings = {
            "ClusterName": "sandbox",
            "SlurmctldHost": f"localhost({self.address})",
            "SlurmctldPort": self.ports[0],
            "SlurmUser": current_user(),
            "SlurmdUser": current_user(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "PluginDir": self.slurm.plugin_dir,
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": self.sockets / "%n",
            "SlurmctldPidFile": folder / "run/slurmctld.pid",
            "SlurmdPidFile": folder / "run/%n.pid",
            "SlurmctldLogFile": folder / "log/slurmctld.log",
            "SlurmdLogFile": folder / "log/%n.log",
            "DebugFlags": "NO_CONF_HASH",
            # Never proctrack/linuxproc: when a step fails early, it kills every process of the user.
            "ProctrackType": "proctrack/pgid",
            "TaskProlog": folder / "task-prolog",
            "TaskEpilog": folder / "task-epilog",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=2,bf_interval=5",
            "SlurmdParameters": "config_overrides",
            "GresTypes": "gpu",
            "DefMemPerCPU": 1000,
            "KillWait": 10,
            "ReturnToService": 2,
            "MaxJobCount": 60000,
            # The script's port comes from the job id, and sandboxes share the machine's ports.
            "FirstJobId": 1000 + secrets.randbelow(8000),
        }
        lines = [f"{key}={value}" for key, value in settings.items() if value]
        lines += [
            f"NodeName={node} NodeAddr={self.address} Port={port} CPUs=16 RealMemory=64000 "
            f"Gres=gpu:{gpu}:{count} Features={gpu}"
            for (node, gpu, count), port in zip(NODES, self.ports[1:], strict=True)
        ]
        lines += [
            "PartitionName=gpu Nodes=h100-[1-2] Default=YES MaxTime=04:00:00",
            "PartitionName=all Nodes=ALL MaxTime=1-00:00:00",
        ]
        return "\n".join(lines) + "\n"

    def _write_placeholder_gpus(self) -> None:
        """Slurm takes any numbered device file for a GPU, and accounts for it as for a real one."""
        for index in range(max(count for _, _, count in NODES)):
            (self.folder / f"dev/gpu{index}").symlink_to(os.devnull)
        lines = [
            f"NodeName={node} Name=gpu Type={gpu} File={self.folder}/dev/gpu[0-{count - 1}]\n"
            for node, gpu, count in NODES
        ]
        (self.folder / "gres.conf").write_text("".join(lines))

    def _cgroup_plugin(self) -> str:
        if self.slurm.version() >= (24, 5):
            return "disabled"
        # Older releases must load one. That for v1 does nothing until it is used; that for v2 needs systemd.
        return "cgroup/v1"

    def _write_task_hooks(self) -> None:
        """Slurm runs these around every task and batch script, and obeys the prolog's `export` lines."""
        processes = Processes(self.folder)
        python = self.folder / "python"
        confine_python(python)
        prolog = [processes.marking_shell()]
        prolog += [f"echo export {name}={value}" for name, value in INTERFACES.items()]
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts, as the nodes should be.
        prolog.append('echo export NCCL_HOSTID="$SLURMD_NODENAME"')
        prolog.append(f"folder={shlex.quote(str(python))}")
        prolog.append(_PREPEND_FOLDER)
        _write_script(self.folder / "task-prolog", [_SYSTEM_PATH, *prolog])
        _write_script(self.folder / "task-epilog", [_SYSTEM_PATH, processes.sweeping_shell()])

    def _write_wrappers(self) -> None:
        """Commands that reach this cluster and no other, whatever the caller's environment says."""
        environ = self.environ | {"SLURM_CONF": str(self.config_path(CONTROLLER))}
        lines = []
        for name, value in environ.items():
            inherited = f"${{{name}:+:${name}}}" if name == "LD_LIBRARY_PATH" else ""
            lines.append(f"export {name}={shlex.quote(value)}{inherited}")
        # Jobs inherit this. The nodes claim more CPUs than they share.
        lines.append(
            f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{max(len(os.sched_getaffinity(0)) // 4, 1)}}}"
        )
        for name in set(CLIENTS) & self.slurm.programs.keys():
            program = shlex.quote(str(self.slurm.programs[name]))
            _write_script(self.folder / "bin" / name, [*lines, f'exec {program} "$@"'])


def _write_script(path: Path, lines: list[str]) -> None:
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)


def require_plain_path(folder: Path) -> None:
    if any(character in str(folder) for character in " \t\n,:#%\\\"'"):
        raise SlurmUnreachable(
            f"Slurm's configuration cannot hold the path {folder}.",
            "Set CLUSTERQ_SANDBOX to a folder without spaces or punctuation.",
        )
