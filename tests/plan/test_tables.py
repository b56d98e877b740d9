"""Every launcher and workload works with every other, and no other name is taken for one of them."""

import pytest

from clusterq.base.errors import BadInput
from clusterq.plan.launchers import LAUNCHERS
from clusterq.plan.launchers.base import TaskSettings
from clusterq.plan.model import WORKLOADS
from clusterq.plan.script.render import render
from support.plans import draft, shellcheck

EXAMPLES = {"quantize": {"model": "a/b"}, "comm_test": {"device": "cpu"}, "command": ["x.py"], "body": "true"}
EXAMPLES |= {"serve": {"model": "a/b"}, "evaluate": {"model": "a/b"}}
EXAMPLES |= {"jupyter": {"folder": "."}, "tensorboard": {"logdir": "."}, "shell": True}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_workload_renders_under_each_launcher(launcher, workload):
    made = draft({workload: EXAMPLES[workload], "launch.launcher": launcher, "resources.gpus_per_node": 4})
    ranks = (
        1 if workload in ("serve", "evaluate", "jupyter", "tensorboard", "shell") or launcher == "ray" else 4
    )
    assert (made.plan.workload, made.plan.world_size) == (workload, ranks)
    shellcheck(made.script)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_shell_can_stand_between_single_quotes(launcher):
    shell = LAUNCHERS[launcher].task_shell(TaskSettings("4", "4", 60, "$flags"))
    assert "'" not in shell.setup + shell.command


def test_an_unknown_launcher_is_refused_and_never_rendered():
    with pytest.raises(BadInput, match=r"launch\.launcher must be 'torchrun'.*'srun'"):
        draft({"launch.launcher": "mpirun"})
    made = draft()
    unchecked = made.plan.launch.model_copy(update={"launcher": "mpirun"})
    with pytest.raises(KeyError, match="mpirun"):
        render(made.plan.model_copy(update={"launch": unchecked}), made.program)
