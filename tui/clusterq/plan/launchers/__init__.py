"""The launchers, by the name that `--launcher` takes.

They know nothing of the Plan, which itself depends on them for its counts of tasks and ranks.
"""

from clusterq.plan.launchers.accelerate import ACCELERATE
from clusterq.plan.launchers.deepspeed import DEEPSPEED
from clusterq.plan.launchers.ray import RAY
from clusterq.plan.launchers.srun import SRUN
from clusterq.plan.launchers.torchrun import TORCHRUN

LAUNCHERS = {
    TORCHRUN.name: TORCHRUN,
    SRUN.name: SRUN,
    ACCELERATE.name: ACCELERATE,
    DEEPSPEED.name: DEEPSPEED,
    RAY.name: RAY,
}
DEFAULT_LAUNCHER = TORCHRUN
