"""The lines with which a job that comes after others checks what they left, and takes up its latest script."""

import sys
from textwrap import indent

from clusterq.plan.model import Plan
from clusterq.plan.script.shell import RUN_DIR, quote
from clusterq_ptq.spec import run_files

# Any other failure means that the checks could not run. The job then goes on, unless the marker says why it must not.
REFUSED_STATUS = 2


def source_script_in(run_dir: str) -> str:
    """Return the lines that run a run directory's script. Bash would take an empty one for a success."""
    script = f"{run_dir}/{run_files.SCRIPT}"
    return f"""\
tail -c 1 "{script}" | read -r _ ||
    {{ echo "clusterq: error: {script} is missing, or does not end in a newline; resubmit the job" >&2; exit 1; }}
# shellcheck disable=SC1091
source "{script}" "{run_dir}\""""


def hand_to_stored_script(plan: Plan) -> str:
    """Return the lines that run the checks, and then the run directory's script, in which they are passed over."""
    if not plan.after:
        return ""
    marker = f"{RUN_DIR}/{run_files.UNCHECKED_INPUTS}"
    # Python finds clusterq as it did on the login node, be that in the user's own site or on PYTHONPATH.
    python = f"{quote(sys.executable)} {'-EP' if sys.flags.ignore_environment else '-P'}"
    return f"""\
# Slurm runs the script as it was submitted. The run directory's follows an earlier job's output if that moves.
if [[ -f {RUN_DIR}/{run_files.CHAIN} && ! ${{clusterq_checks:-}} ]]; then
    clusterq_checks=0
    [[ ! -f {marker} ]] ||
        {python} -m clusterq.services.chains.at_start "{RUN_DIR}" || clusterq_checks=$?
    if ((clusterq_checks != 0 && clusterq_checks != {REFUSED_STATUS})); then
        echo "clusterq: what the earlier jobs left could not be checked on this node. $(cat "{marker}")" >&2
        [[ ! -s {marker} ]] || clusterq_checks={REFUSED_STATUS}
    fi
{indent(source_script_in(RUN_DIR), "    ")}
    exit
fi"""


def stop_if_refused(plan: Plan) -> str:
    """Return the line that ends the job, once the script is ready to record that."""
    return f"((${{clusterq_checks:-0}} != {REFUSED_STATUS})) || exit {REFUSED_STATUS}" if plan.after else ""
