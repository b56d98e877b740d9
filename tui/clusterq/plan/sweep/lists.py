"""A parameter's list of values, as it is typed after `--sweep` or written in a plan."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from clusterq.base.errors import BadInput
from clusterq.base.toml import SpelledFloat
from clusterq.plan.merge import flatten
from clusterq.plan.secrets import has_url_password, hide_credentials, is_credential
from clusterq_ptq.spec.declaration import check_text

MAX_RUNS = 10_000
NAME = r"[A-Za-z_][\w-]*(?:\.[A-Za-z_][\w-]*)*"

_RANGE = re.compile(r"(\d{1,18})\.\.(\d{1,18})", re.ASCII)
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')(?=,|\Z)""")
_OPENING = {")": "(", "]": "[", "}": "{"}
_EXAMPLE = "Write it as in --sweep lr=1e-4,3e-4."


def from_flags(assignments: Iterable[str]) -> dict[str, list[str]]:
    """Read each `NAME=A,B`."""
    lists: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise BadInput(f"The sweep's {name or 'parameter'} has no values.", _EXAMPLE)
        if name in lists:
            raise BadInput(f"The sweep has {name} twice.", f"Give all its values at once, as in {name}=A,B.")
        lists[name] = split_values(name, text)
    return lists


def as_flag(name: str, values: list[str]) -> str:
    """Return the `NAME=A,B` that reads back as these values."""
    escaped = [value.replace(",", "\\,") for value in values]
    quoted = [f"'{value}'" if '"' in value else f'"{value}"' for value in values]
    for words in (values, escaped, quoted):
        text = ",".join(words)
        if values == _split(text):
            break
    return f"{name}={text}"


def read_table(table: Any) -> dict[str, list[str]]:
    """Return the checked values of a plan's `[sweep]`, by parameter."""
    if not isinstance(table, dict):
        raise BadInput(
            "The plan's sweep must be a table.", 'Write [sweep], and under it lr = ["1e-4", "3e-4"].'
        )
    lists = {}
    # TOML makes tables of a dotted name.
    for name, given in flatten(table).items():
        if not re.fullmatch(NAME, name, re.ASCII):
            fix = "A name has letters, digits, _ and -, and starts with a letter."
            raise BadInput(f"{name!r} cannot name a parameter of a sweep.", fix)
        if isinstance(given, str):
            values = split_values(name, given)
        else:
            values = [_as_typed(name, item) for item in (given if isinstance(given, list) else [given])]
        _check(name, values)
        lists[name] = values
    return lists


def _as_typed(name: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise BadInput(f"A value of the sweep's {name} is a list or a table.", "Put it in quotes, as text.")
    if isinstance(value, bool):
        return str(value).lower()
    return value.spelling if isinstance(value, SpelledFloat) else str(value)


def _check(name: str, values: list[str]) -> None:
    if not values:
        raise BadInput(f"The sweep's {name} has no values.", _EXAMPLE)
    for value, count in Counter(values).items():
        try:
            check_text(value)
        except ValueError as error:
            raise BadInput(f"A value of the sweep's {name} {error}.") from None
        is_secret = is_credential(name.rpartition(".")[2], value) or has_url_password(value)
        if is_secret or hide_credentials(value) != value:
            raise BadInput(
                f"A value of the sweep's {name} holds a token or password, and parameters are stored.",
                "Export it in your shell instead; the jobs inherit your environment.",
            )
        if count > 1:
            fix = "Remove one. To repeat a run, sweep a seed or a number too."
            raise BadInput(f"The sweep's {name} has the value {value} twice.", fix)


def split_values(name: str, text: str) -> list[str]:
    if not text:
        raise BadInput(f"The sweep's {name} has no values.", _EXAMPLE)
    values = _split(text)
    if values is None:
        fix = f'Remove the stray comma. An empty text is written "", as in --sweep \'{name}="",a\'.'
        raise BadInput(f"The sweep's {name} has an empty value.", fix)
    return values


def _split(text: str) -> list[str] | None:
    """Split at commas, other than `\\,` and those in brackets or a quoted value. Return None if one is stray.

    Quotes are text like any other, unless a value needs them, for a comma or for being empty.
    """
    pieces = list(_pieces(text))
    if "" in pieces:
        return None
    quoted = {piece for piece in pieces if _QUOTED.fullmatch(piece)}
    uses_quotes = any("," in piece or len(piece) == 2 for piece in quoted)
    values = []
    for piece in pieces:
        if uses_quotes and piece in quoted:
            values.append(piece[1:-1])
        elif match := _RANGE.fullmatch(piece):
            values += _numbers(*match.groups())
        else:
            values.append(piece.replace("\\,", ","))
        if len(values) > MAX_RUNS:
            raise too_many_runs()
    return values


def _pieces(text: str) -> Iterator[str]:
    closing_of = _bracket_pairs(text)
    start = position = 0
    while position < len(text):
        if position == start and (quoted := _QUOTED.match(text, position)):
            position = quoted.end()
        elif text.startswith("\\,", position):
            position += 2
        elif text[position] == ",":
            yield text[start:position]
            start = position = position + 1
        else:
            position = closing_of.get(position, position) + 1
    yield text[start:]


def _bracket_pairs(text: str) -> dict[int, int]:
    """Return where each bracket closes. One that never does is mere text."""
    pairs, opened = {}, []
    for position, character in enumerate(text):
        if character in "([{":
            opened.append(position)
        elif opened and text[opened[-1]] == _OPENING.get(character):
            pairs[opened.pop()] = position
    return pairs


def _numbers(first: str, last: str) -> list[str]:
    """Return the numbers of `1..5`, with both ends. They are as wide as the first if it has leading zeros."""
    step = 1 if int(first) <= int(last) else -1
    numbers = range(int(first), int(last) + step, step)
    if len(numbers) > MAX_RUNS:
        raise too_many_runs(len(numbers))
    width = len(first) if first.startswith("0") else 0
    return [str(number).zfill(width) for number in numbers]


def too_many_runs(count: int | None = None) -> BadInput:
    amount = f"{count:,}" if count else "too many"
    return BadInput(
        f"The sweep has {amount} runs, and the most is {MAX_RUNS:,}.", "Give fewer values, or split it up."
    )
