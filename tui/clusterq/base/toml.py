"""TOML that people write, parsed at a bounded cost.

tomllib takes time and memory by the square of a dotted key's length, and a kilobyte for each table.
So the nesting is measured first, on the text outside strings and comments.
"""

import re
import tomllib
from typing import Any

_MOST_LEVELS = 12
_MOST_TABLES = 10_000
# The closing quotes are optional, so that a string without them is passed over once and not at each quote.
_STRING_OR_COMMENT = re.compile(
    "|".join(
        [
            r'"""(?:[^"\\]+|\\[\s\S]|"(?!""))*"{0,5}',
            r"'''(?:[^']+|'(?!''))*'{0,5}",
            r'"(?:[^"\\\n]+|\\.)*"?',
            r"'[^'\n]*'?",
            r"#.*",
        ]
    )
)
_STRUCTURE = re.compile(r"[\[\]{}.,=\n]")


class TooNested(ValueError):
    """The message goes on from the file's name."""


class SpelledFloat(float):
    """A number that remembers how it was written, since a sweep passes 1e-4 on as that."""

    spelling: str


def _spelled(text: str) -> SpelledFloat:
    number = SpelledFloat(text)
    number.spelling = text
    return number


def parse_toml(text: str) -> dict[str, Any]:
    """Raise ValueError for any text that cannot be used."""
    brackets = dots = tables = 0
    for mark in _STRUCTURE.findall(_STRING_OR_COMMENT.sub("", text)):
        dots = dots + 1 if mark == "." else 0
        brackets += (mark in "[{") - (mark in "]}")
        tables += mark in ".[{"
        if brackets + dots > _MOST_LEVELS:
            raise TooNested(f"is nested more than {_MOST_LEVELS} levels deep")
        if tables > _MOST_TABLES:
            raise TooNested(f"has more than {_MOST_TABLES} tables and lists")
    return tomllib.loads(text, parse_float=_spelled)
