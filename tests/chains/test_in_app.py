"""Chains in the app, on a real Slurm."""

from pathlib import Path

import pytest

from support.app import using
from support.cluster import job_field, slurm, submit_shell

PLAN = """\
launch = {launcher = "srun", agent = false}

[stages.train]
command = ["bash", "-c", "[ -e mended ] && echo new > {output}/weights"]

[stages.copy]
command = ["cp", "{trian.output}/weights", "copied"]
"""


@pytest.mark.slow
async def test_a_plan_with_stages_is_mended_submitted_and_carried_on(sandbox):
    Path("day.toml").write_text(PLAN)
    async with using() as user:
        await user.press("2", "l")
        await user.type("day.toml")
        await user.press("enter")
        await user.sees("Stages: day.toml", "Did you mean train?")
        await user.press("e")
        await user.sees("[stages.copy]")
        user.app.focused.text = PLAN.replace("trian", "train")
        await user.press("escape")
        await user.sees("Stage train", "day-train/weights")
        await user.press("s")
        await user.sees("Submit 2 stages?")
        await user.press("y")
        await user.refreshes_until(lambda: "(train), which failed" in user.screen_text)

        Path("mended").touch()
        await user.press("e")
        await user.sees("again")
        await user.press("s")
        await user.sees("Submit train?")
        await user.press("y")
        await user.is_told("(copy) waits for job")
        await user.until(Path("copied").exists)
    assert Path("day.toml").read_text() == PLAN


async def test_a_job_is_launched_after_the_one_under_the_cursor(sandbox):
    first = submit_shell("true", "-Jfirst", "--directive=--hold")["job_id"]
    Path("next.toml").write_text('command = ["true"]\nname = "second"\nlaunch.launcher = "srun"\n')
    async with using() as user:
        await user.sees("first")
        await user.press("2", "l")
        await user.type("next.toml")
        await user.press("enter")
        await user.sees("Plan: next.toml")
        await user.press("3", "A")
        await user.sees(f"It waits for job {first} (first), which is held.")
        await user.press("s")
        await user.sees("Submit second?")
        await user.press("y")
        await user.sees("Chain")
        second = slurm("squeue", "--noheader", "--name=second", "--format=%i")
        assert job_field(second, "Dependency") == f"afterok:{first}(unfulfilled)"

        await user.press("K")
        await user.sees(f"waits for job {first} (first), which is held")
        await user.press("up", "enter")
        await user.sees(f"Job {first} ")
        await user.press("c", "y")
        await user.is_told(f"Still waiting for job {first} (first): job {second} (second).")
        await user.press("K")
        await user.sees("which was cancelled")
        await user.press("X")
        await user.sees(f"Cancel job {second}?")
        await user.press("y")
        await user.until(lambda: job_field(second, "State") == "CANCELLED")
