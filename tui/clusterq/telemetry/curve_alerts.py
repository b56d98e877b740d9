"""What a job's log alone shows to be wrong: its loss, its pace against the time limit, and its silence."""

import math
from itertools import pairwise
from statistics import median

from clusterq.base.units import format_duration
from clusterq.slurm.jobs import Job
from clusterq.telemetry.alert import Alert
from clusterq.telemetry.explosion import explosion_step
from clusterq.telemetry.metrics import Metrics, Series

# Mixed precision overflows now and then, skips the step, and goes on.
_BAD_POINTS = 3
_POINTS_LOOKED_AT, _LEAST_BASELINE = 250, 10
# For how many points a spike that is over is still told.
_SPIKE_POINTS = 30
_SPIKE_FACTOR, _SPIKE_DEVIATIONS = 1.5, 10
_DIVERGED_FIX = (
    "Go back to an earlier checkpoint, with a lower learning rate, gradient clipping, "
    "or bf16 in place of fp16."
)
# The first steps are slow, and an estimate wavers.
_LEAST_STEPS = 5
_TIME_MARGIN = 1.03
# A rough pace counts the start-up as a part of the steps.
_ROUGH_TIME_MARGIN, _ROUGH_SECONDS = 2, 600
_LIMIT_MARGIN = 1.15
_SILENT_SECONDS, _SILENT_LINES = 600, 10


def divergence_alert(metrics: Metrics) -> Alert | None:
    if not metrics.loss:
        return None
    return not_finite_alert(metrics.loss) or _explosion_alert(metrics)


def not_finite_alert(loss: Series) -> Alert | None:
    bad = 0
    for _, value in reversed(loss.points):
        if math.isfinite(value):
            break
        bad += 1
    if bad < _BAD_POINTS:
        return None
    first_step, _ = loss.points[-bad]
    summary = f"The loss has been {loss.last} since step {first_step}."
    evidence = []
    if bad < len(loss.points):
        step, value = loss.points[-bad - 1]
        evidence.append(f"{loss.name} was {value:.4g} at step {step}")
    fix = f"It will not recover. {_DIVERGED_FIX}"
    return Alert("loss-not-finite", summary, fix=fix, evidence=tuple(evidence))


def _explosion_alert(metrics: Metrics) -> Alert | None:
    step = explosion_step(metrics)
    if step is None or not metrics.loss:
        return None
    summary = (
        f"The loss has been over ten times its first values since step {step}, "
        f"and has grown to {metrics.loss.last:.3g}."
    )
    return Alert("loss-diverged", summary, fix=_DIVERGED_FIX, certain=False)


def spike_alert(loss: Series) -> Alert | None:
    """Report a loss far above those before it, both in proportion and against their own scatter."""
    points = [point for point in loss.points[-_POINTS_LOOKED_AT:] if math.isfinite(point[1])]
    values = [value for _, value in points]
    for position in range(_LEAST_BASELINE, len(points)):
        step, value = points[position]
        latest = values[position - _LEAST_BASELINE : position]
        # A loss around zero, as a policy's is, has no proportions.
        if min(latest) <= 0 or value < _SPIKE_FACTOR * max(latest):
            continue
        usual = median(latest)
        has_come_back = values[-1] < _SPIKE_FACTOR * usual
        if has_come_back and len(points) - position > _SPIKE_POINTS:
            continue
        before = values[:position]
        scatter = median(abs(second - first) for first, second in pairwise(before))
        # A small loss is skewed: one hard batch is many times the usual, and means nothing.
        is_small = value < 0.1 * loss.points[0][1]
        if value - usual < _SPIKE_DEVIATIONS * scatter or is_small:
            continue
        summary = f"The loss jumped from about {usual:.3g} to {max(values[position:]):.3g} at step {step}"
        summary += ", and has come back." if has_come_back else f", and is {values[-1]:.3g}."
        fix = "If it stays high, go back to an earlier checkpoint, and skip its data or lower the learning rate."
        return Alert("loss-spike", summary, fix=fix)
    return None


def time_needed(job: Job, metrics: Metrics) -> int | None:
    """Return the seconds that the whole run takes at its pace, if the log tells."""
    progress = metrics.progress
    if not progress or not progress.eta_seconds or metrics.activity == "finished":
        return None
    if progress.unit == "step" and progress.step < _LEAST_STEPS:
        return None
    return int(job.elapsed + progress.eta_seconds)


def time_alert(job: Job, metrics: Metrics) -> Alert | None:
    progress, needed = metrics.progress, time_needed(job, metrics)
    if not needed or not progress or not progress.eta_seconds or not job.time_limit:
        return None
    left = max(job.time_limit - job.elapsed, 0)
    if progress.is_rough and job.elapsed < min(_ROUGH_SECONDS, job.time_limit / 4):
        return None
    if progress.eta_seconds <= (_ROUGH_TIME_MARGIN if progress.is_rough else _TIME_MARGIN) * left:
        return None
    summary = (
        f"It will not finish: it needs about {format_duration(needed)} in all, "
        f"and its time limit is {format_duration(job.time_limit)}."
    )
    evidence = (
        f"{progress.unit} {progress.step} of {progress.total}, "
        f"with {format_duration(progress.eta_seconds)} to go and {format_duration(left)} left"
    )
    fix = (
        f"Run it with --time={format_duration(limit_for(needed))}, or with --requeue if it resumes from its "
        "checkpoints. Only an administrator can extend a job that runs."
    )
    return Alert(
        "will-time-out",
        summary,
        fix=fix,
        evidence=(evidence,),
        needed_seconds=needed,
        remedy_name="more-time",
    )


def limit_for(needed_seconds: float) -> int:
    """Return a time limit with room to spare, in whole minutes."""
    return 60 * math.ceil(needed_seconds * _LIMIT_MARGIN / 60)


def silence_alert(metrics: Metrics, now: float) -> Alert | None:
    """Judge a job whose ranks report no stacks. A silent evaluation looks the same, so this is slow to speak."""
    progress = metrics.progress
    if not progress or not progress.seconds_per_step or not metrics.written or metrics.activity != "training":
        return None
    usual = progress.seconds_per_step * progress.steps_per_line
    silence = now - metrics.written
    if silence < max(_SILENT_SECONDS, _SILENT_LINES * usual) or progress.fraction == 1:
        return None
    summary = (
        f"It has printed nothing for {format_duration(silence)} after {progress.unit} {progress.step}; "
        f"it used to every {format_duration(max(usual, 1))}."
    )
    fix = "Its ranks report no stacks. `py-spy dump` on a node shows where one stands."
    return Alert("rank-stuck", summary, fix=fix, certain=False)
