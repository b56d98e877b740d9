"""Each screen, compared with a stored picture. `pytest tests/app/test_pictures.py --snapshot-update` renews them."""

import json
import time
from pathlib import Path

import pytest

from clusterq.app.application import ClusterqApp
from clusterq.app.settings import Settings
from clusterq.app.themes import LIGHT
from clusterq.plan.profile import user_profile_path
from clusterq.runs.record import Run
from clusterq.runs.tracking import TrackedJob
from support.app import NARROW, WIDE, User
from support.app_data import JOBS, NOW, FixedSources

LOG = (
    "clusterq: ranks 0-1 on h100-01\n[rank0]:loading\n[rank1]:loading\n[rank2]:loading\n"
    "[rank1]:\x1b[33mwarning\x1b[0m: [bold]not markup[/x]\n[rank0]:step 1\tloss 2.31\n[rank0]:\r 10%\r 64%"
)


@pytest.fixture(autouse=True)
def same_everywhere(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        patch.delenv("NO_COLOR", raising=False)
        patch.chdir(tmp_path)
        time.tzset()
        Path("work").mkdir()
        Path("work/slurm-107.out").write_text(LOG)
        yield
    time.tzset()


@pytest.fixture
def picture(snap_compare):
    def compare(size, *steps, app=None):
        """A step is a tuple of keys, text to wait for, or something to await."""

        async def act(pilot):
            user = User(pilot)
            await user.sees("example")
            for step in steps:
                if isinstance(step, tuple):
                    await user.press(*step)
                else:
                    await (user.sees(step) if isinstance(step, str) else step(user))
            await pilot.pause()

        assert snap_compare(app or ClusterqApp(FixedSources()), terminal_size=size, run_before=act)

    return compare


def test_jobs_wide(picture):
    picture(WIDE, "]  64%", "Loss 1.43", "41%")


def test_jobs_narrow_with_an_array_unfolded_and_a_question(picture):
    picture(NARROW, "▇", ("j", "z", "k", "space", "space"), "There is no log. ", ("c",), "Cancel 20 jobs?")


def test_jobs_without_colour(picture, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    picture(NARROW, "▇", ("space",), "1 selected", "There is no log yet.")


def test_cluster_wide_and_light(picture):
    app = ClusterqApp(FixedSources(), Settings(LIGHT.name))
    picture(WIDE, ("1",), "h100-40", ("enter", "right", "right"), "Xid 79", "23 Priority", app=app)


def test_cluster_narrow_with_many_nodes(picture):
    picture(NARROW, ("1",), "h100-01: mixed", "23 Priority", app=ClusterqApp(FixedSources(nodes=2000)))


def test_a_node(picture):
    picture(NARROW, ("1",), "h100-01", "23 Priority", ("enter", "enter"), "finetune")


def test_a_jobs_details(picture):
    picture(NARROW, ("i",), "16 GPUs in partition gpu")


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_a_waiting_job(picture, size):
    tracked = TrackedJob(next(job for job in JOBS if job.state == "PENDING"), None, "squeue")
    picture(size, lambda user: user.app.open_job(tracked, "dashboard"), "Why it waits", "4 of 23")


def test_help(picture):
    picture(NARROW, "▇", "]  64%", ("question_mark",), "Filter the list")


@pytest.fixture
def site():
    profile = user_profile_path("default")
    profile.parent.mkdir(parents=True)
    profile.write_text(
        '[runtime]\nvenv = "/opt/venv"\n[launch]\nworkdir = "/project"\n[resources]\naccount = "dev"\n'
    )


def test_launch_wide(picture, site):
    # Short, so that only the script's directives are in the picture.
    picture((160, 28), ("2",), "--cpus-per-task=12")


def test_launch_narrow_with_the_recipes(picture, site):
    picture(
        NARROW,
        ("2",),
        "ptq-MODEL",
        (*"jjjj", "enter", *"awq"),
        "w4a8_awq  ",
        lambda user: user.stops_seeing("nvfp4_default"),
    )


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_a_quantization_with_a_quiet_rank(picture, size):
    folder = Path("work")
    (folder / "events").mkdir()
    for rank in range(4):
        common = {
            "rank": rank,
            "world_size": 4,
            "host": f"h100-0{rank // 2 + 1}",
            "memory_bytes": (30 + rank) << 30,
        }
        progress = {"event": "progress", "phase": "calibrate", "total": 80}
        events = [{"event": "start", "time": NOW - 900}, progress | {"done": 0, "time": NOW - 800}]
        events += [progress | {"done": 30, "time": NOW - 200}]
        events += [{"event": "heartbeat", "time": NOW - 4}] * (rank != 2)
        lines = (json.dumps(common | event) + "\n" for event in events)
        (folder / f"events/rank-{rank}.jsonl").write_text("".join(lines))
    run = Run(folder, "ptq", NOW, "example", "me", "quantize", "job.sbatch", "work", "slurm-107.out")
    tracked = TrackedJob(JOBS[0]._replace(name="ptq-model"), run, "squeue")
    picture(size, lambda user: user.app.open_job(tracked), "No heartbeat", "64%", "following")
