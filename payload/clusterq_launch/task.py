"""What every launcher is told about its node, and how it starts more of this package."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

# Slurm and DeepSpeed send these to every process of the job, and they are meant for the program.
PROGRAMS_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Task:
    # The ranks of this node, or under Ray its GPUs.
    count: int
    # The user's options for the launcher, each as one word.
    flags: list[str]
    program: list[str]
    node: int
    nodes: int
    head_address: str
    head_port: int
    # Where the launcher may keep logs.
    log_folder: Path

    @classmethod
    def from_arguments(cls, arguments: list[str]) -> Task:
        """Read `LOG_FOLDER COUNT FLAG... -- PROGRAM...`, and the job's variables."""
        log_folder, count, *rest = arguments
        dashes = rest.index("--")
        return cls(
            count=int(count),
            flags=rest[:dashes],
            program=rest[dashes + 1 :],
            node=int(os.environ["SLURM_NODEID"]),
            nodes=int(os.environ["SLURM_JOB_NUM_NODES"]),
            head_address=os.environ["MASTER_ADDR"],
            head_port=int(os.environ["MASTER_PORT"]),
            log_folder=Path(log_folder),
        )

    def value_of(self, name: str) -> str | None:
        """Return the value of the user's last flag of this name, which is empty for a switch."""
        values = [flag.partition("=")[2] for flag in self.flags if flag_name(flag) == name]
        return values[-1] if values else None

    def flags_without(self, *names: str) -> list[str]:
        return [flag for flag in self.flags if flag_name(flag) not in names]


def flag_name(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-").replace("_", "-")


def own_command(tool: str, *python_options: str) -> list[str]:
    """Return the command that runs a module of this package."""
    return [sys.executable, *python_options, str(Path(__file__).parent), tool]


def name_process(name: str) -> None:
    """Set the name by which the job's shell knows that a warning signal is not for this process."""
    Path("/proc/self/comm").write_text(name)


def say(message: str) -> None:
    sys.stderr.write(f"clusterq: {message}\n")
    sys.stderr.flush()
