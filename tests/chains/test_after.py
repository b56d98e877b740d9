"""`--after` on a real Slurm that cancels jobs whose dependency fails, and that soon forgets a job."""

from pathlib import Path

import pytest

from support.cluster import (
    clusterq,
    clusterq_json,
    job_field,
    log_of,
    reconfigure,
    slurm,
    start_again,
    submit_shell,
    wait_for_state,
    wait_until,
)
from support.plans import headers_only_model

QUICK = ("--no-agent",)


def gated(name):
    """Shell that ends once the test says with which status."""
    return f"until [ -s {name}.status ]; do sleep .1; done; status=$(cat {name}.status); rm {name}.status; exit $status"


def end(name, status):
    Path(f"{name}.status").write_text(str(status))


def is_forgotten(job_id):
    return job_id not in slurm("squeue", "--noheader", "--states=all", "--format=%F").split()


def has_exited(job):
    return Path(job["run_dir"], "exit.json").exists()


def doomed(job_id):
    wait_until(lambda: job_field(job_id, "Reason") == "DependencyNeverSatisfied")


def test_a_join_goes_on_after_failures_that_slurm_has_forgotten(own_sandbox):
    reconfigure(own_sandbox, "MinJobAge=2\nDependencyParameters=kill_invalid_depend\n")
    left = submit_shell(gated("left"), "-Jleft", *QUICK)["job_id"]
    right = submit_shell(gated("right"), "-Jright", *QUICK)["job_id"]
    join = submit_shell("echo joined >> order", "-Jjoin", "--after=left", f"--after={right},{left}", *QUICK)
    last = submit_shell("echo last >> order", "--after=last", *QUICK)
    wait_for_state(left, "RUNNING")

    why = clusterq_json("why", last["job_id"])
    assert why["summary"] == (
        f"It waits for job {join['job_id']} (join), which is pending. "
        f"The root of the wait is job {left} (left), which is running."
    )
    assert why["will_start"]

    end("left", 1), end("right", 1)
    wait_until(lambda: is_forgotten(left) and is_forgotten(right))
    why = clusterq_json("why", last["job_id"])
    assert why["waits_for"][-1] == {"job_id": left, "name": "left", "state": "FAILED", "is_root": True}
    assert not why["will_start"]
    assert f"clusterq resubmit {left}" in why["fix"]

    # One of two is not enough, though Slurm no longer knows that the other failed.
    end("left", 0)
    told = clusterq("resubmit", left, "--follow").stderr
    assert f"also needs job {right} (right), which failed" in told
    second = clusterq_json("resubmit", right)["job_id"]
    assert job_field(join["job_id"], "Dependency") == f"afterok:{second}(unfulfilled)"

    assert "Still waiting for job" in clusterq("cancel", second).stderr
    wait_until(lambda: is_forgotten(second))
    # A job that is put in its place meanwhile waits too.
    replaced = clusterq_json("resubmit", join["job_id"], "--replace")
    assert f"job {second} (right), which was cancelled" in clusterq_json("why", replaced["job_id"])["summary"]
    assert not Path("order").exists()

    end("right", 0)
    clusterq("resubmit", right)
    wait_until(lambda: has_exited(last))
    assert Path("order").read_text() == "joined\nlast\n"

    late = submit_shell("true", f"--after={left}", "--follow", *QUICK)
    assert "has already succeeded" in late["findings"][0]["message"]


def test_a_job_that_went_on_after_a_resubmit_still_waits_when_both_run_again(sandbox):
    first = submit_shell(f"touch result; {gated('first')}", "--output-path=result", *QUICK)["job_id"]
    later = submit_shell("true", f"--after={first}", *QUICK)["job_id"]
    end("first", 1)
    wait_for_state(first, "FAILED")
    second = clusterq_json("resubmit", first)["job_id"]
    assert "It keeps" not in clusterq("resubmit", later, "--replace", "--dry-run").stderr
    end("first", 0)
    wait_for_state(later, "COMPLETED")

    # Slurm dropped its dependency because it was met, which is no change by the user.
    third = clusterq_json("resubmit", second)["job_id"]
    again = clusterq_json("resubmit", later)["job_id"]
    assert job_field(again, "Dependency") == f"afterok:{third}(unfulfilled)"
    end("first", 0)


