"""Saves a file that one run of a sweep has written before another writes over it.

The submit refuses a shared output that it can see, but not one that the program chooses by itself.
"""

import os
import sys
from _io import open
from posix import rename, stat

from .files import FrozenFiles
from .marks import file_name_for, is_visitor
from .places import real_place

# A process that writes more files than this is making a data set.
_MOST_FILES = 200
# A larger file is renamed where it lies, since the run directory is mostly in a small home.
_LARGEST_COPIED = 10 * 1024 * 1024


class Overwrites:
    def __init__(self, files: FrozenFiles, run_dir: str) -> None:
        self._files = files
        self._run_dir = run_dir
        # Only runs that were submitted together have a link.
        self.is_watching = os.path.islink(f"{run_dir}/code") and not is_visitor()
        self._written: set[str] = set()
        self._kept: set[str] = set()

    def before_replacing(self, path: str) -> None:
        if not self.is_watching or not path:
            return
        real = real_place(path)
        has_room = real in self._written or len(self._written) < _MOST_FILES
        # What lies outside the project is mostly caches, which runs are meant to share.
        if has_room and self._files.is_in_a_tree(real):
            self._written.add(real)
            self.before_saving(real)

    def before_saving(self, path: str) -> None:
        """Keep another run's file at this path, wherever that lies."""
        try:
            self._take_over(real_place(path))
        except OSError:
            # The program's own write must go ahead.
            return

    def _take_over(self, real: str) -> None:
        group, position = self._place_in_sweep()
        if not group:
            return
        earlier = self._swap_writer(f"{group}:{real}", position)
        size = stat(real).st_size if earlier not in ("", position) else 0
        if not size:
            return
        # Runs that save in turn keep one version each.
        if size > _LARGEST_COPIED:
            kept = f"{real}.run-{earlier}"
            rename(real, kept)
        else:
            name = f"run-{earlier}-{file_name_for(real)}-{os.path.basename(real)}"
            kept = f"{self._run_dir}/overwritten/{name}"
            os.makedirs(os.path.dirname(kept), mode=0o700, exist_ok=True)
            with open(real, "rb") as source, open(kept, "wb") as copy:
                copy.write(source.read())
        if sys.stderr and kept not in self._kept:
            self._kept.add(kept)
            sys.stderr.write(
                f"clusterq: the job overwrites {real}, which run {earlier} of its sweep wrote; "
                f"that version is kept as {kept}\n"
            )

    def _swap_writer(self, key: str, position: str) -> str:
        """Note this run as a file's writer, in the copy that the runs share. Return the one before, if any."""
        folder = f"{self._run_dir}/code/.clusterq/writers"
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/{file_name_for(key)}", "a+b") as file:
            file.seek(0)
            writers = file.read().decode(errors="replace").split()
            earlier = writers[-1] if writers else ""
            if earlier != position:
                file.write(f"{position}\n".encode())
        return earlier

    def _place_in_sweep(self) -> "tuple[str, str]":
        """Read the group and the position. `json` is not imported, since the program may have its own."""
        fields = {}
        with open(f"{self._run_dir}/run.json", "rb") as file:
            for line in os.fsdecode(file.read()).split("\n"):
                name, _, value = line.partition(": ")
                fields[name] = value.strip('",')
        return fields.get('  "group"', ""), fields.get('  "position"', "")
