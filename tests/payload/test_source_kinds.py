"""Each kind of source reads as the plain checkpoint that the library's own conversion gives."""

import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from clusterq.workloads.quantize.inspection import inspect_inputs
from clusterq_ptq.sources import dequantized, merged
from clusterq_ptq.sources.locate import locate
from clusterq_ptq.sources.source import Source
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.options import QuantizeSettings
from clusterq_ptq.spec.source.parts import local_parts
from payload import trained
from payload.reader import load_tensors
from payload.tiny_models import KINDS, VISION_KINDS
from support.plans import draft

ATTENTION = ["q_proj", "v_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
UNTIED = {"tie_word_embeddings": False}


@pytest.fixture
def opened(tmp_path):
    def open_source(model, **settings):
        located = locate(QuantizeSettings(model=str(model), **{k: str(v) for k, v in settings.items()}))
        return Source(*located, lambda: Path(tempfile.mkdtemp(dir=tmp_path)), False)

    return open_source


def inspected(model, **settings):
    values = {f"quantize.{name}": str(value) for name, value in (settings | {"model": model}).items()}
    return inspect_inputs(draft(values | {"quantize.dataset": "builtin", "quantize.recipe": "fp8"}))


def errors_before_the_queue(model, **settings):
    findings = inspected(model, **settings).findings
    return [f"{finding.message} {finding.fix}" for finding in findings if finding.severity == "error"]


def check_equal(source, plain):
    expected = load_tensors(plain)
    described = {key: (entry.shape, entry.dtype) for key, entry in source.entries.items()}
    types = {torch.bfloat16: "BF16", torch.float32: "F32"}
    assert described == {key: (tuple(t.shape), types[t.dtype]) for key, t in expected.items()}
    assert source.size_bytes == sum(tensor.nbytes for tensor in expected.values())
    # Alone on threads, and all at once.
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda key: source.read([key]), expected))
    for tensors in (*alone, source.read(expected)):
        for key, tensor in tensors.items():
            assert torch.equal(tensor.view(torch.uint8), expected[key].view(torch.uint8)), key
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (source.folder, plain))
    assert ours == theirs


