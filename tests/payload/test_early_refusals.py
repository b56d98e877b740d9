"""What an exporter cannot write is refused before calibration, and nothing else is."""

import pytest

from clusterq.base.errors import BadInput
from clusterq.plan.recipes import find_recipe
from clusterq.workloads.quantize.inspection import inspect_inputs
from payload import trained
from payload.runs import preset
from support.plans import draft

QUICK = ("--no-eval", "--calib-size=2", "--seq-len=8")


@pytest.mark.parametrize(
    ("kind", "name", "flags", "words"),
    [
        ("llama", "mxint8", [], "INT8 in blocks"),
        ("gpt_oss", "int8_weight_only", [], "cannot pack the experts of a gpt_oss model"),
        ("gpt_oss", "q8_0", [], "cannot pack the experts"),
        ("llama4", "w4a8_awq_beta", ["--skip-layers=o_proj"], "cannot pack the experts"),
        ("llama4", "int4_awq", ["--skip-layers=experts"], "experts in Llama4TextMoe"),
        ("gpt_oss", "nvfp4_awq_lite", [], "experts in GptOssMLP"),
        ("gpt_oss", "nvfp4_svdquant", [], "experts in GptOssMLP"),
        ("olmoe", "int4_awq", [], "experts in OlmoeSparseMoeBlock"),
        ("olmoe", "int4_blockwise_weight_only", ["--loop=ordinary"], "experts in OlmoeSparseMoeBlock"),
    ],
)
def test_what_modelopt_cannot_export_is_refused_before_any_layer_is_loaded(
    job, refused, tmp_path, kind, name, flags, words
):
    run = job(preset(name, tmp_path), *flags, *QUICK, kind=kind)
    assert words in refused(run)
    assert "load" not in {event["phase"] for event in run.events()}


@pytest.mark.parametrize(
    ("kind", "name", "flags"),
    [
        ("llama4", "int8_smoothquant", ["--skip-layers=experts"]),
        ("gpt_oss", "nvfp4_awq_clip", []),
        ("olmoe", "int4_blockwise_weight_only", []),
        ("mixtral", "int4_awq", []),
    ],
)
def test_their_neighbours_are_exported(job, tmp_path, kind, name, flags):
    assert job(preset(name, tmp_path), *flags, *QUICK, kind=kind).here().status == 0


@pytest.mark.parametrize(
    ("kind", "flags", "command"),
    [
        ("bloom", ["--serve-on=h100"], "vllm serve"),
        ("llama", ["--export-format=hf", "--engine=vllm", "--serve-on=h100"], "vllm serve"),
        ("llama4", ["--engine=trtllm", "--serve-on=h100"], "trtllm-serve"),
    ],
)
def test_a_search_is_judged_by_the_formats_that_it_chooses(job, kind, flags, command):
    run = job("--recipe=auto", "--method=max", *flags, *QUICK, kind=kind).here()
    assert run.status == 0
    assert run.report["serve_command"].startswith(command)


def test_a_search_says_on_both_sides_that_vllm_needs_gpt_oss_experts_unquantized(job):
    run = job("--recipe=auto", "--method=max", *QUICK, kind="gpt_oss").here()
    assert run.report["serve_command"].startswith("vllm serve")
    (warning,) = [text for text in run.report["warnings"] if "exported in 16 bits" in text]
    plan = draft({"quantize.model": str(run.model), "quantize.dataset": "builtin"})
    (finding,) = [found for found in inspect_inputs(plan).findings if found.rule == "budget"]
    assert finding.severity == "warning"
    assert finding.message.startswith(warning)


def test_a_search_that_would_only_enlarge_its_source_is_refused_on_both_sides(job, models, refused, tmp_path):
    source, _ = trained.save_mxfp4(models("gpt_oss"), tmp_path / "mxfp4", tmp_path / "plain")
    assert "Serve the source as it is" in refused(job("--recipe=auto", *QUICK, model=source))
    settings = {"quantize.model": str(source), "quantize.dataset": "builtin"}
    for allowed, severity in (({}, "error"), ({"quantize.max_size": "1GB"}, "warning")):
        findings = inspect_inputs(draft(settings | allowed)).findings
        assert [found.severity for found in findings if found.rule == "budget"] == [severity]


def test_a_misspelt_algorithm_is_refused_on_both_sides(job, refused, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("metadata: {recipe_type: ptq}\nquantize: {algorithm: GPTQ, quant_cfg: []}\n")
    assert "Did you mean gptq?" in refused(job(f"--recipe={recipe}"))
    with pytest.raises(BadInput, match="unknown algorithm 'GPTQ'"):
        find_recipe(str(recipe))
