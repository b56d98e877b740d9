"""Reading the files that people write, and replacing our own without ever leaving half of one."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from clusterq.base.errors import BadInput, ClusterqError

FORMAT = 1
MAX_TEXT_BYTES = 1024 * 1024

_SYNCS = ContextVar("syncs", default=True)
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


def read_user_bytes(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read the {what} {path}: {error.strerror}.", "Check the path.") from error
    if len(raw) > MAX_TEXT_BYTES:
        fix = "Check the path, or move its data into a file of its own."
        raise BadInput(f"{path} is over 1 MiB, too large for a {what}.", fix)
    return raw


def read_user_text(path: Path, what: str) -> str:
    """Return the text of a plan or profile, whatever byte-order mark or line endings its editor gave it."""
    raw = read_user_bytes(path, what)
    try:
        return io.TextIOWrapper(io.BytesIO(raw), unicode_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text.", "Save the file as UTF-8.") from error


def unicode_encoding(raw: bytes) -> str:
    """Return utf-8, or the encoding that a byte-order mark names. `json` has the standard library's reader of those."""
    return json.detect_encoding(raw)


@contextmanager
def without_syncing() -> Iterator[None]:
    """Let this thread's writes return before they are on the disk. It suits many small files that are all new."""
    token = _SYNCS.set(False)
    try:
        yield
    finally:
        _SYNCS.reset(token)


def make_own_folder(folder: Path) -> None:
    """Make a folder and its parents. Under umask 002, the group could swap the scripts and profiles in them."""
    if not folder.is_dir():
        make_own_folder(folder.parent)
        folder.mkdir(mode=0o755, exist_ok=True)


def write_atomically(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """Replace a file by a rename. Only its owner can ever read a private one; any other keeps its mode."""
    # Settings are often links into a repository of dotfiles.
    if os.path.islink(path):  # noqa: PTH114 - Path's raises in a denied folder
        path = Path(os.path.realpath(path))
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        if private:
            make_own_folder(path.parent)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
        keeps_mode = not private and path.exists()
        # The mode is given at creation: whoever opened the draft before a chmod could still read it after.
        mode = 0o600 if private or keeps_mode else 0o666
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            # NFS reports a full disk only here, or else when the file is closed.
            if _SYNCS.get():
                os.fsync(file.fileno())
        if keeps_mode:
            # Some network file systems have no modes.
            with suppress(OSError):
                shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise ClusterqError(
            f"Cannot write {path}: {error.strerror}.", "Check its permissions, free space and quota."
        ) from error


def write_json(path: Path, content: dict[str, Any], *, private: bool = False) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **content}, indent=2) + "\n", private=private)


class Damaged(ClusterqError):
    """One of our own files could be read, and holds nothing of use."""


def damaged(path: Path, how: str) -> Damaged:
    return Damaged(f"{path} is damaged: {how}.", "Restore it or delete its folder.")


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the content of one of our own files, or None if it has not been written. NaN reads as null."""
    try:
        content = _DECODER.decode(path.read_bytes().decode("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        fix = "Check its permissions, and that its file system answers."
        raise ClusterqError(f"Cannot read {path}: {error.strerror}.", fix) from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is cut short, or is not JSON") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise damaged(path, "it has no format number")
    if content["format"] > FORMAT:
        raise ClusterqError(f"{path} was written by a newer clusterq.", "Upgrade clusterq to open it.")
    return content
