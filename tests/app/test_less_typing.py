"""Launch saves keys: the last job, completed paths, and long values in full."""

import threading
from pathlib import Path

from clusterq.app.launch import path_completion
from clusterq.app.launch.path_completion import PathCompleter
from support.app import NARROW, fill, go_to_field, submitted_job, using
from support.cluster import job_field, slurm, submit_shell, wait_for_state

ARGUMENTS = [f"--option-{number}=value-{number}" for number in range(12)]


async def test_the_last_job_is_launched_again_in_four_keys_from_a_cold_start(sandbox):
    # The list opens on another job, which still waits.
    slurm("sbatch", "--hold", "--wrap=true")
    first = submit_shell("echo again", "-Jfavourite", "-t7")
    wait_for_state(first["job_id"], "COMPLETED")
    keys = [
        ("2", "Run a command", "e last job"),
        ("e", "echo again"),
        ("s", "Submit favourite?"),
        ("y", "[rank 0] again"),
    ]
    assert len(keys) <= 5
    async with using() as user:
        await user.sees("favourite")
        for key, *shown in keys:
            await user.press(key)
            await user.sees(*shown)
        second = await submitted_job(user)
        assert (second != first["job_id"], job_field(second, "TimeLimit")) == (True, "7:00")

        # Under the form stand the past runs, and any of them is two keys away.
        await user.press("2")
        await user.sees(f"job {second} favourite", f"job {first['job_id']} favourite")
        await user.press("tab", "G", "g", "j", "enter")
        await user.sees(f"job {first['job_id']} again")


async def test_a_command_is_completed_and_shown_whole_and_a_fix_names_its_field(sandbox):
    Path("configs").mkdir()
    for name in ("train.py", "configs/small one.yaml", "configs/large.yaml"):
        Path(name).touch()
    async with using(size=NARROW) as user:
        await user.until(lambda: user.app.cluster.value)
        await user.press("2")
        await user.sees("s submit")
        assert "last job" not in user.screen_text
        await user.press("enter", *"comm", "enter")
        await user.press(*"tr", "tab", *" --config=c", "tab")
        await user.sees("large.yaml  small one.yaml")
        await user.press("tab", "s", "tab")
        assert user.app.focused.value == r"train.py --config=configs/small\ one.yaml"
        await user.type(" " + " ".join(ARGUMENTS))
        await user.sees(*ARGUMENTS)
        await user.press("tab")
        await user.sees("train.py", *ARGUMENTS)
        fields = user.app.screen.fields
        assert fields.rows[fields.cursor - 1].key == "command" != fields.current.key
        # Were the next field not open, these would submit and load.
        await user.press(*"sl")
        assert user.app.focused.value == "sl"
        await user.press("escape")

        await fill(user, "resources.nodes", "1")
        await fill(user, "resources.gpus_per_node", "1")
        await fill(user, "resources.gpus", "3")
        await fill(user, "launch.launcher", "srun")
        await user.sees("GPUs per node      3")
        await fill(user, "resources.partition", "gpu")
        await user.sees("“GPUs in all” 2 or 4.")

        # A field behind "more" comes into sight when a finding names it.
        assert user.app.screen.fields.index_of("runtime.setup") is None
        go_to_field(user, "command")
        await user.press("enter", "home", *"cd ", "enter")
        await user.until(lambda: user.app.screen.fields.index_of("runtime.setup"))


async def test_a_folder_that_hangs_holds_nothing_up(tmp_path, monkeypatch):
    answers, asked = threading.Event(), []
    monkeypatch.setattr(
        path_completion, "_names_in", lambda _, folder: asked.append(folder) or (answers.wait() and ["late"])
    )
    paths = PathCompleter()
    for number in range(20):
        assert (await paths.complete(f"/nfs/{number // 2}/l", seconds=0)).text is None
    answers.set()
    assert (await paths.complete("/nfs/0/l", seconds=60)).text == "/nfs/0/late"
    assert len(asked) <= 4


async def test_what_is_completed(tmp_path):
    for name in ("run-a1", "run-a2", "run", ".hidden", "bad\x1bname"):
        (tmp_path / name).touch()
    paths = PathCompleter()
    paths.folder = str(tmp_path)
    completed = {"run-": "run-a", "run-a": "run-a1", "run": None, ".h": ".hidden", "bad": None, "no/\0": None}
    assert {typed: (await paths.complete(typed, 60)).text for typed in completed} == completed
