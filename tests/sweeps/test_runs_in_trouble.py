"""Runs that diverge, stand still or run out of time are found from a sweep's folded row, and rerun."""

import sys
from pathlib import Path

import pytest

from clusterq.base.units import parse_duration
from clusterq.runs.lookup import find_parts
from clusterq.runs.outcome import jobs_from_files
from clusterq.runs.tracking import TrackedJob
from clusterq.services.vitals import with_worst_alert
from support.app import NARROW, fill, using
from support.cluster import job_field, wait_for_state, wait_until
from support.queue import call, call_json

TRAINER = """
import sys, time

for step in range(1, 101):
    loss = "nan" if sys.argv[1] == "diverges" and step > 5 else 1 / step
    if sys.argv[1] == "explodes" and "--clip" not in sys.argv:
        loss = 1.2**step
    print(f"step {step}/100 loss {loss}", flush=True)
    if sys.argv[1] == "explodes" and step == 60:
        time.sleep(0 if "--clip" in sys.argv else 600)
    time.sleep({"slow": 4, "hangs": 600 if step > 9 else 1}.get(sys.argv[1], 0))
"""


def sweep_of(kinds, *flags):
    Path("train.py").write_text(TRAINER)
    small = ("--launcher=srun", "--gpus=0", "-c1", "--mem=200M")
    command = ("--", sys.executable, "train.py", "{kind}")
    submitted = call_json("submit", *small, *flags, f"--sweep=kind={kinds}", *command)
    return submitted["group"], [job["job_id"] for job in submitted["jobs"]]


async def test_a_run_that_diverged_and_completed_is_found_from_the_folded_row(own_sandbox):
    # With other tests' jobs in the list, there would be no room for the log.
    group, (healthy, diverged) = sweep_of("learns,diverges", "--no-agent")
    for job_id in (healthy, diverged):
        wait_for_state(job_id, "COMPLETED")
    found = call_json("why", group)
    assert (found["job_id"], found["kind"]) == (diverged, "loss-not-finite")
    assert call_json("why", healthy)["kind"] is None

    # Once Slurm has forgotten it, the script's own record is all that shows that it ran.
    run = find_parts(diverged)[0].run
    (run.folder / "outcome.json").unlink()
    forgotten = TrackedJob(jobs_from_files(run)[0], run, "run")
    assert forgotten.job.started
    assert with_worst_alert([forgotten]) == forgotten

    async with using(size=NARROW) as user:
        await user.sees("▲", "1 loss NaN", f"Log of {diverged} (", "kind=diverges)", "z (un)fold  = compare")
        assert "cancel" not in user.screen_text
        await user.press("d")
        await user.sees("The loss has been nan since step 6", "e runs it again")
        await user.press("e")
        await user.sees(f"job {diverged} again")
        assert user.app.screen.fields.current.key == "command"
        assert "part of the sweep" not in call("resubmit", diverged, "--dry-run", "-t9").stderr
        await fill(user, "command", f"{sys.executable} train.py other")
        await user.press("s")
        await user.sees("Submit", "This job will not be part of the sweep")


async def test_runs_that_diverged_are_rerun_with_another_argument(own_sandbox):
    group, (healthy, diverged, exploded) = sweep_of("learns,diverges,explodes", "--no-agent")
    for job_id in (healthy, diverged):
        wait_for_state(job_id, "COMPLETED")
    wait_until(lambda: call_json("why", exploded)["kind"] == "loss-diverged")

    async with using(size=NARROW) as user:
        await user.sees("1 diverged, 1 loss NaN · 1 running, 2 completed", "F rerun failed")
        await user.press("F")
        await user.sees("Rerun 2 runs", "kind=explodes  diverged", f"This cancels {exploded}")
        await user.press("enter", "y", "F", "o")
        await user.sees("Rerun 1 run", "y yes")
        assert "cancel" not in user.screen_text
        await user.press("escape", "F")
        await user.sees("R cancel and rerun", "o only the ended")
        await user.press("e")
        await user.sees("Set arguments")
        await user.type("--clip '1")
        await user.press("enter")
        await user.sees("A quote or a backslash is left open")
        await user.type("'")
        await user.press("enter")
        await user.sees("Rerun 2 runs", "--clip 1")
        await user.press("R")
        await user.is_told("Submitted 2 runs again")
    wait_for_state(exploded, "CANCELLED")
    first, _, last = [job["job_id"] for job in call_json("jobs", group)]
    wait_for_state(last, "COMPLETED")
    assert first == healthy
    assert call_json("why", last)["kind"] is None


@pytest.mark.slow
async def test_runs_that_ran_out_of_time_get_what_the_slowest_needs(sandbox):
    group, (hung, slow) = sweep_of("hangs,slow", "-t1")
    wait_until(lambda: {job_field(job_id, "State") for job_id in (hung, slow)} == {"TIMEOUT"}, 240)
    told = call("why", hung).stdout
    assert "stuck at" in told
    assert "needs about" not in told
    # Twice the old limit would run out again.
    limit = call_json("why", slow)["remedy"]["values"]["resources"]["time"]
    assert parse_duration(limit) > 400
    assert f"give them {limit}" in " ".join(call("resubmit", group, "--dry-run").stderr.split())
    assert "ran out of time" not in call("resubmit", group, "--dry-run", "-t9").stderr

    async with using(size=NARROW) as user:
        await user.sees("F rerun failed")
        await user.press("F")
        await user.sees("Time limit  00:01:00", "t more time")
        await user.press("t")
        await user.sees(f"Time limit  {limit}")
        await user.press("y")
        await user.is_told("Submitted 2 runs again")
    again = call_json("jobs", group)
    assert {parse_duration(job_field(job["job_id"], "TimeLimit")) for job in again} == {parse_duration(limit)}
