"""clusterq's payload against ModelOpt's own FSDP2 sequence: time, traffic, memory, and equal bytes.

    python benchmarks/quantize.py

Each side runs in processes of its own, in turn. QUANTIZE_PROFILE=PREFIX also writes a cProfile of each rank.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import quantize_inputs
from safetensors import deserialize

MIB = 2**20
RANKS, BATCHES_PER_RANK, BATCH_SIZE = 2, 8, 4
MODELS = {"smollm2": quantize_inputs.smollm2, "moe": quantize_inputs.moe}
BARE = ("--no-eval", "--no-verify")


def measure(side, model, scratch, arguments, flags=BARE):
    export, result = scratch / f"export-{side}", scratch / "result.json"
    shutil.rmtree(export, ignore_errors=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        Path(__file__).with_name("quantize_rank.py"),
    ]
    command += [side, result, f"--model={model}", f"--export-dir={export}", "--recipe=nvfp4", *flags]
    command += [f"--device={arguments.device}", f"--seq-len={arguments.seq_len}"]
    command += [f"--dataset={scratch / 'text.jsonl'}", f"--batch-size={BATCH_SIZE}"]
    command += [f"--calib-size={RANKS * BATCHES_PER_RANK * BATCH_SIZE}"]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TOKENIZERS_PARALLELISM": "false",
    }
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    measured = json.loads(result.read_text())
    total = measured["phases"]["total"]
    print(
        f"{side}: {total['wall']:.1f} s, {total['cpu']:.1f} CPU s, load {os.getloadavg()[0]:.1f}",
        file=sys.stderr,
    )
    return measured


def stored_tensors(export):
    """Return the type, shape and bytes of each tensor."""
    stored = {}
    for file in export.glob("*.safetensors"):
        stored.update(deserialize(file.read_bytes()))
    return stored


def compare(name, model, scratch, arguments):
    runs = {"modelopt": [], "clusterq": []}
    identical = True
    for _ in range(arguments.repeats):
        for side, results in runs.items():
            results.append(measure(side, model, scratch, arguments))
        identical &= stored_tensors(scratch / "export-modelopt") == stored_tensors(
            scratch / "export-clusterq"
        )
    # NVFP4 takes SmolLM2 above the default limit, and this run is only for timing the checks.
    any_rise = ("--max-perplexity-increase=1e9",)
    with_validation = measure("clusterq", model, scratch, arguments, flags=any_rise)["phases"]

    def row(label, value):
        cells = [[value(run) for run in results] for results in runs.values()]
        theirs, ours = map(statistics.median, cells)
        shown = " | ".join(f"{statistics.median(c):.1f} ({min(c):.1f} to {max(c):.1f})" for c in cells)
        print(f"| {label} | {shown} | {f'{theirs / ours:.2f}x' if ours else ''} |")

    print(
        f"\n| {name}, median (range) of {arguments.repeats} | ModelOpt | clusterq | Ratio |\n|---|---|---|---|"
    )
    row("Load to finished export, s", lambda run: run["phases"]["total"]["wall"])
    row("The same in CPU seconds, both ranks", lambda run: run["phases"]["total"]["cpu"])
    for phase in ("load", "calibrate", "export"):
        row(f"Phase {phase}, s", lambda run, phase=phase: run["phases"][phase]["wall"])
    row("Between ranks while calibrating, MiB", lambda run: run["phases"]["calibrate"]["bytes"] / MIB)
    row("Between ranks in all, MiB", lambda run: run["phases"]["total"]["bytes"] / MIB)
    row("Peak memory per rank, MiB", lambda run: run["peak"] / MIB)
    print(f"\nExported tensors: {'identical' if identical else 'DIFFERENT'}.")
    total, verify, evaluate = (with_validation[phase]["wall"] for phase in ("total", "verify", "evaluate"))
    print(f"With the defaults: {total:.1f} s, of which verify {verify:.1f} s and evaluate {evaluate:.1f} s.")
    return identical, statistics.median(run["peak"] for run in runs["clusterq"])


def report_depth(shallow_peak, scratch, arguments):
    models = quantize_inputs.moe(scratch), quantize_inputs.deep_moe(scratch)
    sizes = [sum(f.stat().st_size for f in model.glob("*.safetensors")) / MIB for model in models]
    peaks = shallow_peak / MIB, measure("clusterq", models[1], scratch, arguments)["peak"] / MIB
    print(
        f"\nAt ten times the depth the model grows from {sizes[0]:.0f} to {sizes[1]:.0f} MiB "
        f"({sizes[1] / sizes[0]:.1f}x), and the peak per rank from {peaks[0]:.0f} to {peaks[1]:.0f} MiB "
        f"({peaks[1] / peaks[0]:.1f}x): {(peaks[1] - peaks[0]) / (sizes[1] - sizes[0]):.2f} bytes for each byte added."
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seq-len", type=int, default=256, help="tokens in a sample")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="NCCL's traffic is not counted"
    )
    parser.add_argument(
        "--no-depth", action="store_true", help="skip the deep model, which needs 8 GB of disk"
    )
    arguments = parser.parse_args()
    all_identical = True
    with tempfile.TemporaryDirectory(prefix="clusterq-benchmark-") as folder:
        scratch = Path(folder)
        quantize_inputs.write_text(scratch / "text.jsonl")
        for name in arguments.models:
            identical, peak = compare(name, MODELS[name](scratch), scratch, arguments)
            all_identical &= identical
            if name == "moe" and not arguments.no_depth:
                report_depth(peak, scratch, arguments)
    return 0 if all_identical else 1


if __name__ == "__main__":
    sys.exit(main())
