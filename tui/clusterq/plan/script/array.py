"""The script of a sweep's array. Each task only hands over to the script in its own run directory."""

from clusterq.plan.model import Plan
from clusterq.plan.script.directives import directive_lines
from clusterq.plan.script.gate import source_script_in
from clusterq_ptq.spec import run_files

_COMMANDS = f"""\
# Written by clusterq. Task N is the run in FOLDER.N: sbatch [options] {run_files.SCRIPT} FOLDER
clusterq_run=$1.$SLURM_ARRAY_TASK_ID
# A run takes its copy of the payload when it starts, since an image sees no other folder than the run's.
if [[ -d $1/{run_files.PAYLOAD} && ! -d $clusterq_run/{run_files.PAYLOAD} ]]; then
    cp -rT "$1/{run_files.PAYLOAD}" "$clusterq_run/.{run_files.PAYLOAD}" &&
        mv "$clusterq_run/.{run_files.PAYLOAD}" "$clusterq_run/{run_files.PAYLOAD}"
fi
# The id of an array's last task would name the whole array.
# shellcheck disable=SC2034
clusterq_task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
{source_script_in("$clusterq_run")}
"""


def array_script(plan: Plan, indexes: str) -> str:
    """Return the script for runs that all have this plan's directives."""
    resources = plan.resources.model_copy(update={"array": indexes})
    directives = directive_lines(plan.model_copy(update={"resources": resources}))
    return "\n".join(["#!/bin/bash", *directives, "", _COMMANDS])
