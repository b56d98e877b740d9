"""A Ray cluster over the job's nodes. The program runs once, on the first node, as its driver."""

from clusterq.plan.launchers.base import Launcher, TaskSettings, TaskShell, helper_command

# The token is in no file and on no command line, where other users could read it.
_NEW_TOKEN = """\
# Ray runs code for whoever reaches its ports, unless it asks for a token. Only this job has this one.
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')}
export RAY_AUTH_TOKEN"""

_SETUP = """\
echo "clusterq: rank $SLURM_NODEID on $SLURMD_NODENAME"
# This runs `ray start` with what Slurm gave the job, and then the program on the first node."""


def _task_shell(settings: TaskSettings) -> TaskShell:
    return TaskShell(_SETUP, helper_command("ray", f'"{settings.gpus_per_node}"', settings))


RAY = Launcher(
    "ray",
    _task_shell,
    starts_ranks=True,
    runs_program_once=True,
    package="ray",
    has_helper=True,
    needs_shebang=True,
    option_files=("ray/scripts/scripts.py", "ray/autoscaler/_private/cli_logger.py"),
    variables={"RAY_AUTH_MODE": "token"},
    batch_shell=_NEW_TOKEN,
    settled_flags="head address port block temp-dir node-ip-address",
)
