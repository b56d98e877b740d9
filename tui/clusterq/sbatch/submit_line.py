"""Reading an sbatch command as Slurm stores it: its words joined by spaces, with their quotes lost."""

from collections.abc import Callable
from pathlib import PurePath
from typing import NamedTuple

from clusterq.sbatch.options import SBATCH, SlurmOption, Token

# Only these are likely to hold a space.
_FREE_TEXT = ("job-name", "comment", "output", "error", "input", "chdir", "export", "extra", "constraint")


class SubmitLine(NamedTuple):
    options: list[SlurmOption]
    script: str = ""
    arguments: tuple[str, ...] = ()
    # The command of --wrap, where its end can be told.
    wrapped: str = ""


def read_submit_line(line: str, is_script: Callable[[str], bool]) -> SubmitLine | None:
    """Return its parts, or None if it is no sbatch command. `is_script` knows the script's path when it sees it."""
    program, *words = line.split(" ")
    if not PurePath(program).name.startswith("sbatch"):
        return None
    options: list[SlurmOption] = []
    at = 0
    while at < len(words):
        word = words[at]
        if word.partition("=")[0] == "--wrap":
            return _with_wrap(options, [word.partition("=")[2], *words[at + 1 :]])
        if word.startswith("-") and word != "-":
            parsed = SBATCH.parse([Token(word, 0)])
            if parsed.mistakes:
                # Its value is the next word.
                at += 1
                parsed = SBATCH.parse([Token(text, 0) for text in words[at - 1 : at + 1]])
            options += parsed.options
        elif end := _end_of_script(words, at, is_script):
            return SubmitLine(options, " ".join(words[at:end]), tuple(words[end:]))
        elif options and _goes_on(options[-1], words[at + 1 :], is_script):
            last = options[-1]
            value = word if last.value is None else f"{last.value} {word}"
            options[-1] = SlurmOption(last.name, value, known=last.known)
        elif word:
            return SubmitLine(options, word, tuple(words[at + 1 :]))
        at += 1
    return SubmitLine(options)


def _end_of_script(words: list[str], start: int, is_script: Callable[[str], bool]) -> int | None:
    """Return where a script's path ends if it starts here. It may hold spaces."""
    for end in range(start + 1, min(start + 8, len(words)) + 1):
        if is_script(" ".join(words[start:end])):
            return end
    return None


def _goes_on(option: SlurmOption, later: list[str], is_script: Callable[[str], bool]) -> bool:
    """Tell whether a word that is no option belongs to the one before it, since the script is yet to come."""
    may_have_more = option.name in _FREE_TEXT or not option.known
    has_wrap = any(word.partition("=")[0] == "--wrap" for word in later)
    return may_have_more and (
        has_wrap or any(_end_of_script(later, at, is_script) for at in range(len(later)))
    )


def _with_wrap(options: list[SlurmOption], words: list[str]) -> SubmitLine:
    """An option of sbatch's among the last words may be the command's as well, so then none is returned."""
    for word in words:
        parsed = SBATCH.parse([Token(word, 0), Token("value", 0)])
        is_exact = not word.startswith("--") or word[2:].partition("=")[0] in SBATCH.takes
        if word.startswith("-") and is_exact and any(option.known for option in parsed.options):
            return SubmitLine(options)
    return SubmitLine(options, wrapped=" ".join(words).strip())
