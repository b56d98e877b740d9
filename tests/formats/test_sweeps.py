"""A stored sweep opens in every later release. The files in sweep-1/ are never edited.

It has two runs as one array. The second failed, and failed again when it was rerun alone.
"""

import json
import shutil
from pathlib import Path

import pytest

from clusterq.base.errors import ClusterqError
from clusterq.plan.storage import read_values
from clusterq.plan.sweep.expansion import Sweep
from clusterq.runs.group import attempts_of, find_group
from clusterq.runs.lookup import find_parts, track_group
from clusterq.runs.store import default_runs_dir
from clusterq.services.sweeps.stored_plan import plan_path_of

GROUP = "train-aedbb3"


@pytest.fixture
def runs():
    return Path(shutil.copytree(Path(__file__).with_name("sweep-1"), default_runs_dir()))


def test_a_sweep_opens_without_slurm(runs):
    group = find_group(GROUP)
    assert (group.size, group.parameters, group.max_running) == (2, ["lr", "seed"], 2)
    assert Sweep.of(read_values(plan_path_of(GROUP))).lists == {"lr": ["1e-4", "3e-4"], "seed": ["007"]}
    first, second = track_group(GROUP)
    assert (first.job.state, first.run.params) == ("COMPLETED", {"lr": "1e-4", "seed": "007"})
    assert (second.job.state, second.run.task) == ("FAILED", "")
    assert "loss 1e-4" in first.log_path().read_text()
    assert len(attempts_of(GROUP)) == 3
    assert [part.job.task for part in find_parts(first.job.parent_id)] == ["1", "0"]


@pytest.mark.parametrize("damage", ["empty", "cut short", "wrong types"])
def test_damage_is_named_and_hides_no_other_run(runs, damage):
    def spoil(path):
        text = path.read_text()
        wrong = json.dumps(json.loads(text) | {"size": "2", "params": {"lr": 1}})
        path.write_text({"empty": "", "cut short": text[:60], "wrong types": wrong}[damage])

    spoil(next(runs.glob("*.0/run.json")))
    assert [item.run.position for item in track_group(GROUP)] == [1]
    spoil(next(runs.glob("*/group.json")))
    with pytest.raises(ClusterqError, match=r"group\.json is damaged"):
        find_group(GROUP)
