"""The record of a walk through a script: its commands, its assignments and the values that it cannot know.

A value that only the running job knows, such as `$SLURM_NODEID` or `$(hostname)`, is an UnknownValue. In text
it stands as one private-use character, its mark, whose code point is its index in `Trace.unknowns`. Such text
can be stored in a variable, split into words and parsed again by an inner shell, and each mark still tells
which shell expanded it, and on which line. That is how a rule sees that the batch shell, and not each task,
expanded the rank in `srun bash -c "train --rank $SLURM_PROCID"`.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from clusterq.sbatch.request import Request

FIRST_MARK = 0xF0000
UNKNOWN_MARK = re.compile("[\U000f0000-\U0010ffff]")


def without_marks(text: str) -> str:
    """Replace the characters of a file that would be taken for marks."""
    return UNKNOWN_MARK.sub("\ufffd", text)


class TooComplex(Exception):
    """The walk met one of its limits."""


@dataclass(frozen=True)
class Word:
    """A word is text, with the script's line that each character was written on."""

    text: str = ""
    lines: tuple[int, ...] = ()

    @classmethod
    def at(cls, text: str, line: int) -> Self:
        return cls(text, (line,) * len(text))

    @classmethod
    def join(cls, words: Iterable["Word"], between: str = "") -> Self:
        texts: list[str] = []
        lines: list[int] = []
        for word in words:
            if texts:
                lines += [word.line] * len(between)
            lines += word.lines
            texts.append(word.text)
        return cls(between.join(texts), tuple(lines))

    def __getitem__(self, part: slice) -> "Word":
        return Word(self.text[part], self.lines[part])

    @property
    def line(self) -> int:
        return self.lines[0] if self.lines else 0

    @property
    def is_literal(self) -> bool:
        return not UNKNOWN_MARK.search(self.text)

    @property
    def basename(self) -> str:
        return self.text.rpartition("/")[2]


@dataclass(frozen=True)
class UnknownValue:
    """This is a value that only the running job knows, with what is known of where it comes from."""

    written: str
    line: int
    shell: "Shell"
    # The variable that was read, or the program whose output it is.
    name: str = ""
    # The unknown values that it was computed from.
    inputs: str = ""
    # The outer shell has the variable, but did not export it.
    withheld: bool = False
    # It stands in `${NAME:-...}` or the like, so the variable may be missing.
    has_default: bool = False
    # The text after `:-`, as written.
    default: str = ""
    # For a variable that the arms of a branch set differently: all its values, with blanks between them.
    choices: str = ""
    # The inside of `$(( ))`, with the variables that are known filled in.
    formula: str = ""
    # What runs inside `$( )`.
    commands: tuple["Command", ...] = ()
    # For `${NAME[SUBSCRIPT]}`: the variable, and the subscript as written.
    array: "Variable | None" = None
    subscript: str = ""


@dataclass(frozen=True)
class Variable:
    # An array's items, or one word.
    items: tuple[Word, ...]
    exported: bool = False
    line: int = 0
    # An item is an unquoted unknown value, so the running job may split it into several.
    may_split: bool = False

    @property
    def value(self) -> Word:
        return self.items[0] if self.items else Word()


@dataclass(frozen=True, eq=False)
class Step:
    """A step is one srun or mpirun."""

    tool: str
    request: Request
    line: int
    # False if some of its options are hidden in a variable.
    is_clear: bool = True


