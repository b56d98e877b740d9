"""Where an export is served: the GPU's name, the layout, and what is refused before the queue."""

from pathlib import Path

import pytest

from clusterq.workloads import checks
from clusterq.workloads.quantize import serving
from clusterq.workloads.quantize.model_facts import ModelFacts, Tensor
from clusterq_ptq.spec.engines import SGLANG, TRTLLM, VLLM
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_formats import LAYOUT_COMMENT, find_export_format
from clusterq_ptq.spec.gpus import find_gpu
from clusterq_ptq.spec.options import parse_options
from clusterq_ptq.spec.schemes import SCHEMES, scheme_of
from clusterq_ptq.spec.target import Target
from support.plans import cluster, draft, node

NAMES = {
    70: "v100 tesla_v100-sxm3-32gb teslav100 V100S",
    75: "t4 rtx2080ti rtx8000 quadro_rtx_6000",
    80: "a100 A100-SXM4-80GB NVlink_A100_40GB nvidia_a100_1g.5gb a100l a800 a30 sm_80",
    86: "a40 a10g rtxa6000 rtx_a4000 3090 8.6",
    89: "l40s l4 rtx4090 nvidia_geforce_rtx_4090 rtx_6000_ada rtx6000ada",
    90: "h100 nvidia_h100_80gb_hbm3 h100nvl h200 gh200 h20 sm90 sm_90a hopper",
    100: "b200 gb200 nvidia_gb200 sm100",
    120: "rtx5090 rtx_pro_6000_blackwell sm120",
    None: "mi210 mi300x gpu 1g.10gb h1000 model_a",
}


@pytest.mark.parametrize("capability", NAMES)
def test_a_gpu_is_known_by_the_names_that_people_and_sites_give_it(capability):
    for name in NAMES[capability].split():
        assert getattr(find_gpu(name), "capability", None) == capability, name


def planned(words, on=None, **resources):
    """`words` is a recipe and then settings, as in "fp8 engine=sglang"."""
    recipe, *settings = words.split()
    job = {"model": "org/model", "recipe": recipe, "dataset": "builtin"}
    job |= dict(setting.split("=") for setting in settings)
    return draft(on=on, base={"quantize": job, "resources": resources})


def findings(words, **resources):
    found = checks.check_locally(planned(words, **resources), Path("/runs"))
    return [finding for finding in found if finding.rule in ("serving", "recipe")]


@pytest.mark.parametrize(
    ("words", "cause", "nearest"),
    [
        ("w8a8 serve_on=b200", "w8a8 on b200, only on Turing to Hopper", "--recipe fp8_dynamic"),
        ("fp8 engine=sglang serve_on=a100", "only on Ada or newer", "--export-format compressed-tensors"),
        ("fp8_block engine=sglang serve_on=a100", "only on Ada or newer", "--engine vllm"),
        ("int4_awq engine=vllm", "does not load W4A16_AWQ", "--recipe w4a16"),
        ("w4a8_awq serve_on=a100", "does not load W4A8_AWQ", "--recipe w4a16"),
        ("int8_sq serve_on=a100", "No other engine", "--recipe w8a16"),
        ("mxfp4 serve_on=b200", "No other engine", "--recipe w4a16"),
        ("nvfp4 engine=trtllm serve_on=h100", "only on Blackwell or newer", "--recipe w4a16"),
        ("w4a16 export_format=hf engine=vllm", "does not load W4A16_AWQ", "--engine trtllm"),
        ("w4a16 export_format=compressed-tensors engine=trtllm", "does not load w4a16", "--engine vllm"),
        ("w4a16 serve_on=v100", "only on Turing or newer", "Name another GPU"),
        ("w4a16 serve_on=mi300x", "no NVIDIA GPU", "sm90"),
        ("w8a8 engine=trtllm", "Only compressed-tensors holds w8a8", "w8a16"),
        ("fp8 export_format=trtllm engine=vllm", "vLLM does not load --export-format trtllm", "Leave out"),
        ("w4a16 kv_cache=nvfp4", "other than plain FP8", "--kv-cache fp8"),
        ("mxfp8 export_format=compressed-tensors", "cannot hold MXFP8", "--export-format hf"),
        ("int4_awq export_format=compressed-tensors", "awq_lite", "--method awq"),
    ],
)
def test_an_export_that_would_not_load_is_refused_with_the_nearest_that_would(words, cause, nearest):
    (finding,) = findings(words)
    assert finding.severity == "error"
    assert cause in finding.message
    assert nearest in finding.fix


@pytest.mark.parametrize(
    "words",
    [
        "w4a16 serve_on=t4",
        "nvfp4 serve_on=a100",
        "w8a8 engine=sglang serve_on=h100",
        "fp8 engine=sglang serve_on=a100 export_format=compressed-tensors",
        "int4_awq engine=trtllm serve_on=a100",
        "int4_awq method=gptq export_format=compressed-tensors",
        "fp8_dynamic engine=trtllm serve_on=h100",
        "none serve_on=v100",
    ],
)
def test_one_that_loads_passes_without_a_word(words):
    assert findings(words) == []


