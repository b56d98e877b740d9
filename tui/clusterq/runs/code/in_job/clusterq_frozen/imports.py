"""Makes Python take modules, and the script that it was started with, from the copy."""

import os
import sys
from _io import open

from .files import FrozenFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_machinery: "Any" = sys.modules["_frozen_importlib_external"]
_ModuleSpec: "Any" = sys.modules["_frozen_importlib"].ModuleSpec
_SourceLoader = _machinery.SourceFileLoader


def install(files: FrozenFiles) -> None:
    _read_modules_from_the_copy(files)

    def finder_for(path: str) -> "Any":
        if os.path.abspath(path) == script:
            return _script_finder(files, path)
        copy = files.copy_of_folder(path)
        if not copy or not os.path.isdir(copy):
            raise ImportError("This is no frozen folder.")
        return _FolderFinder(files, path, copy)

    # Before 3.8, Python has no arguments yet.
    arguments = getattr(sys, "argv", None) or _command_line()
    script = os.path.abspath(arguments[0])
    if os.path.isdir(script):
        script = ""
    sys.path_hooks.insert(0, finder_for)
    for path in list(sys.path_importer_cache):
        if files.copy_of_folder(path):
            del sys.path_importer_cache[path]


def _command_line() -> "list[str]":
    with open("/proc/self/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")[1:]
    return [word for word in words if word in ("-m", "-c") or not word.startswith("-")]


def _read_modules_from_the_copy(files: FrozenFiles) -> None:
    """Change the one class that loads source, so that it does not matter which finder has found a module.

    Editable installs bring finders of their own, and programs load files by their paths.
    """
    get_code = _SourceLoader.get_code
    get_data = _SourceLoader.get_data

    def get_frozen_code(self: "Any", name: str) -> "Any":
        path = os.fspath(self.get_filename(name))
        copy = files.code_at(path)
        # A subclass may compile in its own way, and Python's cache beside the original may be of a later version.
        if copy and type(self) is not _SourceLoader:
            return self.source_to_code(self.get_data(path), path)
        if not copy:
            files.note_read_in_place(path)
            return get_code(self, name)
        code = get_code(_SourceLoader(name, copy), name)
        sys.modules["_imp"]._fix_co_filename(code, path)
        return code

    def get_frozen_data(self: "Any", path: str) -> bytes:
        data: bytes = get_data(self, files.changed_at(os.fsdecode(path)) or path)
        return data

    _SourceLoader.get_code = get_frozen_code
    _SourceLoader.get_data = get_frozen_data


class _FolderFinder(_machinery.FileFinder):  # type: ignore[misc]
    """Finds what a folder held at the submit, even if it is gone, and no module that was added since."""

    def __init__(self, files: FrozenFiles, path: str, copy: str) -> None:
        super().__init__(path, *_machinery._get_supported_file_loaders())
        self._files = files
        self._copy = copy

    def find_spec(self, name: str, target: "Any" = None) -> "Any":
        live = super().find_spec(name, target)
        if live and isinstance(live.loader, _machinery.ExtensionFileLoader):
            return live
        last = name.rpartition(".")[2]
        base = os.path.join(self.path, last)
        for path, folders in ((f"{base}/__init__.py", [base]), (f"{base}.py", None)):
            if self._files.code_at(path):
                return _machinery.spec_from_file_location(
                    name, path, loader=_SourceLoader(name, path), submodule_search_locations=folders
                )
        if live and live.origin and self._files.hides(live.origin):
            live = None
        was_folder = not live and last != "__pycache__" and os.path.isdir(f"{self._copy}/{last}")
        if was_folder:
            # A package without an __init__.py.
            live = _ModuleSpec(name, None)
            live.submodule_search_locations = [base]
        return live


def _script_finder(files: FrozenFiles, path: str) -> "_ScriptFinder":
    copy = files.changed_at(path) or files.changed_at(os.path.realpath(path))
    if not copy:
        files.note_read_in_place(path)
        raise ImportError("The script is as it was submitted, so Python can read it itself.")
    return _ScriptFinder(path, copy)


class _ScriptFinder:
    """Runs the frozen version of a script that has changed.

    Python first asks whether its script is something to import from, such as a zip file. If so, it puts that
    first on the import path, and runs the `__main__` that it finds there.
    """

    def __init__(self, path: str, copy: str) -> None:
        self._path = path
        self._copy = copy

    def find_spec(self, name: str, target: "Any" = None) -> "Any":
        return _ModuleSpec(name, self, origin=self._path) if name == "__main__" else None

    def get_code(self, name: str) -> "Any":
        sys.path_importer_cache[self._path] = None
        if getattr(sys.flags, "safe_path", False):
            del sys.path[0]
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        return compile("__loader__.run(globals())", "<frozen script>", "exec")

    def run(self, namespace: "dict[str, Any]") -> None:
        # As for any script. multiprocessing goes by these to start its children.
        namespace.update(__spec__=None, __package__=None, __loader__=_SourceLoader("__main__", self._path))
        with open(self._copy, "rb") as file:
            code = compile(file.read(), self._path, "exec", dont_inherit=True)
        exec(code, namespace)
