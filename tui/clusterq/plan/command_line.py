"""Reading the command line of a user's program, whose parser we do not know.

An argument is `--lr 1e-4`, `--lr=1e-4`, `lr=1e-4` or a switch.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from clusterq.base.errors import BadInput

NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf", re.IGNORECASE)
_OPTION = re.compile(r"--?[A-Za-z][\w.:/@+-]*(=.*)?", re.DOTALL)
# Hydra puts + or ~ in front of a key.
ASSIGNMENT = re.compile(r"[+~]{0,2}[A-Za-z_][\w./@-]*=.*", re.DOTALL)
# argparse takes any other word that begins with a dash for an option, -1e-4 too.
_PLAIN_NEGATIVE = re.compile(r"-\d*\.?\d+")
SHELL_TOKEN = re.compile(
    r"""(?P<skipped>\\\n|\#.*)
    | (?P<end>\d*[<>]|[;&|()\n])
    | (?:'[^']*'|"(?:\\[\s\S]|[^"\\])*"|\$\([^()]*\)|\\.|[^\s;&|<>()\\])+""",
    re.VERBOSE,
)
_SHELLS = ("sh", "bash", "zsh", "dash")
_RUNNER = re.compile(r"python[\d.]*|(ba|z|da)?sh|uv|poetry|pixi|pdm|conda|(micro)?mamba")


class Argument(NamedTuple):
    # As it is written, such as --lr or +lr.
    spelling: str
    values: list[str]
    # Whether an = joins the two.
    is_joined: bool
    # Where its first word stands in the command.
    start: int = 0

    @property
    def name(self) -> str:
        return name_of(self.spelling)

    @property
    def is_option(self) -> bool:
        return self.spelling.startswith("-")

    @property
    def words(self) -> list[str]:
        if self.is_joined:
            return [f"{self.spelling}={self.values[0]}"]
        return [self.spelling, *self.values]


def are_arguments(words: Sequence[str]) -> bool:
    """Tell arguments from a whole command, which begins with its program or with -m."""
    if not words or words[0] == "-m":
        return False
    return is_option(words[0]) or bool(ASSIGNMENT.fullmatch(words[0]))


def name_of(spelling: str) -> str:
    return spelling.lstrip("-+~").replace("_", "-")


def is_option(word: str) -> bool:
    return bool(_OPTION.fullmatch(word)) and not NUMBER.fullmatch(word)


def arguments_in(words: Sequence[str]) -> Iterator[Argument]:
    """Yield each option, with all the words that may be its values, and each assignment."""
    for at, word in enumerate(words):
        spelling, equals, value = word.partition("=")
        if equals and (is_option(word) or ASSIGNMENT.fullmatch(word)):
            yield Argument(spelling, [value], True, at)
        elif is_option(word):
            values: list[str] = []
            for later in words[at + 1 :]:
                if later == "--" or is_option(later) or (values and ASSIGNMENT.fullmatch(later)):
                    break
                values.append(later)
            yield Argument(word, values, False, at)


def in_form_of(old: Argument, new: Argument) -> Argument:
    """Return the new values under the old spelling, joined as before wherever the program can read that."""
    if len(new.values) > 1:
        if not old.is_option:
            raise BadInput(
                f"{old.spelling}= takes one value, not {len(new.values)}.", "Quote it as one word."
            )
        return Argument(old.spelling, new.values, False)
    looks_like_an_option = new.values[0].startswith("-") and not _PLAIN_NEGATIVE.fullmatch(new.values[0])
    must_join = looks_like_an_option and old.spelling.startswith("--")
    return Argument(old.spelling, new.values, old.is_joined or must_join)


def program_position(words: Sequence[str]) -> int:
    """Return where the script or module stands, after words such as `python -u` or `uv run --`."""
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        if before == "-m" and (at == 1 or "python" in words[at - 2]):
            return at
        # As in `train --config model.py`. In `uv run --frozen train.py`, it is the program all the same.
        has_runner = _RUNNER.fullmatch(PurePath(words[0]).name)
        is_a_value = is_option(before) and "=" not in before and not has_runner
        follows_python = at > 1 and "python" in words[at - 2]
        if word.endswith((".py", ".sh")) and "=" not in word and (follows_python or not is_a_value):
            return at
    return 0


def shell_code_position(words: Sequence[str]) -> int | None:
    """Return where the code of `bash -c CODE` stands, unless arguments follow it."""
    if len(words) >= 3 and PurePath(words[0]).name in _SHELLS and re.fullmatch(r"-[a-z]*c", words[-2]):
        return len(words) - 1
    return None
