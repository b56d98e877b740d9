"""Things that go wrong around a run, with nothing lost."""

import json
import os
import pty
import resource
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from clusterq.base.errors import Interrupted, SlurmUnreachable
from clusterq.runs.record import Run
from clusterq.runs.recording import record_outcomes
from clusterq.runs.tracking import TrackedJob
from clusterq.services.planning import Planner
from clusterq.slurm.jobs import list_jobs
from support.cluster import (
    CLUSTERQ,
    clusterq,
    clusterq_json,
    controller_stopped,
    daemon,
    log_of,
    slurm,
    submit_shell,
    wait_for_state,
    wait_until,
)


def edit_record(job, **changes):
    path = Path(job["run_dir"], "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_history_outlives_the_controller(own_sandbox):
    jobs = {state: submit_shell(script) for state, script in (("COMPLETED", "true"), ("FAILED", "exit 3"))}
    jobs |= {state: submit_shell("echo started; sleep 600") for state in ("CANCELLED", "UNKNOWN")}
    wait_until(lambda: all("started" in log_of(jobs[state]) for state in ("CANCELLED", "UNKNOWN")))
    for state in ("COMPLETED", "FAILED"):
        wait_for_state(jobs[state]["job_id"], state)
    own_sandbox.down()
    Path(jobs["UNKNOWN"]["run_dir"], "exit.json").unlink()
    assert "rank 0" in clusterq("logs", jobs["FAILED"]["job_id"]).stdout
    own_sandbox.up(print)
    assert {job["job_id"]: job["state"] for job in clusterq_json("jobs")} == {
        job["job_id"]: state for state, job in jobs.items()
    }


def test_arrays_and_jobs_that_never_started_outlive_the_controller(own_sandbox):
    script = "n=$SLURM_ARRAY_TASK_ID; echo task $n; ((n < 2)) || sleep 600; exit $n"
    array = submit_shell(script, "--array=0-5%1")["job_id"]
    held = submit_shell("true", "--directive=--hold")["job_id"]
    Path("array.sh").write_text("#!/bin/bash\n#SBATCH -a 1-2 -o a-%j.log\necho part $SLURM_ARRAY_TASK_ID\n")
    Path("het.sh").write_text("#!/bin/bash\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n1\necho both\n")
    by_hand, het = (clusterq_json("submit", name)["job_id"] for name in ("array.sh", "het.sh"))
    wait_for_state(f"{array}_2", "RUNNING")
    # Of this task, Slurm keeps no record at all.
    slurm("scancel", f"{array}_4")
    clusterq("cancel", held, array)
    wait_until(lambda: not slurm("squeue", "--noheader"))
    clusterq("jobs")
    own_sandbox.down()
    own_sandbox.up(print)
    states = {job["job_id"].partition("%")[0].rstrip("]"): job["state"] for job in clusterq_json("jobs")}
    assert {key: state for key, state in states.items() if "[" not in key} == {
        f"{array}_0": "COMPLETED",
        f"{array}_1": "FAILED",
        f"{array}_2": "CANCELLED",
        held: "CANCELLED",
        **dict.fromkeys([f"{by_hand}_1", f"{by_hand}_2", f"{het}+0", f"{het}+1"], "COMPLETED"),
    }
    assert "task 0" in clusterq("logs", f"{array}_0").stdout
    assert clusterq("logs", f"{by_hand}_1").stdout == "part 1\n"
    assert clusterq("logs", f"{het}+1").stdout == "both\n"
    found = clusterq_json("why", array)
    assert found["job_id"] == f"{array}_1"
    assert "Of its 6 tasks" in found["notes"][-1]
    assert clusterq_json("why", f"{array}_4")["job_id"] == f"{array}_4"


def test_a_submit_that_gets_no_answer_is_found_again_and_exists_once(own_sandbox, monkeypatch):
    planner = Planner()
    checked = planner.check({"command": ["sleep", "600"], "launch": {"launcher": "srun"}})
    controller = daemon(own_sandbox, "slurmctld")
    controller.suspend()
    monkeypatch.setenv("CLUSTERQ_TIMEOUT", "2")
    with pytest.raises(SlurmUnreachable, match="may have been accepted"):
        planner.submit(checked)
    assert "CLUSTERQ_TIMEOUT" in clusterq("jobs", status=3).stderr
    controller.resume()
    monkeypatch.delenv("CLUSTERQ_TIMEOUT")
    assert "whole number" in clusterq("jobs", status=2, env={"CLUSTERQ_TIMEOUT": "1m"}).stderr
    job_id = wait_until(lambda: slurm("squeue", "--noheader", "--format=%i"))
    (job,) = clusterq_json("jobs")
    assert job["job_id"] == json.loads(Path(job["run_dir"], "run.json").read_text())["job_id"] == job_id


def test_what_slurm_has_forgotten_of_a_running_array_comes_from_its_run(sandbox):
    job = submit_shell("true", "--array=0-2", "--directive=--hold")
    array, run = job["job_id"], Run.load(Path(job["run_dir"]))
    (waiting,) = list_jobs(job_id=array)
    slurm("scancel", f"{array}_[0-1]")
    for task, status in ((0, 0), (1, 3)):
        failed = waiting._replace(id=f"{array}_{task}", state="FAILED", ended=100)
        record_outcomes([TrackedJob(failed, run, "squeue")])
        # The first has been requeued since, and completed.
        record = {"format": 1, "job_id": str(task), "status": status, "time": 110}
        (run.folder / f"exit-{task}.json").write_text(json.dumps(record))
    states = {job["job_id"]: job["state"] for job in clusterq_json("jobs") if job["run_dir"]}
    assert states == {f"{array}_0": "COMPLETED", f"{array}_1": "FAILED", f"{array}_[2]": "PENDING"}


def test_a_slow_disk_gets_every_runs_outcome_from_threads(sandbox, monkeypatch):
    sweep = submit_shell("echo {x}", f"--sweep=x={','.join(map(str, range(40)))}", "--directive=--hold")
    waiting = list_jobs()[0]
    ended = []
    for number, job in enumerate(sweep["jobs"]):
        failed = waiting._replace(id=job["job_id"], state="FAILED", ended=100 + number)
        ended.append(TrackedJob(failed, Run.load(Path(job["run_dir"])), "sacct"))
    monkeypatch.setattr("clusterq.base.many_files._SLOW_FILE_SECONDS", 0)
    record_outcomes(ended)
    outcomes = [json.loads((item.run.folder / "outcome.json").read_text()) for item in ended]
    assert [outcome["ended"] for outcome in outcomes] == list(range(100, 140))


def test_a_run_whose_id_is_now_another_jobs_opens_by_its_folder(sandbox):
    job = submit_shell("echo mine", "--follow")
    edit_record(job, job_id=slurm("sbatch", "--parsable", "--hold", "--wrap=true"))
    assert "mine" in clusterq("logs", job["run_dir"]).stdout


def test_ctrl_c_during_a_submit_says_that_the_job_may_exist(own_sandbox):
    planner = Planner()
    checked = planner.check({"command": ["true"], "launch": {"launcher": "srun"}})
    daemon(own_sandbox, "slurmctld").suspend()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)

    def interrupt():
        wait_until(lambda: any(child.name() == "sbatch" for child in psutil.Process().children()))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    threading.Thread(target=interrupt).start()
    with pytest.raises(Interrupted, match="may have been accepted"):
        planner.submit(checked)
    signal.signal(signal.SIGUSR1, before)
    daemon(own_sandbox, "slurmctld").resume()


