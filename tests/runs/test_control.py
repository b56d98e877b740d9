"""hold, release and requeue on real jobs, and which commands record an outcome."""

import json
from pathlib import Path

from clusterq.cli import completion
from clusterq.runs.lookup import find_parts
from clusterq.services import job_control
from clusterq.services.jobs import read_listing
from support.cluster import (
    clusterq,
    clusterq_json,
    job_field,
    slurm,
    submit_shell,
    wait_for_state,
    wait_until,
)

LATER = "--begin=now+1hour"


def sbatch(*flags, script="sleep 600"):
    return slurm("sbatch", "--parsable", f"--wrap={script}", *flags)


def held_ids():
    rows = slurm("squeue", "--noheader", "--array", "--format=%i %r").splitlines()
    return {row.split()[0] for row in rows if "Held" in row}


def offered_to(verb):
    return {job_id for job_id, _ in completion.jobs_to(verb)() if job_id[0].isdecimal()}


def test_hold_and_release_go_on_past_a_job_that_they_cannot_take(sandbox):
    planned, by_hand, running = submit_shell("true", f"--directive={LATER}"), sbatch(LATER), sbatch()
    waiting = {planned["job_id"], by_hand}
    wait_for_state(running, "RUNNING")
    assert offered_to("hold") == waiting
    assert offered_to("cancel") == {*waiting, running}

    result = clusterq("hold", "--json", running, "999999", planned["run_dir"], by_hand, status=2)
    assert json.loads(result.stdout) == [
        {"job_id": running, "held": False},
        {"job_id": "999999", "held": False},
        {"job_id": planned["job_id"], "held": True},
        {"job_id": by_hand, "held": True},
    ]
    assert "Only a job that waits can be held" in result.stderr
    assert held_ids() == offered_to("release") == waiting
    # A hold by an administrator could not be undone by the user.
    assert job_field(by_hand, "Reason") == "JobHeldUser"

    said = clusterq("release", by_hand, running).stdout
    assert said == f"Released job {by_hand}\nJob {running} is not held.\n"
    assert held_ids() == {planned["job_id"]}


def test_of_an_array_only_the_tasks_that_a_verb_suits_are_taken(sandbox):
    array = sbatch("--array=0-4%1")
    wait_for_state(f"{array}_0", "RUNNING")
    assert clusterq("hold", array).stdout == f"Held job {array}_[1-4]\n"
    assert clusterq_json("release", f"{array}_[2-3]") == [{"job_id": f"{array}_[2-3]", "released": True}]
    assert held_ids() == {f"{array}_1", f"{array}_4"}
    clusterq("release", f"{array}_4")
    assert held_ids() == {f"{array}_1"}
    assert clusterq("requeue", array).stdout == f"Requeued job {array}_0\n"
    wait_for_state(f"{array}_0", "PENDING")


def test_a_heterogeneous_job_is_held_released_requeued_and_cancelled_whole(sandbox):
    job_id = sbatch("--hold", "-n1", ":", "-n1")
    components = {f"{job_id}+0", f"{job_id}+1"}
    clusterq("hold", job_id)
    assert held_ids() == components
    clusterq("release", job_id)
    wait_until(lambda: [part.job.state for part in find_parts(job_id)] == ["RUNNING"] * 2)
    clusterq("requeue", f"{job_id}+1", status=1)
    clusterq("requeue", job_id)
    wait_until(lambda: [part.job.state for part in find_parts(job_id)] == ["PENDING"] * 2)
    # The app hands over the rows that are marked, and Slurm refuses to cancel a waiting component.
    job_control.apply("cancel", job_control.eligible("cancel", find_parts(job_id)))
    assert {part.job.state for part in find_parts(job_id)} == {"CANCELLED"}


def test_requeue_starts_a_new_attempt_or_says_what_else_to_do(sandbox):
    failed, running = submit_shell("exit 3"), sbatch()
    refusing, waiting = sbatch("--no-requeue"), sbatch(LATER)
    wait_for_state(failed["job_id"], "FAILED")
    for job_id in (running, refusing):
        wait_for_state(job_id, "RUNNING")
    assert waiting not in offered_to("requeue")

    result = clusterq("requeue", "--json", refusing, failed["run_dir"], running, waiting, status=1)
    assert [item["requeued"] for item in json.loads(result.stdout)] == [False, True, True, False]
    assert f"Cannot requeue job {refusing}" in result.stderr
    for job_id in (failed["job_id"], running):
        wait_for_state(job_id, "PENDING")
        assert job_field(job_id, "RestartCnt") == "1"
    # The failure of the first attempt must not stand as the run's end once Slurm forgets the job.
    assert json.loads(Path(failed["run_dir"], "outcome.json").read_text())["state"] == "UNKNOWN"


def test_reading_writes_nothing_and_every_command_that_shows_a_job_records_its_outcome(sandbox):
    job = submit_shell("true")
    job_id, folder = job["job_id"], Path(job["run_dir"])
    wait_for_state(job_id, "COMPLETED")
    files = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert find_parts(job_id)[0].job.state == read_listing(days=1)[0].job.state == "COMPLETED"
    assert completion.job_ids()
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == files

    outcome = folder / "outcome.json"
    commands = ("logs", "why", "report", "cancel", "resubmit --dry-run")
    for command in ("jobs --active", *(f"{name} {job_id}" for name in commands)):
        clusterq(*command.split(), status=None)
        assert json.loads(outcome.read_text())["state"] == "COMPLETED", command
        outcome.unlink()
