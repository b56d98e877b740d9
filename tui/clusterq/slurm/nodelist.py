"""Slurm's short way of writing many names or numbers."""

import re
from itertools import islice, product

_MAX_NODES = 100_000


def expand_nodelist(nodelist: str) -> list[str]:
    """`gpu-[08-10,12]` as its names."""
    names: list[str] = []
    for item in re.findall(r"(?:[^,\[\]]|\[[\d,-]+\])+", nodelist):
        parts = re.split(r"\[(.*?)\]", item)
        choices = [expand_ranges(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, islice(product(*choices), _MAX_NODES))
    return names


def expand_ranges(ranges: str) -> list[str]:
    """`08-10,12` as its numbers."""
    spans = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges)
    return [
        str(number).zfill(len(first))
        for first, last in spans
        for number in range(int(first), int(last or first) + 1)[:_MAX_NODES]
    ][:_MAX_NODES]
