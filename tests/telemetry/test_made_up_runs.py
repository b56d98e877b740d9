"""A seeded property: a run's losses come back at their steps, however they are printed and however the log grows."""

import random

import pytest

from clusterq.telemetry.metrics_reader import MetricsReader

PAIRS = ["{}={}", "{}: {}", "{} {}", "'{}': {}", '"{}": {}', "{} = {}"]
SEPARATORS = [" ", ", ", " | ", "\t", " - "]
PREFIXES = ["", "[rank0]:", "0: ", "2026-01-05 09:30:00,123 INFO ", "\x1b[32m[train]\x1b[0m "]
NOISE = [
    "",
    "NCCL INFO Channel 00/02 : 0 1",
    "Saving a checkpoint to /scratch/run-7/ckpt",
    "/usr/lib/python3.11/site-packages/torch/utils/data.py:624: UserWarning: 8 workers are too many",
    "Größe der Daten stimmt ✓",
]


def made_up_run(draw):
    """Return a log, and the points of its loss."""
    pair, separator, prefix = draw.choice(PAIRS), draw.choice(SEPARATORS), draw.choice(PREFIXES)
    step_name = draw.choice(["step", "iter", "Step", "global_step"])
    loss_name = draw.choice(["loss", "Loss", "train_loss", "train/loss"])
    others = draw.sample(["lr", "grad_norm", "acc", "tokens_per_s"], draw.randint(0, 3))
    names = [loss_name, *others]
    draw.shuffle(names)
    spelling, ending = draw.choice([".4f", ".3e", ".6g"]), draw.choice(["\n", "\r\n"])
    first, stride = draw.choice([0, 1, 5000]), draw.choice([1, 10, 250])

    lines, points = [], []
    for step in range(first, first + stride * draw.randint(5, 40), stride):
        values = {name: format(draw.uniform(0.1, 9), spelling) for name in names}
        fields = [pair.format(step_name, step), *(pair.format(*field) for field in values.items())]
        lines.append(prefix + separator.join(fields))
        points.append((step, float(values[loss_name])))
        if draw.random() < 0.3:
            lines.append(draw.choice(NOISE))
    return "".join(line + ending for line in lines).encode(), points


@pytest.mark.parametrize("seed", range(200))
def test_the_loss_is_read_whole_and_in_pieces(tmp_path, seed):
    draw = random.Random(seed)
    log, points = made_up_run(draw)
    path = tmp_path / "train.log"
    path.write_bytes(log)
    assert MetricsReader(None, [path], (), is_complete=True).poll().loss.points == points

    path.write_bytes(b"")
    growing = MetricsReader(None, [path], (), is_complete=False)
    with path.open("ab", buffering=0) as file:
        while log:
            size = draw.randint(1, 300)
            file.write(log[:size])
            log = log[size:]
            metrics = growing.poll()
    assert metrics.loss.points == points
