"""Plans with stages on a real Slurm."""

import json
import tomllib
from pathlib import Path

import pytest

from support.cluster import (
    clusterq,
    clusterq_json,
    job_field,
    log_of,
    slurm,
    wait_for_state,
    wait_until,
)

SHARED = """
[launch]
launcher = "srun"
agent = false
"""
WRITE = """\
import pathlib, sys
folder, mode = pathlib.Path(sys.argv[2]), pathlib.Path("mode").read_text()
if mode != "nothing":
    folder.mkdir(exist_ok=True, parents=True)
    (folder / "weights").write_text(mode)
sys.exit(mode == "broken")
"""


def write_plan(text, folder="."):
    Path("write.py").write_text(WRITE)
    Path(folder, "day.toml").write_text(SHARED + text)
    return Path(folder, "day.toml")


def submit(plan, *flags):
    return {job["stage"]: job for job in clusterq_json("submit", plan, *flags)["jobs"]}


def plan_of(job):
    return tomllib.loads(Path(job["run_dir"], "plan.toml").read_text())


def test_stages_fan_out_join_and_follow_an_output_that_moves(sandbox, tmp_path, monkeypatch):
    (tmp_path / "my day").mkdir()
    monkeypatch.chdir(tmp_path / "my day")
    plan = write_plan("""
[stages.train]
command = ["python", "write.py", "--out", "{output}"]
[stages.a100]
command = ["cp", "{train.output}/weights", "{output}/a100"]
[stages.h100]
after = "train"
body = "cp {train.output}/weights {output}/h100"
[stages.join]
command = ["bash", "-c", "cat {a100.output}/a100 {h100.output}/h100 > joined"]
""")
    Path("mode").write_text("broken")
    Path("day-train").mkdir()
    jobs = submit(plan, "-t10", "--set=join.time=5")
    assert [job["after"] for job in jobs.values()] == [[], ["train"], ["train"], ["h100", "a100"]]
    assert jobs["train"]["output"] == f"{Path.cwd()}/day-train-2"
    assert [job_field(jobs[name]["job_id"], "TimeLimit") for name in ("a100", "join")] == ["10:00", "5:00"]

    train = jobs["train"]["job_id"]
    wait_for_state(train, "FAILED")
    assert "Still waiting for job" in " ".join(clusterq_json("why", train)["notes"])
    shown = clusterq_json("chain", "join")["jobs"]
    assert [(job["stage"], job["state"]) for job in shown] == [
        ("train", "FAILED"), ("a100", "PENDING"), ("h100", "PENDING"), ("join", "PENDING"),
    ]  # fmt: skip
    assert shown[1]["waits_for"] == [f"job {train} (train), which failed"]

    clusterq("resubmit", "train", "--output-path=second", "--follow", status=1)
    assert plan_of(jobs["a100"])["command"][1] == f"{Path.cwd()}/second/weights"
    Path("mode").write_text("good")
    clusterq("resubmit", "train", "--", "python", "write.py", "--out", "third")
    wait_for_state(jobs["join"]["job_id"], "COMPLETED")
    assert Path("joined").read_text() == "goodgood"
    assert len(clusterq_json("chain", "join")["jobs"][0]["earlier_attempts"]) == 2
    headings = clusterq("compare", "a100", "join", "--csv").stdout.splitlines()[0].split(",")
    assert not {"after", "output_path"} & set(headings)


