"""torchrun, once on each node, with a static rendezvous so that ranks follow Slurm's order of nodes."""

from clusterq.plan.launchers.base import (
    LABEL_TORCHRUN_LINES,
    LOG_FOLDER,
    Launcher,
    TaskSettings,
    TaskShell,
    place_ranks,
)


def _task_shell(settings: TaskSettings) -> TaskShell:
    setup = f"""\
{place_ranks(settings)}
{LABEL_TORCHRUN_LINES}
# torchrun reads $ in arguments as a template; doubled, it arrives as written.
arguments=("${{@:2}}")"""

    options = ""
    if settings.rendezvous_seconds is not None:
        options = f" --rdzv-conf=timeout={settings.rendezvous_seconds}"
    if settings.flags:
        options += f" {settings.flags}"
    command = f"""\
torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" --nproc-per-node="$ranks" \\
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT"{options} \\
    --tee=3 --log-dir="{LOG_FOLDER}" --no-python -- "$1" "${{arguments[@]//\\$/\\$\\$}}\""""
    return TaskShell(setup, command)


TORCHRUN = Launcher(
    "torchrun",
    _task_shell,
    starts_ranks=True,
    package="torch",
    needs_shebang=True,
    option_files=("torch/distributed/run.py",),
    settled_flags="nnodes node-rank nproc-per-node master-addr master-port rdzv-backend rdzv-endpoint rdzv-id "
    "standalone t tee log-dir m module no-python run-path",
)
