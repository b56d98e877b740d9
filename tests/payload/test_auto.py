"""`--recipe auto` and the sensitivity of named recipes, on tiny models."""

import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from clusterq.workloads.quantize.inspection import inspect_inputs
from clusterq_ptq.search import choice, sensitivity
from clusterq_ptq.spec.export_folder import RECIPE_FILE
from clusterq_ptq.spec.sizes import parse_size
from payload.gpus import needs_stand_in
from payload.reader import differing_tensors
from payload.runs import Run, run_on_ranks
from support.plans import draft

TOUCHY = "model.layers.1.mlp.down_proj"
# The touchy model is within this only if its touchy layer has more than four bits.
BUDGET = "--max-kl=0.002"
# Rounding plainly keeps the runs short. The tests that need the default method leave this out.
PLAIN = "--method=max"
SENSITIVITY_STEPS = 6


@pytest.fixture(scope="module")
def touchy(models, tmp_path_factory):
    """A Llama in which one layer loses far more in four bits than the others."""
    folder = shutil.copytree(models("llama"), tmp_path_factory.mktemp("touchy") / "model")
    tensors = load_file(folder / "model.safetensors")
    # Large weights for inputs that are always zero change nothing but the scales.
    tensors["model.layers.1.mlp.up_proj.weight"][::16] = 0
    tensors[f"{TOUCHY}.weight"] *= 4
    tensors[f"{TOUCHY}.weight"][:, ::16] = 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def auto(touchy, tmp_path_factory):
    def make(*flags, model=touchy, **fields):
        return Run(model, tmp_path_factory.mktemp("run") / "out", ("--recipe=auto", *flags), **fields)

    return make


@pytest.fixture(scope="module")
def finished(auto):
    @cache
    def run(*flags):
        done = auto(*flags).here()
        assert done.status == 0
        assert not done.hidden.exists()
        return done

    return run


@pytest.fixture
def misled(monkeypatch):
    """`misled(factor)` makes every prediction that many times what it should be."""

    def mislead(factor):
        for method in ("max", "best"):
            gain = sensitivity._GAINS.get(method, sensitivity._Gain())
            wrong = sensitivity._Gain(gain.compensates, factor * gain.for_int4, factor * gain.for_others)
            monkeypatch.setitem(sensitivity._GAINS, method, wrong)

    return mislead


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def formats(run):
    return {group["name"]: group["format"] for group in run.report["sensitivity"]}


def tries(run):
    return run.report["search"]["attempts"]


def test_the_touchy_layer_gets_the_wide_format_and_the_budget_holds(finished):
    report = finished(BUDGET, PLAIN).report
    by_harm = sorted(report["sensitivity"], key=lambda group: -group["kl_by_format"]["w4a16"])
    assert (by_harm[0]["name"], by_harm[0]["format"]) == (TOUCHY, "w8a16")
    assert by_harm[-1]["format"] == "w4a16"
    assert report["quality"]["kl"] <= report["search"]["max_kl"] == 0.002
    assert sum(group["kl"] for group in by_harm) == pytest.approx(report["quality"]["kl"], rel=0.01)
    first = report["search"]["attempts"][0]
    assert first["predicted_kl"] == pytest.approx(first["kl"], rel=0.3)
    assert report["search"]["frontier"][0]["kl"] > 0.002 > report["search"]["frontier"][-1]["kl"]
    # Without a GPU to go by, only what all of Ampere and newer run fast is offered.
    assert not {"fp8_dynamic", "nvfp4"} & set(report["search"]["formats"])
    assert (report["method"], report["kv_cache_format"]) == ("max", None)


def test_a_miss_keeps_layers_and_its_recipe_gives_the_same_export(auto, models, misled, monkeypatch):
    misled(0.6)
    monkeypatch.setattr(choice, "_WORTH_KEEPING", 1)  # In so small a model every group is a large step.
    run = auto("--max-kl=0.00026", model=models("llama")).here()
    first, *_, last = tries(run)
    assert first["kl"] > 0.00026 >= run.report["quality"]["kl"] == pytest.approx(last["kl"], rel=1e-3)
    assert last["kept_layers"] == run.report["calibration"]["resumed_layers"] > 0
    assert run.report["method"] == "best"
    assert sum(phase["name"] == "sensitivity" for phase in run.report["phases"]) == 1

    again = auto(f"--recipe={run.export / RECIPE_FILE}", "--no-eval", model=run.model).here()
    assert differing_tensors(run.export, again.export) == []
    assert (run.export / "config.json").read_text() == (again.export / "config.json").read_text()


