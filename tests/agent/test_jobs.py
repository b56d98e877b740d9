"""The agent beside real jobs."""

import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from clusterq.base.units import MIB
from clusterq.slurm.sbatch import isolated_environ
from clusterq.telemetry.resources_reader import ResourcesReader
from support.cluster import (
    clusterq,
    clusterq_json,
    is_gone,
    job_field,
    log_of,
    slurm,
    wait_for_state,
    wait_until,
)
from support.nvml import build_nvml

# Rank 1 holds 80 MiB in a child, and is busy for a tenth of the time. All wait for the file `end`.
PROGRAM = """\
import os, sys, time
rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
if rank == 1 and os.fork() == 0:
    held = b"x" * 80 * 2**20
    while not os.path.exists("end"):
        until = time.process_time() + 0.01
        while time.process_time() < until:
            pass
        time.sleep(0.1)
    os._exit(0)
while not os.path.exists("end") and not os.path.exists(f"end-{rank}"):
    time.sleep(0.1)
# This would never return if the agent were a child.
try:
    while os.wait():
        pass
except ChildProcessError:
    pass
"""
TWO_BY_TWO = "#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=2\n#SBATCH --mem=900M\n"


@pytest.fixture
def program(sandbox):
    Path("program.py").write_text(PROGRAM)
    return [sys.executable, "program.py"]


def agents_of(job):
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if job["run_dir"] in words and "-I" in words and not is_gone(process):
            found.append(process)
    return found


def latest(job, folder="resources"):
    return ResourcesReader(Path(job["run_dir"], folder)).latest()


def four_ranks_at_work(job):
    def ready():
        now = latest(job)
        is_whole = [rank.rank for rank in now.ranks] == [0, 1, 2, 3]
        return is_whole and now.ranks[1].memory_bytes > 80 * MIB and now.ranks[1].cpu_percent > 1 and now

    now = wait_until(ready)
    assert [[rank.rank for rank in node.ranks] for node in now.nodes] == [[0, 1], [2, 3]]
    assert [rank.processes for rank in now.ranks] == [1, 2, 1, 1]
    assert now.ranks[0].memory_bytes < 40 * MIB
    assert now.nodes[0].memory_limit_bytes == 900 * MIB
    return now


def finish(job, state="COMPLETED"):
    Path("end").touch()
    assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == state
    wait_until(lambda: not agents_of(job))


def test_srun_ranks_are_sampled_until_the_nodes_last_task_ends(program):
    job = clusterq_json("submit", "-N2", "--gpus-per-node=2", "--mem=900M", "--launcher=srun", "--", *program)
    now = four_ranks_at_work(job)
    assert now.nodes[1].memory_bytes < 80 * MIB < now.nodes[0].memory_bytes
    agents = agents_of(job)
    assert len(agents) == 2
    for agent in agents:
        assert not agent.net_connections("all")
        agent.send_signal(signal.SIGUSR1)
    # The batch shell and the ranks.
    assert len(slurm("squeue", "--noheader", "--steps", "--format=%i").split()) == 2

    Path("end-0").touch()
    wait_until(lambda: [rank.rank for rank in latest(job).ranks] == [1, 2, 3])
    without_it = latest(job).nodes[0].time
    wait_until(lambda: latest(job).nodes[0].time > without_it + 2)
    finish(job)
    assert all("clusterq: rank" in line for line in log_of(job).splitlines())


@pytest.mark.torch
def test_torchrun_is_no_rank_even_where_its_task_has_a_number(program):
    flags = ["-N2", "--gpus-per-node=2", "--mem=900M", "--requeue", "--env=RANK=7"]
    job = clusterq_json("submit", *flags, "--", *program)
    four_ranks_at_work(job)
    finish(job)


