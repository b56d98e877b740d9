"""Changing waiting jobs in place, and how they then run."""

import re
import shlex
from pathlib import Path

import pytest

from clusterq.plan.launchers import LAUNCHERS
from clusterq.services.editing import dependency
from clusterq.services.editing.apply import apply_edit
from clusterq.services.editing.prepare import prepare_edit
from clusterq.services.jobs import find_and_record
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.dependencies import list_waiting
from clusterq.slurm.requests import updates_fully
from support.cluster import job_field, log_of, slurm, wait_for_state, wait_until
from support.queue import HELD, call, call_json, held, request_of, resubmitted, sbatch_held

SAY_COUNTS = "echo counts $RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $SLURM_GPUS_ON_NODE "
SAY_COUNTS += "$SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE"


def counts_of(job):
    slurm("scontrol", "release", job["job_id"])
    assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == "COMPLETED", log_of(job)
    return sorted(re.findall(r"counts (.*)", log_of(job)))


def test_a_job_moves_between_partitions_every_time(sandbox):
    job_id = held()["job_id"]
    for partition in ["all", "gpu"] * 4:
        call("edit", job_id, f"--partition={partition}")
        assert job_field(job_id, "Partition") == partition


def test_a_job_runs_with_more_or_fewer_nodes_and_gpus(sandbox):
    grown, shrunk = held(shell=SAY_COUNTS), held("-N2", "--gpus-per-node=2", "-c3", shell=SAY_COUNTS)
    by_scontrol = held(shell=SAY_COUNTS)
    edited = call_json("edit", grown["job_id"], "-N2", "--gpus-per-node=2", "-t2h")
    assert edited["job_id"] == grown["job_id"]
    assert edited["changed"] == {
        "nodes": 2,
        "gpus_per_node": 2,
        "ntasks_per_node": 2,
        "mem": "64000M",
        "time": "02:00:00",
    }
    assert edited["before"]["mem"] == "32000M"
    assert "nodes: 2 → 1" in call("edit", shrunk["job_id"], "--gpus=1").stdout
    slurm("scontrol", "update", f"JobId={by_scontrol['job_id']}", "NumNodes=2-2")

    assert counts_of(grown) == [f"{rank} 4 2 2 8 64000" for rank in range(4)]
    # The CPUs were the user's choice, and the memory a default.
    assert counts_of(shrunk) == ["0 1 1 1 3 32000"]
    assert counts_of(by_scontrol) == ["0 2 1 1 8 32000", "1 2 1 1 8 32000"]
    # What followed the GPUs goes on following them.
    again = resubmitted(grown["job_id"], "--gpus-per-node=1")
    assert (again["nodes"], again["time"], again["mem"]) == (2, "02:00:00", "32000M")
    assert "resubmit" in call("edit", grown["job_id"], "-t5", status=2).stderr


@pytest.mark.torch
def test_torchrun_forms_the_new_world(sandbox):
    job = call_json("submit", HELD, "--no-agent", "--", "bash", "-c", SAY_COUNTS)
    call("edit", job["job_id"], "-N2", "--gpus-per-node=2")
    assert counts_of(job) == [f"{rank} 4 2 2 16 64000" for rank in range(4)]


def test_the_checks_of_a_submit_apply_and_a_refusal_changes_nothing(sandbox):
    job_id = held()["job_id"]
    before = request_of(job_id)
    for flags, status, words in (
        (["-t10h"], 1, "-p all"),
        (["-t5", "-N3"], 1, "2 such nodes"),
        (["-t5", "-pgup"], 2, "Did you mean gpu?"),
        (["-t5", "--gpu-type=b200"], 2, "no GPUs of type b200"),
        (["-tsoon"], 2, "time"),
        (["-N0"], 2, "nodes"),
        (["-d", "12"], 2, "afterok:12"),
        (["-d", "afterok:999999"], 2, "not in the queue"),
        (["--set", "name=other"], 2, "cannot be changed in place"),
        ([], 2, "nothing to change"),
        # Slurm takes the time, and passes over the QOS without a word.
        (["-t5", "-qhigh"], 1, "keeps no accounts"),
        # Slurm takes the time, and then refuses the nodes.
        (["-t5", "-N9", "--force"], 1, "Nothing was changed"),
    ):
        assert words in call("edit", job_id, *flags, status=status).stderr, flags
        assert request_of(job_id) == before, flags
    assert call_json("edit", job_id, "-t90", "--dry-run")["changed"] == {"time": "01:30:00"}
    assert call_json("edit", job_id, "-t4h")["changed"] == {}
    assert request_of(job_id) == before
    assert resubmitted(job_id)["time"] == "04:00:00"


def test_another_type_of_gpu_runs_or_is_refused_with_a_fix_that_does(sandbox):
    job = held("--gpus-per-node=h100:1", shell=SAY_COUNTS)
    told = call("edit", job["job_id"], "-pall", "--gpus-per-node=a100:4", status=0 if updates_fully() else 1)
    if not updates_fully():
        job = call_json(*shlex.split(told.stderr.partition(": clusterq ")[2]))
    assert counts_of(job) == [f"{rank} 4 4 4 4 64000" for rank in range(4)]


