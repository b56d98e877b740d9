"""The difference between the code of two runs."""

import difflib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from clusterq.plan.secrets import hide_credentials
from clusterq.runs.code.record import CodeRecord

# difflib takes time in the square of a file's length.
_MOST_LINES = 20_000
MOST_DIFF_BYTES = 4 * 1024 * 1024
CUT_SHORT = "\n[The rest is left out: the diff is too long.]\n"


def diff_code(old: CodeRecord, new: CodeRecord, wanted: Callable[[str], bool] = lambda _: True) -> str | None:
    """Return a unified diff of two runs' copies. It is empty if they are alike, and None if a run has no copy.

    `wanted` is asked about each file that differs.
    """
    if not (old.folder and new.folder and old.folder.is_dir() and new.folder.is_dir()):
        return None
    if old.folder.samefile(new.folder):
        return ""
    old_files, new_files = _files_of(old), _files_of(new)
    parts, length = [], 0
    for name in sorted(old_files.keys() | new_files.keys()):
        before, after = _content(old_files.get(name)), _content(new_files.get(name))
        if before == after or not wanted(name):
            continue
        part = diff_file(name, before, after)
        parts.append(part)
        length += len(part)
        if length > MOST_DIFF_BYTES:
            parts.append(CUT_SHORT)
            break
    return hide_credentials("".join(parts))


def _files_of(record: CodeRecord) -> dict[str, Path]:
    """Return the copy's files by their paths in the root. Those of other trees stand under their tree's name."""
    assert record.folder
    files = {}
    for tree in record.trees:
        top = record.folder.parent / tree
        prefix = "" if top == record.folder else f"../{tree}/"
        for path in _walk(top):
            files[f"{prefix}{path.relative_to(top)}"] = path
    return files


def _walk(top: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (Path(folder, name) for name in names)


def _content(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError:
        return None


def diff_file(name: str, old: bytes | None, new: bytes | None) -> str:
    """Return one file's part of a patch. None stands for a file that does not exist."""
    if old == new:
        return ""
    name = os.fsencode(name).decode(errors="replace").replace("\n", "\\n")
    header = f"diff --git a/{name} b/{name}\n"
    old_name, new_name = f"a/{name}", f"b/{name}"
    if old is None:
        header, old_name = f"{header}new file mode 100644\n", "/dev/null"
    if new is None:
        header, new_name = f"{header}deleted file mode 100644\n", "/dev/null"
    old, new = old or b"", new or b""
    if b"\0" in old or b"\0" in new:
        return f"{header}Binary files {old_name} and {new_name} differ\n"
    old_lines, new_lines = _lines(old), _lines(new)
    if min(len(old_lines), len(new_lines)) > _MOST_LINES:
        return f"{header}Long files {old_name} and {new_name} differ\n"
    return header + "".join(difflib.unified_diff(old_lines, new_lines, old_name, new_name))


def _lines(content: bytes) -> list[str]:
    *whole, last = content.decode(errors="replace").split("\n")
    lines = [f"{line}\n" for line in whole]
    if last:
        lines.append(f"{last}\n\\ No newline at end of file\n")
    return lines
