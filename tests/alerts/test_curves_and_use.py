"""The alerts that come from a job's metrics and samples."""

import math
import random
from itertools import accumulate

import pytest

from clusterq.app.job.fix_words import in_app_words
from clusterq.base.units import GIB
from clusterq.slurm.jobs import Job
from clusterq.telemetry import curve_alerts, names, resource_alerts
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


def training(values, name="loss", beside=()):
    series = Series(name, list(enumerate(values)), names.is_evaluation(name))
    return Metrics({name: series} | {other: Series(other, [(0, 1)]) for other in beside}, series)


def noisy(values):
    rng = random.Random(0)
    return [value * rng.lognormvariate(0, 0.3) for value in values]


EXPLODING = FALLING + [2.3 * 1.15**step for step in range(70)]
EXPLOSIONS = {
    "smoothly": EXPLODING,
    "with noise": noisy(EXPLODING),
    "and levels off": noisy(EXPLODING + [EXPLODING[-1]] * 500),
    "from the first step": [1.2**step for step in range(60)],
}
RISES = {
    "one model after another": FALLING * 3,
    "a harder phase": noisy(FALLING + [40 * value for value in FALLING]),
    "a curriculum": noisy([level * value for level in (1, 2, 4, 8, 16, 32) for value in FALLING]),
    "a restart of the learning rate": [*FALLING, *[30] * 25, *FALLING],
    "a resume near the optimum": noisy([1.1] * 50 + [6] * 50),
    "a penalty that is annealed in": noisy([3 + min(step, 200) / 2 for step in range(400)]),
    "a small penalty": [1e-6 * 1.05**step for step in range(330)],
    "from below zero": [value - 3 for value in EXPLODING],
    "batches of every size": [random.Random(step).lognormvariate(1, 3) for step in range(600)],
    "a batch's sum after its mean": noisy(FALLING + [4096 * value for value in FALLING]),
    "a running sum": list(accumulate(noisy([2] * 2500))),
    "a running sum after a mean": FALLING + list(accumulate(noisy([2] * 900))),
    "a sum for each epoch": list(accumulate(noisy([2] * 1300))) * 2,
}


@pytest.mark.parametrize("how", EXPLOSIONS)
def test_a_loss_that_explodes_and_stays_finite(how):
    alert = curve_alerts.divergence_alert(training(EXPLOSIONS[how], beside=["lr", "grad_norm", "eval_loss"]))
    assert (alert.kind, alert.is_severe) == ("loss-diverged", True)


@pytest.mark.parametrize("why", RISES)
def test_a_rise_that_is_no_divergence(why):
    values = RISES[why]
    for end in range(1, len(values), 7):
        assert not curve_alerts.divergence_alert(training(values[:end])), end


@pytest.mark.parametrize(
    "logged",
    [
        "eval_loss",
        "Loss_G",
        "critic_loss",
        "train/loss rollout/ep_rew_mean",
        "loss rewards/margins",
        "loss kl",
    ],
)
def test_a_loss_that_may_rise_by_design_has_not_diverged(logged):
    name, *beside = logged.split()
    assert not curve_alerts.divergence_alert(training(EXPLODING, name, beside))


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


def test_the_app_names_no_flag_in_a_fix():
    job = Job("1", "1", "train", "me", "gpu", "RUNNING", elapsed=40, time_limit=120)
    too_slow = curve_alerts.time_alert(job, Metrics(progress=Progress(40, 1000, 1.0, 960)))
    for alert in (too_slow, resource_alerts.memory_alert(node(memory=93))):
        assert "--" in alert.fix
        assert "--" not in in_app_words(alert.fix, "S")
    assert in_app_words("`clusterq stacks 12` shows where.", "S") == "S shows where."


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
