"""The check for a launcher inside a command.

clusterq starts a command once for each rank. If that command starts ranks itself, each copy forms a world of its
own: the worlds train side by side, write over each other's files, and the job ends COMPLETED. One form is sound:
a single copy on each node, whose launcher is told the number of nodes, its own place and the first node's address.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.plan.launchers import LAUNCHERS
from clusterq.plan.launchers.base import flag_name
from clusterq.plan.launchers.ray import RAY
from clusterq.plan.model import Plan
from clusterq.plan.secrets import redact
from clusterq.sbatch.hosts import LOOPBACK
from clusterq.sbatch.launchers import LauncherCall, find_launcher, launcher_in, read_launcher
from clusterq.sbatch.shell.model import UNKNOWN_MARK, Command, Trace, Word
from clusterq.sbatch.shell.wrappers import MENTIONS, PYTHON
from clusterq.workloads.command.command_trace import trace_command
from clusterq.workloads.command.conditions import is_avoided

_RULE = "nested-launcher"
_STEP_TOOLS = ("srun", "mpirun", "mpiexec", "mpiexec.hydra", "orterun", "horovodrun")
# These take torchrun's flags after the word `run`. `tune` starts ranks only if it is given some.
_WITH_RUN = ("colossalai", "fabric", "tune")
_FILE_TOOLS = ("cp", "mv", "ln", "rm", "cat", "tar", "rsync", "git", "sed", "chmod")
_MAX_WRAPPER_WORDS = 40
_OWN_NAME = ("hostname", "HOSTNAME", "SLURMD_NODENAME")
_SAME_ON_EACH_NODE = ("LOCAL_RANK", "SLURM_LOCALID")
_QUESTIONS = (["--help"], ["-h"], ["--version"], ["-V"])
_RAY_CLUSTER_COMMANDS = (["start"], ["stop"], ["symmetric-run"], ["job", "submit"])
# Besides each launcher's settled flags, these say only how many ranks there are and where they meet.
_OF_THE_WORLD = re.compile(r"nnodes|node-rank|nproc-per-node|master-.*|rdzv-.*|multi-gpu")


def check_nested_launcher(plan: Plan) -> Iterator[Finding]:
    trace = trace_command(plan)
    for command in trace.commands:
        if finding := _own_ray_cluster(plan, command, trace):
            yield finding
            return
        launcher = _launcher_of(command)
        tool = _step_tool(command) or (launcher.tool if launcher else "")
        if not tool or _only_asks(command) or is_avoided(command, trace):
            continue
        if fault := _fault(plan, command, launcher, trace):
            yield Finding(
                _RULE, "error", f"{tool} starts ranks itself, {fault}.", _fix(plan, command, launcher, trace)
            )
            return


def _own_ray_cluster(plan: Plan, command: Command, trace: Trace) -> Finding | None:
    """Find a Ray cluster that the command manages itself. Under srun that may be meant, as one copy on each node."""
    words = next((words for words in _RAY_CLUSTER_COMMANDS if command.arguments[: len(words)] == words), None)
    if command.name != "ray" or not words or not plan.launcher.starts_ranks or is_avoided(command, trace):
        return None
    typed = f"`ray {' '.join(words)}`"
    if plan.launcher is RAY:
        if words[0] == "job" and "include-dashboard" in map(flag_name, plan.launch.launcher_flags):
            return None
        message = f"clusterq starts and stops the job's Ray cluster, so the command needs no {typed}."
    elif plan.world_size > 1:
        message = f"clusterq would run {typed} {plan.world_size} times, once for each rank."
    else:
        return None
    fix = (
        "Give only your driver, as in `--launcher ray -- train.py`. Its ray.init() finds all the job's nodes."
    )
    return Finding(_RULE, "error", message, fix)


def _step_tool(command: Command) -> str:
    if command.own_step:
        return command.own_step.tool
    return command.name if command.name in _STEP_TOOLS else ""


def _launcher_of(command: Command) -> LauncherCall | None:
    if command.name in _WITH_RUN and command.arguments[:1] == ["run"]:
        launcher = read_launcher(f"{command.name} run", command.program[2:], command)
        return launcher if launcher.flags or command.name != "tune" else None
    return find_launcher(command) or _behind_unknown_wrapper(command)


def _behind_unknown_wrapper(command: Command) -> LauncherCall | None:
    """Sites have wrappers of their own. Behind one, a launcher's name alone may be just an argument."""
    takes_names = command.name in (*MENTIONS, *_FILE_TOOLS) or command.name.endswith(".py")
    if command.inner or takes_names or PYTHON.fullmatch(command.name):
        return None
    for index in range(1, min(len(command.program), _MAX_WRAPPER_WORDS)):
        before, program = command.program[:index], command.program[index:]
        launcher = launcher_in(program, replace(command, wrappers=command.wrappers + before, program=program))
        if launcher and _is_unmistakable(launcher):
            return launcher
        if program[0].text.endswith(".py"):
            break
    return None


def _is_unmistakable(launcher: LauncherCall) -> bool:
    runs_a_file = launcher.program and launcher.program[0].text.endswith(".py")
    return bool(runs_a_file or launcher.flags.keys() & {"nproc-per-node", "nnodes", "standalone", "module"})


def _only_asks(command: Command) -> bool:
    """Scripts log `mpirun --version`, which starts nothing."""
    return [word.text for word in command.words[1:]] in _QUESTIONS


