"""The workload of an allocation that `clusterq shell` makes. Its program holds the nodes, in the plan's environment."""

from clusterq.plan.defaults import Defaults
from clusterq.plan.model import Plan
from clusterq.plan.program import Program
from clusterq.workloads.base import Workload
from clusterq.workloads.one_process import one_rank_on_each_node
from clusterq_ptq.spec import run_files

LEASE_SECONDS = 240
_LOOKS = 8


def holder(seconds: float) -> str:
    """Return shell that ends once the lease has stood still for that long, as it does when its writer is killed.

    It compares the file's content, since the clocks of two machines may differ. An image may have nothing but bash.
    """
    return (
        f"for ((misses = 0; misses < {_LOOKS}; misses++)); do read -rt {seconds / _LOOKS:g} <> <(:); "
        f'read -r now 2> /dev/null < "$CLUSTERQ_RUN_DIR/{run_files.LEASE}"; '
        '[[ $now == "$last" ]] || misses=-1; last=$now; done; '
        'echo "clusterq: no shell holds this allocation any more, so it is released"'
    )


class ShellWorkload(Workload):
    uses_active_environment = True

    def defaults(self, plan: Plan) -> Defaults:
        return {"name": "shell"} | one_rank_on_each_node(plan)

    def program(self, plan: Plan) -> Program:
        return Program(["bash", "-c", holder(LEASE_SECONDS)])
