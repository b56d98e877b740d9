"""`usage` without accounting, and the remedies that keep a job's place. The slow tier has it with accounting."""

import shlex
from datetime import datetime

import pytest

from clusterq.services.usage import add_hours, last_months
from clusterq.slurm.allocations import parse_allocations
from clusterq.slurm.requests import moves_jobs
from support.cluster import job_field, slurm, wait_for_state, wait_until
from support.queue import call, call_json, held, request_of


def test_hours_are_split_at_the_ends_of_months():
    def at(*date):
        return int(datetime(*date).timestamp())

    now = at(2026, 2, 1, 3)
    listing = (
        f"1|{at(2025, 12, 31, 22)}|{at(2026, 1, 1, 1)}|10800|a|cpu=8,gres/gpu:h100=2,gres/gpu=2,gres/gpumem=80G\n"
        # The same job after a requeue, suspended for half of the time.
        f"1|{at(2026, 1, 5)}|{at(2026, 1, 5, 2)}|3600|a|gres/gpu=2\n"
        f"2|{at(2026, 1, 31, 23)}|Unknown|14400|b|gres/gpu:a100=1\n"
        f"3|{at(2025, 11, 30)}|{at(2025, 12, 1, 1)}|90000|a|gres/gpu=8\n"
        f"4|{at(2026, 1, 9)}|{at(2026, 1, 10)}|86400|a|cpu=8\n"
        "5|None|Unknown|0|a|\n"
    )
    months = last_months(3, now)
    add_hours(months, parse_allocations(listing, now))
    assert [(month.name, dict(month.hours_by_account), len(month.job_ids)) for month in months] == [
        ("2025-12", {"a": 12}, 2),
        ("2026-01", {"a": 4, "b": 1}, 2),
        ("2026-02", {"b": 3}, 1),
    ]


def test_an_array_counts_in_the_line_only_up_to_its_limit(sandbox):
    blocker = slurm("sbatch", "--parsable", "-N2", "--exclusive", "--wrap=sleep 600")
    wait_for_state(blocker, "RUNNING")
    slurm("sbatch", "--array=1-50%2", "--wrap=true")
    later = slurm("sbatch", "--parsable", "--wrap=true")
    (place,) = call_json("usage", later)["waiting"]
    assert (place["place"], place["in_line"]) == (3, 3)


def test_the_place_in_the_queue_and_a_remedy_that_keeps_it(sandbox):
    blocker = call_json(
        "submit", "--launcher=srun", "--no-agent", "-N2", "--gpus-per-node=2", "--", "sleep", "600"
    )["job_id"]
    wait_for_state(blocker, "RUNNING")
    array = slurm("sbatch", "--parsable", "--array=1-3", "--wrap=true")
    aside = held()["job_id"]
    ours = call_json("submit", "--launcher=srun", "--no-agent", "--", "true")["job_id"]
    too_long = slurm("sbatch", "--parsable", "-t600", "--wrap=true")
    wait_until(
        lambda: (
            job_field(too_long, "Reason") == "PartitionTimeLimit" and job_field(blocker, "TimeUsed") > "0:01"
        )
    )

    report = call_json("usage")
    places = {place["job_id"]: (place["place"], place["in_line"]) for place in report["waiting"]}
    assert places == {f"{array}_[1-3]": (1, 4), ours: (4, 4), aside: (None, 4), too_long: (None, 4)}
    assert report["running"] == {"jobs": 1, "gpus": 4}
    assert (report["fair_share"], report["gpu_hours_source"], len(report["gpu_hours"])) == ([], "runs", 6)
    assert report["gpu_hours"][-1]["gpu_hours"] >= 4 * 2 / 3600 - 1e-4
    assert call_json("usage", f"{array}_3")["waiting"][0]["place"] == 3
    shown = " ".join(call("usage").stdout.split())
    for words in ("4 of 4 in gpu", "keeps no accounts", "04:00:00 a job"):
        assert words in shown
    assert "no place in the queue" in call("usage", blocker, status=2).stderr

    # A job that clusterq did not submit gets its remedy too.
    found = call_json("why", too_long)
    assert found["edit"] == f"clusterq edit {too_long} --time=04:00:00"
    call(*shlex.split(found["edit"])[1:])
    assert request_of(too_long)["time"] == "04:00:00"
    wait_until(lambda: job_field(ours, "Reason") in ("Priority", "Resources"))
    told = call("why", ours).stdout
    assert "Its place in the queue is 4 of" in told
    mended = call_json(*shlex.split(told.splitlines()[-1])[1:])["job_id"]
    assert (mended == ours) == moves_jobs()
    assert wait_for_state(mended, "COMPLETED", "FAILED") == "COMPLETED"
    assert job_field(mended, "NodeList") == "a100-1"


@pytest.mark.parametrize("months", ["0", "soon"])
def test_the_months_are_a_number(months):
    call("usage", "--months", months, status=2)
