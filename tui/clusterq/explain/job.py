"""A job that has started: Slurm's record, the logs and the events, weighed together."""

import os
import shlex
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from clusterq.base.units import format_duration
from clusterq.explain import ranks as events
from clusterq.explain.alerts import explain_alerts, explain_ended_hang, with_final_stall, with_training
from clusterq.explain.cause import RESTARTING_KINDS
from clusterq.explain.diagnosis import UNKNOWN, Diagnosis, Evidence
from clusterq.explain.failure import JobFacts, diagnose_logs, diagnose_text, from_rule
from clusterq.explain.requeueing import with_requeue_advice
from clusterq.explain.rule_set import rule_set
from clusterq.runs.events import EventReader, RankStatus
from clusterq.runs.own_lines import OwnLines, own_lines
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.cluster import Cluster, Node
from clusterq.slurm.jobs import Job
from clusterq.slurm.nodelist import expand_nodelist

# Few answers need the nodes' states, so they are read on demand.
ReadCluster = Callable[[], Cluster | None]

_STOPPED_AS = {
    "TIMEOUT": "time-limit",
    "DEADLINE": "time-limit",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node-failure",
    "BOOT_FAIL": "node-failure",
    "CANCELLED": "cancelled",
}
_VAGUE_KINDS = (UNKNOWN, "collective-timeout")
_QUIET_LOG_SECONDS = 1800
# A shorter silence is not worth a word.
_PAUSE_SECONDS = 20


def explain_ended(tracked: TrackedJob, read_cluster: ReadCluster) -> Diagnosis:
    own = [own_lines(tracked, path) for path in _logs(tracked)]
    if tracked.job.state == "COMPLETED":
        # Slurm's word is overruled only by lines that are surely this job's.
        sure = [lines for lines in own if not (lines.caveat or lines.follows_failure)]
        found = _explain_ended(tracked, sure, read_cluster)
    elif hang := explain_ended_hang(tracked):
        return hang
    else:
        found = with_final_stall(_explain_ended(tracked, own, read_cluster), tracked)
    if not any(lines.caveat for lines in own):
        found = with_training(found, tracked)
    return _with_caveats(with_requeue_advice(found, tracked), own)


def _explain_ended(tracked: TrackedJob, own: list[OwnLines], read_cluster: ReadCluster) -> Diagnosis:
    job, ranks = tracked.job, _ranks(tracked)
    logs = [lines.path for lines in own if not lines.is_lost]
    failed = job.state not in ("COMPLETED", "UNKNOWN")
    not_stopped = job.state in ("COMPLETED", "FAILED", "OUT_OF_MEMORY")
    facts = _job_facts(job, ranks, own, failed=failed, not_stopped=not_stopped)
    found = diagnose_logs(logs, replace(facts, stopped_as=_STOPPED_AS.get(job.state)))
    if job.state == "COMPLETED":
        if not found or found.kind == UNKNOWN or not found.certain:
            return Diagnosis(None, "It completed, and its log shows no failure." if logs else "It completed.")
        return found.with_notes(
            "Slurm shows it as completed, because the script did not pass the failure on."
        )
    if not found:
        return _forgotten_job(had_log=bool(own), has_log=bool(logs))
    found = _with_events(_with_exit_status(found, job), ranks)
    if found.kind == "node-failure" and not found.host:
        found = _with_dead_node(found, facts.nodes, read_cluster)
    if own and not logs and found.kind == UNKNOWN:
        summary = f"It ended as {job.state}, and the log no longer tells why."
        found = replace(found, summary=summary, fix="Run it again with a log of its own.")
    if not own and found.kind != "log-file-unwritable":
        found = found.with_notes(f"There is no readable log at {tracked.log_path()}.")
        if found.kind == UNKNOWN:
            found = replace(found, fix="Run it again with a log that is kept.")
    return replace(found, evidence=(*found.evidence, _slurm_record(job)))


def _forgotten_job(*, had_log: bool, has_log: bool) -> Diagnosis:
    """Return what can be said of a job that Slurm has forgotten, and whose log shows no failure."""
    if has_log:
        summary = "Slurm no longer knows how it ended, and its log shows no failure."
        return Diagnosis(UNKNOWN, summary, "Read the end of its log.", certain=False)
    if had_log:
        return Diagnosis(UNKNOWN, "Slurm no longer knows how it ended.", certain=False)
    summary = "Slurm no longer knows it, and it left no log: it may never have started."
    return Diagnosis(UNKNOWN, summary, certain=False)


