"""Putting beside a copy all that makes a job read from it."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from clusterq.runs.code import folders
from clusterq.runs.code.copying import Entry
from clusterq.runs.code.in_job.clusterq_frozen import edits, index
from clusterq.runs.code.kinds import SHELL_SUFFIXES
from clusterq.runs.code.request import REDIRECTED, CodeRequest, is_shell_script
from clusterq.runs.code.shell_edits import shell_edits
from clusterq.runs.code.trees import Tree
from clusterq_ptq.spec import run_files

_SOURCE = Path(__file__).parent / "in_job"
_CODE = (index.CODE, index.UNTRACKED_CODE)
_MOST_MARKS = 5_000


def install_hook(
    run_dir: Path, request: CodeRequest, trees: dict[str, Tree], entries: dict[str, list[Entry]]
) -> None:
    tools = run_dir / run_files.CODE_TOOLS
    for path in _SOURCE.rglob("*"):
        if path.suffix in (".py", ".sh") and path != _SOURCE / "__init__.py":
            _write(tools / path.relative_to(_SOURCE), path.read_bytes())
    (tools / "reader.sh").chmod(0o700)

    listing, roots, restored = [], [], []
    for name, tree in trees.items():
        root = _as_the_job_knows_it(tree.root, request.spellings)
        roots += [name, root]
        restored += folders.restoring_fields(tree, root, entries[name], request.workdirs)
        listing += [index.TREE + name, index.ROOT + root, *folders.closing_fields(tree, entries[name])]
        for entry, kind in _with_kinds(entries[name], tree, request):
            listing += [f"{index.SIZE}{entry.status.st_size}", kind + entry.path]
            is_script = entry.path.endswith(SHELL_SUFFIXES) or entry.source in request.programs
            if is_script and kind in _CODE and request.runs_shell_scripts:
                _prepare_shell_script(tools / index.SCRIPTS / kind / name, entry, root)
        for file, option in request.named.items():
            if option == REDIRECTED and file.startswith(f"{tree.root}/"):
                listing.append(index.OUTPUT + file.removeprefix(f"{tree.root}/"))
    _write(tools / index.ROOTS, _joined(roots))
    _write(tools / index.FOLDERS, _joined(restored))
    _write(tools / index.FILE, _joined(listing) + f"{index.END}{len(listing)}".encode())
    _write(tools / index.CHECKSUMS, _checksums(tools))
    store_edits(run_dir, request)
    _prune_marks(run_dir.parent / f"{run_files.WRITTEN_MARKS}-{os.getuid()}")


def _with_kinds(entries: list[Entry], tree: Tree, request: CodeRequest) -> Iterator[tuple[Entry, str]]:
    """Yield the files that the job reads from the copy. Code counts as untracked if the job's shell may write it."""
    edits_files = request.edits_files
    for entry in entries:
        if entry.kind in _CODE and (edits_files or request.named.get(entry.source) == REDIRECTED):
            yield entry, index.UNTRACKED_CODE
        elif entry.kind in _CODE and not tree.repositories and entry.path.endswith(".py"):
            yield entry, index.CODE
        elif entry.kind:
            yield entry, entry.kind


def _checksums(folder: Path) -> bytes:
    """Return a list for `sha256sum --check`, less any name that it would need escaped."""
    lines = []
    for path in filter(Path.is_file, folder.rglob("*")):
        name = str(path.relative_to(folder))
        if name.isprintable() and "\\" not in name:
            lines.append(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {name}\n")
    return os.fsencode("".join(lines))


def _joined(fields: list[str]) -> bytes:
    return os.fsencode("".join(f"{field}\0" for field in fields))


def _prune_marks(folder: Path) -> None:
    """Drop the older half of the marks that jobs have left, once there are too many."""
    # Another submit may be at it too.
    with suppress(OSError):
        marks = list(folder.iterdir())
        if len(marks) > _MOST_MARKS:
            marks.sort(key=lambda mark: mark.stat().st_mtime)
            for mark in marks[: -_MOST_MARKS // 2]:
                mark.unlink()


def _prepare_shell_script(folder: Path, entry: Entry, root: str) -> None:
    text = os.fsdecode(Path(entry.target).read_bytes())
    if is_shell_script(entry.path, text) and "\0" not in text:
        found = shell_edits(text, f"{root}/{entry.path}")
        _write(folder / entry.path, os.fsencode(edits.edited(text, found)))


def store_edits(run_dir: Path, request: CodeRequest) -> None:
    """Store how each body, script or `bash -c` of the jobs is to change."""
    tools = str(run_dir / run_files.CODE_TOOLS)
    # A script that they source needs its prepared version if it uses PYTHONPATH, even if it has not changed.
    uses_python_path = "PYTHONPATH" in request.shell
    for path in (run_dir / run_files.CODE_TOOLS / index.SCRIPTS).rglob("*"):
        uses_python_path = uses_python_path or (path.is_file() and b"split-path.sh" in path.read_bytes())
    for text in request.inline_shell:
        if found := shell_edits(text):
            _write(Path(edits.path_for(tools, text)), edits.as_stored(found, uses_python_path))


def _as_the_job_knows_it(root: str, spellings: list[str]) -> str:
    """Return the root by way of the job's own paths. A link among them may lead elsewhere on the nodes."""
    for spelling in dict.fromkeys(spellings):
        for folder in (Path(spelling), *Path(spelling).parents):
            if os.path.realpath(folder) == root:
                return str(folder)
    return root


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
