"""The Jobs tab and the log, on the real sandbox."""

from clusterq.app.application import ClusterqApp
from support.app import NARROW, using
from support.cluster import (
    clusterq_json,
    controller_stopped,
    daemon,
    job_field,
    slurm,
    submit_shell,
    wait_for_state,
)


def sbatch(name, script="true", *options):
    return slurm("sbatch", "--parsable", "-J", name, *options, "--wrap", script)


async def test_any_jobs_log_is_followed_and_its_end_is_announced(sandbox, tmp_path):
    script = "echo '[rank0]: [bold]first[/x]'; echo grumble >&2; "
    script += "until [ -e go ]; do sleep .1; done; echo second; exit 3"
    job = sbatch("run[/x]", script, "-e", "err-%j")
    async with using() as user:
        await user.sees("run[/x]")
        await user.press("enter")
        await user.sees(f"Job {job}", "[rank 0]  [bold]first[/x]", "following")
        (tmp_path / "go").touch()
        await user.sees("second")
        assert "grumble" not in user.screen_text
        await user.press("o")
        await user.sees("grumble")
        await user.refreshes_until(lambda: "exit 3" in user.screen_text)
        await user.sees(f"Job {job} (run[/x]) ended as FAILED.")


async def test_cancel_asks_first_and_takes_only_the_selected_jobs(sandbox):
    kept, second, third = (sbatch(f"pick-{name}", "true", "--hold") for name in "abc")
    async with using() as user:
        await user.sees("pick-c")
        await user.press("space", "space", "c")
        await user.sees("Cancel 2 jobs?")
        await user.press("enter", "n")
        await user.stops_seeing("Cancel 2 jobs?")
        assert job_field(third, "State") == "PENDING"
        await user.press("c")
        await user.sees("Cancel 2 jobs?")
        await user.press("y")
        await user.is_told("Cancelled 2 jobs.")
    assert [job_field(job, "State") for job in (kept, second, third)] == ["PENDING", "CANCELLED", "CANCELLED"]


async def test_hold_release_and_requeue(sandbox):
    job = sbatch("steered", "sleep 600", "--begin=now+1hour")
    async with using() as user:
        await user.sees("steered")
        await user.press("u")
        await user.is_told("There is nothing to release.")
        await user.press("h")
        # In the details: the rows of other tests' jobs may give the same reason.
        await user.sees("pending  JobHeldUser")
        slurm("scontrol", "update", f"job={job}", "StartTime=now")
        await user.press("u")
        await user.refreshes_until(lambda: "● running" in user.screen_text)
        await user.press("R")
        await user.sees(f"Requeue job {job}?")
        await user.press("y")
        await user.is_told("Requeued")
    assert job_field(job, "RestartCnt") == "1"


async def test_the_cursor_stays_on_its_job_through_a_refresh_a_filter_and_a_sort(sandbox):
    wanted, _ = sbatch("stay-z", "true", "--hold"), sbatch("stay-y", "true", "--hold")
    async with using() as user:
        await user.sees("stay-y")
        await user.press("j")
        sbatch("stay-x", "true", "--hold")
        await user.refreshes_until(lambda: "stay-x" in user.screen_text)
        await user.press("o", "o", "O", "slash")
        await user.type("name:stay !stay-y")
        await user.sees("2 match")
        await user.type(" nmae:x")
        await user.press("enter")
        await user.sees("Did you mean name?", "name:stay !stay-y nmae:x")
        await user.press("escape", "i")
        await user.until(lambda: len(user.app.screen_stack) == 2)
        assert user.app.screen.job.job.id == wanted
        await user.sees(f"Job {wanted}", "Name    stay-z")


async def test_a_new_job_comes_into_sight_at_the_top_of_a_long_list(sandbox):
    for number in range(25):
        sbatch(f"old-{number}", "true", "--hold")
    async with using(size=NARROW) as user:
        await user.sees("old-24")
        sbatch("newest", "true", "--hold")
        await user.refreshes_until(lambda: "newest" in user.screen_text)


async def test_an_array_is_one_row_that_unfolds_to_its_tasks_logs(sandbox):
    job = sbatch("sweep", "echo task-$SLURM_ARRAY_TASK_ID-speaks; sleep 600", "--array=1-9%2")
    wait_for_state(f"{job}_2", "RUNNING")
    async with using() as user:
        await user.sees("sweep [9]", "2 running, 7 pending")
        await user.press("z", "j", "j")
        await user.sees("task-2-speaks")
        await user.press("z", "c")
        await user.sees("Cancel 9 jobs?")
        await user.press("y")
        await user.refreshes_until(lambda: f"Array {job} (sweep) ended" in user.screen_text)


