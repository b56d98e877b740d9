"""A seeded property: a skim gives the last and the best values that `metrics` gives, or else no answer."""

import math
import random

from clusterq.telemetry.line_shapes import Forms
from clusterq.telemetry.log_sampling import LogSource
from clusterq.telemetry.metrics_reader import MetricsReader
from clusterq.telemetry.skim import LogSkim
from telemetry.test_line_forms import FORMS
from telemetry.test_line_forms import NOISE as SETTINGS_AND_ERRORS
from telemetry.test_made_up_runs import NOISE
from telemetry.test_skim import summary

SEEDS = 400
BAR = "\r 40%|████      | STEP/900 [00:03<01:10, 11.52it/s]"
WIPED = f"{BAR}\r{' ' * 60}\r"
TRAINING = [
    "step STEP | loss LOSS | acc SCORE | lr RATE",
    "iter STEP reward SIGNED loss LOSS",
    "epoch EPOCH [BATCH/20] loss LOSS acc SCORE",
    "epoch STEP loss LOSS acc SCORE",
    "loss LOSS acc SCORE",
    "\rEpoch EPOCH:  40%|████      | BATCH/20 [00:03<01:10, 11.52it/s, loss=LOSS]",
    WIPED + "{'loss': LOSS, 'learning_rate': RATE, 'epoch': FRACTION}\n" + BAR,
]
EVALUATIONS = [
    "",
    "step STEP | eval_loss LOSS | eval_acc SCORE",
    "validation: loss LOSS, error SCORE",
    "{'eval_loss': LOSS, 'eval_runtime': 1.5, 'epoch': FRACTION}",
    "\rValidation: 100%|██████████| 8/8 [00:01<00:00, 7.10it/s, loss=LOSS]",
    "epoch EPOCH done, loss LOSS",
]
LABELS = [[""], [""], ["[rank0]:"], ["[rank1]:", "[rank0]:"], ["0: ", "1: ", "2: "], ["", ""]]


def steps_of(draw):
    """Return the steps in the order in which they are run. Half of the runs go back to a checkpoint."""
    steps = list(range(1, draw.randint(8, 70)))
    for _ in range(draw.choice([0, 0, 1, 2])):
        checkpoint = draw.randrange(steps[-1])
        steps += range(checkpoint + 1, checkpoint + draw.randint(2, 40))
    return steps


def filled(form, step, draw, spelling, is_broken):
    words = {
        "STEP": str(step),
        "EPOCH": str((step - 1) // 20 + 1),
        "BATCH": str((step - 1) % 20 + 1),
        "FRACTION": f"{step / 20:.2f}",
        "LOSS": format(draw.choice([math.nan, math.inf]) if is_broken else draw.uniform(0.1, 12), spelling),
        "SCORE": format(draw.random(), spelling),
        "SIGNED": format(draw.uniform(-5, 5), spelling),
        "RATE": f"{step * 4e-6:.3g}",
    }
    for word, text in words.items():
        form = form.replace(word, text)
    return form


def made_up_log(draw):
    training, evaluation = draw.choice(draw.choice([TRAINING, FORMS])), draw.choice(EVALUATIONS)
    labels, spelling = draw.choice(LABELS), draw.choice([".4f", ".3e", ".6g"])
    steps, noise = steps_of(draw), draw.choice([0, 0.1])
    first_broken = draw.choice([len(steps), draw.randrange(len(steps))])
    broken = range(first_broken, first_broken + draw.choice([1, 5, 200]))
    broken_labels = draw.choice([labels, labels[-1:]])
    lines = []
    for number, step in enumerate(steps):
        for form in [training, evaluation] if evaluation and step % 5 == 0 else [training]:
            for label in labels:
                text = filled(form, step, draw, spelling, number in broken and label in broken_labels)
                lines += [label + line for line in text.split("\n")]
        if draw.random() < noise:
            lines.append(labels[0] + draw.choice(NOISE))
    others = [labels[-1] + line for line in SETTINGS_AND_ERRORS.splitlines()]
    lines = draw.choice([[], others]) + lines + draw.choice([[], [], others[6:13]])
    return "".join(line + "\n" for line in lines).encode()


def skim_and_parse(path, seed):
    """Half of the logs are skimmed in pieces, as they grow."""
    draw = random.Random(seed)
    log = made_up_log(draw)
    skim = LogSkim([LogSource(path)], Forms())
    for end in sorted(draw.sample(range(len(log)), draw.choice([0, 2]))):
        path.write_bytes(log[:end])
        if skim.series(is_complete=False) is None:
            return None, None
    path.write_bytes(log)
    skimmed = skim.series(is_complete=True)
    if skimmed is None:
        return None, None
    metrics = MetricsReader(None, [path], (), is_complete=True).poll()
    return summary(skimmed), summary({name: series.points for name, series in metrics.series.items()})


def test_a_skim_agrees_with_the_parser(tmp_path):
    answers = 0
    for seed in range(SEEDS):
        skimmed, parsed = skim_and_parse(tmp_path / "train.log", seed)
        assert skimmed == parsed, f"seed {seed}"
        answers += skimmed is not None
    assert answers > SEEDS / 4
