"""A job that got two GPUs by `edit`, a time by scontrol that clusterq saw, and two nodes that only its script saw."""

import json
import shutil
from pathlib import Path

import pytest

from clusterq.runs.amended_plan import amended
from clusterq.runs.record import Run

EDITED = {"resources.gpus_per_node": 2, "resources.mem": "64000M"}
SEEN, UNSEEN = {"resources.time": "00:50:00"}, {"resources.nodes": 2}


@pytest.fixture
def run(tmp_path):
    shutil.copytree(Path(__file__).with_name("amendments-1"), tmp_path / "run", copy_function=shutil.copy)
    defaulted = ["resources.time", "resources.mem"]
    return Run(tmp_path / "run", "a", 0, "c", "me", "command", "", "", "", nodes=1, defaulted=defaulted)


def test_they_open(run):
    assert amended(run) == (EDITED | SEEN | UNSEEN, ["resources.mem"], [])


@pytest.mark.parametrize("kept", [0, 0.4, 0.97])
def test_a_record_that_is_cut_short_is_passed_over(run, kept):
    path = run.folder / "slurm.txt"
    path.write_text(path.read_text()[: int(kept * path.stat().st_size)])
    assert amended(run).changes == EDITED | SEEN


def test_a_damaged_line_costs_only_itself(run):
    path = run.folder / "amendments.jsonl"
    last = json.loads(path.read_text().splitlines()[-1])
    wrong = [
        [],
        None,
        last | {"time": "now"},
        last | {"request": {"nodes": "many"}},
        last | {"changes": {"a": []}},
    ]
    path.write_text("\n".join([path.read_text(), *map(json.dumps, wrong), '{"format": 1, "by']))
    assert amended(run).changes == EDITED | SEEN | UNSEEN
    path.write_bytes(b"\xff")
    assert amended(run).changes == UNSEEN
