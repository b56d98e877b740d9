"""The table of engines, and every serve command, against vLLM's own loader."""

import contextlib
from itertools import product
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from clusterq.plan.model import Quantize
from clusterq.workloads.quantize import serving
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec import engines, loading
from clusterq_ptq.spec.gpus import GENERATIONS, Gpu
from clusterq_ptq.spec.layers import could_match_after_renaming
from clusterq_ptq.spec.options import parse_options
from clusterq_ptq.spec.schemes import GROUP_SIZES, SCHEMES
from clusterq_ptq.spec.target import Target
from clusterq_ptq.storage.checkpoint import Checkpoint
from engines.cases import CPU, TOKENS, Case, decoded_by_us, load_in_vllm, worst_row_error
from payload.reader import load_tensors
from payload.runs import Run
from payload.tiny_models import KINDS, VISION_KINDS, make_model
from support.model_folders import read_folder

pytestmark = [pytest.mark.timeout(3600), pytest.mark.filterwarnings("ignore::UserWarning")]

ALL_KINDS = [kind for kind in (*KINDS, *VISION_KINDS) if kind != "mllama"]
NVFP4_WEIGHTS = "general/ptq/nvfp4_weight_only-kv_fp16"
# Between them, the two halves have each layer of each architecture quantized once and skipped once.
EACH_ARCHITECTURE = [
    case
    for kind in ALL_KINDS
    for case in (
        Case(kind, "fp8", skipped_half=0),
        Case(kind, "nvfp4", skipped_half=1),
        Case(kind, "mxfp8"),
        Case(kind, "mixed"),
        Case(kind, "with_head", ("--kv-cache=fp8",)),
    )
]
RARER_RECIPES = (NVFP4_WEIGHTS, "per_channel", "none")
CACHE_ALONE = [Case(kind, "none", ("--kv-cache=fp8",)) for kind in ("llama", "moe")]
UNKNOWN_TO_VLLM = [Case("mllama", "fp8")]
EACH_FORMAT = [
    *(Case(kind, recipe) for kind, recipe in product(("llama", "moe"), ("fp8", "nvfp4", *RARER_RECIPES))),
    *(
        Case("llama", recipe)
        for recipe in ("int4_awq", "w4a8_awq", "int8_sq", "mxfp4", "weights_only", "blocks")
    ),
    Case("llama", "general/ptq/nvfp4_mlp_weight_only"),
    Case("llama", "general/ptq/q8_0"),
    Case("llama", "nvfp4", ("--kv-cache=nvfp4",)),
    Case("llama", "nvfp4", ("--skip-layers=layers.1",), settings=(("num_hidden_layers", 11),)),
    Case("llama", "nvfp4", ("--skip-layers=q_proj", "--loop=ordinary")),
    Case("llama", "mixed", ("--loop=ordinary",)),
    Case("moe", "nvfp4", ("--skip-layers=layers.0.mlp.experts.1",)),
    Case("moe", "general/ptq/nvfp4_experts_only_mse-kv_fp8_cast"),
    Case("gpt2", "general/ptq/fp8_default-kv_fp8"),
    Case("gpt2", "general/ptq/fp8_default-kv_fp8", ("--kv-cache=nvfp4_cast",)),
    Case("gpt2", "mxfp8", ("--kv-cache=fp8",)),
    Case("falcon", "fp8", ("--loop=ordinary",)),
    Case("gpt2", "nvfp4", ("--loop=ordinary",)),
    Case("nemotron_h", "models/nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16/ptq/nvfp4-max-calib"),
    *(Case("llama", recipe, settings=(("dtype", "float16"),)) for recipe in ("nvfp4", "mxfp8")),
    Case("llama", "fp8", settings=(("dtype", "float32"),)),
    Case("llama", "fp8", ("--trust-remote-code",)),
    *(Case(kind, "with_head") for kind in ("llama", "mistral", "gpt_neox")),
    *(Case(kind, "everything") for kind in ("llama", "mistral", "qwen2_moe")),
    *CACHE_ALONE,
    *UNKNOWN_TO_VLLM,
]
THE_REST = [
    Case(kind, recipe, flags)
    for kind in ALL_KINDS
    for recipe, flags in [*product(RARER_RECIPES, [()]), ("none", ("--kv-cache=fp8",)), ("with_head", ())]
    if Case(kind, recipe, flags) not in EACH_FORMAT
]


def compressed(kind, recipe, *flags, **fields):
    return Case(kind, recipe, ("--export-format=compressed-tensors", "--method=max", *flags), **fields)