@pytest.mark.slow
def test_what_cannot_be_waited_for_is_refused(sandbox):
    failed = slurm("sbatch", "--parsable", "--wrap=exit 1")
    held = slurm("sbatch", "--parsable", "--hold", "--wrap=true")
    wait_for_state(failed, "FAILED")
    for flags, words in [
        ([f"--after={failed}"], "which failed"),
        (["--after=999999"], "There is no job 999999"),
        ([f"--after={held}", f"-dafterok:{held}?afterany:{failed}"], "alternatives"),
    ]:
        assert words in clusterq("submit", "--launcher=srun", *flags, "--", "true", status=2).stderr
    assert slurm("squeue", "--noheader", "--format=%i") == held

    other = slurm("sbatch", "--parsable", "--hold", "--wrap=true")
    job = submit_shell("true", f"--after={held}", f"-dafterany:{other}")["job_id"]
    assert job_field(job, "Dependency") == f"afterany:{other}(unfulfilled),afterok:{held}(unfulfilled)"
    why = clusterq_json("why", job)
    assert f"clusterq release {held}" in why["fix"]
    assert f"job {other} (wrap) to end" in why["notes"][0]


@pytest.mark.slow
def test_a_model_that_is_yet_to_be_made_is_sized_now_and_checked_at_the_start(sandbox):
    headers_only_model(Path("base").absolute(), layers=160, hidden=8192)
    writes = 'mkdir -p out/final; echo "{}" > out/final/notes.json; : --base-model base --output_dir out'
    train = submit_shell(writes, "--directive=--hold", *QUICK)["job_id"]
    flags = ["--model=out/final", "--dataset=builtin", "-pall", "--after=last", *QUICK]
    quantize = clusterq_json("submit", *flags)
    assert job_field(quantize["job_id"], "TimeLimit") != "4:00:00"

    evaluate = clusterq_json("submit", "--template=evaluate", "--from=last", "--set=backend=hf")
    assert job_field(evaluate["job_id"], "Dependency") == f"afterok:{quantize['job_id']}(unfulfilled)"
    slurm("scontrol", "release", train)
    wait_for_state(quantize["job_id"], "FAILED")
    why = clusterq_json("why", quantize["job_id"])
    assert why["kind"] == "bad-earlier-output"
    assert "config.json" in why["summary"]
    assert "clusterq_ptq" not in log_of(quantize)

    headers_only_model(Path("small").absolute())
    again = clusterq_json("resubmit", quantize["job_id"], "--model=small", "--directive=--hold")
    assert again["export_dir"] != quantize["export_dir"]
    for name in ("plan.toml", "job.sbatch"):
        stored = Path(evaluate["run_dir"], name).read_text()
        assert again["export_dir"] in stored
        assert quantize["export_dir"] not in stored


@pytest.mark.slow
def test_an_array_counts_each_task_in_its_latest_attempt(sandbox):
    script = 'touch "tried-$SLURM_ARRAY_TASK_ID"; [[ $SLURM_ARRAY_TASK_ID == 0 || -e mended ]]'
    array = submit_shell(script, "--array=0-2", "--directive=--hold", *QUICK)["job_id"]
    whole = submit_shell("true", f"--after={array}", *QUICK)["job_id"]
    one = submit_shell("true", f"--after={array}_0", *QUICK)["job_id"]
    slurm("scontrol", "release", array)
    wait_for_state(one, "COMPLETED")
    doomed(whole)
    Path("mended").touch()
    told = clusterq("resubmit", f"{array}_1", "--directive=", "--follow").stderr
    assert f"of which {array}_2 failed" in told
    assert job_field(whole, "State") == "PENDING"
    clusterq("resubmit", f"{array}_2", "--directive=")
    wait_for_state(whole, "COMPLETED")


@pytest.mark.slow
def test_a_users_own_scripts_make_a_chain(sandbox):
    Path("first.sh").write_text(f"#!/bin/bash\n{gated('first')}\n")
    Path("later.sh").write_text("#!/bin/bash\n#SBATCH --dependency=singleton\npython made_later.py\n")
    first = clusterq_json("submit", "first.sh")["job_id"]
    later = clusterq_json("submit", "later.sh", "--after=last")["job_id"]
    end("first", 1)
    doomed(later)
    assert "which failed" in clusterq("submit", "later.sh", f"--after={first}", status=1).stderr
    second = clusterq_json("resubmit", first)["job_id"]
    replaced = clusterq_json("resubmit", later, "--replace")["job_id"]
    assert f"afterok:{second}(unfulfilled)" in job_field(replaced, "Dependency")
    Path("made_later.py").touch()
    end("first", 0)
    wait_for_state(replaced, "COMPLETED")


