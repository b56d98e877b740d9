"""The compressed-tensors export: its bytes, however it is run, and its decoder. tests/engines has it loaded."""

import json
import shutil
from functools import cache

import modelopt.torch.quantization as mtq
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file

from clusterq_ptq.exporters.compressed import weights
from clusterq_ptq.quantizers.plain_kernels import plain_kernels
from clusterq_ptq.quantizers.row_scales import take_inputs_of_any_shape
from clusterq_ptq.recipe import ALL_OFF
from clusterq_ptq.spec.schemes import SCHEMES
from clusterq_ptq.validation.compressed import COMPRESSED_DECODERS, open_compressed_export
from payload.gpus import call_on_gpu, needs_stand_in
from payload.reader import differing_tensors, load_tensors
from payload.runs import HERE, Run, run_on_ranks

CPU = torch.device("cpu")
COMPRESSED = ("--export-format=compressed-tensors", "--method=max", "--no-eval")
QUANTIZED = [scheme for scheme in SCHEMES.values() if scheme.element]
FAMILIES = sorted({scheme.family for scheme in QUANTIZED})
MIXTURE = HERE.parent / "engines/recipes/compressed_mixture.yaml"


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    @cache
    def run(recipe, *flags, kind="moe"):
        # With as many heads for keys as for queries, blocks of 128 fit every layer.
        model = models(kind, num_hidden_layers=2, num_key_value_heads=4)
        done = Run(model, tmp_path_factory.mktemp("run") / "out", (f"--recipe={recipe}", *COMPRESSED, *flags))
        assert done.here().status == 0
        return done

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_our_decoder_agrees_with_the_librarys_and_the_table_has_the_bytes(finished, family):
    run = finished(family)
    declared = json.loads((run.export / "config.json").read_text())["quantization_config"]
    (group,) = QuantizationConfig.model_validate(declared).config_groups.values()
    export, tensors = open_compressed_export(run.export, CPU), load_tensors(run.export)
    source = load_tensors(run.model)
    assert run.report["weight_format"] == family.upper()
    for leaf in ("self_attn.k_proj", "mlp.experts.3.up_proj", "mlp.experts.0.down_proj"):
        layer = f"model.layers.1.{leaf}."
        stored = {
            name.removeprefix(layer): tensor for name, tensor in tensors.items() if name.startswith(layer)
        }
        key = f"{layer}weight"
        assert sum(tensor.nbytes for tensor in stored.values()) == SCHEMES[family].size(*source[key].shape)
        ours = export.decode(key, export.stored([key])[key])
        theirs = BaseCompressor.get_value_from_registry(group.format).decompress(stored, group)["weight"]
        torch.testing.assert_close(
            ours, theirs.float(), rtol=2**-7, atol=0
        )  # The library computes in 16 bits.
        error = (ours - source[key]).norm() / ours.norm()
        assert error < (0.13 if SCHEMES[family].bits == 4 else 0.03)


def calibrated_linear(scheme, rows=256):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, rows, bias=False))
    mtq.quantize(model, {"quant_cfg": [ALL_OFF, *scheme.rules()], "algorithm": None})
    take_inputs_of_any_shape(model)
    mtq.calibrate(model, "max", lambda _: model(torch.randn(2, 3, 256)))
    return model[0]


def packed(stack, quantizer, scheme):
    return weights.pack_weight(stack, weights.read_maxima(stack, [quantizer] * len(stack), scheme), scheme)


def decoded(tensors, scheme):
    return COMPRESSED_DECODERS[scheme.family.upper()].decode(
        {leaf: stack[0] for leaf, stack in tensors.items()}
    )


@pytest.mark.parametrize("scheme", QUANTIZED, ids=lambda scheme: scheme.name)
@torch.no_grad()
def test_the_files_hold_what_the_quantizer_rounds_to_in_any_batch_size(scheme, monkeypatch):
    with plain_kernels():
        linear = calibrated_linear(scheme, rows=192)  # The last block of 128 rows is cut short.
        quantizer = linear.weight_quantizer
        quantizer.amax = quantizer.amax * 0.8  # as a search for scales leaves it
        expected = quantizer(linear.weight)
        for shape in ((5, 256), (3, 7, 256)):
            inputs = torch.randn(shape).clamp(-2, 2)
            assert torch.equal(linear.input_quantizer(inputs), inputs) == (scheme.inputs is None)
    stack = torch.stack([linear.weight, linear.weight.flip(1), -linear.weight])
    at_once = packed(stack, quantizer, scheme)
    torch.testing.assert_close(decoded(at_once, scheme), expected, rtol=1e-5, atol=0)
    monkeypatch.setattr(weights, "COMPRESSED_AT_ONCE", 50 * 256)
    for leaf, tensor in packed(stack, quantizer, scheme).items():
        assert torch.equal(tensor.view(torch.uint8), at_once[leaf].view(torch.uint8)), leaf


def test_a_negative_scale_puts_the_one_level_more_on_the_positive_side_and_zeros_stay_zeros():
    scheme = SCHEMES["w4a16_g32"]
    weight = torch.stack([torch.arange(-7.0, 9).repeat(2), torch.zeros(32)])[None].bfloat16()
    maxima = weights.Maxima(torch.tensor([[[-7.0], [0.0]]]), torch.ones(1, 1, 1))
    assert torch.equal(decoded(weights.pack_weight(weight, maxima, scheme), scheme), weight[0].float())