@pytest.mark.parametrize("kind", ["body", "script"])
def test_a_job_that_launches_for_itself_keeps_its_steps_and_its_environment(program, kind, monkeypatch):
    body = f"""\
echo "start $BASH_ENV $SITE"
srun sh -c 'echo step $SLURM_STEP_ID $SLURM_TASK_PROLOG'
srun {" ".join(program)} &
[[ $(ps -o pid= --ppid $$ | head -1) -eq $! ]] || echo "another child"
wait
exit 3
"""
    site = Path("site.sh").absolute()
    site.write_text("SITE=loaded\n")
    monkeypatch.setenv("BASH_ENV", str(site))
    if kind == "script":
        Path("job").write_text(f"#!/bin/bash\n{TWO_BY_TWO}{body}")
        job = clusterq_json("submit", "job", "--force", "--output=out")
    else:
        Path("job.toml").write_text(f"body = '''\n{body}'''\n")
        flags = ["-N2", "--ntasks-per-node=2", "--mem=900M", "--output=out", "--force"]
        job = clusterq_json("submit", "job.toml", *flags)
    four_ranks_at_work(job)
    wait_until(lambda: len(agents_of(job)) == 2)
    finish(job, "FAILED")
    lines = [line for line in Path("out").read_text().splitlines() if not line.startswith("clusterq: job")]
    assert lines == [f"start {site} loaded", *["step 0"] * 4]


def test_a_node_is_still_sampled_when_the_step_that_started_its_agent_ends(program):
    srun = f"srun --overlap -N2 -n2 {shlex.join(program)}"
    waits = "until [ -e second ]; do sleep 0.2; done"
    Path("job").write_text(f"#!/bin/bash\n#SBATCH -N2 -C h100\nRANK=5 {srun} &\n{waits}\nRANK=6 {srun}\n")
    job = clusterq_json("submit", "job", "--force")
    wait_until(lambda: len(latest(job).nodes) == 2)
    Path("second").touch()
    wait_until(Path(job["run_dir"], "resources/h100-2.standby").exists)
    Path("end-5").touch()
    wait_until(lambda: [rank.rank for rank in latest(job).ranks] == [6, 6])
    alone = latest(job).nodes[1].time
    wait_until(lambda: latest(job).nodes[1].time > alone + 2)
    finish(job)


def test_each_task_of_an_array_has_samples_of_its_own(program):
    job = clusterq_json("submit", "--array=3,4", "--launcher=srun", "--", *program)
    first, second = (wait_until(lambda task=task: latest(job, f"resources-{task}").ranks) for task in (3, 4))
    assert first[0].pid != second[0].pid
    Path("end").touch()
    wait_until(lambda: not agents_of(job))


@pytest.mark.parametrize("fault", ["killed", "stopped", "driver hangs", "cannot write", "no python", "off"])
def test_the_job_goes_on_without_its_agent(program, fault):
    flags = ["--launcher=srun"]
    if fault == "off":
        flags.append("--no-agent")
    elif fault == "driver hangs":
        flags += [f"--env={name}={value}" for name, value in build_nvml(Path.cwd()).items()]
        flags.append("--env=NVML_HANG=1")
    elif fault == "cannot write":
        flags.append('--setup=touch "$CLUSTERQ_RUN_DIR/resources"')
    elif fault == "no python":
        Path("bin").mkdir()
        Path("bin/python3").write_text("#!/bin/sh\necho broken >&2\nexit 127\n")
        Path("bin/python3").chmod(0o755)
        # Frozen code asks python3 too, and passes on what that says.
        flags += ["--setup=PATH=$PWD/bin:$PATH", "--no-freeze"]
    job = clusterq_json("submit", *flags, "--", *program)
    wait_until(lambda: log_of(job))
    has_samples = fault in ("killed", "stopped", "driver hangs")
    wait_until(lambda: latest(job) or not has_samples)
    if fault in ("killed", "stopped"):
        (agent,) = agents_of(job)
        agent.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    Path("end").touch()
    assert wait_for_state(job["job_id"], "COMPLETED", "FAILED") == "COMPLETED"
    wait_until(lambda: not agents_of(job))
    assert len(log_of(job).splitlines()) == 1
    assert bool(latest(job)) == has_samples