def test_dependencies_change_but_never_form_a_cycle(sandbox):
    first = held()["job_id"]
    second = held(f"-dafterok:{first}")["job_id"]
    third = held()["job_id"]
    call("edit", third, f"-dafterany:{second}")
    assert request_of(third)["dependency"] == resubmitted(third)["dependency"] == f"afterany:{second}"
    assert (
        f"itself, through {third} and {second}" in call("edit", first, f"-dafterok:{third}", status=2).stderr
    )
    assert "itself" in call("edit", first, f"-dafterok:{first}", status=2).stderr
    call("edit", third, "-d", "")
    slurm("scontrol", "update", f"JobId={second}", "Dependency=")
    assert request_of(third)["dependency"] == ""
    assert "dependency" not in resubmitted(third) | resubmitted(second)


def test_the_queue_is_read_once_for_a_dependency_on_many_jobs(sandbox, monkeypatch):
    *awaited, last = (sbatch_held("true") for _ in range(5))
    listings = []
    monkeypatch.setattr(dependency, "list_waiting", lambda: listings.append(1) or list_waiting())
    call("edit", last, f"-dafterok:{':'.join(awaited)}")
    assert len(listings) == 1


def test_a_stage_is_made_to_come_after_another_job(sandbox):
    first, other = held()["job_id"], held("-Jother")["job_id"]
    stage = held("--after", first)["job_id"]
    before = request_of(stage)
    assert "itself" in call("edit", first, "--after", stage, status=2).stderr
    call("edit", stage, "--after", "other", "-t10h", status=1)
    assert request_of(stage) == before
    assert call_json("edit", stage, "--after", "other", "-N2")["changed"]["dependency"] == f"afterok:{other}"
    again = call_json("resubmit", stage, "--dry-run")["plan"]
    assert (again["after"], again["resources"]["nodes"], again["resources"].get("dependency")) == (
        [other],
        2,
        None,
    )
    call("edit", stage, "-d", "")
    assert request_of(stage)["dependency"] == ""
    assert not call_json("resubmit", stage, "--dry-run")["plan"].get("after")


def test_a_job_is_made_to_come_after_some_tasks_of_an_array(sandbox):
    array, job = held("--array=1-5")["job_id"], held()["job_id"]
    changed = call_json("edit", job, "--after", f"{array}_[2,4]")["changed"]
    assert changed["dependency"] == f"afterok:{array}_2,afterok:{array}_4"


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_every_launchers_script_follows_the_counts(sandbox, launcher):
    job = call_json("submit", HELD, "--force", f"--launcher={launcher}", "--", "true")
    assert call_json("edit", job["job_id"], "-N2", "--gpus-per-node=2")["changed"]["nodes"] == 2


def test_a_limit_within_the_warning_time_is_refused_with_a_fix_that_works(sandbox):
    job_id = held("--requeue")["job_id"]
    refusal = call("edit", job_id, "-t4", status=1).stderr
    assert "00:05:00 before its limit" in refusal
    new = call_json(*shlex.split(refusal.partition(": clusterq ")[2].splitlines()[0]))
    assert "--signal=B:USR1@60" in Path(new["run_dir"], "job.sbatch").read_text()
    assert job_field(job_id, "State") == "CANCELLED"
    own = sbatch_held("#SBATCH --signal=B:USR1@600\ntrue")
    assert "00:10:00 before its limit" in call("edit", own, "-t10", status=1).stderr
    assert "00:05:00 at most" in call("edit", own, "-t15").stderr


def test_a_script_is_resized_only_where_it_will_follow(sandbox):
    plain = sbatch_held(
        "echo nodes $SLURM_JOB_NUM_NODES gpus $SLURM_GPUS_ON_NODE", "--gpus-per-node=1", "-oplain.log"
    )
    call("edit", plain, "-N2", "--gpus-per-node=2")
    slurm("scontrol", "release", plain)
    wait_for_state(plain, "COMPLETED")
    assert Path("plain.log").read_text() == "nodes 2 gpus 2\n"

    fixed = sbatch_held("#SBATCH -N1 --gres=gpu:2\nsrun torchrun --nnodes=1 --nproc_per_node=2 train.py")
    for flag in ("-N2", "--gpus-per-node=1"):
        assert "Change that in the script" in call("edit", fixed, flag, status=1).stderr
    call("edit", fixed, "-t30")
    # So it is with the script of an earlier release, too.
    stale = sbatch_held("#SBATCH --gpus-per-node=2\nsrun hostname")
    refusal = call("edit", stale, "--gpus-per-node=1", status=1).stderr
    assert "SLURM_GPUS_PER_NODE" in refusal
    new = call_json(*shlex.split(refusal.partition(": clusterq ")[2].splitlines()[0]))
    assert request_of(new["job_id"])["gpus_per_node"] == 1
    told = held(shell="echo --num_nodes 1")["job_id"]
    assert "--num_nodes 1" in call("edit", told, "-N2", status=1).stderr
    unmanaged = call_json("submit", HELD, "--set", "gpu_request=none", "--", "true")["job_id"]
    assert "old counts" in call("edit", unmanaged, "--gpus-per-node=2", status=1).stderr


