"""A real quantization, as the tasks of a sweep's array."""

import json
from pathlib import Path

import pytest

from payload.tiny_models import make_model
from support.cluster import clusterq_json


@pytest.mark.slow
def test_each_recipe_gets_its_own_export_and_report(sandbox, tmp_path):
    make_model("llama", tmp_path / "model")
    flags = (
        "--model=./model --device=cpu --dataset=builtin --calib-size=2 --seq-len=16 --export-dir=out".split()
    )
    sweep = clusterq_json("submit", *flags, "--sweep=recipe=fp8,w8a8", "--follow", timeout=550)
    assert sweep["job_id"]
    for job in sweep["jobs"]:
        export = tmp_path / "out" / f"recipe-{job['params']['recipe']}"
        assert job["export_dir"] == clusterq_json("report", job["job_id"])["export_dir"] == str(export)
        assert "quantization_config" in json.loads(Path(export, "config.json").read_text())
    compared = clusterq_json("compare", sweep["group"])["runs"]
    assert [run["params"] for run in compared] == [{"recipe": "fp8"}, {"recipe": "w8a8"}]
