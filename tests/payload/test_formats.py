"""Formats by model kinds by ranks: the same bytes as ModelOpt's own, and a report that fits them."""

import json
import shutil
from functools import cache
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from clusterq.plan.recipes import find_recipe
from payload.reader import differing_tensors, load_tensors, relative_errors
from payload.runs import Run, check_equals_stock, run_on_ranks
from payload.tiny_models import make_tokenizer

# The error of rounding normally distributed weights, which the random models have.
ERRORS = {
    "nvfp4": (0.08, 0.11),
    "fp8": (0.02, 0.03),
    "int8_sq": (0.004, 0.02),
    "int4_awq": (0.10, 0.14),
    "w4a8_awq": (0.10, 0.14),
    "mxfp4": (0.10, 0.13),
    "mxfp8": (0.02, 0.03),
    "none": None,
}
KINDS = ("llama", "moe", "nemotron_h", "mixtral", "sliding", "gpt_neox", "shared_kv")
QUICK = (
    *product(KINDS, ["nvfp4"]),
    ("moe", "fp8"),
    ("nemotron_h", "int8_sq"),
    ("llama", "int4_awq"),
    ("moe", "w4a8_awq"),
    ("llama", "mxfp4"),
    ("nemotron_h", "mxfp8"),
    ("moe", "none"),
)
REST = tuple(case for case in product(KINDS, ERRORS) if case not in QUICK)
TABLE = [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in REST)]


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    """`results(kind, recipe, ranks, device)` is the finished run. Runs on two ranks share a launch."""

    def new_run(kind, recipe, device):
        return Run(models(kind), tmp_path_factory.mktemp("run") / "out", (f"--recipe={recipe}",), device)

    @cache
    def launch(cases, device):
        runs = {case: new_run(*case, device) for case in cases}
        run_on_ranks(2, list(runs.values()), tmp_path_factory.mktemp("launch"))
        return runs

    @cache
    def result(kind, recipe, ranks, device):
        if ranks == 1:
            return new_run(kind, recipe, device).here()
        return launch(QUICK if (kind, recipe) in QUICK else REST, device)[kind, recipe]

    return result


@pytest.mark.parametrize(("kind", "recipe"), TABLE)
def test_one_rank_equals_modelopt(results, kind, recipe):
    run = results(kind, recipe, 1, "cpu")
    check_report(run, kind, recipe)
    check_equals_stock(run)


@pytest.mark.parametrize(("kind", "recipe"), TABLE)
def test_two_ranks_equal_one(results, kind, recipe):
    run = results(kind, recipe, 2, "cpu")
    if "awq" in recipe and kind == "shared_kv":
        check_refused_on_two_ranks(run)
        return
    alone = results(kind, recipe, 1, "cpu")
    check_report(run, kind, recipe)
    if "awq" in recipe:  # Its statistics are sums, whose order differs. test_modelopt_awq.py compares them.
        return
    assert differing_tensors(run.export, alone.export) == []
    assert run.report["world_size"] == 2
    placed_alike = run.report["calibration"] | {
        "layer_placement": alone.report["calibration"]["layer_placement"]
    }
    assert placed_alike == alone.report["calibration"]
    for section in ("verification", "perplexity"):
        assert run.report[section] == alone.report[section]


def test_an_independent_reader_finds_the_reported_errors(results):
    run = results("nemotron_h", "nvfp4", 2, "cpu")
    errors = relative_errors(run.export, run.model)
    worst = run.report["verification"]["worst_tensors"][0]
    assert worst["name"] == max(errors, key=errors.get)
    assert worst["relative_error"] == pytest.approx(errors[worst["name"]], rel=1e-4)


def test_the_mtp_head_is_carried_over_and_declared_unquantized(results):
    run = results("nemotron_h", "nvfp4", 2, "cpu")
    source, exported = load_tensors(run.model), load_tensors(run.export)
    head = [name for name in source if name.startswith("mtp.")]
    assert len(head) == 4
    assert all(exported[name].equal(source[name]) for name in head)
    assert any(name.startswith("mtp") for name in quantization(run)["exclude_modules"])


def test_every_rank_reports_every_phase(results):
    run = results("llama", "nvfp4", 2, "cpu")
    for rank in (0, 1):
        events = run.events(rank)
        assert (events[0]["event"], events[0]["phase"], events[-1]["event"]) == ("start", None, "done")
        assert {(e["format"], e["rank"], e["world_size"]) for e in events} == {(1, rank, 2)}
        for phase in ("prepare", "load", "calibrate", "export", "verify", "evaluate"):
            steps = [e for e in events if e["event"] == "progress" and e["phase"] == phase]
            done = [step["done"] for step in steps]
            assert (done[0], done[-1], done) == (0, steps[0]["total"], sorted(done))
        assert 0 < events[-2]["memory_bytes"] <= run.report["peak_memory_bytes"] * 1.01


