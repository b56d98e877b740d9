"""Real ranks under both launchers."""

import re
import socket
import sys
from pathlib import Path

import pytest

from clusterq.plan.template_catalogue import read_template
from support.cluster import (
    clusterq,
    job_field,
    log_of,
    run_probe,
    seen_by_ranks,
    slurm,
    submit_shell,
    wait_for_state,
)
from support.plans import ONE_JOB_TEMPLATES

AWKWARD = [
    "two words",
    "it's",
    '"q"',
    "$(touch pwned)",
    "`touch pwned`",
    "$$",
    "${local_rank}",
    "",
    "--",
    "--m",
    "*",
]
AWKWARD += ["line\n#SBATCH --nodes=3\r\n", "back\\slash", "größe"]
PROBE = Path(__file__).parents[1] / "support/probe.py"


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_four_ranks_all_reduce_and_get_their_text_unchanged(sandbox, tmp_path, launcher):
    workdir = tmp_path / "a 'b' $(touch pwned) 100%"
    workdir.mkdir()
    name, value = 'my #1 "job" \\ $HOME\'s', "\n".join(AWKWARD)
    job, ranks = run_probe(
        *(
            "-N2",
            "--gpus-per-node=2",
            f"--launcher={launcher}",
            f"-J{name}",
            f"--env=ODD={value}",
            "-D",
            workdir,
        ),
        arguments=["--all-reduce", *AWKWARD],
        env={"XDG_STATE_HOME": str(workdir)},
    )
    assert [rank["sum"] for rank in ranks] == [10] * 4
    places = [
        tuple(rank["env"][key] for key in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURMD_NODENAME"))
        for rank in ranks
    ]
    assert places == [
        ("0", "0", "4", "h100-1"),
        ("1", "1", "4", "h100-1"),
        ("2", "0", "4", "h100-2"),
        ("3", "1", "4", "h100-2"),
    ]
    for rank in ranks:
        assert (rank["argv"][1:], rank["env"]["ODD"], rank["cwd"]) == (AWKWARD, value, str(workdir))
        assert (rank["env"]["MASTER_ADDR"].startswith("127."), rank["prefix"]) == (True, sys.prefix)
    assert job_field(job["job_id"], "Name") == name
    assert not list(tmp_path.rglob("pwned"))
    third = clusterq("logs", job["run_dir"], "--rank", 2).stdout
    assert "probe 2 is done" in third
    assert "probe 3" not in third


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_one_failing_rank_fails_the_job_and_ends_the_others(sandbox, launcher):
    fail = '[ "$RANK" = 1 ] && seq 500 && exit 7; sleep 600'
    result = clusterq(
        "submit", "-N2", f"--launcher={launcher}", "--follow", "--", "bash", "-c", fail, status=1, timeout=90
    )
    assert "ended as FAILED" in result.stderr
    assert re.search(r": ?500$", result.stdout, re.MULTILINE), "the failing rank's last line was lost"
    assert slurm("squeue", "--noheader") == ""


def test_the_job_gets_its_share_and_counts_gpus_in_the_step(own_sandbox):
    job = submit_shell("true", "-N2", "--gpus-per-node=1")
    granted = [job_field(job["job_id"], field) for field in ("cpus-per-task", "MinMemory", "TimeLimit")]
    assert granted == ["8", "32000M", "4:00:00"]
    slurm("scontrol", "update", "PartitionName=all", "MaxTime=30")
    job, ranks = run_probe("-pall", "--exclusive", "--gpus-per-node=a100:2")
    assert [rank["env"]["SLURM_CPUS_PER_TASK"] for rank in ranks] == ["16", "16"]
    assert job_field(job["job_id"], "TimeLimit") == "30:00"


def test_the_printed_script_runs_without_clusterq_and_follows_sbatch(sandbox, tmp_path):
    (prolog := tmp_path / "prolog").write_text("#!/bin/sh\necho print Welcome to job $SLURM_JOB_ID\n")
    prolog.chmod(0o755)
    flags = (
        "-N1",
        "--launcher=srun",
        "--ntasks-per-node=3",
        f"--env=SLURM_TASK_PROLOG={prolog}",
        "--chdir=/",
    )
    script = clusterq("submit", *flags, "--dry-run", "--", PROBE).stdout
    assert slurm("squeue", "--noheader") == ""
    (tmp_path / "job.sbatch").write_text(script)
    job_id = slurm("sbatch", "--parsable", "-N2", "job.sbatch", "relative")
    assert wait_for_state(job_id, "COMPLETED", "FAILED") == "COMPLETED"
    seen = [(rank["env"]["WORLD_SIZE"], rank["env"]["MASTER_ADDR"][:4]) for rank in seen_by_ranks("relative")]
    assert seen == [("6", "127.")] * 6
    assert (tmp_path / "relative/exit.json").exists()


def test_jobs_get_ports_of_their_own_and_skip_one_in_use(sandbox):
    def port_of(job):
        wait_for_state(job["job_id"], "COMPLETED")
        return int(log_of(job).split("port ")[1].split()[0])

    jobs = [submit_shell('echo port "$MASTER_PORT"', "--directive=--hold") for _ in range(2)]
    usual = 20000 + int(jobs[0]["job_id"]) % 12000
    with socket.create_server(("127.0.0.1", usual)):
        slurm("scontrol", "release", ",".join(job["job_id"] for job in jobs))
        assert len({usual, *map(port_of, jobs)}) == 3


@pytest.mark.parametrize(
    "name", sorted(set(ONE_JOB_TEMPLATES) - {"comm-test", "serve", "evaluate", "jupyter", "tensorboard"})
)
def test_a_template_delivers_its_ranks_arguments_and_variables(sandbox, name):
    template = read_template(name)
    arguments = [word.replace("<fill in", "<") for word in template.get("command", ["--model", "x"])]
    # The runtime and PMIx belong to the template's site; tests/runtimes covers them.
    scaled_down = ["-N2", "--gpus-per-node=1", f"--venv={sys.prefix}", "--set=modules=", "--mpi=none", "-t5"]
    _, ranks = run_probe(f"--template={name}", *scaled_down, arguments=arguments)
    assert [(rank["env"]["RANK"], rank["env"]["WORLD_SIZE"]) for rank in ranks] == [("0", "2"), ("1", "2")]
    for rank in ranks:
        assert rank["argv"] == arguments
        assert template["runtime"].get("env", {}).items() <= rank["env"].items()
        assert ("TORCHELASTIC_RUN_ID" in rank["env"]) == (
            template.get("launch", {}).get("launcher") != "srun"
        )


def test_comm_test_reports_bandwidth(sandbox):
    output = clusterq("submit", "--template=comm-test", "--device=cpu", "--follow").stdout
    assert "all 2 ranks met and summed to 3" in output
    assert "GB/s" in output


def test_comm_test_names_the_node_that_never_comes(sandbox, tmp_path):
    stuck = tmp_path / "python3"
    stuck.write_text(f'#!/bin/sh\n[ "$SLURMD_NODENAME" = h100-2 ] && sleep 600\nexec {sys.executable} "$@"\n')
    stuck.chmod(0o755)
    flags = ["--device=cpu", "--set=comm_test.timeout=1", f"--set=runtime.path={tmp_path}", "--follow"]
    assert "missing: h100-2 (ranks 1)" in clusterq("submit", "--template=comm-test", *flags, status=1).stdout


def test_a_token_reaches_the_job_and_no_file(sandbox, private_home):
    token = "hf_" + "x1Y" * 12
    job = submit_shell('echo "length ${#HF_TOKEN}"', f"--env=HF_TOKEN={token}")
    wait_for_state(job["job_id"], "COMPLETED")
    assert f"length {len(token)}" in log_of(job)
    assert not [
        path for path in private_home.rglob("*") if path.is_file() and token.encode() in path.read_bytes()
    ]


def test_the_plans_own_cache_variable_wins(sandbox, tmp_path):
    _, (rank,) = run_probe("--launcher=srun", "--cache=cache", f"--env=HF_HOME={tmp_path}/own")
    assert rank["env"]["HF_HUB_CACHE"] == f"{tmp_path}/own/hub"


def test_the_users_sbatch_variables_do_not_override_the_plan(sandbox, monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "7")
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    assert job_field(submit_shell("true", "-t9")["job_id"], "TimeLimit") == "9:00"
    assert job_field(submit_shell("true")["job_id"], "TimeLimit") == "7:00"
