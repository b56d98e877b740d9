"""The payload's time and memory on a real GPU, for random models with the widths of real ones.

PYTHONPATH=tests python benchmarks/on_gpu.py --scratch DIR [--layers 4] dense:nvfp4 experts:w4a16:best dense:auto

A case is MODEL:RECIPE[:METHOD]. Samples, verification and evaluation are the defaults.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pynvml
import torch

from clusterq.base.units import GIB
from payload.estimates import estimated_bytes
from payload.runs import Run
from payload.tiny_models import make_model

_ATTENTION = {"num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False}
MODELS = {
    # Llama 3 8B
    "dense": ("llama", {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}),
    # Qwen3-30B-A3B
    "experts": (
        "moe",
        {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8},
    ),
}
VOCABULARY = {"dense": 128_256, "experts": 151_936}
# Random weights say nothing of quality, so no limit may reject them.
FLAGS = ("--calib-size=512", "--seq-len=512", "--batch-size=4", "--max-kl=10")


def model_folder(name: str, layers: int, scratch: Path) -> Path:
    folder = scratch / f"{name}-{layers}"
    if not folder.exists():
        kind, widths = MODELS[name]
        with torch.device("cuda"):
            make_model(
                kind, folder, num_hidden_layers=layers, vocab_size=VOCABULARY[name], **_ATTENTION, **widths
            )
        torch.cuda.empty_cache()
    return folder


def run_and_watch(run: Run, profile: bool) -> tuple[int, int]:
    """Run the job, and return its peaks of GPU memory as the driver counts it, and of private host memory."""
    program = ["-m", "clusterq_ptq"]
    if profile:
        program = [str(Path(__file__).with_name("profiled.py")), f"{run.export}.prof"]
    # NVML's numbers are not CUDA's.
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    # A job's script sets this too.
    environ = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} | dict(os.environ)
    on_gpu = on_host = 0
    with Path(f"{run.export}.log").open("w") as log:
        command = [sys.executable, *program, *run.argv]
        job = psutil.Popen(command, env=environ, stdout=log, stderr=subprocess.STDOUT)
        while job.poll() is None:
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
                if process.pid == job.pid:
                    on_gpu = max(on_gpu, process.usedGpuMemory)
            memory = job.memory_info()
            on_host = max(on_host, memory.rss - memory.shared)
            time.sleep(0.1)
    run.status = job.returncode
    return on_gpu, on_host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--profile", action="store_true", help="leave a cProfile file beside each export")
    options = parser.parse_args()
    pynvml.nvmlInit()
    for case in options.cases:
        name, recipe, *method = case.split(":")
        flags = (*FLAGS, f"--recipe={recipe}", *(f"--method={word}" for word in method))
        export = options.scratch / f"{case.replace(':', '-')}-{options.layers}"
        run = Run(model_folder(name, options.layers, options.scratch), export, flags, "cuda")
        on_gpu, on_host = run_and_watch(run, options.profile)
        if run.status:
            print(f"{case} failed: see {export}.log")
            continue
        report = run.report
        row = {
            "case": case,
            "layers": options.layers,
            "seconds": round(report["seconds"], 1),
            "phases": [(phase["name"], round(phase["seconds"], 1)) for phase in report["phases"]],
            "estimated GiB": round(estimated_bytes(run, 1) / GIB, 2),
            "allocated GiB": round(report["peak_memory_bytes"] / GIB, 2),
            "driver's GiB": round(on_gpu / GIB, 2),
            "host GiB": round(on_host / GIB, 2),
        }
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
