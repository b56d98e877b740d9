"""The job list's progress, loss and alerts, and its columns."""

import math

import pytest

from clusterq.app.application import ClusterqApp
from clusterq.app.jobs import vitals_watch
from clusterq.app.jobs.cells import JobCells
from clusterq.app.jobs.columns import COLUMNS, column_widths
from clusterq.app.jobs.feed import QueueSnapshot
from clusterq.app.jobs.rows import foremost, in_order
from clusterq.app.settings import load_settings, settings_path
from clusterq.app.wording import where_or_why
from clusterq.services.vitals import Vitals
from clusterq.telemetry.alerts import Alert
from clusterq.views.meters import sparkline
from support.app import NARROW, using
from support.app_data import JOBS, NOW, FixedSources, job, rows
from support.cluster import clusterq, clusterq_json, slurm

TRAINING = """
for step in $(seq 40); do echo "step $step/100 loss $((90 - step)).5"; done
until [ -e diverge ]; do sleep .1; done
for step in $(seq 41 50); do echo "step $step/100 loss nan"; done
sleep 600
"""


class Watched(FixedSources):
    def __init__(self, jobs, troubled=()):
        super().__init__(jobs)
        self.read, self.passed_on, self._troubled = [], [], troubled

    def vitals(self, tracked):
        self.read.append(tracked.job.id)
        alert = Alert("rank-stuck", f"Rank 3 has not moved for {len(self.read)} s.", rank=3)
        return Vitals(alerts=[alert] if tracked.job.id in self._troubled else [])

    def pass_on(self, tracked, alerts):
        self.passed_on.append(tracked.job.id)
        return []


@pytest.fixture
def no_pauses(monkeypatch):
    for name in ("_IN_SIGHT_SECONDS", "_OUT_OF_SIGHT_SECONDS", "_TICK_SECONDS"):
        monkeypatch.setattr(vitals_watch, name, 0.1)


async def test_a_plain_log_gives_progress_a_loss_and_an_alert(sandbox, tmp_path, no_pauses):
    job_id = slurm("sbatch", "--parsable", "-J", "plain", "--wrap", TRAINING)
    async with using() as user:
        await user.refreshes_until(lambda: "● running" in user.screen_text)
        await user.sees(" 40%", "▇", "Loss 50.5")
        (tmp_path / "diverge").touch()
        await user.is_told(f"Job {job_id} (plain): ")
        await user.sees(f"▲ {job_id}", "loss NaN", "1 with alerts")
    (listed,) = clusterq_json("jobs", "--active")
    assert (listed["progress"]["step"], listed["progress"]["total"]) == (50, 100)
    assert [alert["kind"] for alert in listed["alerts"]] == ["loss-not-finite"]
    printed = clusterq("jobs", "--active")
    assert f"Job {job_id}: step 50 of 100" in printed.stderr
    assert f"warning: Job {job_id}: " in printed.stderr


async def test_only_rows_in_sight_and_running_jobs_are_read_and_an_alert_is_told_once(no_pauses):
    ended = [job(str(number), state="COMPLETED", elapsed=9) for number in range(1000, 3000)]
    others = [job("7", user="ada", elapsed=9), job("8", state="PENDING")]
    sources = Watched([*ended, *others, job("9_1", elapsed=9), job("9_2", elapsed=9)], troubled=["9_2"])
    async with using(ClusterqApp(sources), NARROW) as user:
        await user.sees("1 stuck · 2 run")
        await user.until(lambda: sources.read.count("9_2") > 3 and "2990" in sources.read)
        assert ["Job 9_2 (train): Rank 3" in note.message for note in user.app._notifications] == [True]
    assert sources.passed_on == ["9_2"]
    read_once = [job_id for job_id in sources.read if not job_id.startswith("9_")]
    assert len(set(read_once)) == len(read_once)
    assert min(map(int, read_once)) > 2975


async def test_alerts_on_a_whole_sweep_are_counted():
    ids = [f"9_{task}" for task in range(10)]
    async with using(ClusterqApp(Watched([job(each, elapsed=9) for each in ids], troubled=ids))) as user:
        await user.is_told("6 more alerts")


