"""Outside text, made safe to show."""

import re
from collections.abc import Mapping, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text as one line that cannot move the cursor or retitle the terminal."""
    return _CONTROL.sub("\ufffd", text)


def params_in_words(params: Mapping[str, str]) -> str:
    """Return a run's parameters on one line, as in lr=1e-4 seed=2."""
    return " ".join(f"{name}={value}" for name, value in params.items()).replace("\n", "\\n")


def some_of(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """Return the first few, and how many more there are, as in `a, b and 7 more`."""
    shown = separator.join(items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown
