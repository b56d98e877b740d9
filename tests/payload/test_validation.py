"""The report's figures against other ways to get them, and the checks against damaged exports."""

import json
import math
import shutil
from dataclasses import asdict

import pytest
import torch
from rich.console import Console

from clusterq.runs.report import StoredReport
from clusterq.views.report import report_view
from clusterq_ptq.number_formats import E2M1_VALUES, encode_e2m1, mx_round_trip, nvfp4_round_trip, round_e2m1
from clusterq_ptq.spec.options import parse_options
from clusterq_ptq.spec.report import Report
from clusterq_ptq.spec.schema import from_json
from payload.damage import after_export, changing
from payload.reader import differing_tensors, load_tensors
from payload.runs import Run
from support.cluster import REPOSITORY

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    return Run(models("llama"), tmp_path_factory.mktemp("finished") / "out").here()


def excluding(*patterns):
    def damage(folder):
        config = json.loads((folder / "hf_quant_config.json").read_text())
        config["quantization"]["exclude_modules"] = patterns
        (folder / "hf_quant_config.json").write_text(json.dumps(config))

    return damage


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (changing(f"{UP}.weight", lambda _: None), f"{UP}.weight is missing"),
        (changing(f"{UP}.input_scale", lambda _: None), f"{UP}.weight has no input_scale"),
        (changing(f"{UP}.input_scale", lambda t: t * 0), f"{UP}.input_scale is not finite and positive"),
        (changing(f"{UP}.weight_scale_2", lambda t: t * math.nan), "not finite"),
        (changing(f"{UP}.weight", lambda t: t[:128]), "decodes to shape [128, 128]"),
        (changing("model.norm.weight", lambda t: t * 2), "differs from the source"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / "model-00002-of-00004.safetensors").write_bytes(b"x"), "cannot be read"),
        (excluding("model.layers.*"), "is quantized, but hf_quant_config.json says that it is not"),
        (excluding(), "layers.0.mlp.up_proj.weight is not quantized, but"),
    ],
)
def test_a_damaged_export_is_not_published(job, refused, monkeypatch, damage, problem):
    after_export(monkeypatch, damage)
    run = job("--skip-layers=layers.0.mlp")
    assert "failed verification" in refused(run, status=1)
    assert any(problem in found for found in run.report["verification"]["problems"])
    assert (run.report["status"], run.report["export_dir"]) == ("rejected", f"{run.export}.rejected")
    assert not run.export.exists()
    assert not run.hidden.exists()


@pytest.mark.parametrize(("kind", "recipe"), [("llama", "fp8"), ("llama", "int8_sq"), ("moe", "nvfp4")])
def test_perplexity_equals_that_of_modelopts_simulation(job, models, kind, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
    from transformers import AutoModelForCausalLM

    from clusterq_ptq.quantizers.plain_kernels import plain_kernels
    from payload.baseline import calibrate_stock

    # Large weights make rounding matter, and float32 keeps other noise from tipping it.
    model = models(kind, initializer_range=0.2, num_hidden_layers=1, dtype="float32")
    run = job(f"--recipe={recipe}", "--kv-cache=none", "--max-perplexity-increase=1000", model=model).here()
    simulated, samples = calibrate_stock(parse_options(run.argv))
    tokens = torch.tensor(samples.held_out)

    @torch.no_grad()
    def perplexity(of):
        with plain_kernels():
            return math.exp(of(input_ids=tokens, labels=tokens).loss)

    reported = run.report["perplexity"]
    assert reported["before"] == pytest.approx(
        perplexity(AutoModelForCausalLM.from_pretrained(model)), rel=1e-4
    )
    requantize_resmooth_fused_llm_layers(simulated)  # as the export does: q, k and v share their scales
    distance = abs(reported["after"] / perplexity(simulated) - 1)
    mtq.disable_quantizer(simulated, "*input_quantizer")
    distance_from_weights_only = abs(reported["after"] / perplexity(simulated) - 1)
    assert distance < min(1e-3, distance_from_weights_only / 5)


def test_experts_that_saw_no_token_are_named(job, models):
    from transformers import AutoModelForCausalLM

    from payload.baseline import calibrate_stock

    run = job("--calib-size=1", "--seq-len=3", "--no-eval", model=models("moe", num_experts=16)).here()
    tokens = torch.tensor(calibrate_stock(parse_options(run.argv))[1].batches[0])
    routing = AutoModelForCausalLM.from_pretrained(run.model)(tokens, output_router_logits=True).router_logits
    expected = {
        f"model.layers.{layer}.mlp.experts": sorted(
            set(range(16)) - set(logits.topk(2).indices.flatten().tolist())
        )
        for layer, logits in enumerate(routing)
    }
    assert run.report["calibration"]["idle_experts"] == expected
    assert "saw no token" in run.report["warnings"][0]


def test_experts_that_the_source_stacks_are_accounted_for(job, models, tmp_path):
    from transformers import AutoModelForCausalLM

    model = shutil.copytree(models("moe"), tmp_path / "stacked")
    AutoModelForCausalLM.from_pretrained(models("moe")).save_pretrained(model, save_original_format=False)
    assert load_tensors(model)["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    stacked, apart = job(model=model).here(), job(kind="moe", name="apart").here()
    assert differing_tensors(stacked.export, apart.export) == []
    assert stacked.report["verification"]["layers"] == apart.report["verification"]["layers"]
    assert stacked.report["perplexity"] == apart.report["perplexity"]


def test_the_e2m1_encoder_equals_modelopts_on_and_around_every_boundary():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    grid = torch.arange(-8, 8.01, 0.125)
    values = torch.cat([grid, grid.nextafter(grid + 1), grid.nextafter(grid - 1), torch.randn(10_000) * 3])
    codes = encode_e2m1(values.clone())
    assert codes.equal(NVFP4QTensor._cast_fp4(values.clone()))
    assert round_e2m1(values).equal(torch.tensor(E2M1_VALUES)[codes.long()])


def test_block_round_trips_equal_modelopts_packing():
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    torch.manual_seed(0)
    values = torch.randn(64, 256) * torch.randn(64, 1).exp()
    packed, scale, tensor_scale = NVFP4QTensor.quantize(values, 16)
    expected = packed.dequantize(scale=scale, double_scale=tensor_scale, block_sizes={-1: 16})
    assert nvfp4_round_trip(values, tensor_scale).equal(expected)
    packed, scale = MXFP8QTensor.quantize(values)
    assert mx_round_trip(values, 8).equal(packed.dequantize(scale=scale))


def test_the_docs_name_every_field_of_the_report(finished):
    def fields(node):
        if isinstance(node, list):
            return {name for item in node for name in fields(item)}
        return set(node).union(*map(fields, node.values())) if isinstance(node, dict) else set()

    docs = (REPOSITORY / "docs" / "quality.md").read_text()
    assert sorted(name for name in fields(finished.report) if f"`{name}`" not in docs) == []


def test_the_schema_reads_a_real_report_whole(finished):
    installed = {name: version for name, version in finished.report["versions"].items() if version}
    assert asdict(from_json(Report, finished.report)) == finished.report | {"versions": installed}


def shown(report):
    console = Console(width=80, force_terminal=False)
    with console.capture() as capture:
        console.print(report_view(StoredReport.parse(report)))
    return capture.get()


def test_the_view_shows_a_real_report(finished):
    report = finished.report
    text = shown(report | {"estimate": {"memory_bytes_per_rank": 3 * 2**30}})
    assert f"{report['perplexity']['before']:.2f} → {report['perplexity']['after']:.2f}" in text
    assert "estimated 3.0 GiB" in text
    assert "vllm serve" in text


def test_the_view_survives_missing_fields_and_shows_markup_as_text(finished):
    for key in finished.report:
        assert shown(finished.report | {key: None})
    assert "not measured" in shown({})
    text = shown({"model": "[/red]\x1b[2J", "warnings": ["[link=x]y"], "phases": [{"name": "[bold]"}]})
    assert all(part in text for part in ("[/red]", "[link=x]y", "[bold]"))
    assert "\x1b" not in text
