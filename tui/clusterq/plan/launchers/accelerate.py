"""accelerate, once on each node. Its config says how to train, and the job says how many ranks there are."""

from clusterq.plan.launchers.base import (
    LABEL_TORCHRUN_LINES,
    Launcher,
    TaskSettings,
    TaskShell,
    helper_command,
    place_ranks,
)


def _task_shell(settings: TaskSettings) -> TaskShell:
    setup = f"""\
{place_ranks(settings)}
{LABEL_TORCHRUN_LINES}
# This runs `accelerate launch`, with a copy of its config that has the machines and ranks of this job."""
    timeout = []
    if settings.rendezvous_seconds is not None:
        timeout = [f"--rdzv_conf=timeout={settings.rendezvous_seconds}"]
    return TaskShell(setup, helper_command("accelerate", '"$ranks"', settings, *timeout))


ACCELERATE = Launcher(
    "accelerate",
    _task_shell,
    starts_ranks=True,
    package="accelerate",
    has_helper=True,
    needs_shebang=True,
    option_files=("accelerate/commands/launch.py",),
    settled_flags="num-machines num-processes machine-rank main-process-ip main-process-port gpu-ids "
    "rdzv-backend same-network deepspeed-hostfile deepspeed-multinode-launcher deepspeed-inclusion-filter "
    "deepspeed-exclusion-filter mpirun-hostfile tpu t tee log-dir m module no-python",
)
