"""The lines that make a job read its frozen code. Without a copy in the run directory, it reads the live files."""

from clusterq.plan.model import Plan
from clusterq.plan.paths import is_local
from clusterq.plan.script.shell import RUN_DIR
from clusterq_ptq.spec import run_files

_COPY = f"{RUN_DIR}/{run_files.CODE}"
_TOOLS = f"{RUN_DIR}/{run_files.CODE_TOOLS}"


def _source(name: str) -> str:
    return f'[[ ! -d {_TOOLS} ]] || source "{_TOOLS}/{name}"'


def is_frozen(plan: Plan) -> bool:
    """Tell whether the job gets a copy. Of clusterq's own workloads, only a recipe file is the user's code."""
    if not plan.launch.freeze:
        return False
    return bool(plan.command or plan.body or (plan.quantize and is_local(plan.quantize.recipe)))


def begin(plan: Plan) -> str:
    if not is_frozen(plan):
        return ""
    lines = f"""\
# If clusterq froze the code, Python and Bash read it from the run directory, under its usual paths.
if [[ -s {_TOOLS}/begin.sh ]]; then
    source "{_TOOLS}/begin.sh"
elif [[ -e {RUN_DIR}/{run_files.CODE_RECORD} ]]; then
    echo "clusterq: error: the job's frozen code is gone from {_COPY}" >&2
    exit 1
fi"""
    if plan.runtime.setup:
        lines += "\n# The set-up may write files that the program reads.\nexport CLUSTERQ_CODE_SHELL=1"
    return lines


def around_setup(plan: Plan, setup: str) -> str:
    if not setup or not is_frozen(plan):
        return setup
    # The copy that `--same-code` takes from an earlier job may lack these files.
    before, after = (f"{_TOOLS}/{side}-setup.sh" for side in ("before", "after"))
    return f'[[ ! -f {before} ]] || source "{before}"\n{setup}\n[[ ! -f {after} ]] || source "{after}"'


def before_body(plan: Plan) -> str:
    return _source("body.sh") if plan.body and is_frozen(plan) else ""


def in_task(plan: Plan) -> str:
    return _source("task.sh") if is_frozen(plan) else ""


def mounts(plan: Plan) -> list[str]:
    """Return the lines that show an image a copy that several runs share, and the marks that jobs share."""
    if not is_frozen(plan):
        return []
    return [
        f"if [[ -d {_TOOLS} ]]; then",
        f'    [[ ! -L {_COPY} ]] || mounts+=",$(readlink "{_COPY}"):$(readlink "{_COPY}")"',
        f"    marks=${{CLUSTERQ_RUN_DIR%/*}}/{run_files.WRITTEN_MARKS}-${{SLURM_JOB_UID:-}}",
        '    (umask 077 && mkdir -p "$marks") && mounts+=",$marks:$marks"',
        "fi",
    ]