@pytest.mark.slow
def test_an_output_from_an_earlier_day_is_not_taken_for_the_new_one(sandbox):
    plan = write_plan("""
[stages.train]
output_path = "model"
command = ["python", "write.py", "--out", "model"]
[stages.use]
command = ["cp", "model/weights", "used"]
[stages.report]
command = ["true"]
""")
    Path("model").mkdir()
    Path("model/weights").write_text("stale")
    Path("mode").write_text("nothing")
    jobs = submit(plan)
    use = jobs["use"]["job_id"]
    wait_for_state(use, "FAILED")
    why = clusterq_json("why", use)
    assert why["kind"] == "bad-earlier-output", log_of(jobs["use"])
    assert "model is older than job" in why["summary"]
    assert "is older than" in clusterq("resubmit", use, status=2).stderr
    assert not Path("used").exists()

    Path("mode").write_text("fresh")
    assert f"clusterq resubmit {use}" in clusterq("resubmit", "train").stderr
    clusterq("resubmit", use)
    wait_for_state(jobs["report"]["job_id"], "COMPLETED")
    assert Path("used").read_text() == "fresh"


def test_a_chain_is_submitted_and_cancelled_whole(sandbox, private_home):
    plan = write_plan("""
[stages.one]
command = ["touch", "{output}/ran"]
resources.directives = ["--hold"]
[stages.two]
command = ["true"]
[stages.three]
command = ["true"]
""")
    refused = clusterq("submit", plan, "--set=three.partition=nowhere", status=2).stderr
    assert "Stage three: " in refused
    assert "Nothing was submitted" in refused
    refused = clusterq("submit", plan, "--set=three.partition=nowhere", "--force", status=1).stderr
    assert "Stage three: Slurm refused" in refused
    assert "none is in the queue" in refused
    wait_until(lambda: not slurm("squeue", "--noheader"))
    assert not list(Path().glob("day-*"))
    assert not list((private_home / "state/clusterq/runs").iterdir())

    assert json.loads(clusterq("check", plan, "--json").stdout)["cluster_checked"]
    dry = clusterq("submit", plan, "--dry-run").stdout
    assert "### Stage three, after two\n#!/bin/bash" in dry
    assert not list(Path().glob("day-*"))

    ids = [job["job_id"] for job in submit(plan).values()]
    assert f"Still waiting for job {ids[1]} (two): job {ids[2]} (three)." in clusterq("cancel", "two").stderr
    cancelled = clusterq("cancel", "--chain", ids[1])
    assert cancelled.stdout == f"Cancelled job {ids[2]}\nCancelled job {ids[0]}\n"
    assert not cancelled.stderr


@pytest.mark.slow
def test_a_stage_may_be_a_sweep_with_frozen_code(sandbox):
    Path("run.py").write_text(
        "import pathlib, sys\n"
        "data, seed, out = sys.argv[1:]\n"
        "assert seed == '1' or pathlib.Path('mended').exists()\n"
        "pathlib.Path(out, 'score').write_text(pathlib.Path(data).read_text() + seed)\n"
    )
    plan = write_plan("""
[stages.prepare]
output_path = "data.txt"
body = "printf new > {output}"
resources.directives = ["--hold"]
[stages.search]
command = ["python", "run.py", "data.txt", "{seed}", "{output}"]
sweep.seed = [1, 2]
[stages.gather]
body = "cat {search.output}/*/score > scores"
""")
    Path("data.txt").write_text("old")
    jobs = submit(plan)
    sweep, gather = jobs["search"]["job_id"], jobs["gather"]["job_id"]
    source = Path("run.py").read_text()
    Path("run.py").write_text("raise SystemExit('edited while it waits')")
    clusterq("release", "--chain", gather)
    wait_until(lambda: job_field(gather, "Reason") == "DependencyNeverSatisfied")
    why = clusterq_json("why", gather)
    assert why["summary"].startswith(f"It waits for sweep {sweep}, of which ")
    assert f"clusterq resubmit {sweep}" in why["fix"]

    Path("run.py").write_text(source)
    Path("mended").touch()
    assert f"Job {gather} (gather) waits for sweep {sweep}." in clusterq("resubmit", sweep).stderr
    wait_for_state(gather, "COMPLETED")
    assert Path("scores").read_text() == "new1new2"
    shown = clusterq_json("chain", gather)["jobs"]
    assert [job["stage"] for job in shown] == ["prepare", "search", "gather"]