def test_an_export_far_within_the_budget_is_made_smaller(auto, misled):
    misled(20)
    run = auto(BUDGET, PLAIN).here()
    assert run.report["export_bytes"] < 0.9 * tries(run)[0]["size_bytes"]
    assert run.report["quality"]["kl"] <= 0.002


def test_a_looser_try_that_misses_leaves_the_earlier_export_even_after_a_stop(auto, misled, monkeypatch):
    misled(20)
    monkeypatch.setattr(choice, "AIMS", (0.9, 1000))
    run = auto(BUDGET, PLAIN, stop_at=SENSITIVITY_STEPS + 3 + 1).here()
    assert not run.export.exists()
    run.again().here()
    assert [attempt["is_export"] for attempt in tries(run)] == [True, False]
    assert tries(run)[1]["kl"] > 0.002 >= run.report["quality"]["kl"]
    assert run.report["export_bytes"] == tries(run)[0]["size_bytes"]


def test_an_export_above_the_budget_is_never_published(auto, misled, monkeypatch, refused):
    misled(0.001)
    monkeypatch.setattr(choice, "AIMS", (0.9,))
    run = auto(BUDGET, PLAIN)
    assert re.search(r"above the limit of 0.002.*the only try.*--max-kl", refused(run, status=1))
    assert not run.export.exists()
    assert not run.hidden.exists()
    assert (run.export.with_name("out.rejected") / RECIPE_FILE).exists()


def test_stops_anywhere_give_the_same_export(auto, finished):
    run = auto(BUDGET, PLAIN)
    # In the forward pass, at its end, in the backward pass, and in the first try.
    for steps in (1, 2, 1, 3):
        assert run.again(stop_at=steps).here().status == 0
        assert not run.export.exists()
    run.again().here()
    assert run.report["calibration"]["resumed_layers"] == 1
    assert run.report["sensitivity"] == finished(BUDGET, PLAIN).report["sensitivity"]
    assert differing_tensors(run.export, finished(BUDGET, PLAIN).export) == []


def with_zeros(content):
    return content[:-300] + bytes(200) + content[-100:]


@pytest.mark.parametrize(
    ("steps", "name", "damage"),
    [
        (SENSITIVITY_STEPS + 1, "try-1/checkpoint/*.safetensors", with_zeros),
        slow(SENSITIVITY_STEPS + 1, "search.json", lambda content: bytes(len(content))),
        slow(SENSITIVITY_STEPS + 1, "search.json", lambda content: content.replace(b': "w4', b': "w8')),
        slow(4, "sensitivity-*/activations/costs-*.json", lambda content: bytes(len(content))),
    ],
)
def test_a_damaged_save_is_made_again(auto, finished, steps, name, damage):
    run = auto(BUDGET, PLAIN, stop_at=steps).here()
    (saved,) = run.hidden.glob(f"*/{name}")
    saved.write_bytes(damage(saved.read_bytes()))
    assert run.again().here().status == 0
    assert run.report["calibration"]["resumed_layers"] == 0
    assert differing_tensors(run.export, finished(BUDGET, PLAIN).export) == []


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_both_sides_refuse_a_size_with_the_same_nearest_which_then_holds(auto, models, refused, kind):
    plan = {"quantize.model": str(models(kind)), "quantize.dataset": "builtin", "quantize.max_size": "1kB"}
    (error,) = [found for found in inspect_inputs(draft(plan)).findings if found.severity == "error"]
    nearest = re.fullmatch(r"Pass --max-size (\S+) or more\.", error.fix)[1]
    run = auto("--max-size=1kB", model=models(kind))
    assert error.fix in refused(run)
    assert not run.hidden.exists()

    run = run.again(f"--max-size={nearest}", PLAIN, "--no-eval").here()
    assert 0.95 * parse_size(nearest) < run.report["export_bytes"] <= parse_size(nearest)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-kl=1e-12"], "next to nothing to quantize"),
        (["--max-kl=0.00001", "--max-size=330kB"], "No export is within both"),
    ],
)
def test_a_kl_that_cannot_be_met_is_refused_before_any_layer_is_quantized(auto, refused, flags, words):
    run = auto(*flags)
    assert re.search(rf"{words}.*Pass --max-kl", refused(run))
    assert "calibrate" not in {event["phase"] for event in run.events()}
    assert not run.hidden.exists()


