"""Ranks, restarts, epochs and evaluations; progress; and logs that grow or are very long."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterq.telemetry.curve import MAX_POINTS
from clusterq.telemetry.metrics_reader import MetricsReader
from support.metrics import metrics_of


def steps_of(series):
    return [step for step, _ in series.points]


def lines(form, steps):
    return "".join(form.format(step) + "\n" for step in steps)


@pytest.mark.parametrize("label", ["{}: ", "[rank{}]:"])
def test_the_lowest_rank_makes_the_curve_and_any_ranks_nan_shows(tmp_path, label):
    said = [(1, 1, 9), (0, 1, 3), (1, 2, 9), (1, 3, 9), (0, 2, 2), (0, 3, 1)]
    text = "".join(f"{label.format(rank)}step {step} loss {loss}\n" for rank, step, loss in said)
    assert metrics_of(tmp_path, text).loss.points == [(1, 3), (2, 2), (3, 1)]
    assert math.isnan(metrics_of(tmp_path, text + f"{label.format(1)}step 3 loss nan\n").loss.last)


def test_ranks_without_labels_give_one_point_a_step(tmp_path):
    found = metrics_of(tmp_path, lines("step {} loss 1.5", [1, 2, 1, 3, 2, 3, 4, 4]))
    assert steps_of(found.loss) == [1, 2, 3, 4]


def test_ranks_without_labels_that_print_the_step_and_the_loss_apart(tmp_path):
    found = metrics_of(tmp_path, lines("batch {0}/9\nbatch {0}/9\nloss 0.{0}\nloss 0.{0}", [1, 2, 3]))
    assert found.loss.points[-2:] == [(2, 0.2), (3, 0.3)]


@pytest.mark.parametrize(
    "message", ["bash: line 53: kill: (336) - No such process", "  WARN retries=3 port: 80"]
)
def test_a_message_that_runs_into_a_bar_makes_no_curve(tmp_path, message):
    bars = "".join(
        f"\r {step}0%|#| {step}/10 [00:0{step}<00:09, 1.00it/s, loss=0.{step}]" for step in (1, 2, 3)
    )
    found = metrics_of(tmp_path, f"{bars}{message}\n")
    assert sorted(found.series) == ["it/s", "loss"]
    assert found.loss.points == [(1, 0.1), (2, 0.2), (3, 0.3)]


def test_a_quantizations_progress_makes_no_curve(tmp_path):
    text = lines("[rank0]:clusterq_ptq: calibrate: {}/30, 0:03:35 left", [2, 4, 6, 7, 8])
    assert not metrics_of(tmp_path, text).series


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    text = lines("step {} loss 2", range(10, 70, 10)) + lines("step {} loss 1", [30, 40])
    found = metrics_of(tmp_path, text)
    assert (found.loss.points, found.progress.step) == ([(10, 2), (20, 2), (30, 1), (40, 1)], 40)


def test_a_stray_early_step_costs_no_points(tmp_path):
    text = lines("step {} loss 2", [10, 20, 30, 40, 50, 1, 60])
    assert steps_of(metrics_of(tmp_path, text).loss) == [10, 20, 30, 40, 50, 60]


@pytest.mark.parametrize(
    "evaluation",
    [
        "Test: [1/2] Loss 7.0 (7.0)",
        "validation loss at iteration 20 | lm loss value: 7.0 |",
        "step 20: val loss 7.0",
        "[eval] step 1/2 loss 7.0",
        "Validation: loss=7.0",
        "Loss 7.0 (validation)",
        "Evaluating: 100%|██| 2/2 [00:01<00:00, 2.00it/s, loss=7.0]",
    ],
)
def test_an_evaluation_is_a_series_of_its_own(tmp_path, evaluation):
    found = metrics_of(tmp_path, f"step 10 loss 2\nstep 20 loss 2\n{evaluation}\nstep 30 loss 2\n")
    assert found.loss.points == [(10, 2), (20, 2), (30, 2)]
    assert [series.points for series in found.evaluations] == [[(20, 7)]]


@pytest.mark.parametrize(
    ("form", "total"),
    [
        ("Epoch [{epoch}/5], Step [{batch}/100], Loss: 1.0", 500),
        ("Epoch: [{epoch}][{batch}/100] Loss 1.0 (1.1)", None),
        ("Epoch {epoch}/5\n{batch}/100 [====>.........] - ETA: 3s - loss: 1.0", 500),
        ("\r 50%|█  | {batch}/100 [00:01<00:01, 9.00it/s, loss=1.0]", None),
        ("epoch {epoch}/5 step {step}/500 loss 1.0", 500),
        ("epoch {epoch} batch {batch} loss 1.0", None),
        ("[{epoch},   {batch}] loss: 1.0", None),
    ],
)
def test_a_counter_that_starts_again_with_each_epoch_keeps_rising(tmp_path, form, total):
    text = ""
    for epoch in (1, 2, 3):
        for batch in (25, 100):
            text += form.format(epoch=epoch, batch=batch, step=100 * (epoch - 1) + batch) + "\n"
    found = metrics_of(tmp_path, text)
    assert (steps_of(found.loss), found.progress.total) == ([25, 100, 125, 200, 225, 300], total)


def test_a_trainer_that_prints_only_its_evaluations_loss(tmp_path):
    found = metrics_of(tmp_path, lines("step {}/900 val_loss 2.5", [0, 50, 100]))
    assert (steps_of(found.loss), found.progress[:2]) == ([0, 50, 100], (100, 900))


def test_a_pair_whose_second_number_moves_is_an_epoch_and_a_batch(tmp_path):
    found = metrics_of(tmp_path, lines("TRAIN Batch {} loss 1.0", ["0/0", "0/50", "0/99", "1/0", "1/50"]))
    assert steps_of(found.loss) == [0, 50, 99, 100, 150]


def test_a_line_with_counters_needs_no_known_name(tmp_path):
    found = metrics_of(tmp_path, lines("(epoch: 1, iters: {}, time: 0.07) G_GAN: 1.5", [100, 200]))
    assert found.series["g_gan"].points == [(100, 1.5), (200, 1.5)]


def test_a_lone_number_after_a_counter_is_a_series(tmp_path):
    assert metrics_of(tmp_path, lines("iter {0}: 0.{0}", [1, 2])).series["value"].points == [
        (1, 0.1),
        (2, 0.2),
    ]


def test_a_postfix_that_is_set_before_the_count_moves(tmp_path):
    states = [(0, 9), (1, 9), (1, 8), (2, 8), (2, 7), (3, 7)]
    text = "".join(f"\r 10%|█ | {done}/30 [00:01<00:09, 1.00it/s, loss={loss}]" for done, loss in states)
    assert metrics_of(tmp_path, text).loss.points == [(1, 9), (2, 8), (3, 7)]


def test_an_epochs_summary_is_kept_apart_from_its_steps(tmp_path):
    found = metrics_of(tmp_path, "epoch 1 iter 8/9 loss 3\nepoch 1 iter 9/9 loss 2\nEpoch 1 done: loss 2.5\n")
    assert (found.loss.points, found.series["epoch_loss"].points) == ([(8, 3), (9, 2)], [(9, 2.5)])


def test_a_loss_after_each_epochs_bar(tmp_path):
    bar = "\r  0%|  | 0/50 [00:00<?, ?it/s]\r100%|██| 50/50 [00:10<00:00, 5.00it/s]\n"
    found = metrics_of(tmp_path, lines(bar + "Epoch {0}/9 loss: 0.{0}\nEpoch {0} is over", [1, 2, 3]))
    assert (found.loss.points, found.progress.total) == ([(50, 0.1), (100, 0.2), (150, 0.3)], 450)


def test_without_steps_epochs_or_lines_are_counted(tmp_path):
    by_epoch = metrics_of(tmp_path, lines("Epoch {}/9 - loss: 0.5 - val_loss: 0.6", [1, 2, 3]))
    assert (steps_of(by_epoch.loss), by_epoch.progress[:2]) == ([1, 2, 3], (3, 9))
    assert metrics_of(tmp_path, lines("loss: {}", [5, 4, 4])).loss.points == [(1, 5), (2, 4), (3, 4)]
    assert metrics_of(tmp_path, lines("residual = {}", [8, 4, 2, 1])).series["residual"].values == [
        8,
        4,
        2,
        1,
    ]


def trainer_output(steps):
    """Return the Trainer's stdout and stderr. Its epochs are too coarse to tell the step."""
    dicts, bars = [], []
    for step in steps:
        dicts.append(f"{{'loss': {1000 - step}, 'learning_rate': 0.1, 'epoch': 0.0}}\n")
        stale, exact = (f"\r  1%|▏ | {done}/900 [00:{done:02}<14:00,  1.00it/s]" for done in (step - 2, step))
        bars.append(f"{stale}\r{' ' * 40}\r{exact}")
    return dicts, bars


