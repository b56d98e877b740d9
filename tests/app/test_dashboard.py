"""A job's dashboard and the tabs that follow its files, for each state and kind of job."""

import math
import os
import random
import time

import pytest

from clusterq.app.application import ClusterqApp
from clusterq.app.job.panes.cells import Cell, CellGrid, NodeCells, gpu_colour
from clusterq.app.themes import LIGHT
from clusterq.app.widgets.spans import width_of
from clusterq.views.plot import short_number, smoothed
from support.app import NARROW, WIDE, using
from support.app_data import FixedSources, job
from support.cluster import clusterq_json, slurm, wait_for_state
from support.dashboard import OneJob, training_job, training_log
from support.samples import write_samples

TOKEN = "hf_" + "aB3dE6gH9j" * 3 + "kLmN"


def opened(tracked, size=WIDE):
    return using(ClusterqApp(OneJob(tracked)), size)


@pytest.mark.parametrize("size", [NARROW, WIDE], ids=["narrow", "wide"])
async def test_a_training_job_shows_all_at_once_and_follows_its_log(tmp_path, size):
    async with opened(training_job(tmp_path), size) as user:
        await user.press("enter")
        await user.sees(
            "40% 400/1,000", "to spare", "─ loss ─", "tokens/s", "16 GPUs on 2 nodes", "step 400/"
        )
        with (tmp_path / "job.log").open("a") as log:
            log.write("".join(f"step {step}/1000 | loss nan\n" for step in range(401, 411)))
        await user.sees("loss-not-finite", "410/1,000", "16 GPUs", "step 410/")
        assert user.screen_text.splitlines()[-2].startswith("╰")


async def test_on_a_short_screen_a_bad_loss_keeps_its_curve(tmp_path):
    tracked = training_job(tmp_path)
    with (tmp_path / "job.log").open("a") as log:
        log.write("".join(f"step {step}/1000 | loss {1.5 ** (step - 400)}\n" for step in range(401, 441)))
    async with opened(tracked, (80, 21)) as user:
        await user.press("enter")
        await user.sees("loss-diverged", "─ loss ─")
        assert "loss-spike" not in user.screen_text


async def test_a_job_that_will_not_fit_its_limit_says_by_how_much(tmp_path):
    async with opened(training_job(tmp_path, time_limit=7200)) as user:
        await user.press("enter")
        await user.sees("1h45m short", "will-time-out", "time is up at")


@pytest.mark.parametrize("nodes", [1, 2, 5, 16, 64, 256])
@pytest.mark.parametrize(("width", "max_lines"), [(76, 4), (156, 15)])
def test_every_gpu_has_a_cell_within_the_room(nodes, width, max_lines):
    cells = [Cell(f"GPU {index}", 95, "61/80 GiB") for index in range(8)]
    grid = CellGrid([NodeCells(f"node-{number}", cells) for number in range(nodes)], gpu_colour, width)
    lines, _ = grid.lines(max_lines)
    assert len(lines) <= max_lines
    assert max(map(width_of, lines)) <= width
    text = "".join(text for line in lines for text, _ in line)
    assert text.count("95") + text.count("■") + 8 * text.count("⣿") == 8 * nodes


async def test_metrics_are_chosen_zoomed_moved_scaled_and_smoothed(tmp_path):
    async with opened(training_job(tmp_path), NARROW) as user:
        await user.press("enter", "m")
        await user.sees("─ loss ─", "─ lr ─", "1 of 5")
        await user.press("G")
        await user.sees("─ eval_loss ─", "5 of 5")
        await user.press("g", "enter", "plus", "plus")
        await user.sees("zoom 4x", " 301 ", " 400 ")
        assert "─ lr ─" not in user.screen_text
        await user.press("left", "L", "s")
        await user.sees("zoom 4x · log scale · smoothing 0.6", " 251 ", " 350 ")
        await user.press("minus", "minus")
        await user.sees(" 1 ", " 400 ")


async def test_damaged_files_end_no_tab(tmp_path):
    tracked = training_job(tmp_path, nodes=4)
    noise = random.Random(0)
    for path in sorted((tmp_path / "resources").iterdir())[2:]:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2] + noise.randbytes(300))
    (tmp_path / "plan.toml").write_text("resources = 3\n[runtime]\nenv = [")
    (tmp_path / "job.log").write_text(training_log(20) + "step 21/1000 | loss 1e308 | lr -1e308\nstep 22/10")
    async with opened(tracked) as user:
        await user.press("enter")
        await user.sees("8 GPUs on 1 node", "no sample from 3 of 4 nodes", "─ loss ─")
        for key, text in (("m", "─ lr ─"), ("L", "log scale"), ("U", "Nodes"), ("i", "Request")):
            await user.press(key)
            await user.sees(text)
        for size in ((20, 8), WIDE):
            await user.press("p")
            await user.pilot.resize_terminal(*size)
            assert "cannot be drawn" not in user.screen_text


