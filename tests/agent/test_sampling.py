"""The agent's parts, without a job."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from clusterq.base.units import GIB, MIB
from clusterq.plan.payload import AGENT_PACKAGE, payload_folder
from clusterq.sandbox import sitecustomize as sandbox_hook
from clusterq.telemetry.resources_reader import ResourcesReader
from clusterq_agent import memory, network
from clusterq_agent.history import MAX_ROWS, History, to_row
from clusterq_agent.node import Node
from clusterq_agent.sampler import Sampler
from support.cluster import REPOSITORY
from support.plans import shellcheck
from support.samples import sample, write_samples

START = 1_800_000_000


def test_it_is_python_36_and_the_standard_library():
    for path in [*payload_folder(AGENT_PACKAGE).rglob("*.py"), Path(sandbox_hook.__file__)]:
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 6))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
                assert name in {*sys.stdlib_module_names, AGENT_PACKAGE} - {"__future__", "dataclasses"}, path


def test_its_shell_passes_shellcheck():
    for path in payload_folder(AGENT_PACKAGE).glob("shell/**/*"):
        if path.is_file():
            shellcheck(path.read_text())


def test_a_month_stays_small_and_keeps_its_start_its_mean_and_its_peak(tmp_path):
    path, count, seconds = tmp_path / "a.history", 3000, 864
    history, largest = History(str(path)), 0
    for index in range(count):
        values = {"cpu_percent": 100 * (index % 2), "memory_bytes": 9 * GIB if index == 77 else GIB}
        history.append(to_row(sample("a", START + index * seconds, seconds, gpus=1, **values)))
        largest = max(largest, path.stat().st_size)
    rows = ResourcesReader(tmp_path).rows("a")
    assert len(rows) <= MAX_ROWS
    assert largest < 150_000
    assert rows[0]["time"] < START + 86400 / 4
    assert rows[-100]["seconds"] == seconds
    assert sum(row["seconds"] for row in rows) == count * seconds
    assert sum(row["node"][0] * row["seconds"] for row in rows) / (count * seconds) == pytest.approx(
        50, 0.001
    )
    assert max(value for _, value in ResourcesReader(tmp_path).history().series["memory_bytes"]) == 9 * GIB


def test_history_goes_on_after_a_full_disk_left_half_a_line(tmp_path):
    path = tmp_path / "a.history"
    history = History(str(path))
    history.append(to_row(sample("a", START)))
    whole = path.read_bytes()
    path.unlink()
    path.symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        history.append(to_row(sample("a", START + 5)))
    path.unlink()
    path.write_bytes(whole + whole[:50])
    history.append(to_row(sample("a", START + 10)))
    assert [row["time"] for row in ResourcesReader(tmp_path).rows("a")] == [START, START + 10]


WRONG = ["text", "", None, [], {}, [[1]], -1, float("nan"), float("inf"), 10**400, True]


def with_each_value_wrong(stored):
    keys = (
        stored.keys() if isinstance(stored, dict) else range(len(stored)) if isinstance(stored, list) else []
    )
    for key in keys:
        for value in [*WRONG, *with_each_value_wrong(stored[key])]:
            changed = stored.copy()
            changed[key] = value
            yield changed


def test_damaged_samples_never_crash_a_reader_or_a_view(tmp_path):
    from rich.console import Console

    from clusterq.runs.record import Run
    from clusterq.runs.tracking import TrackedJob
    from clusterq.slurm.jobs import Job
    from clusterq.telemetry.efficiency import efficiency_of
    from clusterq.telemetry.resources_reader import glance_resources
    from clusterq.views import resources as views

    folder = write_samples(tmp_path, nodes=1, gpus=1, seconds=10)
    run = Run(tmp_path, "a", 0, "", "", "command", "", "", "")
    tracked = TrackedJob(Job("1", "1", "a", "", "", "COMPLETED"), run, "run")
    console = Console()
    for name in ("node1.json", "node1.history"):
        good = (folder / name).read_bytes().splitlines()[0]
        texts = [json.dumps(changed).encode() for changed in with_each_value_wrong(json.loads(good))]
        for text in [*texts, good[:40], b"", b"\0\xff" * 99, b"[" * 9999, b"[]"]:
            (folder / name).write_bytes(text if name.endswith("json") else good + b"\n" + text)
            reader = ResourcesReader(folder)
            assert reader.history().series
            assert reader.node_totals("node1").series
            glance_resources(tracked)
            efficiency_of(tracked)
            for view in (views.nodes_view, views.gpus_view, views.ranks_view):
                list(view(reader.current()).__rich_console__(console, console.options))
        (folder / name).write_bytes(good)


def test_only_fresh_samples_of_the_last_start_are_current(tmp_path):
    write_samples(tmp_path, hosts=["before"], seconds=10)
    write_samples(tmp_path, hosts=["silent"], seconds=10, end=START - 10**8, restarts=1)
    reader = ResourcesReader(write_samples(tmp_path, hosts=["n10", "n2"], seconds=10, restarts=1))
    assert [node.host for node in reader.latest().nodes] == ["n2", "n10", "silent"]
    assert [node.host for node in reader.current(1).nodes] == ["n2", "n10"]
    assert not reader.current(2)


def test_the_stored_format_opens():
    reader = ResourcesReader(REPOSITORY / "tests/formats/resources-1")
    assert reader.latest().gpus[1].memory_total_bytes == 80 * GIB
    assert len(reader.rows("node1")) == 2
    assert reader.node_totals("node1").series["gpu_power_watts"]


@pytest.mark.parametrize(
    ("memberships", "job", "stat", "limit"),
    [
        ("5:cpu:/\n4:memory:/slurm/uid_1/job_7/step_0/task_0\n0::/", "memory/slurm/uid_1/job_7",
         "rss 0\ntotal_cache 900\ntotal_rss 30\ntotal_rss_huge 5\ntotal_shmem 12\n", "memory.limit_in_bytes"),
        ("0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0", "system.slice/slurmstepd.scope/job_7",
         "anon 30\nfile 900\nshmem 12\nanon_thp 5\n", "memory.max"),
    ],
)  # fmt: skip
def test_the_jobs_cgroup_gives_memory_without_the_page_cache(tmp_path, memberships, job, stat, limit):
    (tmp_path / job).mkdir(parents=True)
    (tmp_path / job / "memory.stat").write_text(stat)
    (tmp_path / job / limit).write_text(f"{50 * MIB}\n")
    assert memory.job_cgroup(memberships, "70", str(tmp_path)) is None
    folder = memory.job_cgroup(memberships, "7", str(tmp_path))
    assert memory.cgroup_bytes(folder) == 42
    assert memory.limit_bytes(folder, {"SLURM_MEM_PER_NODE": "100"}) == 50 * MIB
    assert memory.limit_bytes(None, {"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "4"}) == 40 * MIB
    small_step = {"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "1", "SLURM_JOB_CPUS_PER_NODE": "4(x2)"}
    assert memory.limit_bytes(None, small_step) == 40 * MIB


def test_infiniband_counts_in_words_and_may_be_reset(tmp_path):
    port = tmp_path / "mlx5_0/ports/1/counters"
    port.mkdir(parents=True)

    def counters(received, sent):
        (port / "port_rcv_data").write_text(f"{received}\n")
        (port / "port_xmit_data").write_text(f"{sent}\n")
        return network.infiniband_counters(str(tmp_path))

    assert network.traffic(counters(10, 500), counters(35, 2)) == (100, 0)


# Each line of input lets it take its next step.
RANK = """\
import os, sys, time
def step():
    print(flush=True)
    sys.stdin.readline()
held = b"x" * 60 * 2**20
step()
if not os.fork():
    while time.process_time() < 0.3:
        pass
    step()
    os._exit(0)
os.wait()
brief = b"y" * 100 * 2**20
del brief
step()
"""


def test_a_child_is_counted_once_and_a_brief_peak_is_seen(monkeypatch):
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURMD_NODENAME": "a"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", RANK], env=job | {"RANK": "5"}, **pipes) as rank:
        rank.stdout.readline()
        sampler, samples = Sampler(Node("")), []
        for _ in range(2):
            rank.stdin.write(b"\n")
            rank.stdout.readline()
            samples.append(sampler.sample())
    forked, after = samples
    assert [(rank["rank"], rank["processes"]) for rank in forked["ranks"]] == [(5, 2)]
    assert 60 * MIB < forked["memory_bytes"] < 80 * MIB
    assert 0.25 < forked["cpu_percent"] / 100 * forked["seconds"] < 0.4
    assert after["cpu_percent"] / 100 * after["seconds"] < 0.25
    assert after["memory_bytes"] < 80 * MIB < 150 * MIB < after["memory_peak_bytes"]
