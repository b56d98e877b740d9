"""A new job takes an old one's place, and nothing is lost if it cannot."""

import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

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

ECC = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'"


def waiting(dependency, *flags):
    return slurm("sbatch", "--parsable", f"--dependency={dependency}", *flags, "--wrap=true")


def dependency_of(job_id):
    return re.sub(r"\(\w+\)", "", job_field(job_id, "Dependency"))


def paste(line, status=0):
    """Give the new job's id."""
    _, command, *words = shlex.split(line)
    return clusterq_json(command, *words, status=status)["job_id"]


def test_a_waiting_job_is_cancelled_only_once_its_replacement_has_its_dependents(sandbox):
    gate = slurm("sbatch", "--parsable", "--hold", "--wrap=true")
    old = submit_shell("true", "--directive=--hold")["job_id"]
    second = submit_shell("true", f"--dependency=afterok:{old}")["job_id"]
    forms = ["afterany:{},afterok:" + gate, "afternotok:{}?afterok:" + gate, "after:{}+5"]
    dependents = {waiting(form.format(old)): form for form in forms} | {second: "afterok:{}"}

    assert paste(f"clusterq resubmit {old} --replace -p nowhere", status=2) is None
    assert "Slurm refused" in clusterq("resubmit", old, "--replace", "-pnowhere", "--force", status=1).stderr
    assert "to succeed" in clusterq("resubmit", old, "--replace", f"-dafterok:{old}", status=2).stderr
    clusterq("resubmit", old, "--replace", "--dry-run")
    assert "second copy" in clusterq("resubmit", old, "--dry-run").stderr
    assert (job_field(old, "State"), dependency_of(second)) == ("PENDING", f"afterok:{old}")

    new = paste(f"clusterq resubmit {old} --replace")
    assert job_field(old, "State") == "CANCELLED"
    assert {job: dependency_of(job) for job in dependents} == {
        job: form.format(new) for job, form in dependents.items()
    }
    assert f"Job {new} has already replaced" in clusterq("resubmit", old, "--replace", status=2).stderr
    # Its plan still names the cancelled job.
    assert dependency_of(paste(f"clusterq resubmit {second} --replace")) == f"afterok:{new}"


@pytest.mark.parametrize("flags", [["--replace"], []], ids=["replace", "plain"])
def test_an_interrupt_before_sbatch_answers_leaves_no_follower_behind(sandbox, flags):
    old = submit_shell("true", "--directive=--hold")["job_id"]
    follower = submit_shell("true", f"--after={old}")["job_id"]
    if not flags:
        slurm("scancel", old)
    wrapper = Path("bin", "sbatch").absolute()
    wrapper.parent.mkdir()
    # As a terminal does, it signals the whole process group.
    wrapper.write_text(
        f'#!/bin/bash\n{shutil.which("sbatch")} "$@" || exit\n[[ $1 != --parsable ]] || kill -INT 0\n'
    )
    wrapper.chmod(0o755)
    done = subprocess.run(
        [*CLUSTERQ, "resubmit", old, *flags],
        env=os.environ | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"},
        start_new_session=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert dependency_of(follower) == f"afterok:{done.stdout.split()[-1]}"
    assert job_field(old, "State") == "CANCELLED"


def test_a_disk_with_room_for_the_run_but_little_more_replaces_nothing(sandbox):
    old = submit_shell("true", "--directive=--hold")["job_id"]
    little_room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    done = subprocess.run(
        [*CLUSTERQ, "resubmit", old, "--replace"], preexec_fn=little_room, capture_output=True, text=True
    )
    assert "Nothing was submitted" in done.stderr
    assert slurm("squeue", "--noheader", "--format=%i") == old


def test_the_remedy_of_a_failed_job_revives_the_jobs_that_it_doomed(sandbox):
    old = submit_shell(f"[ -e mended ] && exit; until [ -e go ]; do sleep .1; done; {ECC}; exit 1")["job_id"]
    dependent = waiting(f"afterok:{old}")
    Path("go").touch()
    wait_until(lambda: job_field(dependent, "Reason") == "DependencyNeverSatisfied")
    Path("mended").touch()
    paste(clusterq_json("why", old)["resubmit"])
    wait_for_state(dependent, "COMPLETED")


def test_the_remedy_of_a_hung_job_starts_only_when_that_has_gone(sandbox):
    lingers = "trap 'sleep 4; rm busy; exit 1' TERM; touch busy"
    old = submit_shell(f"[ -e mended ] && exec test ! -e busy; {lingers}; {ECC}; sleep 600 & wait")
    wait_until(lambda: "ECC" in log_of(old))
    Path("mended").touch()
    new = paste(clusterq_json("why", old["job_id"])["resubmit"])
    assert wait_for_state(new, "COMPLETED", "FAILED") == "COMPLETED"
    assert job_field(old["job_id"], "State") == "CANCELLED"


def test_a_replacement_keeps_its_place_in_a_chain_of_singletons(sandbox):
    chain = ["--job-name=chain", "--dependency=singleton"]
    first = slurm("sbatch", "--parsable", "--hold", *chain, "--wrap=echo first >> order")
    old = submit_shell("echo second >> order", *chain)["job_id"]
    last = slurm("sbatch", "--parsable", *chain, "--wrap=echo last >> order")
    paste(f"clusterq resubmit {paste(f'clusterq resubmit {old} --replace')} --replace")
    slurm("scontrol", "release", first)
    wait_for_state(last, "COMPLETED")
    assert Path("order").read_text().split() == ["first", "second", "last"]


def test_some_tasks_of_an_array_are_replaced_and_the_rest_stay(sandbox):
    old = submit_shell("true", "--array=0-3", "--directive=--hold")["job_id"]
    on_all, on_moved, on_kept = (waiting(f"afterok:{old}{task}") for task in ("", "_2", "_0"))
    by_task = waiting(f"aftercorr:{old}", "--array=0-3")
    on_failure = waiting(f"afternotok:{old}")
    result = clusterq("resubmit", old, "--replace", "--array=1-2")
    new = result.stdout.split()[-1]
    left = slurm("squeue", "--noheader", "--array", f"--jobs={old}", "--format=%K")
    assert sorted(left.split()) == ["0", "3"]
    assert dependency_of(on_all) == f"afterok:{old}_0,afterok:{old}_3,afterok:{new}_*"
    assert (dependency_of(on_moved), dependency_of(on_kept)) == (f"afterok:{new}_2", f"afterok:{old}_0")
    assert [dependency_of(f"{by_task}_{task}") for task in range(4)] == [
        f"aftercorr:{array}_*" for array in (old, new, new, old)
    ]
    assert f"Job {on_failure} of" in result.stderr
    assert job_field(on_failure, "Reason") == "JobHeldUser"
