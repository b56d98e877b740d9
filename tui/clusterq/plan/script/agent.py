"""The lines that start the agent. None of them can fail the job, or write to its log."""

from clusterq.plan.model import Plan
from clusterq.plan.payload import AGENT_PACKAGE, payload_folder
from clusterq.plan.script.shell import RUN_DIR, quote
from clusterq_ptq.spec import run_files

_PAYLOAD_COPY = f"{RUN_DIR}/{run_files.PAYLOAD}"
AGENT_COPY = f"{_PAYLOAD_COPY}/{AGENT_PACKAGE}"

# The subshell makes it no child of the program, which may wait for all of its own. In a process group of its own,
# it is not among what Slurm waits for.
_START_IN_TASK = f"""\
# One agent on each node samples the job. It ends with the last task of the node.
((SLURM_LOCALID > 0)) ||
    (set -m; python3 -I -S -B "{AGENT_COPY}" "{RUN_DIR}" $$ &) < /dev/null &> /dev/null || true
# Its hook reports the stacks of Python programs, unless a script of the job needs PYTHONPATH to stay empty.
[[ ! ${{PYTHONPATH-}} && -e {RUN_DIR}/{run_files.OWN_PYTHON_PATH} ]] ||
    export PYTHONPATH={AGENT_COPY}/hook${{PYTHONPATH:+:$PYTHONPATH}}"""


def in_batch_shell(plan: Plan) -> str:
    """Return the lines that copy the agent and, for a body, start it."""
    if not plan.launch.agent:
        return ""
    source = quote(str(payload_folder(AGENT_PACKAGE)))
    lines = [
        "# The agent lets `clusterq top` look inside the job, which goes on without it.",
        f"[[ -d {AGENT_COPY} ]] ||",
        f'    {{ mkdir -p "{_PAYLOAD_COPY}" && cp -r {source} "{_PAYLOAD_COPY}/"; }} 2> /dev/null || true',
    ]
    start = f"{AGENT_COPY}/shell/{'batch.sh' if plan.body else 'stacks.sh'}"
    lines.append(f'[[ ! -r {start} ]] || source "{start}" 2> /dev/null || true')
    return "\n".join(lines)


def in_task(plan: Plan) -> str:
    return _START_IN_TASK if plan.launch.agent else ""
