"""The script's part in a change to the waiting job, by `clusterq edit` or by scontrol."""

from clusterq.plan.model import Plan
from clusterq.plan.script.ending import NOTE_REQUEST, this_job
from clusterq.plan.script.shell import RUN_DIR
from clusterq_ptq.spec import run_files

_TASKS = """\
if [[ ${SLURM_NTASKS_PER_NODE:-} ]]; then
    [[ ! $clusterq_request =~ NtasksPerN:B:S:C=([1-9][0-9]*) ]] || SLURM_NTASKS_PER_NODE=${BASH_REMATCH[1]}
    export SLURM_NTASKS=$((SLURM_NTASKS_PER_NODE * SLURM_JOB_NUM_NODES))
    export SLURM_NPROCS=$SLURM_NTASKS
fi"""

_GPUS = """\
if [[ ${SLURM_GPUS_PER_NODE:-} && $clusterq_request =~ TresPerNode=[^[:space:]]*gpu:([^,[:space:]]+) ]]; then
    [[ $SLURM_GPUS_PER_NODE == *,* ]] || SLURM_GPUS_PER_NODE=${BASH_REMATCH[1]}
    [[ $SLURM_GPUS_PER_NODE != ?(*:)0 ]] || unset SLURM_GPUS_PER_NODE
fi"""


def follow_request(plan: Plan) -> str:
    """Return the lines that keep Slurm's record of the job, and bring sbatch's variables in line with it."""
    name = run_files.SLURM_RECORD
    if plan.resources.array:
        name = run_files.task_slurm_record("$SLURM_ARRAY_TASK_ID")
    note = f"""\
# The request may be changed after the submit. `clusterq resubmit` learns of that from this file.
{NOTE_REQUEST}() {{
    clusterq_request=$(timeout 20 scontrol show job {this_job(plan)} 2> /dev/null) || return 0
    grep -v SubmitLine= <<< "$clusterq_request"$'\\nEnd=yes' > "{RUN_DIR}/{name}" || true
}}
{NOTE_REQUEST}
# After a change these variables still have the old counts, and srun would obey them."""
    parts = [note, _GPUS] if _has_fixed_tasks(plan) else [note, _TASKS, _GPUS]
    return "\n".join(parts)


def _has_fixed_tasks(plan: Plan) -> bool:
    return any(word.startswith(("--ntasks=", "-n")) for word in plan.resources.directives)
