"""A job's screen: its tabs, and the keys between them."""

import subprocess
import sys

from clusterq.app.application import ClusterqApp
from clusterq.app.job.tabs import TABS
from clusterq.app.keys import KEYS
from clusterq.app.settings import Settings
from support.app import NARROW, using
from support.app_data import FixedSources
from support.cluster import clusterq_json, slurm, wait_for_state

TOKEN = "hf_" + "aB3dE6gH9j" * 3 + "kLmN"


def test_a_tab_is_not_imported_before_it_is_shown():
    code = "import sys, clusterq.app.application, clusterq.app.job.screen; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "clusterq.app.job.screen" in modules
    assert "clusterq.app.job.tabs." not in modules


def test_no_two_things_on_a_jobs_screen_have_one_default_key():
    groups = ("app.", "move.", "sideways.", "log.", "job.", "tab.")
    keys = [key for name, spec in KEYS.items() if name.startswith(groups) for key in spec.keys.split(",")]
    assert len(keys) == len(set(keys))
    assert all(tab.key_id.startswith(groups) for tab in TABS.values())


async def test_keys_and_clicks_change_tabs_and_escape_goes_back_the_same_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/slurm-107.out").write_text("needle\n" + "hay\n" * 100)
    async with using(ClusterqApp(FixedSources()), NARROW) as user:
        await user.press("enter", "l", "g")
        await user.sees("l Log", "needle")
        # This job has no plan and is no quantization.
        await user.press("v", "t")
        assert "needle" in user.screen_text
        assert "Report" not in user.screen_text
        await user.press("i")
        await user.sees("16 GPUs in partition gpu")
        await user.press("escape")
        await user.sees("1h30m of 1d", "hay")
        await user.pilot.click("TabStrip", offset=(user.screen_text.splitlines()[2].index("Details"), 0))
        await user.sees("16 GPUs in partition gpu")
        await user.press("y")
        assert user.app.clipboard == "107"
        await user.press("slash", *"needle", "enter")
        await user.sees("▶needle")
        await user.press("y")
        assert user.app.clipboard == "work/slurm-107.out"
        await user.press("shift+tab", "shift+tab")
        await user.sees("Slurm cannot be reached")
        await user.press("tab", "escape")
        await user.sees("My jobs")


async def test_the_tab_in_front_is_named_where_not_all_fit():
    async with using(ClusterqApp(FixedSources()), (30, 24)) as user:
        await user.press("enter", "b")
        await user.sees("i Details b Script", "…")
        await user.press("l")
        await user.sees("l Log")


async def test_remapped_keys_reach_the_tabs_and_go_before_a_tabs_default_key():
    keys = {"job.details": "x", "job.cancel": "l", "app.cluster": "b", "why.remedy": "r"}
    async with using(ClusterqApp(FixedSources(), Settings(keys=keys)), NARROW) as user:
        await user.press("x")
        await user.sees("x Details", "16 GPUs in partition gpu")
        assert "b Script" not in user.screen_text
        await user.press("l")
        await user.sees("Cancel job 107?")
        await user.press("n", "b")
        await user.sees("Partitions")
        assert [notice.message for notice in user.app._notifications] == []


async def test_the_script_is_shown_as_it_was_submitted_and_the_plan_beside_it(sandbox, tmp_path):
    script = tmp_path / "by-hand.sh"
    script.write_text(f"#!/bin/bash\n#SBATCH --hold\nexport HF_TOKEN={TOKEN}\necho '[/x] as submitted'\n")
    slurm("sbatch", str(script))
    script.write_text("edited since")
    clusterq_json("submit", "-J", "planned", "--launcher", "srun", "--", "echo", "hello")
    async with using() as user:
        await user.sees("planned", "by-hand.sh")
        await user.press("slash", *"planned", "enter", "enter", "b")
        await user.sees("#SBATCH --job-name=planned")
        await user.press("t")
        await user.sees('command = ["echo", "hello"]')
        await user.press("escape", "escape", "escape", "slash", *"by-hand", "enter", "enter", "b")
        await user.sees("HF_TOKEN=[hidden]", "echo '[/x] as submitted'")
        await user.press("y")
        assert "as submitted" in user.app.clipboard
        assert TOKEN not in user.app.clipboard


async def test_why_turns_the_screen_to_an_arrays_failed_task_while_another_runs(sandbox):
    work = "[ $SLURM_ARRAY_TASK_ID = 1 ] && sleep 600; echo 'ValueError: the second task'; exit 1"
    job = slurm("sbatch", "--parsable", "-J", "sweep", "--array=1-2", "--wrap", work)
    wait_for_state(f"{job}_1", "RUNNING")
    wait_for_state(f"{job}_2", "FAILED")
    async with using() as user:
        await user.sees("1 failed, 1 running")
        await user.press("d")
        await user.sees(f"Job {job}_2  ✗ failed", "Of its 2 tasks")
        await user.press("l")
        await user.sees("ValueError: the second task", "following")


async def test_a_text_that_fits_without_a_scrollbar_gets_none():
    async with using(ClusterqApp(FixedSources()), NARROW) as user:
        await user.press("i")
        await user.sees("16 GPUs in partition gpu")
        tab = user.app.screen.tab
        tab.show("line\n" * 50)
        await user.until(lambda: tab.pane.show_vertical_scrollbar and tab.pane.outer_size == tab.size)
        width, height = tab.pane.size
        # Beside a scrollbar, each of these would take two lines.
        tab.show("\n".join(["x" * width] * (height - 1) + ["The remedy"]))
        await user.sees("The remedy")
        await user.until(lambda: not tab.pane.show_vertical_scrollbar)
