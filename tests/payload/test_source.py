"""Which of a model's files count, and the true cause of each refusal: on the login node and in the job."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from clusterq.workloads.quantize.inspection import inspect_inputs as check_before_the_queue
from clusterq_ptq.sources.locate import locate
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.options import QuantizeSettings
from clusterq_ptq.spec.source.files import LocalFolder
from clusterq_ptq.spec.source.remote_code import missing_code
from clusterq_ptq.spec.source.side_files import side_files
from clusterq_ptq.spec.source.weights import INDEX, SINGLE_FILE, weight_files
from payload import hub_server
from payload.reader import differing_tensors, load_tensors
from support.plans import draft

SHARD = "model-00001-of-00001.safetensors"
PLAIN = {
    "model.embed_tokens.weight": torch.ones(16, 16),
    "model.layers.0.mlp.up_proj.weight": torch.ones(16, 16),
}
PACKED = PLAIN | {"model.layers.0.mlp.up_proj.qweight": torch.ones(16, 2, dtype=torch.int32)}
LORA = {"peft_type": "LORA", "base_model_name_or_path": "org/base"}
DECLARED = {"quantization_config": {"bits": 4}}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
GONE = None


def index_of(name, tensors=PLAIN):
    return {"metadata": {}, "weight_map": dict.fromkeys(tensors, name)}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif content is not GONE and name.endswith(".safetensors"):
            save_file(content, path, {"format": "pt"})
        elif content is not GONE:
            path.write_text(json.dumps(content))
    return folder


def small_model(folder, changes):
    return write(folder, {"config.json": {}, SINGLE_FILE: PLAIN, "tokenizer.json": {}} | changes)


def errors_before_the_queue(folder):
    job = {"quantize.model": str(folder), "quantize.dataset": "builtin"}
    findings = check_before_the_queue(draft(job)).findings
    return [f"{finding.message} {finding.fix}" for finding in findings if finding.severity == "error"]


def config(**settings):
    return {"config.json": settings}


def weights_with(name):
    return {SINGLE_FILE: PLAIN | {name: torch.ones(2, 16)}}


REFUSED = {
    "LoRA adapter beside its weights": {"adapter_config.json": LORA},
    "unmerged LoRA adapter": weights_with("model.layers.0.mlp.up_proj.lora_A.default.weight"),
    "has both model.safetensors": {INDEX: index_of(SHARD), SHARD: PLAIN},
    f"{SHARD} is missing or damaged": {SINGLE_FILE: GONE, INDEX: index_of(SHARD)},
    "no weight_map": {SINGLE_FILE: GONE, INDEX: {}},
    "shards without": {SINGLE_FILE: GONE, SHARD: PLAIN},
    "torch.save did not write it": {SINGLE_FILE: GONE, "pytorch_model.bin": ""},
    "own layout (consolidated": {SINGLE_FILE: GONE, "consolidated.safetensors": PLAIN},
    "only a variant": {SINGLE_FILE: GONE, "model.fp16.safetensors": PLAIN},
    "names it as transformers_weights": config(transformers_weights="new.safetensors"),
    "inside the model": config(transformers_weights="../other/model.safetensors"),
    "model.safetensors is a Git LFS pointer": {SINGLE_FILE: POINTER},
    "tokenizer.json is a Git LFS pointer": {"tokenizer.json": POINTER},
    "no safetensors file": {SINGLE_FILE: "<html>Sign in</html>"},
    "config.json is missing or damaged": {"config.json": "[]"},
    "tokenizer_config.json is missing or damaged": {"tokenizer_config.json": "[" * 100_000},
    "generation_config.json is missing or damaged": {"generation_config.json": "{'top_k': 1}"},
    "checkpoint-500.": {SINGLE_FILE: GONE, "checkpoint-500/config.json": {}, "checkpoint-90/config.json": {}},
    "holds weights, but lacks config.json": {"config.json": GONE},
    "leftover quantization_config": config(**DECLARED),
    "leftover text_config.quantization_config": config(text_config=DECLARED),
    "leftover hf_quant_config.json": {"hf_quant_config.json": {}},
    "is already quantized. Start": config(**DECLARED) | {SINGLE_FILE: PACKED},
    "already quantized. Start from": config(**DECLARED) | {SINGLE_FILE: GONE, "gptq-4bit.bin": ""},
    "qweight is stored as I32": {SINGLE_FILE: PACKED},
    "a classifier (LlamaForSequenceClassification)": config(architectures=["LlamaForSequenceClassification"]),
    "its head is score.weight": config(architectures=["LlamaForCausalLM"]) | weights_with("score.weight"),
    "a reward model": config(architectures=["Qwen2ForRewardModel"]),
    "no language-model head": config(architectures=["MistralModel"], tie_word_embeddings=False),
    "embedding model": config(architectures=["BertModel"]) | {"modules.json": "[]"},
    "encoder-decoder": config(is_encoder_decoder=True),
    "tokenizer is missing": {"tokenizer.json": GONE, "tokenizer_config.json": {"tokenizer_class": "Gemma"}},
    "no merges.txt": {"tokenizer.json": GONE, "vocab.json": {}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_login_node_and_the_job_give_the_same_true_cause(tmp_path, cause):
    folder = small_model(tmp_path / "model", REFUSED[cause])
    with pytest.raises(JobRefused) as refusal:
        locate(QuantizeSettings(model=str(folder)))
    assert cause in str(refusal.value)
    assert errors_before_the_queue(folder) == [str(refusal.value)]


@pytest.mark.parametrize(
    "changes",
    [
        {"checkpoint-500/adapter_config.json": LORA},
        {INDEX: index_of(SINGLE_FILE)},
        config(quantization_config=None, architectures=["GPT2LMHeadModel"], tie_word_embeddings=False),
        config(architectures=["BloomModel"]),
        {SINGLE_FILE: PLAIN | {"layers.0.attention.bias": torch.ones(4, 4, dtype=torch.bool)}},
        {"tokenizer.json": GONE, "vocab.json": {}, "merges.txt": ""},
        {"tokenizer.json": GONE, "tokenizer.model": ""},
        {"tokenizer.json": GONE, "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Own", None]}}},
    ],
)
def test_what_would_work_is_not_refused(tmp_path, changes):
    folder = small_model(tmp_path / "model", changes)
    locate(QuantizeSettings(model=str(folder)))
    assert errors_before_the_queue(folder) == []


@pytest.mark.parametrize(
    "changes",
    [
        {INDEX: index_of(SHARD)},
        {INDEX: index_of(SHARD), SHARD: PLAIN},
        {"pytorch_model.bin": "", "consolidated.safetensors": PLAIN, SHARD: PLAIN},
        {SINGLE_FILE: GONE, INDEX: index_of(SHARD), SHARD: PLAIN, "model-00001-of-00002.safetensors": PLAIN},
        config(transformers_weights="new.safetensors") | {"new.safetensors": PLAIN},
        config(transformers_weights="new.safetensors.index.json")
        | {"new.safetensors.index.json": index_of(SHARD), SHARD: PLAIN},
    ],
)
def test_the_weights_are_those_that_transformers_picks(tmp_path, changes):
    from transformers.modeling_utils import _get_resolved_checkpoint_files

    files = LocalFolder(small_model(tmp_path, changes))
    named = files.config.get("transformers_weights")
    theirs, _ = _get_resolved_checkpoint_files(tmp_path, None, None, None, None, False, named)
    assert [str(tmp_path / name) for name in weight_files(files)] == theirs


@pytest.mark.parametrize(
    ("kind", "lost", "named"),
    [
        ("llama", "layers.2.", "layer 2, of the 3"),
        ("llama", "layers.1.mlp.up_proj", "model.layers.1.mlp.up_proj.weight"),
        ("llama", "model.norm", "model.norm.weight"),
        ("llama", "embed_tokens", "model.embed_tokens.weight"),
        ("mixtral", "lm_head", "lm_head.weight"),
        ("moe", "layers.0.mlp.experts.1.", "model.layers.0.mlp.experts.1.down_proj.weight"),
        ("moe", "layers.1.", "layer 1, of the 3"),
    ],
)
def test_a_checkpoint_that_lacks_tensors_is_refused_before_the_queue(models, tmp_path, kind, lost, named):
    folder = shutil.copytree(models(kind), tmp_path / "model")
    assert errors_before_the_queue(folder) == []
    tensors = {name: t.clone() for name, t in load_file(folder / SINGLE_FILE).items() if lost not in name}
    write(folder, {SINGLE_FILE: tensors})
    (error,) = errors_before_the_queue(folder)
    assert f"it lacks {named}" in error


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("llama", "layers.0.q_proj"),
        ("llama", "mlp.q_proj"),
        ("llama", "experts"),
        ("llama", "language_model"),
        ("moe", "layers.3"),
        ("mixtral", "mlp.down_proj"),
    ],
)
def test_a_pattern_of_real_words_that_names_no_layer_is_refused_by_both(job, refused, models, kind, pattern):
    planned = {"quantize.model": str(models(kind)), "quantize.dataset": "builtin"}
    findings = check_before_the_queue(draft(planned | {"quantize.skip_layers": [pattern]})).findings
    (error,) = [finding.message for finding in findings if finding.severity == "error"]
    assert error in refused(job(f"--skip-layers={pattern}", kind=kind))


def test_the_export_folder_may_be_a_link_to_one_that_is_yet_to_be_made(tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "scratch/out")
    job = {"model": str(small_model(tmp_path / "model", {})), "dataset": "builtin"}
    planned = draft(base={"quantize": job | {"export_dir": str(tmp_path / "out")}})
    assert [f for f in check_before_the_queue(planned).findings if f.severity == "error"] == []


NEEDED = dict.fromkeys(
    """
    LICENSE LICENSE-MODEL.txt Notice.txt USE_POLICY.md additional_chat_templates/tool_use.jinja
    tokenizer.model.v3 nano_v3_reasoning_parser.py
    """.split(),
    "text",
) | {"preprocessor_config.json": {}}
PRIVATE = dict.fromkeys(
    """
    .env README.md train.jsonl train.txt data/train.json data/vocab.txt train.py slurm-1.out logs/train.log
    trainer_state.json eval_results.json params.json license_plates.txt LICENSE_KEY.txt ._qwen.tiktoken
    wandb/config.json checkpoint-500/tokenizer.json training_args.bin ranker.model
    """.split(),
    "private",
) | {name: {"state": torch.ones(2)} for name in ("optimizer.safetensors", "consolidated.safetensors")}


def test_of_the_code_only_what_is_imported_is_needed(tmp_path):
    code = {
        "modeling.py": "from .layers import (\n    Block)\nfrom . import ops\nDATA = 'train.txt', 'config.json'",
        "layers.py": "def late():\n    from .kernels.fast import run\n    from .modeling import Net",
        "ops.py": "",
        "kernels/fast.py": "from ..shared import x",
        "shared.py": "",
        "vision.py": "",
        "words.py": "VOCAB_FILES_NAMES = {'vocab_file': 'world.txt'}",
        "world.txt": "",
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Slow", None]}},
    }
    classes = {"AutoModelForCausalLM": "modeling.Net", "AutoModel": "org/other--train.Net"}
    settings = config(auto_map=classes, vision_config={"auto_map": {"AutoConfig": "vision.Config"}})
    small_model(tmp_path, code | settings | PRIVATE)
    assert side_files(LocalFolder(tmp_path)) == sorted([*code, "tokenizer.json"])
    assert missing_code(LocalFolder(tmp_path), LocalFolder(tmp_path)) is None
    (tmp_path / "shared.py").unlink()
    assert "lacks shared.py" in str(missing_code(LocalFolder(tmp_path), LocalFolder(tmp_path)))


def cluttered_model(models, folder):
    """Its config names its weights, beside the stale weights and index of another training run."""
    shutil.copytree(models("llama", seed=1), folder)
    stale = load_file(folder / SINGLE_FILE)
    shutil.copyfile(models("llama") / SINGLE_FILE, folder / "final.safetensors")
    settings = json.loads((folder / "config.json").read_text()) | {
        "transformers_weights": "final.safetensors"
    }
    weights = {
        SHARD: stale,
        INDEX: index_of(SHARD, stale),
        "mtp.safetensors": {"mtp.fc.weight": torch.ones(16, 16)},
    }
    greedy = {"generation_config.json": {"top_p": 0.9, "eos_token_id": [1, 2]}}
    return write(folder, NEEDED | PRIVATE | weights | greedy | config(**settings))


@pytest.mark.parametrize("loop", ["auto", "ordinary"])
def test_an_export_holds_the_model_and_nothing_else(job, models, tmp_path, loop):
    flags = "--recipe=fp8", "--no-eval", f"--loop={loop}"
    model = cluttered_model(models, tmp_path / "model")
    run, clean = job(*flags, model=model).here(), job(*flags, name="clean").here()

    def names(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    assert run.status == 0
    assert names(run.export) == names(clean.export) | {*NEEDED, "mtp.safetensors"}
    for name in side_files(LocalFolder(model)):
        assert (run.export / name).read_bytes() == (model / name).read_bytes()
    assert "transformers_weights" not in (run.export / "config.json").read_text()
    assert "mtp" in (run.export / "hf_quant_config.json").read_text()
    assert "mtp.fc.weight" in load_tensors(run.export)
    (run.export / "mtp.safetensors").unlink()
    assert differing_tensors(run.export, clean.export) == []


# The hub's client reads its settings when it is imported, hence a process.
FROM_THE_HUB = """
import json, os, sys
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.sources.locate import locate
from clusterq_ptq.spec.options import QuantizeSettings
from clusterq_ptq.spec.source.files import path_of

