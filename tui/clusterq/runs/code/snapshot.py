"""Giving runs their code: the copy, the hook that reads from it, and the record."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from clusterq.base.errors import BadInput
from clusterq.base.files import write_atomically
from clusterq.base.findings import Finding
from clusterq.base.text import some_of
from clusterq.plan.draft import Draft
from clusterq.plan.model import Plan
from clusterq.plan.script.frozen_code import is_frozen
from clusterq.plan.secrets import hide_credentials
from clusterq.runs.all_or_none import current_submits
from clusterq.runs.code import copying, git, kinds
from clusterq.runs.code.copying import Entry
from clusterq.runs.code.diff import MOST_DIFF_BYTES, diff_file
from clusterq.runs.code.hook import install_hook, store_edits
from clusterq.runs.code.packages import packages_in
from clusterq.runs.code.record import CodeRecord, read_code
from clusterq.runs.code.request import CodeRequest, environment_of, request_of
from clusterq.runs.code.trees import Tree, find_trees
from clusterq.runs.store import run_folder
from clusterq_ptq.spec import run_files

_NAMES_SHOWN = 3
_MOST_LEFT_OUT_STORED = 200


class Snapshot:
    """The code of one submit, however many jobs that makes. It is taken for the first, and shared by the rest."""

    def __init__(
        self, drafts: Sequence[Draft] = (), same_as: CodeRecord | None = None, earlier_job: str = ""
    ) -> None:
        self._drafts = drafts
        # An earlier job's code and its id, where that is to be taken for today's.
        self._same_as = same_as
        self.earlier_job = earlier_job
        # By whether it is frozen. A chain may have stages of both kinds.
        self._taken: dict[bool, CodeRecord] = {}
        self._stored: dict[tuple[bool, bool, str], str] = {}

    @classmethod
    def of_run(cls, run_dir: Path, job_id: str) -> "Snapshot":
        """Return the code that an earlier run had, or raise BadInput if it has no copy."""
        record = read_code(run_dir)
        if not record or not record.folder or not (record.copy.parent / run_files.CODE_TOOLS).is_dir():
            fix = "Leave out --same-code to run today's."
            if record and record.commit:
                fix += f" It ran commit {record.commit[:12]}; see `clusterq code {job_id}`."
            raise BadInput(f"Job {job_id} has no frozen copy of its code.", fix)
        return cls(same_as=record, earlier_job=job_id)

    def give_to(self, run_dir: Path, draft: Draft) -> None:
        """Put the code and its record into a new run directory. After the first, that takes a link and a file."""
        plan, freezes = draft.plan, is_frozen(draft.plan)
        has_code = bool(freezes or plan.command or plan.body)
        # A submit that was refused has lost its folder, and the app may try again.
        if has_code and freezes in self._taken and self._taken[freezes].run_dir.exists():
            _link_copy(self._taken[freezes].run_dir, run_dir)
        elif has_code:
            others = [other.plan for other in self._drafts if is_frozen(other.plan) == freezes]
            request = request_of([plan, *others])
            request.outputs = _outputs_of([draft, *self._drafts], request.workdirs)
            self._taken[freezes] = self._take(run_dir, request, freezes)
        key = (freezes, has_code, plan.runtime.model_dump_json(exclude={"env", "setup"}))
        if key not in self._stored:
            record = self._taken[freezes] if has_code else CodeRecord(run_dir)
            self._stored[key] = _with_packages(record, environment_of(plan)).as_stored()
        _store(run_dir, self._stored[key])

    def give_to_script(self, run_dir: Path, request: CodeRequest, *, freezes: bool, note: str) -> None:
        """Do the same for a script that is submitted unchanged. A note says why it cannot be frozen."""
        record = self._take(run_dir, request, freezes)
        if note:
            record = replace(record, notes=[note, *record.notes], opted_out=False)
        environment = request.environments[-1] if request.environments else None
        _store(run_dir, _with_packages(record, environment).as_stored())

    def without_faults_of_today(self, plan: Plan, findings: list[Finding]) -> list[Finding]:
        """Drop the findings that a file is missing, where the earlier run's copy has it."""
        found = []
        for word in plan.command:
            if self._earlier_copy_has(os.path.realpath(Path(plan.launch.workdir or "", word))):
                found += [f"There is no {word} in ", f"There is no {word}."]
        return [finding for finding in findings if not finding.message.startswith(tuple(found))]

    def _earlier_copy_has(self, path: str) -> bool:
        if not self._same_as:
            return False
        for name, root in self._same_as.trees.items():
            copy = f"{self._same_as.copy / name}{path.removeprefix(root)}"
            if path.startswith(f"{root}/") and os.path.isfile(copy):
                return True
        return False

    def _take(self, run_dir: Path, request: CodeRequest, freezes: bool) -> CodeRecord:
        if not self._same_as:
            return _take(run_dir, request, freezes)
        if not freezes:
            raise BadInput("--same-code runs the frozen copy, and --no-freeze does not.", "Give one of them.")
        # A copy of its own, so that the earlier run can be deleted. Python's caches would name that run's files.
        shutil.copytree(
            self._same_as.copy,
            run_dir / run_files.CODE,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        store_edits(run_dir, request)
        notes = []
        for program in request.programs:
            if not self._earlier_copy_has(program):
                notes.append(f"The earlier job's copy has no {program}, so that file is not frozen.")
        return replace(self._same_as, run_dir=run_dir, notes=notes)


def _outputs_of(drafts: Sequence[Draft], workdirs: list[str]) -> set[str]:
    """Return the stated outputs, less any that holds a working folder, and so the code too."""
    named = {path for draft in drafts for path in (draft.plan.output_path, *draft.links.inputs) if path}
    real = map(os.path.realpath, named)
    return {path for path in real if not any(Path(workdir).is_relative_to(path) for workdir in workdirs)}


def _link_copy(first_run_dir: Path, run_dir: Path) -> None:
    copy = first_run_dir / run_files.CODE
    if copy.exists():
        if not copy.is_symlink():
            _move_out(copy)
        (run_dir / run_files.CODE).symlink_to(copy.readlink())
    if (first_run_dir / run_files.OWN_PYTHON_PATH).exists():
        (run_dir / run_files.OWN_PYTHON_PATH).touch()


def _move_out(copy: Path) -> None:
    """Give a copy that is to be shared a folder of its own, so that any run can be deleted. Its job is still held."""
    with run_folder(copy.parent.parent, "shared-code") as folder:
        copy.rename(folder / run_files.CODE)
        copy.symlink_to(folder / run_files.CODE)
    if submits := current_submits():
        submits.folders.append(folder)


def _with_packages(record: CodeRecord, environment: Path | None) -> CodeRecord:
    packages = packages_in(environment) if environment else {}
    return replace(record, environment=str(environment or ""), packages=packages)


def _store(run_dir: Path, record: str) -> None:
    # Nobody reads a run directory before it has its run.json, so this needs no rename.
    (run_dir / run_files.CODE_RECORD).write_text(record)


def _take(run_dir: Path, request: CodeRequest, freezes: bool) -> CodeRecord:
    folder = run_dir / run_files.CODE
    trees = [tree for tree in find_trees(request, os.path.realpath(run_dir.parent)) if tree.root != "/"]
    notes = [_git_note(tree) for tree in trees if tree.git_fault]
    copies = freezes and not request.version_command
    if freezes and not copies:
        notes.append(
            f"The code is not frozen, since the job chooses its own with `{request.version_command}`."
        )

    if not copies and request.minds_empty_python_path:
        # Only a frozen script can be made to look past the hooks. This file keeps them out of an empty PYTHONPATH.
        (run_dir / run_files.OWN_PYTHON_PATH).touch()

    names = _names_for(trees)
    if freezes:
        folder.mkdir(mode=0o700)
    entries = {}
    for name, tree in names.items():
        entries[name] = copying.choose(tree, request, f"{folder}/{name}")
        if copies:
            entries[name] = copying.copy(entries[name], tree)
    frozen = {name: tree for name, tree in names.items() if copies and entries[name]}
    if freezes:
        install_hook(run_dir, request, frozen, entries)

    record = _with_commits(CodeRecord(run_dir, root=trees[0].root if trees else ""), names, entries)
    if not frozen:
        return replace(record, notes=notes, opted_out=not freezes)
    copied = [entry for name in frozen for entry in entries[name]]
    left_out: dict[str, str] = {}
    for tree in frozen.values():
        prefix = "" if tree is trees[0] else f"{tree.root}/"
        left_out |= {prefix + path: reason for path, reason in tree.left_out.items()}
    return replace(
        record,
        trees={name: tree.root for name, tree in frozen.items()},
        files=len(copied),
        size_bytes=sum(entry.status.st_size for entry in copied),
        digest=_digest(copied),
        left_out=dict(list(left_out.items())[:_MOST_LEFT_OUT_STORED]),
        notes=notes + _left_out_notes(left_out),
    )


def _names_for(trees: list[Tree]) -> dict[str, Tree]:
    """Name each tree's copy after its root."""
    names: dict[str, Tree] = {}
    for tree in trees:
        name = os.path.basename(tree.root).lstrip(".") or "tree"
        while name in names:
            name += "_"
        names[name] = tree
    return names


def _git_note(tree: Tree) -> str:
    return f"{tree.root} is taken as a folder outside git, and no commit is recorded: {tree.git_fault}."


def _with_commits(record: CodeRecord, trees: dict[str, Tree], entries: dict[str, list[Entry]]) -> CodeRecord:
    """Add each work tree's commit to the record, and store what differs from those commits."""
    patch, other_commits = "", {}
    for name, tree in trees.items():
        tree_prefix = "" if tree.root == record.root else f"../{name}/"
        for inner in tree.repositories:
            top = f"{tree.root}/{inner}".rstrip("/")
            head = git.head_of(top)
            if top == record.root:
                record = replace(record, commit=head.commit, branch=head.branch, remote=head.remote)
            elif head.commit:
                other_commits[top] = head.commit
            try:
                patch += git.changes_since(top, head.commit, tree_prefix + inner) if head.commit else ""
            except git.GitFailed as error:
                patch += f"[The changes in {top} are unknown: {error.cause}]\n"
        if not tree.repositories:
            continue
        for entry in entries[name]:
            if entry.is_essential and not entry.is_tracked and len(patch) < MOST_DIFF_BYTES:
                with suppress(OSError):
                    content = Path(entry.target if entry.checksum else entry.source).read_bytes()
                    if entry.is_run or not kinds.holds_credential(content):
                        patch += diff_file(tree_prefix + entry.path, None, content)
    stored = hide_credentials(patch).encode(errors="surrogateescape")
    if patch:
        (record.run_dir / run_files.CODE).mkdir(mode=0o700, exist_ok=True)
        write_atomically(record.run_dir / run_files.CODE_DIFF, stored, private=True)
    digest = hashlib.sha256(stored).hexdigest() if patch else ""
    return replace(record, other_commits=other_commits, dirty=bool(patch), digest=digest)


def _digest(entries: list[Entry]) -> str:
    digest = hashlib.sha256()
    for entry in sorted(entries, key=lambda entry: entry.path):
        if entry.is_essential or entry.is_tracked:
            digest.update(os.fsencode(entry.path) + b"\0" + entry.checksum)
    return digest.hexdigest()


def _left_out_notes(left_out: dict[str, str]) -> list[str]:
    by_reason = defaultdict(list)
    for path, reason in left_out.items():
        by_reason[reason].append(path)
    notes = []
    for reason, paths in by_reason.items():
        notes.append(f"Left out of the copy, and read in place ({reason}): {some_of(paths, _NAMES_SHOWN)}.")
    return notes
