"""A folder's listing as it was at the submit, for a folder in which that differs from the live one."""

import os
from posix import scandir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _DeletedFile:
    """Does for a file that only the copy has what `os.DirEntry` does."""

    def __init__(self, folder: "Any", name: str) -> None:
        self.name = os.fsencode(name) if isinstance(folder, bytes) else name
        self.path = os.path.join(folder, self.name)

    def __fspath__(self) -> "Any":
        return self.path

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return True

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return False

    is_symlink = is_junction = is_dir

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path)

    def inode(self) -> int:
        return self.stat().st_ino


class _Entries:
    """Does what the iterator of `os.scandir` does."""

    def __init__(self, entries: "list[Any]") -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> "Any":
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def entries_as_submitted(folder: "Any", added: "set[str]", removed: "set[str]") -> _Entries:
    try:
        entries: list[Any] = [entry for entry in scandir(folder) if os.fsdecode(entry.name) not in added]
    except FileNotFoundError:
        entries = []
    return _Entries(entries + [_DeletedFile(folder, name) for name in sorted(removed)])
