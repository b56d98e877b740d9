"""Arguments as Slurm keeps them: joined by spaces, so that `"a b"` and `a b` look the same."""

import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.base.units import counted
from clusterq.plan.secrets import redact
from clusterq.runs.script_call import ScriptCall
from clusterq.sbatch.inputs import most_arguments

RULE = "lost-quotes"

_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_BEGINS_A_VALUE = re.compile(r"--?[A-Za-z][\w.-]*=.*|[+~]*[A-Za-z_][\w.]*=.*")
_PLAIN_WORD = re.compile(r"[^\W\d][^=]*")
_BRACKETS = (("[", "]"), ("{", "}"), ("(", ")"))


def with_quotes_of(typed: Sequence[str], words: list[str]) -> list[str]:
    """Return the words, joined again wherever the user has typed several of them as one."""
    words = list(words)
    for whole in typed:
        pieces = whole.split(" ")
        for start in range(len(words)):
            if words[start : start + len(pieces)] == pieces:
                words[start : start + len(pieces)] = [whole]
    return words


def check_quotes(call: ScriptCall, script: bytes) -> list[Finding]:
    """Refuse arguments that look split, and warn where it cannot be told."""
    words, most = call.arguments, most_arguments(script)
    if len(words) < 2 or not most:
        return []
    sign = _sign_of_a_split(words, call.folder)
    if len(words) > most:
        sign = f"the script reads only {counted(int(most), 'argument')}"
    shown = redact(shlex.join(words))
    message = f"Slurm has kept the arguments without their quotes, as {len(words)} words: {shown}."
    if sign:
        fix = "Give them all after --, quoted as they should be."
        return [Finding(RULE, "error", f"{message} Some may have been one, since {redact(sign)}.", fix)]
    if len(words) == most:
        return []
    return [Finding(RULE, "warning", message, "If one held a space, give it in quotes after --.")]


def _sign_of_a_split(words: list[str], folder: str) -> str:
    def is_a_file(word: str) -> bool:
        return bool(word) and os.path.lexists(Path(folder, word))

    for word in words:
        if any(word.count(opening) != word.count(closing) for opening, closing in _BRACKETS):
            return f"{word} lacks a bracket"
    for at, (word, later) in enumerate(pairwise(words)):
        if is_a_file(f"{word} {later}"):
            return f"there is a file '{word} {later}'"
        follows_an_option = at > 0 and _OPTION.fullmatch(words[at - 1]) and not word.startswith("-")
        is_a_value = follows_an_option or _BEGINS_A_VALUE.fullmatch(word)
        if is_a_value and _PLAIN_WORD.fullmatch(later) and not is_a_file(later):
            return f"{later} follows the value {word}"
    return ""
