"""jobs, logs, cancel and resubmit on real jobs."""

import json
import signal
import subprocess
from pathlib import Path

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


def listed(job_id):
    return next(job for job in clusterq_json("jobs") if job["job_id"] == job_id)


def test_a_job_from_submit_to_cancel(sandbox):
    job = submit_shell("echo started; sleep 600", "-J", "red\u00e9[/x]")
    folder = Path(job["run_dir"])
    assert {"run.json", "plan.toml", "job.sbatch"} <= {path.name for path in folder.iterdir()}
    wait_until(lambda: "started" in log_of(job))
    assert {"state": "RUNNING", "run_dir": str(folder), "gpus": 1}.items() <= listed(job["job_id"]).items()
    assert "redé[/x]" in clusterq("jobs").stdout
    assert "0: started" in clusterq("logs", job["job_id"]).stdout
    assert "no quantization" in clusterq("report", job["job_id"], status=2).stderr
    clusterq("cancel", job["job_id"])
    assert "ended as CANCELLED" in clusterq("logs", "-f", job["job_id"], status=1).stderr
    assert clusterq_json("jobs", "--active") == []
    assert json.loads((folder / "exit.json").read_text())["status"] != 0
    assert "already ended" in clusterq("cancel", job["job_id"]).stdout


def test_ctrl_c_detaches_and_says_how_to_come_back(sandbox):
    argv = [*CLUSTERQ, "submit", "--launcher=srun", "--follow", "--", "bash", "-c", "echo started; sleep 600"]
    with subprocess.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=_hear_ctrl_c
    ) as follower:
        assert any("started" in line for line in follower.stdout)
        follower.send_signal(signal.SIGINT)
        said = follower.stderr.read()
    job_id = slurm("squeue", "--noheader", "--states=RUNNING", "--format=%i")
    assert f"clusterq logs -f {job_id}" in said
    assert f"clusterq cancel {job_id}" in said
    assert follower.returncode == 130


def _hear_ctrl_c():
    """A test run started in the background inherits SIGINT as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_the_log_of_a_job_that_clusterq_did_not_submit(sandbox):
    job_id = slurm(
        "sbatch",
        "--parsable",
        "-Jmine",
        "-o%x-%6j.txt",
        "-e%j.err",
        r"--wrap=printf 'out\033]0;x\007'; echo err >&2",
    )
    assert sorted(clusterq("logs", "-f", job_id).stdout.split()) == ["err", "out"]
    assert clusterq("logs", "--stderr", job_id).stdout == "err\n"
    assert "%x-%6j.txt" in clusterq("resubmit", job_id, "--dry-run").stderr


def test_an_unknown_job_is_bad_input(sandbox):
    assert "There is no job 42" in clusterq("logs", "42", status=2).stderr
    assert "neither a job id" in clusterq("cancel", "--", "--user=root", status=2).stderr


def test_resubmit_keeps_what_was_said_and_works_out_the_rest_anew(sandbox, tmp_path, monkeypatch):
    first = submit_shell('echo "$GREETING from $PWD"', "--env=GREETING=hello", "-t9", "--separate-stderr")
    waiting = submit_shell("true", f"--dependency=afternotok:{first['job_id']}")["job_id"]
    assert "-d ''" in clusterq("resubmit", waiting, "--dry-run", "--force").stderr
    monkeypatch.chdir("/")
    second = clusterq_json("resubmit", first["job_id"], "--gpus-per-node=2", "--follow")
    assert log_of(second).count(f"hello from {tmp_path}") == 2
    assert [job_field(second["job_id"], field) for field in ("TimeLimit", "MinMemory")] == ["9:00", "62.50G"]
    assert Path(second["run_dir"], "job.err").exists()


def test_an_array_is_followed_explained_and_rerun_by_task(sandbox):
    script = (
        "n=$SLURM_ARRAY_TASK_ID; echo task $n; ((n)) || exec nonesuch; until [ -e go ]; do sleep 0.1; done"
    )
    job = submit_shell(script, "--array=0-2", "--gpus-per-node=0")
    array = job["job_id"]
    wait_for_state(f"{array}_0", "FAILED")
    found = clusterq_json("why", array)
    assert (found["kind"], found["job_id"]) == ("command-not-found", f"{array}_0")
    assert "Of its 3 tasks" in found["notes"][-1]
    Path("go").touch()
    followed = clusterq("logs", "-f", array, status=1)
    assert all(f"task {task}" in followed.stdout for task in range(3))
    assert "1 FAILED, 2 COMPLETED" in followed.stderr
    assert listed(f"{array}_1")["run_dir"] == job["run_dir"]
    own_id = job_field(f"{array}_1", "JobID")
    assert "#SBATCH --array=1\n" in clusterq("resubmit", own_id, "--dry-run").stdout
    assert "task 0" not in clusterq("logs", "-f", f"{array}_[1-2]").stdout


def test_cancel_takes_just_the_tasks_named_or_a_whole_run(sandbox):
    job = submit_shell("true", "--array=0-4", "--directive=--hold")
    clusterq("cancel", f"{job['job_id']}_[1-3]")
    assert slurm("squeue", "--noheader", "--array", "--format=%K").split() == ["0", "4"]
    absent = f"{job['job_id']}_[50-60]"
    results = clusterq_json("cancel", absent, job["run_dir"], status=2)
    assert results == [{"job_id": absent, "cancelled": False}, {"job_id": job["job_id"], "cancelled": True}]
    assert slurm("squeue", "--noheader") == ""


def test_runs_in_a_profiles_folder_are_listed_without_the_profile(sandbox, tmp_path):
    (tmp_path / "site.toml").write_text(f'runs_dir = "{tmp_path}/elsewhere"')
    job = submit_shell("true", "--site=site.toml")
    wait_for_state(job["job_id"], "COMPLETED")
    assert Path(listed(job["job_id"])["run_dir"]).parent == tmp_path / "elsewhere"


def test_no_stream_or_locale_ends_a_command(sandbox):
    assert "h100" in clusterq("gpus", env={"PYTHONIOENCODING": "ascii"}).stdout
    closed = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *CLUSTERQ, "gpus", "--json"], capture_output=True)
    assert (closed.returncode, closed.stderr) == (0, b"")
