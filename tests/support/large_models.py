"""The shapes of large models, without their weights."""

import math

from clusterq.workloads.quantize.model_facts import ModelFacts, Tensor


def model_facts(layers, hidden, width, vocab, experts=0, **config):
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "lm_head.weight": (vocab, hidden)}
    for index in range(layers):
        prefix = f"model.layers.{index}"
        for name, rows in {"q": hidden, "k": 1024, "v": 1024, "o": hidden}.items():
            shapes[f"{prefix}.self_attn.{name}_proj.weight"] = (rows, hidden)
        if experts:
            shapes[f"{prefix}.mlp.experts.gate_up_proj"] = (experts, 2 * width, hidden)
            shapes[f"{prefix}.mlp.experts.down_proj"] = (experts, hidden, width)
        else:
            shapes[f"{prefix}.mlp.gate_proj.weight"] = shapes[f"{prefix}.mlp.up_proj.weight"] = (
                width,
                hidden,
            )
            shapes[f"{prefix}.mlp.down_proj.weight"] = (hidden, width)
    config |= {
        "hidden_size": hidden,
        "vocab_size": vocab,
        "num_hidden_layers": layers,
        "num_experts_per_tok": 8,
    }
    return ModelFacts(config, {name: Tensor(shape, 2 * math.prod(shape)) for name, shape in shapes.items()})


MODELS = {
    "8B": model_facts(32, 4096, 14336, 128256),
    "70B": model_facts(80, 8192, 28672, 128256),
    "120B": model_facts(36, 2880, 2880, 201088, experts=128),
    "1T": model_facts(61, 7168, 2048, 163840, experts=384),
    "shared": model_facts(80, 8192, 28672, 128256, num_kv_shared_layers=20),
}
