"""Writes that survive a crash: a file is either whole or absent. Checksums tell of later damage."""

import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_CHUNK_BYTES = 2**23
_FILES_AT_ONCE = 8


def write_json(path: Path, content: object) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_checked_json(path: Path, content: dict[str, Any]) -> None:
    write_json(path, content | {"checksum": _checksum_of_json(content)})


def read_checked_json(path: Path) -> Any:
    """Raise ValueError for a damaged file. One without a checksum is an earlier release's."""
    content = json.loads(path.read_bytes())
    if "checksum" in content and content.pop("checksum") != _checksum_of_json(content):
        raise ValueError(f"{path} is damaged")
    return content


def checksums(folder: Path, names: list[str]) -> dict[str, int]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return dict(zip(names, pool.map(_checksum_of_file, [folder / name for name in names]), strict=True))


def _checksum_of_json(content: object) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _checksum_of_file(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
