"""Real preemptions with a grace time, in which Slurm signals the steps and leaves the rest to the script."""

import json
from pathlib import Path

import pytest

from support.cluster import (
    clusterq_json,
    job_field,
    log_of,
    reconfigure,
    slurm,
    start_again,
    wait_for_state,
    wait_until,
)

# Rank 0 fails as soon as it has saved, which must not cut rank 1's slower save short.
TRAINS = """
import os, pathlib, signal, sys, time

rank = int(os.environ["RANK"])
checkpoint = pathlib.Path(f"checkpoint-{os.environ['SLURM_JOB_ID']}-{rank}")

def save(*_):
    time.sleep(2 * rank)
    checkpoint.touch()
    sys.exit(int(sys.argv[2]) if rank == 0 else 0)

if os.environ.get("SLURM_RESTART_COUNT"):
    # One write, since torchrun puts its prefix before each piece of a line that it finds.
    sys.exit(print("finished from a checkpoint" if checkpoint.exists() else "finished from nothing"))
if sys.argv[1] != "none":
    signal.signal(getattr(signal, sys.argv[1]), save)
print("training")
time.sleep(600)
"""


@pytest.fixture
def preempting(own_sandbox):
    Path("trains.py").write_text(TRAINS)
    reconfigure(
        own_sandbox,
        "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n"
        "PartitionName=scavenge Nodes=ALL GraceTime=20\n"
        "PartitionName=urgent Nodes=ALL PriorityTier=9 PreemptMode=OFF\n",
    )


def submit(launcher, handler, status, *flags):
    flags = ["-N2", "-pscavenge", "--gpus-per-node=0", "-c1", "--mem=1G", f"--launcher={launcher}", *flags]
    return clusterq_json("submit", *flags, "--", "trains.py", handler, status)


def preempt(jobs):
    for job in jobs:
        wait_until(lambda job=job: log_of(job).count("training") == 2)
    slurm("sbatch", "--partition=urgent", "-N3", "--exclusive", "--output=/dev/null", "--wrap=true")


def assert_starts_again_by_itself(job):
    found = clusterq_json("why", job["job_id"])
    assert (found["kind"], found["resubmit"]) == ("preempted", None)
    assert "starts again by itself" in found["fix"]


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_a_preempted_job_saves_requeues_and_finishes(preempting, launcher):
    savers = [submit(launcher, "SIGUSR1", 1, "--requeue"), submit(launcher, "SIGTERM", 0, "--requeue")]
    without_handler = submit(launcher, "none", 0, "--requeue")
    not_requeued = submit(launcher, "SIGTERM", 0, "--no-requeue")
    out_of_retries = submit(launcher, "SIGUSR1", 0, "--requeue", "--max-retries=0")
    preempt([*savers, without_handler, not_requeued, out_of_retries])

    # It uses up its grace time, so it may still run. A resubmit would only cost it its place.
    wait_until(lambda: "being preempted" in log_of(without_handler))
    assert_starts_again_by_itself(without_handler)
    for job in (*savers, without_handler):
        wait_for_state(job["job_id"], "PENDING", seconds=90)
        assert_starts_again_by_itself(job)
        start_again(job)
    for job in (*savers, without_handler):
        assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == "COMPLETED"
        assert job_field(job["job_id"], "RestartCnt") == "1"
        assert "No such process" not in log_of(job)
        assert log_of(job).count("from a checkpoint" if job in savers else "from nothing") == 2

    # Half a job is no success, though its ranks ended with 0.
    assert job_field(not_requeued["job_id"], "State") in ("FAILED", "PREEMPTED")
    # Slurm 24.05 and later requeue it regardless, and the script then gives up.
    assert job_field(out_of_retries["job_id"], "State") in ("FAILED", "PENDING")
    for job, status, advice in [
        (not_requeued, 143, "use --requeue"),
        (out_of_retries, 75, "Raise --max-retries"),
    ]:
        assert json.loads(Path(job["run_dir"], "exit.json").read_text())["status"] == status
        found = clusterq_json("why", job["job_id"])
        assert found["kind"] == "preempted"
        assert advice in found["fix"]