async def test_a_folded_row_keeps_the_alerts_of_more_ended_tasks_than_are_remembered(no_pauses, monkeypatch):
    monkeypatch.setattr(vitals_watch, "_REMEMBERED_ENDED_JOBS", 2)
    tasks = [job(f"9_{task}", state="COMPLETED", elapsed=9) for task in range(20)]
    sources = Watched([*tasks, job("9_20", state="FAILED", elapsed=9)], troubled=["9_1", "9_3"])
    async with using(ClusterqApp(sources)) as user:
        await user.until(lambda: len(set(sources.read)) == 21)
        user.app.polling.vitals.take_queue(user.app.queue.value)
        await user.press("o")
        await user.sees("2 stuck · 1 failed")
    assert sources.read.count("9_3") == 1


@pytest.mark.parametrize(
    ("state", "offered", "left_out"),
    [
        ("PENDING", ["d why", "E edit"], ["shell"]),
        ("RUNNING", ["c cancel", "! shell"], ["edit", "fold"]),
        ("FAILED", ["d why", "e resubmit"], ["cancel", "shell", "edit"]),
    ],
)
async def test_a_narrow_footer_has_the_keys_that_suit_the_job(state, offered, left_out):
    async with using(ClusterqApp(Watched([job("9", state=state)])), NARROW) as user:
        await user.sees(*offered)
        assert not [word for word in left_out if word in user.screen_text]


async def test_columns_are_chosen_in_the_app_and_kept():
    settings_path().parent.mkdir(parents=True)
    settings_path().write_text('# mine\n[keys]\n"job.cancel" = "x"\n')
    async with using(ClusterqApp(FixedSources(), load_settings()), NARROW) as user:
        await user.sees("WHERE OR WHY")
        await user.press("C", "space", "j", "j", "j", "space", "K", "escape")
        await user.until(lambda: load_settings().columns)
        await user.sees("PARTITION  STATE")
    settings = load_settings()
    assert (settings.columns[:2], settings.keys) == (("partition", "state"), {"job.cancel": "x"})
    async with using(ClusterqApp(FixedSources(), settings), NARROW) as user:
        await user.sees("PARTITION  STATE")
        await user.press("C", "d")
        await user.until(lambda: load_settings().columns is None)
    assert "# mine" in settings_path().read_text()


@pytest.mark.parametrize("chosen", [None, list(COLUMNS)], ids=["usual", "all"])
def test_the_columns_never_overflow_and_the_main_ones_are_always_there(chosen):
    queue = QueueSnapshot(rows(job("12345678")))
    for width in range(77, 260):
        widths = column_widths(queue, chosen, width)
        assert 14 + sum(cells + 2 for cells in widths.values()) <= width
        assert {"name", "state", "time", "where"} <= widths.keys()
    assert {"progress", "loss"} <= column_widths(queue, None, 77).keys()
    assert list(widths) == (chosen or [name for name in COLUMNS if name in widths])


def test_the_first_paint_has_the_rows_that_the_list_begins_with():
    jobs = [*JOBS, *(job(str(number), state="PENDING") for number in range(90, 1010, 20) if number != 110)]
    first, whole = in_order(rows(*foremost(jobs, 10)), "state"), in_order(rows(*jobs), "state")
    # Two of the ten jobs are tasks of one array.
    assert first == whole[:9]


def test_a_sparkline_shows_the_course_and_what_is_not_finite():
    assert sparkline(list(enumerate([4, 4, 2, 2, 1, 1, 1, math.nan])), 4) == "▇▃▁!"
    assert sparkline([(5, 1.0)], 4) == "▄"


def test_what_a_job_once_waited_for_is_not_shown():
    assert where_or_why(job("1", state="CANCELLED", reason="Resources"), NOW) == ""


def test_tasks_that_were_cancelled_are_not_done():
    (row,) = rows(
        job("7_0", state="COMPLETED"), job("7_1", state="FAILED"), job("7_[2-3]", state="CANCELLED")
    )
    assert JobCells(0).progress(row, 4)[0][0] == " 25%"
