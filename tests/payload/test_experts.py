"""Stacked experts are measured and packed together, into the bytes that ModelOpt gives them one at a time."""

import copy
import tempfile
from pathlib import Path
from unittest.mock import patch

import modelopt.torch.quantization as mtq
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from clusterq_ptq.modelopt_private import expert_packing
from clusterq_ptq.modelopt_private.experts import (
    give_each_expert_a_quantizer,
    one_quantizer_a_stack,
    stacks_in,
)
from clusterq_ptq.modelopt_private.rules import rules_only_where_they_can_match
from clusterq_ptq.quantizers.insertion import named_quantizers
from clusterq_ptq.recipe import resolve_recipe
from payload.expert_layer import pack_as_modelopt, pack_as_payload
from payload.gpus import call_on_gpu, needs_stand_in
from payload.reader import differing_tensors
from payload.tiny_models import make_model

GATED = {"kind": "moe", "num_hidden_layers": 1, "num_experts": 5}
UNGATED = {"kind": "nemotron_h", "hybrid_override_pattern": "E", "n_routed_experts": 5}
MANY = UNGATED | {"n_routed_experts": 512, "moe_latent_size": 32, "moe_intermediate_size": 32}


def with_static_scales(config):
    config = copy.deepcopy(config)
    for rule in config["quant_cfg"]:
        if rule["quantizer_name"] == "*weight_quantizer" and rule.get("cfg"):
            rule["cfg"]["block_sizes"]["type"] = "static"
    return config


CONFIGS = {
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "static nvfp4": with_static_scales(mtq.NVFP4_DEFAULT_CFG),
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8 by row": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "int8": mtq.INT8_DEFAULT_CFG,
    "int4 groups": mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG,
    "mxfp4": mtq.MXFP4_DEFAULT_CFG,
    "mxfp8": mtq.MXFP8_DEFAULT_CFG,
    "fp8 blocks": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "two stages": mtq.W4A8_AWQ_BETA_CFG,
}
LEFT_TO_MODELOPT = ("fp8 blocks", "two stages")
CASES = [("gated", name) for name in CONFIGS] + [("ungated", "nvfp4"), ("ungated", "fp8 by row")]


def pack_both_ways():
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        many = make_model(folder=folder / "many", **MANY)
        results["kernel calls"] = pack_as_payload(many, CONFIGS["nvfp4"], folder / "packed").kernel_calls

        expert_packing._FEWEST_WEIGHTS = 2 * 256 * 128  # Five experts make chunks of unequal sizes.
        models = {"gated": make_model(folder=folder / "gated", **GATED)}
        models["ungated"] = make_model(folder=folder / "ungated", **UNGATED)
        for kind, name in CASES:
            ours, stock = folder / f"{kind} {name} ours", folder / f"{kind} {name} stock"
            with patch.object(expert_packing, "_pack_stack", wraps=expert_packing._pack_stack) as pack_stack:
                pack_as_payload(models[kind], CONFIGS[name], ours)
            results[f"{kind} {name} stacks"] = pack_stack.call_count
            pack_as_modelopt(models[kind], CONFIGS[name], stock)
            results[f"{kind} {name}"] = [key for key in differing_tensors(ours, stock) if "mtp." not in key]
    return results


@pytest.fixture(scope="module")
def packed():
    return call_on_gpu(pack_both_ways)


@pytest.mark.gpu
@needs_stand_in
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_the_bytes_are_modelopts(packed, kind, name):
    assert packed[f"{kind} {name}"] == []
    assert packed[f"{kind} {name} stacks"] == (0 if name in LEFT_TO_MODELOPT else 2)


@pytest.mark.gpu
@needs_stand_in
def test_512_experts_take_fewer_kernel_calls_than_there_are_weights(packed):
    assert packed["kernel calls"] < 2 * 512


@pytest.mark.parametrize(
    ("pattern", "at_first"),
    [("*layers.0*", 1), ("*quantizers.3", 4), ("*down*.[12]", 4), ("*layers.0*down*0*", 4)],
)
def test_deferred_quantizers_end_as_modelopts_own(models, pattern, at_first):
    def states(model):
        return [[quantizer.extra_repr() for quantizer in stack.quantizers] for stack in stacks_in(model)]

    config = resolve_recipe("nvfp4", None, ()).config | {"algorithm": None}
    config["quant_cfg"] = [*config["quant_cfg"], {"quantizer_name": pattern, "enable": False}]
    ours, stock = (AutoModelForCausalLM.from_pretrained(models("moe")) for _ in range(2))
    mtq.quantize(stock, config)
    with one_quantizer_a_stack(ours, [rule["quantizer_name"] for rule in config["quant_cfg"]]):
        mtq.quantize(ours, config)
    assert len(stacks_in(ours)[0].quantizers) == at_first
    give_each_expert_a_quantizer(ours)
    assert states(ours) == states(stock)


def test_rules_that_name_a_module_do_what_modelopts_own_walk_does(models):
    two_stages = [{"num_bits": 4, "block_sizes": {-1: 32}}, {"num_bits": (4, 3)}]
    rules = [
        *CONFIGS["fp8"]["quant_cfg"],
        {"quantizer_name": "model.layers.1*", "enable": False},
        {"quantizer_name": "model.layers.0.self_attn.[qk]_proj.weight_quantizer", "cfg": two_stages},
        {"quantizer_name": "model.layers.2.mlp.experts.down_proj_weight_quantizer", "cfg": {"num_bits": 8}},
        {"quantizer_name": "model.layers.2.*", "parent_class": "nn.Linear", "enable": False},
        {"quantizer_name": "model.absent.*", "enable": False},
    ]
    ours, stock = (AutoModelForCausalLM.from_pretrained(models("moe")) for _ in range(2))
    mtq.quantize(stock, {"quant_cfg": rules, "algorithm": None})
    with rules_only_where_they_can_match():
        mtq.quantize(ours, {"quant_cfg": rules, "algorithm": None})
    assert str(named_quantizers(ours)) == str(named_quantizers(stock))


def test_an_expert_that_holds_nan_is_named(job, refused, tmp_path):
    model = make_model("moe", tmp_path / "model", num_hidden_layers=1)
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["model.layers.0.mlp.experts.2.down_proj.weight"][0, 0] = torch.nan
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert "down_proj holds NaN" in refused(job("--recipe=nvfp4", model=model), status=1)


def test_stacked_nvfp4_experts_do_not_reach_triton_on_a_gpu_that_has_it(monkeypatch):
    from modelopt.torch.quantization import tensor_quant

    from clusterq_ptq.quantizers.plain_kernels import plain_kernels

    monkeypatch.setattr(tensor_quant.triton_kernel, "IS_AVAILABLE", True)
    monkeypatch.setattr(tensor_quant.triton_kernel, "fp4_fake_quant_block", None, raising=False)
    assert tensor_quant._nvfp4_triton_kernel_enabled()
    with plain_kernels():
        assert not tensor_quant._nvfp4_triton_kernel_enabled()
