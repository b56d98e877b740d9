"""One contract for both readers: live where they can run, and on output recorded from real clusters.

To record a release, run this file against it with RECORD_SLURM=1.
"""

import json
import os
from pathlib import Path

import pytest

from clusterq.slurm import commands, jobs, pyslurm_reader, reader, scontrol
from clusterq.slurm.cluster import Cluster
from support.cluster import slurm, wait_for_state

RECORDED = Path(__file__).with_name("recorded")
ODD_NAME = 'a|b "c" [/x]'


def assert_contract(cluster):
    nodes, partitions = ({item.name: item for item in items} for items in (cluster.nodes, cluster.partitions))
    assert {name: (node.total_gpus(), node.free_gpus()) for name, node in nodes.items()} == {
        "a100-1": (4, 1),
        "h100-1": (2, 2),
        "h100-2": (2, 0),
    }
    busy = nodes["a100-1"]
    assert (busy.gpus[0].type, busy.features, busy.cpus, busy.cpus_used) == ("a100", ("a100",), 16, 2)
    assert (busy.memory_mib, busy.memory_used_mib, busy.partitions) == (64000, 3000, ("all",))
    assert nodes["h100-2"].availability == "unavailable"
    assert nodes["h100-2"].reason.startswith("fan State=bad")
    assert [name for name, partition in partitions.items() if partition.is_default] == ["gpu"]
    gpu, everything = partitions["gpu"], partitions["all"]
    assert (gpu.max_seconds, gpu.max_nodes, gpu.max_memory_per_cpu_mib, gpu.allow_accounts) == (
        14400,
        None,
        None,
        (),
    )
    assert (everything.max_seconds, everything.max_nodes, everything.max_memory_per_cpu_mib) == (
        None,
        2,
        4000,
    )


def assert_jobs(listed):
    failed, killed, running, waiting, *by_job_or_task = sorted(listed, key=lambda job: int(job.raw_id))
    assert [(job.exit_status, job.exit_signal) for job in (failed, killed)] == [(3, 0), (0, 11)]
    assert (failed.state, failed.reason, failed.partition, failed.nodes) == (
        "FAILED",
        "NonZeroExitCode",
        "gpu",
        1,
    )
    assert failed.started <= failed.ended
    assert (failed.workdir, failed.stdout) == ("/tmp", "/dev/null")
    assert [job.gpus for job in by_job_or_task] == [3, 2]
    assert (running.name, running.state, running.nodelist, running.gpus) == (ODD_NAME, "RUNNING", "a100-1", 3)
    assert (running.time_limit, running.exit_status, running.ended) == (600, None, None)
    assert running.submitted <= running.started
    assert (waiting.id, waiting.reason) == (f"{waiting.raw_id}_[0-3,8%2]", "JobHeldUser")


@pytest.fixture
def busy_cluster(own_sandbox):
    sbatch = ("sbatch", "--parsable", "--chdir=/tmp", "--output=/dev/null", "--wrap=sleep 600", "-t10")
    for ending in [slurm(*sbatch, f"--wrap={shell}") for shell in ("exit 3", "kill -SEGV $$")]:
        wait_for_state(ending, "FAILED")
    job = slurm(*sbatch, "-pall", "--gres=gpu:a100:3", "-c2", "--mem=3000", f"-J{ODD_NAME}")
    slurm(*sbatch, "--hold", "--array=0-3,8%2")
    slurm(*sbatch, "--hold", "--gpus=3")
    slurm(*sbatch, "--hold", "--ntasks=2", "--gpus-per-task=1")
    wait_for_state(job, "RUNNING")
    slurm("scontrol", "update", "NodeName=h100-2", "State=DRAIN", "Reason=fan State=bad")
    slurm("scontrol", "update", "PartitionName=all", "MaxTime=UNLIMITED", "MaxNodes=2", "MaxMemPerCPU=4000")


def record(name, text):
    if os.environ.get("RECORD_SLURM"):
        folder = RECORDED / reader.slurm_version()
        folder.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_commands_live(busy_cluster, monkeypatch):
    for name, value in {
        "SQUEUE_FORMAT": "%i",
        "SQUEUE_STATES": "CD",
        "SLURM_TIME_FORMAT": "relative",
    }.items():
        monkeypatch.setenv(name, value)
    assert_contract(scontrol.read_cluster())
    assert_jobs(jobs.list_jobs())
    record("nodes.txt", commands.run("scontrol", "--details", "show", "node").stdout)
    record("partitions.txt", commands.run("scontrol", "show", "partition").stdout)
    record("squeue.txt", commands.run(*jobs.SQUEUE).stdout)


def test_pyslurm_live(busy_cluster):
    if obstacle := reader.pyslurm_obstacle():
        pytest.skip(obstacle)
    cluster = reader.read_cluster()
    assert cluster.source == "pyslurm"
    assert_contract(cluster)
    record("pyslurm.json", json.dumps(pyslurm_reader.load(), indent=1) + "\n")
    record("sinfo.txt", pyslurm_reader.sinfo_gres())


def releases_with(name):
    return pytest.mark.parametrize(
        "folder", sorted(path.parent for path in RECORDED.glob(f"*/{name}")), ids=lambda path: path.name
    )


@releases_with("nodes.txt")
def test_commands_recorded(folder):
    nodes, partitions = ((folder / name).read_text() for name in ("nodes.txt", "partitions.txt"))
    assert_contract(Cluster(scontrol.parse_nodes(nodes), scontrol.parse_partitions(partitions)))
    assert_jobs(jobs.parse_squeue((folder / "squeue.txt").read_text()))


@releases_with("pyslurm.json")
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"allocated_gres": {"gpu:a100": {"count": "3", "indexes": "0-2"}}},
        {"allocated_gres": {"gpu": 3}},
        {"configured_gres": {"gpu": 3090}},
        {"configured_gres": None, "allocated_gres": None},
    ],
    ids=[
        "as recorded, without usage",
        "with indexes",
        "accounted without type",
        "numeric type",
        "not parsed",
    ],
)
def test_pyslurm_recorded(folder, change):
    loaded = json.loads((folder / "pyslurm.json").read_text())
    next(node for node in loaded["nodes"] if node["name"] == "a100-1").update(change)
    sinfo = pyslurm_reader.parse_sinfo((folder / "sinfo.txt").read_text())
    assert_contract(pyslurm_reader.to_cluster(loaded, lambda: sinfo))


def test_releases_are_compared_as_numbers():
    assert reader.release_of("22.05.8") == reader.release_of("22.5.3") != reader.release_of("25.11.2")