def test_the_trainers_dicts_get_their_steps_from_a_bar_in_another_file(tmp_path):
    dicts, bars = trainer_output([5, 10, 15])
    out, err = tmp_path / "out", tmp_path / "err"
    reader = MetricsReader.of_files([err, out])
    err.write_text("".join(bars))
    out.write_text(dicts[0])
    assert reader.poll().progress[:4] == (15, 900, 1.0, 885.0)
    out.write_text("".join(dicts))
    assert reader.poll().loss.points == [(5, 995), (10, 990), (15, 985)]


def test_the_trainer_without_a_bar_keeps_every_dict(tmp_path):
    form = "{{'loss': 1.0, 'learning_rate': 0.1, 'epoch': {}}}"
    assert len(metrics_of(tmp_path, lines(form, [0.0, 0.0, 0.5, 1.0, 1.5, 2.0])).loss.points) == 6


def test_the_pace_comes_from_the_logs_clock_and_the_total_from_its_settings(tmp_path):
    form = "2025-12-31 23:59:{0} step {0} loss 1"
    text = "max_steps: 1,000\n" + lines(form, [40, 50]) + "2026-01-01 00:00:00 step 60 loss 1\n"
    assert metrics_of(tmp_path, text).progress[:4] == (60, 1000, 1.0, 940.0)


