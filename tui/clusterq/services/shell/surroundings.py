"""Where a job's program runs on a node, as `clusterq_agent.surroundings` finds it."""

import json
from contextlib import suppress
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.plan.storage import read_values
from clusterq.runs.tracking import TrackedJob
from clusterq.services.agent_step import ask_nodes
from clusterq.slurm.commands import SlurmRefused
from clusterq.slurm.nodelist import expand_nodelist


class Surroundings(NamedTuple):
    """Those of one process."""

    pid: int
    environ: dict[str, str]
    folder: str
    is_contained: bool
    # The kinds of namespace that it has apart from the node's, under nsenter's names.
    namespaces: list[str]
    # What Apptainer has mounted for it, as --bind takes them.
    binds: list[str]


class NodeView(NamedTuple):
    has_started: bool = False
    # The program's or, until it has started, those of the job's newest process on the node.
    program: Surroundings | None = None
    # Those of a process outside any container: on this node if there is one, or else beside the batch script.
    outside: Surroundings | None = None


def expected_place(tracked: TrackedJob) -> str:
    """Return where the job's program will run. Only a plan that clusterq launches tells."""
    run = tracked.run
    if not run or run.workload in ("script", "body"):
        return "anywhere"
    with suppress(ClusterqError, AttributeError):
        if read_values(run.plan_path).get("runtime", {}).get("image"):
            return "container"
    return "step"


def look_at(tracked: TrackedJob, node: str, place: str, seconds: float) -> NodeView:
    """Look at the node, and at the one that runs the batch script. Each waits that long for the program."""
    job = tracked.job
    first = expand_nodelist(job.nodelist)[0]
    try:
        printed = ask_nodes(job, "surroundings", [place, str(seconds)], list(dict.fromkeys([first, node])))
    except SlurmRefused as refusal:
        fix = "A shell needs `srun --overlap --jobid`, which a site may forbid."
        raise ClusterqError(f"Job {job.id} cannot be entered. {refusal.cause}", fix) from refusal
    views = {}
    for text in printed:
        with suppress(ValueError):
            answer, _ = json.JSONDecoder().raw_decode(text)
            program, outside = (answer[key] and Surroundings(**answer[key]) for key in ("program", "outside"))
            views[answer["host"]] = NodeView(answer["has_started"], program, outside)
    here, beside_script = views.get(node, NodeView()), views.get(first, NodeView())
    return here._replace(outside=here.outside or beside_script.outside)