@pytest.mark.parametrize(("choice", "declared"), [("none", None), ("fp8", "FP8"), ("nvfp4", "NVFP4")])
def test_kv_cache_choice(job, choice, declared):
    run = job(f"--kv-cache={choice}", "--no-eval").here()
    assert run.report["kv_cache_format"] == declared
    assert ("model.layers.0.self_attn.k_proj.k_scale" in load_tensors(run.export)) == bool(declared)
    check_equals_stock(run)


def test_skipped_layers_stay_as_they_are(job, models):
    model = models("llama", num_hidden_layers=11)
    run = job("--skip-layers=layers.1", "--skip-layers=layers.[23].mlp", "--no-eval", model=model).here()
    packed = {name.removeprefix("model.layers.") for name in relative_errors(run.export, model)}
    assert {"10.mlp.up_proj.weight", "2.self_attn.q_proj.weight"} <= packed
    assert not [name for name in packed if name.startswith(("1.", "2.mlp", "3.mlp"))]
    assert run.report["verification"]["problems"] == []


def test_tensorrt_llm_export_is_split_for_inference(job):
    run = job("--recipe=fp8", "--export-format=trtllm", "--decoder-type=llama", "--inference-tp=2").here()
    config = json.loads((run.export / "config.json").read_text())
    assert (config["architecture"], config["mapping"]["tp_size"]) == ("LlamaForCausalLM", 2)
    halves = [load_file(run.export / f"rank{rank}.safetensors") for rank in (0, 1)]
    name = "transformer.layers.1.mlp.proj"
    source = load_tensors(run.model)["model.layers.1.mlp.down_proj.weight"].float()
    for half, expected in zip(halves, source.chunk(2, dim=1), strict=True):
        decoded = (
            half[f"{name}.weight"].view(torch.float8_e4m3fn).float() * half[f"{name}.weights_scaling_factor"]
        )
        assert (decoded - expected).norm() / expected.norm() < 0.04
    assert (run.export / "tokenizer.json").exists()
    assert run.report["verification"]["level"] == "structural"
    assert run.report["verification"]["scales"] > 0


def test_a_model_with_its_own_code_needs_trust_and_keeps_its_files(job, refused, tmp_path, monkeypatch):
    from payload import remote_model

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "toy"
    classes = {"AutoConfig": "remote_model.ToyConfig", "AutoModelForCausalLM": "remote_model.ToyForCausalLM"}
    remote_model.ToyForCausalLM(remote_model.ToyConfig(auto_map=classes)).save_pretrained(folder)
    shutil.copy(remote_model.__file__, folder)
    make_tokenizer().save_pretrained(folder)
    assert "--trust-remote-code" in refused(job(model=folder))

    run = job("--trust-remote-code", "--kv-cache=none", model=folder).here()
    assert run.report["calibration"]["loop"] == "layer-major"
    assert run.report["serve_command"] is None
    assert "not known to load ToyForCausalLM" in run.report["warnings"][-1]
    assert (run.export / "remote_model.py").exists()
    check_equals_stock(run)


def quantization(run):
    return json.loads((run.export / "hf_quant_config.json").read_text())["quantization"]


def check_refused_on_two_ranks(run):
    assert run.status == 2
    assert "Use one process" in run.events()[-1]["message"]
    assert not run.export.exists()


def check_report(run, kind, recipe):
    assert run.status == 0
    assert not run.hidden.exists()
    report = run.report
    layer_major = find_recipe(recipe).shards and kind != "shared_kv"
    assert report["calibration"]["loop"] == ("layer-major" if layer_major else "ordinary")
    assert (report["calibration"]["samples"], report["calibration"]["tokens"]) == (7, 7 * 24)
    verification = report["verification"]
    assert (verification["level"], verification["problems"]) == ("decoded", [])
    assert verification["source_tensors"] == len(load_tensors(run.model))
    assert bool(report["serve_command"]) == (recipe in ("nvfp4", "fp8", "mxfp8", "none"))
    if ERRORS[recipe]:
        assert ERRORS[recipe][0] < verification["relative_error"] < ERRORS[recipe][1]
        assert report["export_bytes"] < report["source_bytes"]
        assert report["perplexity"]["after"] != report["perplexity"]["before"]
        assert report["perplexity"]["weights_only"] == (recipe == "int4_awq")
    else:
        assert report["perplexity"]["after"] == report["perplexity"]["before"]
