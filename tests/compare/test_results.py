"""A comparison's figures, their order, and their export."""

import csv
import io
import json
import math

import pytest
from rich.console import Console

from clusterq.base.errors import BadInput
from clusterq.base.spreadsheet import number_or_text, write_csv
from clusterq.runs.attempts import time_run
from clusterq.runs.tracking import TrackedJob
from clusterq.services.compare import export
from clusterq.services.compare.columns import column_named, in_order, matching, winners
from clusterq.services.compare.series import SeriesBook
from clusterq.slurm.jobs import Job
from clusterq.views.compare import plots
from support.cluster import clusterq_json
from support.compared import compared, ended_run, quantization, sweep_runs, tracked_jobs, training_log


def order(comparison, name, **options):
    return [
        int(run.tracked.job.id) for run in in_order(comparison, column_named(comparison, name), **options)
    ]


@pytest.fixture
def four():
    def run(job_id, rate, values):
        log = "".join(
            f"step {step} loss {loss} acc {acc} lr 0.5\n" for step, (loss, acc) in enumerate(values, 1)
        )
        return ended_run(job_id, {"command": ["t.py", "--lr", rate]}, log)

    return compared(
        run(8, "1e-2", [(3, 0.1), (0.5, 0.2), ("nan", 0.1)]),
        run(9, "3e-4", [(3, 0.1), (1, 0.9), (2, 0.8)]),
        run(10, "0.001", [(3, 0.1), (2, 0.2), (1.5, 0.3)]),
        run(11, "1e-4", []),
    )


def test_the_best_is_low_or_high_as_the_metric_asks_and_broken_runs_come_last(four):
    assert order(four, "loss") == [10, 9, 8, 11]
    assert order(four, "loss", reverse=True) == [9, 10, 8, 11]
    assert order(four, "loss.best") == [8, 9, 10, 11]
    assert order(four, "acc") == [9, 10, 8, 11]
    assert winners(four, column_named(four, "acc")) == {four.runs[1].key}
    assert not winners(four, column_named(four, "lr.last"))


def test_parameters_and_ids_sort_and_match_as_numbers(four):
    assert order(four, "lr") == [11, 9, 10, 8]
    assert order(four, "job") == [8, 9, 10, 11]
    assert [run.tracked.job.id for run in matching(four.runs, "lr=1e-3,0.01 !id:8")] == ["10"]
    with pytest.raises(BadInput, match="no column named los"):
        column_named(four, "los")


def test_json_has_no_nan(four):
    runs = json.loads(json.dumps(export.as_json(four, four.runs, four.metrics), allow_nan=False))["runs"]
    assert (runs[0]["metrics"]["loss"], runs[0]["not_finite"]) == (None, ["loss"])
    assert runs[1]["metrics"] == {"loss": 2, "acc": 0.8, "lr": 0.5}
    assert runs[1]["best"] == {"loss": 1, "acc": 0.9}
    assert runs[3]["metrics"] == {}


def test_csv_keeps_a_parameter_apart_from_the_metric_of_its_name(four):
    export.as_csv(text := io.StringIO(), four, four.runs, four.metrics)
    row = list(csv.DictReader(io.StringIO(text.getvalue())))[1]
    assert (row["job_id"], row["lr"], row["lr.last"], row["loss.best"]) == ("9", "3e-4", "0.5", "1.0")


def cell_of(value):
    write_csv(text := io.StringIO(), [[value, "end"]])
    return next(csv.reader([text.getvalue()]))[0]


