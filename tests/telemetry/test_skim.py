"""A skim gives the last and the best values that the parser gives for the whole log, or else no answer."""

import math
import random

import pytest

from clusterq.telemetry.goals import best_of, goal_of
from clusterq.telemetry.line_shapes import Forms
from clusterq.telemetry.log_sampling import LogSource
from clusterq.telemetry.skim import LogSkim
from support.metrics import metrics_of
from telemetry.test_line_forms import FORMS, NOISE, TABLES

PLAIN = "step STEP | loss LOSS | lr RATE"
STEPS = 120


def lines_of(form, seed=0):
    draw = random.Random(seed)
    lines = []
    for step in range(1, STEPS + 1):
        loss = 0.0123 if step == 47 else draw.uniform(0.5, 12)
        rate = f"{draw.uniform(1, 9):.2f}e-0{draw.randint(4, 5)}"
        lines.append(form.replace("STEP", str(step)).replace("LOSS", f"{loss:.4f}").replace("RATE", rate))
    return lines


def summary(points_by_name):
    found = {}
    for name, points in points_by_name.items():
        values, goal = [value for _, value in points], goal_of(name)
        found[name] = (str(values[-1]), goal and best_of(values, goal))
    return found


def both(tmp_path, text, samples=0):
    parsed = {name: series.points for name, series in metrics_of(tmp_path, text).series.items()}
    return parsed, LogSkim([LogSource(tmp_path / "train.log")], Forms(), samples).series(is_complete=True)


def test_every_form_of_line_is_skimmed_rightly_and_nearly_all_are_skimmed(tmp_path):
    given_up = []
    for heading, form in [("", form) for form in FORMS] + TABLES:
        parsed, skimmed = both(tmp_path, NOISE + "\n".join([heading, *lines_of(form), ""]))
        if skimmed is None:
            given_up.append(form)
        else:
            assert summary(skimmed) == summary(parsed), form
    # Tables and blocks of lines are left to the parser, and so are steps that look like ranks.
    assert len([form for form in given_up if form in FORMS and "\n" not in form]) <= 3, given_up


def with_ranks(label):
    by_rank = [lines_of(PLAIN, seed=rank) for rank in range(4)]
    by_rank[2][80] = "step 81 | loss 0.0001 | lr 1.00e-04"
    return [label.format(rank) + by_rank[rank][at] for at in range(STEPS) for rank in (3, 0, 2, 1)]


def with_evaluations():
    lines = []
    for step, line in enumerate(lines_of(PLAIN), 1):
        lines.append(line)
        if step % 10 == 0:
            lines.append(
                f"eval step {step} | loss {3 + abs(step - 60) / 100} | acc {0.9 - abs(step - 70) / 500}"
            )
    return lines


def of_the_trainer():
    lines = []
    for step, line in enumerate(lines_of("{'loss': LOSS, 'learning_rate': RATE, 'epoch': 0.5}"), 1):
        bar = f"\r{step // 2:3}%|{'█' * (step // 20):10}| {step}/200 [00:{step // 3:02}<00:10, 3.00it/s]"
        lines.append(f"{bar}\r{' ' * 60}\r{line}\n{bar}".removeprefix("\n"))
    return ["".join(lines)]


CASES = {
    "torchrun": with_ranks("[rank{}]:"),
    "srun": with_ranks("{}: "),
    "evaluations": with_evaluations(),
    "diverged": lines_of(PLAIN) + [f"step {step} | loss nan | lr 1e-4" for step in range(121, 140)],
    "cut": [f"[rank0]:{line[:-20]}[rank0]:{line[-20:]}" for line in lines_of(PLAIN)],
    "bar": ["".join(f"\r{line}" for line in lines_of(" 5%|█  | STEP/200 [00:01<00:09, 3.1it/s, loss=LOSS]"))],
    "trainer": of_the_trainer(),
    "trainer under torchrun": [
        f"[rank0]:{state}[rank0]:" if state.endswith("]") else f"[rank0]:{state}"
        for state in of_the_trainer()[0].splitlines()
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_usual_logs_are_skimmed(tmp_path, case):
    parsed, skimmed = both(tmp_path, "\n".join(CASES[case]))
    assert skimmed is not None
    assert summary(skimmed) == summary(parsed)
    assert summary(skimmed)["loss"][1] == 0.0123


@pytest.mark.parametrize(
    "lines",
    [
        with_ranks(""),
        lines_of("STEP0: loss LOSS"),
        lines_of(PLAIN) + lines_of(PLAIN, seed=1)[30:40],
        [f"step {step} top{1 + step % 2 * 4} {step * 7 % 90}.5" for step in range(100)],
    ],
    ids=["ranks without labels", "steps like labels", "a restart", "digits in names"],
)
def test_a_log_that_could_mislead_a_search_never_gives_another_answer(tmp_path, lines):
    parsed, skimmed = both(tmp_path, "\n".join(lines))
    assert skimmed is None or summary(skimmed) == summary(parsed)


def test_samples_lie_on_the_curve_and_keep_every_evaluation(tmp_path):
    parsed, skimmed = both(tmp_path, "\n".join(with_evaluations()), samples=12)
    assert 12 <= len(skimmed["loss"]) < STEPS / 3
    assert set(skimmed["loss"]) <= set(parsed["loss"])
    assert skimmed["eval_acc"] == parsed["eval_acc"]


def test_a_growing_log_is_followed_and_half_a_number_is_not_taken(tmp_path):
    path, text = tmp_path / "train.log", "\n".join(lines_of(PLAIN)) + "\nstep 121 | loss 0.75 | lr 1e-4\n"
    skim = LogSkim([LogSource(path)], Forms())
    for end in (900, text.rindex("0.75") + 1, len(text)):
        path.write_text(text[:end])
        found = skim.series(is_complete=False)
    assert summary(found)["loss"] == ("0.75", 0.0123)


@pytest.mark.parametrize(
    ("goal", "names"),
    [
        ("min", "loss eval_loss val/ppl dice_loss top1_error wer test_rmse FID val_bpb objective"),
        ("max", "acc eval_accuracy val/acc1 Acc@5 ep_rew_mean f1 rougeL mAP50 top5 eval_exact_match pass@1"),
        ("max", "objective/rlhf_reward objective/scores"),
        (
            None,
            "lr grad_norm loss_scale reward_std epoch tokens/s eval_runtime grad_acc error rewards/rejected",
        ),
        (None, "kl objective/kl"),
    ],
)
def test_a_name_tells_whether_low_or_high_is_best(goal, names):
    assert {name: goal_of(name) for name in names.split()} == dict.fromkeys(names.split(), goal)


def test_what_is_not_finite_is_never_best():
    assert best_of([2.0, -math.inf, math.nan, 1.0], "min") == 1.0
    assert best_of([math.nan], "max") is None
