"""An srun step as a plan: its options, and the program that it starts once for each rank."""

import re

from clusterq.sbatch.importer.container import take_pyxis
from clusterq.sbatch.importer.known_text import known_text
from clusterq.sbatch.importer.result import CannotImport, Imported
from clusterq.sbatch.script import COUNT_VARIABLES, Script
from clusterq.sbatch.shell.model import Command, Word
from clusterq.sbatch.shell.wrappers import PYTHON

_RANK_VARIABLES = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "NODE_RANK": "SLURM_NODEID"}
# What a plan sets for each task.
TASK_VARIABLES = (*_RANK_VARIABLES, "WORLD_SIZE")


def take_ranks(script: Script, program: Command, imported: Imported) -> None:
    """Import a program that srun starts itself, once for each rank."""
    step = program.step
    tasks = script.tasks_per_node_of(step) if step and step.tool == "srun" else None
    if not tasks or imported.keys.get("resources.ntasks_per_node", tasks) != tasks:
        raise CannotImport("the launch is not one srun with the job's own tasks", program.line)
    words = [known_text(word.text, script, imported) for word in (*program.wrappers, *program.program)]
    # A plan sets RANK and WORLD_SIZE for each task, which would mislead a program that starts ranks itself.
    if imported.keys["resources.gpus_per_node"] > tasks or not PYTHON.fullmatch(program.name):
        raise CannotImport("the program may start ranks of its own", program.line)
    for assignment in script.trace.assignments:
        name, variable = assignment.name, assignment.variable
        if name in TASK_VARIABLES and not _is_as_in_a_plan(script, name, variable.value, tasks):
            raise CannotImport(f"it sets {name} in a way of its own", variable.line)
    imported.keys |= {"launch.launcher": "srun", "resources.ntasks_per_node": tasks}
    imported.keys["command"] = words[1:] if words[0] == "exec" else words
    imported.remark("Each task gets its own RANK, LOCAL_RANK and WORLD_SIZE from clusterq.", program.line)


def _is_as_in_a_plan(script: Script, name: str, value: Word, tasks_per_node: int) -> bool:
    if name == "WORLD_SIZE":
        return _is_task_count(script, value, tasks_per_node)
    return script.is_variable(value.text, _RANK_VARIABLES[name])


def _is_task_count(script: Script, value: Word, tasks_per_node: int) -> bool:
    if value.is_literal:
        return value.text == str(tasks_per_node * (script.request.nodes or 0))
    unknowns = script.trace.unknowns_in(value.text)
    names = {unknown.name for unknown in unknowns} - {""}
    is_product = re.fullmatch(r"\$\(\([ ${}A-Z_]+\*[ ${}A-Z_]+\)\)", unknowns[0].written) and len(names) == 2
    factors = {*COUNT_VARIABLES["nodes"], *COUNT_VARIABLES["ntasks-per-node"]}
    return script.is_variable(value.text, *COUNT_VARIABLES["ntasks"]) or bool(is_product and names <= factors)


def take_step(script: Script, launch: Command, imported: Imported) -> None:
    """Import srun's options, but for those that a plan gives itself."""
    step = launch.own_step
    if not step:
        return
    if launch.inner and launch.wrappers:
        raise CannotImport("the task's shell is started through another program", launch.line)
    if step.tool != "srun" or not step.is_clear or script.nodes_of(step) != script.request.nodes:
        raise CannotImport("the step is not a plain srun on all of the job's nodes", launch.line)
    if step.request.value("kill-on-bad-exit") == "0":
        raise CannotImport("its tasks go on when one fails, and a plan's do not", launch.line)
    if "kill-on-bad-exit" not in step.request and not script.is_one_task(step):
        imported.remark("If one task fails, the plan ends the others.", launch.line)
    flags: dict[str, str | None] = {}
    for name, option in step.request.options.items():
        repeats_job = name in COUNT_VARIABLES and (
            script.is_variable(option.value, *COUNT_VARIABLES[name])
            or option.value == script.request.value(name)
        )
        if repeats_job or name in ("nodes", "ntasks", "ntasks-per-node", "label", "kill-on-bad-exit"):
            continue
        if name != "jobid" or not script.is_variable(option.value, "SLURM_JOBID", "SLURM_JOB_ID"):
            flags[name] = option.value and known_text(option.value, script, imported)
    imported.keys["launch.mpi"] = flags.pop("mpi", None)
    take_pyxis(script, flags, imported)
    for name, value in flags.items():
        imported.add("launch.srun_flags", f"--{name}={value}" if value else f"--{name}")
