"""What a launcher has to say about itself.

Every job is one srun step, whose tasks each run a few lines of shell. A launcher writes those lines. Either a task
is a rank itself, or there is one task on each node, and it runs a tool that starts the node's ranks.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from clusterq.plan.script.shell import RUN_DIR
from clusterq_ptq.spec import run_files

# The part of the payload that starts a tool where a few lines of shell would not do.
HELPER_PACKAGE = "clusterq_launch"
HELPER_COPY = f"{RUN_DIR}/{run_files.PAYLOAD}/{HELPER_PACKAGE}"
LOG_FOLDER = f"{RUN_DIR}/{run_files.RANK_LOGS}"

LABEL_TORCHRUN_LINES = 'export TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE="[rank\\${rank}]:"'

# nproc sees the task's CPUs where Slurm confines it, and the whole node where it does not.
COUNT_CPUS = """\
cpus=$(nproc)
((cpus <= ${SLURM_CPUS_PER_TASK:-cpus})) || cpus=$SLURM_CPUS_PER_TASK"""


@dataclass(frozen=True)
class TaskSettings:
    """What a launcher is told about the job."""

    # Shell words, since the numbers may be known only on the node.
    ranks_per_node: str
    gpus_per_node: str
    # None leaves the tool's own limit.
    rendezvous_seconds: int | None
    # The shell word that stands for the user's options for the tool, if there are any.
    flags: str


@dataclass(frozen=True)
class TaskShell:
    """The shell of one task. It stands between single quotes, so it cannot hold any.

    It gets the program and its arguments as "$@", and the meeting place as MASTER_ADDR and MASTER_PORT.
    """

    setup: str
    command: str


@dataclass(frozen=True)
class Launcher:
    name: str
    task_shell: Callable[[TaskSettings], TaskShell]
    # True for a tool of this name that runs once on each node. False if each Slurm task is a rank.
    starts_ranks: bool
    # The Python package that brings the tool.
    package: str | None = None
    # A shell runs a script that has no #! line by itself. A tool that calls exec cannot.
    needs_shebang: bool = False
    # The program is a driver on the first node, which hands work to the others itself.
    runs_program_once: bool = False
    # Its shell calls `helper_command`.
    has_helper: bool = False
    # What the batch shell sets for it: variables, over which the plan's own win, and any other lines.
    variables: Mapping[str, str] = field(default_factory=dict)
    batch_shell: str = ""
    # The names of the tool's options that follow from the job, as `flag_name` gives them, with spaces between.
    settled_flags: str = ""
    # All the options that a user may give it, if they are few.
    known_flags: str = ""
    # Otherwise the files of its package that declare them, since they differ between its releases.
    option_files: tuple[str, ...] = ()


def flag_name(flag: str) -> str:
    """Return `config-file` for `--config_file=a.yaml`. The tools take either spelling."""
    return flag.partition("=")[0].lstrip("-").replace("_", "-")


def join_option_values(words: Any) -> Any:
    """Return `--config_file a.yaml` as one item, where it was typed as two words."""
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        return words
    options: list[str] = []
    for word in words:
        if options and re.fullmatch(r"--[\w-]+", options[-1]) and not word.startswith("-"):
            options[-1] += f"={word}"
        else:
            options.append(word)
    return options


def place_ranks(settings: TaskSettings) -> str:
    """Return the lines that set $ranks, say which ranks this node has, and share its CPUs among them."""
    return f"""\
ranks={settings.ranks_per_node}
echo "clusterq: ranks $((SLURM_NODEID * ranks))-$(((SLURM_NODEID + 1) * ranks - 1)) on $SLURMD_NODENAME"
{COUNT_CPUS}
export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-$((cpus > ranks ? cpus / ranks : 1))}}"""


def helper_command(tool: str, count: str, settings: TaskSettings, *own_flags: str) -> str:
    """Return the command that runs the helper's module for a tool."""
    words = [f'python3 -B "{HELPER_COPY}"', tool, f'"{LOG_FOLDER}"', count, *own_flags, settings.flags]
    return " ".join([*filter(None, words), '-- "$@"'])
