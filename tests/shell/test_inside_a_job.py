"""`shell JOB` on real jobs: plans, a script that sbatch was given, and arrays."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from venv import create as create_venv

import pytest

from support.cluster import (
    CLUSTERQ,
    clusterq,
    clusterq_json,
    job_field,
    log_of,
    slurm,
    submit_shell,
    wait_for_state,
    wait_until,
)
from support.terminal import in_terminal

TEXT = "a b,$(touch pwned) 'q'\nsecond line"
WAITS = "import os, time\nprint('up')\nwhile not os.path.exists('done'): time.sleep(0.2)"
LOOKS = "import json, os, sys; print(json.dumps([os.getcwd(), sys.prefix, sys.argv[1:], dict(os.environ)]))"
BASHRC = """\
export PATH=/opt/base/bin:$PATH CONDA_PREFIX=/opt/base CHOSEN=undone CUDA_VISIBLE_DEVICES=7
alias greet='echo from-$((1 + 1))-alias'
PS1='mine> '
cd /
"""


def look(job_id, *flags, **options):
    printed = clusterq("shell", job_id, *flags, "--", "python3", "-c", LOOKS, TEXT, **options).stdout
    return json.loads(printed)


def test_a_command_has_the_jobs_environment_and_streams_and_does_it_no_harm(sandbox, tmp_path, monkeypatch):
    create_venv(tmp_path / "env", symlinks=True)
    flags = ["-N2", "--gpus-per-node=2", "--launcher=srun", "--venv=env", f"--env=TEXT={TEXT}"]
    setup = "--setup=echo ran >> setups; export FROM_SETUP=yes"
    job = clusterq_json("submit", *flags, setup, "--", "python", "-c", WAITS, env={"AT_SUBMIT": "yes"})
    job_id = job["job_id"]
    wait_until(lambda: log_of(job).count(": up") == 4)
    monkeypatch.chdir("/")

    folder, prefix, arguments, environ = look(job_id, "--node=1", env={"ONLY_NOW": "yes"})
    assert (folder, prefix, arguments) == (str(tmp_path), str(tmp_path / "env"), [TEXT])
    wanted = {"TEXT": TEXT, "FROM_SETUP": "yes", "AT_SUBMIT": "yes", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert environ.items() >= (wanted | {"SLURMD_NODENAME": "h100-2", "SLURM_JOB_ID": job_id}).items()
    assert not environ.keys() & {
        "ONLY_NOW",
        "RANK",
        "WORLD_SIZE",
        "MASTER_PORT",
        "SLURM_NTASKS",
        "CLUSTERQ_STACKS",
    }
    assert (tmp_path / "setups").read_text() == "ran\n"

    data = os.urandom(300_000)
    piped = [*CLUSTERQ, "shell", job_id, "--", "sh", "-c", "cat; echo complaint >&2; exit 7"]
    ended = subprocess.run(piped, input=data, capture_output=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (7, data, b"complaint\n")

    script = "srun printenv SLURMD_NODENAME < /dev/null | sort -u\nexit 3\n"
    ended = subprocess.run(
        [*CLUSTERQ, "shell", "last"], input=script, capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stdout) == (3, "h100-1\nh100-2\n")

    endless = [*CLUSTERQ, "shell", job_id, "--", "sh", "-c", "while echo more; do sleep 0.2; done"]
    shell = subprocess.Popen(endless, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    assert shell.stdout.readline() == b"more\n"
    shell.stdout.close()
    assert shell.wait(60) == 128 + signal.SIGPIPE

    refusal = clusterq("shell", job_id, "--node=a100-1", status=2).stderr
    assert "It runs on h100-[1-2]" in refusal

    (tmp_path / "done").touch()
    assert wait_for_state(job_id, "COMPLETED", "FAILED") == "COMPLETED"
    assert f"clusterq shell --like {job_id}" in clusterq("shell", job_id, status=2).stderr

    printed = clusterq("shell", "--like", job_id, "--", "python3", "-c", LOOKS).stdout
    folder, prefix, _, environ = json.loads(printed)
    assert (folder, prefix) == (str(tmp_path), str(tmp_path / "env"))
    assert environ.items() >= {"TEXT": TEXT, "SLURM_NNODES": "2", "CUDA_VISIBLE_DEVICES": "0,1"}.items()


def test_a_terminal_gets_the_users_shell_whose_bashrc_undoes_nothing(sandbox, tmp_path):
    (tmp_path / ".bashrc").write_text(BASHRC)
    job = submit_shell("sleep 600", "--env=CHOSEN=kept", f"--env=HOME={tmp_path}", "--nodelist=h100-1")
    prompt = rf"\[job {job['job_id']} on h100-1\] mine> "
    with in_terminal("shell", "--wait", job["job_id"]) as terminal:
        terminal.sees(prompt)
        terminal.type('echo "<$CHOSEN|$CUDA_VISIBLE_DEVICES|$CONDA_PREFIX|$PWD|${PATH%%:*}>"; greet\n')
        shown = terminal.sees(r"<(\w[^>]*)>\nfrom-2-alias")[1]
        assert shown.split("|") == ["kept", "0", "", str(tmp_path), str(Path(sys.executable).parent)]

        terminal.resize(41, 97)
        terminal.type(
            "until [[ $(stty size) == '41 97' ]]; do sleep 0.2; done; sh -c 'echo $((6 * 7)); exec sleep 600'\n"
        )
        terminal.sees("42\n")
        terminal.type("\x03")
        terminal.sees(prompt)
        terminal.type("exit 9\n")
        assert terminal.status() == 9
        assert "srun" not in terminal.text
    assert job_field(job["job_id"], "State") == "RUNNING"

    with in_terminal("shell", job["job_id"]) as terminal:
        terminal.sees(prompt)
        slurm("scancel", job["job_id"])
        terminal.sees("the shell has ended with it")
        assert terminal.status() > 128


def test_a_script_that_clusterq_never_saw_is_entered_and_its_later_steps_start(sandbox, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "own.sh").write_text(
        "#!/bin/bash\n#SBATCH -N2 --gpus=3\ncd inner\nexport BY_SCRIPT=yes\nmkfifo gate\ntouch up\ncat gate\n"
        "srun touch later\n"
    )
    job_id = slurm("sbatch", "--parsable", "own.sh")
    wait_until((tmp_path / "inner/up").exists)
    gpus = []
    # Nothing of the job's runs on its second node.
    for node in ("h100-1", "h100-2"):
        folder, _, _, environ = look(job_id, "-w", node)
        assert (folder, environ["BY_SCRIPT"], environ["SLURMD_NODENAME"]) == (
            f"{tmp_path}/inner",
            "yes",
            node,
        )
        gpus += environ["CUDA_VISIBLE_DEVICES"].split(",")
    assert len(gpus) == 3

    with in_terminal("shell", job_id, "--", "sh", "-c", "echo > gate; sleep 600"):
        assert wait_for_state(job_id, "COMPLETED", "FAILED") == "COMPLETED"
    assert (tmp_path / "inner/later").exists()


@pytest.mark.parametrize(
    ("request_", "component"),
    [("-N2 -n4 --gpus-per-task=1", ""), ("-N1 --gpus=1 -w h100-1 : -N1 --gpus=2", "+1")],
)
def test_the_shell_has_all_of_the_jobs_gpus_on_its_node(sandbox, request_, component):
    job_id = slurm("sbatch", "--parsable", *request_.split(), "--wrap=sleep 600") + component
    environ = look(job_id, "--wait", "--node=h100-2")[3]
    assert (environ["SLURMD_NODENAME"], environ["CUDA_VISIBLE_DEVICES"]) == ("h100-2", "0,1")


def test_the_shell_has_the_gpus_of_a_node_that_has_more_than_the_jobs_first(sandbox):
    waits = ["--parsable", "--mem=100", "--wrap=sleep 600"]
    wait_for_state(slurm("sbatch", "--nodelist=h100-1", "--gpus=1", *waits), "RUNNING")
    job_id = slurm("sbatch", "-N2", "--gpus=3", *waits)
    assert look(job_id, "--wait", "--node=h100-2")[3]["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_nothing_in_a_shell_is_taken_for_a_rank_and_ctrl_c_reaches_its_command(sandbox, tmp_path):
    (tmp_path / "waits.py").write_text(WAITS)
    (tmp_path / "own.sh").write_text("#!/bin/bash\nsrun python3 -u waits.py > up\n")
    job = clusterq_json("submit", "own.sh", "--force")
    wait_until(lambda: (tmp_path / "up").exists() and (tmp_path / "up").read_text())
    # It looks like a worker of torchrun, which the agent believes before a plain task.
    pretender = (
        "import time\ntry: print('in', flush=True); time.sleep(600)\nexcept KeyboardInterrupt: print('bye')"
    )
    command = ["env", "TORCHELASTIC_RUN_ID=1", "RANK=5", "python3", "-c", pretender]
    with subprocess.Popen(
        [*CLUSTERQ, "shell", job["job_id"], "--", *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as shell:
        assert shell.stdout.readline() == b"in\n"
        samples = Path(job["run_dir"], "resources")

        def sample():
            return [json.loads(path.read_text()) for path in samples.glob("*.json")]

        # The second of these was taken wholly after the pretender had started.
        for _ in range(2):
            before = sample()
            wait_until(lambda before=before: sample() != before)
        assert [rank["rank"] for rank in sample()[0]["ranks"]] == [0]
        shell.send_signal(signal.SIGINT)
        assert shell.stdout.read() == b"bye\n"
    assert job_field(job["job_id"], "State") == "RUNNING"


def test_a_sweeps_run_is_entered_with_its_frozen_code(sandbox, tmp_path):
    (tmp_path / "settings.py").write_text("print('as submitted')")
    (tmp_path / "train.py").write_text(f"import settings\n{WAITS}")
    sweep = clusterq_json("submit", "--launcher=srun", "--sweep=lr=1,2", "--env=LR={lr}", "--", "train.py")
    second = sweep["jobs"][1]
    wait_until(lambda: ": up" in log_of(second))
    (tmp_path / "settings.py").write_text("print('edited since')")
    both = "echo $LR; python3 settings.py; unset CLUSTERQ_CODE_JOB; python3 settings.py"
    assert (
        clusterq("shell", second["job_id"], "--", "sh", "-c", both).stdout
        == "2\nas submitted\nedited since\n"
    )
    assert "that run, this is" in clusterq("shell", sweep["group"], "--", "true").stderr


def test_an_arrays_running_task_is_entered_and_a_waiting_one_is_refused_or_waited_for(sandbox):
    job_id = submit_shell("sleep 600", "--array=4-6%2")["job_id"]
    wait_for_state(f"{job_id}_5", "RUNNING")
    wait_until(lambda: job_field(f"{job_id}_6", "Reason") == "JobArrayTaskLimit")
    task = ["--", "printenv", "SLURM_ARRAY_TASK_ID"]
    any_task = clusterq("shell", job_id, *task)
    assert f"this is {job_id}_{any_task.stdout.strip()}." in any_task.stderr
    assert f"shell --wait {job_id}_6" in clusterq("shell", f"{job_id}_6", *task, status=2).stderr

    with in_terminal("shell", "--wait", f"{job_id}_6", *task) as terminal:
        terminal.sees(r"waits \(JobArrayTaskLimit\)")
        slurm("scancel", f"{job_id}_4")
        assert terminal.status() == 0
        assert terminal.text.endswith("6\n")


def test_the_folder_is_the_one_that_srun_was_given(sandbox, tmp_path):
    (tmp_path / "sub").mkdir()
    program = f"{sys.executable} -c \"import time; open('here', 'w'); time.sleep(600)\""
    job_id = slurm("sbatch", "--parsable", f"--wrap=srun --chdir=sub {program}")
    wait_until((tmp_path / "sub/here").exists)
    assert clusterq("shell", job_id, "--", "ls").stdout == "here\n"