def test_csv_cells():
    guarded = [
        *(
            "=1+1",
            " =A1",
            "+3",
            "-x",
            "@SUM(A1)",
            "-2+3",
            "007",
            "12_3",
            "12+1",
            "1.10",
            "3/4",
            "1-2",
        ),
        *("2026-01-05", "1:30", "50%", "true", "MAR1", "12345678901234567890", "1e400", "#N/A", "'a", "1,5"),
    ]
    assert [cell_of(number_or_text(text)) for text in guarded] == [f"'{text}" for text in guarded]
    plain = [
        "-3",
        "-0.5",
        "1e-4",
        "-1e-4",
        "0",
        "0.10",
        "42",
        "adamw",
        "a=b",
        "7b",
        "runs/1",
        "größe",
        'a,"b"',
    ]
    assert [cell_of(number_or_text(text)) for text in plain] == plain
    assert [cell_of(value) for value in (-0.25, -math.inf, math.nan, None)] == ["-0.25", "'-inf", "nan", ""]
    assert cell_of("a;=1") == "a;'=1"
    assert cell_of("1234e56") == "'1234e56"


def test_many_runs_are_skimmed_to_the_same_figures_as_a_few():
    runs = [ended_run(number, log=training_log(number * 1e-5, number, steps=60)) for number in range(1, 51)]
    for skimmed, parsed in zip(compared(*runs).runs[::10], compared(*runs[::10]).runs, strict=True):
        assert skimmed.scores["loss"].points < parsed.scores["loss"].points == 60
        assert {name: score[:2] for name, score in skimmed.scores.items()} == {
            name: score[:2] for name, score in parsed.scores.items()
        }


def test_a_result_that_is_printed_once_counts():
    found = compared(ended_run(1, log="workers: 4\n0: accuracy: 0.93\n"), ended_run(2, log="accuracy=0.95"))
    assert [{name: score.last for name, score in run.scores.items()} for run in found.runs] == [
        {"accuracy": 0.93},
        {"accuracy": 0.95},
    ]
    assert order(found, found.headline[0]) == [2, 1]


def test_a_large_sweep_gives_the_same_from_several_processes():
    runs = [ended_run(number, log=f"step 1 loss 9\nstep 2 loss {number}\n") for number in range(1, 111)]
    rows = clusterq_json("compare", *(run.folder for run in runs), "--reverse")["runs"]
    assert [row["metrics"]["loss"] for row in rows] == list(range(110, 0, -1))


@pytest.mark.parametrize("count", [2, 45], ids=["parsed", "skimmed"])
def test_the_user_says_whether_low_or_high_is_best(count):
    def log(peak):
        values = [*range(10, 20), peak, *range(10, 20)]
        return "".join(f"step {step} loss {value} fitness {value}.5\n" for step, value in enumerate(values))

    folders = [ended_run(number, log=log(20 + number)).folder for number in range(1, count + 1)]
    found = clusterq_json("compare", *folders, "--goal=loss=max", "--goal=fitness=max", "--sort=fitness.best")
    assert found["goals"] == {"loss": "max", "fitness": "max"}
    assert found["runs"][0]["best"] == {"loss": 20 + count, "fitness": 20.5 + count}


def test_a_best_that_has_no_direction_asks_for_one(four):
    with pytest.raises(BadInput, match="does not tell whether low or high"):
        column_named(four, "lr.best")


def test_a_training_runs_kl_is_not_a_quantizations():
    found = compared(ended_run(1, log="step 1 reward 0.1 kl 0.0\nstep 2 reward 0.5 kl 0.2\n"))
    assert (found.headline, found.goal_for("kl")) == (["reward"], None)


def test_a_plans_own_pattern_counts_among_many_runs():
    plan = {"command": ["t.py"], "launch": {"metric_patterns": [r"@(?P<step>\d+)~(?P<loss>[\d.]+)"]}}
    runs = [ended_run(number, log=f"step 1 loss 9\nstep 2 loss {number}\n") for number in range(1, 41)]
    runs += [ended_run(number, plan, f"@1~9\n@2~{number}\n") for number in range(41, 46)]
    assert [run.scores["loss"].last for run in compared(*runs).runs] == list(range(1, 46))