def test_a_job_that_starts_meanwhile_is_left_whole(sandbox):
    job_id = held("-N2", shell="sleep 600")["job_id"]
    parts = find_and_record(job_id)
    edits = [
        prepare_edit(parts, job_id, {"resources.time": "5", key: value})
        for key, value in (
            ("resources.nodes", 1),
            ("resources.mem", "1G"),
            ("resources.dependency", "singleton"),
        )
    ]
    slurm("scontrol", "release", job_id)
    wait_for_state(job_id, "RUNNING")
    before = request_of(job_id)
    for edit in edits:
        with pytest.raises(SlurmRefused, match=r"started or ended before.*Nothing was changed"):
            apply_edit(edit)
        assert request_of(job_id) == before

    assert "--replace --nodes=1" in call("edit", job_id, "-N1", status=2).stderr
    call("edit", job_id, "-t1h")
    assert request_of(job_id)["time"] == resubmitted(job_id)["time"] == "01:00:00"


def test_arrays_change_whole_or_by_task(sandbox):
    array = held("--array=0-4", shell="sleep 600")["job_id"]
    slurm("scontrol", "release", f"{array}_0")
    wait_until(lambda: slurm("squeue", "--noheader", "--states=RUNNING"))
    assert "1 task that already started" in call("edit", array, "-t1h").stderr
    call("edit", f"{array}_4", "-t2h", "--gpus-per-node=2")
    times = [request_of(f"{array}_{task}")["time"] for task in (0, 1, 3, 4)]
    assert times == ["04:00:00", "01:00:00", "01:00:00", "02:00:00"]
    one, whole = resubmitted(f"{array}_4"), resubmitted(array)
    assert (one["time"], one["gpus_per_node"], whole["time"], whole["gpus_per_node"]) == (
        "02:00:00",
        2,
        "01:00:00",
        1,
    )
    assert "only some of the tasks" in call("resubmit", array, "--dry-run").stderr
    # Tasks that differ each get what suits them.
    call("edit", array, "-N2")
    assert [request_of(f"{array}_{task}")["ntasks_per_node"] for task in (3, 4)] == [1, 2]
    assert [request_of(f"{array}_{task}")["nodes"] for task in (0, 3, 4)] == [1, 2, 2]


def test_a_sweep_is_edited_as_one_or_a_run_at_a_time(sandbox):
    flags = ["--launcher=srun", "--no-agent", HELD, "--sweep=seed=1,2,3"]
    sweep = call_json("submit", *flags, "--", "bash", "-c", f"{SAY_COUNTS}; exit {{seed}}")
    ids = [job["job_id"] for job in sweep["jobs"]]
    call("edit", ids[0], "--gpus-per-node=2")
    assert call_json("edit", sweep["group"], "-N2", "-t1h")["job_id"] == sweep["group"]
    slurm("scontrol", "update", f"JobId={ids[2]}", "TimeLimit=7")
    assert [request_of(job_id)["ntasks_per_node"] for job_id in ids] == [2, 1, 1]
    slurm("scontrol", "release", ",".join(ids))
    wait_until(lambda: not slurm("squeue", "--noheader"))
    assert [re.findall(r"counts \d (\d)", log_of(job))[0] for job in sweep["jobs"]] == ["4", "2", "2"]
    again = [request_of(job["job_id"]) for job in call_json("resubmit", sweep["group"])["jobs"]]
    assert [(request["time"], request["gpus_per_node"]) for request in again] == [
        ("01:00:00", 2),
        ("01:00:00", 1),
        ("00:07:00", 1),
    ]


def test_one_refusal_takes_back_the_change_to_a_sweeps_other_jobs(sandbox):
    flags = ["--launcher=srun", HELD, "--sweep=resources.partition=all,gpu"]
    sweep = call_json("submit", *flags, "--", "true")
    before = [request_of(job["job_id"]) for job in sweep["jobs"]]
    # Slurm lets the first wait for the second, but not the second for itself.
    circular = f"-dafterok:{sweep['jobs'][1]['job_id']}"
    assert "Nothing was changed" in call("edit", sweep["group"], circular, "-t5", "--force", status=1).stderr
    assert [request_of(job["job_id"]) for job in sweep["jobs"]] == before


def test_a_script_of_the_users_keeps_its_edits_too(sandbox):
    Path("own.sbatch").write_text("#!/bin/bash\n#SBATCH --hold -t 10 --gres=gpu:1\nhostname\n")
    job_id = call_json("submit", "own.sbatch")["job_id"]
    call("edit", job_id, "--gpus-per-node=2")
    slurm("scontrol", "update", f"JobId={job_id}", "TimeLimit=20")
    again = request_of(call_json("resubmit", job_id, "--replace")["job_id"])
    assert (again["time"], again["gpus_per_node"]) == ("00:20:00", 2)
