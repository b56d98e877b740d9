"""What a job has to know of a tree's folders, in order to find in them what they held at the submit."""

import os
from collections import defaultdict
from collections.abc import Iterable

from clusterq.runs.code import kinds
from clusterq.runs.code.copying import Entry
from clusterq.runs.code.in_job.clusterq_frozen import index
from clusterq.runs.code.in_job.clusterq_frozen.places import suffix_of
from clusterq.runs.code.trees import MOST_ENTRIES, Tree, entries_in


def _own_files(entries: Iterable[Entry]) -> list[str]:
    """Return the files that are surely the user's, and no job's output."""
    return [entry.path for entry in entries if entry.kind and (entry.is_tracked or entry.is_essential)]


def closing_fields(tree: Tree, entries: list[Entry]) -> list[str]:
    """Return the index's fields by which a job tells a file that was added among the frozen ones.

    A folder is closed to more files of the types that it holds. The top one, where outputs land too, is closed
    only to modules.
    """
    suffixes: dict[str, set[str]] = defaultdict(set)
    suffixes[""].add(".py")
    for path in _own_files(entries):
        folder = path[: path.rfind("/") + 1]
        if folder and suffix_of(path):
            suffixes[folder].add(suffix_of(path))
    indexed = {entry.path for entry in entries if entry.kind}
    fields = []
    for folder, closed in suffixes.items():
        listed = entries_in(f"{tree.root}/{folder}")
        if len(listed) == MOST_ENTRIES:
            fields.append(index.PRESENT + folder.rstrip("/"))
            continue
        for suffix in closed:
            # A new folder there is a package or a group of settings. Elsewhere it may well be a job's.
            has_groups = suffix == ".py" or kinds.names_settings(folder)
            fields.append(f"{index.CLOSED}{folder}{'**' if has_groups else '*'}{suffix}")
        for item in listed:
            path = folder + item.name
            if path not in indexed and (suffix_of(path) in closed or not item.is_file(follow_symlinks=False)):
                fields.append(index.PRESENT + path)
    return fields


def restoring_fields(tree: Tree, root: str, entries: list[Entry], workdirs: list[str]) -> list[str]:
    """Return what begin.sh reads: for each folder, parents first, an inode or nothing, and its path."""
    inside = [f"{folder[len(tree.root) + 1 :]}/" for folder in workdirs if folder.startswith(f"{tree.root}/")]
    folders = set()
    for path in [*_own_files(entries), *inside]:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    fields = [str(os.stat(os.path.dirname(root)).st_ino), root]
    for folder in sorted(folders):
        fields += ["", f"{root}/{folder}"]
    return fields
