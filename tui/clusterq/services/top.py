"""One look at a job: what it uses and how it goes, or how well it used its request."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from clusterq.runs.lookup import require_known_state
from clusterq.runs.tracking import TrackedJob
from clusterq.services.jobs import find_and_record, tasks_in_words
from clusterq.services.resources import present_use
from clusterq.telemetry.alerts import Alert, alerts_of
from clusterq.telemetry.efficiency import Efficiency, efficiency_of
from clusterq.telemetry.metrics import Metrics
from clusterq.telemetry.metrics_reader import glance
from clusterq.telemetry.resources import Resources
from clusterq.telemetry.resources_reader import ResourcesReader

if TYPE_CHECKING:
    from clusterq.workloads.remedy import Remedy

_FRACTIONS = ("time_fraction", "cpu_fraction", "memory_fraction", "gpu_memory_fraction")


@dataclass
class Top:
    tracked: TrackedJob
    resources: Resources = field(default_factory=Resources)
    metrics: Metrics = field(default_factory=Metrics)
    alerts: list[Alert] = field(default_factory=list)
    efficiency: Efficiency | None = None
    advice: "Remedy | None" = None
    advice_line: str = ""
    notes: list[str] = field(default_factory=list)


def look_at(reference: str) -> Top:
    parts = find_and_record(reference)
    require_known_state(parts[:1])
    top, job = Top(parts[0]), parts[0].job
    if tasks := tasks_in_words(parts):
        top.notes.append(f"{tasks} This is about {job.id}.")
    if job.state == "PENDING":
        top.notes.append(
            f"It uses nothing while it waits. `clusterq why {top.tracked.whole_id}` says what for."
        )
        return top
    top.metrics = glance(top.tracked)
    if job.has_ended:
        _add_efficiency(top)
    elif job.state == "RUNNING":
        top.resources, error = present_use(top.tracked)
        if error:
            top.notes.append(f"{error.cause} {error.fix}")
        if 0 < len(top.resources.nodes) < job.nodes:
            top.notes.append(f"Only {len(top.resources.nodes)} of its {job.nodes} nodes gave a sample.")
    else:
        top.resources = ResourcesReader.of_job(top.tracked).current(job.restarts)
    top.alerts = alerts_of(top.tracked, top.metrics, top.resources)
    return top


def _add_efficiency(top: Top) -> None:
    # Advice needs the planner, which takes longer to import than a running job takes to read.
    from clusterq.services.advice import advice_for, advice_line

    top.resources = ResourcesReader.of_job(top.tracked).latest()
    top.efficiency = efficiency_of(top.tracked)
    if not top.efficiency:
        top.notes.append("It has no samples: it ran without clusterq's agent, or for less than a second.")
        return
    top.advice = advice_for(top.tracked, top.efficiency)
    if top.advice:
        top.advice_line = advice_line(top.tracked, top.advice)
    elif top.tracked.job.state != "COMPLETED":
        top.notes.append("It did not complete, so its use does not tell what to ask for. See `clusterq why`.")


def as_json(top: Top) -> dict[str, Any]:
    job, progress = top.tracked.job, top.metrics.progress
    nodes = []
    for node in top.resources.nodes:
        nodes.append({key: value for key, value in asdict(node).items() if key != "ranks"})
    efficiency = advice = None
    if top.efficiency:
        efficiency = asdict(top.efficiency) | {name: getattr(top.efficiency, name) for name in _FRACTIONS}
    if top.advice:
        advice = {"changes": top.advice.changes, "command": top.advice_line}
    return {
        "job_id": job.id,
        "state": job.state,
        "elapsed": job.elapsed,
        "time_limit": job.time_limit,
        "nodes": nodes,
        "ranks": [asdict(rank) for rank in top.resources.ranks],
        "progress": progress._asdict() if progress else dict.fromkeys(("step", "total", "eta_seconds")),
        "alerts": [alert.as_json() for alert in top.alerts],
        "efficiency": efficiency,
        "advice": advice,
        "notes": top.notes,
    }
