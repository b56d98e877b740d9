"""The kinds of value that a plan's keys hold, each with its rule."""

import re
from datetime import time
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from clusterq.base.units import parse_duration, parse_memory_mib, seconds_with_units, slurm_duration
from clusterq_ptq.spec.declaration import check_line, check_text


def _duration(value: str) -> str:
    value = slurm_duration(value)
    if parse_duration(value) is None and value.upper() not in ("UNLIMITED", "INFINITE"):
        raise ValueError(
            "must be a time such as 2h, 1h30m or 2d, or Slurm's minutes (90), "
            "hours:minutes:seconds (1:30:00) or days-hours (2-00)"
        )
    return value


def as_seconds(value: Any) -> Any:
    """Return the seconds of a time with units, for a key that holds a number of seconds."""
    seconds = seconds_with_units(value) if isinstance(value, str) else None
    return value if seconds is None else seconds


def _memory(value: str) -> str:
    if parse_memory_mib(value) is None:
        raise ValueError("must be a whole number with K, M, G or T, such as 64G, or 0 for all of a node")
    return value


def _variable(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError("must be a variable name: letters, digits and _")
    return value


def _option(value: str) -> str:
    """Return `--name value` or `-n value` as one word, so that an option is always one argument."""
    value = value.strip()
    if short := re.fullmatch(r"(?P<name>-\w)(?P<argument> *[^ -].*)?", value):
        return short["name"] + (short["argument"] or "").strip()
    if spaced := re.fullmatch(r"(?P<name>--[\w-]+)(?P<argument> +[^-].*)", value):
        return f"{spaced['name']}={spaced['argument'].strip()}"
    if re.fullmatch(r"--[\w-]+(=.*)?", value):
        return value
    raise ValueError("must be one option, such as --switches=1")


def as_text(value: Any) -> Any:
    """Return a number or a time of day as text, since that is what TOML makes of an unquoted 15 or 04:00:00."""
    if isinstance(value, int | float | time) and not isinstance(value, bool):
        return str(value)
    return value


def as_references(value: Any) -> Any:
    """Return one job, or several with commas between, as a list. A path, and an array's tasks, keep their commas."""
    references = []
    for item in map(as_text, value if isinstance(value, list) else [value]):
        if not isinstance(item, str):
            return value
        words = [item] if "/" in item else re.split(r",(?![^\[]*])", item)
        references += [word.strip() for word in words if word.strip()]
    return references


def not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Text = Annotated[str, BeforeValidator(as_text), AfterValidator(check_text)]
Line = Annotated[Text, AfterValidator(check_line)]
Variable = Annotated[str, AfterValidator(_variable)]
CommandOption = Annotated[Line, AfterValidator(_option)]
Count = Annotated[int, Field(ge=1, le=1_000_000), BeforeValidator(not_a_truth_value)]
Duration = Annotated[Line, AfterValidator(_duration)]
Seconds = Annotated[int, BeforeValidator(as_seconds)]
Memory = Annotated[Line, AfterValidator(_memory)]