ADAPTERS = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}),
    "rslora in a .bin": (
        "llama",
        {},
        {"target_modules": ATTENTION, "use_rslora": True, "safetensors": False},
    ),
    "patterns": (
        "llama",
        {},
        {
            "target_modules": ATTENTION,
            "rank_pattern": {"1.self_attn.q_proj": 2},
            "alpha_pattern": {"v_proj": 1},
        },
    ),
    "dora": ("llama", UNTIED, {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
    "conv1d with dora": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "embedding and head": ("llama", UNTIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "biases": ("qwen2", {}, {"target_modules": ATTENTION, "lora_bias": True, "bias": "lora_only"}),
    "saved modules": ("llama", {}, {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm"]}),
    "new tokens": ("llama", {}, {"target_modules": ATTENTION, "vocabulary": 328}),
    "new tokens, trained": (
        "llama",
        {},
        {"target_modules": ATTENTION, "vocabulary": 328, "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "new tokens, kept tied": (
        "llama",
        {},
        {"target_modules": ATTENTION, "vocabulary": 328, "modules_to_save": ["embed_tokens"]}
        | {"ensure_weight_tying": True},
    ),
    "trainable tokens": (
        "llama",
        {},
        {"target_modules": ATTENTION, "vocabulary": 328, "trainable_token_indices": [325, 5]},
    ),
    "trainable tokens apart": (
        "llama",
        UNTIED,
        {"target_modules": ATTENTION, "trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [7]}},
    ),
    "renamed head": ("pythia", {}, {"target_modules": ["query_key_value", "lm_head"]}),
    "experts apart": ("mixtral", {}, {"target_modules": ATTENTION, "target_parameters": STACKS}),
    "experts by their old names": (
        "moe",
        {},
        {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]},
    ),
    "stacked experts": (
        "gpt_oss",
        {},
        {"target_modules": [], "target_parameters": STACKS, "rank_pattern": {"experts.down_proj": 2}},
    ),
    "square experts": ("moe", {}, {"target_modules": [], "target_parameters": STACKS[1:]}),
    "vision": ("gemma3", {}, {"target_modules": [*ATTENTION, "patch_embedding"]}),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_is_merged_as_peft_merges_it(models, opened, tmp_path, monkeypatch, case):
    monkeypatch.setattr(merged, "_BAND_VALUES", 128 * 96)
    kind, overrides, settings = ADAPTERS[case]
    base = trained.save_plain(trained.load(models(kind, **overrides)), tmp_path / "base")
    model = trained.train_adapter(base, tmp_path / "adapter", **settings)
    check_equal(opened(tmp_path / "adapter"), trained.merge_with_peft(model, tmp_path / "merged"))
    assert errors_before_the_queue(tmp_path / "adapter") == []


def test_experts_that_the_checkpoint_holds_transposed(models, opened, tmp_path):
    base = models("qwen3_vl_moe")
    model = trained.train_adapter(base, tmp_path, target_modules=[], target_parameters=STACKS)
    expected, source = model.merge_and_unload().state_dict(), opened(tmp_path)
    stacks = source.read(key for key in source.entries if ".experts." in key)
    assert stacks
    for key, stack in stacks.items():
        assert torch.equal(stack.mT, expected[key])


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "vocabulary": 328}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_a_tied_head_gives_the_model_that_was_trained(models, opened, tmp_path, settings, stays_tied):
    """peft's own merge adds both changes to the one weight, which is another model."""
    model = trained.train_adapter(models("llama", dtype="float32"), tmp_path / "adapter", **settings)
    source = opened(tmp_path / "adapter")
    save_file(source.read(source.entries), source.folder / "model.safetensors", {"format": "pt"})
    ours, tokens = trained.load(source.folder), torch.arange(0, 320, 20)[None]
    assert ours.config.tie_word_embeddings == stays_tied
    torch.testing.assert_close(ours(tokens).logits, model(tokens).logits, atol=1e-4, rtol=0)


def test_an_adapter_from_before_transformers_stacked_the_experts(models, opened, tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.2.w3"
    a, b = torch.randn(2, 128), torch.randn(256, 2)
    tensors = {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    before = load_tensors(models("mixtral"))[f"{name}.weight"]
    (after,) = opened(models("mixtral"), adapter=tmp_path).read([f"{name}.weight"]).values()
    assert torch.equal(after, (before + 2 * (b @ a)).bfloat16())


@pytest.fixture(scope="module")
def adapter(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trained.train_adapter(models("llama"), folder, target_modules=ATTENTION)
    return folder


Q = "base_model.model.model.layers.0.self_attn.q_proj"
BAD_ADAPTERS = {
    "only LoRA is merged": ({"peft_type": "IA3"}, {}),
    "no change of weights": ({"peft_type": "PREFIX_TUNING"}, {}),
    "the task SEQ_CLS": ({"task_type": "SEQ_CLS"}, {}),
    "only after certain tokens": ({"alora_invocation_tokens": [3]}, {}),
    "uses layer_replication": ({"layer_replication": [[0, 2], [1, 3]]}, {}),
    "uses use_something_new": ({"use_something_new": True}, {}),
    "initialized with pissa_niter_4": ({"init_lora_weights": "pissa_niter_4"}, {}),
    "/gone/base, does not exist. Give the base as --model": ({"base_model_name_or_path": "/gone/base"}, {}),
    "../gone, does not exist": ({"base_model_name_or_path": "../gone"}, {}),
    "does not name its base": ({"base_model_name_or_path": None}, {}),
    "the rank 8, which its matrices do not have": ({"r": 8}, {}),
    "its r is 'four'": ({"r": "four"}, {}),
    "no table of regular expressions": ({"rank_pattern": {"*.q_proj": 2}}, {}),
    "use_dora does not agree": ({"use_dora": True}, {}),
    "lacks one of the two matrices": ({}, {f"{Q}.lora_B.weight": None}),
    "lora_E, which is no part": ({}, {f"{Q}.lora_E": torch.ones(4)}),
    "is empty": ({}, {f"{Q}.lora_A.weight": torch.ones(0)}),
    "as 128 by 64, and that is 128 by 128": ({}, {f"{Q}.lora_A.weight": torch.ones(4, 64)}),
    "has no model.layers.9.input": ({}, {"model.layers.9.input_layernorm.weight": torch.ones(128)}),
    "has no model.layers.0.self_attn.q_proj.bias": ({}, {f"{Q}.base_layer.bias": torch.ones(128)}),
    "has no v_head.weight": ({}, {"base_model.model.v_head.weight": torch.ones(1, 128)}),
    "trains the token 400": (
        {"trainable_token_indices": [400]},
        {"model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(1, 128)},
    ),
}


def changed_adapter(adapter, folder, settings, changes):
    shutil.copytree(adapter, folder)
    trained.edit_json(folder / "adapter_config.json", **settings)
    tensors = load_file(adapter / "adapter_model.safetensors") | changes
    save_file({key: t for key, t in tensors.items() if t is not None}, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize("cause", BAD_ADAPTERS)
def test_what_cannot_be_merged_is_refused_by_both_with_its_cause(adapter, opened, tmp_path, cause):
    folder = changed_adapter(adapter, tmp_path / "adapter", *BAD_ADAPTERS[cause])
    with pytest.raises(JobRefused) as refusal:
        opened(folder)
    assert cause in str(refusal.value)
    assert errors_before_the_queue(folder) == [str(refusal.value)]


def test_the_job_refuses_what_only_the_model_or_the_values_show(models, adapter, opened, tmp_path):
    stray = changed_adapter(adapter, tmp_path / "stray", {}, {"pooler.weight": torch.ones(2, 2)})
    with pytest.raises(JobRefused, match=r"the base has no pooler\.weight"):
        opened(models("moe"), adapter=stray)
    diverged = {f"{Q}.lora_A.weight": torch.full((4, 128), torch.nan)}
    with pytest.raises(JobRefused, match=r"lora_A\.weight is not finite"):
        opened(changed_adapter(adapter, tmp_path / "diverged", {}, diverged))


def test_a_relative_base_is_found_from_where_training_ran_and_mounted(models, adapter, opened, tmp_path):
    base = shutil.copytree(models("llama"), tmp_path / "project/models/base")
    settings = {"base_model_name_or_path": "models/base"}
    folder = changed_adapter(adapter, tmp_path / "project/runs/tuned/checkpoint-20", settings, {})
    assert opened(folder).parts.weights.path == base
    planned = draft({"quantize.model": str(folder), "runtime.image": "docker://pytorch"})
    assert str(base) in planned.script
    assert Path(planned.plan.quantize.export_dir).name.startswith("tuned-checkpoint-20-")


def test_a_relative_base_is_not_guessed(models, adapter, opened, tmp_path):
    for place in ("base", "runs/base"):
        shutil.copytree(models("llama"), tmp_path / place)
    settings = {"base_model_name_or_path": "base"}
    with pytest.raises(JobRefused, match=r"may be .*runs/base or "):
        opened(changed_adapter(adapter, tmp_path / "runs/tuned", settings, {}))
    # This folder is the run's output, and its name that of a model on the hub.
    output = shutil.copytree(models("llama"), tmp_path / "runs/gpt2")
    folder = changed_adapter(adapter, output / "checkpoint-1", {"base_model_name_or_path": "gpt2"}, {})
    assert local_parts(QuantizeSettings(model=str(folder)), tmp_path).weights.label == "gpt2"


def test_a_tokenizer_replaces_the_bases_whole(models, adapter, opened, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    for name in trained.TOKENIZER_FILES[:2]:
        shutil.copy(models("llama") / name, folder)
    files = {
        path.name: path.resolve().parent for path in opened(folder).folder.iterdir() if path.is_symlink()
    }
    assert files == dict.fromkeys(trained.TOKENIZER_FILES[:2], folder) | {
        "generation_config.json": models("llama")
    }


def test_a_chat_template_beside_an_adapter_replaces_the_bases(adapter, opened, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} as trained")
    tokenizer = AutoTokenizer.from_pretrained(opened(folder).folder)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a as trained"


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generation_stops_at_the_eos_of_the_adapters_tokenizer(
    models, adapter, opened, tmp_path, has_generation_config
):
    base = shutil.copytree(models("llama"), tmp_path / "base")
    before = GenerationConfig.from_pretrained(base).eos_token_id
    if not has_generation_config:
        (base / "generation_config.json").unlink()
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(40)
    tokenizer.save_pretrained(folder)

    source = opened(base, adapter=folder)
    assert GenerationConfig.from_pretrained(source.folder).eos_token_id == [40, before]
    if has_generation_config:
        assert GenerationConfig.from_pretrained(base).eos_token_id == before


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"_use_new_zipfile_serialization": False}),
        ("mixtral", {"shards": 3}),
        ("granite", {}),
        ("gemma3", {}),
    ],
)
def test_bin_files(models, opened, tmp_path, kind, options):
    folder = trained.save_bin(models(kind), tmp_path / "bin", **options)
    check_equal(opened(folder), models(kind))
    assert errors_before_the_queue(folder) == []


def test_views_and_parameters_in_a_bin_file(models, opened, tmp_path):
    state = load_tensors(models("llama"))
    layer = "model.layers.0.mlp"
    fused = torch.cat([state[f"{layer}.gate_proj.weight"], state[f"{layer}.up_proj.weight"]])
    state[f"{layer}.gate_proj.weight"], state[f"{layer}.up_proj.weight"] = fused.chunk(2)
    state[f"{layer}.down_proj.weight"] = state[f"{layer}.down_proj.weight"].T.contiguous().T
    state["model.norm.weight"] = torch.nn.Parameter(state["model.norm.weight"])
    folder = trained.without_weights(models("llama"), tmp_path / "bin")
    wrapped = {f"module._orig_mod.{key}": tensor for key, tensor in state.items()}
    torch.save({"model": wrapped, "epoch": 3, "rng": torch.get_rng_state()}, folder / "pytorch_model.bin")
    check_equal(opened(folder), models("llama"))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "legacy", ".metadata", "adapter_model.bin"])
def test_a_pickle_that_holds_code_is_refused_and_never_run(models, adapter, opened, tmp_path, name):
    is_adapter = name.startswith("adapter")
    folder = trained.without_weights(adapter if is_adapter else models("llama"), tmp_path / "model")
    content = {"weight": torch.ones(2), "extra": Touches(tmp_path / "ran")}
    if name == ".metadata":
        (folder / name).write_bytes(pickle.dumps(content["extra"]))
    elif name == "legacy":
        torch.save(content, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    else:
        torch.save(content, folder / name)
    with pytest.raises(JobRefused, match="holds more than tensors") as refusal:
        opened(folder)
    assert errors_before_the_queue(folder) == [str(refusal.value)]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_bin_file_that_is_cut_short_is_refused(models, tmp_path, is_zip):
    folder = trained.save_bin(models("llama"), tmp_path / "bin", _use_new_zipfile_serialization=is_zip)
    whole = (folder / "pytorch_model.bin").read_bytes()
    for length in (3, 200, len(whole) // 2, len(whole) - 30):
        (folder / "pytorch_model.bin").write_bytes(whole[:length])
        (error,) = errors_before_the_queue(folder)
        assert "cut short" in error


def test_the_login_node_reads_pickles_without_torch(models, tmp_path):
    pickled = trained.save_bin(models("llama"), tmp_path / "bin")
    distributed = trained.without_weights(models("llama"), tmp_path / "dcp")
    trained.save_dcp(trained.training_state(models("llama")), distributed)
    code = """
import pathlib, sys
from support.model_folders import read_folder
print(*(read_folder(pathlib.Path(folder)).size for folder in sys.argv[1:]), "torch" in sys.modules)
"""
    command = [sys.executable, "-c", code, pickled, distributed]
    said = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    size = sum(tensor.nbytes for tensor in load_tensors(models("llama")).values())
    assert said.split() == [str(size), str(size), "False"]


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("llama", trained.training_state),
        ("llama", lambda plain: {"app": trained.training_state(plain, "_orig_mod.")}),
        ("llama", lambda plain: trained.load(plain).state_dict() | {"step": torch.tensor(7)}),
        ("llama", lambda plain: {"state_dict": trained.training_state(plain, "model.")["model"]}),
        ("mixtral", trained.training_state),
        ("llama", trained.titan_state),
        ("qwen3", trained.titan_state),
        ("moe", trained.titan_state),
    ],
)
def test_distributed_checkpoints(models, opened, tmp_path, kind, make):
    folder = trained.save_dcp(make(models(kind)), tmp_path / "step-7")
    (error,) = errors_before_the_queue(folder)
    assert "--tokenizer, which then supplies config.json" in error
    check_equal(opened(folder, tokenizer=models(kind)), models(kind))
    assert errors_before_the_queue(folder, tokenizer=models(kind)) == []


def test_a_head_that_training_left_untied_is_kept(models, opened, tmp_path):
    state = trained.titan_state(models("llama", **UNTIED))
    source = opened(trained.save_dcp(state, tmp_path / "step-7"), tokenizer=models("llama"))
    check_equal(source, models("llama", **UNTIED))


def test_a_distributed_checkpoint_that_is_not_whole_is_refused(models, tmp_path):
    folder = trained.without_weights(models("llama"), tmp_path / "dcp")
    state = trained.training_state(models("llama"))
    trained.save_dcp({"optim": state["optim"]}, folder)
    assert "but no model" in errors_before_the_queue(folder)[0]
    trained.save_dcp({"teacher": state["model"], "student": state["model"]}, folder)
    assert "several models: student, teacher" in errors_before_the_queue(folder)[0]
    trained.save_dcp({"model": state["model"]}, folder)
    (folder / "__0_0.distcp").write_bytes(b"short")
    assert "__0_0.distcp is missing or damaged: it is cut short" in errors_before_the_queue(folder)[0]
    (folder / ".metadata").unlink()
    assert "without its .metadata" in errors_before_the_queue(folder)[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("deepseek_v3", {}),
        ("moe", {"block": (48, 96)}),
        ("nemotron_h", {"scale_type": torch.float8_e8m0fnu}),
        ("llama", {"scale_type": torch.uint8, "block": (64, 64)}),
    ],
)
def test_block_scaled_fp8(models, opened, tmp_path, monkeypatch, kind, options):
    monkeypatch.setattr(dequantized, "_BAND_VALUES", 128 * 40)
    folder, plain = trained.save_fp8(models(kind), tmp_path / "fp8", tmp_path / "plain", **options)
    check_equal(opened(folder), plain)
    assert inspected(folder).needs.facts.tensors == inspected(plain).needs.facts.tensors


def test_fp8_is_decoded_as_transformers_decodes_it(models, tmp_path):
    folder, plain = trained.save_fp8(models("llama"), tmp_path / "fp8", tmp_path / "plain")
    theirs = trained.load(folder).state_dict()
    for key, tensor in load_tensors(plain).items():
        assert torch.equal(tensor, theirs[key])


def test_an_mtp_file_is_dequantized_too(models, opened, tmp_path):
    folder, plain = trained.save_fp8(models("nemotron_h"), tmp_path / "fp8", tmp_path / "plain")
    tensors = {key: tensor.clone() for key, tensor in load_tensors(folder).items()}
    save_file({k: t for k, t in tensors.items() if k.startswith("mtp")}, folder / "mtp.safetensors")
    save_file({k: t for k, t in tensors.items() if not k.startswith("mtp")}, folder / "model.safetensors")
    source = opened(folder)
    check_equal(source, plain)
    assert not (source.folder / "mtp.safetensors").exists()


def test_fp8_whose_scales_do_not_fit_is_refused(models, tmp_path):
    folder, _ = trained.save_fp8(models("llama"), tmp_path / "fp8", tmp_path / "plain", block=(64, 64))
    tensors = {key: tensor.clone() for key, tensor in load_tensors(folder).items()}
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    assert "it lacks model.layers.1.mlp.up_proj.weight_scale_inv" in errors_before_the_queue(folder)[0]
    trained.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert "does not suit blocks of 128 by 128" in errors_before_the_queue(folder)[0]


def test_fp4_experts_beside_fp8(models, opened, tmp_path):
    folder, plain = trained.save_fp8(models("llama"), tmp_path / "fp8", tmp_path / "plain")
    name = "model.layers.0.mlp.up_proj"
    codes, exponents = torch.randint(16, (256, 128)), torch.randint(118, 122, (256, 4))
    stored, expected = ({k: t.clone() for k, t in load_tensors(path).items()} for path in (folder, plain))
    del stored[f"{name}.weight_scale_inv"]
    stored[f"{name}.weight"] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    stored[f"{name}.scale"] = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
    scales = 2.0 ** (exponents.repeat_interleave(32, 1) - 127)
    expected[f"{name}.weight"] = (torch.tensor(trained.E2M1)[codes] * scales).bfloat16()
    save_file(stored, folder / "model.safetensors")
    save_file(expected, plain / "model.safetensors")
    check_equal(opened(folder), plain)


def test_mxfp4_alone_and_under_an_adapter(models, opened, tmp_path):
    folder, plain = trained.save_mxfp4(models("gpt_oss"), tmp_path / "mxfp4", tmp_path / "plain")
    check_equal(opened(folder), plain)
    model = trained.train_adapter(
        plain, tmp_path / "lora", target_modules=ATTENTION, target_parameters=STACKS
    )
    check_equal(
        opened(folder, adapter=tmp_path / "lora"), trained.merge_with_peft(model, tmp_path / "merged")
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, *VISION_KINDS])
def test_every_architectures_state_and_adapter(models, opened, tmp_path, kind):
    model = trained.load(models(kind))
    # Loading widens a few tensors, so the plain checkpoint is one that has been loaded before.
    fresh = trained.save_plain(type(model)._from_config(model.config), tmp_path / "fresh")
    plain = trained.save_plain(trained.load(fresh), tmp_path / "plain")
    check_equal(opened(trained.save_bin(plain, tmp_path / "bin")), plain)
    # The head may be tied, and peft refuses Mamba's last projection.
    linears = [
        name
        for name, module in model.named_modules()
        if hasattr(module, "nf") or type(module).__name__.endswith("Linear")
    ]
    linears = [name for name in linears if not name.endswith(("lm_head", "mixer.out_proj"))]
    stacks = [name for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
    tuned = trained.train_adapter(plain, tmp_path / "lora", target_modules=linears, target_parameters=stacks)
    check_equal(opened(tmp_path / "lora"), trained.merge_with_peft(tuned, tmp_path / "merged"))
    assert errors_before_the_queue(tmp_path / "lora") == []


@pytest.mark.parametrize("kind", ["mixtral", "gemma3"])
def test_an_adapter_that_transformers_saved(models, opened, tmp_path, kind):
    from peft import LoraConfig, PeftModel

    model = trained.load(models(kind))
    stacks = STACKS if kind == "mixtral" else None
    model.add_adapter(
        LoraConfig(r=2, target_modules=ATTENTION, target_parameters=stacks, init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "lora")
    tuned = PeftModel.from_pretrained(trained.load(models(kind)), tmp_path / "lora")
    check_equal(opened(tmp_path / "lora"), trained.merge_with_peft(tuned, tmp_path / "merged"))
