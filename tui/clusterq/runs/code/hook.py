"""Putting beside a copy all that makes a job read from it."""

import os
from pathlib import Path

from clusterq.runs.code.copying import Entry
from clusterq.runs.code.in_job.clusterq_frozen import edits, index
from clusterq.runs.code.kinds import SHELL_SUFFIXES
from clusterq.runs.code.request import CodeRequest, is_shell_script
from clusterq.runs.code.shell_edits import shell_edits
from clusterq.runs.code.trees import Tree
from clusterq_ptq.spec import run_files

_SOURCE = Path(__file__).parent / "in_job"


def install_hook(
    run_dir: Path, request: CodeRequest, trees: dict[str, Tree], entries: dict[str, list[Entry]]
) -> None:
    tools = run_dir / run_files.CODE_TOOLS
    for path in _SOURCE.rglob("*"):
        if path.suffix in (".py", ".sh") and path != _SOURCE / "__init__.py":
            _write(tools / path.relative_to(_SOURCE), path.read_bytes())

    listing, roots = [], []
    edits_files, programs = request.edits_files, set(request.programs)
    runs_scripts = request.runs_shell_scripts
    for name, tree in trees.items():
        root = _as_the_job_knows_it(tree.root, request.spellings)
        roots += [name, root]
        listing += [index.TREE + name, index.ROOT + root]
        for entry in entries[name]:
            kind = entry.kind
            if kind in (index.CODE, index.UNTRACKED_CODE):
                is_written = edits_files or request.named.get(entry.source) == "--output"
                is_plain_module = not tree.repositories and entry.path.endswith(".py")
                if is_written:
                    kind = index.UNTRACKED_CODE
                elif is_plain_module:
                    kind = index.CODE
                if runs_scripts and (entry.source in programs or entry.path.endswith(SHELL_SUFFIXES)):
                    _prepare_shell_script(tools / index.SCRIPTS / kind / name, entry, root)
            if kind:
                listing.append(kind + entry.path)
    _write(tools / index.ROOTS, os.fsencode("".join(f"{item}\0" for item in roots)))
    _write(tools / index.FILE, os.fsencode("\0".join([*listing, index.END])))
    store_edits(run_dir, request)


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
