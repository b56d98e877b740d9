"""Times and sizes in Slurm's spellings."""

import re
from collections.abc import Iterable

MIB = 1024**2
GIB = 1024**3

_DURATION = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.ASCII)
_SECONDS_PER_UNIT = {
    "w|weeks?": 7 * 86400,
    "d|days?": 86400,
    "h|hrs?|hours?": 3600,
    "m|mins?|minutes?": 60,
    "s|secs?|seconds?": 1,
}
# Each unit at most once, the largest first.
_WITH_UNITS = re.compile(
    "".join(rf"(?:(\d{{1,9}}(?:\.\d{{1,9}})?) ?(?:{unit}) ?)?" for unit in _SECONDS_PER_UNIT),
    re.IGNORECASE | re.ASCII,
)
_MEMORY = re.compile(r"(\d{1,15})(?:([KMGT])B?)?", re.IGNORECASE | re.ASCII)
_MIB_PER_UNIT = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


def parse_duration(text: str) -> int | None:
    """Return the seconds, or None for a word such as UNLIMITED.

    A bare number is minutes; after a day, it is hours.
    """
    match = _DURATION.fullmatch(text)
    if not match:
        return None
    days, *rest = match.groups()
    parts = [int(part) for part in rest if part is not None]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def seconds_with_units(text: str) -> int | None:
    """Return the seconds of 2h, 90m, 1h30m or 1.5d, or None for any other text. Slurm takes none of these."""
    match = _WITH_UNITS.fullmatch(text)
    if not text or not match:
        return None
    seconds = 0.0
    for amount, unit in zip(match.groups(), _SECONDS_PER_UNIT.values(), strict=True):
        seconds += float(amount or 0) * unit
    return round(seconds)


def slurm_duration(text: str) -> str:
    """Return a time with units in Slurm's spelling, and any other text as it is.

    0h stays too, and so is refused: to Slurm, zero would mean no limit.
    """
    seconds = seconds_with_units(text)
    return format_duration(seconds) if seconds else text


def format_duration(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    clock = f"{hour:02}:{minute:02}:{second:02}"
    return f"{days}-{clock}" if days else clock


def parse_memory_mib(text: str) -> int | None:
    match = _MEMORY.fullmatch(text)
    if not match:
        return None
    unit = (match[2] or "M").upper()
    return int(int(match[1]) * _MIB_PER_UNIT[unit])


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}" if unit == "GiB" else f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"{count} {noun}"
    return f"{count} {noun}s"


def number_ranges(numbers: Iterable[int]) -> str:
    """Return the numbers as Slurm writes them, such as 0-3,7."""
    spans: list[tuple[int, int]] = []
    for number in sorted(numbers):
        first = number
        if spans and spans[-1][1] == number - 1:
            first, _ = spans.pop()
        spans.append((first, number))
    words = []
    for first, last in spans:
        words.append(str(first) if first == last else f"{first}-{last}")
    return ",".join(words)


def limit_in_words(limit: str) -> str:
    """Spell out a time limit as Slurm reads it: 4 is four minutes, and so is 4:00."""
    seconds = parse_duration(limit)
    return format_duration(seconds) if seconds else limit
