"""Finding the program behind srun, containers, profilers and the like."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from clusterq.sbatch.options import SRUN, SlurmOption, Token
from clusterq.sbatch.request import Request
from clusterq.sbatch.shell.model import UNKNOWN_MARK, Step, Trace, Word
from clusterq.sbatch.shell.prefixes import after_prefix

SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
PYTHON = re.compile(r"python[\d.]*")

_MPI = ("mpirun", "mpiexec")
_CONTAINERS = ("singularity", "apptainer", "singularity_wrapper", "apptainer_wrapper", "shifter", "enroot")
_ENGINES = (*_CONTAINERS, "docker", "podman", "podman-hpc")
_CONTAINER_OPTIONS = ("container-image", "container-name", "environment")
_PROFILERS = ("nsys", "ncu")
_PROGRAMS = (*SHELLS, *_MPI, "srun", "torchrun", "accelerate", "deepspeed")
_NAMED_AFTER_PROGRAM = re.compile(
    r"\$(?:\{|\(which |\(command -v )?(torchrun|python)(_?(bin|exe|cmd))?(:?-.*)?[})]?", re.IGNORECASE
)
# These take the name of a program without running it.
MENTIONS = ("echo", "printf", "which", "pip", "pip3", "pkill", "pgrep", "killall", "ls", "type", "grep")


class Unwrapped(NamedTuple):
    step: Step | None
    wrappers: tuple[Word, ...]
    program: tuple[Word, ...]
    in_container: bool


def unwrap(words: Sequence[Word], line: int, trace: Trace) -> Unwrapped:
    """Split a command into its step, its wrappers and its program.

    It goes from left to right. The options of srun and of known prefixes are parsed. Those of mpirun,
    containers and a site's own wrappers are not known, so it skips to the next word that looks like a program.
    """
    words = [_guess_program(word, trace) for word in words]
    texts = [word.text for word in words]
    step, index = None, 0
    wrappers: list[Word] = []
    while index < len(words):
        name = words[index].basename
        if name == "srun" and not step:
            step, index = _srun(words, index + 1, line, trace)
            continue
        if (behind := after_prefix(texts, index)) is not None:
            wrappers += words[index:behind]
            index = behind
            continue
        if name in _MPI and not step:
            step = Step(name, Request([]), line, is_clear=False)
        elif not _wraps(words[index : index + 2], trace, in_step=step is not None):
            break
        following = (later for later in range(index + 1, len(words)) if _is_program(words[later], trace))
        found = next(following, None)
        if found is None:
            break
        wrappers += words[index:found]
        index = found
    in_container = any(word.basename in _ENGINES for word in [*wrappers, *words[index : index + 1]])
    if step and any(name in step.request for name in _CONTAINER_OPTIONS):
        in_container = True
    return Unwrapped(step, tuple(wrappers), tuple(words[index:]), in_container)


def _guess_program(word: Word, trace: Trace) -> Word:
    """Read `$TORCHRUN`, `$(which torchrun)` or `${PYTHON:-python3}` as that program in some folder."""
    named = UNKNOWN_MARK.fullmatch(word.text) and _NAMED_AFTER_PROGRAM.fullmatch(trace.as_written(word.text))
    return Word.join([word, Word.at(f"/{named[1].lower()}", word.line)]) if named else word


def _srun(words: Sequence[Word], index: int, line: int, trace: Trace) -> tuple[Step, int]:
    """Return srun's step, and the index of the word after its options."""
    tokens = [Token(word.text, word.line) for word in words]
    options: list[SlurmOption] = []
    is_clear = True
    while True:
        parsed = SRUN.parse(tokens, index)
        options, index = options + parsed.options, parsed.end
        rest = [token.text for token in tokens[index : index + 2]]
        # A variable of unknown content, followed by more: probably options.
        if len(rest) < 2 or not UNKNOWN_MARK.fullmatch(rest[0]):
            is_clear = is_clear and not parsed.mistakes
            return Step("srun", Request(options), line, is_clear), index
        options_go_on = rest[1].startswith("-") or UNKNOWN_MARK.match(rest[1])
        if not options_go_on and not _is_program(words[index + 1], trace):
            return Step("srun", Request(options), line, is_clear=False), index
        is_clear, index = False, index + 1


def _is_program(word: Word, trace: Trace) -> bool:
    if re.match(r"-|\w+=", word.text):
        return False
    if word.basename in _PROGRAMS or PYTHON.fullmatch(word.basename):
        return True
    return trace.written_file(word) is not None


def _wraps(words: Sequence[Word], trace: Trace, in_step: bool) -> bool:
    name = words[0].basename
    if name in (*_PROFILERS, *_ENGINES) or UNKNOWN_MARK.fullmatch(words[0].text):
        return True
    # Sites have wrappers of their own, for binding and the like.
    return in_step and name not in MENTIONS and not _is_program(words[0], trace)


class InnerCode(NamedTuple):
    text: Word | None
    arguments: tuple[Word, ...] | None
    shell_flags: list[str]


def inner_code(call: Unwrapped, stdin: Word | None, trace: Trace) -> InnerCode:
    """Return what a command hands to a new shell."""
    words = call.program
    flags: list[str] = []
    if words and words[0].basename in SHELLS:
        flags = _shell_flags(words[1:])
        words = words[1 + len(flags) :]
        if any(re.fullmatch(r"-\w*c\w*", flag) for flag in flags):
            # The word after the code is $0.
            return InnerCode(words[0] if words else None, words[2:], flags)
        if not words or "-s" in flags:
            return InnerCode(stdin, words, flags)
    text = trace.written_file(words[0]) if words else None
    shebang = ["sh"]
    if text and text.text.startswith("#!"):
        shebang = text.text.partition("\n")[0].split()
    if not any(word.rpartition("/")[2] in SHELLS for word in shebang):
        return InnerCode(None, None, [])
    return InnerCode(text, words[1:], flags + shebang[1:])


def _shell_flags(words: Sequence[Word]) -> list[str]:
    """Return the leading options of a shell, with the name after each -o."""
    flags: list[str] = []
    for word in words:
        follows_o = flags and re.fullmatch(r"-\w*o", flags[-1])
        if not word.text.startswith("-") and not follows_o:
            break
        flags.append(word.text)
    return flags
