"""DeepSpeed's launcher for one node.

The `deepspeed` command logs in to each node to start this launcher there. Slurm has done that part, so there is no
ssh, no pdsh and no hostfile.
"""

from __future__ import annotations

import base64
import json
import logging
import os
import re
import runpy
import sys
from contextlib import suppress
from pathlib import Path

from clusterq_launch.task import Task, name_process, own_command

_PYTHON = re.compile(r"python[\d.]*")
_DECLARED = re.compile(r"""["'](--local[_-]rank)=?["']""")
# The option may be declared in another module, or by a library that reads a function's signature or a dataclass.
_READ = re.compile(r"\b(args|opts?|FLAGS)\.local_rank\b|def main\([^)]*\blocal_rank\b")
_ASSIGNED = re.compile(r"\.local_rank\s*=[^=]")
# The ranks get Slurm's GPUs back, and their command is the user's, whose arguments do not belong in the log.
_MISLEADING = re.compile(r"Setting CUDA_VISIBLE_DEVICES=|process \d+ spawned with command")
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)")


def main(arguments: list[str]) -> None:
    task = Task.from_arguments(arguments)
    name_process("clusterq-launch")
    _read_environment_files()
    os.environ["LOCAL_WORLD_SIZE"] = str(task.count)
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        os.environ["CLUSTERQ_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]

    program = list(task.program)
    if option := local_rank_option(task):
        place, name = option
        # Each rank adds its number.
        program.insert(place, f"{name}=")
        os.environ["CLUSTERQ_LOCAL_RANK_AT"] = str(place)

    world = {f"node-{node}": list(range(task.count)) for node in range(task.nodes)}
    sys.argv[1:] = [
        *task.flags_without("local-rank", "no-local-rank"),
        f"--world_info={base64.urlsafe_b64encode(json.dumps(world).encode()).decode()}",
        f"--node_rank={task.node}",
        f"--master_addr={task.head_address}",
        f"--master_port={task.head_port}",
        "--no_python",
        "--no_local_rank",
        *own_command("labelled", "-I", "-S", "-B"),
        *program,
    ]
    logging.getLogger("DeepSpeed").addFilter(lambda record: not _MISLEADING.match(record.getMessage()))
    runpy.run_module("deepspeed.launcher.launch", run_name="__main__")


def local_rank_option(task: Task) -> tuple[int, str] | None:
    """Return where the program takes `--local_rank`, and how it spells it, or None if it does not take it.

    DeepSpeed gives it to every program. Those written for it need it, and most others would refuse it.
    """
    if task.value_of("no-local-rank") is not None:
        return None
    place, source = _python_source(task.program)
    if declared := _DECLARED.search(source):
        return place, declared[1]
    is_read = _READ.search(source) and not _ASSIGNED.search(source)
    if is_read or task.value_of("local-rank") is not None:
        return place, "--local_rank"
    return None


def _python_source(program: list[str]) -> tuple[int, str]:
    """Return the place of the program's first own argument, and the text of its script or module."""
    for index, word in enumerate(program):
        is_module = index > 0 and program[index - 1] == "-m"
        if is_module and any(_PYTHON.fullmatch(Path(before).name) for before in program[:index]):
            stem = word.replace(".", "/")
            folders = [Path(folder) for folder in ["", *sys.path]]
            files = [folder / name for folder in folders for name in (f"{stem}.py", f"{stem}/__main__.py")]
        elif word.endswith(".py"):
            files = [Path(word)]
        else:
            continue
        for file in files:
            with suppress(OSError):
                return index + 1, file.read_text(errors="replace")
        return index + 1, ""
    return len(program), ""


def _read_environment_files() -> None:
    """Set the variables of .deepspeed_env, as `deepspeed` does on several nodes.

    The job's own values win: accelerate leaves whole environments of earlier jobs in that file.
    """
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    values = {}
    for folder in (os.path.expanduser("~"), "."):
        with suppress(OSError):
            for line in Path(folder, name).read_text(errors="replace").splitlines():
                if variable := _VARIABLE.fullmatch(line.strip()):
                    values[variable[1]] = variable[2].strip("\"'")
    for variable_name, value in values.items():
        os.environ.setdefault(variable_name, value)
