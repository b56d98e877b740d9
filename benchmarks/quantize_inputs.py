"""The models and the text of benchmarks/quantize.py."""

import json
import re
import shutil
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from clusterq_ptq.sources.locate import download
from clusterq_ptq.storage.checkpoint import numbered_files, write_index

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE_LAYERS = 8


def write_text(path):
    """Passages so long that every sample is cut to the same number of tokens."""
    text = " ".join(" ".join(topic for _, topic in sorted(topics.items())).split())
    path.write_text("".join(json.dumps({"text": text[i : i + 2500]}) + "\n" for i in range(0, 320_000, 2500)))
    return path


def smollm2(_):
    return download(SMOLLM2, ["*.json", "*.txt", "*.safetensors"], None)


def moe(scratch):
    """A random Qwen3-MoE of 315 million parameters."""
    folder = scratch / "moe"
    if not folder.exists():
        config = AutoConfig.for_model(
            "qwen3_moe",
            vocab_size=49152,
            hidden_size=768,
            num_hidden_layers=MOE_LAYERS,
            num_attention_heads=12,
            num_key_value_heads=4,
            num_experts=32,
            num_experts_per_tok=4,
            moe_intermediate_size=448,
            tie_word_embeddings=True,
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(smollm2(scratch)).save_pretrained(folder)
    return folder


def deep_moe(scratch, times=10):
    """The same layers, ten times over."""
    shallow, folder = moe(scratch), scratch / "deep-moe"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(shallow, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": MOE_LAYERS * times}))
    tensors = load_file(shallow / "model.safetensors")
    files = numbered_files(folder, times)
    for turn, path in enumerate(files):
        names = [name for name in tensors if turn == 0 or ".layers." in name]
        save_file({_shifted(name, turn * MOE_LAYERS): tensors[name] for name in names}, path)
    write_index(folder, files)
    return folder


def _shifted(name, layers):
    return re.sub(r"(?<=layers\.)\d+", lambda number: str(int(number[0]) + layers), name)
