"""Runs of the payload for tests: in this process, or on several ranks."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from payload.gpus import python_arguments
from payload.reader import differing_tensors
from stand_in_cuda.meters import GpuUse

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


@dataclass
class Run:
    model: Path
    export: Path
    flags: tuple = ()
    device: str = "cpu"
    stop_at: int = 0  # the layer of this attempt during which the time-limit warning comes
    rig: str = "nothing"  # a function of rigs.py
    status: int | None = None
    gpu_bytes: int = 80 << 30  # the memory of each of the stand-in's GPUs

    @property
    def argv(self):
        # Seven samples make four batches, the last one short: they divide evenly among no number of ranks.
        defaults = [
            "--recipe=nvfp4",
            "--dataset=builtin_text",
            "--calib-size=7",
            "--seq-len=24",
            "--batch-size=2",
        ]
        places = [f"--model={self.model}", f"--export-dir={self.export}", f"--device={self.device}"]
        return [*defaults, *places, *map(str, self.flags)]

    @property
    def run_dir(self):
        return Path(f"{self.export}.run")

    @property
    def hidden(self):
        return self.export.with_name(f".{self.export.name}.clusterq")

    @property
    def report(self):
        return json.loads((self.run_dir / "report.json").read_text())

    def events(self, rank=0):
        path = self.run_dir / "events" / f"rank-{rank}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def notes(self, rank):
        """What its rig wrote down."""
        return json.loads((self.run_dir / f"notes-{rank}.json").read_text())

    def gpu_use(self, rank=0):
        """What the stand-in measured over the whole run."""
        return GpuUse(**json.loads((self.run_dir / f"gpu-use-{rank}.json").read_text()))

    def again(self, *flags, **changes):
        return replace(self, flags=(*self.flags, *flags), **({"stop_at": 0, "status": None} | changes))

    def here(self):
        from clusterq_ptq.runtime.process import run
        from clusterq_ptq.runtime.signals import Signals
        from payload.many_runs import WarnedAt

        self.status = run(self.argv, WarnedAt(self.stop_at) if self.stop_at else Signals())
        return self

    def stock(self):
        """The same job done by ModelOpt alone. Returns its folder."""
        from clusterq_ptq.quantizers.plain_kernels import plain_kernels
        from payload.baseline import export_stock

        folder = Path(f"{self.export}.stock")
        with plain_kernels():  # some methods cannot run on a CPU otherwise
            export_stock(self.again(export=folder).argv)
        return folder


def preset(name, folder):
    """Return the flag for one of ModelOpt's presets."""
    imports = f"imports: {{base: configs/ptq/presets/model/{name}}}"
    (folder / "preset.yaml").write_text(
        f"metadata: {{recipe_type: ptq}}\n{imports}\nquantize: {{$import: base}}\n"
    )
    return f"--recipe={folder / 'preset.yaml'}"


def torchrun(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}"]


def run_on_ranks(ranks, runs, scratch, sees_gpus=False):
    """One launch for all the runs, in order. Runs on "cuda" get real GPUs, or else the stand-in."""
    plan = scratch / "cases.json"
    cases = []
    for run in runs:
        cases.append({"argv": run.argv, "stop_at": run.stop_at, "rig": run.rig, "gpu_bytes": run.gpu_bytes})
    plan.write_text(json.dumps({"device": runs[0].device, "cases": cases}))
    launcher = torchrun(ranks) if ranks > 1 else [sys.executable]
    on_gpus = python_arguments(ranks) if sees_gpus or runs[0].device == "cuda" else []
    command = [*launcher, *on_gpus, "-m", "payload.many_runs", plan]
    subprocess.run(command, cwd=HERE.parent, env=ENVIRONMENT, check=True, timeout=1500)
    for run, statuses in zip(runs, json.loads(plan.with_suffix(".statuses").read_text()), strict=True):
        assert len(set(statuses)) == 1, f"the ranks of {run} disagree: {statuses}"
        run.status = statuses[0]


def check_equals_stock(run):
    stock = run.stock()
    assert differing_tensors(run.export, stock) == []
    ours, theirs = (_quantization(folder) for folder in (run.export, stock))
    # Ours also lists layers under the names that vLLM gives them.
    assert set(ours.pop("exclude_modules", [])) >= set(theirs.pop("exclude_modules", []))
    assert ours == theirs
    config = json.loads((run.export / "config.json").read_text())
    assert bool(config.pop("quantization_config", None)) == bool(ours)
    assert config == json.loads((run.model / "config.json").read_text())


def _quantization(folder):
    path = folder / "hf_quant_config.json"
    return json.loads(path.read_text())["quantization"] if path.exists() else {}
