import ipaddress
import os
import shlex
import socket
import subprocess

import psutil
import pytest

from clusterq.sandbox.lifecycle import Sandbox
from clusterq.sandbox.reaper import adopt_orphans
from support.cluster import CLUSTERQ, clusterq, is_gone, slurm, wait_until


def daemons_of(folder):
    pids = [int(path.read_text()) for path in folder.glob("run/*.pid")]
    return [psutil.Process(pid) for pid in pids]


def assert_on_loopback(folder):
    listeners = [
        item.laddr.ip
        for process in daemons_of(folder)
        for item in process.net_connections()
        if item.status == "LISTEN"
    ]
    assert len(listeners) == 4
    assert all(ipaddress.ip_address(address).is_loopback for address in listeners)


def test_up_env_and_down_leave_nothing_behind(tmp_path, monkeypatch):
    folder = tmp_path / ("deep-" * 20)
    monkeypatch.setenv("CLUSTERQ_SANDBOX", str(folder))
    monkeypatch.chdir(tmp_path)
    clusterq("sandbox", "env", status=3)
    try:
        clusterq("sandbox", "up")
        processes = daemons_of(folder)
        clusterq("sandbox", "up")
        assert daemons_of(folder) == processes
        assert_on_loopback(folder)
        session = f"""
            eval "$({shlex.join(CLUSTERQ)} sandbox env)"
            sinfo --noheader --Node --format='%N %P %G'
            sbatch --quiet --wrap='(setsid sleep 600 & echo $! > stray); sleep 600'
        """
        shown = subprocess.run(["bash", "-ec", session], capture_output=True, text=True, check=True).stdout
        assert {"a100-1 all gpu:a100:4", "h100-1 gpu* gpu:h100:2", "h100-2 gpu* gpu:h100:2"} <= set(
            shown.splitlines()
        )
        stray = tmp_path / "stray"
        processes.append(psutil.Process(int(wait_until(lambda: stray.exists() and stray.read_text()))))
    finally:
        clusterq("sandbox", "down")
    assert not [process for process in processes if not is_gone(process)]
    assert not folder.exists()


def test_it_stays_on_loopback_where_the_host_name_does_not(tmp_path, monkeypatch):
    def unresolved(_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "gethostbyname", unresolved)
    sandbox = Sandbox(tmp_path / "sandbox")
    try:
        sandbox.up(print)
        assert "libnss_wrapper" in daemons_of(sandbox.folder)[0].environ()["LD_PRELOAD"]
        assert_on_loopback(sandbox.folder)
        assert slurm(sandbox.folder / "bin/srun", "-N2", "echo", "ran").split() == [
            "ran",
            "ran",
        ]
    finally:
        sandbox.down()


def test_a_job_ends_in_a_container_whose_first_process_reaps_nothing(tmp_path, monkeypatch):
    sandbox = Sandbox(tmp_path / "sandbox")
    monkeypatch.setenv("CLUSTERQ_SANDBOX", str(sandbox.folder))
    start = f"{shlex.join(CLUSTERQ)} sandbox up > /dev/null; echo $?; exec sleep 600"
    with subprocess.Popen(["sh", "-c", start], stdout=subprocess.PIPE, preexec_fn=adopt_orphans) as first:
        try:
            assert first.stdout.readline() == b"0\n"
            slurm(sandbox.folder / "bin/sbatch", "--output=/dev/null", "--wrap=sleep 600 &")
            wait_until(lambda: not slurm(sandbox.folder / "bin/squeue", "--noheader"))
            assert slurm(sandbox.folder / "bin/sinfo", "--noheader", "--format=%T") == "idle"
        finally:
            sandbox.down()
            first.kill()


def test_down_keeps_a_folder_that_is_no_sandbox(tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert (
        "is no sandbox"
        in clusterq("sandbox", "down", env={"CLUSTERQ_SANDBOX": str(tmp_path)}, status=2).stderr
    )
    assert (tmp_path / "thesis.tex").exists()


@pytest.mark.skipif(os.access("/usr/sbin/slurmctld", os.X_OK), reason="Slurm is installed")
def test_without_slurm_or_apt_it_says_so(tmp_path):
    assert "Install slurmctld" in clusterq("sandbox", "up", env={"PATH": str(tmp_path)}, status=3).stderr
