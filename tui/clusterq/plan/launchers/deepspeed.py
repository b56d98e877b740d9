"""DeepSpeed's launcher, once on each node, so that nothing logs in from one node to another."""

from clusterq.plan.launchers.base import Launcher, TaskSettings, TaskShell, helper_command, place_ranks


def _task_shell(settings: TaskSettings) -> TaskShell:
    setup = f"""\
{place_ranks(settings)}
# This runs deepspeed.launcher.launch, as `deepspeed` would through ssh, and labels the lines of each rank."""
    return TaskShell(setup, helper_command("deepspeed", '"$ranks"', settings))


DEEPSPEED = Launcher(
    "deepspeed",
    _task_shell,
    starts_ranks=True,
    package="deepspeed",
    has_helper=True,
    needs_shebang=True,
    settled_flags="H hostfile i include e exclude num-nodes num-gpus num-accelerators master-addr master-port "
    "node-rank world-info launcher launcher-args no-ssh no-ssh-check ssh-port force-multi module no-python",
    known_flags="--local_rank --no_local_rank --bind_cores_to_rank --bind_core_list --enable_each_rank_log "
    "--log_level --quiet -q",
)
