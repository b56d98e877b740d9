"""Models whose layers or tensors are not where most models have them."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from clusterq.plan.model import Quantize
from clusterq.workloads.quantize.model_checks import check_model
from clusterq_ptq.spec import trtllm
from payload.reader import differing_tensors, load_tensors
from payload.runs import check_equals_stock, run_on_ranks
from support.model_folders import read_folder


def test_llama_4_runs_layer_by_layer(job):
    run = job(kind="llama4").here()
    assert (run.report["calibration"]["loop"], run.report["status"]) == ("layer-major", "published")
    check_equals_stock(run)


@pytest.mark.parametrize("loop", ["auto", "ordinary"])
def test_layers_that_only_an_image_reaches_stay_unquantized(job, loop):
    run = job(f"--loop={loop}", kind="mllama").here()
    assert run.report["status"] == "published"
    assert run.report["calibration"]["loop"] == {"auto": "layer-major"}.get(loop, loop)
    assert "stay unquantized: 2, such as model.language_model.layers.1" in run.report["warnings"][0]
    check_equals_stock(run.again("--skip-layers=language_model.layers.[13]"))


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "granite"])
def test_experts_that_the_source_transposes_or_names_otherwise(job, kind):
    run = job(kind=kind).here()
    report = run.report
    assert (report["calibration"]["loop"], report["status"]) == ("layer-major", "published")
    assert report["verification"]["worst_tensors"][0]["relative_error"] < 0.12
    assert report["perplexity"]["after"] == pytest.approx(report["perplexity"]["before"], rel=0.02)
    check_equals_stock(run)


def test_a_model_without_known_layers_never_goes_whole_to_one_gpu(job):
    with (
        patch("clusterq_ptq.sources.skeleton._list_as_long_as_the_depth", return_value=[]),
        patch("clusterq_ptq.sources.skeleton.Skeleton.put") as put,
        patch("clusterq_ptq.runtime.ranks.Ranks.spare_memory", return_value=0),
    ):
        run = job(kind="gpt_neox").here()
    assert "not found" in run.report["calibration"]["loop_reason"]
    assert (run.report["status"], run.report["perplexity"]) == ("rejected", None)
    assert "does not fit one GPU" in run.report["limit_unchecked"]
    put.assert_not_called()


def changed_copy(model, folder, change):
    shutil.copytree(model, folder)
    tensors = change({name: tensor.clone() for name, tensor in load_tensors(model).items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("loop", ["auto", "ordinary"])
def test_the_config_is_the_sources_own_with_the_quantization_block(job, models, tmp_path, loop):
    model = shutil.copytree(models("nemotron_h"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    # As NVIDIA publishes it. transformers reads these keys, and writes others in their place.
    del config["layers_block_type"]
    config |= {
        "hybrid_override_pattern": "ME*-",
        "num_hidden_layers": 4,
        "time_step_limit": [0.0, float("inf")],
    }
    config |= {"auto_map": {"AutoTokenizer": ["none.Tokenizer", None]}, "a_servers_own": {"key": 1}}
    (model / "config.json").write_text(json.dumps(config))
    exported = json.loads(
        (job(f"--loop={loop}", "--no-eval", model=model).here().export / "config.json").read_text()
    )
    assert exported.pop("quantization_config")["quant_algo"] == "NVFP4"
    assert exported == config


@pytest.mark.parametrize("recipe", ["none", "nvfp4", "int4_awq"])
def test_gpt_2_keeps_its_weights_transposed(job, recipe):
    run = job(f"--recipe={recipe}", kind="gpt2").here()
    report = run.report
    assert (report["status"], report["verification"]["level"]) == ("published", "decoded")
    assert report["perplexity"]["after"] == pytest.approx(report["perplexity"]["before"], rel=0.02)
    if recipe == "none":
        exported = {name.removeprefix("transformer."): t for name, t in load_tensors(run.export).items()}
        weights = {name: t for name, t in load_tensors(run.model).items() if not name.endswith(".attn.bias")}
        assert all(exported[name].equal(tensor) for name, tensor in weights.items())
    else:
        assert 0.08 < report["verification"]["relative_error"] < 0.14


@pytest.mark.parametrize(
    ("kind", "zeroed", "flags"),
    [
        ("moe", "layers.1.mlp.experts.1.", ["--recipe=nvfp4"]),
        ("moe", "layers.1.mlp.experts.1.", ["--recipe=fp8", "--loop=ordinary"]),
        ("moe", "layers.1.mlp.experts.", ["--recipe=general/ptq/nvfp4_experts_only_mse-kv_fp8_cast"]),
        ("nemotron_h", "layers.1.mixer.experts.1.", ["--recipe=nvfp4"]),
        ("llama", "layers.1.self_attn.v_proj.", ["--recipe=fp8", "--kv-cache=fp8"]),
    ],
)
def test_weights_that_are_all_zero_stay_zero_and_spoil_nothing(job, models, tmp_path, kind, zeroed, flags):
    def zero(tensors):
        return {name: tensor * (zeroed not in name) for name, tensor in tensors.items()}

    run = job(*flags, model=changed_copy(models(kind), tmp_path / "model", zero)).here()
    assert run.report["status"] == "published"
    assert run.report["verification"]["worst_tensors"][0]["relative_error"] < 0.12
    weights = [
        w for name, w in load_tensors(run.export).items() if zeroed in name and name.endswith("weight")
    ]
    assert weights
    # Either sign of zero will do.
    assert not any((weight.view(torch.uint8) & 0x77).any() for weight in weights)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("moe", {}, "experts"),
        ("mixtral", {"decoder_type": "llama"}, "experts"),
        ("granite", {}, "experts"),
        ("nemotron_h", {}, "Mamba"),
        ("mllama", {}, "multimodal"),
        ("gpt_neox", {}, "a gpt_neox model"),
        ("llama", {"inference_tp": 3}, "attention heads"),
    ],
)
def test_what_tensorrt_llm_cannot_hold_is_refused_before_the_queue(
    job, models, refused, kind, settings, cause
):
    planned = Quantize(model=str(models(kind)), export_format="trtllm", **settings)
    (finding,) = check_model(planned, read_folder(models(kind)))
    assert (finding.severity, cause in finding.message) == ("error", True)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    run = job("--export-format=trtllm", *flags, kind=kind)
    assert finding.message in refused(run)
    assert "load" not in {event["phase"] for event in run.events()}


@pytest.mark.parametrize("kind", trtllm.MODEL_TYPES)
def test_the_models_that_tensorrt_llm_is_said_to_hold_are_written(job, kind):
    assert job("--export-format=trtllm", "--recipe=fp8", "--calib-size=2", kind=kind).here().status == 0


@pytest.mark.slow
def test_two_ranks_equal_one_on_all_of_them(job, tmp_path):
    kinds, recipes = ("llama4", "mllama", "qwen3_vl_moe", "granite"), ("nvfp4", "fp8", "none")
    runs = [
        job(f"--recipe={recipe}", kind=kind, name=f"{kind}-{recipe}") for kind in kinds for recipe in recipes
    ]
    run_on_ranks(2, runs, tmp_path)
    for run in runs:
        alone = run.again(export=run.export.with_suffix(".alone")).here()
        assert (run.status, run.report["calibration"]["loop"]) == (0, "layer-major"), run.export.name
        assert differing_tensors(run.export, alone.export) == []
        assert run.report["perplexity"] == alone.report["perplexity"]
