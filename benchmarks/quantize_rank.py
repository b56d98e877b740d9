"""One rank of one side of benchmarks/quantize.py: `quantize_rank.py clusterq|modelopt RESULT.json FLAGS...`."""

import contextlib
import cProfile
import json
import os
import socket
import struct
import sys
import time
from pathlib import Path
from unittest.mock import patch

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.utils.dataset_utils import create_forward_loop
from modelopt.torch.utils.distributed import DistributionPlan, set_distribution_plan
from modelopt.torch.utils.plugins.model_load_utils import parallel_load_and_prepare_fsdp2

import clusterq_ptq.stages  # noqa: F401 - both sides import everything before the clock starts
from clusterq_ptq.data.samples import draw_rows, load_tokenizer, make_samples
from clusterq_ptq.recipe import resolve_recipe
from clusterq_ptq.runtime.events import Events
from clusterq_ptq.runtime.memory import PeakMemory
from clusterq_ptq.runtime.process import run
from clusterq_ptq.runtime.ranks import Ranks
from clusterq_ptq.runtime.signals import Signals
from clusterq_ptq.spec.options import parse_options

PHASES = {}


def received_bytes():
    """What the kernel has counted on this process's TCP sockets, so other programs' traffic stays out."""
    total = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        if not descriptor.is_socket():
            continue
        with contextlib.suppress(OSError), socket.fromfd(int(descriptor.name), 0, 0) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received
    return total


@contextlib.contextmanager
def metered(name):
    before = time.perf_counter(), time.process_time(), received_bytes()
    yield
    after = time.perf_counter(), time.process_time(), received_bytes()
    PHASES[name] = {k: b - a for k, a, b in zip(("wall", "cpu", "bytes"), before, after, strict=True)}


def with_modelopt(argv, ranks):
    """The steps of ModelOpt's FSDP2 example, unpatched."""
    options = parse_options(argv)
    with metered("prepare"):
        config = resolve_recipe(options.recipe).config
        samples = make_samples(draw_rows(options), load_tokenizer(Path(options.model), False), options)
        tokens = [torch.tensor(rows, device=ranks.device) for rows in ranks.share(samples.batches)]
        batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens]
    with metered("load"):
        model = parallel_load_and_prepare_fsdp2(options.model, ranks.device, ranks.rank, ranks.world_size)
        set_distribution_plan(model, DistributionPlan(ranks.world_size, dense="fsdp"))
    with metered("calibrate"):
        mtq.quantize(model, config, create_forward_loop(dataloader=batches))
    with metered("export"):
        export_hf_checkpoint(model, export_dir=options.export_dir)
    memory = PeakMemory(options.device)
    memory.gpus = ranks.gpus
    return memory.in_run()


def with_clusterq(argv, ranks):
    plain_phase = Events.phase

    @contextlib.contextmanager
    def phase(events, name, *steps, **done):
        with metered(name), plain_phase(events, name, *steps, **done):
            yield

    with patch.object(Events, "phase", phase):
        if run(argv, Signals()):
            sys.exit(1)
    return json.loads((parse_options(argv).run_dir / "report.json").read_text())["peak_memory_bytes"]


def main(side, result, *argv):
    ranks = Ranks.join(parse_options(argv).device)
    profile = os.environ.get("QUANTIZE_PROFILE")
    ranks.barrier()
    with metered("total"), cProfile.Profile() if profile else contextlib.nullcontext() as profiler:
        peak = {"clusterq": with_clusterq, "modelopt": with_modelopt}[side](argv, ranks)
        ranks.barrier()
    if profile:
        profiler.dump_stats(f"{profile}.{side}.{ranks.rank}")
    per_rank = ranks.gather((PHASES, peak))
    if ranks.rank == 0:
        for name, cost in PHASES.items():
            for key in ("cpu", "bytes"):
                cost[key] = sum(phases[name][key] for phases, _ in per_rank)
        Path(result).write_text(json.dumps({"phases": PHASES, "peak": max(peak for _, peak in per_rank)}))
    ranks.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # gloo can abort while the interpreter shuts down