@pytest.mark.parametrize("words", ["int4_awq", "int4_awq serve_on=a100", "w4a8_awq serve_on=h100"])
def test_a_recipe_that_only_tensorrt_llm_loads_stays_usable_and_says_so(words):
    (finding,) = findings(words)
    assert finding.severity == "warning"
    assert "TensorRT-LLM does" in finding.message
    assert "--engine trtllm" in finding.fix


@pytest.mark.parametrize("recipe", ["nvfp4", "int8_sq", "mxfp4"])
def test_a_recipe_of_modelopt_given_alone_runs_on_any_gpu(recipe):
    assert planned(recipe, gpu_type="v100").plan.quantize.serve_on is None
    assert "error" not in [finding.severity for finding in findings(recipe, gpu_type="v100")]


def test_the_serving_gpu_is_the_jobs_own_where_that_is_certain():
    def default(*nodes, **resources):
        return planned("w4a16", cluster(*nodes), **resources).plan.quantize.serve_on

    a100, h100 = node("a", "gpu:a100:4"), node("h", "gpu:nvidia_h100_80gb_hbm3:8")
    assert default(h100) == "nvidia_h100_80gb_hbm3"
    assert default(a100, h100) is None
    assert default(a100, h100, gpu_type="a100") == "a100"
    assert default(node("f", "gpu:4", features=("skylake", "l40s"))) == "l40s"
    assert default(node("m", "gpu:model_a:2")) is None
    assert planned("w4a16 serve_on=t4", cluster(h100)).plan.quantize.serve_on == "t4"
    assert [finding.severity for finding in findings("w8a8", gpu_type="b200")] == ["error"]
    assert [finding.severity for finding in findings("w8a8")] == ["note"]


def test_experts_are_judged_apart_from_dense_layers():
    tensors = {"model.layers.0.mlp.experts.0.up_proj.weight": Tensor((128, 128), 2 * 128 * 128)}
    facts = ModelFacts({"architectures": ["Qwen3MoeForCausalLM"]}, tensors)
    job = planned("w8a8 engine=sglang serve_on=a100").plan.quantize
    (finding,) = serving.check_architecture(job, facts)
    assert (finding.severity, finding.message) == ("error", "SGLang 0.5.23 does not load experts in w8a8.")
    assert "--skip-layers experts" in finding.fix
    assert not list(serving.check_architecture(job.model_copy(update={"skip_layers": ["experts"]}), facts))


def test_experts_that_modelopt_cannot_pack_are_refused_only_in_its_layout():
    def check(words, model_type):
        job = planned(words).plan.quantize
        find_export_format(job.export_format).check_model(job, {"model_type": model_type}, ())

    check("int4_awq", "qwen3_moe")
    check("w8a16", "llama4")
    for words in ("int4_awq", "int8_sq", "w8a16 engine=trtllm", "w4a16 engine=trtllm"):
        with pytest.raises(JobRefused, match="cannot pack the experts of a llama4 model"):
            check(words, "llama4")


def test_the_layout_follows_the_recipe_and_the_engine_unless_it_is_named(tmp_path):
    def layout(*flags):
        return parse_options(["--model=org/model", *flags]).export_format

    plain, marked = tmp_path / "plain.yaml", tmp_path / "marked.yaml"
    plain.write_text("quantize: {}\n")
    marked.write_bytes(f"\ufeff{LAYOUT_COMMENT}\r\nquantize: {{}}\r\n".encode())
    annotated = tmp_path / "annotated.yaml"
    annotated.write_text(f"---\n# Our notes\n{LAYOUT_COMMENT}\nquantize: {{}}\n")
    for recipe in ("w4a16", "auto", marked, annotated):
        assert layout(f"--recipe={recipe}", "--engine=sglang") == "compressed-tensors"
        assert layout(f"--recipe={recipe}", "--engine=trtllm") == "hf"
    for recipe in ("nvfp4", "fp8", "int4_awq", plain):
        assert layout(f"--recipe={recipe}", "--engine=vllm") == "hf"
    assert layout("--recipe=fp8", "--export-format=compressed-tensors") == "compressed-tensors"


@pytest.mark.parametrize(
    ("engine", "gpu", "families"),
    [
        (VLLM, None, "w4a16 nvfp4a16 w8a16"),
        (VLLM, "a100", "w4a16 nvfp4a16 w8a16 w8a8"),
        (VLLM, "h100", "w4a16 nvfp4a16 w8a16 w8a8 fp8 fp8_dynamic fp8_block"),
        (SGLANG, "b200", "w4a16 nvfp4a16 nvfp4 w8a16 fp8 fp8_dynamic fp8_block"),
        (TRTLLM, "b200", "nvfp4 fp8"),
        (SGLANG, "t4", ""),
    ],
)
def test_the_fast_schemes_are_those_that_the_gpu_has_arithmetic_for(engine, gpu, families):
    fast = Target(engine, gpu and find_gpu(gpu)).fast_schemes()
    assert {scheme.family for scheme in fast} == set(families.split())


def test_each_scheme_is_told_from_its_quantizers_settings():
    for scheme in SCHEMES.values():
        assert scheme_of(scheme.weight_settings(searched_scales=True), scheme.input_settings()) == scheme
    assert scheme_of(SCHEMES["fp8"].weight_settings(), None) is None
