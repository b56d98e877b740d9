"""Asking git about a work tree. Nothing here writes to the repository, or runs a diff tool of the user's."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.runs.code.diff import CUT_SHORT, MOST_DIFF_BYTES
from clusterq.runs.code.kinds import is_secret

_TIMEOUT_SECONDS = 120
_SETTINGS = ("core.fsmonitor=false", "diff.autoRefreshIndex=false", "core.bigFileThreshold=2m")
# A submit from a git hook inherits these, and they would make every folder that repository's.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_LITERAL_PATHSPECS")


class GitFailed(ClusterqError):
    """git is absent, or it will not read this repository."""


class Head(NamedTuple):
    # The commit is empty before the first one, and the branch on a detached head.
    commit: str
    branch: str
    remote: str


def _git(folder: str, *arguments: str, may_fail: bool = False, most_bytes: int = -1) -> bytes:
    environ = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = ["git", "-C", folder]
    for setting in _SETTINGS:
        command += ["-c", setting]
    try:
        # A file, since a diff may be larger than what is kept of it.
        with tempfile.TemporaryFile() as output:
            done = subprocess.run(
                [*command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env=environ | {"GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"},
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
            output.seek(0)
            answer = output.read(most_bytes)
    except FileNotFoundError:
        raise GitFailed("git is not installed", "") from None
    except subprocess.TimeoutExpired:
        raise GitFailed(f"git took more than {_TIMEOUT_SECONDS} s", "") from None
    if done.returncode == 0:
        return answer
    if may_fail:
        return b""
    reason = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    raise GitFailed(f"git says: {reason.removeprefix('fatal: ')}", "")


def _names(answer: bytes) -> list[str]:
    return list(dict.fromkeys(os.fsdecode(answer).split("\0")[:-1]))


def _leaving_out(paths: Iterable[str]) -> list[str]:
    return ["--", ".", *(f":(exclude,literal){path}" for path in paths)]


def work_tree_of(folder: str) -> str | None:
    """Return the top of the work tree that holds this real path, if one does.

    A home that is a repository keeps dot files, and is no project.
    """
    while folder not in ("/", os.path.realpath(os.path.expanduser("~"))):
        if is_work_tree(folder):
            return folder
        folder = os.path.dirname(folder)
    return None


def is_work_tree(folder: str) -> bool:
    # In a submodule or a second work tree, .git is a file.
    return os.path.isfile(f"{folder}/.git/HEAD") or os.path.isfile(f"{folder}/.git")


def tracked_files(root: str) -> list[str]:
    return _names(_git(root, "ls-files", "-z"))


def untracked_folders(root: str) -> list[str]:
    """Return the topmost folders of which nothing is tracked. git does not look through them for this."""
    names = _names(
        _git(root, "ls-files", "-z", "--others", "--exclude-standard", "--directory", "--no-empty-directory")
    )
    return [name for name in names if name.endswith("/")]


def untracked_files(root: str, without: Iterable[str]) -> list[str]:
    """Return the files that are neither tracked nor ignored. A nested repository is named with a final slash."""
    return _names(_git(root, "ls-files", "-z", "--others", "--exclude-standard", *_leaving_out(without)))


def head_of(root: str) -> Head:
    def ask(*arguments: str) -> str:
        return _git(root, *arguments, may_fail=True).decode(errors="replace").strip()

    # A token may stand before the host, as a user's name or a password, or in the query.
    remote = re.sub(r"(?<=://)[^/]*@|\?.*", "", ask("config", "--get", "remote.origin.url"))
    return Head(
        ask("rev-parse", "--verify", "-q", "HEAD"), ask("symbolic-ref", "--short", "-q", "HEAD"), remote
    )


def changes_since(root: str, commit: str, prefix: str) -> str:
    """Return the patch from a commit to the tracked files as they are, without those that may hold secrets.

    `prefix` goes before each path.
    """
    diff = [
        "diff",
        "--no-ext-diff",
        "--no-textconv",
        "--no-color",
        "--no-renames",
        "--ignore-submodules=dirty",
    ]
    changed = _names(_git(root, *diff, "--name-only", "-z", commit))
    if not changed:
        return ""
    diff += ["--submodule=short", f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}", commit]
    patch = _git(root, *diff, *_leaving_out(filter(is_secret, changed)), most_bytes=MOST_DIFF_BYTES)
    return patch.decode(errors="surrogateescape") + (CUT_SHORT if len(patch) == MOST_DIFF_BYTES else "")
