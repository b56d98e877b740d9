"""Finding the folders that hold a job's code, and listing the files of each."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from clusterq.plan.environments import is_environment
from clusterq.runs.code import git, kinds
from clusterq.runs.code.packages import editable_folders
from clusterq.runs.code.request import CodeRequest
from clusterq_ptq.spec import run_files

# An untracked folder with more files than this is a data set, unless they are mostly code.
_MOST_UNTRACKED = 20_000
_MOST_SKIPPED = 100
# Outside git nothing says where a project ends, so the search is bounded.
_MOST_FOLDERS = 2_000
MOST_ENTRIES = 20_000
_MOST_ENTRIES_IN_ALL = 200_000
_SOURCE_FOLDERS = ("src", "lib", "python")
_PROJECT_MARKS = frozenset([".git", "pyproject.toml", "setup.py", "pyvenv.cfg", "conda-meta", run_files.RUN])


@dataclass
class Tree:
    root: str
    # Each file by its path in the root, and whether git tracks it.
    files: dict[str, bool] = field(default_factory=dict)
    # The work trees in it by their paths, which end in a slash. The root's own path is empty.
    repositories: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    # Why git could not list it, although it is a work tree.
    git_fault: str = ""

    def has(self, path: str) -> bool:
        return path.startswith(f"{self.root}/") and path[len(self.root) + 1 :] in self.files


def find_trees(request: CodeRequest, runs_dir: str) -> list[Tree]:
    """Return the trees, first the one with the program."""
    finder = _Finder(runs_dir)
    for program in request.programs:
        finder.add_program(program)
    for workdir in request.workdirs:
        finder.add_folder(workdir, has_modules=request.starts_python)
    libraries = list(request.import_folders)
    for environment in dict.fromkeys(request.environments):
        libraries += editable_folders(environment)
    for folder in libraries:
        finder.add_folder(folder, has_modules=True, is_library=True)
    for recipe in request.recipes:
        finder.add_recipe(recipe)
    for path in request.named:
        finder.add_named(path)
    return list(finder.trees.values())


class _Finder:
    def __init__(self, runs_dir: str) -> None:
        self.trees: dict[str, Tree] = {}
        self._runs_dir = runs_dir
        self._searched: set[str] = set()

    def add_program(self, path: str) -> None:
        self.add_folder(os.path.dirname(path), has_modules=False)
        if not any(tree.has(path) for tree in self.trees.values()):
            # It lies outside git, or git ignores it.
            self._add_modules(os.path.dirname(path))
            self._add_files(os.path.dirname(path), [os.path.basename(path)])

    def add_folder(self, folder: str, *, has_modules: bool, is_library: bool = False) -> None:
        root = git.work_tree_of(folder)
        listed_roots = [f"{tree.root}/{inner}".rstrip("/") for tree, inner in self._repositories()]
        if root and root not in listed_roots:
            self._add_work_tree(root, is_library)
        in_git = [tree for tree in self.trees.values() if tree.repositories]
        is_listed = any(tree.root == folder or self._lists_any_in(tree, folder) for tree in in_git)
        if has_modules and not is_listed:
            self._add_modules(folder)

    def add_recipe(self, path: str) -> None:
        folder, name = os.path.split(path)
        self._add_files(folder, [name])

    def add_named(self, path: str) -> None:
        """Add a file that the command names, if it lies in a tree that git does not list."""
        for tree in self.trees.values():
            if path.startswith(f"{tree.root}/") and not tree.repositories:
                tree.files.setdefault(path[len(tree.root) + 1 :], False)
                return

    def _repositories(self) -> list[tuple[Tree, str]]:
        return [(tree, inner) for tree in self.trees.values() for inner in tree.repositories]

    @staticmethod
    def _lists_any_in(tree: Tree, folder: str) -> bool:
        prefix = f"{folder[len(tree.root) + 1 :]}/"
        return folder.startswith(f"{tree.root}/") and any(path.startswith(prefix) for path in tree.files)

    def _add_work_tree(self, root: str, is_library: bool) -> None:
        tree = self.trees.setdefault(root, Tree(root))
        if tree.git_fault:
            return
        try:
            self._list_repository(tree, "")
        except git.GitFailed as error:
            tree.git_fault = error.cause
        if is_library:
            # Its documentation and its tests' data are no concern of this job's.
            for path in list(tree.files):
                if not (path.endswith(".py") or kinds.is_settings(path)):
                    del tree.files[path]

    def _list_repository(self, tree: Tree, prefix: str) -> None:
        top = f"{tree.root}/{prefix}"
        tracked = git.tracked_files(top)
        skipped: dict[str, str] = {}
        for folder in git.untracked_folders(top):
            skipped |= self._not_worth_listing(top, folder)
        untracked = git.untracked_files(top, skipped)
        tree.repositories.append(prefix)
        tree.left_out |= {prefix + folder: reason for folder, reason in skipped.items() if reason}
        has_submodules = os.path.exists(f"{top}.gitmodules")
        for names, is_tracked in ((tracked, True), (untracked, False)):
            for name in names:
                # Only names without a suffix are looked at, unless there are submodules: a look costs time.
                may_be_folder = name.endswith("/") or has_submodules or not kinds.suffix_of(name)
                if may_be_folder and not os.path.islink(top + name) and git.is_work_tree(top + name):
                    self._list_nested(tree, f"{prefix}{name.rstrip('/')}/")
                else:
                    tree.files[prefix + name] = is_tracked

    def _list_nested(self, tree: Tree, prefix: str) -> None:
        # A second work tree that is kept inside the first holds another version of the same code.
        with suppress(OSError), open(f"{tree.root}/{prefix}.git", "rb") as link:
            if b"/worktrees/" in link.readline().rpartition(b"/modules/")[2]:
                return
        try:
            self._list_repository(tree, prefix)
        except git.GitFailed as error:
            tree.left_out[prefix] = error.cause

    def _not_worth_listing(self, top: str, folder: str) -> dict[str, str]:
        """Return the parts of an untracked folder that git is to stay out of, each with the reason to tell."""
        skipped, waiting, count, code_count = {}, [folder], 0, 0
        while waiting:
            inner = waiting.pop()
            entries = entries_in(top + inner)
            names = {entry.name for entry in entries}
            if top + inner == f"{self._runs_dir}/" or {run_files.RUN, run_files.SCRIPT} <= names:
                skipped[inner] = ""
            elif "pyvenv.cfg" in names or "conda-meta" in names or inner.endswith("node_modules/"):
                skipped[inner] = "an environment"
            elif ".git" not in names:
                waiting += [
                    f"{inner}{entry.name}/" for entry in entries if entry.is_dir(follow_symlinks=False)
                ]
                count += len(names)
                code_count += sum(name.endswith(".py") for name in names)
                if count - code_count >= _MOST_UNTRACKED:
                    # Code beside the data is kept, by leaving out only the folder that the count ended in.
                    if not code_count:
                        return {folder: "too many files"}
                    skipped[inner] = "too many files"
                    waiting = [other for other in waiting if not other.startswith(inner)]
                    count -= len(names)
                    if len(skipped) > _MOST_SKIPPED:
                        return {folder: "too many files"}
        return skipped

    def _add_modules(self, root: str) -> None:
        """Add the code and settings in a folder, and in the packages and folders of settings below it."""
        if root in self._searched or is_environment(root):
            return
        self._searched.add(root)
        # Such a folder holds all kinds of things, so only a proper package there counts.
        is_common = root in ("/", os.path.realpath(os.path.expanduser("~")), tempfile.gettempdir())
        found, waiting, count = [], [""], 0
        for inner in islice(waiting, _MOST_FOLDERS):
            entries = entries_in(f"{root}/{inner}")
            names = {entry.name for entry in entries}
            count += len(names)
            if count > _MOST_ENTRIES_IN_ALL:
                break
            if inner and not _holds_modules(inner, names, is_common):
                continue
            for entry in entries:
                path = inner + entry.name
                if entry.name.startswith(".") or f"{root}/{path}" == self._runs_dir:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{path}/")
                elif kinds.is_code(path) or (kinds.is_settings(path) and not is_common):
                    found.append(path)
        self._add_files(root, found)

    def _add_files(self, folder: str, paths: Iterable[str]) -> None:
        """Add files to the tree that holds this folder, or else make a tree of it."""
        root = next((root for root in self.trees if f"{folder}/".startswith(f"{root}/")), folder)
        prefix = f"{folder}/"[len(root) + 1 :]
        for path in paths:
            self.trees.setdefault(root, Tree(root)).files.setdefault(prefix + path, False)


def _holds_modules(folder: str, names: set[str], only_packages: bool) -> bool:
    if "__init__.py" in names:
        return True
    if names & _PROJECT_MARKS or (only_packages and folder.count("/") == 1) or kinds.output_folder_of(folder):
        return False
    return (
        folder.rstrip("/") in _SOURCE_FOLDERS
        or kinds.names_settings(folder)
        or any(map(kinds.is_code, names))
    )


def entries_in(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, MOST_ENTRIES))
    return []
