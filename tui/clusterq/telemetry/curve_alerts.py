"""What a job's log alone shows to be wrong: its loss, its pace against the time limit, and its silence."""

import math
from itertools import pairwise
from statistics import median

from clusterq.base.units import format_duration
from clusterq.slurm.jobs import Job
from clusterq.telemetry.alert import Alert
from clusterq.telemetry.metrics import Metrics, Series

# Mixed precision overflows now and then, skips the step, and goes on.
_BAD_POINTS = 3
_POINTS_LOOKED_AT, _LEAST_BASELINE = 250, 10
# For how many points a spike that is over is still told.
_SPIKE_POINTS = 30
_SPIKE_FACTOR, _SPIKE_DEVIATIONS = 1.5, 10
# A loss is judged by stretches of this many points, so that no single batch decides.
_STRETCH = 10
_DIVERGED_FACTOR = 2
# Smaller losses, such as a policy's or a penalty's, rise many times over in healthy runs.
_LEAST_DIVERGED_LOSS = 1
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


def divergence_alert(loss: Series) -> Alert | None:
    return not_finite_alert(loss) or explosion_alert(loss)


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


def explosion_alert(loss: Series) -> Alert | None:
    """Report a loss that has lost all that it gained, at once or little by little, and is not coming down."""
    points = [point for point in loss.points if math.isfinite(point[1])]
    values = [value for _, value in points]
    if len(values) < 3 * _STRETCH or min(values) <= 0:
        return None
    first, previous, latest = values[:_STRETCH], values[-2 * _STRETCH : -_STRETCH], values[-_STRETCH:]
    # A program that trains several models in turn starts each where it started the first.
    is_worse_than_at_first = min(latest) > max(*first, _LEAST_DIVERGED_LOSS)
    is_coming_down = max(latest) < min(previous)
    if not is_worse_than_at_first or is_coming_down:
        return None
    starts = range(0, len(values) - _STRETCH, _STRETCH)
    best_start = min(starts, key=lambda start: median(values[start : start + _STRETCH]))
    best = values[best_start : best_start + _STRETCH]
    if min(latest) < _DIVERGED_FACTOR * max(best):
        return None
    summary = (
        f"The loss has risen from about {median(best):.3g} at step {points[best_start][0]} "
        f"to {values[-1]:.3g}, which is worse than at the start."
    )
    # An adversary's or a critic's loss may rise by design.
    return Alert("loss-diverged", summary, fix=_DIVERGED_FIX, certain=False)


def spike_alert(loss: Series) -> Alert | None:
    """Report a loss far above those before it, both in proportion and against their own scatter."""
    if divergence_alert(loss):
        return None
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
