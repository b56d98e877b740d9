"""The edit dialog, a remedy in place and the usage view, against real Slurm."""

from support.app import NARROW, using
from support.cluster import job_field, slurm, wait_until
from support.queue import held, request_of


async def test_an_edit_that_is_refused_becomes_a_replacement(sandbox):
    job_id = held("--requeue")["job_id"]
    async with using() as user:
        await user.sees(job_id)
        await user.press("E")
        await user.sees("04:00:00")
        await user.press("4")
        await user.sees("told to save", "replace with a new job")
        assert "--replace" not in user.screen_text
        await user.press("ctrl+r")
        await user.until(lambda: type(user.app.screen).__name__ == "Confirm")
        await user.press("y")
        await user.until(lambda: job_field(job_id, "State") == "CANCELLED")
    assert slurm("squeue", "--noheader", "--format=%l") == "4:00"


async def test_a_waiting_job_is_edited_and_mended_in_place(sandbox):
    job_id = held()["job_id"]
    async with using(size=NARROW) as user:
        await user.sees(job_id)
        await user.press("E")
        await user.sees(f"Edit job {job_id}", "04:00:00", "32000M")
        await user.type("9h")
        await user.sees("allows 04:00:00", "replace with a new job", "“Partition”")
        await user.press("ctrl+u", "x")
        await user.sees("“Time limit” must be")
        await user.press("ctrl+u", "2", "h", "tab", "down")
        await user.type("2")
        await user.sees("gpus_per_node", "32000M → 64000M")
        assert request_of(job_id)["gpus_per_node"] == 1
        await user.press("enter")
        await user.is_told(f"Changed job {job_id}")
        assert {"time": "02:00:00", "gpus_per_node": 2}.items() <= request_of(job_id).items()

        job_id = slurm("sbatch", "--parsable", "-t600", "--wrap=true")
        wait_until(lambda: job_field(job_id, "Reason") == "PartitionTimeLimit")
        await user.refreshes_until(lambda: "PartitionTime" in user.screen_text)
        await user.press("$")
        await user.sees("Usage", "not in line", "Fair share")
        await user.press("escape", "g", "d")
        await user.sees("keep its place in the queue, and run with the longest time")
        await user.press("s")
        await user.sees("10:00:00 → 04:00:00")
        await user.press("y")
        await user.until(lambda: job_field(job_id, "TimeLimit") == "4:00:00")