def kernel_calls_to_pack():
    from stand_in_cuda.meters import measuring

    counts = {}
    for scheme in QUANTIZED:
        for experts in (2, 256):
            stack = torch.ones(experts, 128, 128, dtype=torch.bfloat16, device="cuda")
            amax = torch.ones(scheme.scale_shape(128, 128), device="cuda")
            quantizer = type("Calibrated", (), {"amax": amax})
            with measuring() as use:
                packed(stack, quantizer, scheme)
            counts.setdefault(scheme.name, []).append(use.kernel_calls)
    return counts


@needs_stand_in
def test_more_experts_take_no_more_kernel_calls():
    for name, (few, many) in call_on_gpu(kernel_calls_to_pack).items():
        assert 0 < many <= few < 100, name


@pytest.mark.parametrize(("kind", "recipe"), [("moe", "nvfp4"), ("moe", MIXTURE), ("gpt2", "fp8")])
def test_both_pipelines_give_the_same_export(finished, kind, recipe):
    by_layer, whole = finished(recipe, kind=kind), finished(recipe, "--loop=ordinary", kind=kind)
    assert whole.report["calibration"]["loop"] == "ordinary"
    assert differing_tensors(by_layer.export, whole.export) == []
    assert (by_layer.export / "config.json").read_text() == (whole.export / "config.json").read_text()


def test_two_ranks_and_a_resume_give_the_same_bytes(finished, tmp_path):
    alone = finished("nvfp4")
    stopped = alone.again(export=tmp_path / "resumed", stop_at=1).here()
    assert not stopped.export.exists()
    runs = [
        stopped.again(),
        alone.again(export=tmp_path / "by_layer"),
        alone.again("--loop=ordinary", export=tmp_path / "whole"),
    ]
    run_on_ranks(2, runs, tmp_path)
    assert runs[0].report["calibration"]["resumed_layers"] == 1
    for run in runs:
        assert differing_tensors(run.export, alone.export) == []


@pytest.mark.parametrize(("family", "leaf"), [("nvfp4", "weight_global_scale"), ("fp8", "weight_scale")])
def test_layers_that_an_engine_joins_share_their_tensor_scale(finished, family, leaf):
    tensors = load_tensors(finished(family).export)
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.experts.2.gate", "mlp.experts.2.up"]):
        assert len({float(tensors[f"model.layers.0.{name}_proj.{leaf}"]) for name in group}) == 1


def test_a_wrong_shape_in_the_files_is_found(finished, tmp_path):
    folder = shutil.copytree(finished("w4a16").export, tmp_path / "damaged")
    path, name = min(folder.glob("*.safetensors")), "model.layers.0.self_attn.q_proj.weight_shape"
    assert open_compressed_export(folder, CPU).file_problems() == []
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: tensors[name] // 2}, path)
    (problem,) = open_compressed_export(folder, CPU).file_problems()
    assert problem.startswith(name)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--recipe=mxfp8 --export-format=compressed-tensors", "cannot hold the format of model.layers.0"),
        ("--recipe=int4_awq --export-format=compressed-tensors", "--method awq"),
        ("--recipe=w8a8 --serve-on=b200", "These would load: --recipe fp8_dynamic"),
        ("--recipe=fp8 --engine=sglang --serve-on=a100", "--export-format compressed-tensors"),
    ],
)
def test_the_job_refuses_before_any_layer_what_the_login_node_does(job, refused, flags, words):
    assert words in refused(job(*flags.split()))


def test_a_recipe_file_is_refused_for_a_shape_that_the_engines_kernel_lacks(job, models, refused):
    narrow = models("llama", intermediate_size=96)
    assert "multiples of 64 inputs and outputs" in refused(
        job(f"--recipe={MIXTURE}", "--engine=sglang", model=narrow)
    )


@pytest.mark.parametrize(
    ("flags", "declared", "command"),
    [
        ("--recipe=w4a16 --engine=trtllm", "W4A16_AWQ", "trtllm-serve {}"),
        ("--recipe=w8a16 --engine=trtllm", "W8A16", "trtllm-serve {}"),
        ("--recipe=fp8_dynamic --engine=trtllm", "FP8_PER_CHANNEL_PER_TOKEN", "trtllm-serve {}"),
        ("--recipe=nvfp4a16 --export-format=hf", "W4A16_NVFP4", "vllm serve {}"),
        (
            "--recipe=fp8_dynamic --engine=sglang --kv-cache=fp8_cast",
            "FP8_DYNAMIC",
            "python -m sglang.launch_server --model-path {} --kv-cache-dtype=fp8_e4m3",
        ),
    ],
)
def test_each_engine_gets_its_layout_and_its_command(job, flags, declared, command):
    run = job(*flags.split(), "--calib-size=2", "--no-eval").here()
    assert run.status == 0
    assert run.report["weight_format"] == declared
    assert run.report["serve_command"] == command.format(run.export)
