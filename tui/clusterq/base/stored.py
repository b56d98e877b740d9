"""Our own stored records: files that grow by a line, and telling whether what was read has the right types."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from clusterq.base.errors import ClusterqError
from clusterq.base.files import FORMAT


def has_type(value: Any, annotation: Any) -> bool:
    """Check a value from JSON against a field's annotation. pydantic would, but takes too long to import."""
    if isinstance(annotation, type):
        return annotation is Any or isinstance(value, int | float if annotation is float else annotation)
    kind, parts = _taken_apart(annotation)
    if kind is UnionType:
        return any(has_type(value, part) for part in parts)
    if kind is Literal:
        return value in parts
    if not isinstance(value, kind):
        return False
    items = value.values() if kind is dict else value
    return all(has_type(item, parts[-1]) for item in items)


@cache
def _taken_apart(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(annotation), get_args(annotation)


def has_fields(stored: Mapping[str, Any], annotations: Mapping[str, Any]) -> bool:
    return all(name in stored and has_type(stored[name], kind) for name, kind in annotations.items())


def append_record(path: Path, content: dict[str, Any]) -> None:
    """Append a line of JSON. Two processes may do so at once, and neither loses the other's."""
    # The leading newline keeps it apart from a line that a full disk cut short.
    line = "\n" + json.dumps({"format": FORMAT, **content})
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "w") as file:
            file.write(line)
    except OSError as error:
        fix = "Check its permissions, free space and quota."
        raise ClusterqError(f"Cannot write {path}: {error.strerror}.", fix) from error


def appended_records(path: Path, annotations: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield these fields of each line, in the order in which they were written, less any that is damaged."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError:
        return
    for line in lines:
        stored = None
        with suppress(ValueError, RecursionError):
            stored = json.loads(line)
        if isinstance(stored, dict) and stored.get("format") == FORMAT and has_fields(stored, annotations):
            yield {name: stored[name] for name in annotations}
