"""Whether the launcher, srun and the allocation agree."""

import re
from collections.abc import Iterator

from clusterq.base.findings import Finding, Severity
from clusterq.base.units import counted
from clusterq.sbatch.launchers import Launcher
from clusterq.sbatch.request import whole_number
from clusterq.sbatch.script import Script
from clusterq.sbatch.shell.model import Word

_NODE_COUNT_NAMES = ("NNODES", "NUM_NODES", "N_NODES", "NUM_MACHINES", "NHOSTS", "WORLD_SIZE")
_COUNTS_LISTED_GPUS = re.compile(r"nvidia-smi (-L|--list-gpus) *\| *wc")
_USE_SLURMS = "Use $SLURM_JOB_NUM_NODES."


def node_counts(script: Script) -> Iterator[Finding]:
    allocated = script.request.nodes
    for launcher in script.launchers:
        step, word = launcher.command.step, launcher.flags.get("nnodes", Word())
        written = whole_number(word.text)
        # Under mpirun, or in a step on some of the nodes, the count is the author's own affair.
        if not written or not step or step.tool != "srun" or script.nodes_of(step) != allocated:
            continue
        if allocated and written != allocated:
            message = f"{launcher.tool} is told of {counted(written, 'node')}, and the job has {allocated}."
            severity: Severity = "error" if written > allocated else "warning"
            yield Finding("hardcoded-node-count", severity, message, _USE_SLURMS, word.line)
        elif written > 1:
            yield _repeated(written, word.line)


def node_counts_without_launcher(script: Script) -> Iterator[Finding]:
    allocated = script.request.nodes
    if script.launchers:
        return
    for command in script.steps:
        given = Word.join(command.program, " ")
        told = re.search(r"\b(?:num[-_]nodes|nnodes)[= ](\d{1,6})( |$)", given.text)
        if told and int(told[1]) == allocated != 1:
            yield _repeated(int(told[1]), given.lines[told.start(1)])
        for name in _NODE_COUNT_NAMES:
            value = command.environment[name].value if name in command.environment else Word()
            written = whole_number(value.text)
            if written and (allocated or 0) > 1 and name == "WORLD_SIZE":
                message = f"WORLD_SIZE is written out as {written}, so it goes wrong under `sbatch -N`."
                fix = "Compute it from $SLURM_NTASKS or $SLURM_JOB_NUM_NODES."
                yield Finding("hardcoded-node-count", "warning", message, fix, value.line)
            elif written and (allocated or 0) > 1:
                yield _repeated(written, value.line)


def _repeated(count: int, line: int) -> Finding:
    message = f"The node count is written out as {count}, so it goes wrong under `sbatch -N`."
    return Finding("hardcoded-node-count", "warning", message, _USE_SLURMS, line)


def step_sizes(script: Script) -> Iterator[Finding]:
    allocated = script.request.nodes
    if not allocated or script.is_heterogeneous:
        return
    for command in script.steps:
        assert command.own_step
        nodes = command.own_step.request.number("nodes") or 0
        if nodes > allocated:
            message = f"srun asks for {nodes} nodes, and the job has {allocated}."
            yield Finding("hardcoded-node-count", "error", message, _USE_SLURMS, command.line)
        elif nodes == allocated > 1:
            message = f"srun repeats the node count, so under `sbatch -N` it still uses {nodes}."
            yield Finding("hardcoded-node-count", "note", message, "Leave it out.", command.line)


def gpu_counts(script: Script) -> Iterator[Finding]:
    gpus = script.request.gpus_per_node
    # A plan may ask for more ranks than GPUs on purpose.
    if not gpus or script.is_rendered or script.is_heterogeneous:
        return
    for launcher in script.launchers:
        word = launcher.flags.get("nproc-per-node", Word())
        ranks = whole_number(word.text)
        if any(_COUNTS_LISTED_GPUS.search(hole.written) for hole in script.trace.holes_in(word.text)):
            message = "nvidia-smi -L also prints a line for each MIG device, so the count can be too high."
            yield Finding("gpu-count-from-listing", "note", message, "Use $SLURM_GPUS_ON_NODE.", word.line)
        if not ranks or (ranks == gpus == 1) or _tasks_per_node(script, launcher) not in (1, None):
            continue
        fix = "Use $SLURM_GPUS_ON_NODE."
        if ranks > gpus and "exclusive" not in script.request:
            message = f"{launcher.tool} starts {ranks} ranks on each node, which has {counted(gpus, 'GPU')}."
            yield Finding("hardcoded-gpu-count", "warning", message, fix, word.line)
        else:
            message = f"The ranks on each node are written out as {ranks}, whatever GPUs the job gets."
            yield Finding("hardcoded-gpu-count", "note", message, fix, word.line)