def test_top_shows_a_jobs_own_gpus_and_then_its_efficiency_with_advice_that_can_be_pasted(program):
    gpus = build_nvml(Path.cwd())
    # Another job holds the node's first GPU.
    other = slurm("sbatch", "--parsable", "--gpus-per-node=1", "--mem=100M", "--wrap=sleep 600")
    wait_for_state(other, "RUNNING")
    flags = [f"--nodelist={job_field(other, 'NodeList')}", "--gpus-per-node=1", "--mem=4G", "--launcher=srun"]
    script = f"echo step 30/200 loss 2.5; exec {shlex.join(program)}"
    job = clusterq_json("submit", *flags, "--", "bash", "-c", script, env=gpus)
    reader = ResourcesReader(Path(job["run_dir"], "resources"))
    wait_until(lambda: sum(row["seconds"] for host in reader.hosts() for row in reader.rows(host)) > 5)

    top = clusterq_json("top", job["job_id"])
    (gpu,) = top["nodes"][0]["gpus"]
    assert (gpu["index"], gpu["util_percent"], gpu["power_watts"]) == (1, 89, 512.3)
    assert [rank["rank"] for rank in top["ranks"]] == [0]
    assert (top["progress"]["step"], top["progress"]["total"], top["alerts"]) == (30, 200, [])
    assert "61.0/80.0 GiB" in clusterq("top", job["job_id"]).stdout

    finish(job)
    shown = clusterq("top", job["job_id"]).stdout
    assert "61.0 GiB of 80.0 GiB" in shown
    script = clusterq(*shlex.split(shown.splitlines()[-1])[1:], "--dry-run").stdout
    assert "#SBATCH --time=00:10:00\n" in script
    assert "#SBATCH --mem=512M\n" in script


def test_another_tools_job_is_sampled_on_demand_and_goes_on(program):
    Path("job").write_text(f"#!/bin/sh\n{TWO_BY_TWO}#SBATCH --gpus-per-node=2\nsrun {shlex.join(program)}\n")
    job_id = slurm("sbatch", "--parsable", "--output=out", "job")
    wait_for_state(job_id, "RUNNING")
    gpus = build_nvml(Path.cwd())

    def sampled():
        top = clusterq_json("top", job_id, env=gpus)
        return len(top["ranks"]) == 4 and top["ranks"][1]["memory_bytes"] > 80 * MIB and top

    top = wait_until(sampled)
    assert [rank["processes"] for rank in top["ranks"]] == [1, 2, 1, 1]
    assert top["ranks"][1]["cpu_percent"] > 0
    assert [[gpu["index"] for gpu in node["gpus"]] for node in top["nodes"]] == [[0, 1], [0, 1]]
    Path("end").touch()
    assert wait_for_state(job_id, "COMPLETED", "FAILED") == "COMPLETED"
    assert not Path("out").read_text()
    assert "no samples" in clusterq("top", job_id).stderr


def test_a_step_gets_what_the_script_has_set_since_its_bash_env(sandbox, monkeypatch):
    Path("site.sh").write_text("export SITE=default\n")
    monkeypatch.setenv("BASH_ENV", str(Path("site.sh").absolute()))
    body = 'SITE=own\nsrun printenv SITE\nset -u\nexport SHELLOPTS\nsrun -N1 printenv SHELLOPTS\necho "$SHELLOPTS"\n'
    Path("job").write_text(f"#!/bin/bash\n#SBATCH --nodes=2 --output=out\n{body}")
    clusterq_json("submit", "job", "--follow", "--force")
    *sites, of_step, of_script = Path("out").read_text().splitlines()
    assert (sites, of_step) == (["own", "own"], of_script)


def test_a_job_does_not_hand_its_agent_on_to_one_that_it_submits(monkeypatch):
    monkeypatch.setenv("PATH", "/run/payload/clusterq_agent/shell/bin:/bin:")
    monkeypatch.setenv("PYTHONPATH", "/run/payload/clusterq_agent/hook")
    environ = isolated_environ()
    assert (environ["PATH"], environ.get("PYTHONPATH")) == ("/bin:", None)


def test_a_traced_script_logs_only_its_own_commands(sandbox):
    Path("job").write_text("#!/bin/bash -eux\n#SBATCH --nodes=2 --output=out\nsrun true\n")
    job = clusterq_json("submit", "job", "--follow")
    assert Path("out").read_text() == "+ srun true\n"
    assert Path(job["run_dir"], "payload").exists()
    assert not Path(clusterq_json("submit", "job", "--no-agent")["run_dir"], "payload").exists()
