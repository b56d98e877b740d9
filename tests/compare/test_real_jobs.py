"""`compare` on real jobs."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.cluster import (
    clusterq,
    clusterq_json,
    controller_stopped,
    log_of,
    slurm,
    start_again,
    submit_shell,
    wait_for_state,
    wait_until,
)

TRAIN = """\
import sys
rate = float(sys.argv[-1].removeprefix("--lr="))
for step, loss in enumerate([3, rate, 2 * rate], 1):
    print(f"step {step} loss {loss}", flush=True)
"""
TOKEN = "hf_" + "aB3" * 12


def submit(*flags, arguments):
    return clusterq_json("submit", "--launcher=srun", *flags, "--", sys.executable, "train.py", *arguments)


def controller_calls():
    return sum(map(int, re.findall(r"REQUEST_JOB_\w*INFO\w* .*?count:(\d+)", slurm("sdiag"))))


def test_sweeps_single_jobs_arrays_and_foreign_jobs_together(sandbox, tmp_path):
    program = tmp_path / "train.py"
    program.write_text(TRAIN)
    git = ["git", "-c", "user.name=me", "-c", "user.email=me@example.org"]
    for command in (["init"], ["add", "train.py"], ["commit", "-m", "Start"]):
        subprocess.run(git + command, check=True, capture_output=True)
    sweep = submit("--sweep=lr=1e-1,0.02", "--gpus-per-node=1", arguments=["--lr", "{lr}"])
    program.write_text(f"{TRAIN}# changed\n# {TOKEN}\n")
    (tmp_path / "earlier.out").write_text("An earlier job wrote this.\n")
    single = submit("--gpus-per-node=2", arguments=["--lr=0.5"])
    foreign = slurm("sbatch", "--parsable", "--wrap=echo step 1 loss 9; echo step 2 loss nan")
    array = slurm("sbatch", "--parsable", "--hold", "--array=9-10", "--wrap=true")
    for job_id in [*(job["job_id"] for job in sweep["jobs"]), single["job_id"], foreign]:
        wait_for_state(job_id, "COMPLETED")

    runs = clusterq_json("compare", sweep["group"])["runs"]
    assert [(run["job_id"], run["params"]) for run in runs] == [
        (job["job_id"], job["params"]) for job in sweep["jobs"]
    ]
    assert [(run["state"], run["metrics"], run["best"]) for run in runs] == [
        ("COMPLETED", {"loss": 0.2}, {"loss": 0.1}),
        ("COMPLETED", {"loss": 0.04}, {"loss": 0.02}),
    ]

    everything = [sweep["group"], single["run_dir"], foreign, array, sweep["jobs"][0]["job_id"]]
    before = controller_calls()
    rows = list(csv.DictReader(clusterq("compare", *everything, "--csv", "--sort=loss").stdout.splitlines()))
    assert controller_calls() - before <= 2
    assert [row["lr"] for row in rows] == ["0.02", "1e-1", "0.5", "", "", ""]
    assert [row["job_id"] for row in rows[3:]] == [foreign, f"'{array}_9", f"'{array}_10"]
    assert [row["gpus"] for row in rows[:3]] == ["1", "1", "2"]
    assert rows[0]["commit"] == rows[1]["commit"] != rows[2]["commit"]

    shown = clusterq("compare", *everything)
    assert "*0.04" in shown.stdout
    assert "A lr=0.02" in shown.stdout
    assert "--diff" in shown.stderr
    diff = clusterq("compare", "--diff", sweep["group"], single["job_id"])
    assert TOKEN not in diff.stdout
    assert "+# changed" in diff.stdout
    assert "earlier.out" not in diff.stdout
    assert "earlier.out" in diff.stderr
    assert "uncommitted changes" in diff.stderr

    for arguments, cause in (
        (["99999"], "There is no job 99999"),
        ([foreign, "--sort=nothing"], "no column named nothing"),
        ([foreign, "--metric=los"], "Did you mean loss"),
        ([foreign, "--diff"], "needs two runs"),
        ([foreign, "--csv", "--json"], "Give one"),
    ):
        refused = clusterq("compare", *arguments, status=2)
        assert cause in refused.stderr
        assert not refused.stdout


def test_a_users_own_script_is_compared_by_its_variables_arguments_and_text(sandbox):
    jobs = []
    for rate, batch in (("0.1", "8"), ("0.2", "16")):
        Path("job.sh").write_text(f"#!/bin/bash\nLR={rate}\ntrue --lr $LR --batch $1\n")
        jobs.append(clusterq_json("submit", "job.sh", "--", batch)["job_id"])
    params = [run["params"] for run in clusterq_json("compare", *jobs)["runs"]]
    assert [(one["lr"], one["batch"]) for one in params] == [("0.1", "8"), ("0.2", "16")]
    patch = clusterq_json("compare", "--diff", *jobs)["diffs"][0]["patch"]
    assert patch.count("-LR=0.1\n+LR=0.2\n") == 1


def test_runs_of_the_first_release_are_compared(sandbox, private_home):
    stored = Path(__file__).parents[1] / "formats/v1/runs"
    folders = sorted(shutil.copytree(stored, private_home / "state/clusterq/runs").iterdir())
    runs = clusterq_json("compare", *folders)["runs"]
    assert [run["name"] for run in runs] == ["quantize", "failing", "by-hand"]
    assert runs[0]["metrics"] == {"perplexity": 319.2605, "size_bytes": 342040}
    assert runs[0]["seconds"] == json.loads((folders[0] / "outcome.json").read_text())["elapsed"]


@pytest.mark.slow
def test_time_counts_both_attempts_with_slurm_and_without(own_sandbox):
    job = submit_shell("sleep 3; echo slept; [[ $SLURM_RESTART_COUNT ]] || sleep 300", "--gpus-per-node=2")
    wait_until(lambda: "slept" in log_of(job))
    slurm("scontrol", "requeue", job["job_id"])
    start_again(job)
    wait_for_state(job["job_id"], "COMPLETED")
    with controller_stopped(own_sandbox):
        from_files = clusterq_json("compare", job["run_dir"], env={"CLUSTERQ_TIMEOUT": "2"})["runs"][0]
    for run in (from_files, clusterq_json("compare", job["job_id"])["runs"][0]):
        assert run["seconds"] >= 6
        assert run["time_is_whole"]
        assert run["gpu_hours"] == run["seconds"] * 2 / 3600
