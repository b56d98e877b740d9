"""What a form starts with, for a job that is to come after others."""

from clusterq.plan.storage import Values
from clusterq.plan.template_catalogue import read_template
from clusterq.runs.chain_links import origin_of
from clusterq.runs.group import runs_of
from clusterq.runs.tracking import TrackedJob
from clusterq.services.chains.makers import maker_at
from clusterq.slurm.arrays import without_throttle


def values_after(targets: list[TrackedJob]) -> Values:
    """Return `after`, and the earlier job's output as the model of the kind of job that usually follows."""
    values: Values = {"after": _references(targets)}
    run = targets[0].run
    if targets[1:] or not run:
        return values
    # It is the latest attempt that will be waited for.
    maker = maker_at(str(origin_of(run)))
    if run.group or not maker or not maker.output:
        return values
    if run.workload == "quantize":
        evaluate = {"model": maker.output, "tasks": read_template("evaluate")["evaluate"]["tasks"]}
        return values | {"evaluate": evaluate, "serve": {"model": maker.output}}
    return values | {"quantize": {"model": maker.output}}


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
