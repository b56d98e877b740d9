"""Efficiency, and what to ask for next time."""

import json

import pytest

from clusterq.base.units import GIB
from clusterq.plan.merge import nest
from clusterq.plan.storage import to_toml
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from clusterq.services.advice import advice_for, advice_line
from clusterq.slurm.jobs import Job
from clusterq.telemetry.efficiency import efficiency_of
from support.samples import write_samples

PLAN = {"command": ["train.py"], "resources.nodes": 2, "resources.gpus_per_node": 2}
PLAN |= {"resources.cpus_per_task": 24, "resources.mem": "240G", "resources.time": "4:00:00"}
TIME, MEMORY, CPUS = "resources.time", "resources.mem", "resources.cpus_per_task"


def ended(folder, plan=None, samples=None, **job):
    """An hour of four, with 6 of 24 CPUs and 40 of 240 GiB."""
    (folder / "plan.toml").write_text(to_toml(nest(PLAN | (plan or {}))))
    usual = {"nodes": 2, "gpus": 2, "seconds": 3600, "cpu_percent": 600, "memory_bytes": 40 * GIB}
    write_samples(folder, **usual | (samples or {}))
    run = Run(folder, "a", 0, "", "", "command", "/project/job.sh", "", "", nodes=2, job_id="7")
    return TrackedJob(Job("7", "7", "a", "", "", "COMPLETED", "", 3600, 14400)._replace(**job), run, "run")


def advised(tracked):
    advice = advice_for(tracked, efficiency_of(tracked))
    return advice and advice.changes


def test_the_advice_leaves_room_above_what_was_used(tmp_path):
    tracked = ended(tmp_path)
    use = efficiency_of(tracked)
    assert (use.time_fraction, use.cpu_fraction, use.memory_fraction) == (0.25, 0.25, 40 / 240)
    assert (use.gpus, use.unused_gpus) == (4, 0)
    assert 85 < use.gpu_util_percent < 97
    line = advice_line(tracked, advice_for(tracked, use))
    assert line == "clusterq resubmit 7 --time=01:30:00 --mem=51G --cpus-per-task=8"


@pytest.mark.parametrize("state", ["FAILED", "TIMEOUT", "OUT_OF_MEMORY", "CANCELLED", "UNKNOWN"])
def test_a_run_that_did_not_complete_gives_no_advice(tmp_path, state):
    assert advised(ended(tmp_path, state=state)) is None


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        pytest.param({"restarts": 1}, {MEMORY: "51G", CPUS: 8}, id="requeued"),
        pytest.param({"samples": {"nodes": 1}}, {TIME: "01:30:00"}, id="a node without an agent"),
        pytest.param({"samples": {"seconds": 600}}, {TIME: "01:30:00"}, id="an agent that died"),
        pytest.param({"plan": {"resources.exclusive": True}}, {TIME: "01:30:00"}, id="whole nodes"),
        pytest.param(
            {"plan": {"resources.directives": ["--mem-per-cpu=1G"]}}, {TIME: "01:30:00"}, id="per CPU"
        ),
        pytest.param(
            {"samples": {"memory_peak_bytes": 170 * GIB}, "elapsed": 4000, "time_limit": 6000},
            {MEMORY: "240G", CPUS: 8},
            id="a brief peak",
        ),
        pytest.param(
            {"plan": {"launch.launcher": "srun", CPUS: 12}, "samples": {"cpu_percent": 400}, "restarts": 1},
            {MEMORY: "51G", CPUS: 5},
            id="the busiest task",
        ),
    ],
)
def test_nothing_is_advised_that_the_samples_do_not_bear_out(tmp_path, case, expected):
    assert advised(ended(tmp_path, **case)) == expected


def test_an_array_is_sized_for_its_largest_task(tmp_path):
    tracked = ended(tmp_path, samples={"task": "0"}, id="7_0")
    write_samples(tmp_path, 2, 2, 7200, task="1", cpu_percent=2000, memory_bytes=100 * GIB)
    for status, expected in ((0, {TIME: "03:00:00", MEMORY: "126G"}), (1, None)):
        record = {"format": 1, "job_id": "8", "status": status, "time": 1}
        (tmp_path / "exit-1.json").write_text(json.dumps(record))
        assert advised(tracked) == expected


def test_a_script_gets_flags_for_resubmit(tmp_path):
    tracked = ended(tmp_path)
    (tmp_path / "plan.toml").unlink()
    (tmp_path / "job.sbatch").write_text("#!/bin/bash\n#SBATCH -N2 --mem=240G -c24\nsrun -c24 train\n")
    line = advice_line(tracked, advice_for(tracked, efficiency_of(tracked)))
    assert line == "clusterq resubmit 7 --time=01:30:00 --mem=51G"
