"""What code a run had: its commit, its uncommitted changes, its copy and its packages."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from clusterq.base.errors import ClusterqError
from clusterq.base.files import FORMAT, read_json
from clusterq.base.stored import has_type
from clusterq.runs.code.in_job.clusterq_frozen import index
from clusterq_ptq.spec import run_files


@dataclass(frozen=True)
class CodeRecord:
    run_dir: Path
    # The work tree, or outside git the script's folder. It is empty for a job that runs none of the user's files.
    root: str = ""
    commit: str = ""
    branch: str = ""
    remote: str = ""
    dirty: bool = False
    # It was submitted with --no-freeze.
    opted_out: bool = False
    # Each frozen folder, by the name of its copy. The root's comes first.
    trees: dict[str, str] = field(default_factory=dict)
    # The commits of the other work trees and of nested ones, by folder.
    other_commits: dict[str, str] = field(default_factory=dict)
    files: int = 0
    size_bytes: int = 0
    # Two copies with the same digest hold the same code and settings.
    digest: str = ""
    # Paths that were not copied, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    # What the submit told the user.
    notes: list[str] = field(default_factory=list)
    # The job's environment and its packages, if they could be seen at the submit.
    environment: str = ""
    packages: dict[str, str] = field(default_factory=dict)

    @property
    def frozen(self) -> bool:
        return bool(self.trees)

    @property
    def copy(self) -> Path:
        """Return the folder with all the trees and the hooks."""
        link = self.run_dir / run_files.CODE
        if link.is_symlink() and not link.exists():
            # The runs were moved, and a copy that they share lies beside them.
            return self.run_dir.resolve().parent / link.readlink().parent.name / run_files.CODE
        return link

    @property
    def folder(self) -> Path | None:
        """Return the copy of the root, if there is one."""
        return self.copy / next(iter(self.trees)) if self.trees else None

    @property
    def label(self) -> str:
        """Return a few characters that tell this code from other code, such as `1a2b3c4+9f0e`."""
        if not self.commit:
            return self.digest[:7]
        return self.commit[:7] + (f"+{self.digest[:4]}" if self.dirty else "")

    def patch(self) -> bytes:
        """Return the changes that were not committed, as `git apply` takes them."""
        with suppress(OSError):
            return (self.copy.parent / run_files.CODE_DIFF).read_bytes()
        return b""

    def changed_files(self) -> list[str]:
        """Return the files that the job found edited, removed or added, and by no job that it knows of."""
        paths: set[bytes] = set()
        for listing in (self.run_dir / index.EDITED).glob(f"*{index.CHANGES_SUFFIX}"):
            with suppress(OSError):
                paths.update(listing.read_bytes().split(b"\0")[:-1])
        return sorted(path.decode(errors="replace") for path in paths)

    def diff(self) -> str:
        return self.patch().decode(errors="replace")

    def as_stored(self) -> str:
        stored = asdict(self)
        del stored["run_dir"]
        return json.dumps({"format": FORMAT, **stored}, indent=1) + "\n"


def read_code(run_dir: Path) -> CodeRecord | None:
    """Return the record, or None if the run has none or it is damaged."""
    try:
        stored = read_json(run_dir / run_files.CODE_RECORD)
    except ClusterqError:
        return None
    if stored is None:
        return None
    values = {}
    for item in fields(CodeRecord):
        if item.name in stored:
            if not has_type(stored[item.name], item.type):
                return None
            values[item.name] = stored[item.name]
    return CodeRecord(run_dir, **values)