def test_skipped_layers_take_their_fused_ones_and_the_cache_is_decided_by_its_cost(finished):
    run = finished(PLAIN, "--serve-on=h100", "--skip-layers=layers.0.self_attn.k_proj")
    assert "model.layers.0.self_attn.q_proj" not in formats(run)
    assert run.report["search"]["kv_cache_kl"] < 0.005
    assert run.report["kv_cache_format"] == "FP8"
    tight = finished(PLAIN, "--serve-on=h100", "--max-kl=0.000003", "--no-eval")
    assert tight.report["kv_cache_format"] is None
    assert "unquantized" in formats(tight).values()
    assert any("was not checked" in warning for warning in tight.report["warnings"])


def test_a_named_recipe_reports_each_layers_share_and_is_held_to_the_size(auto, refused):
    run = auto("--recipe=w4a16", PLAIN, "--max-size=100kB")
    assert "above --max-size 100kB" in refused(run, status=1)
    layers = run.report["sensitivity"]
    assert [(layer["name"], layer["format"]) for layer in layers] == [
        (f"model.layers.{number}", "w4a16") for number in range(3)
    ]
    assert layers[1]["kl"] > 3 * max(layers[0]["kl"], layers[2]["kl"])
    assert sum(layer["kl"] for layer in layers) == pytest.approx(run.report["quality"]["kl"], rel=0.3)
    assert "--skip-layers model.layers.1 " in " ".join(run.report["advice"])


def test_masks_of_bytes_in_the_source_do_not_keep_the_budget_from_being_checked(auto, models, tmp_path):
    folder = shutil.copytree(models("gpt_neox"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["gpt_neox.layers.0.attention.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    report = auto(PLAIN, model=folder).here().report
    assert report["limit_unchecked"] is None
    assert 0 < report["quality"]["kl"] <= 0.05


@pytest.mark.parametrize(
    "kind",
    [
        "moe",
        "nemotron_h",
        *map(slow, ["llama4", "granite", "falcon", "qwen3_next", "deepseek_v3", "mllama"]),
    ],
)
def test_the_prediction_holds_for_other_architectures(auto, models, kind):
    run = auto(PLAIN, "--max-size=1GB", "--no-eval", model=models(kind)).here()
    predicted = sum(group["kl_by_format"]["w4a16"] for group in run.report["sensitivity"])
    real = auto("--recipe=w4a16", PLAIN, model=models(kind)).here().report["quality"]["kl"]
    assert predicted == pytest.approx(real, rel=0.5)


@pytest.mark.parametrize(
    ("kind", "flags", "offered"),
    [
        ("shared_kv", [], {"w4a16"}),
        ("llama", ["--export-format=hf", "--serve-on=b200"], {"nvfp4", "fp8"}),
        ("llama", ["--export-format=trtllm", "--serve-on=h100"], {"fp8"}),
        slow("llama", ["--engine=trtllm", "--serve-on=a100"], {"w4a16"}),
        slow("llama", ["--export-format=trtllm"], {"w4a16"}),
        slow("moe", ["--engine=sglang", "--kv-cache=fp8", "--method=awq"], {"w4a16"}),
    ],
)
def test_other_layouts_and_models_that_are_no_plain_chain(auto, models, kind, flags, offered):
    run = auto(*flags, model=models(kind)).here()
    assert run.status == 0
    assert offered <= set(run.report["search"]["formats"])
    assert run.report["export_bytes"] < 0.7 * run.report["source_bytes"] or kind == "shared_kv"
    assert run.report["weight_format"]


@needs_stand_in
def test_two_gpus_measure_what_one_cpu_does_and_resume_its_save(auto, models, tmp_path):
    flags = ("--max-size=1GB", "--no-eval", "--serve-on=h100")
    on_cpu = auto(*flags, model=models("nemotron_h")).here()
    stopped = auto(*flags, model=models("nemotron_h"), device="cuda", stop_at=6)
    named = auto("--recipe=nvfp4", model=models("moe"), device="cuda")
    run_on_ranks(2, [stopped, stopped.again(), named], tmp_path)
    assert len(named.report["sensitivity"]) == 3
    for ours, theirs in zip(stopped.report["sensitivity"], on_cpu.report["sensitivity"], strict=True):
        assert ours["kl_by_format"] == pytest.approx(theirs["kl_by_format"], rel=0.1)