FAMILIES = sorted({scheme.family for scheme in SCHEMES.values() if scheme.element})
# With as many heads for keys as for queries, blocks of 128 fit every layer. Experts get several blocks.
WIDE = (("num_key_value_heads", 4), ("moe_intermediate_size", 256))
EACH_SCHEME = [compressed(kind, family, settings=WIDE) for kind in ("llama", "moe") for family in FAMILIES]
MIXTURES = [compressed(kind, "compressed_mixture") for kind in ("llama", "moe")]
ODD_LAYOUTS = [
    *(compressed(kind, "w4a16") for kind in ("mixtral", "granite", "llama4", "gemma3", "gpt2", "gpt_neox")),
    compressed("qwen3_vl_moe", "w4a16", skipped_half=0),
    compressed("gpt_oss", "w4a16", "--skip-layers=experts"),
    compressed("gpt2", "fp8"),
    compressed("mistral", "with_head", "--kv-cache=fp8"),
    compressed("llama", "fp8_block"),  # Its keys and values are too narrow, and are fp8_dynamic.
    compressed("llama", "w4a16", "--loop=ordinary", settings=(("dtype", "float16"),)),
    Case("llama", "none", ("--export-format=compressed-tensors", "--kv-cache=fp8")),
    Case("moe", "w4a16"),  # by its own method, whose scales may be negative
    Case("moe", "auto", ("--serve-on=h100",)),
]
QUICK_COMPRESSED = [*EACH_SCHEME, *MIXTURES, *ODD_LAYOUTS]
COMPRESSED_IN_EACH_ARCHITECTURE = [
    case
    for kind in ALL_KINDS
    for case in (
        compressed(kind, "w4a16", skipped_half=0),
        compressed(kind, "w8a8", "--kv-cache=fp8", skipped_half=1),
        compressed(kind, "compressed_mixture"),
        # ModelOpt's recipe takes in LFM2's convolution, which the layout cannot hold.
        compressed(kind, "nvfp4", *(["--skip-layers=conv.conv"] if kind == "lfm2" else [])),
    )
    if case not in QUICK_COMPRESSED
]
SLOW = [pytest.param(case, marks=pytest.mark.slow) for case in (*THE_REST, *COMPRESSED_IN_EACH_ARCHITECTURE)]
CASES = [*EACH_ARCHITECTURE, *EACH_FORMAT, *QUICK_COMPRESSED, *SLOW]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """The finished run of each selected case, with vLLM's result beside it. vLLM starts once for all."""
    scratch = tmp_path_factory.mktemp("vllm")
    selected = [
        getattr(item, "callspec", None) for item in request.session.items if item.path == request.path
    ]
    runs, groups = {}, {}
    for case in dict.fromkeys(spec.params["case"] for spec in selected if spec and "case" in spec.params):
        model = scratch / f"{Case(case.kind, 'source', settings=case.settings)}"
        if not model.exists():
            make_model(case.kind, model, **dict(case.settings))
        # An export that would be refused is made all the same, to show that vLLM does not load it.
        with patch.object(loading, "check_loading"):
            runs[case] = Run(model, scratch / str(case), case.arguments(model)).here()
        groups.setdefault(case.kind, []).append(runs[case])
    load_in_vllm(groups.values(), scratch)
    return runs


def in_vllm(run):
    return torch.load(f"{run.export}.vllm.pt")


def faults(run):
    """How vLLM's model differs from the export as we decode it. It is empty if they agree."""
    loaded = in_vllm(run)
    if "refusal" in loaded:
        return [loaded["refusal"]]
    matrices, logits, unrounded = decoded_by_us(run)
    found = []
    for name, weight in loaded["layers"].items():
        # An unrelated row is more than 1.0 away. vLLM rounds fused FP8 layers again, to one scale.
        if not (error := worst_row_error(weight, matrices)) < 0.06:
            found.append(f"{name} is off by {error:.2f}")
    scales = [float(scale) for name, scale in load_tensors(run.export).items() if name.endswith(".k_scale")]
    is_compressed = run.report["export_format"] == "compressed-tensors"
    if is_compressed and any(scale != 1 for scale in scales) and set(loaded["key_scales"]) == {1}:
        found.append("the cache's scales are not read")
    if "logits" in loaded:
        # A last bit's difference tips an input to its next value, so two right results are as far apart as
        # rounding the inputs moves either.
        noise, error = (
            float((other - logits).norm() / logits.norm()) for other in (unrounded, loaded["logits"])
        )
        if not error < 0.03 + 1.5 * noise:
            found.append(f"the logits are off by {error:.3f}, and rounding explains {noise:.3f}")
    return found


@pytest.mark.parametrize("case", CASES, ids=str)
def test_there_is_a_serve_command_exactly_if_vllm_loads_the_export_right(runs, case):
    run = runs[case]
    assert run.status == 0, run.events()[-1]
    if run.report["serve_command"]:
        assert not (found := faults(run)), " ".join(found).replace("\n", " ")
    else:
        assert faults(run), run.report["warnings"]