def _fault(plan: Plan, command: Command, launcher: LauncherCall | None, trace: Trace) -> str | None:
    if plan.launcher.runs_program_once:
        return "and under Ray would run on the first node alone" if command is trace.commands[0] else None
    copies = plan.world_size
    resources = plan.resources
    # The plan's launcher then starts a rank for each GPU that the node turns out to have.
    gets_more_gpus = resources.exclusive or resources.has_directive("--gpus-per-task", "--gpus-per-socket")
    if gets_more_gpus and plan.launcher.starts_ranks and not plan.launch.nproc_per_node:
        return "and clusterq would start it once for each GPU"
    if copies == 1:
        # One copy makes one world. Typed after the dashes, it still says that the user expects to size the job.
        is_typed = command is trace.commands[0]
        if is_typed and plan.launcher.starts_ranks:
            return f"and so does clusterq's {plan.launcher.name}"
        return None
    if plan.ranks_per_node > 1 or plan.launcher.starts_ranks or not launcher or _step_tool(command):
        return f"and clusterq would start it {copies} times, once for each rank"
    if gap := _why_apart(launcher, plan.resources.nodes, trace):
        return f"and {gap}, so the {copies} nodes would not form one world"
    return None


def _why_apart(launcher: LauncherCall, nodes: int, trace: Trace) -> str | None:
    """Say what keeps the copies on several nodes from meeting. A value that only the job knows is trusted."""
    if not launcher.is_clear:
        return None

    def told(name: str) -> str:
        return launcher.flag(name) or _from_variable(launcher, name)

    def comes_from(text: str, names: tuple[str, ...]) -> bool:
        return any(unknown.name in names for unknown in trace.unknowns_in(text, deep=False))

    # accelerate's file may hold whatever is the same on every node.
    may_be_in_file = "config-file" in launcher.flags or "hostfile" in launcher.flags
    count = told("nnodes").rpartition(":")[2]
    address = told("rdzv-endpoint") or told("master-addr") or launcher.flag("main-address")
    if "standalone" in launcher.flags:
        return "--standalone keeps it to its own node"
    if launcher.tool == "deepspeed" and "no-ssh" not in launcher.flags:
        return "each copy would start all of them"
    if not count and not may_be_in_file:
        return "is not told the number of nodes"
    if count.isdecimal() and count != str(nodes):
        return f"is told that the number of nodes is {count}"
    if not address or LOOPBACK.fullmatch(address.partition(":")[0]):
        return "is not told the first node's address"
    if comes_from(address, _OWN_NAME):
        return "is told each node's own address in place of the first node's"
    hands_out_ranks = launcher.ignores_node_rank or told("rdzv-backend") not in ("", "static")
    node_rank = told("node-rank")
    knows_its_node = UNKNOWN_MARK.search(node_rank) and not comes_from(node_rank, _SAME_ON_EACH_NODE)
    if not hands_out_ranks and not knows_its_node:
        return "is not told which node it is on"
    return None


def _from_variable(launcher: LauncherCall, flag: str) -> str:
    """torchrun also reads each flag from a variable, such as PET_NNODES."""
    if not launcher.tool.startswith("torch"):
        return ""
    command, name = launcher.command, f"PET_{flag.upper().replace('-', '_')}"
    for word in command.wrappers:
        if word.text.startswith(f"{name}="):
            return word.text.partition("=")[2]
    variable = command.prefix.get(name) or command.shell.variables.get(name)
    return variable.value.text if variable else ""


def _fix(plan: Plan, command: Command, launcher: LauncherCall | None, trace: Trace) -> str:
    if not launcher or _step_tool(command):
        mpi = "" if _step_tool(command) == "srun" else " --mpi pmix"
        return f"Leave it and its options out, and give --launcher srun{mpi}: Slurm then starts one rank for each GPU."
    program = redact(_without_launcher(launcher, trace))
    if command is trace.commands[0]:
        fix = f"Give only your program, as in `-- {program}`"
    else:
        fix = f"Write `{program}` in its place"
    if not plan.launcher.starts_ranks and plan.resources.ntasks_per_node:
        fix += ", and leave out --launcher and --ntasks-per-node"
    fix += ". clusterq starts a rank for each GPU of -N and --gpus-per-node, all in one world."
    if choice := _same_launcher(plan, launcher, trace):
        fix += f" To keep {launcher.tool}, give `{redact(choice)}` before the two dashes."
    return fix


def _same_launcher(plan: Plan, call: LauncherCall, trace: Trace) -> str:
    """Return the flags with which clusterq starts this launcher with the user's own options for it."""
    launcher = LAUNCHERS.get(call.tool)
    if not launcher:
        return ""
    words = [] if launcher is plan.launcher else ["--launcher", launcher.name]
    for name, value in call.flags.items():
        if name in launcher.settled_flags.split() or _OF_THE_WORLD.fullmatch(name):
            continue
        # All three take underscores.
        option = f"-{name}" if len(name) == 1 else f"--{name.replace('-', '_')}"
        if value.text:
            option += f"={shlex.quote(value.text) if value.is_literal else trace.as_written(value.text)}"
        words.append(f"--launcher-flag={option}")
    return " ".join(words)


def _without_launcher(launcher: LauncherCall, trace: Trace) -> str:
    """Return the same command, with Python where the launcher stood."""
    command = launcher.command
    words = list(command.wrappers)
    if "no-python" not in launcher.flags:
        python = Path(command.program[0].text)
        if not python.name.startswith("python"):
            # A launcher that is called by its path belongs to the environment there.
            python = python.parent / "python3"
        words.append(Word(str(python)))
    if "module" in launcher.flags:
        words.append(Word("-m"))
    words += launcher.program or [Word("train.py")]
    return " ".join(
        shlex.quote(word.text) if word.is_literal else trace.as_written(word.text) for word in words
    )