@dataclass(eq=False)
class Shell:
    """A shell is the batch shell, or one that a command starts, with its state at this point of the walk."""

    parent: "Shell | None" = None
    # The step that runs this shell once for each task. None for the batch shell and its plain children.
    step: Step | None = None
    in_container: bool = False
    variables: dict[str, Variable] = field(default_factory=dict)
    arguments: tuple[Word, ...] | None = None
    # Among errexit, pipefail and allexport.
    options: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Place:
    """A place says where a command stands in the flow of its shell."""

    # The index of the batch shell's top-level statement.
    statement: int = 0
    # For each `if`, `case` or loop around it: which one, and which of its arms.
    branches: tuple[tuple[int, int], ...] = ()
    # How many of those hang on a condition. The second half of `cd x && ...` does not.
    conditions: int = 0
    # What tests its status: `if`, `!`, `&&` or `||`.
    tested: str = ""
    piped: bool = False
    background: bool = False
    captured: bool = False
    looped: bool = False

    def excludes(self, other: "Place") -> bool:
        """Tell whether the two are in different arms of one branch, so that only one of them runs."""
        arms = dict(self.branches)
        return any(arms.get(branch, arm) != arm for branch, arm in other.branches)


@dataclass(frozen=True, eq=False)
class Command:
    """A command is one simple command, after expansion. `words` is empty for an assignment."""

    words: tuple[Word, ...]
    line: int
    shell: Shell
    place: Place
    options: frozenset[str]
    # The exported variables, for a command that starts a step, a shell, Python or a launcher.
    environment: dict[str, Variable] = field(default_factory=dict)
    prefix: dict[str, Variable] = field(default_factory=dict)
    own_step: Step | None = None
    # What stands between the step and the program: env, nsys, singularity exec ...
    wrappers: tuple[Word, ...] = ()
    program: tuple[Word, ...] = ()
    in_container: bool = False
    redirected: bool = False
    heredoc: Word | None = None
    # The shell that it starts, if that one's code is known.
    inner: Shell | None = None

    @property
    def name(self) -> str:
        return self.program[0].basename if self.program else ""

    @property
    def step(self) -> Step | None:
        return self.own_step or self.shell.step

    @property
    def sources_a_file(self) -> bool:
        return self.name in ("source", ".")

    @property
    def arguments(self) -> list[str]:
        return [word.text for word in self.program[1:]]


@dataclass(frozen=True)
class Assignment:
    name: str
    variable: Variable
    shell: Shell
    place: Place
    # Made by export, local or declare.
    declared: bool
    # How many commands came before it.
    position: int


@dataclass
class Trace:
    """A trace is all that the walk met, in the order in which the script would run it."""

    batch: Shell = field(default_factory=Shell)
    commands: list[Command] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    unknowns: list[UnknownValue] = field(default_factory=list)
    # The files that the script writes from a here-document, by name.
    files: dict[str, Word] = field(default_factory=dict)
    # The names of all files that a command's output goes to.
    redirected_to: set[str] = field(default_factory=set)
    # The line of an `exit` that the script always reaches.
    exit_line: int | None = None
    # The first line that could not be followed.
    unclear_line: int | None = None

    def unknowns_in(self, text: str, *, deep: bool = True) -> list[UnknownValue]:
        """Return the unknown values in the text, and with `deep` also those that they were computed from."""
        marks = dict.fromkeys(UNKNOWN_MARK.findall(text))
        direct = [self.unknowns[ord(mark) - FIRST_MARK] for mark in marks]
        if not deep:
            return direct
        inputs = "".join(unknown.inputs for unknown in direct)
        return direct + self.unknowns_in(inputs, deep=False)

    def tested_names(self, commands: Iterable[Command]) -> set[str]:
        """Return the names of the unknown values that the tests among these commands look at."""
        tested_text = ""
        for command in commands:
            if command.name == "test":
                tested_text += Word.join(command.words).text
        return {unknown.name for unknown in self.unknowns_in(tested_text)}

    def file_name(self, path: Word) -> str:
        """Return the name by which the walk knows a file: the same for `run-$ID.sh` and `./run-${ID}.sh`."""
        return re.sub("[{}]", "", self.as_written(path.basename))

    def written_file(self, path: Word) -> Word | None:
        """Return the text of the file at this path, if the walk has it."""
        return self.files.get(self.file_name(path)) if self.files else None

    def as_written(self, text: str) -> str:
        """Return the text with each mark replaced by what the script says there."""
        return UNKNOWN_MARK.sub(lambda mark: self.unknowns[ord(mark[0]) - FIRST_MARK].written, text)
