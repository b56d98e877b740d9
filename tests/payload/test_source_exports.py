"""Each kind of source gives the export of its plain equal, byte for byte, and is validated against that."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from payload import remote_model, trained
from payload.reader import differing_tensors, load_tensors
from payload.runs import ENVIRONMENT, HERE, Run, run_on_ranks, torchrun
from payload.tiny_models import make_tokenizer

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
SMALL = {"num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def own_cache_of_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setitem(ENVIRONMENT, "HF_MODULES_CACHE", str(tmp_path / "modules"))


def adapter(models, folder):
    settings = {"target_modules": ["q_proj"], "target_parameters": STACKS, "modules_to_save": ["lm_head"]}
    model = trained.train_adapter(models("mixtral", **SMALL), folder / "source", vocabulary=328, **settings)
    return folder / "source", trained.merge_with_peft(model, folder / "plain")


def untying_adapter(models, folder):
    settings = {"target_modules": ["c_attn", "c_fc"], "modules_to_save": ["lm_head"]}
    base = trained.save_plain(trained.load(models("gpt2")), folder / "base")
    model = trained.train_adapter(base, folder / "source", **settings)
    return folder / "source", trained.merge_with_peft(model, folder / "plain")


def own_code(models, folder):
    classes = {"AutoConfig": "remote_model.ToyConfig", "AutoModelForCausalLM": "remote_model.ToyForCausalLM"}
    model = remote_model.ToyForCausalLM(remote_model.ToyConfig(auto_map=classes))
    plain, state = trained.save_plain(model, folder / "plain"), model.state_dict()
    shutil.copy(remote_model.__file__, plain)
    torch.save(state, trained.without_weights(plain, folder / "source") / "pytorch_model.bin")
    return folder / "source", plain


def pickled(models, folder):
    return trained.save_bin(models("llama", **SMALL), folder / "source", shards=2), models("llama", **SMALL)


def distributed(models, folder):
    plain = models("mixtral", **SMALL)
    trained.without_weights(plain, folder / "run")
    return trained.save_dcp(trained.training_state(plain), folder / "run/step-7"), plain


def fsdp(models, folder):
    plain = models("moe", **SMALL)
    checkpoint = trained.without_weights(plain, folder / "run") / "checkpoint-7"
    command = [*torchrun(2), "-m", "payload.sharded_save", plain, checkpoint]
    subprocess.run(command, cwd=HERE.parent, env=ENVIRONMENT, check=True)
    assert len(list(checkpoint.glob("*/*.distcp"))) == 2
    return checkpoint, plain


def fp8(models, folder):
    """It has an MTP head, for which the model has no place."""
    return trained.save_fp8(models("nemotron_h"), folder / "source", folder / "plain", block=(48, 96))


def mxfp4(models, folder):
    return trained.save_mxfp4(models("gpt_oss"), folder / "source", folder / "plain")


def pair(make, models, folder, *flags):
    source, plain = make(models, folder)
    flags = "--recipe=fp8", "--kv-cache=none", "--trust-remote-code", *flags
    return Run(source, folder / "out", flags), Run(plain, folder / "expected", flags)


def check_same(run, expected):
    assert (run.status, expected.status) == (0, 0)
    assert differing_tensors(run.export, expected.export) == []
    ours, theirs = (
        {path.name: path.read_bytes() for path in export.iterdir() if path.suffix in (".json", ".jinja")}
        for export in (run.export, expected.export)
    )
    assert ours.keys() == theirs.keys()
    for name in ours.keys() & {"config.json", "hf_quant_config.json", "tokenizer.json"}:
        assert json.loads(ours[name]) == json.loads(theirs[name])
    assert run.report["perplexity"] == expected.report["perplexity"]
    for field in ("problems", "source_tensors"):
        assert run.report["verification"][field] == expected.report["verification"][field]
    error = expected.report["verification"]["relative_error"]
    assert run.report["verification"]["relative_error"] == pytest.approx(error)


@pytest.mark.parametrize(
    ("make", "loop", "stored_as"),
    [
        (adapter, "auto", "safetensors"),
        (untying_adapter, "ordinary", "safetensors"),
        (pickled, "auto", "bin"),
        (distributed, "ordinary", "dcp"),
        (fp8, "ordinary", "fp8"),
        (mxfp4, "auto", "mxfp4"),
        pytest.param(adapter, "ordinary", "safetensors", marks=pytest.mark.slow),
        pytest.param(untying_adapter, "auto", "safetensors", marks=pytest.mark.slow),
        pytest.param(pickled, "ordinary", "bin", marks=pytest.mark.slow),
        pytest.param(fsdp, "auto", "dcp", marks=pytest.mark.slow),
        pytest.param(own_code, "ordinary", "bin", marks=pytest.mark.slow),
        pytest.param(fp8, "auto", "fp8", marks=pytest.mark.slow),
        pytest.param(mxfp4, "ordinary", "mxfp4", marks=pytest.mark.slow),
    ],
)
def test_the_export_is_that_of_the_plain_equal(models, tmp_path, monkeypatch, make, loop, stored_as):
    run, expected = pair(make, models, tmp_path, f"--loop={loop}")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    check_same(run.here(), expected.here())
    assert run.report["source"]["format"] == stored_as
    assert not list(tmp_path.glob("clusterq-*"))


@pytest.mark.slow
def test_on_two_ranks_in_both_pipelines(models, tmp_path):
    # ModelOpt's own loop cannot shard that model.
    pairs = [pair(own_code, models, tmp_path / "own_code", "--no-eval")]
    for make in (adapter, distributed, fp8, mxfp4):
        for loop in ("auto", "ordinary"):
            pairs.append(
                pair(make, models, tmp_path / f"{make.__name__}-{loop}", f"--loop={loop}", "--no-eval")
            )
    run_on_ranks(2, [run for both in pairs for run in both], tmp_path)
    for run, expected in pairs:
        check_same(run, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (untying_adapter, "--recipe=auto"),
        (fp8, "--recipe=w4a16"),
        (pickled, "--recipe=w8a8 --loop=ordinary --method=max"),
    ],
)
def test_compressed_tensors_and_the_search(models, tmp_path, make, flags):
    run, expected = pair(make, models, tmp_path, *flags.split())
    check_same(run.here(), expected.here())


@pytest.mark.slow
@pytest.mark.gpu
def test_on_a_gpu(models, tmp_path):
    pairs = []
    for make, loop in ((adapter, "auto"), (adapter, "ordinary"), (pickled, "auto"), (fp8, "auto")):
        both = pair(make, models, tmp_path / f"{make.__name__}-{loop}", f"--loop={loop}", "--no-eval")
        pairs.append([replace(run, device="cuda") for run in both])
    run_on_ranks(1, [run for both in pairs for run in both], tmp_path)
    for run, expected in pairs:
        check_same(run, expected)


def test_a_save_is_resumed_only_with_the_same_adapter(job, models, tmp_path):
    base, folder = models("llama"), tmp_path / "adapter"
    trained.train_adapter(base, folder, target_modules=["q_proj"])
    stopped = job("--recipe=fp8", "--no-eval", "--overwrite", f"--adapter={folder}", stop_at=2).here()
    resumed = stopped.again().here()
    assert resumed.report["calibration"]["resumed_layers"] == 2
    assert (resumed.report["source"]["base_model"], resumed.report["source"]["adapter"]) == (
        str(base),
        str(folder),
    )
    stopped.again(stop_at=2).here()
    trained.edit_json(folder / "adapter_config.json", lora_alpha=7)
    assert stopped.again().here().report["calibration"]["resumed_layers"] == 0


def test_a_trainers_checkpoint(job, models, refused, tmp_path):
    from transformers import Trainer, TrainingArguments

    output, tokens = tmp_path / "tuned", torch.arange(8)
    settings = TrainingArguments(output, max_steps=10, save_steps=9, use_cpu=True, report_to=[])
    model = trained.load(models("llama", num_hidden_layers=1), dtype=torch.float32)
    Trainer(model, settings, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
    checkpoint = output / "checkpoint-10"
    assert (checkpoint / "optimizer.pt").exists()
    flags = "--recipe=fp8", "--no-eval"

    assert "Give --tokenizer" in refused(job(*flags, model=checkpoint))
    given = job(*flags, f"--tokenizer={models('llama')}", model=checkpoint, name="given").here()
    make_tokenizer().save_pretrained(output)
    assert f"the latest is {checkpoint}." in refused(job(*flags, model=output))
    found = job(*flags, model=checkpoint, name="found").here()
    expected = job(*flags, model=trained.save_plain(model, tmp_path / "plain"), name="expected").here()
    for run, tokenizer in ((given, models("llama")), (found, output)):
        assert differing_tensors(run.export, expected.export) == []
        assert {path.name for path in run.export.iterdir()} == {
            path.name for path in expected.export.iterdir()
        }
        assert not any(map(Path.is_symlink, run.export.iterdir()))
        assert run.report["source"]["tokenizer"] == str(tokenizer)

    (output / "tokenizer.json").write_text("{}")
    assert f"The tokenizer in {output} cannot be loaded" in refused(job(*flags, model=checkpoint, name="bad"))


def test_the_licence_comes_from_the_model_card(job, models, tmp_path):
    model = shutil.copytree(models("llama", num_hidden_layers=1), tmp_path / "model")
    (model / "README.md").write_bytes(b"---\r\nlicense: other\r\nlicense_name: lab-1.0\r\n---\r\n# A model")
    source = job("--recipe=fp8", "--no-eval", model=model).here().report["source"]
    assert (source["license"], source["license_name"], source["license_link"]) == ("other", "lab-1.0", None)


@pytest.mark.parametrize(
    "flags", [["--recipe=w4a16", "--method=max"], ["--recipe=fp8", "--kv-cache=none", "--loop=ordinary"]]
)
def test_an_export_has_no_old_masks_and_names_no_local_folder(job, models, tmp_path, flags):
    model = shutil.copytree(models("pythia"), tmp_path / "model")
    trained.edit_json(model / "config.json", _name_or_path=str(tmp_path / "base"))
    (tmp_path / "notes.txt").write_text("".join(f"{number} is confidential\n" for number in range(40)))
    run = job(*flags, f"--dataset={tmp_path / 'notes.txt'}", model=model).here()
    assert not [name for name in load_tensors(run.export) if name.endswith("attention.bias")]
    for path in run.export.iterdir():
        assert not re.search(f"{re.escape(str(tmp_path))}|confidential".encode(), path.read_bytes()), (
            path.name
        )
