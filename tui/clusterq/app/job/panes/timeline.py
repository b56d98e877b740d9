"""How far a job is: its steps, and its time against the limit."""

from clusterq.app.widgets.boxes import FRAME_COLUMNS, Box, lines
from clusterq.app.widgets.spans import Span, fit, width_of
from clusterq.app.wording import brief_duration, dotted, moment
from clusterq.slurm.jobs import Job
from clusterq.telemetry.metrics import Metrics, Progress
from clusterq.views.meters import meter
from clusterq.views.plot import short_number

_LABEL_WIDTH = 7
_SHORTEST_BAR = 10
_LONGEST_QUEUE_AGE = 60


def _projected_meter(done: float, width: int, colour: str, ahead: float, ahead_colour: str) -> list[Span]:
    """Return a bar. `done` and `ahead` are shares of it; the second is what is expected still to come."""
    filled, (rest, rest_style) = meter(done, width, colour)
    expected = min(max(round(ahead * width), 0), len(rest))
    return [filled, ("╍" * expected, ahead_colour), (rest[expected:], rest_style)]


def elapsed_now(job: Job, now: float) -> float:
    """Return the time used, which goes on between two reads of the queue."""
    since_start = now - (job.started or now)
    # Time in which the job was suspended does not count, and then Slurm's figure is the one to go by.
    has_gone_on = job.state == "RUNNING" and 0 < since_start - job.elapsed < _LONGEST_QUEUE_AGE
    return since_start if has_gone_on else job.elapsed


def _pace(progress: Progress) -> str:
    seconds = progress.seconds_per_step
    if not seconds:
        return ""
    if seconds < 1:
        return f"{short_number(1 / seconds)} {progress.unit}s/s"
    return f"{short_number(seconds)} s/{progress.unit}"


def _step_caption(progress: Progress, needed: float | None) -> list[Span]:
    if progress.fraction is None:
        return [(f"{progress.step:,}", "bold"), (" · the log names no total", "dim")]
    left = f"{brief_duration(needed)} to go" if needed else ""
    counts = dotted(f"{progress.step:,}/{progress.total:,}", left)
    return [(f"{int(100 * progress.fraction)}%", "bold"), (f" {counts}", "")]


def _time_caption(job: Job, used: float, needed: float | None) -> list[Span]:
    caption = [(brief_duration(used), "bold")]
    if not job.time_limit:
        return caption if job.has_ended else [*caption, (" · no limit", "dim")]
    caption.append((f" of {brief_duration(job.time_limit)}", ""))
    left = job.time_limit - used
    if job.has_ended:
        return caption
    if not needed:
        return [*caption, (f" · {brief_duration(left)} left", "")]
    if needed > left:
        return [*caption, (f" · {brief_duration(needed - left)} short", "bold red")]
    return [*caption, (f" · {brief_duration(left - needed)} to spare", "green")]


def time_line(job: Job, used: float, width: int) -> list[Span]:
    """Return the time used against the limit, as one line."""
    caption = _time_caption(job, used, None)
    if not job.time_limit:
        return caption
    return [
        *meter(used / job.time_limit, max(width - width_of(caption) - 2, 0), "blue"),
        ("  ", ""),
        *caption,
    ]


def timeline_box(job: Job, metrics: Metrics, used: float, now: float, width: int, *, is_stuck: bool) -> Box:
    """Return the bars of the steps and the time. A job that is stuck or over is promised no end."""
    progress, is_going = metrics.progress, job.state == "RUNNING" and not is_stuck
    needed = progress.eta_seconds if progress and is_going else None
    inside = width - FRAME_COLUMNS
    time_caption = _time_caption(job, used, needed)
    step_caption = _step_caption(progress, needed) if progress else []
    bar_width = max(
        inside - _LABEL_WIDTH - 2 - max(map(width_of, (time_caption, step_caption))), _SHORTEST_BAR
    )

    def line(label: str, drawn: list[Span], caption: list[Span]) -> list[Span]:
        gap = [("  ", "")] if drawn else []
        return [*fit([(label, "dim")], _LABEL_WIDTH), *drawn, *gap, *caption]

    rows = []
    if progress:
        drawn = []
        if progress.fraction is not None:
            drawn = meter(progress.fraction, bar_width, "yellow" if is_stuck else "green")
        rows.append(line(f"{progress.unit.title()}s", drawn, step_caption))
    drawn = []
    if job.time_limit:
        ahead = (needed or 0) / job.time_limit
        is_short = used / job.time_limit + ahead > 1
        drawn = _projected_meter(
            used / job.time_limit, bar_width, "blue", ahead, "red" if is_short else "blue"
        )
    rows.append(line("Time", drawn, time_caption))
    return Box("Progress", lines(rows, inside), [(_status(job, metrics, now, needed, is_going), "dim")])


def _status(job: Job, metrics: Metrics, now: float, needed: float | None, is_going: bool) -> str:
    if job.has_ended:
        return f"ended {moment(job.ended, now)}" if job.ended else ""
    if not is_going or not metrics.progress:
        return f"last output {brief_duration(now - metrics.written)} ago" if metrics.written else ""
    # A garbled total can put the end beyond any calendar.
    has_end = needed and needed < 365 * 86400
    end = f"done at about {moment(now + (needed or 0), now)}" if has_end else ""
    left = job.time_limit - elapsed_now(job, now) if job.time_limit else None
    if needed and left is not None and needed > left:
        end = f"time is up at {moment(now + left, now)}"
    return dotted(metrics.activity, _pace(metrics.progress), end)


def waiting_box(job: Job, now: float, start: float | None, width: int) -> Box:
    """Return how long a job has waited, against Slurm's estimate of its start."""
    inside = width - FRAME_COLUMNS
    waited = max(now - (job.submitted or now), 0)
    caption = [(f"waited {brief_duration(waited)}", "bold")]
    figure = [(f"submitted {moment(job.submitted, now)}" if job.submitted else "", "dim")]
    if not start or start <= now:
        estimate = (
            "it does not start until it is released" if job.is_held else "Slurm has no estimate of its start"
        )
        return Box("In the queue", lines([[*caption, (f" · {estimate}", "dim")]], inside), figure)
    caption.append((f" · starts in about {brief_duration(start - now)}, at {moment(start, now)}", ""))
    drawn = meter(waited / (waited + start - now), max(inside - width_of(caption) - 2, 0), "yellow")
    return Box("In the queue", lines([[*drawn, ("  ", ""), *caption]], inside), figure)
