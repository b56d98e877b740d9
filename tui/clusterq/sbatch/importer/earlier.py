"""Scripts as earlier releases wrote them, so that those still import as plans."""

import re

from clusterq.plan.model import Plan
from clusterq.plan.script.launch import LINGER_FLAG, NODES_BY_TASK, linger
from clusterq.plan.script.render import MAKE_RUN_DIR_ABSOLUTE, render

_NODES_BY_LABEL = (
    "CLUSTERQ_NODES=$(srun --label --export=ALL printenv SLURMD_NODENAME | sort -n | sed 's/.* //')"
)


def as_first_released(plan: Plan) -> str:
    script = render(plan).replace(NODES_BY_TASK, _NODES_BY_LABEL)
    for later in (MAKE_RUN_DIR_ABSOLUTE, linger(plan), f" {LINGER_FLAG}"):
        script = script.replace(later, "")
    return re.sub(r"clusterq_(?=exit_file|max_retries|warned)", "", script)
