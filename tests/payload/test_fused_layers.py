"""Layers that engines fuse share a format. tests/engines has vLLM load such exports."""

import json

import pytest

from clusterq.plan.model import Quantize
from clusterq.workloads.quantize.model_checks import check_model
from payload.reader import differing_tensors, load_tensors
from payload.runs import HERE, run_on_ranks
from support.model_folders import read_folder

MIXED = HERE.parent / "engines/recipes/mixed.yaml"


def findings(model, *patterns, recipe="nvfp4"):
    planned = Quantize(model=str(model), recipe=recipe, skip_layers=list(patterns))
    return list(check_model(planned, read_folder(model)))


@pytest.mark.parametrize(
    ("kind", "pattern", "also_plain"),
    [
        ("llama", "layers.0.self_attn.k_proj", {"q_proj", "v_proj"}),
        ("llama", "up_proj", {"gate_proj"}),
        ("llama", "o_proj", set()),
        ("mixtral", "layers.1.block_sparse_moe.experts.2.w2", {"w1", "w2", "w3"}),
        ("deepseek_v3", "q_a_proj", {"kv_a_proj_with_mqa"}),
    ],
)
def test_a_skipped_layer_takes_its_group_with_it_as_preflight_says(job, models, kind, pattern, also_plain):
    exported = load_tensors(job(f"--skip-layers={pattern}", "--no-eval", kind=kind).here().export)
    plain = [
        name
        for name, tensor in exported.items()
        if ".layers." in name and tensor.dim() == 2 and tensor.element_size() == 2 and ".gate." not in name
    ]
    unnamed = [name for name in plain if f"{pattern}." not in name]
    assert len(plain) > len(unnamed)
    assert {name.split(".")[-2] for name in unnamed} == also_plain
    notes = [finding.message for finding in findings(models(kind), pattern)]
    assert [f"also leaves {len(unnamed)} weights" in note for note in notes] == [True] * bool(unnamed)


def test_a_group_takes_the_widest_of_its_formats(job):
    run = job(f"--recipe={MIXED}", "--no-eval").here()
    layers = json.loads((run.export / "hf_quant_config.json").read_text())["quantization"]["quantized_layers"]
    formats = {name.removeprefix("model.layers."): entry["quant_algo"] for name, entry in layers.items()}
    assert (formats["0.self_attn.k_proj"], formats["0.mlp.up_proj"]) == ("FP8", "FP8")
    assert formats["1.self_attn.k_proj"] == "NVFP4"


@pytest.mark.parametrize("pattern", ["q_pro", "layers.7", "self_attn.qkv_proj", "*"])
def test_a_pattern_for_nothing_or_for_everything_is_refused_on_both_sides(job, models, refused, pattern):
    (finding,) = findings(models("llama"), pattern)
    assert finding.severity == "error"
    assert finding.message in refused(job(f"--skip-layers={pattern}"))


def test_a_pattern_for_everything_is_refused_for_auto_too(models):
    (finding,) = findings(models("llama"), "*", recipe="auto")
    assert "quantizes nothing" in finding.message


def test_a_pattern_may_name_a_layer_as_transformers_does(job, models):
    assert [finding.severity for finding in findings(models("mixtral"), "0.mlp.experts")] == ["warning"]
    assert job("--skip-layers=0.mlp.experts", "--no-eval", kind="mixtral").here().status == 0


@pytest.mark.slow
def test_two_ranks_settle_the_formats_as_one_does(job, tmp_path):
    runs = [
        job(
            f"--recipe={MIXED}",
            "--skip-layers=layers.2.self_attn.v_proj",
            f"--loop={loop}",
            kind="moe",
            name=loop,
        )
        for loop in ("auto", "ordinary")
    ]
    runs.append(job(kind="gpt2"))
    run_on_ranks(2, runs, tmp_path)
    for run in runs:
        alone = run.again(export=run.export.with_suffix(".alone")).here()
        assert differing_tensors(run.export, alone.export) == []
        assert (run.export / "config.json").read_text() == (alone.export / "config.json").read_text()
