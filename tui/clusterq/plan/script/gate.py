"""The lines with which a job that comes after others checks what they left, and takes up its latest script."""

import sys

from clusterq.plan.model import Plan
from clusterq.plan.script.shell import RUN_DIR, quote
from clusterq_ptq.spec import run_files

# Any other failure means that the node cannot run clusterq, and the job then goes on with its own checks.
REFUSED_STATUS = 2


def gate(plan: Plan) -> str:
    if not plan.after:
        return ""
    script = f'"{RUN_DIR}/{run_files.SCRIPT}"'
    return f"""\
# Slurm runs the script as it was submitted. The run directory's follows an earlier job's output if that moves.
if [[ -f {RUN_DIR}/{run_files.CHAIN} && ! $0 -ef {script} ]]; then
    if [[ -f {RUN_DIR}/{run_files.UNCHECKED_INPUTS} ]]; then
        {quote(sys.executable)} -I -m clusterq.services.chains.at_start "{RUN_DIR}" ||
            (($? != {REFUSED_STATUS})) || exit {REFUSED_STATUS}
    fi
    exec bash {script} "{RUN_DIR}"
fi"""
