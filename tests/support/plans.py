"""Plans and clusters as typed data, for the parts that make no Slurm call."""

import json
import math
import struct
import subprocess
import sys
from pathlib import Path

from clusterq.plan.merge import nest, stack
from clusterq.plan.profile import Profile
from clusterq.plan.stages import has_stages
from clusterq.plan.template_catalogue import read_template, template_paths
from clusterq.slurm.cluster import Cluster, Node, Partition
from clusterq.slurm.gres import parse_gpus
from clusterq.workloads.draft import make_draft


def node(name="n1", gres="gpu:h100:8", used="", **fields):
    defaults = {"state": ("IDLE",), "partitions": ("gpu",), "cpus": 64, "cpus_used": 0}
    defaults |= {"memory_mib": 512000, "memory_used_mib": 0}
    return Node(name=name, gpus=parse_gpus(gres, used), **defaults | fields)


def cluster(*nodes, **partition):
    nodes = nodes or [node(f"n{index}") for index in range(4)]
    return Cluster(tuple(nodes), (Partition(**{"name": "gpu", "is_default": True} | partition),))


def draft(dotted=None, on=None, base=None, profile=None):
    """`dotted` as in {"resources.nodes": 2}. The job is `true` unless it says otherwise."""
    return make_draft(stack({"command": ["true"]}, base or {}, nest(dotted or {})), profile or Profile(), on)


def shellcheck(script):
    program = Path(sys.executable).with_name("shellcheck")
    result = subprocess.run([program, "-"], input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def headers_only_model(folder, *, layers=2, hidden=64, vocab=256, **config):
    """A checkpoint with real headers over sparse files: any size, and no disk."""
    shapes = {"model.embed_tokens.weight": [vocab, hidden], "lm_head.weight": [vocab, hidden]}
    for index in range(layers):
        shapes[f"model.layers.{index}.self_attn.qkv_proj.weight"] = [3 * hidden, hidden]
        shapes[f"model.layers.{index}.mlp.up_proj.weight"] = [4 * hidden, hidden]
        shapes[f"model.layers.{index}.mlp.down_proj.weight"] = [hidden, 4 * hidden]
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    encoded = json.dumps(header).encode()
    folder.mkdir(parents=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(8 + len(encoded) + end)
    settings = {"model_type": "llama", "hidden_size": hidden, "vocab_size": vocab} | config
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text("{}")
    return folder


ONE_JOB_TEMPLATES = [name for name in template_paths() if not has_stages(read_template(name))]
