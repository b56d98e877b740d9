"""The Compare screen, by its keys."""

import csv
import re
from pathlib import Path

from clusterq.app.application import ClusterqApp
from clusterq.app.jobs.feed import QueueSnapshot
from clusterq.app.jobs.rows import rows_of
from support.app import NARROW, WIDE, using
from support.app_data import FixedSources
from support.compared import ended_run, quantization, sweep_runs, tracked_jobs


class Listed(FixedSources):
    def __init__(self, jobs):
        super().__init__()
        self.jobs = jobs

    def queue(self):
        return QueueSnapshot(rows_of(self.jobs))


def ids_in_order(user):
    return [run.tracked.job.id for run in user.app.screen.table.rows]


async def compare_all(user):
    await user.sees("My jobs")
    await user.press("ctrl+a", "=")


async def test_a_sweep_is_sorted_filtered_plotted_saved_and_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with using(ClusterqApp(Listed(tracked_jobs(sweep_runs()))), NARROW) as user:
        await compare_all(user)
        await user.sees("train-3fa2c1", "8 runs", "eval_loss▲", "lower is better")
        assert ids_in_order(user)[-1] == "207"

        await user.press("left", "left", "o", "o")
        await user.sees("lr▼")
        assert sorted(ids_in_order(user)[:2]) == ["206", "207"]
        await user.press("m")
        await user.type("acc")
        await user.press("enter")
        await user.sees("higher is better")
        await user.press("slash")
        await user.type("lr=0.001")
        await user.press("enter", "w", "enter")
        await user.is_told("Saved 2 runs")
        assert [row["lr"] for row in csv.DictReader(Path("compare.csv").read_text().splitlines())] == [
            "1e-3"
        ] * 2
        await user.press("w", "enter")
        await user.sees("exists already")
        await user.press("escape", "d")
        await user.sees("From job", "seed: ", "no record of its code")
        await user.press("escape", "enter")
        await user.sees("Log")
        await user.press("escape")
        await user.sees("2 match lr=0.001")
        await user.press("escape", "escape")
        await user.sees("My jobs")


async def test_it_follows_a_run_that_goes_on_and_names_are_no_markup():
    runs = [
        ended_run(number, log="step 1 loss 3\nstep 2 loss 2\n", name=f"run[/{number}]") for number in (1, 2)
    ]
    jobs = [tracked._replace(job=tracked.job._replace(state="RUNNING")) for tracked in tracked_jobs(runs)]
    sources = Listed(jobs)
    async with using(ClusterqApp(sources), WIDE) as user:
        await compare_all(user)
        await user.sees("2 running", "run[/2]", "lower is better")
        with (runs[0].folder / "job.log").open("a") as log:
            log.write("step 3 loss 0.125\n")
        sources.jobs = [tracked_jobs(runs)[0], jobs[1]]
        await user.refreshes_until(lambda: "1 running" in user.screen_text and "*0.125" in user.screen_text)
        assert ids_in_order(user) == ["1", "2"]
        await user.pilot.click("#compared", offset=(user.screen_text.splitlines()[2].index("name"), 1))
        await user.sees("name▲")
        await user.press("b")
        await user.sees("higher is better", "*2")


async def test_quantizations_show_size_against_quality_one_set_at_a_time():
    runs = [
        quantization(1, "fp8", 8 * 2**30, 0.01),
        quantization(2, "w4a16", 4 * 2**30, 0.1),
        quantization(3, "nvfp4", 5 * 2**30, 0.001, dataset="wikitext"),
    ]
    async with using(ClusterqApp(Listed(tracked_jobs(runs))), WIDE) as user:
        await compare_all(user)
        await user.until(lambda: re.search(r"kl against size, set \d of 2", user.screen_text))
        await user.press("i")
        await user.sees("ranked by itself", "wikitext")


async def test_one_job_is_nothing_to_compare():
    async with using(ClusterqApp(Listed(tracked_jobs([ended_run(1)]))), NARROW) as user:
        await user.sees("train")
        await user.press("=")
        await user.is_told("Select the jobs to compare")
