"""Hub repositories are pinned at submit, and the job reads those commits, with the hub or from the cache."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from payload import hub_server, trained
from payload.reader import differing_tensors
from payload.runs import Run, run_on_ranks
from support.cluster import clusterq, clusterq_json

FIRST, SECOND = "1" * 40, "2" * 40

# The hub's client reads its settings when it is imported, hence a process.
LOCATE = """
import json, sys
from dataclasses import replace
from clusterq_ptq.sources.locate import locate, locate_again
from clusterq_ptq.spec.options import read_command_line

options = read_command_line(sys.argv[1:])
# As another node does, which has only what the first one found.
parts = locate_again(replace(options, revision=None, pin=[]), locate(options).parts).parts
print(json.dumps({part.label: part.commit for part in parts.places}))
"""


class Hub:
    def __init__(self, root):
        self.root = root

    def commit(self, name, commit, folder, tag=None):
        target = shutil.copytree(folder, self.root / f"{name}@{commit}")
        for link in filter(None, (name, tag and f"{name}@{tag}")):
            (self.root / link).unlink(missing_ok=True)
            (self.root / link).symlink_to(target)


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    """lab/base, and an adapter for it, lab/tuned."""
    hub = Hub(tmp_path / "hub")
    hub.commit("lab/base", FIRST, models("llama"), tag="v1")
    trained.train_adapter(models("llama"), tmp_path / "adapter", target_modules=["q_proj"], safetensors=False)
    trained.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="lab/base")
    hub.commit("lab/tuned", FIRST, tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    with hub_server.serve_hub(hub.root) as endpoint:
        settings = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1"}
        for name, value in (settings | {"NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        yield hub


def dry_run(*flags, **options):
    return clusterq("submit", "--dry-run", "--dataset=builtin", "--recipe=fp8", *flags, **options)


def pinned(*flags):
    """Return the source's flags on the job's command line."""
    return re.findall(r"--(?:model|adapter|tokenizer|revision|pin)=[\w/@.-]+", dry_run(*flags).stdout)


def located(flags, offline=False):
    env = os.environ | {"HF_HUB_OFFLINE": str(int(offline))}
    return json.loads(subprocess.check_output([sys.executable, "-c", LOCATE, *flags], env=env))


def test_every_repository_is_pinned_and_a_later_commit_is_not_read(hub, models, tmp_path):
    hub.commit("lab/words", FIRST, models("llama"))
    flags = pinned("--model=lab/tuned", "--tokenizer=lab/words")
    assert flags[2:] == [f"--revision={FIRST}", f"--pin=lab/base@{FIRST}", f"--pin=lab/words@{FIRST}"]
    hub.commit("lab/base", SECOND, models("llama", seed=1))
    hub.commit("lab/tuned", SECOND, tmp_path / "adapter")
    hub.commit("lab/words", SECOND, models("llama"))
    for offline in (False, True):
        assert located(flags, offline) == dict.fromkeys(("lab/tuned", "lab/base", "lab/words"), FIRST)
    assert not list(tmp_path.glob("cache/hub/*words/snapshots/*/*.safetensors"))

    assert pinned("--model=adapter")[1:] == [f"--revision={SECOND}"]
    assert pinned("--model=lab/base", "--revision=v1")[1:] == [f"--revision={FIRST}"]
    assert "lab/base has no revision v9" in dry_run("--model=lab/base", "--revision=v9", status=2).stderr
    assert "is a folder" in dry_run(f"--model={models('llama')}", "--revision=v1", status=2).stderr


def test_an_evaluation_takes_the_adapter_at_its_own_commit(hub, tmp_path):
    hub.commit("lab/tuned", SECOND, tmp_path / "adapter")
    code = f"""
from clusterq_ptq.use.evaluate import EvaluateSettings, _source_arguments
source = dict(source="lab/base", revision="v1", adapter="lab/tuned", adapter_revision="{FIRST}")
print(_source_arguments(EvaluateSettings(model="out", backend="hf", **source))["peft"])
"""
    folder = Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip())
    assert folder.name == FIRST
    assert {path.name for path in folder.iterdir()} == {"adapter_config.json", "adapter_model.bin"}


def test_offline_the_commits_are_those_that_fetch_or_a_job_left_in_the_cache(hub, models, tmp_path):
    hub.commit("lab/base", SECOND, trained.save_bin(models("llama"), tmp_path / "bin"))
    flags = "--model=adapter", "--revision=v1", "--offline"
    assert "`clusterq fetch lab/base --revision v1`" in dry_run(*flags, status=2).stderr
    fetched = clusterq_json("fetch", "adapter", "--revision=v1", "--dataset=builtin")
    assert fetched["base"].endswith(FIRST)
    assert pinned(*flags)[1:] == [f"--revision={FIRST}"]

    # The newest commit has only a .bin file, which is checked without its download.
    newest = pinned("--model=lab/base")
    assert not list(tmp_path.glob(f"cache/hub/*/snapshots/{SECOND}/*.bin"))
    assert located(newest) == {"lab/base": SECOND}
    assert pinned("--model=lab/base", "--offline") == newest


def test_a_base_that_is_nowhere_or_in_another_machines_cache(hub, tmp_path):
    config = tmp_path / "adapter/adapter_config.json"
    trained.edit_json(config, base_model_name_or_path="models/base")
    assert "Give the base as --model, with --adapter" in dry_run("--model=adapter", status=2).stderr
    trained.edit_json(config, base_model_name_or_path=f"/gone/hub/models--lab--base/snapshots/{FIRST}")
    assert pinned("--model=adapter")[1:] == [f"--revision={FIRST}"]


@pytest.mark.slow
def test_a_commit_between_requeues_keeps_the_save(hub, job, models, tmp_path, monkeypatch):
    monkeypatch.setattr("payload.runs.ENVIRONMENT", os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    flags = "--recipe=fp8", "--no-eval"
    stopped = Run("lab/tuned", tmp_path / "out", (*flags, *pinned("--model=lab/tuned")), stop_at=2)

    run_on_ranks(1, [stopped], tmp_path)
    hub.commit("lab/base", SECOND, models("llama", seed=1))
    run_on_ranks(1, [stopped.again()], tmp_path)
    assert stopped.report["calibration"]["resumed_layers"] == 2
    source = stopped.report["source"]
    assert (source["base_model"], source["revision"], source["adapter_revision"]) == (
        "lab/base",
        FIRST,
        FIRST,
    )
    expected = job(*flags, f"--adapter={tmp_path / 'adapter'}", name="expected").here()
    assert differing_tensors(stopped.export, expected.export) == []
