"""How much memory a quantization needs on each rank, and how much a GPU has. docs/preflight.md gives the error."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from clusterq.base.units import GIB, MIB
from clusterq.plan.model import Quantize
from clusterq.preflight.model_facts import ModelFacts

LAYER = re.compile(r".*?\b(?:layers|h|blocks)\.\d+\.")

# The imports on a CPU; on a GPU, the CUDA context and NCCL's buffers.
_BASE_BYTES = {"cpu": 700 * MIB, "cuda": 2 * GIB}
# Where a name stands for several sizes, the largest: a wrong refusal is worse than a missing one.
_GPU_GIB = {
    "gb300": 279, "b300": 268, "gb200": 185, "b200": 179, "gh200": 140, "h200": 140, "h100.?nvl": 93, "h100": 79.6,
    "h800": 79.6, "h20": 96, "a100": 80, "a800": 80, "a40": 45, "a30": 24, "a10g?": 22.5, "l40s?": 45, "l4": 22.5,
    "pro.?6000": 96, "a6000": 48, "a5000": 24, "v100s?": 32, "t4": 15, "5090": 32, "4090": 24, "3090": 24,
}  # fmt: skip


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, for one GPU."""

    base: int
    weights: int  # This GPU's share.
    gathered: int  # What it holds whole for a while: a few layers, and the embeddings and head.
    activations: int
    scratch: int

    @property
    def total(self) -> int:
        return self.base + self.weights + self.gathered + self.activations + self.scratch


def estimate_memory(facts: ModelFacts, job: Quantize, gpus: int, *, sharded: bool = True) -> MemoryEstimate:
    """With the model held in memory: `sharded` over ranks, or else spread over one process's GPUs."""
    layers: Counter[str] = Counter()
    for name, tensor in facts.tensors.items():
        layers[match[0] if (match := LAYER.match(name)) else ""] += tensor.size
    outside_layers, largest_layer = layers.pop("", 0), max(layers.values(), default=0)
    hidden = facts.setting("hidden_size", "n_embd", "d_model")
    widest = max(facts.setting("intermediate_size", "n_inner"), 4 * hidden)
    samples = math.ceil(job.calib_size / (gpus if sharded else 1))
    batch_tokens = min(job.batch_size, samples) * job.seq_len
    # Packing a weight makes several float32 copies of it; experts are packed one by one.
    matrices = [math.prod(tensor.shape[-2:]) for name, tensor in facts.tensors.items() if LAYER.match(name)]
    packing = 6 * 4 * max(matrices, default=0)
    forward = 6 * 2 * batch_tokens * widest
    # A batch in 16 bits, and one sample's logits and log-probabilities in 32.
    logits = (2 * job.batch_size + 2 * 4) * job.seq_len * facts.setting("vocab_size") if job.eval else 0
    return MemoryEstimate(
        base=_BASE_BYTES[job.device],
        weights=(facts.size - outside_layers if sharded else facts.size) // gpus,
        # The layer in use, and the gather's buffer. A GPU keeps a third for packing only if it has the room.
        gathered=outside_layers + (3 if gpus > 1 and job.device == "cpu" else 2) * largest_layer
        if sharded
        else 0,
        activations=2 * samples * job.seq_len * hidden if sharded else 0,
        scratch=max(packing, forward, logits),
    )


def fewest_gpus(facts: ModelFacts, job: Quantize, gpu_bytes: int, *, sharded: bool = True) -> int | None:
    """That hold the model. None if no number would do, because what each GPU holds whole is too much."""
    counts = range(max(facts.size // gpu_bytes, 1), 4097)
    fitting = (n for n in counts if estimate_memory(facts, job, n, sharded=sharded).total <= gpu_bytes)
    most = estimate_memory(facts, job, counts.stop, sharded=sharded)
    return next(fitting, None) if most.total <= gpu_bytes else None


def gpu_memory(names: Iterable[str], site_gib: Mapping[str, float]) -> int | None:
    """In bytes, from a GPU's type and its node's features. The site's own table comes first."""
    names = list(names)
    sizes = [site_gib[name] for name in names if name in site_gib]
    names = [name.lower() for name in names]
    sizes += [int(match[1]) for name in names[:1] if (match := re.search(r"(\d+)gb?(?![a-z0-9.])", name))]
    sizes += [
        gib for name in names for known, gib in _GPU_GIB.items() if re.search(rf"(?<!\d){known}(?!\d)", name)
    ]
    return int(sizes[0] * GIB) if sizes else None