async def test_details_hold_the_command_and_no_secret(tmp_path):
    tracked = training_job(tmp_path, restarts=2)
    variables = f'NCCL_DEBUG = "INFO"\nDB_PASSWORD = "hunter2"\nOTHER = "{TOKEN}"'
    plan = f'command = ["train.py", "[/x] y", "--token={TOKEN}"]\n[runtime.env]\n{variables}'
    (tmp_path / "plan.toml").write_text(plan)
    async with opened(tracked) as user:
        await user.press("i")
        await user.sees("train.py '[/x] y'", "NCCL_DEBUG", "INFO", "DB_PASSWORD", "requeued 2 times")
        assert "hunter2" not in user.screen_text
        assert TOKEN[:10] not in user.screen_text


async def test_a_waiting_job_says_why_and_when_and_drops_both_once_it_runs(tmp_path):
    running = training_job(tmp_path)
    waiting = running.job._replace(state="PENDING", reason="Resources", started=time.time() + 4000, elapsed=0)
    (tmp_path / "job.log").rename(tmp_path / "later.log")
    (tmp_path / "job.sbatch").write_text("#SBATCH --nodes=2\n")
    async with opened(running._replace(job=waiting), WIDE) as user:
        await user.press("enter")
        await user.sees(
            "starts in about 1h06m",
            "Why it waits",
            "Request",
            "4 of 23",
            "In line in gpu",
            "#SBATCH --nodes=2",
        )
        assert "Log ─" not in user.screen_text
        (tmp_path / "later.log").rename(tmp_path / "job.log")
        user.app.sources.tracked = running
        await user.refreshes_until(lambda: "step 400/" in user.screen_text and "Progress" in user.screen_text)
        assert "waits" not in user.screen_text


async def test_an_arrays_tasks_are_stepped_through(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    states = {"7_1": "RUNNING", "7_2": "COMPLETED", "7_[3-9]": "PENDING"}
    tasks = [job(job_id, state=state) for job_id, state in states.items()]
    async with using(ClusterqApp(FixedSources(tasks)), NARROW) as user:
        await user.press("enter")
        await user.sees("Job 7_1", "1 running", "1 completed", "7 pending")
        await user.press("right_square_bracket")
        await user.sees("Job 7_2")
        await user.press("right_square_bracket")
        await user.sees("Job 7_[3-9]", "In the queue")


async def test_a_job_that_clusterq_did_not_launch_is_sampled_on_one_key(sandbox):
    job_id = slurm("sbatch", "--parsable", "--wrap", "sleep 600")
    wait_for_state(job_id, "RUNNING")
    async with using(ClusterqApp(open_job=job_id)) as user:
        await user.sees("No agent samples this job")
        await user.press("s")
        await user.sees("CPU on 1 node", "s samples again")


async def test_a_failed_job_shows_its_cause(tmp_path):
    tracked = training_job(tmp_path, state="FAILED", exit_status=1)
    with (tmp_path / "job.log").open("a") as log:
        log.write("[rank1]:RuntimeError: CUDA error: uncorrectable ECC error encountered\n")
    async with opened(tracked) as user:
        await user.press("enter")
        await user.sees("Why it ended", "gpu-hardware", "Efficiency")
        assert "to go" not in user.screen_text


async def test_one_key_adopts_what_to_ask_for_next_time(sandbox):
    flags = ("--mem", "60G", "--time", "4:00:00", "--launcher", "srun", "--no-agent")
    submitted = clusterq_json("submit", *flags, "--", "true")
    wait_for_state(submitted["job_id"], "COMPLETED")
    write_samples(submitted["run_dir"], nodes=1, gpus=0, seconds=600)
    async with using(ClusterqApp(open_job=submitted["job_id"])) as user:
        await user.sees("Efficiency", "a asks for that next time")
        changes = user.app.screen.live.reading.advice.changes
        await user.press("a")
        await user.sees("#SBATCH", *map(str, changes.values()))


def test_numbers_are_short_and_an_average_starts_at_the_first_value():
    numbers = (0, 0.03124, 3e-5, 999.6, 41872, -2.5e9, math.nan)
    assert [short_number(number) for number in numbers] == [
        "0",
        "0.0312",
        "3e-5",
        "1k",
        "41.9k",
        "-2.5G",
        "nan",
    ]
    assert smoothed([(0, 4), (1, math.inf), (2, 1)], 0.5) == [(0, 4), (2, 2)]


async def test_a_change_of_theme_repaints_the_boxes(tmp_path):
    def backgrounds():
        strips = user.app.screen._compositor.render_strips()[3:-1]
        return {segment.style.bgcolor.triplet.hex for strip in strips for segment in strip}

    async with opened(training_job(tmp_path, gpus=1)) as user:
        await user.press("enter")
        await user.sees("2 GPUs on 2 nodes")
        user.app.theme = LIGHT.name
        await user.until(lambda: backgrounds() == {LIGHT.background})


async def test_why_tells_of_a_silence_that_is_no_alert_yet(tmp_path):
    tracked = training_job(tmp_path)
    os.utime(tmp_path / "job.log", (time.time() - 60,) * 2)
    async with opened(tracked) as user:
        await user.sees("107")
        await user.press("d")
        await user.sees("It is running, and has printed nothing for")
        assert "no sign of trouble" not in user.screen_text
