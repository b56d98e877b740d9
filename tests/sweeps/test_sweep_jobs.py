"""Sweeps on a real Slurm, from the command line."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from clusterq.plan.storage import read_values
from clusterq.runs.store import default_runs_dir
from support.cluster import CLUSTERQ, clusterq, clusterq_json, job_field, reconfigure, slurm, wait_until
from support.plans import headers_only_model

PROGRAM = """\
import json, os, sys
print("step 1 loss", sys.argv[1])
with open(os.environ["CLUSTERQ_RUN_DIR"] + "/seen.json", "w") as file:
    json.dump([sys.argv[1:], os.environ["TAG"], os.environ["MASTER_PORT"]], file)
sys.exit(sys.argv[1] == "3e-4" and not os.path.exists("mended"))
"""
QUICK = ("--launcher=srun", "--no-agent")
HELD = (*QUICK, "--directive=--hold")


def queued(field="JobArrayID"):
    return slurm("squeue", "--noheader", f"--Format={field}:").split()


def states(reference):
    return [job["state"] for job in clusterq_json("jobs", reference)]


def test_a_sweep_runs_as_one_array_and_its_failed_runs_run_again(sandbox):
    Path("train.py").write_text(PROGRAM)
    odd = 'it\'s $HOME/50% "x"\n{lr}'
    flags = [
        "--sweep=lr=1e-4,3e-4",
        f"--sweep=tag=007,{odd}",
        "--env=TAG={tag}",
        "--launcher=srun",
        "--follow",
    ]
    words = ["{lr}", "{tag}", '{"a":1}']
    sweep = clusterq_json("submit", *flags, "--", "train.py", *words, status=1)
    group, jobs = sweep["group"], sweep["jobs"]

    assert [job["job_id"] for job in jobs] == [f"{sweep['job_id']}_{task}" for task in range(4)]
    assert [job["params"] for job in jobs] == [
        {"lr": lr, "tag": tag} for lr in ("1e-4", "3e-4") for tag in ("007", odd)
    ]
    assert [job["state"] for job in jobs] == ["COMPLETED", "COMPLETED", "FAILED", "FAILED"]
    seen = [json.loads(Path(job["run_dir"], "seen.json").read_text()) for job in jobs]
    assert [run[:2] for run in seen] == [
        [[*job["params"].values(), '{"a":1}'], job["params"]["tag"]] for job in jobs
    ]
    assert not list(default_runs_dir().glob("*/unreleased.json"))
    assert len({port for _, _, port in seen}) == 4
    assert len({Path(job["run_dir"], "code").resolve() for job in jobs}) == 1

    assert "loss 3e-4" in clusterq("logs", jobs[2]["job_id"]).stdout
    assert clusterq_json("metrics", jobs[0]["run_dir"])["series"]["loss"] == [[1, 1e-4]]
    assert clusterq_json("top", jobs[1]["job_id"])["job_id"] == jobs[1]["job_id"]
    assert "the run with lr=3e-4" in clusterq("why", group).stdout

    # One run by its id, and then whatever is left.
    Path("mended").touch()
    one = clusterq_json("resubmit", jobs[3]["job_id"], "--follow")
    assert (one["group"], one["params"]) == (group, jobs[3]["params"])
    Path("train.py").write_text("raise SystemExit(1)")
    rest = clusterq_json("resubmit", group, "--same-code", "--follow")
    assert (rest["group"], [job["params"] for job in rest["jobs"]]) == (group, [jobs[2]["params"]])
    listed = clusterq_json("jobs", "train")
    assert [job["job_id"] for job in listed] == [job["job_id"] for job in (*jobs[:2], *rest["jobs"], one)]
    assert {job["state"] for job in listed} == {"COMPLETED"}
    assert clusterq_json("resubmit", group)["jobs"] == []
    assert "override lr" in clusterq("resubmit", group, "--all", "--", "train.py", "5e-4", status=2).stderr


def test_a_sweep_over_plan_keys_keeps_its_limit_and_is_controlled_as_one(sandbox):
    Path("plan.toml").write_text(
        'command = ["echo", "{lr}"]\nmax_running = 1\n[sweep]\nnodes = [1, 2]\nlr = [1e-4, 3e-4]\n'
    )
    sweep = clusterq_json("submit", "plan.toml", *HELD, "-o", "out.log")
    group, ids = sweep["group"], [job["job_id"] for job in sweep["jobs"]]
    first, second = ids[0].partition("_")[0], ids[2].partition("_")[0]
    assert sorted(queued()) == sorted([f"{first}_[0-1%1]", f"{second}_[2-3%1]"])
    assert [job_field(array, "NumNodes") for array in (first, second)] == ["1", "2"]
    assert job_field(second, "Dependency").startswith(f"afterany:{first}")

    # A run is replaced, or cancelled, without its array's other tasks.
    new = clusterq_json("resubmit", sweep["jobs"][1]["run_dir"], "--replace", "-t", "7")
    clusterq("cancel", sweep["jobs"][2]["run_dir"])
    assert states(group) == ["PENDING", "PENDING", "CANCELLED", "PENDING"]
    assert job_field(new["job_id"], "TimeLimit") == "7:00"
    # It keeps to the limit, and the arrays do not wait for it in their turn.
    assert re.findall(r"afterany:(\d+)", job_field(new["job_id"], "Dependency")) == [first, second]
    assert new["job_id"] not in re.findall(r"\d+", job_field(second, "Dependency"))

    assert clusterq_json("release", group) == [{"job_id": group, "released": True}]
    followed = clusterq("logs", "-f", group, status=1)
    assert f"==> {ids[3]} nodes=2 lr=3e-4 <==" in followed.stderr
    assert states(group) == ["COMPLETED", "COMPLETED", "CANCELLED", "COMPLETED"]
    assert int(job_field(ids[3], "StartTime").replace("-", "").replace(":", "").replace("T", "")) >= int(
        job_field(ids[0], "EndTime").replace("-", "").replace(":", "").replace("T", "")
    )
    assert len(list(Path().glob("out-*.log"))) == 3

    around = clusterq_json("resubmit", ids[3], "--sweep=lr=5,6", "--dry-run")["jobs"]
    assert [job["params"] for job in around] == [{"nodes": "2", "lr": "5"}, {"nodes": "2", "lr": "6"}]
    again = clusterq_json("resubmit", group, "--sweep=lr=1,2,3")
    assert len(again["jobs"]) == 6
    assert again["group"] != group
    clusterq("cancel", again["group"])
    assert not queued()
    assert set(states(again["group"])) == {"CANCELLED"}


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        (["--sweep=nodes=1,99"], 1, "With nodes=99: Partition"),
        (["--sweep=time=5,soon"], 2, "With time=soon x=1: "),
        (["--time=soon"], 2, "error: The plan: resources.time"),
        (["--sweep=lr=1,2"], 2, "lr is used nowhere"),
    ],
)
def test_one_bad_combination_stops_all(sandbox, flags, status, complaint):
    refused = clusterq("submit", *QUICK, *flags, "--sweep=x=1,2", "--", "echo", "{x}", status=status)
    assert complaint in refused.stderr
    assert not queued()
    assert not list(default_runs_dir().glob("*"))


def test_each_program_is_looked_for_though_options_come_before_it(tmp_path):
    (tmp_path / "a.py").touch()
    command = ["python", "-W", "ignore", tmp_path / "{s}.py"]
    refused = clusterq("submit", "--dry-run", *QUICK, "--sweep=s=a,b", "--", *command, status=None)
    assert "error: With s=b: " in refused.stderr


def test_a_dry_run_needs_no_slurm_and_braces_need_a_sweep():
    shown = clusterq_json("submit", "--dry-run", *QUICK, "-J", "r-{x}", "--sweep=x=1,2", "--", "echo", "{x}")
    plans = [job["plan"] for job in shown["jobs"]]
    assert [(plan["name"], plan["command"]) for plan in plans] == [
        ("r-1", ["echo", "1"]),
        ("r-2", ["echo", "2"]),
    ]
    plain = clusterq_json("submit", "--dry-run", *QUICK, "--", "echo", "{x}", "{{x}}")
    assert plain["plan"]["command"] == ["echo", "{x}", "{{x}}"]


def test_quantizations_share_an_array_and_no_export_folder(sandbox, tmp_path):
    headers_only_model(tmp_path / "model")
    flags = ["--model=./model", "--device=cpu", "--directive=--hold", "--force", "--sweep=calib_size=8,16"]
    planned = clusterq_json("submit", "--dry-run", *flags, "--sweep=recipe=fp8,w4a16")["jobs"]
    jobs = clusterq_json("submit", *flags, "--sweep=recipe=fp8,w4a16")["jobs"]
    folders = [Path(job["export_dir"]).name for job in jobs]
    assert folders == ["model-fp8", "model-w4a16", "model-fp8-2", "model-w4a16-2"]
    assert folders == [Path(job["plan"]["quantize"]["export_dir"]).name for job in planned]
    assert all("_" in job["job_id"] for job in jobs)
    assert "--calib-size=16" in Path(jobs[2]["run_dir"], "job.sbatch").read_text()
    jobs = clusterq_json("submit", *flags, "--recipe=w8a8", "--overwrite")["jobs"]
    assert [Path(job["export_dir"]).name for job in jobs] == ["model-w8a8", "model-w8a8-2"]
    refused = clusterq("submit", *flags[:3], "--sweep=recipe=fp8,fp9", status=2)
    assert "With recipe=fp9: " in refused.stderr


def test_reruns_keep_their_outputs_apart_and_need_no_file_of_the_sweeps(sandbox):
    Path("site.toml").write_text('[resources]\noutput = "%x.log"\n')
    flags = [*HELD, "--site=./site.toml", "--sweep=x=a b,a-b,c"]
    command = ["--", "echo", "--x", "{x}", "--out", "r.json"]
    assert "Write r-{run}.json" in clusterq("submit", *flags, *command, status=2).stderr
    sweep = clusterq_json("submit", *flags, "--force", *command)
    group, jobs = sweep["group"], sweep["jobs"]
    assert read_values(Path(jobs[0]["run_dir"], "plan.toml"))["resources"]["output"] == "%x-%j.log"
    clusterq("cancel", group)
    # What --force let through is not asked about again.
    clusterq("resubmit", group, "--dry-run", "-t", "5")
    again = clusterq_json("resubmit", group, "--dry-run", "--arg", "out={run}")["jobs"]
    assert [job["plan"]["command"][-1] for job in again] == ["x-a-b", "x-a-b_1", "x-c"]

    next(default_runs_dir().glob("*/group.json")).write_text("{")
    one = clusterq_json("resubmit", jobs[1]["run_dir"], "--arg", "out={run}")
    assert read_values(Path(one["run_dir"], "plan.toml"))["command"][-1] == "x-a-b_1"
    assert one["group"] == group
    clusterq("cancel", one["job_id"])


def test_a_refusal_half_way_leaves_no_job(sandbox):
    before = set(slurm("squeue", "--noheader", "--states=all", "--format=%F").split())
    refused = clusterq(
        "submit",
        *QUICK,
        "--force",
        "--sweep=partition=gpu,none",
        "--sweep=x=1,2",
        "--",
        "echo",
        "{x}",
        status=1,
    )
    assert "taken back" in refused.stderr
    (taken_back,) = set(slurm("squeue", "--noheader", "--states=all", "--format=%F").split()) - before
    assert (job_field(taken_back, "State"), job_field(taken_back, "NodeList")) == ("CANCELLED", "")
    assert not list(default_runs_dir().glob("*"))


# The real sbatch takes the second array, and its answer is kept back.
SECOND_SBATCH_HANGS = """
[[ $* == *--parsable* ]] || exec $real "$@"
mkdir first 2> /dev/null && exec $real "$@"
$real "$@" > /dev/null
"""
RELEASE_HANGS = '[[ $1 == release ]] || exec $real "$@"'


@contextmanager
def hanging_submit(command, before_it_hangs, **options):
    """Yield a submit of two arrays, once it hangs in that command of Slurm's."""
    slow = Path("bin", command).absolute()
    slow.parent.mkdir()
    slow.write_text(
        f"#!/bin/bash\nreal={shutil.which(command)}\n{before_it_hangs}\n"
        "touch hangs\nexec tail --pid=$PPID -f /dev/null\n"
    )
    slow.chmod(0o755)
    environ = os.environ | {"PATH": f"{slow.parent}:{os.environ['PATH']}", "CLUSTERQ_TIMEOUT": "300"}
    sweep = ["-Jtaken-back", "--sweep=nodes=1,2", "--sweep=x=1,2"]
    argv = [*CLUSTERQ, "submit", *QUICK, *sweep, "--", "echo", "{x}"]
    with subprocess.Popen(argv, env=environ, stderr=subprocess.PIPE, text=True, **options) as submit:
        try:
            wait_until(Path("hangs").exists)
            assert queued("Reason") == ["JobHeldUser"] * 2
            yield submit
        finally:
            submit.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupt_leaves_no_job_though_sbatch_had_yet_to_answer(sandbox, number):
    heed = partial(signal.signal, number, signal.SIG_DFL)
    with hanging_submit("sbatch", SECOND_SBATCH_HANGS, preexec_fn=heed) as submit:
        submit.send_signal(number)
        assert "None of its jobs is in the queue" in submit.stderr.read()
        assert submit.wait() == 130
    assert not queued()
    assert not list(default_runs_dir().glob("*"))
    assert "nor the name of one of your jobs" in clusterq("resubmit", "taken-back", status=2).stderr


