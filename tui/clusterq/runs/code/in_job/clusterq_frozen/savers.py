"""Watches the functions that save tensors. They write from compiled code, and so never call Python's `open`."""

import os
import sys

from .overwrites import Overwrites

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each module's function, and the name of its second parameter, which is the path.
_SAVERS = {
    "torch.serialization": ("save", "f"),
    "safetensors.torch": ("save_file", "filename"),
}


def install(overwrites: Overwrites) -> None:
    sys.meta_path.insert(0, _SaverFinder(overwrites))


class _SaverFinder:
    """Leaves the finding to the other finders, and wraps a module's saver as soon as the module has run."""

    def __init__(self, overwrites: Overwrites) -> None:
        self._overwrites = overwrites

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _SAVERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target)
            if spec:
                self._watch_after_loading(spec.loader, name)
                return spec
        return None

    def _watch_after_loading(self, loader: "Any", name: str) -> None:
        exec_module = loader.exec_module

        def exec_and_watch(module: "Any") -> None:
            exec_module(module)
            if module.__name__ == name:
                self._watch(module, *_SAVERS[name])

        loader.exec_module = exec_and_watch

    def _watch(self, module: "Any", function_name: str, parameter: str) -> None:
        # The library has imported it by now.
        import functools

        save = getattr(module, function_name)

        @functools.wraps(save)
        def watched_save(*arguments: "Any", **options: "Any") -> "Any":
            place = arguments[1] if len(arguments) > 1 else options.get(parameter)
            if isinstance(place, (str, os.PathLike)):
                self._overwrites.before_saving(os.fsdecode(place))
            return save(*arguments, **options)

        setattr(module, function_name, watched_save)
