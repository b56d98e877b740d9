"""What real jobs stored opens whole in every later release. The files in jobs-1/ are never edited."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from clusterq.plan.recipe_file import read_recipe_file
from clusterq.runs.code.in_job.clusterq_frozen.files import FrozenFiles
from clusterq.runs.report import StoredReport
from clusterq_ptq.spec.export_folder import RECIPE_FILE, files_of_export, is_export
from support.queue import call, call_json

SAMPLE = Path(__file__).with_name("jobs-1")


def is_within(part, whole):
    if isinstance(part, dict):
        return all(is_within(value, whole.get(key)) for key, value in part.items() if key != "format")
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(is_within, part, whole))
    return part == whole


def test_a_report_with_quality_and_a_search_opens_whole():
    (path,) = SAMPLE.glob("runs/*/report.json")
    assert is_within(json.loads(path.read_text()), asdict(StoredReport.read(path.parent)))


def test_an_export_is_known_and_its_recipe_opens(tmp_path):
    export = shutil.copytree(SAMPLE / "export", tmp_path / "export")
    (export / "model-00001-of-00004.safetensors").touch()
    assert is_export(export)
    assert "README.md" in files_of_export(export)
    recipe = read_recipe_file(SAMPLE / "export" / RECIPE_FILE)
    assert (recipe.method, recipe.layer_formats, recipe.shards) == ("max", ["w4a16"], True)


@pytest.mark.torch
def test_a_job_takes_the_recipe_that_a_search_chose():
    from clusterq_ptq.recipe import resolve_recipe

    rules = resolve_recipe(str(SAMPLE / "export" / RECIPE_FILE), None, [], None).config["quant_cfg"]
    assert sum((rule.get("cfg") or {}).get("num_bits") == 4 for rule in rules) == 21


def test_the_index_of_a_frozen_copy_opens():
    (code,) = SAMPLE.glob("runs/*/code")
    assert {"train.py", "troubled.py", "stages.toml"} <= FrozenFiles(str(code)).names


def test_the_run_directories_open(stored_run):
    hung = stored_run("hung")
    why, top = call_json("why", hung), call_json("top", hung)
    assert (why["kind"], why["rank"], why["host"]) == ("collective-timeout", 1, "h100-2")
    assert [alert["kind"] for alert in top["alerts"]] == ["rank-stuck"]
    assert top["efficiency"]["sampled_nodes"] == 2
    assert call_json("stacks", hung)["groups"][0]["frames"][0]["function"] == "next_batch"
    assert len(call_json("metrics", hung)["series"]["loss"]) == 29
    assert "+# tuned" in call("code", hung, "--diff").stdout
    assert call_json("code", hung)["packages"]["accelerate"] == "1.16.0"

    made, scored = call_json("compare", stored_run("ptq"), stored_run("scored"))["runs"]
    assert (made["metrics"]["kl"], scored["metrics"]) == (0.00119432, {"sums/acc": 1.0})

    stages = call_json("chain", stored_run("steps-first"))["jobs"]
    assert [(job["stage"], job["state"]) for job in stages] == [("first", "COMPLETED"), ("second", "FAILED")]
    for name, states in {"own": ["COMPLETED", "FAILED"], "array": ["FAILED"] * 2}.items():
        assert [job["state"] for job in call_json("jobs", stored_run(name))] == states
    edited = call_json("resubmit", stored_run("edited"), "--dry-run", "--force")
    assert edited["plan"]["resources"]["time"] == "20"