@pytest.mark.parametrize(
    ("command", "before_it_hangs", "cause", "verb"),
    [
        ("sbatch", SECOND_SBATCH_HANGS, "cut short half-way, and left 4 jobs", "cancel"),
        ("scontrol", RELEASE_HANGS, "had accepted all of it, and left 4 jobs", "release"),
    ],
    ids=["half-way", "whole"],
)
def test_jobs_that_a_killed_submit_left_held_are_explained(sandbox, command, before_it_hangs, cause, verb):
    with hanging_submit(command, before_it_hangs):
        arrays = sorted(queued("ArrayJobID"), key=int)
        assert "until Slurm has accepted the rest" in clusterq("jobs").stderr
    found = clusterq_json("why", arrays[1])
    assert (found["kind"], found["will_start"]) == ("held", False)
    assert cause in found["summary"]
    advised = re.findall("`clusterq (.*?)`", found["fix"])[0].split()
    assert advised == [verb, *arrays]
    assert f"{found['summary']} {found['fix']}".split() == clusterq("jobs").stderr.split()[1:]
    clusterq(*advised)
    wait_until(lambda: not queued())
    assert "on hold" not in clusterq("jobs").stderr


@pytest.mark.slow
def test_a_sweep_is_split_at_max_array_size_and_outlives_slurms_memory(own_sandbox):
    reconfigure(own_sandbox, "MaxArraySize=3\nMinJobAge=2\n")
    sweep = clusterq_json(
        "submit",
        *QUICK,
        "--sweep=x=0..6",
        "--follow",
        "--",
        "bash",
        "-c",
        "echo is {x}; exit $(({x} == 4))",
        status=1,
    )
    assert [job["job_id"].partition("_")[2] for job in sweep["jobs"]] == [*"012012", ""]
    wait_until(lambda: not slurm("squeue", "--noheader", "--states=all"))
    assert states(sweep["group"]) == ["FAILED" if x == 4 else "COMPLETED" for x in range(7)]
    assert "is 4" in clusterq("logs", sweep["jobs"][4]["job_id"]).stdout
    assert [job["params"] for job in clusterq_json("resubmit", sweep["group"])["jobs"]] == [{"x": "4"}]


@pytest.mark.slow
def test_a_run_that_requeues_itself_leaves_its_array_alone(sandbox):
    program = "trap 'exit 0' USR1; echo ready; sleep 600 & wait"
    sweep = clusterq_json(
        "submit", *QUICK, "--requeue", "--sweep=x=1,2", "--env=X={x}", "--", "bash", "-c", program
    )
    logs = [Path(job["run_dir"], "job.log") for job in sweep["jobs"]]
    wait_until(lambda: all(log.exists() and "ready" in log.read_text() for log in logs))
    first, last = (job["job_id"] for job in sweep["jobs"])
    slurm("scancel", "--batch", "--signal=USR1", last)
    wait_until(lambda: job_field(last, "RestartCnt") == "1")
    assert (job_field(first, "State"), job_field(first, "RestartCnt")) == ("RUNNING", "0")
