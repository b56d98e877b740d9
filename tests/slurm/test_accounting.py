"""Accounts, QOS limits and sacct, with a real slurmdbd and MariaDB. RECORD_SLURM=1 keeps sacctmgr's output."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from clusterq.sandbox.install import unpack
from clusterq.sandbox.loopback import free_ports
from clusterq.slurm import accounting, reader
from clusterq.slurm.jobs import current_user
from support.cluster import (
    clusterq,
    clusterq_json,
    controller_stopped,
    daemon,
    job_field,
    reconfigure,
    slurm,
    start_again,
    submit_shell,
    succeeds,
    wait_for_state,
    wait_until,
)
from support.queue import call, call_json, held, request_of, resubmitted
from support.resets import reset_controller
from support.starts import free_in, hold, release, starts_now

pytestmark = pytest.mark.slow


@pytest.fixture
def accounted(own_sandbox, tmp_path):
    root = unpack(
        (
            "slurmdbd",
            "slurm-wlm-mysql-plugin",
            "slurm-wlm-basic-plugins",
            "mariadb-server",
            "mariadb-server-core",
        ),
        print,
    )
    environ = daemon(own_sandbox, "slurmctld").environ()
    plugins, user = next(root.glob("usr/lib/*/slurm-wlm")), current_user()
    libraries = [str(plugins), *map(str, root.glob("usr/lib/*-gnu")), environ.get("LD_LIBRARY_PATH", "")]
    # With the controller's environment, these too belong to the sandbox and end with it.
    own = environ | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))}
    config = Path(os.environ["SLURM_CONF"]).read_text()
    address, munge = config.split("localhost(")[1].split(")")[0], config.split("AuthInfo=socket=")[1].strip()
    database_port, port = free_ports(address, 2)
    options = ["--no-defaults", f"--user={user}", f"--basedir={root}/usr", f"--datadir={tmp_path}/database"]
    subprocess.run([root / "usr/bin/mariadb-install-db", *options], env=own, check=True, capture_output=True)
    options += [
        "--skip-grant-tables",
        f"--bind-address={address}",
        f"--port={database_port}",
        f"--socket={tmp_path}/s",
    ]
    subprocess.Popen([root / "usr/sbin/mariadbd", *options], env=own, stderr=subprocess.DEVNULL)
    wait_until((tmp_path / "s").exists)
    settings = own_sandbox.folder / "slurmdbd.conf"
    settings.touch(mode=0o600)
    settings.write_text(
        f"AuthInfo=socket={munge}\nDbdHost=localhost\nDbdAddr={address}\nDbdPort={port}\nSlurmUser={user}\n"
        f"CommunicationParameters=NoInAddrAny\nPluginDir={plugins}\nPidFile={tmp_path}/pid\nLogFile={tmp_path}/log\n"
        f"StorageType=accounting_storage/mysql\nStorageHost={address}\nStoragePort={database_port}\n"
    )
    subprocess.run([root / "usr/sbin/slurmdbd"], env=own, check=True)
    with Path(os.environ["SLURM_CONF"]).open("a") as file:
        file.write(
            f"AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost={address}\n"
            f"AccountingStoragePort={port}\nAccountingStoragePass={munge}\nAccountingStorageTRES=gres/gpu,gres/gpu:h100\n"
            "AccountingStorageEnforce=associations,limits,qos\nPrivateData=jobs\nMinJobAge=2\n"
        )
    wait_until(lambda: succeeds("sacctmgr", "-i", "add", "cluster", "sandbox"))
    with controller_stopped(own_sandbox):
        # Newer releases keep an id there, and the database has given the cluster another.
        (own_sandbox.folder / "state/clustername").unlink()
    for command in (
        "add account vision,speech",
        "add qos short MaxWall=30 MaxTRES=gres/gpu=2",
        "add qos small MaxTRES=cpu=4,mem=8G,gres/gpu:h100=1 MaxTRESPerNode=gres/gpu=2 GrpTRES=gres/gpu=3",
        f"add user {user} account=vision qos=normal,short,small",
        f"add user {user} account=speech MaxTRES=node=1",
        f"modify user {user} set DefaultAccount=vision",
    ):
        slurm("sacctmgr", "-i", *command.split())


def test_limits_are_checked_and_history_comes_from_sacct(accounted):
    if os.environ.get("RECORD_SLURM"):
        folder = Path(__file__).with_name("recorded") / reader.slurm_version()
        for name, text in zip(
            ("users.txt", "qos.txt"), accounting.ask_sacctmgr(current_user(), "sandbox"), strict=True
        ):
            (folder / name).write_text(text)
    assert "Did you mean vision?" in clusterq("submit", "-Avisoin", "--", "true", status=1).stderr
    assert (
        "QOS short allows a job 2 GPUs"
        in clusterq("submit", "-qshort", "-N2", "--gpus-per-node=2", "--", "true", status=1).stderr
    )
    assert 'account = "vision"' in clusterq("init", "--dry-run").stdout

    assert "QOS short" in clusterq("submit", "-qshort", "-t60", "-pgpu,all", "--", "true", status=1).stderr
    within_limits = submit_shell("true", "-qsmall", "--follow")
    assert within_limits["state"] == "COMPLETED"

    ours = submit_shell("echo ours; exit 3", "-qshort")
    assert job_field(ours["job_id"], "TimeLimit") == "30:00"
    theirs = slurm("sbatch", "--parsable", "-Ja|b", "--gres=gpu:2", "--wrap=echo theirs")
    wait_until(lambda: not slurm("squeue", "--noheader", "--states=all"), seconds=200)
    listed = {job["job_id"]: job for job in clusterq_json("jobs")}
    assert {
        "state": "FAILED",
        "exit_status": 3,
        "run_dir": ours["run_dir"],
        "nodelist": "h100-1",
    }.items() <= listed[ours["job_id"]].items()
    assert {"state": "COMPLETED", "name": "a|b", "gpus": 2}.items() <= listed[theirs].items()
    assert len(listed) == 3
    assert clusterq("logs", theirs).stdout == "theirs\n"


@contextmanager
def limited(entity, setting):
    """Set a limit, and wait until the controller has it."""

    def modify(value):
        before = slurm("scontrol", "show", "assoc_mgr")
        slurm("sacctmgr", "-i", "modify", *entity.split(), "set", value)
        wait_until(lambda: slurm("scontrol", "show", "assoc_mgr") != before)

    modify(setting)
    yield
    modify(f"{setting.rpartition('=')[0]}=-1")


def test_gpus_are_free_and_a_start_is_now_only_within_the_limits_that_running_jobs_leave(accounted):
    user = f"user {current_user()} where account=vision"
    running = hold("--gpus-per-node=h100:1")
    for entity, setting, free in (
        (user, "MaxJobs=1", 0),
        ("account vision", "GrpJobs=1", 0),
        ("account root", "GrpTRES=gres/gpu=1", 0),
        (user, "GrpTRES=gres/gpu=2", 1),
        ("qos normal", "MaxJobsPU=1", 0),
        ("qos normal", "MaxTRESPU=gres/gpu=1", 0),
        ("qos normal", "MaxTRESPA=gres/gpu:h100=2", 1),
        ("qos normal", "GrpTRES=cpu=1", 0),
    ):
        with limited(entity, setting):
            assert free_in("gpu") == free, setting
            assert starts_now("-pgpu", gpus="h100:1") == bool(free), setting
            if free:
                assert not starts_now("-pgpu", gpus="h100:2"), setting

    with limited(user, "MaxJobs=1"):
        assert "MaxJobs" in clusterq("gpus").stdout
        assert "MaxJobs" in clusterq("fit", "--gpus=1").stderr
        assert "would wait" in clusterq("submit", "--dry-run", "--launcher=srun", "--", "true").stderr
        assert free_in("gpu", "-Aspeech") == 3
        assert starts_now("-pgpu", "-Aspeech")
        # A QOS's limit replaces the association's, even with a higher one.
        with limited("qos normal", "MaxJobsPU=2"):
            assert starts_now("-pgpu")
    with limited("account vision", "GrpTRESRunMins=gres/gpu=110"):
        assert starts_now("-pgpu")
        assert not starts_now("-pgpu", "-t100")
    release(running)
    with limited("qos normal", "MaxTRESPU=gres/gpu=1"):
        assert starts_now("-pgpu")
        # A whole node has two GPUs.
        assert not starts_now("-pgpu", "--exclusive")
    assert "Did you mean vision?" in clusterq("gpus", "-Avisoin", status=2).stderr


def test_usage_and_edits_with_accounts(accounted, own_sandbox):
    weights = "PriorityWeightFairShare=10000\nPriorityWeightQOS=2000\nPriorityWeightTRES=GRES/gpu=800\n"
    slurm("sacctmgr", "-i", "modify", "qos", "short", "set", "Priority=10")
    reconfigure(own_sandbox, f"PriorityType=priority/multifactor\n{weights}")
    # Accounting counts these GPUs under two names, and has a record for each attempt.
    job = submit_shell("sleep 600", "-N2", "--gpus-per-node=h100:2")
    wait_until(lambda: job_field(job["job_id"], "TimeUsed") >= "0:03")
    slurm("scontrol", "requeue", job["job_id"])
    start_again(job)
    wait_until(lambda: job_field(job["job_id"], "TimeUsed") >= "0:02")

    first, second = (submit_shell("true")["job_id"] for _ in range(2))
    assert "qos" not in resubmitted(second)
    assert "QOS short allows" in call("edit", second, "-qshort", "-t1h", status=1).stderr
    # The default time gives way to the QOS's limit.
    assert call_json("edit", second, "-qshort")["changed"] == {"qos": "short", "time": "00:30:00"}
    with limited("qos normal", "MaxTRESPU=gres/gpu=6"):
        report = call_json("usage")
        assert "4 of 6 GPUs" in call("usage", first).stdout
    assert [(place["job_id"], place["place"]) for place in report["waiting"]] == [(second, 1), (first, 2)]
    ahead = report["waiting"][0]
    assert (ahead["factors"]["qos"], ahead["factors"]["tres"], ahead["weights"]["fair_share"]) == (
        2000,
        200,
        10000,
    )
    assert abs(sum(ahead["factors"].values()) - ahead["priority"]) <= 2
    assert {share["account"] for share in report["fair_share"]} - {"root"} == {"vision", "speech"}
    limits = {
        (limit["owner"], limit["setting"]): (limit["limit"], limit["used"]) for limit in report["limits"]
    }
    assert limits["QOS normal", "MaxTRESPU"] == (6, 4)
    assert limits["QOS short", "MaxWall"] == (1800, None)

    other = held()["job_id"]
    call("edit", other, "-Aspeech")
    assert request_of(other)["account"] == "speech"
    slurm("scontrol", "update", f"JobId={first}", "TimeLimit=25", "QOS=short")
    slurm("scancel", first, second, other, job["job_id"])
    wait_until(lambda: not slurm("squeue", "--noheader", "--states=all"), seconds=200)
    assert {"qos": "short", "time": "00:25:00"}.items() <= resubmitted(first).items()
    attempts = slurm("sacct", "-nXD", f"-j{job['job_id']}", "-oElapsedRaw").split()
    assert len(attempts) == 2
    report = call_json("usage")
    assert report["gpu_hours_source"] == "accounting"
    hours = sum(month["gpu_hours"] for month in report["gpu_hours"])
    assert hours == pytest.approx(4 * sum(map(int, attempts)) / 3600, abs=2e-4)


@pytest.fixture
def far_cluster(accounted, own_sandbox, tmp_path):
    """A second controller on the same database. Its one node has no daemon, so its jobs wait."""
    config = Path(os.environ["SLURM_CONF"]).read_text()
    address = config.split("localhost(")[1].split(")")[0]
    port, node_port = free_ports(address, 2)
    settings = {
        "ClusterName": "far",
        "SlurmctldPort": port,
        "StateSaveLocation": tmp_path / "far-state",
        "SlurmctldPidFile": tmp_path / "far.pid",
        "SlurmctldLogFile": tmp_path / "far.log",
        "NodeName": f"far-1 NodeAddr={address} Port={node_port} CPUs=4 RealMemory=8000",
        "PartitionName": "remote Nodes=ALL Default=YES",
    }
    shared = re.sub(rf"(?m)^({'|'.join(settings)})=.*\n", "", config)
    (tmp_path / "far.conf").write_text(
        shared + "".join(f"{key}={value}\n" for key, value in settings.items())
    )
    for command in (
        "cluster far",
        "account vision cluster=far",
        f"user {current_user()} account=vision cluster=far",
    ):
        slurm("sacctmgr", "-i", "add", *command.split())
    controller = daemon(own_sandbox, "slurmctld")
    environ = controller.environ() | {"SLURM_CONF": str(tmp_path / "far.conf")}
    subprocess.run([controller.cmdline()[0], "-f", tmp_path / "far.conf"], env=environ, check=True)
    wait_until(lambda: succeeds("sinfo", "--clusters=far"))


def test_one_login_node_serves_two_clusters(far_cluster, tmp_path):
    far = {"SLURM_CLUSTERS": "far"}
    script = tmp_path / "job.sbatch"
    script.write_text("#!/bin/bash\n#SBATCH --clusters=far\n#SBATCH --hold\ntrue\n")
    submitted = clusterq("submit", script, "--force")
    assert "export SLURM_CLUSTERS=far" in submitted.stderr
    by_script = submitted.stdout.split()[-1]
    assert clusterq_json("jobs") == []
    assert "set SLURM_CLUSTERS=far" in clusterq("why", by_script, status=2).stderr

    by_plan = clusterq_json("submit", "--launcher=srun", "--directive=--hold", "--", "true", env=far)
    listed = {job["job_id"]: job for job in clusterq_json("jobs", env=far)}
    assert listed.keys() == {by_script, by_plan["job_id"]}
    assert all(
        job["run_dir"] and (job["partition"], job["state"]) == ("remote", "PENDING")
        for job in listed.values()
    )
    assert clusterq_json("why", by_script, env=far)["kind"] == "held"
    assert "remote" in clusterq("gpus", env=far).stdout

    clusterq("cancel", *listed, env=far)
    foreign = slurm("sbatch", "--parsable", "--clusters=far", "--wrap=true").partition(";")[0]
    clusterq("cancel", foreign, env=far)
    wait_until(lambda: foreign not in slurm("squeue", "--clusters=far", "--states=all"), seconds=200)
    states = {job["job_id"]: job["state"] for job in clusterq_json("jobs", env=far)}
    assert states == dict.fromkeys([*listed, foreign], "CANCELLED")


def test_accounting_tells_a_requeue_from_a_reused_id(accounted, own_sandbox):
    script = Path("job.sh").absolute()
    script.write_text("#!/bin/bash\n#SBATCH -t 5\n[[ $1$SLURM_RESTART_COUNT ]] || sleep 600\nexit ${1:-3}\n")
    old = clusterq_json("submit", script)
    job_id = old["job_id"]
    wait_for_state(job_id, "RUNNING")
    slurm("scontrol", "requeue", job_id)
    start_again(old)

    def accounted_states():
        return slurm("sacct", "-DXn", f"--jobs={job_id}", "--format=State").split()

    wait_until(lambda: accounted_states() == ["REQUEUED", "FAILED"])
    reset_controller(own_sandbox, job_id)
    assert slurm("sbatch", "--parsable", script, "0") == job_id
    wait_until(lambda: accounted_states()[-1] == "COMPLETED")
    reset_controller(own_sandbox)
    listed = [(job["state"], job["run_dir"]) for job in clusterq_json("jobs")]
    assert listed == [("COMPLETED", None), ("FAILED", old["run_dir"])]
    assert "as FAILED" in clusterq("cancel", old["run_dir"]).stdout
    assert "as COMPLETED" in clusterq("cancel", job_id).stdout
    # The requeued job's time is that of both its attempts, and none of it is the later job's.
    seconds = list(map(int, slurm("sacct", "-DXn", f"--jobs={job_id}", "--format=ElapsedRaw").split()))
    compared = clusterq_json("compare", old["run_dir"], job_id)["runs"]
    assert [(run["state"], run["seconds"]) for run in compared] == [
        ("FAILED", seconds[0] + seconds[1]),
        ("COMPLETED", seconds[2]),
    ]


def test_a_sweep_over_max_submit_jobs_is_refused_whole(accounted):
    slurm("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxSubmitJobsPU=3")
    # The controller hears of the limit a moment later.
    wait_until(lambda: not succeeds("sbatch", "--test-only", "--array=0-3", "--wrap=true"))
    sweep = ["--launcher=srun", "--sweep=nodes=1,2", "--sweep=x=1,2", "--", "echo", "{x}"]
    before = slurm("squeue", "--noheader")
    assert "(MaxSubmitJobsPU)" in clusterq("submit", *sweep, status=1).stderr
    assert "Each of its 4 runs counts" in clusterq("submit", "--force", *sweep, status=1).stderr
    assert slurm("squeue", "--noheader") == before


def test_a_job_of_plain_sbatch_is_resubmitted_from_accounting(accounted, own_sandbox, tmp_path):
    reconfigure(own_sandbox, "AccountingStoreFlags=job_script\n")
    script = tmp_path / "by-hand.sh"
    script.write_text('#!/bin/bash\necho "$LR $*"\n')
    options = ["-J", "my job", "-A", "speech", "--export=ALL,LR=3", "-o", "%j.txt"]
    old = slurm("sbatch", "--parsable", *options, script.name, "x", "-t", "9")
    wait_until(lambda: old not in slurm("squeue", "--states=all"), 300)
    script.unlink()
    new = clusterq_json("resubmit", old, "--follow")["job_id"]
    assert (tmp_path / f"{new}.txt").read_text() == "3 x -t 9\n"
    wait_until(lambda: slurm("sacct", "-nPX", "-j", new, "-o", "JobName,Account") == "my job|speech")
