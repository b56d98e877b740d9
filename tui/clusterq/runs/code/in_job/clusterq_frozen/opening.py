"""Makes Python read frozen settings and inputs from the copy, and notes which files it writes."""

import builtins
import errno
import io
import os
import sys

from .files import FrozenFiles
from .listing import entries_as_submitted
from .overwrites import Overwrites
from .places import is_there

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR
# A program takes these up if they happen to exist. Data that was added is found by its name, and only not listed.
_PROBED_SUFFIXES = (".py", ".yaml", ".yml", ".toml", ".gin")


class _StandIn:
    """Takes the place of a built-in function, and passes for it.

    A function would not: it becomes a method when a class keeps it, and is not in sets like `os.supports_fd`.
    """

    def __init__(self, module: "Any", name: str, files: FrozenFiles) -> None:
        self.__wrapped__ = getattr(module, name)
        self.__name__ = self.__qualname__ = name
        self.__module__ = module.__name__
        self.__doc__ = self.__wrapped__.__doc__
        self._files = files
        setattr(module, name, self)

    def __call__(self, *arguments: "Any", **options: "Any") -> "Any":
        try:
            return self._call(arguments, options)
        except BaseException as error:
            # A traceback ends at the program's own line, as it would without these frames.
            traceback = error.__traceback__
            while traceback and traceback.tb_frame.f_globals is globals():
                traceback = traceback.tb_next
            error.__traceback__ = traceback
            raise

    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class _Writing(_StandIn):
    """Stands for a function that may replace what a file holds."""

    def __init__(self, module: "Any", name: str, files: FrozenFiles, overwrites: Overwrites) -> None:
        super().__init__(module, name, files)
        self._overwrites = overwrites


class _Open(_Writing):
    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        path = _text_of(arguments[0] if arguments else options.get("file"))
        mode = arguments[1] if len(arguments) > 1 else options.get("mode", "r")
        if not path or not isinstance(mode, str):
            pass
        elif mode.strip("rbtU"):
            if "w" in mode:
                self._overwrites.before_replacing(path)
            self._files.note_write(path)
        elif path.rpartition("/")[2] in self._files.names and len(arguments) < 8:
            copy = self._files.changed_at(path)
            if not copy:
                self._files.note_read_in_place(path)
            elif _is_plain(options.get("opener")):
                self._files.note_read(path)
                # The file object keeps the name that was asked for.
                options["opener"] = lambda _, flags: os.open(copy, flags)
        return self.__wrapped__(*arguments, **options)


class _OpenCode(_StandIn):
    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        copy = self._files.changed_at(_text_of(arguments[0])) if arguments else None
        return self.__wrapped__(copy) if copy else self.__wrapped__(*arguments, **options)


class _Stat(_StandIn):
    """Describes the file that would be read. It may have been deleted, and caches of compiled code go by its time."""

    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        if not arguments or (options and options.get("dir_fd") is not None):
            return self.__wrapped__(*arguments, **options)
        files, path = self._files, _text_of(arguments[0])
        copy = self._copy_for(path) if path.rpartition("/")[2] in files.names else None
        if copy:
            # The copy is read-only, and a file that is copied from it must not become so.
            kind, (values, times) = self.__wrapped__(copy).__reduce__()
            return kind((values[0] | 0o200, *values[1:]), times)
        status = self.__wrapped__(*arguments, **options)
        is_recent = status.st_ctime >= files.surely_before_submit
        if is_recent and path.endswith(_PROBED_SUFFIXES) and files.hides(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return status

    def _copy_for(self, path: str) -> "str | None":
        return self._files.changed_at(path)


class _LinkStat(_Stat):
    def _copy_for(self, path: str) -> "str | None":
        return None if is_there(path) else self._files.changed_at(path)


class _Ask(_StandIn):
    """Stands for a function that asks something else about a file, which may have been deleted."""

    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        path = _text_of(arguments[0]) if arguments and options.get("dir_fd") is None else ""
        copy = self._files.changed_at(path)
        if copy and not is_there(path):
            arguments = (copy, *arguments[1:])
        return self.__wrapped__(*arguments, **options)


class _List(_StandIn):
    """Stands for `os.listdir` or `os.scandir`."""

    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        given = arguments[0] if arguments else options.get("path")
        folder = "." if given is None else _text_of(given)
        added, removed = self._files.listing_changes(folder) if folder else (set(), set())
        if not added and not removed:
            return self.__wrapped__(*arguments, **options)
        entries = entries_as_submitted(os.fspath(given or "."), added, removed)
        return entries if self.__name__ == "scandir" else [entry.name for entry in entries]


class _OpenDescriptor(_StandIn):
    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        flags = arguments[1] if len(arguments) > 1 else options.get("flags")
        if not arguments or not isinstance(flags, int) or flags & os.O_DIRECTORY:
            return self.__wrapped__(*arguments, **options)
        path = _in_folder(arguments[0], options.get("dir_fd"))
        if flags & _WRITING_FLAGS:
            self._files.note_write(path)
        else:
            arguments = (self._files.changed_at(path) or arguments[0], *arguments[1:])
        return self.__wrapped__(*arguments, **options)


class _Change(_Writing):
    """Stands for a function that moves or removes the paths that it is given."""

    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        folders = (options.get("src_dir_fd", options.get("dir_fd")), options.get("dst_dir_fd"))
        paths = [_in_folder(path, folder) for path, folder in zip(arguments, folders)]
        removes_deleted_file = len(paths) == 1 and self._files.changed_at(paths[0]) and not is_there(paths[0])
        if len(paths) == 2:
            self._overwrites.before_replacing(paths[1])
        for path in paths:
            self._files.note_write(path)
        return None if removes_deleted_file else self.__wrapped__(*arguments, **options)


def _is_plain(opener: "Any") -> bool:
    """Tell whether a file is opened by its path alone. Before 3.10, pathlib does that with an opener of its own."""
    return opener is None or getattr(opener, "__module__", "") == "pathlib"


def _text_of(path: "Any") -> str:
    """Return a path as text. It is empty for a descriptor, and for what the real function will refuse."""
    try:
        text: str = path if type(path) is str else os.fsdecode(path)
    except TypeError:
        return ""
    return "" if "\0" in text else text


def _in_folder(path: "Any", descriptor: "int | None") -> str:
    text = _text_of(path)
    return text if descriptor is None else os.path.join(f"/proc/self/fd/{descriptor}", text)


def install(files: FrozenFiles, overwrites: Overwrites) -> None:
    builtins.open = _Open(io, "open", files, overwrites)
    if sys.version_info >= (3, 8):
        _OpenCode(io, "open_code", files)
    _Stat(os, "stat", files)
    _LinkStat(os, "lstat", files)
    for name in ("access", "listxattr"):
        _Ask(os, name, files)
    for name in ("listdir", "scandir"):
        _List(os, name, files)
    _OpenDescriptor(os, "open", files)
    for name in ("rename", "replace", "remove", "unlink"):
        _Change(os, name, files, overwrites)