def _tasks_per_node(script: Script, launcher: Launcher) -> int | None:
    step = launcher.command.step
    return script.tasks_per_node_of(step) if step else 1


def launcher_placement(script: Script) -> Iterator[Finding]:
    nodes = script.request.nodes or 0
    for launcher in script.launchers:
        command, tasks = launcher.command, _tasks_per_node(script, launcher)
        # deepspeed reaches the other nodes itself, by ssh, and accelerate may have it do so.
        if launcher.tool == "deepspeed" or any(name.startswith("deepspeed-") for name in launcher.flags):
            continue
        if not command.step and nodes > 1 and not _is_started_elsewhere(script, launcher):
            waits = launcher.tool != "accelerate" and not re.fullmatch(r"|1(:.*)?", launcher.flag("nnodes"))
            effect = "waits for nodes that never come" if waits else "the other nodes stay idle"
            yield Finding(
                "launcher-not-under-srun",
                "error" if waits and not command.place.branches else "warning",
                f"Without srun, {launcher.tool} starts on the first node only, and {effect}.",
                "Start it with srun, one task for each node.",
                command.line,
            )
        forks = launcher.flag("nproc-per-node") not in ("", "1") or launcher.tool == "accelerate"
        # A branch may let only one task of each node launch.
        if tasks and tasks > 1 and forks and not (command.place.branches and not command.own_step):
            yield Finding(
                "launcher-per-gpu",
                "error" if whole_number(launcher.flag("nproc-per-node")) else "warning",
                f"srun starts {launcher.tool} {tasks} times on each node, and each one starts its own ranks.",
                "Use --ntasks-per-node=1.",
                command.line,
            )


def _is_started_elsewhere(script: Script, launcher: Launcher) -> bool:
    """The first node's launcher may run in the batch shell, and the others' by ssh or srun."""
    wrappers = launcher.command.wrappers
    if script.trace.unclear_line or (wrappers and not wrappers[0].is_literal):
        return True
    remote = any(command.name in ("ssh", "pdsh", "clush") for command in script.trace.commands)
    return remote or bool(script.steps) or any(other.command.step for other in script.launchers)


def rendezvous(script: Script) -> Iterator[Finding]:
    for launcher in script.launchers:
        step = launcher.command.step
        if not step or (script.nodes_of(step) or 0) < 2 or launcher.flag("nnodes") in ("", "1"):
            continue
        address = launcher.flags.get("rdzv-endpoint") or launcher.flags.get("master-addr") or Word()
        holes = script.trace.holes_in(address.text, deep=False)
        own_name = any(hole.name == "hostname" and hole.shell.step and not hole.inputs for hole in holes)
        is_own = re.match(r"localhost|127\.", address.text) or (
            own_name and len(address.text.partition(":")[0]) == 1
        )
        if is_own:
            message = "Each node looks for the rendezvous on itself, so the nodes never meet."
            fix = 'In the batch shell, take the first of `scontrol show hostnames "$SLURM_JOB_NODELIST"`.'
            yield Finding("rendezvous-address", "warning", message, fix, address.line)


def srun_habits(script: Script) -> Iterator[Finding]:
    command = script.steps[-1] if script.steps else None
    if not command or not command.own_step or not command.own_step.is_clear:
        return
    own, given = command.own_step.request, command.environment
    kills = "kill-on-bad-exit" in own or "SLURM_KILL_BAD_EXIT" in given
    if (script.request.nodes or 0) > 1 and not kills:
        message = "If one task fails, the others wait for it, and hold their GPUs."
        yield Finding(
            "no-kill-on-bad-exit", "note", message, "Add --kill-on-bad-exit=1 to srun.", command.line
        )
    has_cpus = "cpus-per-task" in own or "SRUN_CPUS_PER_TASK" in given
    if (script.request.number("cpus-per-task") or 0) > 1 and not has_cpus:
        message = "On Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task."
        fix = 'Add --cpus-per-task="$SLURM_CPUS_PER_TASK" to srun.'
        yield Finding("cpus-not-inherited", "note", message, fix, command.line)
