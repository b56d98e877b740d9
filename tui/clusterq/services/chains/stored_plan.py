"""Changing the plan and script of a job that has not started. Its queued script hands over to the stored one."""

from dataclasses import replace

from clusterq.base.files import write_atomically
from clusterq.plan.links import Links
from clusterq.plan.model import Plan
from clusterq.plan.script.render import render
from clusterq.plan.storage import Values, read_values, to_toml, validate
from clusterq.runs.code.hook import store_edits
from clusterq.runs.code.request import request_of
from clusterq.runs.record import Run
from clusterq.services.chains.makers import follow_outputs
from clusterq.workloads.table import workload_of
from clusterq_ptq.spec import run_files


def with_latest_outputs(run: Run, links: Links) -> tuple[Values, Links]:
    """Return the run's plan and links, with each earlier job's output where its latest attempt puts it."""
    values, inputs, awaited = follow_outputs(read_values(run.plan_path), links)
    return values, replace(links, inputs=inputs, awaited=awaited)


def store_plan(run: Run, values: Values) -> None:
    if values == read_values(run.plan_path):
        return
    plan = validate(Plan, values, f"The plan of job {run.job_id}")
    script = render(plan, workload_of(plan).program(plan))
    if (run.folder / run_files.CODE_TOOLS).is_dir():
        store_edits(run.folder, request_of([plan]))
    write_atomically(run.folder / run_files.SCRIPT, script, private=True)
    write_atomically(run.plan_path, to_toml(plan.model_dump(exclude_none=True)), private=True)
