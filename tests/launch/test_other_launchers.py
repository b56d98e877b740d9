"""accelerate, DeepSpeed and Ray, each on two nodes. `make test-slow` installs the last two."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.cluster import (
    REPOSITORY,
    clusterq,
    clusterq_json,
    job_field,
    log_of,
    seen_by_ranks,
    slurm,
    submit_shell,
    wait_for_state,
    wait_until,
)

pytestmark = pytest.mark.torch
slow = pytest.mark.slow

VENV = REPOSITORY / ".venv-launchers"
AWKWARD = ["two words", "it's", "$$", "${local_rank}", "", "--", "--module", "-q", "größe"]
FOR_ONE_MACHINE = """\
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
gpu_ids: '7'
machine_rank: 0
mixed_precision: bf16
num_machines: 1
num_processes: 1
"""


@pytest.fixture(autouse=True)
def programs(tmp_path):
    shutil.copytree(Path(__file__).with_name("programs"), tmp_path, dirs_exist_ok=True)


def submit(launcher, *words, **options):
    runtime = [] if launcher == "accelerate" else [f"--venv={VENV}"]
    return clusterq_json("submit", f"--launcher={launcher}", *runtime, *words, **options)


def processes_of(job):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("CLUSTERQ_RUN_DIR") == job["run_dir"] and process.name() != "srun":
                found += [process, *process.children(recursive=True)]
    return set(found)


def wait_for_ranks(job, count):
    wait_until(
        lambda: log_of(job).count(" waits") == count or job_field(job["job_id"], "State") == "FAILED", 400
    )
    assert log_of(job).count(" waits") == count, log_of(job)


def places(ranks):
    return [(rank["env"]["SLURMD_NODENAME"], rank["env"]["LOCAL_RANK"]) for rank in ranks]


def test_accelerate_makes_one_world_of_a_default_config_for_one_machine(sandbox, tmp_path):
    (tmp_path / "hf/accelerate").mkdir(parents=True)
    (tmp_path / "hf/accelerate/default_config.yaml").write_text(FOR_ONE_MACHINE)
    flags = ["-N2", "--cache=elsewhere", "--launcher-flag=--dynamo_mode=max-autotune", "--follow"]
    job = submit(
        "accelerate", *flags, "--", "-m", "with_accelerate", *AWKWARD, env={"HF_HOME": f"{tmp_path}/hf"}
    )
    ranks = seen_by_ranks(job["run_dir"])
    assert places(ranks) == [("h100-1", "0"), ("h100-2", "0")]
    for rank in ranks:
        assert (rank["sum"], rank["world"], rank["argv"]) == (3, 2, AWKWARD)
        assert rank["env"]["ACCELERATE_MIXED_PRECISION"] == "bf16"
        assert rank["env"]["ACCELERATE_DYNAMO_MODE"] == "max-autotune"
        assert rank["env"]["CUDA_VISIBLE_DEVICES"] == "0"
    second = clusterq("logs", job["run_dir"], "--rank", 1).stdout
    assert "probe 1 is done" in second
    assert "probe 0" not in second


@slow
@pytest.mark.parametrize(
    ("config", "nodes", "expected"),
    [
        ("FSDP\nfsdp_config: {fsdp_version: 2}", 1, {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}),
        (
            "DEEPSPEED\ndeepspeed_config: {zero_stage: 3, deepspeed_multinode_launcher: pdsh}",
            2,
            {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"},
        ),
    ],
    ids=["fsdp", "deepspeed"],
)
def test_accelerate_keeps_how_a_config_shards(sandbox, tmp_path, config, nodes, expected):
    (tmp_path / "my config.yaml").write_text(f"num_processes: 8\ndistributed_type: {config}\n")
    shutil.copy(REPOSITORY / "tests/support/probe.py", tmp_path)
    flags = [f"-N{nodes}", f"--venv={VENV}", "--launcher-flag", "--config_file my config.yaml", "--follow"]
    ranks = seen_by_ranks(submit("accelerate", *flags, "--", "probe.py")["run_dir"])
    assert [rank["env"]["WORLD_SIZE"] for rank in ranks] == [str(nodes)] * nodes
    assert all(expected.items() <= rank["env"].items() for rank in ranks)
    assert not (tmp_path / ".deepspeed_env").exists()


@slow
def test_deepspeed_makes_one_world_on_the_gpus_that_slurm_gave(sandbox, tmp_path):
    neighbour = submit_shell("sleep 600", "-N2", "--gpus-per-node=1")
    wait_for_state(neighbour["job_id"], "RUNNING")
    (tmp_path / ".deepspeed_env").write_text("FROM_FILE=yes\nMASTER_ADDR=stale\n")
    job = submit("deepspeed", "-N2", "--nproc-per-node=2", "--follow", "--", "with_deepspeed.py", *AWKWARD)
    ranks = seen_by_ranks(job["run_dir"])
    assert places(ranks) == [("h100-1", "0"), ("h100-1", "1"), ("h100-2", "0"), ("h100-2", "1")]
    for rank in ranks:
        environ = rank["env"]
        assert (rank["sum"], rank["argv"]) == (10, [f"--local_rank={environ['LOCAL_RANK']}", *AWKWARD])
        assert (environ["CUDA_VISIBLE_DEVICES"], environ["FROM_FILE"]) == ("1", "yes")
    third = clusterq("logs", job["run_dir"], "--rank", 2).stdout
    assert "probe 2 is done" in third
    assert "probe 3" not in third


@slow
@pytest.mark.parametrize(
    ("launcher", "how", "kind"),
    [("accelerate", "--raise", "python-exception"), ("deepspeed", "--crash", "host-oom")],
)
def test_ranks_are_seen_and_the_one_that_fails_is_named(sandbox, launcher, how, kind):
    job = submit(launcher, "-N2", "--gpus-per-node=2", "--", "waiting.py", how)
    wait_for_ranks(job, 4)
    assert f"[rank3]:rank 3 waits with ['{how}']" in log_of(job)

    def ranks_in_top():
        return [(rank["rank"], rank["host"]) for rank in clusterq_json("top", job["job_id"])["ranks"]]

    wait_until(lambda: ranks_in_top() == [(0, "h100-1"), (1, "h100-1"), (2, "h100-2"), (3, "h100-2")])
    groups = clusterq_json("stacks", job["job_id"])["groups"]
    assert sorted(rank for group in groups for rank in group["ranks"]) == [0, 1, 2, 3]
    assert all(group["frames"][-1]["file"].endswith("waiting.py") for group in groups)

    Path(job["run_dir"], "fail-2").touch()
    wait_for_state(job["job_id"], "FAILED")
    wait_until(lambda: not processes_of(job))
    told = clusterq("why", job["job_id"], status=None).stdout
    assert told.startswith(kind)
    assert "rank 2 on h100-2" in told


@slow
@pytest.mark.parametrize(("launcher", "ranks"), [("accelerate", 2), ("deepspeed", 2), ("ray", 1)])
def test_the_warning_reaches_the_program_alone(sandbox, launcher, ranks):
    # The launchers themselves handle SIGTERM, by ending their ranks.
    flags = ["-N2", "-c1", "--requeue", "--set=requeue.signal=TERM"]
    job = submit(launcher, *flags, "--", "waiting.py", "--on-term")
    wait_for_ranks(job, ranks)
    slurm("scancel", "--batch", "--signal=USR1", job["job_id"])
    wait_for_state(job["job_id"], "PENDING")
    assert len(list(Path(job["run_dir"]).glob("saved-*"))) == ranks
    assert "Killing subprocess" not in log_of(job)
    assert "SignalException" not in log_of(job)
    wait_until(lambda: not processes_of(job))


def can_join(address, token):
    environ = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    ask = f"import ray; ray._raylet.GcsClient(address={address!r}).get_all_node_info(timeout=60)"
    environ["RAY_py_gcs_connect_timeout_s"] = "5"
    return subprocess.run([VENV / "bin/python", "-c", ask], env=environ, capture_output=True).returncode == 0


@slow
def test_two_ray_clusters_share_their_nodes_and_nothing_else(sandbox, tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'submitted'")
    (scratch := tmp_path / ("too long for a socket " * 4)).mkdir()
    flags = ["-N2", "-c1", "--mem=1G", f"--env=TMPDIR={scratch}"]
    jobs = [submit("ray", *flags, "--", "with_ray.py", *AWKWARD) for _ in range(2)]
    for gpu, job in enumerate(jobs):
        wait_for_ranks(job, 1)
        (seen,) = seen_by_ranks(job["run_dir"])
        assert seen["tasks"] == [["h100-1", str(gpu), "submitted"], ["h100-2", str(gpu), "submitted"]]
        assert seen["argv"] == AWKWARD
        resources = seen["resources"]
        assert (resources["CPU"], resources["GPU"]) == (2, 2)
        assert resources["memory"] + resources["object_store_memory"] == 2 * 2**30

    first, second = jobs
    processes = processes_of(second)
    token = clusterq("shell", second["job_id"], "--", "printenv", "RAY_AUTH_TOKEN").stdout.strip()
    assert can_join(seen["address"], token)
    assert not can_join(seen_by_ranks(first["run_dir"])[0]["address"], token)
    raylets = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            raylets += [process] if process.name() == "raylet" else []
            assert token not in " ".join(process.cmdline())
            listening = [item.laddr.ip for item in process.net_connections() if item.status == "LISTEN"]
            assert all(address.endswith("127.0.0.1") for address in listening), process.cmdline()
    groups = clusterq_json("stacks", second["job_id"])["groups"]
    (driver,) = [group for group in groups if 0 in group["ranks"]]
    assert (driver["ranks"], Path(driver["frames"][-1]["file"]).name) == ([0], "with_ray.py")

    Path(first["run_dir"], "go").write_text("3")
    wait_for_state(first["job_id"], "FAILED")
    assert '"status": 3' in Path(first["run_dir"], "exit.json").read_text()
    assert [process.is_running() for process in raylets] == [True, True]
    Path(second["run_dir"], "go").write_text("0")
    wait_for_state(second["job_id"], "COMPLETED")
    wait_until(lambda: not any(process.is_running() for process in processes) and not processes_of(first))
    assert list(scratch.glob("ray-*")) == []
    for path in Path(second["run_dir"]).rglob("*"):
        assert not path.is_file() or token.encode() not in path.read_bytes()


def test_torchrun_takes_its_own_options(sandbox):
    flags = ["--launcher-flag=--role=it's $mine", "--follow"]
    result = clusterq(
        "submit", *flags, "--", sys.executable, "-c", "import os; print(os.environ['ROLE_NAME'])"
    )
    assert "[rank0]:it's $mine" in result.stdout
