"""The variables in which Slurm tells a job its shape, and the options without which they are missing."""

from clusterq.sbatch.request import Request

NODE_COUNT = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
TASK_COUNT = ("SLURM_NTASKS", "SLURM_NPROCS")
NODE_LIST = ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_STEP_NODELIST")
PER_TASK = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID", "SLURM_GTIDS")
# srun sets these, so the batch shell does not have them.
STEP_ONLY = (
    "SLURM_STEP_NODELIST",
    "SLURM_STEP_NUM_NODES",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LAUNCH_NODE_IPADDR",
)
# Each holds its option's value as written.
FROM_OPTION = {
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
}
_OTHERS = """
ARRAY_JOB_ID ARRAY_TASK_COUNT ARRAY_TASK_ID ARRAY_TASK_MAX ARRAY_TASK_MIN ARRAY_TASK_STEP CLUSTER_NAME CPUS_ON_NODE
CPUS_PER_GPU GPUS_ON_NODE GPUS_PER_SOCKET GPUS_PER_TASK JOBID JOB_ACCOUNT JOB_CPUS_PER_NODE JOB_GID JOB_GPUS JOB_ID
JOB_NAME JOB_PARTITION JOB_QOS JOB_UID JOB_USER MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE NODE_ALIASES NTASKS_PER_CORE
NTASKS_PER_GPU NTASKS_PER_SOCKET RESTART_COUNT SRUN_COMM_HOST SRUN_COMM_PORT STEPID STEP_GPUS STEP_ID STEP_RESV_PORTS
STEP_TASKS_PER_NODE SUBMIT_DIR SUBMIT_HOST TASKS_PER_NODE TASK_PID TMPDIR TOPOLOGY_ADDR
"""
KNOWN = frozenset((*NODE_COUNT, *TASK_COUNT, *NODE_LIST, *PER_TASK, *STEP_ONLY, *FROM_OPTION)) | {
    f"SLURM_{name}" for name in _OTHERS.split()
}
_COUNT_TASKS = (
    "ntasks",
    "ntasks-per-node",
    "ntasks-per-gpu",
    "ntasks-per-socket",
    "ntasks-per-core",
    "gpus-per-task",
)


def counts_tasks(request: Request) -> bool:
    """Return whether the batch shell has SLURM_NTASKS."""
    return any(option in request for option in _COUNT_TASKS)


def why_missing(name: str, job: Request, step: Request | None) -> str | None:
    """Say why a shell lacks one of these variables, if it does. Without `step`, it is the batch shell."""
    if name == "SLURM_GPUS_PER_TASK":
        return "newer releases of Slurm, such as 24.11, do not set it even with --gpus-per-task"
    option = FROM_OPTION.get(name)
    if option and option not in job and (step is None or option not in step):
        return f"Slurm sets it only with --{option}"
    if step is not None:
        return None
    if name in STEP_ONLY:
        return "Slurm sets it only for the tasks of srun"
    if name in TASK_COUNT and not counts_tasks(job):
        return "the batch shell has it only with --ntasks or --ntasks-per-node"
    return None