def files(name):
    try:
        folder = path_of(locate(QuantizeSettings(model=f"lab/{name}")).parts.weights)
    except JobRefused as error:
        return str(error)
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())

print(json.dumps({name: files(name) for name in sys.argv[1:]}))
"""


def test_the_hub_online_and_then_offline(tmp_path):
    consolidated = "consolidated.safetensors"
    repositories = {
        "cluttered": NEEDED | PRIVATE | {INDEX: index_of(SHARD), SHARD: PLAIN},
        "indexed": {SINGLE_FILE: GONE, INDEX: index_of(consolidated), consolidated: PLAIN},
        "quantized": config(**DECLARED) | {SINGLE_FILE: PACKED},
        "tuned": {"adapter_config.json": LORA},
    }
    for name, changes in repositories.items():
        small_model(tmp_path / "hub" / "lab" / name, changes)

    def ask(endpoint, offline):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": offline}
        env |= {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-c", FROM_THE_HUB, *repositories, "unknown"]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    with hub_server.serve_hub(tmp_path / "hub") as endpoint:
        online = ask(endpoint, "0")
    assert "adapter beside its weights" in online["tuned"]
    offline = ask(endpoint, "1")
    assert "clusterq fetch lab/tuned" in offline["tuned"]
    for seen in (online, offline):
        assert seen["cluttered"] == sorted(
            [*NEEDED, "README.md", "config.json", SINGLE_FILE, "tokenizer.json"]
        )
        assert consolidated in seen["indexed"]
        assert "already quantized" in seen["quantized"]
        assert "clusterq fetch" in seen["unknown"]
    for refused in ("quantized", "tuned"):
        assert not list(tmp_path.glob(f"cache/hub/*{refused}/snapshots/*/*.safetensors"))
