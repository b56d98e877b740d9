"""GPUs for a test's child process: real ones where there are any, and otherwise the stand-in."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# A build for CUDA has kernels of its own where the stand-in would put its.
CAN_STAND_IN = not torch.backends.cuda.is_built()
needs_stand_in = pytest.mark.skipif(not CAN_STAND_IN, reason="the stand-in needs a CPU build of torch")


def python_arguments(gpus):
    """Return what follows `python` or `torchrun`, before the program, for that program to find the GPUs."""
    if CAN_STAND_IN:
        return ["-m", "stand_in_cuda", f"--gpus={max(gpus, 2)}"]
    if not torch.cuda.device_count():
        pytest.skip("needs a GPU, or a CPU build of torch for the stand-in")
    return [] if torch.cuda.device_count() >= gpus else ["-m", "payload.shared_gpu"]


def call_on_gpu(function):
    """Call a function of a test file in a process that has a GPU, and return its result, which must suit JSON."""
    source = function.__code__.co_filename
    command = [sys.executable, *python_arguments(1), "-m", "payload.gpus", source, function.__name__]
    child = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True)
    return json.loads(child.stdout.splitlines()[-1])


if __name__ == "__main__":
    import runpy

    print(json.dumps(runpy.run_path(sys.argv[1])[sys.argv[2]]()))