async def test_a_log_is_searched_and_filtered_by_node(sandbox):
    say = "echo same; seq -f row-$RANK-%g 200"
    job = clusterq_json("submit", "-N2", "--launcher", "srun", "--", "sh", "-c", say)["job_id"]
    wait_for_state(job, "COMPLETED")
    async with using(ClusterqApp(open_job=job), NARROW) as user:
        await user.sees("-200")
        await user.press("slash")
        await user.type("same")
        await user.press("enter")
        await user.sees("▶[rank")
        await user.press("f")
        await user.type("h100-2")
        await user.press("enter", "G")
        await user.sees("row-1-200", "row-1-190", "ranks 1")
        assert "row-0-" not in user.screen_text


async def test_why_leads_to_the_evidence_and_its_remedy_is_submitted(sandbox):
    fail = "seq 100; echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; seq 100; exit 1"
    job = clusterq_json("submit", "-J", "ecc", "--launcher", "srun", "--", "sh", "-c", fail)["job_id"]
    wait_for_state(job, "FAILED")
    node = job_field(job, "NodeList")
    async with using(ClusterqApp(open_job=job)) as user:
        await user.sees("says why")
        await user.press("d")
        await user.sees("show in the log")
        await user.press("enter")
        await user.sees("▶[rank 0] RuntimeError: CUDA error")
        await user.press("d")
        await user.sees("apply the fix")
        await user.press("s")
        await user.sees("Submit ecc?")
        await user.press("y")
        await user.until(lambda: user.app.current_mode == "jobs" and len(user.app.screen_stack) == 2)
        again = user.app.screen.job.job.id
    assert again != job
    assert f"ExcNodeList={node}" in slurm("scontrol", "show", "job", again)


async def test_editing_a_script_job_opens_no_other_plan_and_a_second_copy_is_named(sandbox, tmp_path):
    (tmp_path / "by-hand.sh").write_text("#!/bin/bash\n#SBATCH --hold\ntrue\n")
    clusterq_json("submit", "by-hand.sh")
    old = submit_shell("sleep 600", "-J", "long")["job_id"]
    dependent = sbatch("afterwards", "true", f"--dependency=afterok:{old}")
    wait_for_state(old, "RUNNING")
    async with using() as user:
        await user.sees("afterwards")
        await user.press("e")
        await user.sees(f"job {old} again")
        await user.press("3", "j", "j", "e")
        await user.sees("Resubmit job", "sbatch options")
        await user.press("escape")
        assert user.app.current_mode == "jobs"
        await user.press("2", "s")
        await user.sees("Submit long?", f"Job {old} is still running, and this is a second copy", "Runs in")
        await user.press("R")
        await user.is_told(f"Cancelled job {old}.")
        await user.until(lambda: user.app.current_mode == "jobs" and len(user.app.screen_stack) == 2)
        new = user.app.screen.job.job.id
    assert job_field(dependent, "Dependency") == f"afterok:{new}(unfulfilled)"
    wait_for_state(old, "CANCELLED")


async def test_a_hung_and_then_stopped_controller_is_waited_out(own_sandbox):
    sbatch("before", "true", "--hold")
    controller = daemon(own_sandbox, "slurmctld")
    async with using() as user:
        await user.sees("before")
        controller.suspend()
        await user.press("r")
        await user.sees("No answer from Slurm · data ", "before")
        await user.press("question_mark")
        await user.sees("Filter the list")
        assert user.app.queue.seconds_unanswered, "the key was answered only after the call"
        await user.press("escape")
        controller.resume()
        await user.stops_seeing("No answer from Slurm")
        with controller_stopped(own_sandbox):
            await user.refreshes_until(lambda: user.app.queue.error)
            await user.sees("No answer from Slurm", "before")
        sbatch("after", "true", "--hold")
        await user.sees("after")
        await user.stops_seeing("No answer from Slurm")


async def test_without_slurm_every_tab_opens_and_says_what_to_do():
    async with using() as user:
        await user.sees("Slurm cannot be reached")
        await user.press("enter", "c", "d", "z", "space", "1")
        await user.sees("Slurm cannot be reached", "clusterq sandbox up")
        await user.press("enter", "enter", "s")
        await user.sees("#SBATCH")