def test_time_counts_every_attempt_and_says_when_one_is_missing():
    def attempt(restarts, seconds):
        return {"job_id": "1", "status": 0, "restarts": restarts, "started": 50, "time": 50 + seconds}

    earlier = f"{json.dumps(attempt(0, 1800))}\n{json.dumps(attempt(1, 1700))}\n"
    whole = ended_run(1, gpus=4, files={"exit.json.earlier": earlier, "exit.json": attempt(2, 100)})
    cut = ended_run(2, files={"exit.json.earlier": earlier[:-20], "exit.json": attempt(2, 100)})
    old = ended_run(3, files={"exit.json": {"job_id": "3", "status": 0, "time": 9}})
    runs = compared(whole, cut, old).runs
    assert [run.time for run in runs] == [(3600, True), (1900, False), (None, False)]
    assert (runs[0].gpu_hours, runs[2].gpu_hours) == (4, None)

    running = Job("1", "1", "train", "me", "gpu", "RUNNING", elapsed=40, restarts=2)
    assert time_run(TrackedJob(running, whole, "squeue")) == (3540, True)
    assert time_run(TrackedJob(running, None, "squeue")) == (40, False)
    assert time_run(TrackedJob(running, None, "squeue"), running._replace(earlier_elapsed=7)) == (47, True)


def test_quality_that_was_measured_on_other_text_or_sources_is_ranked_apart():
    found = compared(
        quantization(1, "fp8", 800, 0.02),
        quantization(2, "fp8", 800, 0.001, dataset="wikitext"),
        quantization(3, "w8a8", 810, 0.01),
        quantization(4, "fp8", 80, 0.0001, model="/models/small"),
        quantization(5, "fp8", 800, 0.0002, seed=1),
        quantization(6, "w4a16", 400, 0.1, dataset="wikitext", seed=1),
    )
    assert order(found, "kl") == [3, 1, 2, 6, 4, 5]
    assert order(found, "size")[:2] == [4, 6]
    assert winners(found, column_named(found, "kl")) == {found.runs[2].key, found.runs[1].key}
    assert "ranked by itself" in found.notes[0]
    assert found.runs[0].params == {"model": "/models/m", "recipe": "fp8"}


def test_an_evaluations_scores_are_metrics():
    scores = {"scores": [{"task": "arc", "metric": "acc", "source": 0.6, "export": 0.58}]}
    run = ended_run(1, {"evaluate": {"model": "m"}}, files={"evaluation.json": scores}, workload="evaluate")
    assert compared(run).runs[0].scores["arc/acc"].last == 0.58


@pytest.mark.parametrize(
    "content", ["", '{"format": 1, "exp', "[1]", '{"format": 1, "quality": 7, "scores": 7}']
)
def test_a_damaged_run_costs_only_its_own_figures(content):
    good, bad = quantization(1, "fp8", 800, 0.02), quantization(2, "w4a16", 400, 0.1)
    for name in ("report.json", "plan.toml", "exit.json", "exit.json.earlier", "code.json"):
        (bad.folder / name).write_text(content)
    found = compared(good, bad)
    assert [list(run.scores)[:1] for run in found.runs] == [["size_bytes"], []]
    assert "damaged" in found.notes[0]


def drawn(renderable):
    console = Console(width=70, file=io.StringIO())
    console.print(renderable)
    return console.file.getvalue()


def test_each_curve_has_its_letter_and_an_explosion_does_not_flatten_the_rest():
    runs = sweep_runs()[2:]
    book, found = SeriesBook(), compared(*runs)
    traces = [
        plots.Trace(letter, run, book.for_plot(tracked).points)
        for letter, run, tracked in zip("ABCDEF", found.runs, tracked_jobs(runs), strict=True)
    ]
    drawing = plots.curves_plot(traces, "loss", 12, plots.PlotOptions())
    picture = drawn(drawing.plot)
    assert all(letter in picture for letter in "ABCDEF")
    assert "cut off" in drawing.note
    assert float(picture.partition("┤")[0]) < 11
