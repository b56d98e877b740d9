"""What a form starts with, for a job that is to come after others."""

from contextlib import suppress

from clusterq.base.errors import ClusterqError
from clusterq.plan.outputs import output_of
from clusterq.plan.storage import Values, read_values
from clusterq.plan.template_catalogue import read_template
from clusterq.runs.group import runs_of
from clusterq.runs.tracking import TrackedJob
from clusterq.slurm.arrays import without_throttle


def values_after(targets: list[TrackedJob]) -> Values:
    """Return `after`, and the earlier job's output as the model of whichever kind of job the user then chooses."""
    values: Values = {"after": _references(targets)}
    run = targets[0].run
    if targets[1:] or not run:
        return values
    with suppress(ClusterqError):
        output = output_of(read_values(run.plan_path))
        if run.workload == "quantize":
            tasks = read_template("evaluate")["evaluate"]["tasks"]
            return values | {"evaluate": {"model": output, "tasks": tasks}, "serve": {"model": output}}
        if output:
            return values | {"quantize": {"model": output}}
    return values


def _references(targets: list[TrackedJob]) -> list[str]:
    """Name a sweep whose runs are all among them by its id, so that their reruns count too."""
    folders = {tracked.run.folder for tracked in targets if tracked.run}
    groups = {tracked.run.group for tracked in targets if tracked.run and tracked.run.group}
    whole = {group for group in groups if all(run.folder in folders for run in runs_of(group))}
    references = []
    for tracked in targets:
        run = tracked.run
        if run and run.group:
            references.append(run.group if run.group in whole else tracked.reference)
        else:
            # An array's row stands for all of its tasks, also those that Slurm lists apart.
            is_one_task = len(targets) == 1 and tracked.job.task.isdecimal()
            own_id = without_throttle(tracked.job.id) if is_one_task else tracked.job.parent_id
            references.append(own_id if tracked.has_its_id else tracked.reference)
    return list(dict.fromkeys(references))
