"""Which of the program's variables a shell beside it gets."""

import os
import re
from collections.abc import Mapping

from clusterq.slurm.jobs import Job
from clusterq.slurm.nodelist import expand_nodelist
from clusterq.slurm.sbatch import without_agent

# With these, a program that is started in the shell would join the job's world, or report as one of its ranks.
_OF_A_RANK = r"""
    (LOCAL_|NODE_|GROUP_|ROLE_|CROSS_)?RANK | (LOCAL_|GROUP_|ROLE_)?WORLD_SIZE | (LOCAL|CROSS)_SIZE | ROLE_NAME
    | MASTER_PORT | (TORCHELASTIC|PMIX?|OMPI_COMM_WORLD)_.*
    | CLUSTERQ_(STACKS|LOGS|FIRST_NODE|INSTALL|WARNED_FILE|BATCH_.*|AGENT_.*)
"""
# These describe the terminal and the shell that submitted the job.
_OF_A_SESSION = r"""
    TERM(INFO|CAP)? | COLORTERM | COLUMNS | LINES | DISPLAY | SSH_.* | TMUX(_PANE)? | STY | HOSTNAME
    | _ | SHLVL | (OLD)?PWD | PS1 | PROMPT_COMMAND | SHELLOPTS | BASHOPTS
"""
# Slurm sets these for the shell's own step, which has all of the job's GPUs on the node.
_OF_A_STEP = r"""
    _?SLURMD?_.* | SRUN_.* | (CUDA|ROCR|HIP)_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL | ZE_AFFINITY_MASK
"""
_LEFT_OUT = re.compile(f"{_OF_A_RANK} | {_OF_A_SESSION} | {_OF_A_STEP}", re.VERBOSE)
_OF_THE_ALLOCATION = re.compile(
    r"SLURM_(JOB_(?!GPUS).*|ARRAY_.*|SUBMIT_.*|CLUSTER_NAME|RESTART_COUNT|TMPDIR|CPUS_PER_TASK|GPUS_PER_NODE)"
)
_OF_THIS_TERMINAL = ("TERM", "TERMINFO", "COLORTERM")


def shell_variables(of_program: Mapping[str, str], job: Job, node: str) -> dict[str, str]:
    variables = {}
    for name, value in without_agent(of_program).items():
        if _OF_THE_ALLOCATION.fullmatch(name) or not _LEFT_OUT.fullmatch(name):
            variables[name] = value
    variables |= {name: os.environ[name] for name in _OF_THIS_TERMINAL if name in os.environ}
    # The shell's step has one node. An srun in it is to see the whole allocation, and not to wait for the job's steps.
    return variables | {
        "SLURM_JOB_NODELIST": job.nodelist,
        "SLURM_NODELIST": job.nodelist,
        "SLURM_JOB_NUM_NODES": str(job.nodes),
        "SLURM_NNODES": str(job.nodes),
        "SLURM_NODEID": str(expand_nodelist(job.nodelist).index(node)),
        "SLURM_OVERLAP": "1",
    }