def test_a_submit_during_a_restart_of_the_controller_exists_once(own_sandbox):
    planner = Planner()
    checked = planner.check({"command": ["sleep", "600"], "launch": {"launcher": "srun"}})
    with ThreadPoolExecutor() as pool:
        with controller_stopped(own_sandbox):
            submitting = pool.submit(planner.submit, checked)
            wait_until(lambda: any(child.name() == "sbatch" for child in psutil.Process().children()))
        run = submitting.result()
    assert [(job["job_id"], job["run_dir"]) for job in clusterq_json("jobs")] == [
        (run.job_id, str(run.folder))
    ]


def test_a_submit_that_never_reached_the_controller_is_listed_as_such(own_sandbox, monkeypatch):
    planner = Planner()
    checked = planner.check({"command": ["sleep", "600"], "launch": {"launcher": "srun"}})
    monkeypatch.setenv("CLUSTERQ_TIMEOUT", "1")
    with controller_stopped(own_sandbox), pytest.raises(SlurmUnreachable):
        planner.submit(checked)
    monkeypatch.delenv("CLUSTERQ_TIMEOUT")
    (job,) = clusterq_json("jobs")
    assert (job["job_id"], job["reason"]) == (None, "sbatch never answered, and Slurm has no such job")


@pytest.mark.parametrize("mishap", ["the terminal closes", "clusterq is killed"])
def test_a_job_outlives_whoever_follows_it(sandbox, tmp_path, mishap):
    script = "echo $((6 * 7))-begun; until [[ -e go ]]; do sleep 0.1; done; echo ended"
    argv = [
        "setsid",
        "--ctty",
        *CLUSTERQ,
        "submit",
        "--launcher=srun",
        "--follow",
        "--",
        "bash",
        "-c",
        script,
    ]
    terminal, inner = pty.openpty()
    with subprocess.Popen(argv, stdin=inner, stdout=inner, stderr=inner) as follower:
        os.close(inner)
        shown = b""
        while b"42-begun" not in shown:
            shown += os.read(terminal, 4096)
        if mishap == "clusterq is killed":
            follower.kill()
        os.close(terminal)
        follower.wait(timeout=10)
    (job,) = (job for job in clusterq_json("jobs") if job["run_dir"])
    assert job["state"] == "RUNNING"
    (tmp_path / "go").touch()
    assert clusterq("logs", "-f", job["job_id"]).stdout.split()[-3::2] == ["42-begun", "ended"]


def test_a_run_directory_that_cannot_be_written_submits_nothing(sandbox, private_home):
    def small_quota():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    result = subprocess.run(
        [*CLUSTERQ, "submit", "--", "true"], capture_output=True, text=True, preexec_fn=small_quota
    )
    assert (result.returncode, "Cannot write" in result.stderr, "quota" in result.stderr) == (1, True, True)
    assert slurm("squeue", "--noheader") == ""
    assert not list(private_home.glob("state/clusterq/runs/*"))


def test_twenty_submits_at_once(sandbox):
    with ThreadPoolExecutor(20) as pool:
        jobs = list(pool.map(lambda _: submit_shell("true", "--directive=--hold"), range(20)))
    pending = {(job["job_id"], job["run_dir"]) for job in clusterq_json("jobs") if job["state"] == "PENDING"}
    assert pending == {(job["job_id"], job["run_dir"]) for job in jobs}
    assert len({job["run_dir"] for job in jobs}) == 20
