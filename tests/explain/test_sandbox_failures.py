"""Failures really produced on the sandbox, by jobs of clusterq's and by plain sbatch scripts."""

import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest

from clusterq.runs.lookup import find_parts
from clusterq.services.why import why_job, why_parts
from support.cluster import (
    clusterq,
    clusterq_json,
    daemon,
    job_field,
    log_of,
    slurm,
    submit_shell,
    wait_for_state,
    wait_until,
)

MISBEHAVE = Path(__file__).with_name("misbehave.py")
FOUR_RANKS = ("-N2", "--gpus-per-node=2")


def why(job_id):
    return clusterq_json("why", job_id)


def verdict(found):
    return found["kind"], found["rank"], found["host"]


def sbatch(script, *flags):
    return slurm("sbatch", "--parsable", *flags, f"--wrap={script}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, nodes, ranks, *arguments):
    launcher = f"{sys.executable} -m torch.distributed.run --nnodes={nodes} --nproc-per-node={ranks}"
    meeting = f"--node-rank=$SLURM_NODEID --master-addr=127.0.0.1 --master-port={port}"
    return f"srun bash -c '{launcher} {meeting} {MISBEHAVE} {' '.join(arguments)}'"


def run_remedy(found):
    """The printed line, as a user would paste it. Gives the new job's id."""
    for command in found["resubmit"].split(" && "):
        result = clusterq(*shlex.split(command)[1:])
    return result.stdout.split()[-1]


def test_an_exception_on_one_rank_of_four_is_shown_when_follow_ends(sandbox):
    result = clusterq("submit", *FOUR_RANKS, "--follow", "--", MISBEHAVE, "raise", "3", status=1)
    assert "python-exception: ValueError: shard 17 has no labels" in result.stderr
    assert "rank 3 on h100-2" in result.stderr

    found = why(clusterq_json("jobs")[0]["job_id"])
    assert verdict(found) == ("python-exception", 3, "h100-2")
    assert "in load_batch" in found["evidence"][1]
    place = found["locations"][0]
    assert b"ValueError: shard 17" in Path(place["file"]).read_bytes()[place["offset"] :].splitlines()[0]
    # The log alone tells as much.
    assert verdict(why(place["file"])) == verdict(found)


def test_an_exception_under_a_plain_script_that_hides_the_exit_status(sandbox):
    job_id = sbatch(
        f"{torchrun(free_port(), 2, 2, 'raise', '2')}; echo Job finished", "-N2", "--error=%j.err"
    )
    wait_for_state(job_id, "COMPLETED")
    found = why(job_id)
    assert verdict(found) == ("python-exception", 2, "h100-2")
    assert "did not pass the failure on" in found["notes"][-1]


def test_a_killed_rank(sandbox):
    job = clusterq_json("submit", *FOUR_RANKS, "--mem=4G", "--follow", "--", MISBEHAVE, "kill", "2", status=1)
    found = why(job["job_id"])
    assert verdict(found) == ("host-oom", 2, "h100-2")
    assert "SIGKILL" in found["summary"]
    assert not found["certain"]
    assert found["remedy"]["values"] == {"resources": {"mem": "8G"}}


def test_a_killed_task_of_a_plain_script(sandbox):
    script = "srun -K1 bash -c '[ $SLURM_PROCID != 3 ] || { sleep 1; kill -9 $$; }; exec sleep 60'"
    job_id = sbatch(script, "-N2", "--ntasks-per-node=2")
    wait_for_state(job_id, "FAILED")
    assert verdict(why(job_id)) == ("host-oom", 3, "h100-2")


def test_a_port_in_use(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        plain = sbatch(torchrun(port, 1, 1, "raise", "9"))
        ours = clusterq_json("submit", f"--env=MASTER_PORT={port}", "--", MISBEHAVE, "raise", "9")["job_id"]
        for job_id in (plain, ours):
            wait_for_state(job_id, "FAILED")
            found = why(job_id)
            assert (found["kind"], found["host"]) == ("port-in-use", job_field(job_id, "NodeList"))


def test_the_time_limit(sandbox):
    ours = submit_shell("sleep 600", "--time=10")["job_id"]
    plain = sbatch("srun sleep 600", "--time=10")
    for job_id in (ours, plain):
        wait_for_state(job_id, "RUNNING")
    assert why(plain)["kind"] is None
    for job_id in (ours, plain):
        slurm("scontrol", "update", f"job={job_id}", "EndTime=now+1")
    for job_id in (ours, plain):
        wait_for_state(job_id, "TIMEOUT")
        found = why(job_id)
        assert found["kind"] == "time-limit"
        assert "DUE TO TIME LIMIT" in found["evidence"][0]
        # Twice the limit that the update left, which is a minute.
        assert job_field(run_remedy(found), "TimeLimit") == "2:00"


def test_a_stopped_slurmd(own_sandbox):
    flags = ("-N2", "--partition=all", "--gpus-per-node=1")
    ours = submit_shell("sleep 600", *flags, "--nodelist=h100-[1-2]", "--directive=--no-requeue")
    requeued = sbatch("srun bash -c 'echo up; exec sleep 600'", "-N2", "--requeue")
    wait_until(lambda: "rank 1 on h100-2" in log_of(ours))
    wait_until(lambda: (log := Path(f"slurm-{requeued}.out")).exists() and log.read_text().count("up") == 2)
    daemon(own_sandbox, "h100-2").send_signal(signal.SIGTERM)
    # What the controller does by itself once SlurmdTimeout has passed.
    slurm("scontrol", "update", "node=h100-2", "state=down", "reason=Not responding")

    wait_for_state(ours["job_id"], "NODE_FAIL")
    found = why(ours["job_id"])
    assert verdict(found) == ("node-failure", None, "h100-2")
    again = run_remedy(found)
    wait_for_state(again, "RUNNING")
    assert job_field(again, "NodeList") == "a100-1,h100-1"

    wait_for_state(requeued, "PENDING")
    found = why(requeued)
    assert verdict(found) == ("node-failure", None, "h100-2")
    assert "back in the queue" in found["notes"][0]

    waiting = sbatch("true", "--nodelist=h100-2")
    wait_until(lambda: job_field(waiting, "Reason") != "None")
    found = why(waiting)
    assert found["kind"] == "nodes-unavailable"
    assert "h100-2 is DOWN" in found["notes"][0]


def test_a_job_over_the_partitions_limit(sandbox):
    ours = submit_shell("true", "--time=5:00:00", "--force")["job_id"]
    for job_id in (sbatch("true", "--time=5:00:00"), ours):
        wait_until(lambda job_id=job_id: job_field(job_id, "Reason") == "PartitionTimeLimit")
        found = why(job_id)
        assert (found["kind"], found["will_start"], found["start"]) == ("request-unsatisfiable", False, None)
        assert found["notes"] == ["The partition gpu allows 04:00:00; the job asks for 05:00:00."]
    wait_for_state(run_remedy(found), "COMPLETED")
    assert job_field(ours, "State") == "CANCELLED"


def test_a_waiting_job_gets_its_start_and_a_shape_that_is_free(sandbox, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    wait_for_state(sbatch("sleep 600", *FOUR_RANKS, "--time=60"), "RUNNING")
    job_id = submit_shell("true", *FOUR_RANKS)["job_id"]
    wait_until(lambda: job_field(job_id, "StartTime") != "N/A")
    found = why(job_id)
    assert (found["kind"], found["will_start"]) == ("queued", True)
    assert found["start"]
    # Just after a submit, Slurm has given no reason. `why` asks again, and offers the shape even if none comes.
    (waiting,) = find_parts(job_id)
    too_early = waiting._replace(job=waiting.job._replace(reason="", started=None))
    assert why_parts([too_early])[1].job.started
    assert why_job(waiting._replace(job=waiting.job._replace(reason=""))).remedy
    again = run_remedy(found)
    wait_for_state(again, "COMPLETED")
    assert job_field(again, "NodeList") == "a100-1"


@pytest.mark.parametrize(
    ("script", "flags", "state", "kind"),
    [
        ("echo fine", (), "COMPLETED", None),
        ("exit 3", (), "FAILED", "unknown"),
        ("true", ("--output=/proc/no/log",), "FAILED", "log-file-unwritable"),
        ("srun no-such-program", (), "FAILED", "command-not-found"),
        ("srun -n 64 true", (), "FAILED", "srun-cpu-mismatch"),
        ("srun --container-image=x true", (), "FAILED", "pyxis-missing"),
        ("srun --mpi=nonesuch true", (), "FAILED", "pmix-mismatch"),
        ("scancel $SLURM_JOB_ID; sleep 60", (), "CANCELLED", "cancelled"),
        ("scontrol requeue $SLURM_JOB_ID; sleep 60", ("--requeue",), None, "requeued"),
        ("true", ("--hold",), "PENDING", "held"),
    ],
)
def test_what_slurm_itself_reports(sandbox, script, flags, state, kind):
    job_id = sbatch(script, *flags)
    wait_until(lambda: job_field(job_id, "State") == state or job_field(job_id, "Reason") == "BeginTime")
    assert why(job_id)["kind"] == kind