@pytest.mark.parametrize(
    ("line", "activity"),
    [
        ("Saving model checkpoint to out/checkpoint-500", "saving"),
        ("saving checkpoint at iteration 20 to out\nsuccessfully saved checkpoint", "training"),
        ("***** Running Evaluation *****", "evaluating"),
        ("Validation DataLoader 0:  50%|█ | 1/2 [00:01<00:01, 1.00it/s]", "evaluating"),
        ("Compiling the model", "compiling"),
        ("Training completed.", "finished"),
        ("Saving\nstep 21 loss 1", "training"),
    ],
)
def test_activity(tmp_path, line, activity):
    assert metrics_of(tmp_path, f"step 20 loss 1\n{line}\n").activity == activity


def test_a_growing_log_is_never_read_inside_a_number(tmp_path):
    path = tmp_path / "log"
    reader = MetricsReader.of_files([path])
    assert not reader.poll().series
    path.write_text("step 1 loss 2.5\nstep 2 loss 1")
    first = reader.poll()
    assert first.loss.points == [(1, 2.5)]
    assert reader.poll() is first
    path.write_text("step 1 loss 2.5\nstep 2 loss 12.5\n")
    assert reader.poll().loss.points == [(1, 2.5), (2, 12.5)]
    path.write_text("step 7 loss 3\n")
    assert reader.poll().loss.points == [(7, 3)]


def test_a_long_log_keeps_its_spike_its_first_nan_and_its_end(tmp_path):
    losses = {50_001: "99.5", 70_003: "nan"}
    padding = "x" * 80
    text = "".join(f"step {step} | loss {losses.get(step, 2.5)} | {padding}\n" for step in range(1, 120_001))
    found = metrics_of(tmp_path, text)
    points = dict(found.loss.points)
    assert found.is_sampled
    assert len(points) <= MAX_POINTS
    assert points[50_001] == 99.5
    assert math.isnan(points[70_003])
    assert steps_of(found.loss)[-250:] == list(range(119_751, 120_001))


def test_a_long_log_that_is_mostly_the_trainers_bar(tmp_path):
    def bar(done):
        return f"\r 50%|{'█' * 80}| {done}/40000 [00:01<00:01,  1.00it/s]"

    parts = []
    for step in range(1, 40_001):
        parts.append(bar(step))
        if step % 100 == 0:
            logged = {"loss": step / 1000, "learning_rate": 0.1, "epoch": step / 10_000}
            parts.append(f"\r{' ' * 99}\r{logged}\n{bar(step)}")
    found = metrics_of(tmp_path, "".join(parts))
    assert found.is_sampled
    steps = steps_of(found.loss)
    assert max(later - earlier for earlier, later in zip([0, *steps], steps, strict=False)) <= 300
    assert all(loss == step / 1000 for step, loss in found.loss.points)
    assert found.progress[:2] == (40_000, 40_000)


WORDS = [
    "step",
    "epoch",
    "loss",
    "val",
    "eta",
    " ",
    "\n",
    "\r",
    ":",
    "/",
    "|",
    "[",
    "]",
    "0",
    "7",
    "1e999",
    "nan",
]
WORDS += [
    "-3",
    ",",
    "0: ",
    "[rank1]:",
    " " * 12,
    "00:01:02",
    "5%|█| 1/0 [00:01<?, 0.00it/s",
    "1.2.3it [00:01, 1..it/s]",
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(WORDS), max_size=60))
def test_any_text_gives_steps_that_rise(tmp_path_factory, words):
    for series in metrics_of(tmp_path_factory.getbasetemp(), "".join(words)).series.values():
        assert steps_of(series) == sorted(set(steps_of(series)))
