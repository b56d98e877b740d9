"""A real job is cut off in each way that a cluster has, and still gives the bytes of an unbroken run."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from payload.reader import differing_tensors
from support.cluster import (
    clusterq,
    clusterq_json,
    daemon,
    job_field,
    reconfigure,
    slurm,
    start_again,
    wait_for_state,
    wait_until,
)

# Deep enough that the blow lands well before the end, in FP32, which takes about as long on any CPU.
LAYERS = 24


@pytest.fixture
def run(job, models):
    flags = "--calib-size=24", "--seq-len=128", "--save-every=0", "--no-eval", "--no-verify"
    return job(*flags, model=models("llama", num_hidden_layers=LAYERS, dtype="float32"))


def submit_and_halt(run, *flags):
    """The job, and the process of rank 1, which is halted after the first save."""
    job = clusterq_json("submit", "-N2", "--gpus-per-node=1", *flags, *run.argv)
    events = Path(job["run_dir"], "events", "rank-1.jsonl")
    wait_until(lambda: events.exists() and '"saved"' in events.read_text())
    rank = json.loads(events.read_text().splitlines()[0])["pid"]
    os.kill(rank, signal.SIGSTOP)
    return job, rank


def check_resumed(job, run):
    clusterq("logs", "--follow", job["job_id"])
    assert 0 < clusterq_json("report", job["job_id"])["calibration"]["resumed_layers"] < LAYERS
    unbroken = run.again(export=run.export.with_name("unbroken")).here()
    assert differing_tensors(run.export, unbroken.export) == []
    assert not run.hidden.exists()


def test_a_killed_rank_fails_the_job_frees_the_nodes_and_is_resumed_by_resubmit(sandbox, run):
    job, rank = submit_and_halt(run)
    os.kill(rank, signal.SIGKILL)
    assert wait_for_state(job["job_id"], "FAILED", "COMPLETED", "CANCELLED", seconds=30) == "FAILED"
    wait_until(lambda: slurm("sinfo", "--noheader", "--partition=gpu", "--format=%T") == "idle")
    assert not run.export.exists()
    assert "without a report" in clusterq("report", job["job_id"], status=1).stderr
    check_resumed(clusterq_json("resubmit", job["job_id"]), run)


@pytest.mark.slow
def test_a_job_warned_of_its_time_limit_saves_and_requeues_itself(sandbox, run):
    job, rank = submit_and_halt(run)
    slurm("scancel", "--batch", "--signal=USR1", job["job_id"])
    wait_until(lambda: _is_warned(rank))
    os.kill(rank, signal.SIGCONT)
    start_again(job)
    check_resumed(job, run)


def _is_warned(pid):
    """A halted process keeps its signals pending."""
    pending = Path(f"/proc/{pid}/status").read_text().partition("ShdPnd:")[2].split()[0]
    return int(pending, 16) >> (signal.SIGUSR1 - 1) & 1


@pytest.mark.slow
def test_a_preempted_job_goes_on_when_it_is_requeued(own_sandbox, run):
    reconfigure(
        own_sandbox,
        "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n"
        "PartitionName=urgent Nodes=ALL PriorityTier=9 PreemptMode=OFF\n",
    )
    job, _ = submit_and_halt(run)
    slurm("sbatch", "--partition=urgent", "-N3", "--exclusive", "--output=/dev/null", "--wrap=true")
    start_again(job)
    assert clusterq_json("why", job["job_id"])["kind"] == "preempted"
    check_resumed(job, run)
    assert job_field(job["job_id"], "RestartCnt") == "1"


@pytest.mark.slow
def test_a_job_that_loses_a_node_goes_on_with_another(own_sandbox, run):
    job, rank = submit_and_halt(run, "--partition=all")
    lost = slurm("scontrol", "show", "hostnames", job_field(job["job_id"], "NodeList")).split()[1]
    daemon(own_sandbox, lost).kill()
    # What the controller does by itself once SlurmdTimeout has passed.
    slurm("scontrol", "update", f"node={lost}", "state=down", "reason=Not responding")
    os.kill(rank, signal.SIGKILL)
    start_again(job)
    check_resumed(job, run)
    assert lost not in slurm("scontrol", "show", "hostnames", job_field(job["job_id"], "NodeList"))


@pytest.mark.slow
def test_a_search_that_is_requeued_in_each_phase_gives_the_same_export(sandbox, job, models):
    flags = "--recipe=auto", "--max-kl=0.01", "--calib-size=16", "--seq-len=64", "--save-every=0"
    run = job(*flags, model=models("llama", num_hidden_layers=LAYERS, dtype="float32"))
    unbroken = run.again(export=run.export.with_name("unbroken"))
    submitted = clusterq_json("submit", "-N2", "--gpus-per-node=1", *run.argv)
    events = Path(submitted["run_dir"], "events", "rank-1.jsonl")

    def is_well_into(phase):
        lines = events.read_text().split("\n")[:-1] if events.exists() else []
        return any(event["phase"] == phase and event["done"] > 2 for event in map(json.loads, lines))

    for phase in ("sensitivity", "calibrate", "evaluate"):
        wait_until(partial(is_well_into, phase), seconds=300)
        slurm("scontrol", "requeue", submitted["job_id"])
        start_again(submitted)
        assert not run.export.exists()
    clusterq("logs", "--follow", submitted["job_id"])
    assert job_field(submitted["job_id"], "RestartCnt") == "3"
    other = clusterq_json("submit", "--follow", "-N2", "--gpus-per-node=1", *unbroken.argv)
    assert differing_tensors(run.export, unbroken.export) == []
    ours, theirs = (clusterq_json("report", one["job_id"]) for one in (submitted, other))
    assert (ours["quality"], ours["sensitivity"]) == (theirs["quality"], theirs["sensitivity"])
    assert not run.hidden.exists()
