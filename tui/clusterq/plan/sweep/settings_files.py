"""Reading the settings files that a run's command names, for the outputs that they may hold."""

import json
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from clusterq.base.toml import parse_toml

_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
# A larger one is data.
_MOST_BYTES = 64 * 1024
# YAML's aliases can make a small file endless.
_MOST_VALUES = 5_000
_DEEPEST = 6


def settings_in(path: str) -> list[tuple[str, str]]:
    """Return each text in the file with its dotted key. A file that cannot be read as settings has none."""
    if not path.endswith(_SUFFIXES) or not os.path.isfile(path):
        return []
    status = Path(path).stat()
    return _read(path, status.st_mtime_ns) if status.st_size <= _MOST_BYTES else []


@lru_cache(64)
def _read(path: str, _version: int) -> list[tuple[str, str]]:
    import yaml

    parsers: dict[str, Callable[[str], Any]] = {"json": json.loads, "toml": parse_toml}
    parse = parsers.get(path.rpartition(".")[2], yaml.safe_load)
    try:
        settings = parse(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return []
    values = islice(_walk(settings, ()), _MOST_VALUES)
    return [(key, value) for key, value in values if isinstance(value, str)]


def _walk(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    yield ".".join(keys), value
    if isinstance(value, dict) and len(keys) < _DEEPEST:
        for key, inner in value.items():
            yield from _walk(inner, (*keys, str(key)))