def explain_running(tracked: TrackedJob, read_cluster: ReadCluster) -> Diagnosis:
    own = [own_lines(tracked, path) for path in _logs(tracked)]
    return _with_caveats(_explain_running(tracked, own, read_cluster), own)


def _explain_running(tracked: TrackedJob, own: list[OwnLines], read_cluster: ReadCluster) -> Diagnosis:
    job, ranks = tracked.job, _ranks(tracked)
    logs = [lines.path for lines in own if not lines.is_lost]
    facts = _job_facts(job, ranks, own, failed=False, not_stopped=job.state != "COMPLETING")
    found = diagnose_logs(logs, facts)
    if found and found.certain:
        found = with_requeue_advice(with_final_stall(_with_events(found, ranks), tracked), tracked)
        return found.with_notes(f"The job is still {job.state.lower()}, and holds its nodes.")
    if _dead_nodes(facts.nodes, read_cluster):
        found = _with_dead_node(from_rule(rule_set().first_of("node-failure")), facts.nodes, read_cluster)
        return replace(found, certain=False).with_notes(
            "Slurm ends the job if the node does not answer soon."
        )
    alerted = explain_alerts(tracked) if job.state == "RUNNING" else None
    if alerted and alerted.kind == "rank-stuck" and alerted.rank is not None:
        return alerted
    if job.state == "RUNNING" and (silent := events.explain_silence(ranks, time.time())):
        return silent
    if alerted:
        return alerted
    quiet = time.time() - max((path.stat().st_mtime for path in logs), default=time.time())
    quiet = min(quiet, job.elapsed)
    if not ranks and quiet > _QUIET_LOG_SECONDS:
        summary = f"It is {job.state.lower()}, but has printed nothing for {format_duration(quiet)}."
        fix = "Python may be buffering: set PYTHONUNBUFFERED=1. If it hangs, `clusterq stacks` shows where."
        return Diagnosis(UNKNOWN, summary, fix, certain=False)
    if job.state == "RUNNING" and quiet > _PAUSE_SECONDS:
        silence = f"It is running, and has printed nothing for {format_duration(quiet)}."
        return Diagnosis(None, silence, notes=("So far, nothing else points to a hang.",))
    return Diagnosis(None, f"It is {job.state.lower()}, and shows no sign of trouble.")


def explain_requeue(tracked: TrackedJob, read_cluster: ReadCluster) -> Diagnosis | None:
    """Tell why a pending job is back in the queue, if it has run before."""
    if hang := explain_ended_hang(tracked):
        return hang
    job, logs = tracked.job, _logs(tracked)
    shared = [own_lines(tracked, path) for path in logs if job.restarts and tracked.may_share(path)]
    spans = {lines.path: lines.spans[-1] for lines in shared if lines.spans and not lines.caveat}
    logs = [path for path in logs if path in spans or not tracked.may_share(path)]
    found = diagnose_logs(logs, JobFacts(spans=spans)) if logs else None
    if found and found.kind in RESTARTING_KINDS and (found.kind != "node-failure" or found.host):
        return with_requeue_advice(found, tracked)
    if not logs:
        return None
    # A dead node writes nothing, and Slurm forgets which nodes a requeued job had.
    cluster = read_cluster()
    nodes = [status.host for status in _ranks(tracked)]
    if cluster and not nodes:
        nodes = [node.name for node in cluster.nodes_in(cluster.partitions_named(job.partition))]
    node_failure = found if found and found.kind == "node-failure" else None
    if len(_dead_nodes(nodes, read_cluster)) != 1:
        return node_failure
    guess = replace(from_rule(rule_set().first_of("node-failure")), certain=False)
    return _with_dead_node(node_failure or guess, nodes, read_cluster)


def _logs(tracked: TrackedJob) -> list[Path]:
    paths = dict.fromkeys([tracked.log_path("stderr"), tracked.log_path("stdout")])
    return [
        path for path in paths if os.access(path, os.R_OK) and path.is_file() and tracked.has_written(path)
    ]


