"""`accelerate launch` for one node.

The user's config says how to train, and also for how many machines it was written. With `distributed_type: NO` or
`MULTI_CPU`, accelerate starts one process whatever its flags say. So it is given a copy that describes this job.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate.commands.config import default_config_file
from accelerate.commands.launch import launch_command, launch_command_parser

from clusterq_launch.task import Task, say

# The other kinds differ only in the processes that they start.
_SHARDED = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def main(arguments: list[str]) -> None:
    task = Task.from_arguments(arguments)
    config = _users_config(task)
    asks_for_cpu = config.get("use_cpu") or config.get("distributed_type") == "MULTI_CPU"
    if asks_for_cpu or task.value_of("cpu") is not None or not _has_accelerator():
        # Without this, each rank's Accelerator() would take itself for the only one.
        os.environ["ACCELERATE_USE_CPU"] = "true"
        # One node alone may have lost its GPUs.
        say(f"accelerate runs on CPUs on {os.environ['SLURMD_NODENAME']}")

    task.log_folder.mkdir(parents=True, exist_ok=True)
    config_file = task.log_folder / f"accelerate-{os.environ['SLURM_JOB_ID']}-{task.node}.json"
    config_file.write_text(json.dumps(_for_this_job(config, task), indent=2))
    options = [
        *task.flags_without("config-file", "cpu", "multi-gpu"),
        f"--config_file={config_file}",
        # The others need ssh.
        "--deepspeed_multinode_launcher=standard",
        "--tee=3",
        f"--log_dir={task.log_folder}",
        "--no_python",
    ]
    parsed = launch_command_parser().parse_args([*options, task.program[0]])
    # torchrun reads $ in arguments as a template; doubled, it arrives as written.
    parsed.training_script_args = [word.replace("$", "$$") for word in task.program[1:]]
    launch_command(parsed)


def _users_config(task: Task) -> dict[str, Any]:
    path = task.value_of("config-file")
    if not path:
        # --cache moves HF_HOME. The user's own is then where the login is.
        beside_login = Path(os.environ.get("HF_TOKEN_PATH", "/")).parent / "accelerate/default_config.yaml"
        path = next(filter(os.path.isfile, [default_config_file, str(beside_login)]), None)
    if not path:
        return {}
    if task.node == 0:
        say(f"accelerate's config is {path}")
    read = json.loads if path.endswith(".json") else yaml.safe_load
    config: dict[str, Any] = read(Path(path).read_text(encoding="utf-8")) or {}
    return config


def _for_this_job(config: dict[str, Any], task: Task) -> dict[str, Any]:
    kind = config.get("distributed_type")
    return {
        **config,
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": kind if kind in _SHARDED else "MULTI_GPU",
        "num_machines": task.nodes,
        "num_processes": task.nodes * task.count,
        "machine_rank": task.node,
        "main_process_ip": task.head_address,
        "main_process_port": task.head_port,
        "rdzv_backend": "static",
        "same_network": True,
        # All that Slurm shows the job.
        "gpu_ids": "all",
    }


def _has_accelerator() -> bool:
    backends = [getattr(torch, name, None) for name in ("cuda", "xpu", "npu", "hpu", "mlu", "musa")]
    return any(backend and backend.is_available() for backend in backends)
