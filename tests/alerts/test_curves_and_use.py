"""The alerts that come from a job's metrics and samples."""

import math
import random

import pytest

from clusterq.base.units import GIB
from clusterq.slurm.jobs import Job
from clusterq.telemetry import curve_alerts, resource_alerts
from clusterq.telemetry.metrics import Metrics, Progress, Series
from clusterq.telemetry.resources import GpuUse, NodeUse, Resources


def loss(values):
    return Series("loss", list(enumerate(values)))


FALLING = [2 + 5 * 0.97**step + 0.05 * math.sin(step) for step in range(100)]


def test_a_loss_that_stays_not_finite():
    alert = curve_alerts.not_finite_alert(loss([*FALLING, *[math.nan] * 175]))
    assert alert.summary == "The loss has been nan since step 100."
    assert curve_alerts.not_finite_alert(loss([math.inf] * 3))
    assert not curve_alerts.not_finite_alert(loss([*FALLING, math.inf]))
    assert not curve_alerts.not_finite_alert(loss([math.nan] * 9 + FALLING))


@pytest.mark.parametrize(
    "end", [[2.3 * 1.06**step for step in range(40)], [9] * 20], ids=["slowly", "at once"]
)
def test_a_loss_that_explodes_and_stays_finite(end):
    alert = curve_alerts.divergence_alert(loss(FALLING + end))
    assert (alert.kind, alert.is_severe) == ("loss-diverged", True)
    assert "from about 2.2" in alert.summary
    assert not curve_alerts.spike_alert(loss(FALLING + end))


@pytest.mark.parametrize(
    "values",
    [FALLING * 3, [*FALLING, *[30] * 9, *FALLING], [1e-4 * step for step in range(1, 300)], range(-5, 300)],
    ids=["one model after another", "a short spike", "a small penalty", "from below zero"],
)
def test_a_rise_that_is_no_divergence(values):
    assert not any(curve_alerts.divergence_alert(loss(values[:end])) for end in range(1, len(values)))


def test_a_spike_is_told_while_it_is_recent():
    assert "at step 100, and is 9" in curve_alerts.spike_alert(loss([*FALLING, 9])).summary
    assert "has come back" in curve_alerts.spike_alert(loss([*FALLING, 9, 3, 2.2])).summary
    assert "at step 100" in curve_alerts.spike_alert(loss([*FALLING, *[6] * 70])).summary
    assert not curve_alerts.spike_alert(loss([*FALLING, 9, *FALLING[60:]]))


@pytest.mark.parametrize(
    "value",
    [
        lambda rng, step: 2 + rng.gauss(0, 0.3),
        lambda rng, step: 0.98**step * rng.expovariate(1) + 1e-4,
        lambda rng, step: rng.gauss(0, 0.01),
        lambda rng, step: 1 + step / 100,
    ],
    ids=["noisy", "skewed", "around zero", "rising slowly"],
)
def test_noise_is_no_spike(value):
    rng = random.Random(1)
    values = [value(rng, step) for step in range(600)]
    assert not any(curve_alerts.spike_alert(loss(values[:end])) for end in range(1, 600, 10))


@pytest.mark.parametrize(
    ("progress", "needed"),
    [
        (Progress(40, 1000, 1.0, 960), 1000),
        (Progress(40, 100, 1.0, 60), None),
        (Progress(1, 1000, 30.0, 30_000), None),
        (Progress(40, None, 1.0, None), None),
        (Progress(10, 40, 4.0, 120, is_rough=True), None),
    ],
)
def test_a_run_that_will_not_finish(progress, needed):
    job = Job("1", "1", "train", "me", "gpu", "RUNNING", elapsed=40, time_limit=120)
    alert = curve_alerts.time_alert(job, Metrics(progress=progress, activity="training"))
    assert (alert and alert.needed_seconds) == needed
    assert not alert or "--time=00:20:00" in alert.fix


def test_the_silence_of_a_job_without_stacks():
    def is_told(seconds, activity="training", steps_per_line=1):
        progress = Progress(40, 1000, 1.0, 960, steps_per_line=steps_per_line)
        return curve_alerts.silence_alert(Metrics(progress=progress, activity=activity, written=1), seconds)

    assert is_told(700)
    assert not is_told(200)
    assert not is_told(700, "saving")
    assert not is_told(700, steps_per_line=500)


def node(*gpus, memory=1):
    return Resources((NodeUse("n1", 0, 100, memory * GIB, memory_limit_bytes=100 * GIB, gpus=gpus),))


def test_idle_gpus():
    idle, busy = GpuUse("n1", 0, util_percent=0, idle_seconds=200), GpuUse("n1", 1, util_percent=90)
    assert "1 of its 2 GPUs" in resource_alerts.idle_alert(node(idle, busy), "training").summary
    assert "None of its GPUs" in resource_alerts.idle_alert(node(idle), "training").summary
    assert not resource_alerts.idle_alert(node(idle), "starting")
    assert not resource_alerts.idle_alert(node(GpuUse("n1", 0, mig_index=0, idle_seconds=9000)), "training")


def test_memory_near_its_limit():
    assert resource_alerts.memory_alert(node(memory=93)).host == "n1"
    assert resource_alerts.memory_alert(node(GpuUse("n1", 0, memory_bytes=99, memory_total_bytes=100)))
    assert not resource_alerts.memory_alert(node(GpuUse("n1", 0, memory_bytes=92, memory_total_bytes=100)))
    assert not resource_alerts.memory_alert(Resources())
