"""What a job's alerts, and the stacks that were taken of it, add to a diagnosis."""

import os
from dataclasses import replace

from clusterq.base.units import format_duration
from clusterq.explain.diagnosis import UNKNOWN, Diagnosis, Evidence
from clusterq.runs.tracking import TrackedJob
from clusterq.telemetry.alert import Alert
from clusterq.telemetry.alerts import alerts_of, final_stall
from clusterq.telemetry.curve_alerts import divergence_alert, limit_for, time_needed
from clusterq.telemetry.metrics import Metrics
from clusterq.telemetry.metrics_reader import glance
from clusterq.telemetry.node_reports import attempt_folder
from clusterq_agent import stack_files

# A job that hangs ends in one of these ways, none of which tells why.
_ENDS_OF_A_HANG = (UNKNOWN, "cancelled", "time-limit")
# A last pause of this many times the usual gap between two lines may be a hang that the limit cut short.
_SUSPECT_PAUSE_LINES = 10


def explain_alerts(tracked: TrackedJob) -> Diagnosis | None:
    """Return a running job's worst alert, with the others as notes."""
    alerts = alerts_of(tracked, glance(tracked))
    if not alerts:
        return None
    notes = tuple(f"Also {alert.kind}: {alert.summary}" for alert in alerts[1:])
    return replace(_diagnosis(alerts[0]), notes=notes)


def explain_ended_hang(tracked: TrackedJob) -> Diagnosis | None:
    """Return the hang for which the job's last attempt ended itself, as its plan asked."""
    folder = attempt_folder(tracked)
    if not folder or not os.path.lexists(folder / stack_files.HUNG):
        return None
    stall = final_stall(tracked, only_hangs=True)
    if not stall:
        return None
    return replace(_diagnosis(stall), notes=("It was ended for that, as the plan's on_hang asks.",))


def with_final_stall(found: Diagnosis, tracked: TrackedJob) -> Diagnosis:
    """Name the rank and line behind a collective's timeout, or behind a job that hung until it was ended."""
    timed_out = found.kind == "collective-timeout"
    if not timed_out and found.kind not in _ENDS_OF_A_HANG:
        return found
    stall = final_stall(tracked, only_hangs=not timed_out)
    if not stall:
        return found
    stuck = _diagnosis(stall)
    found = replace(
        found, summary=f"{found.summary} {stuck.summary}", evidence=(*found.evidence, *stuck.evidence)
    )
    if stuck.rank is not None:
        found = replace(found, rank=stuck.rank, host=stuck.host)
    if timed_out:
        return found.with_notes(f"`clusterq stacks {tracked.reference}` shows the stacks.")
    if not stuck.certain and stuck.rank is not None:
        return found
    # More time would not have helped.
    return replace(found, fix=stuck.fix, remedy_name="")


def with_training(found: Diagnosis, tracked: TrackedJob) -> Diagnosis:
    """Add what the curves of a job that has ended tell: that it diverged, or how much time it lacked."""
    if found.kind not in (None, *_ENDS_OF_A_HANG) or (tracked.run and tracked.run.workload == "quantize"):
        return found
    metrics = glance(tracked)
    alert = divergence_alert(metrics)
    if alert and found.kind is None:
        return replace(
            _diagnosis(alert), notes=("Slurm shows it as completed, because the program went on.",)
        )
    if alert and found.kind == "time-limit":
        # More time would not have helped.
        return replace(found, summary=f"{found.summary} {alert.summary}", fix=alert.fix, remedy_name="")
    if alert:
        return found.with_notes(alert.summary)
    return _with_pace(found, tracked, metrics) if found.remedy_name == "more-time" else found


def _with_pace(found: Diagnosis, tracked: TrackedJob, metrics: Metrics) -> Diagnosis:
    """Tell how far a job had come at its time limit, and whether it was still moving."""
    job, progress, needed = tracked.job, metrics.progress, time_needed(tracked.job, metrics)
    if not needed or not progress:
        return found
    if pause := suspect_pause(tracked, metrics):
        return found.with_notes(f"{pause.summary} If that is a hang, more time will not help.")
    note = (
        f"It reached {progress.unit} {progress.step} of {progress.total}, "
        f"and at that pace needs about {format_duration(needed)} in all."
    )
    # The remedy is never less than twice the limit, since the last steps may be followed by other work.
    needs_more = limit_for(needed) > 2 * (job.time_limit or job.elapsed)
    return replace(found, notes=(*found.notes, note), needed_seconds=needed if needs_more else None)


def suspect_pause(tracked: TrackedJob, metrics: Metrics) -> Alert | None:
    """Return the standstill in which a job ended, if that was too short to count as a hang but may have been one."""
    elapsed, progress = tracked.job.elapsed, metrics.progress
    if not progress or not progress.seconds_per_step:
        return None
    usual_gap = progress.seconds_per_step * progress.steps_per_line
    # A rough pace counts the pause itself, so half of the job's time is suspect at any pace.
    least_seconds = min(_SUSPECT_PAUSE_LINES * usual_gap, elapsed / 2)
    pause = final_stall(tracked, only_hangs=False, least_seconds=least_seconds)
    # Where no rank stands out, the alert is uncertain only as to who is to blame.
    return pause if pause and (pause.certain or pause.rank is None) else None


def _diagnosis(alert: Alert) -> Diagnosis:
    return Diagnosis(
        alert.kind,
        alert.summary,
        alert.fix,
        host=alert.host,
        rank=alert.rank,
        evidence=tuple(map(Evidence, alert.evidence)),
        certain=alert.certain,
        remedy_name=alert.remedy_name,
        needed_seconds=alert.needed_seconds,
    )
