"""Makes Python read frozen settings and inputs from the copy, and notes which files it writes."""

import builtins
import io
import os
import sys

from .files import FrozenFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR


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


class _Open(_StandIn):
    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        path = _text_of(arguments[0] if arguments else options.get("file"))
        mode = arguments[1] if len(arguments) > 1 else options.get("mode", "r")
        if not path or not isinstance(mode, str):
            pass
        elif mode.strip("rbtU"):
            self._files.note_write(path)
        elif len(arguments) < 8 and _is_plain(options.get("opener")):
            copy = self._files.changed_at(path)
            if copy:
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
        is_plain = arguments and options.get("dir_fd") is None
        copy = self._files.changed_at(_text_of(arguments[0])) if is_plain else None
        if not copy:
            return self.__wrapped__(*arguments, **options)
        # The copy is read-only, and a file that is copied from it must not become so.
        kind, (values, times) = self.__wrapped__(copy).__reduce__()
        return kind((values[0] | 0o200, *values[1:]), times)


class _OpenDescriptor(_StandIn):
    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        flags = arguments[1] if len(arguments) > 1 else options.get("flags")
        if arguments and isinstance(flags, int) and flags & _WRITING_FLAGS and not flags & os.O_DIRECTORY:
            self._files.note_write(_in_folder(arguments[0], options.get("dir_fd")))
        return self.__wrapped__(*arguments, **options)


class _Change(_StandIn):
    """Stands for a function that moves or removes the paths that it is given."""

    def _call(self, arguments: "tuple[Any, ...]", options: "dict[str, Any]") -> "Any":
        folders = (options.get("src_dir_fd", options.get("dir_fd")), options.get("dst_dir_fd"))
        for path, folder in zip(arguments, folders):
            self._files.note_write(_in_folder(path, folder))
        return self.__wrapped__(*arguments, **options)


def _is_plain(opener: "Any") -> bool:
    """Tell whether a file is opened by its path alone. Before 3.10, pathlib does that with an opener of its own."""
    return opener is None or getattr(opener, "__module__", "") == "pathlib"


def _text_of(path: "Any") -> str:
    """Return a path as text. It is empty for a descriptor, and for what the real function will refuse."""
    try:
        text = os.fsdecode(path)
    except TypeError:
        return ""
    return "" if "\0" in text else text


def _in_folder(path: "Any", descriptor: "int | None") -> str:
    text = _text_of(path)
    return text if descriptor is None else os.path.join(f"/proc/self/fd/{descriptor}", text)


def install(files: FrozenFiles) -> None:
    builtins.open = _Open(io, "open", files)
    if sys.version_info >= (3, 8):
        _OpenCode(io, "open_code", files)
    _Stat(os, "stat", files)
    _OpenDescriptor(os, "open", files)
    for name in ("rename", "replace", "remove", "unlink"):
        _Change(os, name, files)