def _with_caveats(found: Diagnosis, own: list[OwnLines]) -> Diagnosis:
    """Say where a log was shared. Nothing is certain that rests on lines which may be another job's."""
    for lines in own:
        if not lines.caveat:
            continue
        advice = "Put %j in its name."
        if lines.is_guess:
            advice = f"`clusterq why {shlex.quote(str(lines.path))}` reads it as it is."
        found = found.with_notes(f"{lines.caveat} {advice}")
        if found.location and found.location.path == lines.path:
            found = replace(found, certain=False)
    return found


def _ranks(tracked: TrackedJob) -> list[RankStatus]:
    return EventReader(tracked.run.folder).poll() if tracked.run else []


def _job_facts(
    job: Job, ranks: list[RankStatus], own: list[OwnLines], *, failed: bool, not_stopped: bool
) -> JobFacts:
    return JobFacts(
        failed=failed,
        not_stopped=not_stopped,
        nodes=expand_nodelist(job.nodelist),
        hosts={status.rank: status.host for status in ranks},
        spans={lines.path: lines.spans[-1] for lines in own if lines.spans},
    )


def _slurm_record(job: Job) -> Evidence:
    """Return how the job ended, in the words of `scontrol show job`."""
    text = f"JobState={job.state}"
    if job.reason:
        text += f" Reason={job.reason}"
    if job.exit_status is not None:
        text += f" ExitCode={job.exit_status}:{job.exit_signal or 0}"
    if job.state == "TIMEOUT" and job.time_limit:
        text += f" TimeLimit={format_duration(job.time_limit)}"
    return Evidence(text)


def _with_exit_status(found: Diagnosis, job: Job) -> Diagnosis:
    """Add what Slurm's state and exit status tell, where the logs told less."""
    if job.state == "OUT_OF_MEMORY" and (
        found.kind in (*_VAGUE_KINDS, "host-oom", "crash") or not found.certain
    ):
        known = found if found.kind == "host-oom" else Diagnosis(None, "")
        oom = from_rule(rule_set().first_of("host-oom"), *known.evidence)
        return replace(oom, rank=known.rank, host=known.host)
    if found.kind != UNKNOWN:
        return found
    if (by_record := diagnose_text(_slurm_record(job).text)) and by_record.kind != UNKNOWN:
        return replace(by_record, evidence=found.evidence)
    number = job.exit_signal or max((job.exit_status or 0) - 128, 0)
    if number in set(signal.Signals):
        return found.with_notes(f"Its exit code means that it died of {signal.Signals(number).name}.")
    return found


def _with_events(found: Diagnosis, ranks: list[RankStatus]) -> Diagnosis:
    """Add what the payload's events tell: the error's code, and the rank that failed or fell silent."""
    found = events.corrected_by_code(found, ranks)
    error = events.first_error(ranks)
    if error and found.kind in _VAGUE_KINDS:
        return error
    if error and found.rank is None and found.kind == error.kind:
        return replace(found, rank=error.rank, host=error.host)
    if found.rank is None and found.kind in (*_VAGUE_KINDS, "host-oom", "crash", "time-limit"):
        silent = events.first_to_fall_silent(ranks)
        return events.blame(found, silent) if silent else found
    return found


def _dead_nodes(names: list[str], read_cluster: ReadCluster) -> list[Node]:
    cluster = read_cluster()
    if not cluster:
        return []
    wanted = set(names)
    dead = []
    for node in cluster.nodes:
        is_down = "DOWN" in node.state or "NOT_RESPONDING" in node.state
        if node.name in wanted and is_down and "POWERING_UP" not in node.state:
            dead.append(node)
    return dead


def _with_dead_node(found: Diagnosis, names: list[str], read_cluster: ReadCluster) -> Diagnosis:
    dead = _dead_nodes(names, read_cluster)
    states = (
        Evidence(f"NodeName={node.name} State={'+'.join(node.state)} Reason={node.reason}")
        for node in dead[:3]
    )
    host = ",".join(node.name for node in dead) or (names[0] if len(names) == 1 else None)
    return replace(found, host=host, evidence=(*found.evidence, *states))
