"""Everything that is known about one script, for the rules and the importer."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from clusterq.sbatch.called import SETS_UP_SOFTWARE, CalledFile, CalledFiles
from clusterq.sbatch.directives import read_header
from clusterq.sbatch.launchers import LauncherCall, find_launcher
from clusterq.sbatch.options import SlurmOption
from clusterq.sbatch.request import Request, even_share
from clusterq.sbatch.shell.model import (
    UNKNOWN_MARK,
    Command,
    Step,
    TooComplex,
    Trace,
    UnknownValue,
    Word,
    without_marks,
)
from clusterq.sbatch.shell.syntax import Code
from clusterq.sbatch.shell.walk import walk
from clusterq.sbatch.shell.wrappers import PYTHON, SHELLS
from clusterq.sbatch.slurm_variables import NODE_COUNT, TASK_COUNT
from clusterq.sbatch.source import Source

# Of a larger script, only the directives and the syntax are checked.
MAX_FOLLOWED = 128 * 1024
# How deep scripts that call scripts are followed.
_MAX_CALL_DEPTH = 3

COUNT_VARIABLES = {
    "nodes": NODE_COUNT,
    "ntasks": TASK_COUNT,
    "ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "cpus-per-task": ("SLURM_CPUS_PER_TASK",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}
_SETUP_COMMANDS = """
hostname nvidia-smi rocm-smi echo printf mkdir rm cp mv ln rsync tar unzip ls cat env printenv true sleep date df
free which lscpu ibstat ifconfig ip ss kill pkill killall touch chmod uname scontrol sbcast pip pip3 enroot
test tee exit return set cd wait mail deactivate conda module : tail head grep du
""".split()
_RANK_OR_ADDRESS_NAME = re.compile(
    r"(?i)(node_|machine_)?rank|(master|head|main)_?(node)?_?(addr|ip|node|host)"
)
_BARE_NAME = re.compile(r"(?<![\w${-])\w+")
_ASSIGNED_NAME = re.compile(r'(?<![\w${-])(\w+)=(?!"?\$\{\1:?-)')
_FILLS_VARIABLES = re.compile(r"\b(read|mapfile|readarray|for|printf -v)\b")


class Script:
    def __init__(
        self, source: Source, overrides: Sequence[SlurmOption] = (), files: Sequence[CalledFile] = ()
    ) -> None:
        """Read the script. `overrides` are those of sbatch's command line and environment, and beat the directives.

        The walk goes on into `files`, whose lines are numbered on from the script's last.
        """
        self.source, self._overrides = source, overrides
        self.called: CalledFiles | None = None
        self.lines = source.text.split("\n")
        whole = _numbered(self.lines, first=1) if len(source.text) <= MAX_FOLLOWED else Word()
        self._files: dict[int, CalledFile] = {}
        texts = {}
        for file in files:
            first = len(self.lines) + 1
            lines = file.text.replace("\r\n", "\n").split("\n")
            self._files[first] = file
            texts[file.path.name] = _numbered(lines, first)
            self.lines += lines
        self.text = "\n".join(self.lines)
        self.header = read_header(source.text)
        self.request = Request([*self.header.components[0], *overrides])
        self.is_heterogeneous = len(self.header.components) > 1
        self.code, self.trace = Code(Word()), Trace()
        if len(source.text) > MAX_FOLLOWED:
            self.trace.unclear_line = 1
        elif source.is_shell:
            try:
                self.code = Code(Word(without_marks(whole.text), whole.lines))
                self.trace = walk(self.code, source.interpreter[1:], Trace(files=texts))
            except TooComplex:
                self.trace.unclear_line = 1

    def with_called_files(self) -> "Script":
        """Return it as it runs when it is submitted from the current folder, with the files that it calls."""
        workdir = Path(self.request.value("chdir") or "")
        script = self
        files: list[CalledFile] = []
        # Each round walks the script again with the files found so far, which may show calls of more.
        for _ in range(_MAX_CALL_DEPTH):
            found = list(CalledFiles(script.trace, workdir).for_the_walk())
            files += found
            if not found or sum(len(file.text) for file in files) > MAX_FOLLOWED:
                break
            deeper = Script(self.source, self._overrides, files)
            if deeper.trace.unclear_line:
                break
            script = deeper
        script.called = CalledFiles(script.trace, workdir)
        return script

    def called_file_at(self, line: int) -> tuple[CalledFile, int] | None:
        """Return the file that a line beyond the script's last belongs to, and its number there."""
        first = max((first for first in self._files if first <= line), default=None)
        return (self._files[first], line - first + 1) if first else None

    def line_name(self, line: int) -> str:
        within = self.called_file_at(line)
        return f"line {within[1]} of {within[0].path.name}" if within else f"line {line}"

    @cached_property
    def launchers(self) -> list[LauncherCall]:
        return [launcher for command in self.trace.commands if (launcher := find_launcher(command))]

    @cached_property
    def work(self) -> list[Command]:
        """Return the commands, in any shell, that do the job's work rather than prepare for it."""
        work: list[Command] = []
        working_shells = set()
        # Backwards, so that an inner shell is judged before the command that starts it.
        for command in reversed(self.trace.commands):
            is_work = command.inner in working_shells if command.inner else _does_work(command)
            if is_work:
                work.append(command)
                working_shells.add(command.shell)
        return work[::-1]

    @cached_property
    def steps(self) -> list[Command]:
        """Return the srun commands among `work`."""
        return [command for command in self.work if command.own_step and command.own_step.tool == "srun"]

    @cached_property
    def starters(self) -> dict[Step, Command]:
        """Return for each step the command that starts it."""
        return {command.own_step: command for command in self.trace.commands if command.own_step}

    @cached_property
    def working_steps(self) -> list[Command]:
        """Return the srun and mpirun commands whose tasks do more than set-up, whatever the program."""
        working = set()
        for command in self.trace.commands:
            if not (command.inner or command.place.captured or is_setup_command(command)):
                working.add(command.step)
        return [command for step, command in self.starters.items() if step in working]

    @cached_property
    def has_hidden_shell(self) -> bool:
        """Tell whether code that is not seen here may set variables and traps, or start steps."""
        for command in self.trace.commands:
            sourced_file = " ".join(command.arguments[:1])
            if command.sources_a_file and not SETS_UP_SOFTWARE.search(sourced_file):
                return True
        return bool(self.trace.unclear_line)

    @property
    def is_rendered(self) -> bool:
        """Tell whether clusterq wrote it, though someone may have changed it since."""
        return any(assignment.name == "CLUSTERQ_RUN_DIR" for assignment in self.trace.assignments[:1])

    def nodes_of(self, step: Step) -> int | None:
        if step.request.number("ntasks") == 1:
            return 1
        chooses_nodes = "nodes" in step.request or "nodelist" in step.request or self.is_heterogeneous
        if chooses_nodes and not self._repeats_jobs_count(step, "nodes"):
            return step.request.number("nodes")
        return self.request.nodes

    def tasks_per_node_of(self, step: Step) -> int | None:
        own, nodes = step.request, self.nodes_of(step)
        if not step.is_clear or self.is_heterogeneous or self.sets_task_counts:
            return None
        if "ntasks-per-node" in own:
            return own.number("ntasks-per-node")
        if "ntasks" in own and not self._repeats_jobs_count(step, "ntasks"):
            return even_share(own.number("ntasks"), nodes)
        return self.request.tasks_per_node

    @cached_property
    def sets_task_counts(self) -> bool:
        """Tell whether the script sets a variable from which srun reads the number of tasks."""
        return any(
            assignment.name.startswith(("SLURM_NTASKS", "SLURM_NPROCS"))
            for assignment in self.trace.assignments
        )

    def is_one_task(self, step: Step) -> bool:
        return self.nodes_of(step) == 1 and self.tasks_per_node_of(step) == 1

    def is_variable(self, text: str | None, *names: str) -> bool:
        """Tell whether the text is just one of these variables."""
        return bool(text and UNKNOWN_MARK.fullmatch(text) and self.trace.unknowns_in(text)[0].name in names)

    def may_hold(self, word: str, options: re.Pattern[str]) -> bool:
        """Tell whether a word that only the running job knows could be one of these options."""
        unknowns = self.trace.unknowns_in(word)
        return not unknowns[0].choices or any(options.search(unknown.choices) for unknown in unknowns)

    def is_never_set(self, unknown: UnknownValue) -> bool:
        """Tell whether it reads a rank or an address that nothing sets. The user's shell cannot know these."""
        # pyxis sets RANK and MASTER_ADDR for the tasks of some images.
        if unknown.commands or unknown.shell.in_container or self.has_hidden_shell:
            return False
        return bool(_RANK_OR_ADDRESS_NAME.fullmatch(unknown.name)) and unknown.name not in self.names_set

    @cached_property
    def names_set(self) -> set[str]:
        """Return the variables that any line may give a value, other than by `NAME=${NAME:-...}`."""
        names = set(_BARE_NAME.findall(self.request.value("export") or ""))
        for line in self.lines:
            if line.lstrip().startswith("#"):
                continue
            pattern = _BARE_NAME if _FILLS_VARIABLES.search(line) else _ASSIGNED_NAME
            names.update(pattern.findall(line))
        return names

    def _repeats_jobs_count(self, step: Step, option: str) -> bool:
        """Tell whether the step's option is Slurm's variable for the job's own count."""
        return self.is_variable(step.request.value(option), *COUNT_VARIABLES[option])


def _numbered(lines: list[str], first: int) -> Word:
    return Word.join(Word.at(f"{line}\n", number) for number, line in enumerate(lines, start=first))


def is_setup_command(command: Command) -> bool:
    return not command.program or command.name in _SETUP_COMMANDS


def _does_work(command: Command) -> bool:
    if command.place.captured or is_setup_command(command):
        return False
    if PYTHON.fullmatch(command.name):
        arguments = command.arguments
        return bool(arguments) and not {"-c", "-V", "--version", "-", "pip", "venv"} & set(arguments[:2])
    runs_a_script = (
        command.name.endswith(".sh")
        or command.program[0].text.startswith("./")
        or (command.name in SHELLS and command.arguments)
    )
    return bool(command.own_step or find_launcher(command) or runs_a_script)
