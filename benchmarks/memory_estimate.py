"""Preflight's memory estimate beside the peak that the payload reaches on the stand-in for CUDA.

PYTHONPATH=tests python benchmarks/memory_estimate.py [--ranks 2] [--only TEXT]

It ends with the estimate alone, for the shapes of large models.
"""

import argparse
import math
import tempfile
from itertools import count
from pathlib import Path

from clusterq.base.units import GIB, MIB, parse_memory_mib
from clusterq.plan.model import Plan
from clusterq.workloads.quantize.memory import ModelNeeds
from payload.estimates import estimated_bytes, measured_bytes
from payload.runs import Run, run_on_ranks
from payload.tiny_models import make_model
from support import large_models
from support.plans import cluster, draft, node

_WIDTHS = {"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 2}
# Each has another term of the estimate as its largest.
MODELS = {
    "dense": ("llama", _WIDTHS | {"intermediate_size": 1024, "tie_word_embeddings": False}),
    "experts": ("moe", _WIDTHS | {"num_experts": 16}),
    "vocabulary": ("llama", _WIDTHS | {"vocab_size": 8192}),
    "deep": ("llama", {"num_hidden_layers": 12}),
    "hybrid": ("nemotron_h", {}),
}
SAMPLES = ("--calib-size=8", "--seq-len=64", "--batch-size=2", "--max-perplexity-increase=1e9")
UNCHECKED = ("--no-eval", "--no-verify")
SETTINGS = {
    "nvfp4": ("--recipe=nvfp4", *UNCHECKED),
    "fp8": ("--recipe=fp8", *UNCHECKED),
    "nvfp4, validated": ("--recipe=nvfp4",),
    "awq": ("--recipe=w4a16", "--method=awq", *UNCHECKED),
    "gptq": ("--recipe=w4a16", "--method=gptq", *UNCHECKED),
    "best": ("--recipe=w4a16", "--method=best", *UNCHECKED),
    "mse": ("--recipe=nvfp4", "--method=mse", *UNCHECKED),
    "auto": ("--recipe=auto", "--max-kl=1"),
}
LARGE_MODELS_GPUS = {"8B": 1, "70B": 1, "120B": 1, "1T": 8}


def planned(model: str, recipe: str, gpu_gib: int) -> tuple[ModelNeeds, Plan]:
    site = cluster(node(gres="gpu:toy:8", memory_mib=4_000_000))
    values = {"quantize.model": model, "quantize.recipe": recipe, "quantize.dataset": "builtin"}
    values |= {"resources.gpus_per_node": LARGE_MODELS_GPUS[model], "resources.mem": "1G"}
    needs = ModelNeeds(model, large_models.MODELS[model]).at_site(site, {"toy": gpu_gib})
    return needs, draft(values, site).plan


def least_gpu_gib(model: str, recipe: str) -> int:
    def fits(gib: int) -> bool:
        needs, plan = planned(model, recipe, gib)
        return not any(finding.rule == "gpu-memory" for finding in needs.check_fit(plan))

    return next(filter(fits, count(1)))


def host_gib(model: str) -> int:
    """Return what `--mem` is raised to on GPUs of 80 GiB."""
    needs, plan = planned(model, "nvfp4", 80)
    return math.ceil(parse_memory_mib(needs.wanted_resources(plan)["resources.mem"]) * MIB / GIB)


def print_large_models() -> None:
    print("\n| Model | GPUs | Least GPU for nvfp4, GiB | For auto | Host memory |")
    print("|---|---|---|---|---|")
    for model, gpus in LARGE_MODELS_GPUS.items():
        sizes = (least_gpu_gib(model, "nvfp4"), least_gpu_gib(model, "auto"), host_gib(model))
        print(f"| {model} | {gpus} | {' | '.join(map(str, sizes))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument(
        "--only", default="", help="run the cases whose model or settings have this in their name"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, runs = Path(scratch), {}
        for model, (kind, overrides) in MODELS.items():
            source = make_model(kind, folder / model, **overrides)
            for settings, flags in SETTINGS.items():
                if options.only in f"{model} {settings}":
                    samples = SAMPLES[:-1] if "--no-eval" in flags else SAMPLES
                    runs[model, settings] = Run(source, folder / str(len(runs)), (*samples, *flags), "cuda")
        run_on_ranks(options.ranks, list(runs.values()), folder)
        print("| Model | Settings | Estimated | Measured | Error |")
        print("|---|---|---|---|---|")
        for (model, settings), run in runs.items():
            estimated, measured = estimated_bytes(run, options.ranks), measured_bytes(run, options.ranks)
            sizes = f"{estimated >> 10} KiB | {measured >> 10} KiB | {estimated / measured - 1:+.0%}"
            print(f"| {model} | {settings} | {sizes} |")
    print_large_models()


if __name__ == "__main__":
    main()
