"""`shell` with flags: the checks, the wait, and the release however the shell ends."""

import os
import subprocess

import pytest

from clusterq.workloads.shell import holder
from support.cluster import clusterq, job_field, slurm, wait_for_state
from support.terminal import in_terminal


def queued():
    return slurm("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%i").split()


def test_it_takes_the_profile_and_is_released_with_the_commands_status(sandbox, tmp_path):
    (tmp_path / "site.toml").write_text(
        'format = 1\n[resources]\npartition = "all"\n[runtime.env]\nSITE = "ours"\n[requeue]\nenabled = true\n'
    )
    told = 'echo "$SITE $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"; exit 5'
    ended = clusterq("shell", "--site=./site.toml", "--gpus=a100:3", "-t5", "--", "sh", "-c", told, status=5)
    assert ended.stdout == "ours a100-1 0,1,2\n"
    assert not queued()
    assert "clusterq shell --like" in clusterq("resubmit", "last", status=2).stderr


def test_the_wait_shows_reason_and_estimate_and_ctrl_c_withdraws_it(sandbox):
    in_the_way = slurm("sbatch", "--parsable", "-N2", "--exclusive", "-t60", "--wrap=sleep 600")
    wait_for_state(in_the_way, "RUNNING")
    with in_terminal("shell") as terminal:
        terminal.sees(r"(?s)waits \(Resources\).*expects\s+it\s+to\s+start")
        terminal.type("\x03")
        assert terminal.status() == 130
    assert queued() == [in_the_way]


def test_a_hang_up_releases_it(sandbox, tmp_path):
    with in_terminal("shell", env={"HOME": str(tmp_path)}) as terminal:
        job_id = terminal.sees(r"\[job (\d+) on")[1]
        terminal.hang_up()
        assert terminal.process.wait(120)
    assert job_field(job_id, "State") in ("COMPLETING", "CANCELLED")


def test_one_like_a_job_does_not_wait_as_that_does(sandbox):
    flags = ["--directive=--hold", "--directive=--begin=now+1day", "--directive=--comment=kept", "--env=A=1"]
    clusterq("submit", *flags, "--", "true")
    told = "echo $A $(squeue --noheader --format=%k --jobs=$SLURM_JOB_ID)"
    assert clusterq("shell", "--like=last", "--", "sh", "-c", told).stdout == "1 kept\n"


def test_a_set_up_that_fails_is_explained(sandbox):
    ended = clusterq("shell", "--setup=no-such-tool", "--", "echo", "reached", status=1)
    assert "no-such-tool: command not found" in ended.stderr
    assert not ended.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-p nowhere", "nowhere"),
        ("--gpus-per-node=9", "Nothing was allocated"),
        ("-N2 --node=2", "no node 2"),
        ("4711 --gpus=2", "--like 4711"),
    ],
)
def test_bad_input_is_refused_before_the_queue(sandbox, private_home, flags, cause):
    ended = clusterq("shell", *flags.split(), status=None)
    assert ended.returncode in (1, 2)
    assert cause in ended.stderr
    assert not (private_home / "state/clusterq/runs").exists()


def test_the_holder_lives_while_the_lease_changes_and_then_ends(tmp_path):
    # The file is a pipe, so that each look gets the next text however slow the machine is.
    lease = tmp_path / "lease"
    os.mkfifo(lease)
    environ = os.environ | {"CLUSTERQ_RUN_DIR": str(tmp_path)}
    with subprocess.Popen(["bash", "-c", holder(0.08)], env=environ, stdout=subprocess.PIPE) as holding:
        pipe = os.open(lease, os.O_RDWR)
        os.write(pipe, "".join(f"{look // 5}\n" for look in range(40)).encode() + b"7\n" * 4 + b"unread\n")
        assert b"released" in holding.stdout.read()
    assert os.read(pipe, 100) == b"unread\n"
    os.close(pipe)
