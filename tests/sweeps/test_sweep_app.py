"""A sweep in the app: from the form to its row, and the rerun of what failed."""

from pathlib import Path

from clusterq.app.launch.form import PlanForm
from clusterq.runs.group import runs_of
from support.app import fill, using
from support.cluster import clusterq_json


def test_the_form_keeps_a_plans_lists():
    lists = {"lr": ["1e-4", "3e-4"], "tag": ["a b", "c,d", ""], "resources.nodes": ["1", "2"]}
    values = {"command": ["p", "{lr}", "{tag}"], "sweep": lists, "max_running": "2"}
    assert PlanForm.of(values).values() == values


async def test_a_sweep_is_made_in_the_form_and_one_key_reruns_its_failures(sandbox):
    Path("run.sh").write_text("[[ $1 == 1e-4 || -e mended ]]\n")
    Path("plan.toml").write_text(
        'command = ["bash", "run.sh", "{lr}"]\n[launch]\nlauncher = "srun"\nagent = false\n'
    )

    async with using() as user:
        await user.press("2", "l")
        await user.type("plan.toml")
        await user.press("enter")
        await user.sees("Plan: plan.toml")
        await fill(user, "sweep", "lr=1e-4,3e-4,1e-3")
        await user.sees("Max running")
        await user.press("s")
        await user.sees("Submit 3 runs of run.sh?", "lr=1e-3")
        await user.press("y")
        await user.refreshes_until(lambda: "2 failed, 1 completed" in user.screen_text)
        await user.sees("run.sh [3]", "lr=1e-4", "lr=3e-4", "lr=1e-3", "rerun failed")

        Path("mended").touch()
        await user.press("F")
        await user.sees("Rerun 2 runs")
        await user.press("y")
        await user.refreshes_until(lambda: "3 completed" in user.screen_text)
        (row,) = [row for row in user.app.queue.value.rows if row.group]
        assert [task.tracked.run for task in row.tasks] == runs_of(row.group)

        await user.press("z")
        await user.stops_seeing("lr=1e-3")
        await user.press("z")
        await user.sees("lr=1e-3")
        await user.press("e")
        await user.sees(f"sweep {row.group} again", "lr=1e-4,3e-4,1e-3", "{lr}")

    assert sum(job["group"] is not None for job in clusterq_json("jobs")) == 5
