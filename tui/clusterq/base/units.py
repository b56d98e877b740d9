"""Times and sizes in Slurm's spellings."""

import re
from collections.abc import Iterable
from itertools import groupby

MIB = 1024**2
GIB = 1024**3

_DURATION = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.ASCII)
_MEMORY = re.compile(r"(\d{1,15})(?:([KMGT])B?)?", re.IGNORECASE | re.ASCII)
_MIB_PER_UNIT = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}


def parse_duration(text: str) -> int | None:
    """Seconds, or None for a word such as UNLIMITED. A bare number is minutes; after a day, it is hours."""
    match = _DURATION.fullmatch(text)
    if not match:
        return None
    days, *rest = match.groups()
    parts = [int(part) for part in rest if part is not None]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def format_duration(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"


def parse_memory_mib(text: str) -> int | None:
    match = _MEMORY.fullmatch(text)
    return int(int(match[1]) * _MIB_PER_UNIT[(match[2] or "M").upper()]) if match else None


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}" if unit == "GiB" else f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def number_ranges(numbers: Iterable[int]) -> str:
    """As Slurm writes them: 0-3,7."""
    runs = (list(run) for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs)
