"""The rendezvous, and the srun step that starts the ranks."""

from textwrap import indent

from clusterq.plan.launchers.base import HELPER_COPY, HELPER_PACKAGE, TaskSettings
from clusterq.plan.model import Plan
from clusterq.plan.paths import is_local
from clusterq.plan.payload import payload_folder
from clusterq.plan.program import Program, with_interpreter
from clusterq.plan.script import agent, frozen_code
from clusterq.plan.script.container import CONTAINER_WORDS
from clusterq.plan.script.packages import INSTALL_AND_USE, packages_root
from clusterq.plan.script.shell import RUN_DIR, array, option_lines, quote, quote_item
from clusterq.plan.script.supervisor import supervise
from clusterq_ptq.spec import run_files

_LINGER_FILE = f"{RUN_DIR}/{run_files.LINGER}"
_LINGER_FLAG = f'--task-epilog="{_LINGER_FILE}"'

_NODES_IN_ORDER = 'CLUSTERQ_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST")'

_NODES_BY_TASK = """\
# Slurm may number tasks by their place in the network, so ask them where they are. A site's prolog may print too.
CLUSTERQ_NODES=$(srun --export=ALL sh -c 'echo "task $SLURM_PROCID on $SLURMD_NODENAME"' |
    sort -nk2 | sed -n 's/^task [0-9]* on //p')"""

_HEAD_ADDRESS = """\
head_node=${CLUSTERQ_NODES%%$'\\n'*}
# Node names do not resolve at every site. Where Slurm does not tell the address either, the name has to do.
MASTER_ADDR=$(scontrol show node "$head_node" | sed -n 's/^ *NodeAddr=\\([^ ]*\\).*/\\1/p') || true
export MASTER_ADDR=${MASTER_ADDR:-$head_node}"""

_FREE_PORT = """\
# A port of this job's own, below the range that the kernel hands out, and not in use.
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 12000))
while grep -qs ":$(printf %04X "$MASTER_PORT") " /proc/net/tcp /proc/net/tcp6; do
    MASTER_PORT=$((20000 + (MASTER_PORT + 1009) % 12000))
done"""

# torchrun waits a quarter of an hour for the other nodes. One that imports a large image may need longer.
_IMPORT_SECONDS = 3600


def rendezvous(plan: Plan, program: Program) -> str:
    """Return the lines that find the first node, and a free port on it."""
    parts = [_NODES_IN_ORDER if plan.launcher.starts_ranks else _NODES_BY_TASK]
    if "MASTER_ADDR" not in plan.runtime.env:
        parts.append(_HEAD_ADDRESS)
    if "MASTER_PORT" not in plan.runtime.env:
        parts.append(_FREE_PORT)
    if program.reads_node_list:
        parts.append("export CLUSTERQ_NODES")
    return "\n".join(parts)


def prepare_launcher(plan: Plan) -> str:
    """Return what the batch shell does for the launcher."""
    launcher, lines = plan.launcher, []
    if launcher.has_helper:
        source, target = quote(str(payload_folder(HELPER_PACKAGE))), HELPER_COPY.rpartition("/")[0]
        lines.append(f'[[ -d {HELPER_COPY} ]] || {{ mkdir -p "{target}" && cp -r {source} "{target}/"; }}')
    for name, value in launcher.variables.items():
        if name not in plan.runtime.env:
            lines.append(f"export {name}={quote(value)}")
    if launcher.batch_shell:
        lines.append(launcher.batch_shell)
    return "\n".join(lines)


def launcher_flags_array(plan: Plan) -> str:
    flags = plan.launch.launcher_flags
    return array("launcher_flags", map(quote_item, flags)) if flags else ""


def _extra_srun_words(plan: Plan) -> list[str]:
    # Flags come first: Apptainer is a command, and ends srun's options.
    words = [quote(flag) for flag in plan.launch.srun_flags]
    if plan.runtime.image:
        words.append(CONTAINER_WORDS)
    return words


def program_array(plan: Plan, program: Program) -> str:
    """Return the command of one rank, as an array that the step hands on word for word."""
    lines = option_lines(with_interpreter(program.words))
    if program.writes_report:
        lines.append(f'--run-dir="{RUN_DIR}"')
    if not plan.launch.nsys:
        return array("program", lines)
    # nsys itself fills in %q{RANK}, in each rank's process.
    profiler = [
        f'nsys profile --force-overwrite=true --output="{RUN_DIR}/{run_files.NSYS_PROFILES}/rank-%q{{RANK}}"'
    ]
    profiler += option_lines(plan.launch.nsys_flags)
    return f'mkdir -p "{RUN_DIR}/{run_files.NSYS_PROFILES}"\n' + array("program", profiler + lines)


def linger(plan: Plan) -> str:
    """Return the lines that keep a failed rank's last words. A launcher that outlives its ranks needs none."""
    if plan.launcher.starts_ranks:
        return ""
    # A node runs its tasks' epilogs one after the other.
    seconds = min(0.5, 4 / plan.tasks_per_node)
    return f"""\
# When a task fails, srun ends the step at once and drops the lines on their way. This pause lets them arrive.
[[ -x {_LINGER_FILE} ]] || install /dev/stdin "{_LINGER_FILE}" <<< $'#!/bin/sh\\nsleep {seconds:.2f}' || true"""


def step(plan: Plan, program: Program) -> str:
    flags = ["--kill-on-bad-exit=1", "--wait=0", "--export=ALL"]
    if plan.resources.cpus_per_task:
        # Slurm 22.05 and 23.02 do not hand the CPU count down from sbatch.
        flags.append('--cpus-per-task="$SLURM_CPUS_PER_TASK"')
    if not plan.launcher.starts_ranks:
        flags += ["--label", _LINGER_FLAG]
    if plan.launch.mpi:
        flags.append(quote(f"--mpi={plan.launch.mpi}"))
    flags += _extra_srun_words(plan)
    arguments = '"${program[@]}"'
    if plan.launch.launcher_flags:
        arguments = '"${#launcher_flags[@]}" "${launcher_flags[@]}" ' + arguments
    return (
        "# The quoted part runs on the nodes, once for each task. If one task fails, all end.\n"
        f"srun {' '.join(flags)} bash -c '\n"
        f"{indent(_task(plan, program), '    ')}\n"
        f"' task {arguments}"
    )


def _task(plan: Plan, program: Program) -> str:
    ranks, gpus = str(plan.ranks_per_node), str(plan.resources.gpus_per_node or 0)
    if plan.resources.gpu_request != "none":
        gpus = f"${{SLURM_GPUS_ON_NODE:-{gpus}}}"
    if plan.resources.gpu_request != "none" and not plan.launch.nproc_per_node:
        # A node may be given more GPUs than were asked for, as with --exclusive.
        ranks = f"${{SLURM_GPUS_ON_NODE:-{ranks}}}"
    rendezvous_seconds = program.rendezvous_seconds
    if rendezvous_seconds is None and plan.runtime.image and not is_local(plan.runtime.image):
        rendezvous_seconds = _IMPORT_SECONDS
    flags = '"${launcher_flags[@]}"' if plan.launch.launcher_flags else ""
    shell = plan.launcher.task_shell(TaskSettings(ranks, gpus, rendezvous_seconds, flags))

    lines = ["set -eu"]
    if flags:
        lines.append('launcher_flags=("${@:2:$1}")\nshift $(($1 + 1))')
    lines += [frozen_code.in_task(plan), agent.in_task(plan)]
    if packages_root(plan, program):
        lines.append(INSTALL_AND_USE)
    lines += [shell.setup, supervise(plan, program, shell.command)]
    return "\n".join(filter(None, lines))