@pytest.mark.slow
def test_a_requeue_renews_the_wait_and_a_second_copy_does_not_take_it(sandbox):
    first = submit_shell(gated("first"), *QUICK)
    later = submit_shell("true", "--after=last", *QUICK)["job_id"]
    copy = clusterq_json("resubmit", first["job_id"], "--directive=--hold")["job_id"]
    assert job_field(later, "Dependency") == f"afterok:{first['job_id']}(unfulfilled)"
    slurm("scancel", copy)
    end("first", 1)
    doomed(later)
    wait_for_state(first["job_id"], "FAILED")
    assert f"Job {later} (job) waits for" in clusterq("requeue", first["job_id"]).stderr
    end("first", 0)
    start_again(first)
    wait_for_state(later, "COMPLETED")


@pytest.mark.slow
def test_the_wait_outlasts_a_hold_and_a_restart_of_the_controller(own_sandbox):
    reconfigure(own_sandbox, "MinJobAge=2\nDependencyParameters=kill_invalid_depend\n")
    first = submit_shell(gated("first"), *QUICK)["job_id"]
    plain = submit_shell(f"echo plain >> order; {gated('plain')}", f"--after={first}", *QUICK)
    held = submit_shell("echo held >> order", f"--after={first}", *QUICK)
    clusterq("hold", held["job_id"])
    end("first", 1)
    wait_until(lambda: is_forgotten(first))
    clusterq("release", held["job_id"])
    reconfigure(own_sandbox, "")
    slurm("scontrol", "reconfigure")
    # Slurm would have started them before this one.
    submit_shell("true", "--follow", *QUICK)
    assert not Path("order").exists()
    assert not clusterq_json("why", held["job_id"])["will_start"]

    end("first", 0)
    clusterq("resubmit", first)
    wait_until(lambda: has_exited(held))
    wait_for_state(plain["job_id"], "RUNNING")
    # A requeue must not bring back the dependency that the job was submitted with.
    clusterq("requeue", plain["job_id"])
    start_again(plain)
    wait_until(lambda: Path("order").read_text().count("plain") == 2)
    end("plain", 0)


@pytest.mark.slow
def test_a_job_that_saves_and_requeues_itself_does_not_start_the_next(sandbox):
    saves = "trap 'echo saved >> order; exit 0' USR1; [ -e order ] && echo done >> order && exit; touch ready"
    first = submit_shell(f"{saves}; while sleep .1; do :; done", "--requeue", "-t5", *QUICK)
    later = submit_shell("echo later >> order", "--after=last", *QUICK)
    wait_until(Path("ready").exists)
    slurm("scancel", "--batch", "--signal=USR1", first["job_id"])
    start_again(first)
    wait_for_state(later["job_id"], "COMPLETED")
    assert Path("order").read_text().split() == ["saved", "done", "later"], log_of(first)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["TIMEOUT", "NODE_FAIL", "PREEMPTED"])
def test_the_next_job_outlasts_an_end_that_slurm_brings_about(own_sandbox, ending):
    settings = (
        "DependencyParameters=kill_invalid_depend\nPreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
    )
    reconfigure(own_sandbox, f"{settings}PartitionName=urgent Nodes=ALL PriorityTier=9\n")
    script = "[ -e mended ] && exit; trap 'exit 0' TERM; touch ready; while sleep .1; do :; done"
    first = submit_shell(script, "--no-requeue", "-t1", *QUICK)["job_id"]
    later = submit_shell("true", "--after=last", *QUICK)["job_id"]
    wait_until(Path("ready").exists)
    node = job_field(first, "NodeList")
    if ending == "NODE_FAIL":
        slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    elif ending == "PREEMPTED":
        slurm("sbatch", "-purgent", f"-w{node}", "--exclusive", "--wrap=true")
    wait_for_state(first, ending, seconds=180)
    doomed(later)
    Path("mended").touch()
    clusterq("resubmit", first)
    wait_for_state(later, "COMPLETED")