@pytest.mark.parametrize("case", [*EACH_ARCHITECTURE, *EACH_FORMAT], ids=str)
def test_preflight_foresees_the_command_and_the_table_has_vllms_gpus(runs, case):
    run = runs[case]
    command, loaded = run.report["serve_command"], in_vllm(run)
    if not case.recipe_file:  # the login node reads only part of a file
        job = Quantize(model=str(run.model), recipe=case.recipe, kv_cache=parse_options(run.argv).kv_cache)
        found = [*serving.check_formats(job), *serving.check_architecture(job, read_folder(run.model))]
        assert len(found) == (0 if command else 1)
        assert all(run.report["warnings"][-1].endswith(finding.message) for finding in found)
    if command:
        assert command.split()[:3] == ["vllm", "serve", str(run.export)]
        assert ("--trust-remote-code" in command) == ("--trust-remote-code" in case.flags)
        assert loaded["version"] == engines.VLLM_VERSION
        assert (loaded["min_capability"] or 0) <= GENERATIONS["Ampere"]
        cache = {"FP8": "fp8_e4m3", "NVFP4": "nvfp4", None: "auto"}[run.report["kv_cache_format"]]
        assert loaded["kv_cache"] == cache


@pytest.mark.parametrize("case", CACHE_ALONE, ids=str)
def test_a_cache_alone_is_served_with_its_calibrated_scales(runs, case):
    run = runs[case]
    scales = [float(scale) for name, scale in sorted(load_tensors(run.export).items()) if "k_scale" in name]
    assert len(set(scales)) == 3
    assert in_vllm(run)["key_scales"] == pytest.approx(scales, rel=0.01)  # it holds them in 16 bits
    assert run.report["weight_format"] is None


@pytest.mark.parametrize("case", EACH_SCHEME[: len(FAMILIES)], ids=str)
def test_the_table_has_the_gpus_on_which_vllm_takes_each_scheme(runs, case):
    loaded = in_vllm(runs[case])
    for capability, classes in loaded["schemes"].items():
        target = Target(gpu=Gpu("", capability))
        # vLLM's Python accepts INT8 on Blackwell. It is CUTLASS, compiled without it, that refuses.
        if (case.recipe, capability) != ("w8a8", 100):
            assert target.loads(case.recipe) == bool(classes), capability
        if classes == {"CompressedTensorsW8A16Fp8"}:
            assert SCHEMES[case.recipe] not in target.fast_schemes()
    assert loaded["kernel_limits"]["groups"] == sorted(GROUP_SIZES)
    for hidden, is_taken in loaded["kernel_limits"]["hidden_sizes"].items():
        assert Target().takes(SCHEMES["w8a16"], "mlp.experts.up_proj", 96, hidden) == is_taken


@pytest.mark.parametrize("case", QUICK_COMPRESSED, ids=str)
def test_transformers_generates_from_a_compressed_export_unless_the_report_warns(runs, case):
    run = runs[case]
    _, logits, unrounded = decoded_by_us(run)
    # It rounds the inputs that we do, and the cache too.
    allowed = 0.01 + 1.5 * float((unrounded - logits).norm() / logits.norm())
    allowed += 0.05 if run.report["kv_cache_format"] else 0
    if any("with transformers" in warning for warning in run.report["warnings"]):
        with contextlib.suppress(RuntimeError):
            assert not (logits_in_transformers(run, case.kind) - logits).norm() < allowed * logits.norm()
    else:
        assert (logits_in_transformers(run, case.kind) - logits).norm() < allowed * logits.norm()


@torch.no_grad()
def logits_in_transformers(run, kind):
    auto_class = AutoModelForImageTextToText if kind in VISION_KINDS else AutoModelForCausalLM
    model = auto_class.from_pretrained(run.export)
    answer = model.generate(input_ids=TOKENS[None, :4], min_new_tokens=2, max_new_tokens=2, do_sample=False)
    assert answer.shape == (1, 6)
    return model(input_ids=TOKENS[None]).logits[0].float()


def test_every_architecture_and_format_of_the_table_has_a_case():
    tested = {class_of(kind) for kind in ALL_KINDS}
    assert tested == engines.VLLM_ARCHITECTURES
    loaded = {name for name, support in engines.FORMATS.items() if engines.VLLM in support.engines}
    assert loaded == {"NVFP4", "FP8", "MXFP8", "W4A16_NVFP4", "FP8_PER_CHANNEL_PER_TOKEN", *FAMILIES}


def class_of(kind):
    from transformers.models.auto import modeling_auto

    if kind in VISION_KINDS:
        return modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[VISION_KINDS[kind][0]]
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[KINDS[kind][0]]


@pytest.mark.parametrize("case", [Case(kind, "mxfp8") for kind in ALL_KINDS], ids=str)
def test_preflight_refuses_no_pattern_that_names_a_layer_as_transformers_does(runs, case):
    source = Checkpoint(runs[case].model)
    model = Skeleton(source, CPU, trust_remote_code=False).model
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            assert could_match_after_renaming(name.rpartition(".")[0], source.entries), name
