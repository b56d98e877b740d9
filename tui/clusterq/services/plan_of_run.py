"""The plan with which a run is submitted again."""

from typing import NamedTuple

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding
from clusterq.plan.merge import nest, stack, without
from clusterq.plan.profile import Profile, load_profile
from clusterq.plan.storage import Values
from clusterq.runs.amended_plan import amended, amended_values
from clusterq.runs.record import Run
from clusterq.services.kept_changes import catch_up, kept_changes
from clusterq.services.planning import Planner
from clusterq.slurm.arrays import tasks_of, with_throttle_of

# A submit pins these, and they mean nothing for another model.
COMMIT_KEYS = ["quantize.revision", "quantize.pin"]


def values_of_run(run: Run, job_id: str = "") -> Values:
    """Return a run's plan as it was asked for and edited, so that defaults follow whatever is changed."""
    if not run.plan_path.exists():
        raise BadInput(
            f"Job {run.job_id} was a script submitted unchanged, so it has no plan to change.",
            f"Edit {run.script} and submit it again, or turn it into a plan with `clusterq import`.",
        )
    values = without(amended_values(run, job_id), amended(run, job_id).defaulted)
    # The file spells out every key, and an empty list would read as the wish to clear a profile's.
    for name, table in values.items():
        if isinstance(table, dict):
            values[name] = {key: item for key, item in table.items() if item not in ([], {})}
    return values


class PlanOfRun(NamedTuple):
    planner: Planner
    values: Values
    notes: list[Finding]


def rerun(
    run: Run, changes: Values, site: str | None = None, job_id: str = "", *, is_caught_up: bool = False
) -> PlanOfRun:
    if run.workload == "shell":
        fix = f"For another like it: clusterq shell --like {run.job_id}"
        raise BadInput(f"Job {run.job_id} was the allocation of a shell, and has no program to run.", fix)
    profile = load_profile(site)
    if not site:
        # The run's plan already holds what its profile said, so only a profile that is named is laid over it.
        profile = Profile(profile.path, run.folder.parent, profile.gpu_memory_gib)
    if not job_id and (tasks := changes.get("resources", {}).get("array")):
        job_id = f"{run.job_id}_{tasks}"
    if not is_caught_up:
        catch_up(run)
    notes = kept_changes(run, job_id, frozenset(changes.get("resources", {})))
    before = values_of_run(run, job_id)
    # The job keeps its commits, so that it can use its save.
    model = before.get("quantize", {}).get("model")
    if changes.get("quantize", {}).get("model", model) != model:
        before = without(before, COMMIT_KEYS)
    values = stack(before, profile.plan_values, changes)
    dependency = before.get("resources", {}).get("dependency")
    if dependency and "dependency" not in changes.get("resources", {}) and dependency != "singleton":
        message = f"It keeps the dependency {dependency}. Once Slurm has forgotten a job, it no longer waits for it."
        notes.append(
            Finding("dependency", "warning", message, "Name the new job with -d, or drop it with -d ''.")
        )
    return PlanOfRun(Planner(profile, earlier=run, params=run.params), values, notes)


def only_tasks_of(job_id: str, run: Run) -> Values:
    """Return the change with which a rerun of 12_3 or 12_[3-5] leaves the array's other tasks out."""
    tasks = with_throttle_of(run.array, tasks_of(job_id))
    # A sweep's run is a plan of its own.
    return nest({"resources.array": tasks}) if tasks and not run.task else {}
